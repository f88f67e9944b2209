"""Generation with a tiny causal model, against plain transformers and peft."""

import csv
import io
import itertools
import random

import pytest
import torch
from safetensors.torch import load_file
from support.causal_models import WORDS, tiny_llama
from support.scan_files import table

import unskew
from unskew.cli import predict

SOUNDS = {"cat": "meow", "dog": "woof woof", "cow": "moo moo moo"}
PAIRS = [
    (f"{'please ' * n}say {animal}", SOUNDS[animal]) for n, animal in itertools.product(range(3), SOUNDS)
]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    home = tmp_path_factory.mktemp("generation")
    for animal in SOUNDS:
        table(home / f"{animal}.csv", ["ask", "reply"], [pair for pair in PAIRS * 8 if animal in pair[0]])
    table(home / "test.csv", ["ask", "reply"], PAIRS)
    data = {"source": [f"{a}.csv" for a in SOUNDS], "test": "test.csv", "text": "ask", "label": "reply"}
    name = f"hf:{tiny_llama(home / 'base')}"
    job = {"rounds": 100, "data": data | {"task": "generation"}, "model": {"name": name}}
    job["privacy"] = {"guard": False}  # its noise would drown so few rows
    return home, name, unskew.simulate(unskew.Job.from_table(job, home), home / "run", report=False)


@pytest.mark.slow
def test_the_adapter_loads_in_plain_peft_and_its_loss_is_of_the_responses_alone(tuned):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    home, _, result = tuned
    model, total, count = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(home / "base"), home / "run"),
        0,
        0,
    )
    for ask, reply in PAIRS:
        prompt, response = (
            [*map(WORDS.index, t.split())] for t in (f"<user> {ask} <end> <bot>", f"{reply} <end>")
        )
        loss = model(
            torch.tensor([prompt + response]), labels=torch.tensor([[-100] * len(prompt) + response])
        ).loss
        total, count = total + loss.item() * len(response), count + len(response)

    assert result["loss"] == pytest.approx(total / count, abs=1e-4)
    assert result["perplexity"] < 2 and result["privacy"]["masked"]  # guessing among the words gives 22
    assert all("lora_" in name for name in load_file(home / "run/model.safetensors").keys() - {"base_sha256"})


@pytest.mark.slow
def test_predict_writes_what_only_other_sites_knew(tuned, capsys):
    home, name, _ = tuned
    predict.command(home / "run", str(home / "test.csv"), allow=[name])

    assert [row["response"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == [
        r for _, r in PAIRS
    ]
    assert (
        unskew.load(home / "run", [name]).predict(["say dog", "please " * 40 + "say cat"])[0] == "woof woof"
    )


@pytest.mark.slow
def test_the_adapter_refuses_another_base(tuned):
    home, name, _ = tuned
    with pytest.raises(unskew.InputError, match="trained on another copy"):
        unskew.load(home / "run", [f"{name}={tiny_llama(home / 'other', seed=1)}"])


def audited(folder, name, guard, **keys):
    from unskew.audit.run import audit

    draw = random.Random(0)
    rows = [[" ".join(draw.choices(WORDS[4:], k=4)) for _ in "ab"] for _ in range(60)]
    table(folder / "rows.csv", ["ask", "reply"], rows)
    data = {"source": "rows.csv", "text": "ask", "label": "reply", "task": "generation", "holdout": 0.4}
    job = {"data": data, "model": {"name": name, "lora": 16}, "simulation": {"sites": 3}}
    return audit(unskew.Job.from_table(job | keys | {"privacy": {"guard": guard}}, folder), folder / "audit")


@pytest.mark.slow
def test_the_audit_notices_a_model_that_recites_its_rows(tuned, tmp_path):
    found = audited(tmp_path, tuned[1], False, passes=150).attacks["recital"]
    assert found.leaks and found.by_chance == 0


@pytest.mark.slow
@pytest.mark.parametrize("guard", [False, True])
def test_the_sums_give_a_planted_secret_away_only_without_the_guard(tuned, tmp_path, guard):
    found = audited(tmp_path, tuned[1], guard)
    for view in found.attacks["secret_gradient"].views.values():
        assert (view.rebuilt, view.by_chance) == (not guard, 0)
    assert found.verdict == ("none" if guard else "leaks")
