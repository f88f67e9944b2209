"""Dates: how they are read, what the sites agree on, and what a model gets."""

import datetime as dt

import numpy as np
import onnxruntime
import pytest
import torch
import xlsxwriter
from support.data_files import table
from support.saved_runs import parsed, save_run
from typer.testing import CliRunner

import unskew
from unskew.census.stages import local_schema, plain_schema, survey
from unskew.cli import build_app
from unskew.cli.init import command as init
from unskew.data.raw import RawData
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.data.tables.review import review
from unskew.errors import InputError
from unskew.trained.inputs import reading_keys

SPEC = DataSpec(label="y", dates=["seen"])
EPOCH = dt.datetime(1970, 1, 1)


def site(tmp_path, cells, spec=SPEC, name="site", **others):
    return table(tmp_path, name, spec, seen=cells, **others, y=["ab"[n % 2] for n in range(len(cells))])


def read(raw):
    return [None if np.isnan(s) else str(EPOCH + dt.timedelta(seconds=s)) for s in raw.numbers("seen")]


def moments(n, seed=0, years=3):
    minutes = np.random.default_rng(seed).integers(0, years * 365 * 1440, n).tolist()
    return [dt.datetime(2021, 1, 1) + dt.timedelta(minutes=minute) for minute in minutes]


def written(dates, form):
    return [date.strftime(form) for date in dates]


def test_every_usual_form_is_read(tmp_path):
    days = [
        "2024-01-31",
        "2024/1/31",
        "2024.01.31",
        "20240131",
        "31.01.2024",
        "31. 1. 2024",
        "31/1/24",
        "1/31/2024",
        "31-Jan-24",
        "31JAN2024",
        "January 31st, 2024",
        "Wed, 31 Jan 2024",
        "31. Januar 2024",
        "31 de enero de 2024",
        "2024年1月31日",
        "２０２４/０１/３１",
        "45322",
        "2024-01-31T00:00:00Z",
        "1/31/2024 12:00 AM",
    ]
    assert set(read(site(tmp_path, days))) == {"2024-01-31 00:00:00"}
    times = [
        "2024-01-31 14:05:00",
        "2024-01-31T14:05:00.250+01:00",
        "2024-01-31 14:05 UTC",
        "1/31/2024 2:05 PM",
        "31.01.2024, 14:05",
        "31JAN2024:14:05:00",
        "20240131140500",
        "20240131T140500Z",
        "1706709900",
        "1706709900000",
        "45322.586805556",
        "Jan 31, 2024 at 2:05:00 p.m.",
        "2024-01-31 14:05:00-0500",
    ]
    assert {read(site(tmp_path, [time]))[0] for time in times} == {"2024-01-31 14:05:00"}
    others = {"2024-03": "2024-03-01", "Mär 2024": "2024-03-01", "1 juillet 1955": "1955-07-01"}
    others |= {"13/2/55": "1955-02-13", "1987": "1987-01-01", "14:05": "1970-01-01 14:05"}
    assert all(map(str.startswith, read(site(tmp_path, list(others))), others.values()))


def test_gaps_and_impossible_dates(tmp_path):
    spec = DataSpec(label="y", dates="seen", missing={"seen": ["1900-01-01"], "*": [0]})
    gaps = ["", "NA", "unknown", "0000-00-00", "1900-01-01", "0", "2023-02-29"]
    raw = site(tmp_path, [*gaps, *written(moments(30), "%F")], spec)
    assert read(raw)[:7] == [None] * 7
    schema = local_schema(raw, spec)
    assert [(c.flag_missing, c.missing) for c in schema.columns] == [(True, ())] + [(False, ())] * 6
    [warning] = review(schema, raw)
    assert "among its dates, taken as missing: '2023-02-29' in line 8" in warning
    with pytest.raises(InputError, match=r"should hold dates.*'2024-01-31 25:00' in line 2, 'spring'"):
        local_schema(site(tmp_path, ["2024-01-31 25:00", "spring", "2024-01-31"]), SPEC)


def test_the_parts_are_those_of_the_calendar(tmp_path):
    dates = [dt.datetime(1900, 3, 1), dt.datetime(1969, 12, 31, 23), dt.datetime(2024, 12, 31), *moments(50)]
    raw = site(tmp_path, written(dates, "%F %T"))
    assert raw.numbers("seen (weekday)").tolist() == [date.weekday() for date in dates]
    assert raw.numbers("seen (day of year)").tolist() == [date.timetuple().tm_yday - 1 for date in dates]
    hours = np.array([date.hour + date.minute / 60 for date in dates])
    assert raw.numbers("seen (hour)") == pytest.approx(hours)
    assert raw.numbers("seen (hour, cos)") == pytest.approx(np.cos(hours * np.pi / 12), abs=1e-8)


def test_a_workbooks_dates_are_read(tmp_path):
    dates = moments(5)
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "d/m/yy h:mm"}) as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["seen", *dates])
        sheet.write_column(0, 1, "yababa")
    assert read(read_data(tmp_path / "a.xlsx", SPEC)) == list(map(str, dates))


def test_day_or_month_first_is_never_guessed_silently(tmp_path, caplog):
    def month(cells, order=None, **others):
        spec = DataSpec(label="y", dates=["seen", *others], date_order=order)
        return int(read(site(tmp_path, cells, spec, **others))[0][5:7])

    assert month(["01/02/2024", "13/02/2024"]) == month(["01.02.2024"]) == month(["01/02/2024"], "dmy") == 2
    assert month(["01/02/2024", "02/13/2024"]) == month(["01/02/2024"], left=["03/31/2024"]) == 1
    assert month(["24/03/01", "24/03/31"], "ymd") == 3
    for cells in (["01/02/2024"], ["01/02/2024", "13/02/2024", "02/13/2024"]):
        with pytest.raises(InputError, match=r"line 2, column 'seen': '01/02/2024'.*data\.date_order"):
            month(cells)
    assert not caplog.text
    assert month(["01/02/2024", "02/13/2024"], "dmy") == 1
    assert "is read month first" in caplog.text


def test_sites_that_write_dates_differently_give_the_pooled_inputs(tmp_path):
    dates, forms = moments(90), {"uk": "%d/%m/%Y %H:%M", "us": "%m/%d/%y %I:%M %p", "iso": "%FT%T"}
    sites = [site(tmp_path, written(dates[n::3], forms[name]), name=name) for n, name in enumerate(forms)]
    pooled = site(tmp_path, written(dates[::3] + dates[1::3] + dates[2::3], "%F %T"))
    schema, rows = plain_schema(sites, SPEC), torch.arange(90)
    expected = local_schema(pooled, SPEC).encode(pooled).take(rows)
    torch.testing.assert_close(schema.encode(RawData.concat(sites)).take(rows), expected)
    assert expected.shape == (90, 10)
    assert [plain_schema(sites[n:], SPEC).columns[0].date for n in range(3)] == ["both", "mdy", "neither"]
    assert len({tuple(survey("layout", raw, SPEC, {}).words) for raw in sites}) == 1

    (tmp_path / "new.csv").write_text("seen\n01/02/2024\n")
    with pytest.raises(InputError, match="--date-order"):
        read_data(tmp_path / "new.csv", reading_keys(SPEC, schema), labelled=False)
    for row in range(5):  # as `split` writes them, a few rows need no others to be read
        one = sites[1].take([row])
        assert read_data(one.save(tmp_path, "one"), SPEC).digest() == one.digest()


@pytest.fixture(scope="module")
def weekends(tmp_path_factory):
    root, dates = tmp_path_factory.mktemp("weekends"), moments(300)
    cells = ["" if n % 20 == 0 else cell for n, cell in enumerate(written(dates, "%m/%d/%Y %H:%M"))]
    raw = table(root, "all", SPEC, seen=cells, y=["rest" if date.weekday() > 4 else "work" for date in dates])
    save_run(root, raw.name, {"label": "y", "dates": ["Seen"]}, {"name": "linear"}, steps=200)
    return root


def test_a_model_reads_each_date_as_training_did(weekends, tmp_path, caplog):
    def predictions(*cells, flags=()):
        (tmp_path / "new.csv").write_text("\n".join(["seen", *cells]))
        done = CliRunner().invoke(build_app(), ["predict", str(weekends), str(tmp_path / "new.csv"), *flags])
        return [row["prediction"] for row in parsed(done.stdout)]

    assert predictions("04/03/2022") == predictions("2022-04-03") == ["rest"]  # a Sunday; 4 March is a Friday
    assert predictions("04/03/2022", flags=["--date-order", "dmy"]) == ["work"]
    model, dates = unskew.load(weekends), moments(40, seed=1)
    cells = written(dates, "%m/%d/%Y %H:%M")
    together = model.predict_proba({"seen": cells})
    np.testing.assert_allclose([model.predict_proba({"seen": c})[0] for c in cells], together, atol=1e-6)
    np.testing.assert_array_equal(model.predict_proba({"seen": dates}), together)
    model.predict({"seen": "2040-01-01"})
    assert "has dates around 2040-01-01 here" in caplog.text


def test_the_exported_model_takes_iso_dates(weekends, tmp_path):
    model = unskew.load(weekends)
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    cells = [
        "2022-04-03",
        "",
        "NA",
        "2024-02-29T23:59:59.9",
        "2021-01-01 07:30",
        "2023-12-31T10:00:00",
    ]
    cells += [
        "1900-03-01",
        "1900-01-01",
        "1969-12-30",
        "2000-03-01 01:02:03",
        *written(moments(200, 2), "%F %T"),
    ]
    for chosen in (cells[:1], cells[1:2], cells):
        (found,) = session.run(["probabilities"], {"seen": np.array(chosen, dtype=object)})
        np.testing.assert_allclose(found, model.predict_proba({"seen": chosen}), atol=1e-5)
    for unlike_training in ("04/03/2022", "2022-04-03T10:00:00Z"):
        with pytest.raises(Exception, match="Cast"):
            session.run(None, {"seen": np.array([unlike_training], dtype=object)})


def test_init_lists_the_dates_and_the_job_learns_from_them(tmp_path):
    dates, rng = moments(600), np.random.default_rng(0)
    columns = {
        "admitted": written(dates, "%d/%m/%Y %H:%M"),
        "born": written(moments(600, 1), "%Y%m%d"),
        "visit date": rng.integers(44_000, 45_000, 600),
        "billed": [f"0{1 + n % 9}/0{1 + n % 7}/2024" for n in range(600)],
        "year": rng.integers(1990, 2020, 600),
        "pay": rng.integers(44_000, 45_000, 600),
        "version": [f"1.{n % 4}.{n % 3}" for n in range(600)],
    }
    raw = table(
        tmp_path, "a", DataSpec(), **columns, y=["day" if 8 <= d.hour < 20 else "night" for d in dates]
    )
    assert "list it in data.dates" in str(review(local_schema(raw, DataSpec()), raw))
    init([raw.name], out=tmp_path)
    job = unskew.Job.load(tmp_path / "job.toml", ["model.name=linear", "simulation.sites=3", "rounds=30"])
    assert job.data.dates == ("admitted", "born", "visit date", "billed")
    assert unskew.simulate(job, tmp_path / "run", report=False)["accuracy"] > 0.9


def test_mistakes_in_the_key_are_named(tmp_path):
    raw = site(tmp_path, written(moments(30), "%F"), spec := DataSpec(label="y", dates=["sen"]))
    with pytest.raises(InputError, match=r"data\.dates names the column 'sen'.*did you mean 'seen'"):
        local_schema(raw, spec)
    with pytest.raises(InputError, match="'seen' is in `dates`"):
        unskew.Job.from_table({"data": {"dates": ["seen"], "numeric": ["Seen"]}})
    cells, as_numbers = (
        np.arange(45_000, 45_090, 3)[::-1] + np.arange(30) % 2,
        DataSpec(label="y", numeric="seen"),
    )
    earlier = local_schema(site(tmp_path, cells, as_numbers), as_numbers)
    with pytest.raises(InputError, match=r"seen was not in data\.dates"):
        local_schema(site(tmp_path, cells), SPEC).adopt(earlier)


def test_init_leaves_out_the_dates_from_which_follow_up_was_counted(tmp_path):
    from unskew.job.init.starter import starter_job

    rows = [f"2024-01-01,2024-01-{2 + n % 25:02},{40 + n % 7},{1 + n % 25},{n % 2}" for n in range(50)]
    (tmp_path / "a.csv").write_text("\n".join(["admitted,last_seen,age,days,died", *rows]))
    text = starter_job([str(tmp_path / "a.csv")], tmp_path, label="died", columns=None, time="days").text
    assert '# dates = ["admitted", "last_seen"]' in text and "\ndates" not in text
