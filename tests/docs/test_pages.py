"""The guide stays short, and what the pages name exists: links, commands, options, keys and make targets."""

import re
import shlex
import tomllib

import pytest
import typer
from support.pages import FENCE, GUIDE, PAGES, ROOT, saved_as, shell_blocks

from unskew import Job
from unskew.cli import build_app
from unskew.client.policy import Rules
from unskew.job.job import SECTIONS

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
NO_JOBS = ("[diabetes]", "[superlink.")  # a site's data file, and Flower's own settings


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def commands(page, program):
    """The arguments of each use of a program, in a shell block or in backticks."""
    lines = "".join(shell_blocks(page)).replace("\\\n", " ").splitlines()
    lines += re.findall(r"`([^`\n]+)`", prose(page))
    return [shlex.split(line, comments=True)[1:] for line in lines if line.lstrip().startswith(f"{program} ")]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_no_link_is_dead(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


@each_page
def test_no_command_installs_a_package_of_this_name_from_an_index(page):
    assert not re.findall(r"pip install ['\"]?unskew(?!-)", page.read_text("utf-8"))


@pytest.mark.parametrize(
    ("index", "folder"), [("README.md", "docs"), ("docs/reference/README.md", "docs/reference")]
)
def test_every_page_is_in_its_index(index, folder):
    index = ROOT / index
    linked = {index, *(index.parent / link.partition("#")[0] for link in links(index))}
    assert [page.name for page in (ROOT / folder).glob("*.md") if page not in linked] == []


def test_the_guide_is_short():
    assert len(GUIDE) <= 16
    assert sum(len(page.read_text("utf-8").split()) for page in GUIDE) <= 22_000


@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.name)
def test_a_page_of_the_guide_comes_to_an_example_at_once(page):
    assert len(page.read_text("utf-8").partition("\n```")[0].split()) < 200


@each_page
def test_every_snippet_loads(page):
    for language, code in FENCE.findall(page.read_text("utf-8")):
        if language == "python" and not code.startswith(" "):
            compile(code, page.name, "exec")
        elif saved_as(code) == "policy.toml":
            Rules.model_validate(tomllib.loads(code))
        elif language == "toml" and not any(mark in code for mark in NO_JOBS):
            Job.from_table(tomllib.loads(code))


@each_page
def test_every_key_exists(page):
    named = re.findall(rf"`({'|'.join(SECTIONS)})\.(?!json|toml|safetensors)(\w+)[` .]", prose(page))
    no_keys = {("model", "module"), ("model", "export"), ("privacy", "guarded"), ("privacy", "not_covered")}
    unknown = {(section, key) for section, key in named if key not in SECTIONS[section].model_fields}
    assert unknown <= no_keys  # those of a loaded model, and of a result


@pytest.fixture(scope="module")
def known():
    return typer.main.get_command(build_app()).commands


@each_page
def test_every_command_and_option_exists(page, known):
    for name, *words in commands(page, "unskew"):
        if name.islower() and not name.startswith("-"):
            options = {flag for each in known[name].params for flag in (*each.opts, *each.secondary_opts)}
            assert {word for word in words if word.startswith("--")} <= {*options, "--help"}, name


@each_page
def test_every_make_target_exists(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert {word for words in commands(page, "make") for word in words if "=" not in word} <= set(targets)
