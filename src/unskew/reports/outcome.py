"""A run in a few plain sentences."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from unskew.base.text import listed, printable
from unskew.base.wording import counted, duration, percent, size
from unskew.reports.record import RunRecord
from unskew.tasks.measures import main_score, measures_of, site_scores


def sentences(record: RunRecord) -> list[str]:
    ending = _finished(record, record.result) if record.result else _unfinished(record)
    return [*ending, *_troubles(record)]


def _unfinished(record: RunRecord) -> Iterator[str]:
    if not record.spans:
        yield "No round has finished yet: the run is waiting for its sites or its census, or it has stopped."
        return
    last = record.spans[-1].last
    yield (
        f"This run has not finished. It has made {counted(last['round'], 'round')},"
        f" {last['progress']:.0%} of its budget, in {duration(last['seconds'])}."
    )
    if scored := record.scored:
        name, _, score = main_score(scored[-1]).rpartition(" ")
        yield f"After round {scored[-1]['round']:,} its {name} was {score}."


def _finished(record: RunRecord, result: Mapping[str, Any]) -> Iterator[str]:
    main = measures_of(result)[0]
    if result[main.key] is None:
        yield f"The model is trained, and was scored on {result['scored_on']}."
    elif main.key != "accuracy":
        yield f"The final model's {main.title} is {main.shown(result[main.key])} on {_scored_rows(result)}."
    else:
        yield f"The final model is right on {percent(result['accuracy'])} of {_scored_rows(result)}."
    if len(recall := result.get("recall", {})) > 1:
        balanced = percent(result["balanced_accuracy"])
        yield f"With every class counted equally it scores {balanced}; {_weakest(recall)}."
    if len(by_site := site_scores(result)) > 1:
        (worst, score), word = next(iter(by_site.items())), "lowest" if main.sign > 0 else "worst"
        yield f"The {word} score of any site is {main.shown(score)}, at {printable(worst)}."
    if refit := result.get("refit"):
        yield _refitted(refit)
    sent = result["bytes_up"] + result["bytes_down"]
    if sent:
        yield (
            f"It took {counted(result['rounds'], 'round')} among {counted(len(record.sites), 'site')},"
            f" {size(sent)} of traffic and {duration(result['seconds'])}."
        )


def _refitted(refit: Mapping[str, Any]) -> str:
    if refit["kept"]:
        return "The last layer was then refitted, which scored better on validation rows."
    if "after" in refit:
        return "A refit of the last layer scored no better on validation rows, and was discarded."
    return "A refit of the last layer could not be made; the server's log says why."


def _weakest(recall: Mapping[str, float]) -> str:
    name = min(recall, key=lambda name: recall[name])
    if len(missed := [name for name, share in recall.items() if share == 0]) > 1:
        return f"it gets no row right in {len(missed):,} of the {len(recall):,} classes"
    if recall[name] == 1:
        return "it makes no mistake in any class"
    return f"the weakest class is “{printable(name, 60)}”, with a recall of {percent(recall[name])}"


def _scored_rows(result: Mapping[str, Any]) -> str:
    ends = " to ".join(percent(end) for end in result.get("accuracy_interval") or ())
    rows = counted(result["rows"], "row") + (f"; 95% interval {ends}" if ends else "")
    return f"{result['scored_on']} ({rows})"


def _troubles(record: RunRecord) -> Iterator[str]:
    if attackers := record.mark.get("attackers"):
        yield f"The simulation had {counted(len(attackers), 'attacker')}: {listed(attackers, 4)}."
    for role, lead in (("rejected", "Replies were rejected from"), ("late", "Deadlines were missed by")):
        if tally := record.tally(role):
            sites = (f"{site} ({counted(count, 'round')})" for site, count in tally.most_common())
            yield f"{lead} {listed(sites, 4)}."
