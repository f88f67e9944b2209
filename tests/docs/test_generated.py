"""The pages that are written from the code are current."""

import importlib

import pytest
from support.pages import ROOT

from unskew.strategies.method import SLOTS


@pytest.fixture
def manual(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("manual")


def test_no_generated_page_has_drifted(manual):
    for name, write in manual.PAGES.items():
        assert (manual.HOME / name).read_text("utf-8") == write(), f"{name}: run `make docs`."


def test_all_that_a_part_declares_is_on_the_page_of_disclosures(manual):
    page = (manual.HOME / "disclosures.md").read_text("utf-8")
    declared = {
        line for slot in SLOTS.values() for name in slot.members for line in slot.parse(name).discloses()
    }
    assert declared and not [line for line in declared if line not in page]
