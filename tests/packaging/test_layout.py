"""The tree stays one in which a newcomer finds their way."""

import re

from support.pages import ROOT

SOURCES = [ROOT / name for name in ("src/unskew", "server", "client", "strategies", "protos")]


def test_no_folder_is_crowded():
    folders = {path.parent for source in SOURCES for path in source.rglob("__init__.py")}
    sizes = {folder: len(list(folder.glob("*.py"))) for folder in folders if folder.name != "cli"}
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}
    assert sizes[SOURCES[0]] <= 4


def test_every_file_on_the_architecture_page_exists():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    homes = [ROOT, SOURCES[0], ROOT / "strategies"]
    assert len(named) > 30
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []
