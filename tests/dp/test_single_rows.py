"""What one row could change beside the sums: a header, an error, or whether the site ends."""

import numpy as np
import pytest
import torch
from support.private_runs import staged, table_job

from unskew.client.join import JoinedSite
from unskew.client.policy import Policy
from unskew.client.site import Site
from unskew.data.read import read_data
from unskew.data.samples import Dense, Samples
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.dp import clipping, layout, units
from unskew.dp.budget import Guarantee
from unskew.dp.releases import Releases
from unskew.models import builtin
from unskew.models.flat import FlatModel
from unskew.protos import requests
from unskew.queries import NoisyScores
from unskew.secagg.secret import Secret
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode, OwnLoss, RowFunction

SECRET = Secret(b"key")


def strict(outputs, targets):
    """torch raises for a chance that is NaN."""
    return torch.nn.functional.binary_cross_entropy(
        outputs[:, 0].sigmoid(), targets.float(), reduction="none"
    )


def test_a_value_under_no_header_adds_no_word(tmp_path):
    spec, words = DataSpec(label="outcome"), []
    for note in "", "called back":
        rows = [f"{n},{'ill' if n % 2 else 'well'},{note * (n == 7)}" for n in range(20, 0, -1)]
        (path := tmp_path / "rows.csv").write_text("\n".join(["dose,outcome,", *rows]))
        raw = units.split(read_data(path, spec), 0.0, SECRET)[0]
        public, *weighed = layout.survey(raw, spec).words
        releases = Releases(Guarantee(1), {}, b"key")
        names = [
            name for each in weighed for name in releases.names(each.charge, each.names, each.draw, each.most)
        ]
        words.append([*public.values, *names])
    assert words[0] == words[1] and "column:dose" in words[0]


def test_a_row_on_which_the_jobs_loss_fails_counts_as_zero():
    model, x, y = FlatModel(builtin.linear((3,), 1)), torch.ones(4, 3), torch.arange(4) % 2
    x[2] = torch.nan
    loss = OwnLoss(RowFunction("loss", "strict", strict), lambda *pair: pair)
    clipper = clipping.Clipper(model, Samples(Dense(x), y), loss, 1.0, by_row=False)
    whole, rest = (
        clipper.total(model.read()[0], torch.tensor(rows), None, SECRET) for rows in ([0, 1, 2, 3], [0, 1, 3])
    )
    assert rest.norm() > 0 and torch.allclose(whole, rest, atol=1e-6)


def test_a_row_on_which_the_jobs_metric_fails_is_left_out():
    schema = Schema(kind="array", classes=("a", "b"), input_shape=(1,))
    task = task_of(schema, OwnCode(None, {"strict": RowFunction("metric", "strict", strict)}))
    outputs, y = torch.tensor([[1.0, 0.0], [torch.nan, 0.0]]), torch.tensor([1, 0])
    tally = task.own.bounded(task.in_own_terms).tally
    assert tally(outputs, y).all() and np.array_equal(tally(outputs, y), tally(outputs[:1], y[:1]))


def test_a_site_ends_though_the_final_model_fails_on_a_row(tmp_path, monkeypatch):
    with staged(table_job(tmp_path)) as scene:
        state, kit = scene.run.state, scene.sites["s0"]._kit
    (out := tmp_path / "site").mkdir()
    site = JoinedSite(kit, str(tmp_path / "s0.csv"), out, Policy(device="cpu"), id)
    for name, request, _ in scene.heard:
        if name == "s0" and isinstance(request, requests.Hello | requests.Brief):
            Site.answer(site, request)
    monkeypatch.setattr("unskew.tasks.task.Task.score", lambda *_: 1 / 0)
    site.answer(requests.Finish(method="auto", rounds=1, params=state.params, buffers=state.buffers))
    assert site._finished and (out / "result.json").exists()


@pytest.mark.parametrize("classes", [("ill", "other"), ("neither", "other")])
def test_a_forged_schema_does_not_show_whether_a_site_has_a_class(tmp_path, classes):
    with staged(table_job(tmp_path, "privacy.secure_aggregation=false")) as scene:
        honest, state = scene.sites["s0"], scene.run.state
    asked = {type(request): request for name, request, _ in scene.heard if name == "s0"}
    schema = scene.run.schema.model_copy(update={"classes": classes}).to_json()
    site = Site(honest._kit, honest._load, {}, honest.policy)
    site.answer(asked[requests.Hello])
    assert site.answer(asked[requests.Brief].model_copy(update={"schema_": schema})) == requests.Claims()
    assert site.answer(scene.step_request()).charged == 1
    assert NoisyScores(mark="1", params=state.params, buffers=state.buffers).share(site).values.shape == (33,)
