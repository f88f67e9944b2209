"""A model reads files by the rules that it was trained under."""

import json

import pytest

import unskew
from unskew.data.spec import NEWEST_RULES


@pytest.mark.parametrize("rules", [1, NEWEST_RULES])
def test_a_model_keeps_its_rules_and_no_hash_holds_them(tmp_path, rules):
    job = unskew.Job.from_table({"rounds": 1, "method": "fedavg", "data": {"source": "digits"}})
    assert job.data.rules == NEWEST_RULES
    ruled = job.model_copy(update={"data": job.data.under(rules)})
    assert (ruled.hash, ruled.fingerprint(set())) == (job.hash, job.fingerprint(set()))
    unskew.simulate(ruled, tmp_path, report=False)
    assert unskew.load(tmp_path).reading.rules == rules

    card = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps({key: card[key] for key in card if key != "rules"}))
    assert unskew.load(tmp_path).reading.rules == 1
    (tmp_path / "model.json").write_text(json.dumps(card | {"rules": NEWEST_RULES + 1}))
    with pytest.raises(unskew.InputError, match="Upgrade unskew"):
        unskew.load(tmp_path)
