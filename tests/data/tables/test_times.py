"""Dates whose form doesn't say all: compact times, centuries, stand-ins and zones."""

import datetime as dt
import zoneinfo

import numpy as np
import pytest
from support.data_files import table

from unskew.census.stages import local_schema, plain_schema
from unskew.data.memory import from_memory
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job.init.starter import starter_job
from unskew.trained.inputs import reading_keys

EPOCH = dt.datetime(1970, 1, 1)
SPEC = DataSpec(label="y", dates=["at"])
YORK, BERLIN = zoneinfo.ZoneInfo("America/New_York"), zoneinfo.ZoneInfo("Europe/Berlin")


def drawn(first, last, rows=200):
    minutes = np.random.default_rng(0).integers(0, (last - first) * 525_600, rows).tolist()
    return [dt.datetime(first, 1, 1) + dt.timedelta(minutes=minute) for minute in minutes]


def site(cells, spec=SPEC):
    return from_memory({"at": cells, "y": np.arange(len(cells)) % 2}, spec, labelled=True)


def read(raw):
    return [None if np.isnan(s) else EPOCH + dt.timedelta(seconds=s) for s in raw.numbers("at")]


def as_a_model_reads(trained_on, cells, spec=SPEC, **flags):
    reading = reading_keys(spec, local_schema(site(trained_on, spec), spec)).model_copy(update=flags)
    return read(from_memory({"at": cells}, reading))


@pytest.mark.parametrize(
    "cell",
    ["202401311400", 202401311400, 202401311400.0, "2024013114", "20240131 1400", "20240131140000.123-0500"],
)
def test_hl7_times_of_any_precision(cell):
    assert read(site([cell])) == [dt.datetime(2024, 1, 31, 14)]


def test_years_of_two_digits_that_would_lie_in_the_future_need_their_century(tmp_path):
    born = [dt.datetime(t.year, t.month, t.day) for t in drawn(1922, 1990)]
    cells = [f"{day:%d/%m/%y}" for day in born]
    with pytest.raises(InputError, match=r'two digits.*data\.first_year = \{ "at" = 19[01]\d \}'):
        site(cells)
    assert read(site(cells, DataSpec(label="y", dates=["at"], first_year={"at": 1910}))) == born
    table(tmp_path, "t", at=cells, y=[0, 1] * 100)
    assert (
        "\nfirst_year = {" in starter_job([str(tmp_path / "t.csv")], tmp_path, label="y", columns=None).text
    )
    assert [t.year for t in as_a_model_reads(born, ["13/02/39", "13/02/70"])] == [1939, 1970]
    assert as_a_model_reads(drawn(2015, 2024), ["13/02/25"])[0].year == 2025


@pytest.mark.parametrize(
    "cell",
    ["1900-01-01", "30.12.1899", "1753-01-01 00:00:00", "0001-01-01T00:00:00", "12/31/9999", "1970-01-01", 0],
)
def test_a_date_that_stands_for_none_is_a_gap(cell):
    seen = drawn(2020, 2024)
    assert read(site([*map(str, seen), cell])) == [*seen, None]
    assert as_a_model_reads(seen, [cell]) == [None]


def test_such_dates_are_real_where_they_can_be():
    born = [*drawn(1950, 1990), dt.datetime(1970, 1, 1)]
    assert read(site(born)) == born
    assert site(["1899-12-30 14:30", "1899-12-30 00:00"]).numbers("at (hour)").tolist() == [14.5, 0]


@pytest.mark.parametrize(("years", "day"), [((1950, 1990), "01/01/1970"), ((2020, 2024), "11/11/1911")])
def test_a_suspect_date_stops_the_job_until_it_is_listed(years, day):
    cells = [*(f"{t:%d/%m/%Y}" for t in drawn(*years)), *[day] * 20]
    with pytest.raises(InputError, match=r"20 rows have the date.*data\.missing") as refusal:
        site(cells)
    assert read(site(cells, DataSpec(label="y", dates=["at"], **refusal.value.guess))).count(None) == 20


def test_the_same_moments_in_another_zone_are_converted_or_refused():
    utc = [t.replace(tzinfo=dt.UTC) for t in drawn(2023, 2024)]
    local, berlin = ([t.astimezone(zone) for t in utc] for zone in (YORK, BERLIN))
    clock = [t.replace(tzinfo=None) for t in local]
    unix = [int(t.timestamp()) for t in utc]
    assert as_a_model_reads(local, local) == as_a_model_reads(clock, local) == clock
    assert as_a_model_reads(utc, local) == as_a_model_reads(utc, unix) == drawn(2023, 2024)
    for trained_on, cells in ((local, utc), (clock, utc), (local, berlin), (clock, unix)):
        with pytest.raises(InputError, match="--time-zone"):
            as_a_model_reads(trained_on, cells)
        assert as_a_model_reads(trained_on, cells, time_zone="America/New_York") == clock


def test_one_site_in_utc_beside_local_ones_needs_the_zone():
    utc = [t.replace(tzinfo=dt.UTC) for t in drawn(2023, 2024)]
    local = [t.astimezone(YORK) for t in utc]
    with pytest.raises(InputError, match=r"in UTC, unlike other sites'.*data\.time_zone"):
        plain_schema([site(local), site(utc)], SPEC)
    spec = DataSpec(label="y", dates=["at"], time_zone="America/New_York")
    assert read(site(utc, spec)) == read(site(local))
    assert read(site(["2024-01-31T00:00:00Z"], spec)) == [dt.datetime(2024, 1, 31)], "a plain date stays"
