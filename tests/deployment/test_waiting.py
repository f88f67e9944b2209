"""Nobody is left waiting without being told for what."""

import time

import numpy as np
import pytest

from unskew.client.site import Site
from unskew.client.training.worker import Worker
from unskew.client.transport import connection
from unskew.server.run import exchange
from unskew.server.transport import pace

SITES = ["site-0", "site-1", "site-2"]
FEDAVG = ["method.name=fedavg", "rounds=4"]


def impatient():
    connection.IDLE_SECONDS = exchange.QUIET_SECONDS = exchange.LONG_SECONDS = pace.LEAST_SECONDS = 0.0


def dawdle():
    answer = Site.answer

    def slowly(site, request):
        time.sleep(1.5 * (request.kind.name == "EPOCHS"))
        return answer(site, request)

    Site.answer = slowly


def crash():
    def epochs(*_):
        raise ZeroDivisionError("a cell of the data")

    Worker.epochs = epochs


def test_a_site_with_the_wrong_file_ends_before_the_others_come_and_can_come_back(rig):
    np.savez(rig.folder / "unlabelled.npz", x=np.zeros((3, 4)))
    server = rig.serve(*FEDAVG)
    server.says("Listening")
    wrong = rig.join("site-0", "--data", "unlabelled.npz", before=impatient)
    assert wrong.wait() == 2 and "unlabelled.npz" in wrong.log.splitlines()[-1]
    right = rig.join("site-0", before=impatient)
    right.says("rows. Waiting for the run to start")
    rig.succeed(server, right, *map(rig.join, SITES[1:]))
    assert rig.result()["rejected"] == {}


@pytest.mark.parametrize("name", ["folder", "empty.csv", "text.npz"])
def test_what_no_job_could_read_is_refused_with_no_server(rig, name):
    (rig.folder / "folder").mkdir()
    (rig.folder / "empty.csv").touch()
    (rig.folder / "text.npz").write_text("age,label")
    site = rig.join("site-0", "--data", name, before=impatient)
    assert site.wait() == 2 and name in site.log.splitlines()[-1]


@pytest.mark.slow
def test_a_slow_site_is_named_though_it_is_the_first_to_be_heard(rig):
    server = rig.serve(*FEDAVG, before=impatient)
    rig.succeed(server, rig.join("site-0", before=dawdle), *map(rig.join, SITES[1:]))
    assert server.log.count("site-0 is slow") == 1
    assert "still at work; missing: site-0." in server.log


def test_a_site_that_fails_has_the_traceback_and_the_server_has_only_the_type(rig):
    server, sites = rig.serve(*FEDAVG), [rig.join(site, before=crash) for site in SITES]
    assert server.wait() == 1 and "ZeroDivisionError" in server.log and "a cell" not in server.log
    assert sites[0].wait() == 1 and "in epochs" in sites[0].log and "a cell of the data" in sites[0].log
