"""The manual's Python examples run as printed."""

import re
from pathlib import Path


def example(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)[-1]


def test_simulating_from_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example("reference/jobs.md"), {})
    assert capsys.readouterr().out.startswith("1\n2\n3\n4\n5\n0.")
