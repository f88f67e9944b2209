"""Rewrite the table in docs/privacy.md from what the parts of a method declare.

python scripts/disclosures.py
"""

from __future__ import annotations

import re
from pathlib import Path

from unskew.job import Job
from unskew.queries import disclosures
from unskew.strategies.presets import PRESETS

PAGE = Path(__file__).parents[1] / "docs" / "privacy.md"
TABLE = re.compile(r"\| Who learns \|.*?\n\n", re.DOTALL)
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
    presets = [name for name in PRESETS if name not in ("auto", "pooled", "alone")]
    by_preset = {name: learnt(name) for name in presets}
    when: dict[str, list[str]] = {}
    for name, lines in by_preset.items():
        for line in lines:
            when.setdefault(line, []).append(f"`{name}`")
    when = {line: ["Every method"] if len(names) == len(presets) else names for line, names in when.items()}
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
    return "\n".join(["| Who learns | What | Under |", "|---|---|---|", *rows, "", ""])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
