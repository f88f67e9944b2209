"""A simulation hands training requests to its sites without Flower's Messages, to the same effect."""

from dataclasses import replace

import pytest
from support.lab import Lab, assert_same

from unskew.client.site import Site
from unskew.errors import BadMessage, InputError
from unskew.protos.requests import Kind
from unskew.server.transport.local_grid import LocalGrid
from unskew.simulation.run import Simulation


@pytest.fixture
def both_ways(tmp_path, monkeypatch):
    """Runs a job in person and by message. Checks that only the second posts its training requests."""
    lab, posted = Lab(tmp_path), []
    post, staged = LocalGrid.post, Simulation.of

    def noting(grid, site, kind, payload):
        posted.append(kind)
        return post(grid, site, kind, payload)

    def by_message(*arguments, **options):
        stage = staged(*arguments, **options)
        return replace(stage, env=replace(stage.env, direct_calls=None))

    def run(method, **changes):
        training = {Kind.EPOCHS, Kind.GRADIENT, Kind.SEQUENCE, Kind.RESERVE}
        monkeypatch.setattr(LocalGrid, "post", noting)
        fast = lab.run(method, **changes)
        assert training.isdisjoint(posted)
        monkeypatch.setattr(Simulation, "of", by_message)
        plain = lab.run(method, **changes)
        assert not training.isdisjoint(posted)
        assert_same(fast.weights, plain.weights, atol=0)
        assert accounts(fast) == accounts(plain)
        return fast

    return run


def accounts(ran):
    """The metrics with the bytes since round 1, because what is encrypted varies in size."""
    first = ran.metrics[0]
    return [
        line | {"seconds": 0} | {key: line[key] - first[key] for key in ("bytes_up", "bytes_down")}
        for line in ran.metrics
    ]


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("scaffold", {"train": {"compression": "int8"}}),
        ("fedavg", {"privacy": {"secure_aggregation": True}, "rounds": 1}),
        ("fedavg", {"passes": 1}),
        ({"name": "fedbss", "curriculum": {"warmup": "auto"}}, {"train": {"epochs": 2}}),
        ("heavy-ball", {}),
        ({"name": "strata", "tolerate": 1}, {"simulation": {"attackers": 1, "attack": "alie"}}),
        ("stratify", {"model": {"name": "nets:normed"}}),
        ("stratify-relay", {}),
    ],
)
def test_the_model_and_the_accounts_are_those_of_messages(both_ways, method, changes):
    assert both_ways(method, **changes).metrics[-1]["bytes_up"] > 0


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (KeyError("a patient's name"), "KeyError (the site's log has the details)"),
        (InputError("row 7 of a file", public="its data does not fit"), "its data does not fit"),
        (BadMessage("that is no part of the job"), "that is no part of the job"),
    ],
)
def test_a_site_that_fails_is_rejected_in_the_same_words(both_ways, monkeypatch, error, cause):
    handle = Site.handle

    def failing(site, kind, request):
        if (site.name, kind, request.values.get("round")) == ("b", Kind.EPOCHS, 2):
            raise error
        return handle(site, kind, request)

    monkeypatch.setattr(Site, "handle", failing)
    assert [line.get("causes") for line in both_ways("fedavg").metrics] == [None, {"b": cause}, None]
