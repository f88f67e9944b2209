"""Table 1 and survival curves against pandas and lifelines, and what they withhold."""

import lifelines
import numpy as np
import pytest
import statsmodels.duration.survfunc as survfunc
from scipy import linalg
from support.studies import InMemory, found, patients, split

from unskew.analyses.describe.counts import CellCounts, CellSizes
from unskew.analyses.describe.moments import MomentSums
from unskew.analyses.disclosure.suppression import withheld
from unskew.errors import BadMessage
from unskew.reports.analysis.tables import files, printed_table_one

PATIENTS = patients()
FIRST = np.arange(1000)
CURVES = {"data": {"label": "died", "time": "days"}}


def described(frame, by=None, **data):
    return found(frame, analysis={"name": "describe", **({"by": by} if by else {})}, data=data)


def test_table_one_is_that_of_the_pooled_rows():
    table = described(PATIENTS, "sex")
    for name, rows in {"all": PATIENTS, **dict(list(PATIENTS.groupby("sex")))}.items():
        group = table.groups[name]
        assert group.rows == len(rows)
        assert group.columns["stage"].levels == rows.stage.value_counts().to_dict()
        for column in ("age", "crp", "ill", "pressure", "visits", "days"):
            own, values = group.columns[column], rows[column].dropna()
            assert (own.missing, own.approximate) == (len(rows) - len(values), False)
            assert [own.mean, own.sd] == pytest.approx([values.mean(), values.std()], rel=1e-12)
            for quartile, share in zip(own.quartiles, (0.25, 0.5, 0.75), strict=True):
                assert values.quantile(share - 0.02) <= quartile <= values.quantile(share + 0.02), column


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1.0), (0.0, 1e-7), (-5e11, 1e9)])
@pytest.mark.slow
def test_numbers_of_any_size(offset, unit):
    values = offset + unit * np.random.default_rng(0).lognormal(0, 0.5, 1000)
    own = described(PATIENTS[["site"]].assign(x=values, age=PATIENTS.age)).groups["all"].columns["x"]
    assert own.sd == pytest.approx(values.std(ddof=1), rel=1e-6)
    assert np.quantile(values, 0.48) <= own.quartiles[1] <= np.quantile(values, 0.52)


def test_dates_flags_and_whole_numbers_are_printed_as_such():
    days = np.datetime64("2019-03-01") + FIRST * 7 % 1000
    table = described(PATIENTS[["site", "age", "ill"]].assign(seen=days.astype(str)), dates=["seen"])
    own, printed = table.groups["all"].columns["seen"], dict(printed_table_one(table).rows[::-1])

    assert (own.mean[:9], own.sd_days) == ("2020-07-1", pytest.approx(FIRST.std(ddof=1)))
    assert abs((np.array(own.quartiles, "M8[D]") - np.sort(days)[[250, 500, 750]]).astype(int)).max() <= 20
    assert (
        f"{own.mean} (289 days)" in str(printed_table_one(table).rows)
        and own.mean in files(table)["table1"].csv()
    )
    assert printed["    1 "] == f"{PATIENTS.ill.sum()} ({PATIENTS.ill.mean():.1%})"
    assert all(quartile % 1 == 0 for quartile in table.groups["all"].columns["age"].quartiles)


def test_a_column_that_a_site_lacks_is_missing_there():
    frames = split(PATIENTS[["site", "age", "pressure", "stage"]])
    frames["1"] = (
        frames["1"].drop(columns=["pressure", "stage"]).assign(weight=70.0 + FIRST[: len(frames["1"])] % 9)
    )
    table = InMemory(frames, analysis={"name": "describe"}).conclusion().finding
    columns = table.groups["all"].columns

    assert columns["pressure"].missing == columns["stage"].missing == len(frames["1"])
    assert columns["pressure"].mean == pytest.approx(PATIENTS.pressure[PATIENTS.site != 1].mean())
    assert table.inventory["1"] == {"age": "number", "weight": "number"} and "weight" in table.left_out


@pytest.mark.parametrize(
    "values",
    [
        np.where(FIRST == 9, 48213.0, 0.0),
        np.where(FIRST < 2, 1e6, PATIENTS.age),
        np.where(FIRST < 4, 0.0, 1.0),
        np.where(FIRST < 4, PATIENTS.age, np.nan),
    ],
)
def test_no_mean_is_that_of_a_few_people(values):
    sites = InMemory(split(PATIENTS[["site", "age"]].assign(x=values)), analysis={"name": "describe"})
    own = sites.conclusion().finding.groups["all"].columns.get("x")

    assert own is None or (own.mean, own.sd) == (None, None)
    moments = sites.last(MomentSums)
    if len(moments.opened) > 1:
        with pytest.raises(BadMessage, match="too few people"):
            sites.sum(moments.model_copy(update={"opened": (2, 2)}))


def test_everybody_less_the_groups_gives_no_small_group_back():
    arm = np.select([FIRST < 12, FIRST < 300], ["small", "middle"], "large")
    frame = PATIENTS[["site", "age"]].assign(
        arm=arm, dose=np.where((FIRST > 1) & (FIRST < 12), np.nan, PATIENTS.pressure)
    )
    sites = InMemory(split(frame), analysis={"name": "describe", "by": "arm"})
    groups = sites.conclusion().finding.groups
    age, dose = ({name: own.columns[column] for name, own in groups.items()} for column in ("age", "dose"))

    assert age["small"].mean == pytest.approx(frame.age[:12].mean()) and age["small"].quartiles is None
    assert [name for name, own in age.items() if own.sd is None] == ["middle", "small"]
    assert [name for name, own in dose.items() if own.mean is None] == ["middle", "small"]
    moments = sites.last(MomentSums)
    more = tuple(
        2 if own.groups == (1,) else n for own, n in zip(moments.series, moments.opened, strict=True)
    )
    with pytest.raises(BadMessage, match="too few people"):
        sites.sum(moments.model_copy(update={"opened": more}))


def test_rare_groups_count_together_and_a_handful_has_a_mean():
    frame = PATIENTS[["site", "age"]].assign(
        arm=np.where(FIRST < 6, (FIRST // 3).astype(str), np.where(FIRST < 11, "five", "large"))
    )
    table = described(frame, "arm")
    assert {name: own.rows for name, own in table.groups.items()} == {"all": 1000, "five": 5, "large": 989}
    assert table.groups["five"].columns["age"].mean == pytest.approx(frame.age[6:11].mean())
    assert table.ungrouped["(other)"].rows == 6


def test_a_mean_does_not_give_a_few_gaps_away():
    frame = PATIENTS[["site"]].assign(age=np.where(FIRST < 3, np.nan, PATIENTS.age))
    own = described(frame).groups["all"].columns["age"]
    assert own.missing is None and own.approximate
    assert 1e-6 < abs(own.mean - frame.age.mean()) < 0.03


def test_the_server_never_opens_a_small_cell():
    stage = np.where(
        (FIRST < 40) & (PATIENTS.sex == "F") | (PATIENTS.sex.eq("M").idxmax() == FIRST), "IV", PATIENTS.stage
    )
    sites = InMemory(
        split(PATIENTS[["site", "sex"]].assign(stage=stage)), analysis={"name": "describe", "by": "sex"}
    )
    groups = sites.conclusion().finding.groups

    assert groups["all"].columns["stage"].levels["IV"] == (stage == "IV").sum()
    assert groups["M"].columns["stage"].levels["IV"] is groups["F"].columns["stage"].levels["IV"] is None
    assert not any(np.isin(total, (1, 2, 3, 4)).any() for _, total in sites.opened)
    counts = sites.last(CellCounts)
    claimed = counts.cells.model_copy(update={"tickets": counts.cells.tickets.clip(min=1)})
    with pytest.raises(BadMessage, match="no proof"):
        sites.sum(counts.model_copy(update={"cells": claimed}))
    assert isinstance(counts.cells.gate, CellSizes)


def test_no_sum_of_margins_gives_a_small_cell():
    rng, protected = np.random.default_rng(0), 0
    for _ in range(300):
        inner = rng.choice([0, 1, 3, 7, 40], rng.integers(2, 6, 2), p=[0.15, 0.1, 0.05, 0.3, 0.4])
        table = np.vstack([inner.sum(0), inner])
        few = (table > 0) & (table < 5)
        if (inner.sum(1) < 5).any():
            continue
        hidden = withheld(few, table >= 5, table[0] < 20)
        rows, levels = np.nonzero(hidden)
        by_row, by_level = (np.equal.outer(np.unique(own), own) * 1.0 for own in (rows, levels))
        free = linalg.null_space(np.vstack([by_row, by_level * np.where(rows, 1, -1)])) if len(rows) else None
        if (inner.sum(0) >= 5).all() and few.any():  # so the levels could be the groups
            turned = np.vstack([inner.sum(1), inner.T])
            other = withheld((turned > 0) & (turned < 5), turned >= 5, turned[0] < 20)
            assert hidden.all() or other.all() or (hidden[1:] == other[1:].T).all(), table
        assert hidden[few].all() and (few.any() or not hidden.any())
        if few.any():
            assert (np.abs(free[few[rows, levels]]).max(1) > 1e-6).all(), table
            assert not np.isin((table * hidden).sum(1), (1, 2, 3, 4)).any(), table
            protected += not hidden.all()
    assert protected > 150


def censored_in_turn(kind):
    rng = np.random.default_rng(3)
    until = rng.weibull(1.3, 1000) * np.where(PATIENTS.sex == "M", 300, 420)
    lost = {
        "evenly": rng.uniform(0, 900, 1000),
        "in clumps": rng.choice([182.5, 365, 730], 1000),
        "in years": rng.uniform(0, 1800, 1000),
        "early": rng.exponential(150, 1000),
    }[kind]
    days = np.minimum(until, lost)
    return PATIENTS.assign(days=days // 150 if kind == "in years" else days, died=(until <= lost) * 1)


@pytest.mark.parametrize("kind", ["evenly", "in clumps", "in years", "early"])
def test_curves_are_within_a_hundredth_of_lifelines(kind):
    frame = censored_in_turn(kind)
    curves = found(frame, analysis={"name": "kaplan-meier", "by": "sex"}, **CURVES)
    for name, rows in frame.groupby("sex"):
        own, pooled = curves.groups[name], lifelines.KaplanMeierFitter().fit(rows.days, rows.died)
        assert own.survival == pytest.approx(pooled.predict(own.times).tolist(), abs=0.01)
        band = pooled.confidence_interval_.asof(own.times)
        assert [*own.low, *own.high] == pytest.approx(band.to_numpy().T.ravel(), abs=0.02)
        assert own.at_risk == pytest.approx([(rows.days > time).sum() for time in own.times], abs=4)
        assert np.cumsum(own.events).tolist() == [rows.died[rows.days <= time].sum() for time in own.times]
        assert min(own.events) >= 5 and sum(own.events) > 0.7 * rows.died.sum()
    stratified = survfunc.survdiff(frame.days, frame.died, frame.sex, strata=frame.site)
    assert curves.logrank_p == pytest.approx(stratified[1], rel=1e-6)


def test_one_curve_of_many_rows():
    frame = patients(3300)
    own = found(frame, analysis={"name": "kaplan-meier"}, **CURVES).groups["all"]
    pooled = lifelines.KaplanMeierFitter().fit(frame.days, frame.died)
    assert len(own.times) > 40 and own.survival == pytest.approx(
        pooled.predict(own.times).tolist(), abs=0.005
    )


@pytest.mark.slow
def test_a_group_with_three_events_has_no_curve():
    frame = PATIENTS.assign(died=np.where(PATIENTS.stage == "I", FIRST < 6, PATIENTS.died) * 1)
    assert 0 < frame.died[frame.stage == "I"].sum() < 5
    curves = found(frame, analysis={"name": "kaplan-meier", "by": "stage"}, **CURVES)
    assert curves.groups["I"].times == [] and curves.groups["II"].times and "I has too few" in curves.notes[0]
