"""The text of docs/reference/disclosures.md, from what the parts of a method declare."""

from __future__ import annotations

from unskew.errors import InputError
from unskew.job import Job, guard
from unskew.job.reference import markdown_table
from unskew.queries import disclosures
from unskew.strategies.presets import PRESETS

HEAD = """# Who learns what

Written from the code by `make docs`, for guarded training jobs without `privacy.epsilon`. `unskew explain`
prints the list for one job, an analysis included, and [What is protected](../privacy.md) says it plainly.

`auto`, the default, discloses what [its choice](auto.md) does: as a rule that is `summed`, and with
`method.tolerate`, `wola` or `strata`.

## Each method on real sites
"""
DEPLOYED = [name for name in PRESETS if name not in ("auto", "pooled", "alone")]
TESTED = Job.from_table({"data": {"test": "test.npz"}})

# A preset, and the keys that change what it discloses.
VARIANTS = [
    ("fedcm", "privacy.blind_server=true"),
    ("fedcm", "privacy.secure_aggregation=true"),
    ("fedcm", "data.classes=['a', 'b']"),
    ("fedcm", "method.refit=true"),
    ("heavy-ball", "method.loop=minibatch"),
    ("wola", "method.objective.target=robust"),
    ("stratify", "method.loop.selection=weighted"),
    ("stratify", "model.name=resnet18"),
    ("auto", "model.name=trees"),
    ("auto", "model.name=auto"),
]


def learnt(preset: str, *keys: str) -> list[str]:
    job = Job.from_table({}) if "blind" in str(keys) else TESTED
    return disclosures.to_server(job.with_overrides([f"method.name={preset}", *keys]))


def table() -> str:
    by_preset = {name: learnt(name) for name in DEPLOYED}
    when: dict[str, list[str]] = {}
    for name, lines in by_preset.items():
        for line in lines:
            when.setdefault(line, []).append(f"`{name}`")
    when = {line: ["Every method"] if len(names) == len(DEPLOYED) else names for line, names in when.items()}
    untested = [
        line for line in disclosures.to_server(Job.from_table({"method": "fedcm"})) if line not in when
    ]
    when |= {line: ["A job with no test set"] for line in untested}
    for name, key in VARIANTS:
        lines = learnt(name, key)
        for line in (
            line for line in lines if line not in by_preset.get(name, by_preset["summed"]) + untested
        ):
            when.setdefault(line, []).append(
                f"`{key}`" if name in ("fedcm", "auto") else f"`{name}` with `{key}`"
            )
    rows = [f"| The server | {line} | {', '.join(cases)} |" for line, cases in when.items()]
    rows += [f"| Each site | {line} | Every method |" for line in disclosures.to_sites()]
    return "\n".join(["| Who learns | What | Under |", "|---|---|---|", *rows, ""])


def on_real_sites(preset: str) -> str:
    try:
        guard.check_new(job := Job.from_table({"method": preset}))
    except InputError:
        return "Refused, unless `privacy.guard = false`"
    if job.method.why_not_maskable():
        return "Noised. The server sees each site's own"
    return "Noised and masked. The server sees their sum"


def page() -> str:
    alike: dict[str, list[str]] = {}
    for name in DEPLOYED:
        alike.setdefault(on_real_sites(name), []).append(f"`{name}`")
    rows = [(fate, ", ".join(names)) for fate, names in alike.items()]
    fates = markdown_table(("Updates, with three sites or more", "Methods"), rows)
    return "\n".join([HEAD, *fates, "", "## Everything that is disclosed", "", table()])
