"""What the pages name exists: links, headings, commands, options and make targets."""

import re
import shlex

import pytest
import typer
from support.pages import FENCE, PAGES, ROOT, shell_blocks

from unskew.cli import build_app

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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


@each_page
def test_no_link_is_dead(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


@each_page
def test_no_command_installs_a_package_of_this_name_from_an_index(page):
    assert not re.findall(r"pip install ['\"]?unskew(?!-)", page.read_text("utf-8"))


def test_the_readme_links_every_page():
    readme, *others = PAGES
    linked = {ROOT / link.partition("#")[0] for link in links(readme)}
    assert [page.name for page in others if page not in linked] == []


@each_page
def test_every_command_and_option_exists(page):
    known = typer.main.get_command(build_app()).commands
    for name, *words in commands(page, "unskew"):
        if not name.startswith("-"):
            options = {flag for each in known[name].params for flag in (*each.opts, *each.secondary_opts)}
            assert {word for word in words if word.startswith("--")} <= {*options, "--help"}, name


@each_page
def test_every_make_target_exists(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert {word for words in commands(page, "make") for word in words if "=" not in word} <= set(targets)
