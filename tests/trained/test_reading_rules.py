"""A model reads files by the rules that it was trained under."""

import json

import pytest
import xlsxwriter

import unskew
from unskew.data.spec import NEWEST_RULES
from unskew.job.release import RELEASED


@pytest.mark.parametrize("rules", [1, NEWEST_RULES])
def test_a_model_keeps_its_rules_and_no_hash_holds_them(tmp_path, rules):
    job = unskew.Job.from_table({"rounds": 1, "method": "fedavg", "data": {"source": "digits"}})
    assert job.data.rules == NEWEST_RULES
    ruled = job.model_copy(update={"data": job.data.under(rules)})
    assert (ruled.hash, ruled.fingerprint(set())) == (job.hash, job.fingerprint(set()))
    unskew.simulate(ruled, tmp_path, report=False)
    assert unskew.load(tmp_path).reading.rules == rules

    card = json.loads((tmp_path / "model.json").read_text())
    assert (card["format"] == 1) == (rules == 1)  # or 0.1 would use the model, under its own rules
    (tmp_path / "model.json").write_text(json.dumps({key: card[key] for key in card if key != "rules"}))
    assert unskew.load(tmp_path).reading.rules == 1
    (tmp_path / "model.json").write_text(json.dumps(card | {"rules": NEWEST_RULES + 1}))
    with pytest.raises(unskew.InputError, match="Upgrade unskew"):
        unskew.load(tmp_path)


def test_a_run_that_goes_on_from_another_reads_percent_cells_on_its_scale(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "rates.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["rate", "label"])
        sheet.write_column(1, 0, [n % 45 / 50 for n in range(90)], book.add_format({"num_format": "0%"}))
        sheet.write_column(1, 1, ["ab"[n % 45 > 22] for n in range(90)])
    table = {"rounds": 1, "method": "fedavg", "data": {"source": "rates.xlsx"}, "simulation": {"sites": 3}}
    unskew.simulate(unskew.Job.from_table(table, tmp_path).under(RELEASED), tmp_path / "old", report=False)
    going_on = unskew.Job.from_table(table | {"model": {"weights": "old"}}, tmp_path)
    unskew.simulate(going_on, tmp_path / "new", report=False)
    model = unskew.load(tmp_path / "new")
    mean = model.read(tmp_path / "rates.xlsx").numbers("rate").mean()
    assert mean == pytest.approx(0.44) and abs(model.schema.columns[0].mean - mean) < 0.1
