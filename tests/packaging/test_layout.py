"""The tree stays one in which a newcomer finds their way."""

import re
from collections import Counter

from support.pages import PAGES, ROOT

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


def test_no_two_public_classes_share_a_name():
    files = {path.resolve() for source in SOURCES for path in source.rglob("*.py") if "_pb2" not in path.name}
    code = "".join(path.read_text("utf-8") for path in files)
    names = Counter(re.findall(r"(?m)^class ([A-Z]\w*)", code))
    assert names["Job"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_an_example_imports_only_what_the_docs_show():
    docs = "".join(page.read_text("utf-8") for page in PAGES)
    code = "".join(path.read_text("utf-8") for path in (ROOT / "examples").rglob("*.py"))
    imports = [
        (module, name)
        for module, names in re.findall(r"from (unskew[\w.]*) import (\([^)]*|.*)", code)
        for name in re.findall(r"\w+", names)
    ]
    assert imports
    shown = r"from {0} import .*\b{1}\b|\b{0}\.{1}\b"
    assert [pair for pair in imports if not re.search(shown.format(*pair), docs)] == []


def test_no_code_forks_the_generators_of_every_gpu():
    """Without `devices`, torch starts each of them, even for a run on the CPU."""
    texts = [path.read_text("utf-8") for source in SOURCES for path in source.rglob("*.py")]
    calls = [call for text in texts for call in re.findall(r"fork_rng\((.{8})", text)]
    assert set(calls) == {"devices="}
