"""What a run says when it cannot be scored."""

from support.lab import Lab


def test_too_few_held_back_people_are_named_before_training_and_in_the_result(tmp_path, caplog):
    data = {"test": None, "holdout": 0.1}
    ran = Lab(tmp_path).run("summed", data=data, privacy={"guard": True}, rounds=1)
    assert "Expect no scores" in caplog.text and ran.result["accuracy"] is None
    assert ran.result["scored_on"].startswith("nothing") and "data.holdout" in ran.result["scored_on"]
