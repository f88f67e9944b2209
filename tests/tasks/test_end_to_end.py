"""Each task from `init` to `export`."""

import csv
import io
import json
import tomllib

import numpy as np
import onnxruntime
import pytest
from support.task_tables import KEYS, job_for, table_for
from typer.testing import CliRunner

import unskew
from unskew import InputError, Job
from unskew.cli import build_app
from unskew.job.init.starter import starter_job
from unskew.queries import disclosures
from unskew.simulation.deal import deal
from unskew.simulation.write import write_split
from unskew.tasks.measures import MEASURES

NEW = ["regression", "survival", "multi-label"]
GOOD = {"classification": 0.75, "regression": -11.5, "survival": 0.7, "multi-label": 0.68}


@pytest.fixture(scope="module", params=KEYS)
def run(request, tmp_path_factory):
    task, folder = request.param, tmp_path_factory.mktemp("task")
    job = Job.from_table(job_for(task, folder, simulation={"sites": 3, "split": "shards"}))
    result = unskew.simulate(job, folder / "run", report=False)
    table_for(task, 400, seed=1).write_csv(folder / "new.csv")
    return task, folder / "run", folder / "new.csv", result


def command(*words):
    ending = CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False)
    return ending.stdout


def predicted(*words):
    rows = list(csv.DictReader(io.StringIO(command("predict", *words))))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def test_it_learns_under_skew_and_evaluate_has_the_same_scores(run):
    task, folder, new, result = run
    main, scores = MEASURES[task][0], json.loads(command("evaluate", folder, new))
    assert result["task"] == task and result["privacy"]["masked"]
    assert min(main.sign * result[main.key], main.sign * scores[main.key]) > GOOD[task]
    assert all(None not in (scores[m.key], result[m.key]) for m in MEASURES[task])
    importance = json.loads((folder / "study.json").read_text())["importance"]
    assert importance["age"] > 5 * abs(importance["noise"])


def test_predict_and_the_exported_model_agree(run):
    task, folder, new, _ = run
    table, model = table_for(task, 400, seed=1), unskew.load(folder)
    at = model.task.names.get("times", ())
    columns = predicted(folder, new, *(["--at", ",".join(map(str, at))] if at else []))
    names = model.export(folder / "model.onnx")
    feed = {name: table[name].to_numpy() for name in ("age", "ward", "noise")}
    outputs = dict(
        zip(names, onnxruntime.InferenceSession(folder / "model.onnx").run(None, feed), strict=True)
    )
    if task == "classification":
        assert outputs["prediction"].tolist() == columns["prediction"].tolist() == model.predict(new).tolist()
        assert outputs["probabilities"] == pytest.approx(model.predict_proba(new), abs=1e-5)
    elif task == "multi-label":
        assert list(columns) == ["p_dx_a", "dx_a", "p_dx_b", "dx_b", "p_dx_c", "dx_c"]
        assert outputs["probabilities"][:, 2] == pytest.approx(columns["p_dx_c"].astype(float), abs=1e-5)
        assert outputs["prediction"][:, 2].tolist() == columns["dx_c"].astype(int).tolist()
    else:
        name = "risk" if at else "prediction"
        assert outputs[name] == pytest.approx(columns[name].astype(float), rel=1e-4)
        assert model.predict(table.select("age", "ward", "noise")) == pytest.approx(outputs[name], rel=1e-4)
    if at:
        assert outputs["survival"][:, 1] == pytest.approx(
            columns[f"survival_{at[1]}"].astype(float), abs=1e-5
        )


def test_flags_of_other_tasks_are_refused(run):
    task, folder, new, _ = run
    misfits = {"--at=9": ["survival"], "--threshold=0.3": ["classification", "multi-label"]}
    for flag in (flag for flag, tasks in misfits.items() if task not in tasks):
        with pytest.raises(InputError, match=task):
            command("predict", folder, new, flag)


@pytest.mark.parametrize("task", NEW)
def test_init_recognises_the_task(task, tmp_path):
    table_for(task).write_csv(path := tmp_path / "rows.csv")
    label = "stay" if task == "regression" else None
    data = tomllib.loads(starter_job([str(path)], tmp_path, label=label, columns=None).text)["data"]
    assert data.items() >= (KEYS[task] | {"task": task}).items()


@pytest.mark.parametrize("task", NEW)
def test_a_written_split_is_skewed_and_has_the_same_targets(task, tmp_path):
    job = Job.from_table(
        job_for(task, tmp_path, simulation={"sites": 4, "split": "shards", "shards_per_site": 1})
    )
    files, dealt = write_split(job, tmp_path / "split"), deal(job)
    served = Job.load(tmp_path / "split" / "job.toml").with_overrides(
        [f"data.source={json.dumps([*map(str, files.values())])}"]
    )
    for name, raw in deal(served).sites.items():
        assert (raw.target_values == dealt.sites[name].target_values).all()
    assert any(0 in counts.values() for counts in dealt.holdings().values())


@pytest.mark.parametrize("task", NEW)
def test_arrays_carry_every_task(task, tmp_path):
    table = table_for(task)
    y = table.select(Job.from_table({"data": KEYS[task]}).data.target_columns).to_numpy()
    np.savez(tmp_path / "rows.npz", x=(x := table.select("age", "noise").to_numpy()), y=y)
    keys = job_for(task, tmp_path, method="fedavg") | {
        "data": {"source": str(tmp_path / "rows.npz"), "task": task}
    }
    unskew.simulate(Job.from_table(keys), tmp_path / "run", report=False)
    main = MEASURES[task][0]
    assert main.sign * unskew.load(tmp_path / "run").evaluate(x, y)[main.key] > GOOD[task] - 0.03


def test_a_liar_is_withstood_without_classes(tmp_path):
    simulation = {"sites": 7, "attackers": 1, "attack": "sign-flip"}
    job = Job.from_table(
        job_for("regression", tmp_path, method={"tolerate": 1}, simulation=simulation, rounds=40)
    )
    assert unskew.simulate(job, tmp_path / "run", report=False)["rmse"] < 12.5
    assert "class" not in " ".join(disclosures.to_server(job))


@pytest.mark.parametrize("privacy", [{}, {"guard": False}, {"blind_server": True}, {"epsilon": 3}])
def test_what_a_regression_discloses_has_no_word_of_classes(privacy):
    assert "class" not in disclosures.page(Job.from_table({"data": KEYS["regression"], "privacy": privacy}))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"method": "stratify"}, "stratify's loop stratified"),
        ({"method": "fedlc"}, "fedlc's objective calibrated"),
        ({"method": "fedwcm"}, "weighting rarity"),
        ({"method": "fedbss"}, "curriculum easy-first"),
        ({"method": {"objective": "balanced"}}, "method.objective = balanced"),
        ({"method": {"refit": True}}, "method.refit"),
        ({"simulation": {"long_tail": 0.1}}, "simulation.long_tail"),
        ({"simulation": {"attackers": 1, "attack": "label-flip"}}, "label-flip"),
    ],
)
def test_parts_that_need_classes_are_refused_by_name(keys, named):
    with pytest.raises(InputError, match=f"{named} needs classes, and the task is survival"):
        Job.from_table({"data": KEYS["survival"], **keys})


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({"label": ["a", "b"], "task": "regression"}, "means multi-label"),
        ({"label": ["a", "A"]}, "only once"),
        ({"label": []}, "at least one"),
        ({"time": "t"}, "needs `label`"),
        ({"label": "e", "time": "t", "ignore": "t"}, "is the time"),
        ({"label": "y", "task": "regression", "classes": ["a", "b"]}, "no classes"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(data, problem):
    with pytest.raises(InputError, match=problem):
        Job.from_table({"data": data})


@pytest.mark.parametrize(
    ("task", "text", "problem"),
    [
        ("regression", "x,stay\n1,2.5\n2,long\n3,4", "line 3.*'stay' must hold numbers, but has 'long'"),
        ("regression", "x,stay\n1,2\n2,2\n3,2", "nothing to learn"),
        ("survival", "x,days,event\n1,5,1\n2,-3,0", "line 3.*times from 0 up"),
        ("survival", "x,days,event\n1,5,1\n2,3,2", "1 or 0.*data.relabel"),
        ("survival", "x,days,event\n1,5,0\n2,3,0\n3,3,0", "no row has the event"),
        ("multi-label", "x,dx_a,dx_b\n1,0,1\n2,1,1", "data.label names 'dx_c'"),
    ],
)
def test_bad_targets_are_named(task, text, problem, tmp_path):
    from unskew.census.stages import local_schema
    from unskew.data.read import read_data

    (tmp_path / "rows.csv").write_text(text)
    spec = Job.from_table({"data": KEYS[task]}).data
    with pytest.raises(InputError, match=problem):
        local_schema(read_data(tmp_path / "rows.csv", spec), spec)


def test_events_may_be_words_and_rows_without_a_target_are_left_out(tmp_path):
    from unskew.data.read import read_data

    (tmp_path / "rows.csv").write_text("x;days;event\n1;1,5;Dead\n2;NA;Dead\n3;7;alive\n4;2;")
    spec = Job.from_table({"data": KEYS["survival"] | {"relabel": {"dead": 1, "*": 0}}}).data
    assert read_data(tmp_path / "rows.csv", spec).target_values.tolist() == [[1.5, 1], [7, 0]]
