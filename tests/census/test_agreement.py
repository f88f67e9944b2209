"""A site whose unit or coding is not the others' is named before training, and real skew is not."""

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_iris, load_wine
from support.censuses import counted

import unskew
from unskew import InputError

SURVIVAL = {"label": "died", "time": "time"}


def hospitals(*changes, odd=("wyvern",), sites=("north", "south", "east", "wyvern"), rows=200):
    rng, frames = np.random.default_rng(0), {}
    for site in sites:
        creatinine, sex = rng.lognormal(0, 0.3, rows).round(2), rng.choice(["F", "M"], rows)
        until, lost = rng.exponential(900 * creatinine**-4), rng.uniform(0, 2500, rows)
        columns = {"creatinine": creatinine, "sex": sex, "celsius": rng.normal(37, 0.6, rows).round(1)}
        columns |= {"smokes": rng.integers(0, 2, rows), "time": np.minimum(until, lost).round(1)}
        columns["haemoglobin"] = np.random.default_rng(len(frames)).normal(13, 1.8, rows).round(1)
        frame = pl.DataFrame(columns | {"died": (until <= lost) * 1})
        frames[site] = frame.with_columns(changes) if site in odd else frame
    return frames


MISTAKES = {
    "creatinine": pl.col("creatinine") * 88.4,
    "celsius": pl.col("celsius") * 1.8 + 32,
    "time": pl.col("time") / 30.44,
    "sex": pl.col("sex").replace({"F": "female", "M": "male"}),
    "smokes": pl.col("smokes") + 1,
    "died": (1 - pl.col("died")).alias("died"),
}


SOME = pl.int_range(200) % 12 == 0
SUBTLER = [
    ("sex", pl.col("sex").replace({"F": "W"})),
    ("sex", pl.col("sex").replace({"F": None, "M": "yes"})),
    ("smokes", pl.col("smokes").replace({0: None})),
    ("haemoglobin", pl.col("haemoglobin") * 0.62),
    ("haemoglobin", pl.when(~SOME).then("haemoglobin").otherwise(0)),
]


@pytest.mark.parametrize(("column", "change"), SUBTLER)
def test_one_renamed_value_a_tick_box_a_near_unit_and_zeros_for_gaps(tmp_path, column, change):
    frames = hospitals(change)
    if frames["wyvern"]["sex"].has_nulls():
        answers = pl.col("sex").replace({"F": "no", "M": "yes"})
        frames = {site: own.with_columns(answers) for site, own in frames.items()}
    with pytest.raises(InputError, match=rf"together\. wyvern: its column '{column}'[^:]*$"):
        counted(tmp_path, frames, data=SURVIVAL)


def test_a_column_that_only_an_expression_reads_is_compared_too(tmp_path):
    data = SURVIVAL | {"derive": {"renal": "creatinine > 1.3"}, "use": ["renal", "sex"]}
    with pytest.raises(InputError, match=r"together\. wyvern: its column 'creatinine'[^:]*$"):
        counted(tmp_path, hospitals(MISTAKES["creatinine"]), data=data)


def test_under_epsilon_only_the_odd_site_is_told(tmp_path, caplog):
    for factor in 88.4, 1 / 88.4, 1:
        caplog.clear()
        found = counted(
            tmp_path,
            hospitals(pl.col("creatinine") * factor, rows=1000),
            data={"label": "died", "ignore": ["time"]},
            privacy={"epsilon": 5},
        )
        told = {n: "".join(s.census.warnings(found.schema, s.rows.train)) for n, s in found.sites.items()}
        assert [site for site in told if "another unit" in told[site]] == ["wyvern"] * (factor != 1)


@pytest.mark.parametrize(
    ("column", "guard"), [*((column, True) for column in MISTAKES), ("time", False), ("sex", False)]
)
def test_the_odd_site_and_its_column_are_named_there_and_at_the_server(tmp_path, caplog, column, guard):
    with pytest.raises(
        InputError, match=rf"together\. wyvern: its column '{column}'[^:]*data\.differs[^:]*$"
    ):
        counted(tmp_path, hospitals(MISTAKES[column]), guard=guard, data=SURVIVAL)
    assert [f"wyvern: column '{column}'" in line for line in caplog.messages] == [True]


def test_columns_that_really_differ_are_let_through(tmp_path):
    frames = hospitals(*(MISTAKES[name] for name in ("creatinine", "sex")))
    assert counted(tmp_path, frames, data=SURVIVAL | {"differs": ["Creatinine", "sex"]}).schema.columns


def test_two_odd_sites_of_five_are_both_named(tmp_path):
    with pytest.raises(InputError) as stop:
        counted(tmp_path, hospitals(MISTAKES["creatinine"], odd="de", sites="abcde"), data=SURVIVAL)
    assert [site for site in "abcde" if f" {site}: " in str(stop.value)] == ["d", "e"]


def test_times_whose_cells_give_another_unit_are_named(tmp_path):
    def written(site):
        return pl.format("{} " + ("weeks" if site == "wyvern" else "days"), "time").alias("time")

    frames = {site: own.with_columns(written(site)) for site, own in hospitals().items()}
    with pytest.raises(InputError, match="wyvern: its column 'time' is in weeks"):
        counted(tmp_path, frames, data=SURVIVAL)


@pytest.mark.parametrize("change", [MISTAKES["died"], pl.col("died").replace_strict({0: "no", 1: "yes"})])
def test_classes_that_are_swapped_or_spelt_otherwise_are_named(tmp_path, change):
    with pytest.raises(InputError, match=r"together\. wyvern: its column 'died'[^:]*$"):
        counted(tmp_path, hospitals(change), data={"label": "died", "ignore": ["time"]})


def test_a_renamed_column_is_named_and_the_job_does_not_go_on_without_that_site(tmp_path):
    frames = hospitals()
    frames["wyvern"] = frames["wyvern"].rename({"creatinine": "krea"})
    with pytest.raises(InputError, match="wyvern: its column 'creatinine' is missing"):
        counted(tmp_path, frames, data=SURVIVAL)


def test_a_blind_server_hears_no_columns_name(tmp_path):
    with pytest.raises(InputError, match="wyvern: one of its columns") as stop:
        counted(tmp_path, hospitals(MISTAKES["creatinine"]), data=SURVIVAL, privacy={"blind_server": True})
    assert "creatinine" not in str(stop.value)


@pytest.mark.parametrize("load", [load_iris, load_wine])
def test_one_class_at_each_site_is_skew(tmp_path, load):
    x, y = load(return_X_y=True)
    frame = pl.DataFrame(x, [f"x{n}" for n in range(x.shape[1])]).with_columns(label=y)
    assert counted(tmp_path, {f"site-{c}": frame.filter(label=c) for c in range(3)}).schema.classes


def test_another_scanner_in_place_of_a_common_one_is_skew(tmp_path):
    def scanners(site):
        return pl.col("sex").replace({"F": "GE", "M": "Philips" if site == "wyvern" else "Siemens"})

    frames = {site: own.with_columns(scanner=scanners(site)) for site, own in hospitals().items()}
    assert len(counted(tmp_path, frames, data=SURVIVAL).column("scanner").categories) == 3


def test_sicker_patients_short_follow_up_own_wards_and_wrong_labels_are_skew(tmp_path):
    wrong = pl.when(pl.int_range(200) % 5 < 2).then(1 - pl.col("died")).otherwise("died").alias("died")
    frames = hospitals(pl.col("creatinine") * 1.7, pl.col("time") / 4, wrong)
    frames = {
        s: own.with_columns(ward=pl.format(s + "{}", pl.int_range(200) % 2)) for s, own in frames.items()
    }
    assert len(counted(tmp_path, frames, data=SURVIVAL).run.census.sites) == 4


@pytest.mark.parametrize("privacy", [{}, {"guard": False}, {"epsilon": 8}])
def test_the_finding_is_the_second_class_whatever_the_alphabet_says(tmp_path, privacy):
    state = pl.col("died").replace_strict({0: "well", 1: "ill"})
    frames = {site: own.with_columns(state) for site, own in hospitals().items()}
    found = counted(tmp_path, frames, data={"label": "died", "ignore": ["time"]}, privacy=privacy)
    assert found.schema.classes == ("well", "ill")


def test_pixels_on_another_scale_stop_the_job_and_the_model(tmp_path):
    x, y = np.random.default_rng(0).random((3, 60, 1, 4, 4)), np.arange(60) % 2
    for site, own, white in zip("abc", x, (255, 255, 1), strict=True):
        np.savez(tmp_path / f"{site}.npz", x=own * white, y=y)

    def run(sites):
        table = {"data": {"source": [f"{s}.npz" for s in sites]}, "model": {"name": "linear"}, "rounds": 1}
        unskew.simulate(unskew.Job.from_table(table, tmp_path), tmp_path / sites, report=False)
        return unskew.load(tmp_path / sites)

    with pytest.raises(InputError, match=r"together\. c: its pixels run from 0 to 1"):
        run("abc")
    with pytest.raises(InputError, match="pixels run to 1, and the model's ran to 255"):
        run("ab").predict(tmp_path / "c.npz")
