"""What a party can open in the guarded census, each beside the same run with the guard off."""

import numpy as np
import onnxruntime
import polars as pl
import pytest
from support.censuses import clinics, counted, job_of
from support.private_sums import Federation

import unskew
from unskew import InputError
from unskew.errors import RunError
from unskew.protos import census_pb2 as pb
from unskew.secagg.survey import Survey


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).lower()


def test_a_blind_count_opens_only_whether_it_reaches_five_and_the_server_cannot_say_that_it_does():
    own = {"a": [0, 1, 2, 2, 5, 900], "b": [0, 0, 1, 2, 0, 3], "c": [0, 0, 1, 1, 0, 0]}
    sites = Federation({site: Survey([], lambda _, c=counts: c, bits=1) for site, counts in own.items()})
    server = sites.server
    forged = pb.Sealed.FromString(sealed := server.encrypted_sum("census/people", own))
    forged.total.blocks[0] = np.frombuffer(forged.total.blocks[0], "<u4").clip(min=1).tobytes()
    with pytest.raises(RunError, match="failed the sites' checks"):
        server.deliver(forged.SerializeToString(), own)
    server.deliver(sealed, own)
    assert sites.party("a").tally("census/people").totals == (0, 0, 0, 1, 1, 1)


@pytest.mark.parametrize("guard", [True, False])
def test_a_name_needs_five_people_over_the_federation(tmp_path, guard):
    allergy = {"a": ["latex"] * 2 + ["bee"] * 4, "b": ["Latex"] * 2, "c": ["latex"]}
    found = counted(tmp_path, clinics(allergy=allergy, label={"a": ["overdose"] * 4}), guard=guard)
    assert "latex" in map(str.lower, found.column("allergy").categories)
    assert ("bee" in found.words(), "overdose" in found.words()) == (not guard, not guard)
    assert sum(found.schema.counts) == 600 - 4 * guard


@pytest.mark.parametrize("guard", [True, False])
def test_many_visits_of_one_patient_are_one_person(tmp_path, guard):
    frames = clinics(allergy={"a": ["bee"] * 10})
    frames = {
        s: own.with_columns(who=pl.format(s + "{}", pl.int_range(200) // 10)) for s, own in frames.items()
    }
    assert ("bee" in counted(tmp_path, frames, guard=guard, data={"group": "who"}).words()) != guard


@pytest.mark.parametrize("method", ["auto", "fedavg"])
def test_a_rare_class_is_left_out_with_a_word_to_each_party_and_is_stored_nowhere(tmp_path, caplog, method):
    job = job_of(tmp_path, method=method, privacy={}, data={"holdout": 0.2})
    unskew.simulate(job, tmp_path / "run", data=clinics(label={"b": ["overdose"] * 3}), report=False)
    at_server, at_site = (line for line in caplog.messages if "data.classes" in line)
    assert "overdose" in at_site and "overdose" not in at_server
    assert b"overdose" not in stored(tmp_path / "run")


def test_a_declared_class_trains_however_rare_and_its_count_does_not_show(tmp_path):
    data, counts = {"classes": ["back", "home", "overdose"]}, set()
    for rows in 1, 4:
        found = counted(tmp_path, clinics(label={"a": ["overdose"] * rows}), data=data)
        counts.add(found.schema.counts[2])
        assert len(found.sites["a"].usable(found.sites["a"].rows.train)) == 200
    assert counts == {2}


def test_with_no_second_class_of_five_the_job_stops_and_names_the_key(tmp_path):
    frames = clinics(label={"a": ["ill"] * 4 + ["home"] * 196, "b": ["home"] * 200, "c": ["home"] * 200})
    with pytest.raises(RunError, match=r"data\.classes"):
        counted(tmp_path, frames)


@pytest.mark.parametrize("guard", [True, False])
def test_one_patients_number_is_in_no_mean_or_deviation(tmp_path, guard):
    found = counted(tmp_path, frames := clinics(load={"a": [48213.0]}, age={"b": [4000.0]}), guard=guard)
    assert (found.column("load") is None) == guard
    deviations = np.array([found.column("age").std, pl.concat(f["age"] for f in frames.values()).std()])
    from_published, from_plain = 60 + np.sqrt(600 * abs(deviations**2 - 100))
    assert abs(from_plain / 4000 - 1) < 0.5 < abs(from_published / 4000 - 1)


@pytest.mark.parametrize("guard", [True, False])
def test_two_runs_cannot_be_subtracted(tmp_path, guard):
    """The guess is compared with the plain mean, which takes no run to know."""
    rng = np.random.default_rng(1)
    x, y = rng.normal(50, 10, (301, 30)).round(2), rng.integers(0, 6, 301)
    sums, counts = [], []
    for rows in 300, 301:
        frame = pl.DataFrame(x[:rows], [f"x{n}" for n in range(30)]).with_columns(label=y[:rows])
        schema = counted(
            tmp_path, {"a": frame[:100], "b": frame[100:200], "c": frame[200:]}, guard=guard
        ).schema
        sums.append(rows * np.array([column.mean for column in schema.columns]))
        counts.append(np.array(schema.counts))
        np.testing.assert_allclose(sums[-1] / rows, 50, atol=2.5)
        np.testing.assert_allclose([column.std for column in schema.columns], 10, rtol=0.25)
    assert (np.abs(sums[1] - sums[0] - x[300]).mean() > 3 * np.abs(50 - x[300]).mean()) == guard
    assert (counts[1] - counts[0] == np.eye(6)[y[300]]).all() != guard


@pytest.mark.parametrize("guard", [True, False])
def test_the_longest_follow_up_does_not_show_and_the_hazard_is_right(tmp_path, guard):
    rng = np.random.default_rng(0)
    frames = clinics(label=dict.fromkeys("abc", [1] * 200))
    frames = {
        s: own.with_columns(time=np.append(rng.exponential(100, 199), 9000 if s == "a" else 1))
        for s, own in frames.items()
    }
    target = counted(tmp_path, frames, guard=guard, data={"time": "time"}).schema.target
    assert (target.ends[-1] < 1000) == guard
    np.testing.assert_allclose(target.expected(np.array([30.0, 100, 200])), [0.3, 1, 2], rtol=0.2)


@pytest.mark.parametrize("guard", [True, False])
def test_a_few_absurd_cells_leave_the_scaling_and_the_answers_right(tmp_path, guard):
    frames = clinics(age={"a": [123456789.0] * 3, "b": [987654321.0] * 3})
    result = unskew.simulate(job_of(tmp_path, guard, rounds=20), tmp_path / "run", data=frames, report=False)
    model, ages = unskew.load(tmp_path / "run"), np.array([45.0, 75.0, 1e9])
    risks = model.predict_proba({"age": ages, "allergy": ["penicillin"] * 3})[:, 0]
    assert result and risks[0] < 0.25 and risks[1] > 0.75
    model.export(tmp_path / "model.onnx")
    inputs = {"age": ages, "allergy": np.array(["penicillin"] * 3, object)}
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], inputs)[0]
    np.testing.assert_allclose(exported[:, 0], risks, atol=1e-4)


def test_an_absurd_target_stops_the_job(tmp_path):
    with pytest.raises(InputError, match=r"b: its target 'age' has values a thousand times"):
        counted(tmp_path, clinics(age={"b": [123456789.0]}), data={"label": "age", "task": "regression"})


def ten_classes(names, own):
    """Each site has too few of most classes to name them at ε = 3, and all together have plenty."""
    labels = np.repeat(names, [300, 300, *[own] * 8])
    return {site: pl.DataFrame({"x": np.arange(len(labels)) % 7 / 7, "label": labels}) for site in "abc"}


@pytest.mark.parametrize("guard", [True, False])
def test_a_private_census_judges_numbered_classes_by_all_sites_rows(tmp_path, guard):
    privacy, data = {"epsilon": 3, "guard": guard}, {"bounds": {"x": [0, 1]}}
    found = counted(tmp_path, ten_classes(range(10), 40), privacy=privacy, data=data)
    assert (found.schema.classes == tuple("0123456789")) == guard


def test_a_private_census_that_loses_common_classes_stops_before_training(tmp_path):
    with pytest.raises(RunError, match=r"of classes that no site has enough of to name\. List"):
        counted(tmp_path, ten_classes(list("abcdefghij"), 25), privacy={"epsilon": 3})


def test_people_who_are_held_back_stand_behind_a_name_too(tmp_path):
    found = counted(tmp_path, clinics(label={"a": ["overdose"] * 5}), data={"holdout": 0.3})
    assert "overdose" in found.sites["a"].rows.held.class_counts() and "overdose" in found.schema.classes
