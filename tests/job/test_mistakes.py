"""Every kind of mistake in a job gets one clear message and exit code 2, without waiting for torch."""

import json
import subprocess
import sys

import pytest

from unskew import InputError, Job

MISTAKES = {
    "pases = 3": "unknown key 'pases'; did you mean 'passes'?",
    "[trian]\nlr = 1": "unknown key 'trian'; did you mean 'train'?",
    "[train]\nbatch-size = 3": "train: unknown key 'batch-size'; did you mean 'batch_size'?",
    "[data]\npasses = 3": "it belongs at the top, above every [section]",
    "[method]\nlr = 0.1": "it belongs under [train]",
    "sites = 3": "it belongs under [simulation] or [federation]",
    "[method]\nname = 'fedcm'\nalpha = 0.5": "write method.corrections.alpha",
    "[method]\nname = 'wolla'": "unknown method 'wolla'; did you mean 'wola'?",
    "[method]\nrule = 'trimed'": "method.rule: unknown rule 'trimed'; did you mean 'trimmed-mean'?",
    "[method]\nrule = 3": "method.rule: give the rule by name",
    "[method]\nname = 'fedprox'\ncorrections.mu = -1": "method.corrections.mu: should be greater",
    "[method]\nname = 'stratify'\ntolerate = 1": "no comparable updates",
    "[model]\nname = 'mpl'": "did you mean 'mlp'?",
    "[simulation]\nattack = 'signflip'": "did you mean 'sign-flip'?",
    "data = 'digits'": "data: should be a section with keys of its own",
    "passes = 'many'": "passes: should be a number; got 'many'.",
    "passes = nan": "passes: should be a finite number",
    "rounds = 2.5": "rounds: should be a whole number; got 2.5.",
    "rounds = true": "rounds takes a number, not true.",
    "rounds = 0": "rounds = 0 trains nothing",
    "passes = 1\nrounds = 2": "not both",
    "[train]\nlr = 1e300": "train.lr: should be less than",
    "[train]\nschedule = 'stepwise'": "train.schedule: should be 'cosine', 'constant' or 'linear'",
    "privacy.blind_server = true\ndata.test = 't.csv'": "data.test would show a blind server class names",
    "seed = 1\n[method]\nname = wola": "(at line 3, column 8): name = wola. Text needs quotes",
    "seed = 1\nseed = 2": "a key stands only once",
    "method = “wola”": "Use straight quotes",
    "seed =\xa01": "Retype the line's spaces",
    "```toml\nseed = 1\n```": "Remove the ``` lines",
    'data.source = "C:\\Users\\x"': "forward slashes",
    "train.lr = 0,05": "Write a number as in 0.05",
    "method.refit = True": "in lower case",
    "seed: 1": "Write key = value",
    "'\x1b[2J' = 1": "is not valid TOML",
    '"\\u001b[2J" = 1': "unknown key",
    "seed = " + "[" * 5000: "nests too deeply",
    "#" * 2**20 + "\n": "over the 1 MB limit",
}
ARGUMENTS = {
    "missing.toml": "Cannot read the job file missing.toml",
    ".": "is not a job file",
    "patients.CSV": "Write one with `unskew init patients.CSV`",
    "good.toml --set seed": "write KEY=VALUE",
    "good.toml --set =1": "write KEY=VALUE",
    "good.toml --set method.nme=wola": "did you mean 'name'?",
    "good.toml --set seed.x=1": "seed has no keys of its own",
}
FINE = [
    "--help",
    "--version",
    "simulate --help",
    "join --help",
    "methods",
    "methods wola",
]

# One process runs them all; what it has imported by the end, none of them needed.
RUNNER = """
import contextlib, io, json, sys
from unskew.cli import main

results = {}
for command in json.load(sys.stdin):
    sys.argv = ["unskew", *command.split()]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main()
        except SystemExit as end:
            results[command] = [end.code, out.getvalue(), err.getvalue()]
json.dump([results, list(sys.modules)], sys.stdout)
"""
OTHERS = ["explain 0.toml", "split 0.toml --out x", "serve 0.toml --kit k", "compare 0.toml --methods fedavg"]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "good.toml").write_text("seed = 1\nmethod = 'stratify'")
    for number, text in enumerate(MISTAKES):
        (folder / f"{number}.toml").write_text(text, "utf-8")
    commands = [f"simulate {number}.toml" for number in range(len(MISTAKES))]
    commands += [*(f"simulate {words}" for words in ARGUMENTS), *OTHERS, *FINE, "methods wolla", "simulte"]
    done = subprocess.run(
        [sys.executable, "-c", RUNNER], input=json.dumps(commands), cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(path.suffix == ".toml" for path in folder.iterdir())
    return json.loads(done.stdout)


def check_refusal(session, command, message):
    code, out, err = session[0][command]
    assert (code, out) == (2, "")
    assert err.startswith("error: ")
    assert message in err
    assert err.removesuffix("\n").isprintable()
    assert len(err) < 400


@pytest.mark.parametrize(("number", "message"), list(enumerate(MISTAKES.values())))
def test_a_mistake_in_the_file(session, number, message):
    check_refusal(session, f"simulate {number}.toml", message)
    check_refusal(session, f"simulate {number}.toml", f"{number}.toml")


@pytest.mark.parametrize("words", ARGUMENTS)
def test_a_mistake_on_the_command_line(session, words):
    check_refusal(session, f"simulate {words}", ARGUMENTS[words])


@pytest.mark.parametrize("command", OTHERS)
def test_every_command_checks_its_job_first(session, command):
    check_refusal(session, command, "did you mean 'passes'?")


def test_an_unknown_method_has_no_page(session):
    check_refusal(session, "methods wolla", "did you mean 'wola'?")


def test_a_misspelt_command(session):
    check_refusal(session, "simulte", "There is no command 'simulte'; did you mean 'simulate'?\n")


def test_help_describes_arguments_once_and_shows_no_markup(session):
    text = session[0]["simulate --help"][1]
    assert text.count("The job file (TOML).") == 1
    assert "default: auto]" in text and "\\" not in text
    assert "...\n" not in session[0]["--help"][1].partition("Commands:")[2]  # no summary is cut short


@pytest.mark.parametrize("command", FINE)
def test_commands_that_only_print(session, command):
    code, out, err = session[0][command]
    assert (code, err) == (0, "")
    assert "unskew" in out or "method.objective.target" in out


def test_none_of_that_imports_anything_heavy(session):
    assert not {"torch", "numpy", "flwr", "polars", "grpc", "tenseal", "matplotlib"} & set(session[1])


def test_several_mistakes_are_listed_together():
    with pytest.raises(InputError, match=r"job:\n  seed: .*\n  train\.lr: "):
        Job.from_table({"seed": -1, "train": {"lr": 0}})
