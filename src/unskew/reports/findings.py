"""The part of a report that is about the model: how good it is, and where it errs. From study.json."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from unskew.base.folders import read_json
from unskew.base.text import printable
from unskew.base.wording import percent
from unskew.reports.analysis import validation
from unskew.reports.charts import study_charts as charts
from unskew.reports.charts.canvas import Chart, Pen
from unskew.reports.charts.study_charts import Columns
from unskew.tasks.measures import ACCURACY, AUC, BALANCED, MEASURES, amount, own_metrics
from unskew.tasks.study import Study
from unskew.trained.card import CARD, STUDY, Card, read_card

MOST_IMPORTANT = 15
_TOO_GOOD = {"balanced_accuracy": 0.98, "auc": 0.995, "r2": 0.99, "c_index": 0.97}
_ALONE = 0.95  # of all columns' importance
_GROUPS = {1: ["all rows"], 2: ["lower risk", "higher risk"], 3: ["low risk", "middle risk", "high risk"]}


class TextTable(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked: str | None = None  # the first cell of the row that stands out
    note: str = ""


class ChartSection(NamedTuple):
    title: str
    lead: str = ""
    charts: Sequence[Chart] = ()
    table: TextTable | None = None
    pens: Sequence[Pen] = ()


@dataclass(frozen=True)
class Findings:
    card: Card
    study: Study
    folder: Path

    @classmethod
    def read(cls, folder: Path, model: Path | None = None) -> Findings | None:
        """None for a run that is unfinished, or from before there were studies. Its `model` may lie apart."""
        if not (((model or folder) / CARD).exists() and (folder / STUDY).exists()):
            return None
        return cls(read_card(model or folder), Study.model_validate(read_json(folder / STUDY)), folder)

    def validation(self) -> dict[str, Any]:
        return validation.content(self.folder, self.study.validation)

    @cached_property
    def tables(self) -> dict[str, Columns]:
        own = self.study.tables.items()
        return {name: {key: np.array(cells, float) for key, cells in table.items()} for name, table in own}

    def alarms(self) -> Iterator[str]:
        """What must be read before any score."""
        scores, rises = (
            self.study.scores,
            {name: max(rise, 0) for name, rise in self.study.importance.items()},
        )
        is_perfect = any((scores.get(key) or 0) >= least for key, least in _TOO_GOOD.items())
        if (
            is_perfect
            and len(rises) > 1
            and rises[top := max(rises, key=rises.__getitem__)] > _ALONE * sum(rises.values())
        ):
            yield (
                f"The model is all but perfect from the one column “{printable(top, 60)}”, which may give the"
                " answer away. If it is only known afterwards, put it in data.ignore and train again."
            )
        if why := self.study.validation.get("not_validated"):
            yield f"The validation that the job asks for could not be made. {printable(str(why), 1000)}"
        accuracy, trivial = scores.get(ACCURACY.key), self.study.trivial.get(ACCURACY.key)
        if accuracy is not None and trivial is not None and accuracy <= trivial:
            judged = BALANCED if scores.get(AUC.key) is None else AUC
            yield (
                f"Always answering the commonest class is right on {percent(trivial)} of the rows, so judge"
                f" this model by its {judged.title} of {judged.shown(scores.get(judged.key))}"
                " instead."
            )

    def scores(self) -> TextTable | None:
        study = self.study
        rows = [
            [m.heading, m.shown(study.scores[m.key]), m.shown(study.trivial.get(m.key)), m.meaning]
            for m in MEASURES[self.card.schema.task]
            if study.scores.get(m.key) is not None
        ]
        rows += [
            [printable(name), text, "-", "The job's own metric."]
            for name, text in own_metrics(dict(study)).items()
        ]
        note = "The trivial predictor ignores the inputs, and gives every row what is usual in training."
        return (
            TextTable(["", "this model", "trivial predictor", "what it is"], rows, note=note)
            if rows
            else None
        )

    def sections(self) -> Iterator[ChartSection]:
        if "ranking" in self.tables:
            yield from self._yes_or_no()
        elif groups := self.tables.get("calibration"):
            chart = charts.calibration(
                groups, "confidence in the predicted class", "predictions that are right"
            )
            yield ChartSection(
                "Do the probabilities hold?", self._on_average("confidence", "accuracy"), [chart]
            )
        if "labels" in self.tables:
            yield ChartSection(
                "Label by label", table=_labels(self.card.schema.target.names, self.tables["labels"])
            )
        if "residuals" in self.tables:
            drawn = charts.residuals(self.tables["residuals"], self.card.schema.label or "value")
            yield ChartSection("Where it errs", charts=[drawn, charts.errors(self.tables["errors"])])
        if groups_by_risk := [own for name, own in self.tables.items() if name.startswith("risk group")]:
            yield _by_risk(groups_by_risk, self.card.data.time or "time")

    def _yes_or_no(self) -> Iterator[ChartSection]:
        ranking, counts, classes = self.tables["ranking"], self.tables["thresholds"], self.card.schema.classes
        threshold = self.study.scores.get("threshold")
        own = int(np.abs(counts["at"] - threshold).argmin()) if threshold else None
        point = None if own is None else (counts["false"][own], counts["true"][own])
        lead = "All labels are counted together, so even their base rates would beat guessing here."
        if classes:
            lead = f"Positive means “{printable(classes[1], 60)}”, the second of the job's classes."
        yield ChartSection(
            "How well it ranks", lead, [charts.roc(ranking, point), charts.precision_recall(ranking, point)]
        )
        chart = charts.calibration(self.tables["calibration"], "predicted probability", "true rate")
        table = _thresholds(counts, ranking["false"][-1], ranking["true"][-1], own)
        yield ChartSection(
            "Probabilities and thresholds", self._on_average("predicted risk", "true rate"), [chart], table
        )

    def _on_average(self, said: str, found: str) -> str:
        groups = self.tables["calibration"]
        predicted, observed = (
            np.average(groups[key], weights=groups["rows"]) for key in ("predicted", "observed")
        )
        return f"The mean {said} is {percent(predicted)}, and the {found} {percent(observed)}."

    def importance(self) -> list[tuple[str, str, float]]:
        """Bars: a name, its figure, and its length."""
        ranked = sorted(self.study.importance.items(), key=lambda item: -item[1])[:MOST_IMPORTANT]
        helping = [(name, rise) for name, rise in ranked if rise >= 0.0005]
        return [(printable(name), f"+{100 * rise:,.1f}%", rise / helping[0][1]) for name, rise in helping]


def _share(top: float, bottom: float) -> str:
    return percent(top / bottom if bottom > 0 else None)


def _thresholds(counts: Columns, negatives: float, positives: float, own: int | None) -> TextTable:
    rows = []
    for place, (at, false, true) in enumerate(
        zip(counts["at"], counts["false"], counts["true"], strict=True)
    ):
        flagged, total = false + true, negatives + positives
        if place == own or 0 < flagged < total:
            shares = (flagged, total), (true, positives), (negatives - false, negatives), (true, flagged)
            cells = [_share(*pair) for pair in (*shares, (negatives - false, total - flagged))]
            rows.append([f"{at:.3g}" + " (own)" * (place == own), *cells])
    note = (
        "A row is flagged from this probability up; `unskew predict --threshold` sets it. PPV: the share of"
        " flagged rows that are positive. NPV: the share of the others that are negative."
    )
    marked = next((row[0] for row in rows if row[0].endswith(")")), None)
    return TextTable(["threshold", "flagged", "sensitivity", "specificity", "PPV", "NPV"], rows, marked, note)


def _labels(names: Sequence[str], columns: Columns) -> TextTable:
    forms = {
        "rows": ",.0f",
        "threshold": ".3g",
        "precision": ".1%",
        "recall": ".1%",
        "f1": ".3f",
        "auc": ".3f",
    }

    def cells(place: int) -> Iterator[str]:
        return ("-" if np.isnan(x := columns[key][place]) else format(x, form) for key, form in forms.items())

    rows = [[printable(name), *cells(place)] for place, name in enumerate(names)]
    note = "A rare label has a lower threshold, or it would never be given."
    return TextTable(
        ["label", "rows with it", "threshold", "precision", "recall", "F1", "AUC"], rows, note=note
    )


def _by_risk(groups: Sequence[Columns], time: str) -> ChartSection:
    pens = [Pen(name, colour) for name, colour in zip(_GROUPS[len(groups)], ("c0", "c1", "c6"), strict=False)]
    times, followed = groups[0]["time"], np.sum([group["at_risk"] for group in groups], 0)
    last = max(1, int(np.count_nonzero(followed >= 0.1 * followed[0])))
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, times[last - 1])
    moments = [float(tick) for tick in ticks if times[0] <= tick <= times[last - 1]]
    places = np.searchsorted(times, moments, "right") - 1

    def row(pen: Pen, group: Columns) -> list[str]:
        later = (f"{percent(group['observed'][at])} ({group['at_risk'][at]:,.0f})" for at in places)
        return [pen.label, f"{group['at_risk'][0]:,.0f}", f"{group['events'].sum():,.0f}", *later]

    headers = ["group", "rows", "events", *(f"at {amount(moment)}" for moment in moments)]
    note = "The share still without the event, and in brackets the rows that were followed about that long."
    table = TextTable(headers, [row(*pair) for pair in zip(pens, groups, strict=True)], note=note)
    chart = charts.survival(list(zip(pens, groups, strict=True)), time)
    return ChartSection("Who has the event, and when", charts=[chart], table=table, pens=pens)
