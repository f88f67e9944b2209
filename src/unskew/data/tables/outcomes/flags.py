"""Columns that say yes or no: an event, or one of several labels. What could be read backwards is refused."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.names import class_key
from unskew.data.schema import TrainedSpec
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, GAPS_AMONG_NUMBERS, Unsettled, Values
from unskew.data.tables.columns import Coded
from unskew.data.tables.roles import spaced


def _meaning(yes: str, no: str) -> dict[str, float]:
    return dict.fromkeys(yes.split(", "), 1.0) | dict.fromkeys(no.split(", "), 0.0)


FLAGS = _meaning("1, true, yes, y", "0, false, no, n")
_FINDINGS = _meaning("t, x, checked, positive, present", "f, unchecked, negative, absent")
_STATES = _meaning(  # which say what happened, whatever the column is called
    "dead, died, deceased, death, expired, event, relapse, relapsed, recurred, recurrence, progressed, "
    "progression, recurred/progressed",
    "alive, living, survived, censored, censor, no event, lost to follow-up, diseasefree, disease free",
)
CENSORING = re.compile(
    r"(.* )?(\w*cnsr|\w*cens|(un)?censor\w*|zensiert|alive|survived|(event|disease) free)\d*( .*)?"
)
_CODED_STATE = re.compile(r"^\d ?[:=.-] ?")  # 1:DECEASED
_FEW = 5  # empty cells, that may be slips


def read_flags(cells: pl.Series, spec: DataSpec, source: str) -> Values:
    """NaN for a gap, and infinity for what is neither yes nor no."""
    is_event = spec.task_name == "survival"
    renamed = {class_key(old): class_key(new) for old, new in spec.relabel.items()}
    gaps = {*GAPS, *GAPS_AMONG_NUMBERS - {"-", "none", "nil"}} - set(renamed)
    gaps |= set(map(class_key, spec.missing_in(cells.name)))
    words = FLAGS | _FINDINGS

    def flag(cell: str) -> float:
        key = class_key(cell)
        if key in gaps:
            return np.nan
        key = renamed.get(key, renamed.get("*", key))
        state = state_of(key) if is_event else None
        return words.get(key, np.inf if state is None else state)

    coded = Coded.of(cells)
    values = coded.mapped(flag, np.float64)
    if not isinstance(spec, TrainedSpec):
        if is_event:
            _check_direction(cells.name, coded.counts(), spec, source)
        if (values == 1).any():
            check_blanks(cells.name, count_blanks(coded), int((values == 0).sum()), spec, source)
    return values


def state_of(key: str) -> float | None:
    return _STATES.get(_CODED_STATE.sub("", key))


def count_blanks(coded: Coded) -> int:
    return int(coded.mapped(lambda cell: not cell, bool).sum())


def check_blanks(name: str, blanks: int, noes: int, spec: DataSpec, source: str, no: str = "0") -> None:
    """Where empty cells outnumber those that say no, they may well be how the file says it."""
    if blanks <= max(noes, _FEW - 1) or "" in (*spec.relabel, *spec.missing_in(name)):
        return
    raise Unsettled(
        f"{source}: column {printable(name)!r} is empty in {blanks:,} rows. If that means no, set "
        f'data.relabel = {{ "" = "{no}" }}. If it means unknown, set data.missing = {{ "{printable(name)}" = '
        '[""] }.',
        public="the job must say what an empty label means, in data.relabel or data.missing",
        guess={"relabel": {"": no}},
        why=f"only if an empty {printable(name)} means no; if it means unknown, list it in `missing`",
        is_safe=False,
    )


def _check_direction(name: str, counts: Counter[str], spec: DataSpec, source: str) -> None:
    """Some files flag the event, and others its absence. Only words, or `data.relabel`, tell for sure."""
    keys = (
        set(map(class_key, counts)) - GAPS - GAPS_AMONG_NUMBERS - set(map(class_key, spec.missing_in(name)))
    )
    states = [state_of(key) for key in keys]
    if set(spec.relabel) - {""} or (None not in states and states.count(1) < 2):
        return
    is_cdisc, is_censoring = spaced(name).endswith("cnsr"), CENSORING.fullmatch(spaced(name))
    if is_censoring:
        no = next((key for key in sorted(keys) if FLAGS.get(key) == 0), "0")
        guess, is_safe = {no: "1", "*": "0"}, is_cdisc
        problem = (
            "may flag the censored rows, and not the events. If its 1 is the event, set "
            f"data.relabel = {{ 1 = 1 }}. If {no} is"
        )
    elif keys <= (FLAGS | _FINDINGS).keys() or len(keys) > 10:
        return
    else:
        event = next((key for key in sorted(keys) if state_of(key)), max(keys))
        guess, is_safe = {event: "1", "*": "0"}, keys == {"1", "2"}
        problem = f"must hold 1 or 0 for survival, but has {listed(sorted(keys))}. If {printable(event)} is"
    event = printable(next(iter(guess)))
    raise Unsettled(
        f"{source}: column {printable(name)!r} {problem} the event, set data.relabel = "
        f'{{ "{event}" = 1, "*" = 0 }}.',
        public="the job must say which value is the event, in data.relabel",
        guess={"relabel": guess},
        why=f"{'as is usual,' if is_safe else 'only if'} {event} is the event, and the rest are censored",
        is_safe=is_safe,
    )
