"""What a standing server makes of the trials of the model `auto`."""

from dataclasses import replace
from unittest.mock import MagicMock

from support.tree_jobs import job_for, patients, thirds

from unskew.client.operator.status import progress
from unskew.server.run.folder import run_folder
from unskew.server.serve import run_job, to_the_end
from unskew.server.standing.active_run import ActiveRun
from unskew.server.standing.runner import MOST_CRASHES, Runner
from unskew.simulation.run import Simulation


def test_status_follows_the_longest_trial(tmp_path):
    stage = Simulation.of(job_for(tmp_path, thirds(patients(300)), model="auto", rounds=3), "cpu")
    lineup = MagicMock(id="id", key="id", job=stage.job, sites=())
    active, shown = ActiveRun(MagicMock(), MagicMock(), MagicMock(), lineup, lambda: None), []

    def hear(line):
        active.hear(line)
        shown.append(progress(active.describe()))

    with run_folder(tmp_path / "run", stage.job, "simulate") as folder:
        run_job(stage.job, replace(stage.env, watch_trial=hear), folder, to_the_end(hear))
    assert [line.split(",")[0] for line in shown[:3]] == ["trying trees"] * 3  # which take longest
    assert shown[0].startswith("trying trees, 33%, round 1") and shown[1].endswith("left")
    assert "AUC" in shown[2]


def test_deaths_further_and_further_into_a_trial_are_not_at_the_same_place(tmp_path):
    (trial := tmp_path / "checkpoint" / "trial-mlp").mkdir(parents=True)
    (trial / "metrics.jsonl").write_text("{}\n")
    runner = Runner(MagicMock(), queue := MagicMock(), MagicMock(), tmp_path, "cpu", print)
    queue["id"].crashes = (MOST_CRASHES, 0)
    with runner._counting_crashes("id", tmp_path):
        queue.update.assert_called_with("id", crashes=(1, 3))
