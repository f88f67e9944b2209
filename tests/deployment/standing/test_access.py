"""Who may submit and fetch, and which of the server's files and code a job can reach."""

import dataclasses
import json
import threading

import grpc
import pytest
import tomli_w
from standing_rig import OPERATOR, StandingRig
from support.federation import PATIENCE, until

from unskew import __version__
from unskew.client.guards.audit import Audit
from unskew.client.operator.remote import Remote
from unskew.client.transport.route import Route
from unskew.client.transport.standby import Standby
from unskew.errors import BadMessage, InputError, RunError
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.protos import standing_pb2 as pb
from unskew.protos.channel import OPERATORS
from unskew.protos.parcels import unpack
from unskew.protos.transport_pb2 import Goodbye
from unskew.server.health import probe_certificate
from unskew.server.standing.queue import Queue, QueuedJob
from unskew.server.transport.hub import Hub
from unskew.trained import parcel

ESCAPES = ["../outside", "a/../../outside", "..\\outside", "a//b", ".", "..", ".. ", "a\0b"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """A server without sites. It holds a finished job, and a secret beside its folder."""
    with StandingRig(tmp_path_factory.mktemp("access")) as rig:
        provision(rig.kits, rig.host, ["a", "b", "c"], operators=[OPERATOR, "bo", "cy"])
        (jobs := rig.folder / "jobs").mkdir()
        (jobs / "server.json").write_text('{"format": 1}')
        queue, record = (
            Queue(jobs / "queue"),
            QueuedJob(id="", operator=OPERATOR, submitted="", ending="done"),
        )
        with queue.staging() as inputs, queue.adding(record, inputs) as record:
            rig.done = record.id
        (jobs / rig.done).mkdir()
        (jobs / rig.done / "result.json").write_text("{}")
        (jobs / rig.done / "model.safetensors").write_bytes(bytes(40 << 20))
        for folder in "private", "public":
            (rig.folder / folder).mkdir()
            (rig.folder / folder / "test.csv").write_text("x,y\n1,a\n2,b\n")
        (rig.folder / "public" / "link.csv").symlink_to(rig.folder / "private" / "test.csv")
        (jobs / rig.done / "linked").symlink_to(rig.folder / "private")
        (jobs / rig.done / "link.csv").symlink_to(rig.folder / "private" / "test.csv")
        for module in "net", "other":
            (rig.folder / f"{module}.py").write_text(f"open('ran-{module}', 'w').close()\n")
        rig.server = rig.stand("--allow", "net:build", "--allow-path", "public", "--max-upload", "1")
        yield rig
        assert rig.server.alive and "Traceback" not in rig.server.log


def submission(size=0, methods=(), **job):
    return pb.Submission(version=__version__, job=tomli_w.dumps(job), size=size, methods=methods)


def everything(rig, remote, tmp_path):
    return [
        lambda: remote.submit(submission(), {}),
        remote.status,
        lambda: remote.cancel(rig.done),
        lambda: remote.fetch(rig.done, tmp_path / "fetched"),
    ]


def files_of(rig):
    return {path for path in rig.folder.rglob("*") if not {"logs", "audit.jsonl"} & set(path.parts)}


def test_a_site_a_revoked_operator_and_a_stranger_get_nothing(rig, tmp_path):
    server, revoked = load_kit(rig.kits / "server", "server"), load_kit(rig.kits / "bo", "operator")
    theirs = Remote(revoked, rig.address, "").submit(submission(), {})
    rig.when(theirs, lambda job: job["waits_for"])
    provision(rig.kits, revoke=["bo"])
    assert "bo, who submitted it, was revoked" in rig.ended(theirs, "cancelled")["reason"]
    until(lambda: not (rig.folder / "jobs/queue" / theirs / "inputs").exists())
    provision(tmp_path / "foreign", rig.host, ["a"], operators=[OPERATOR])
    stranger = dataclasses.replace(
        load_kit(tmp_path / "foreign" / OPERATOR, "operator"), ca_pem=server.ca_pem
    )
    stranger.identity = revoked.identity  # so that only the server can object
    callers = [
        (load_kit(rig.kits / "a", "site"), InputError, "a site's, not an operator's"),
        (revoked, InputError, "the certificate of bo was revoked"),
        (dataclasses.replace(server, cert_pem=probe_certificate(server)), InputError, "refused this kit"),
        (stranger, RunError, "failed"),
    ]
    before = files_of(rig)
    for kit, error, cause in callers:
        for call in everything(rig, Remote(kit, rig.address, ""), tmp_path):
            with pytest.raises(error, match=cause):
                call()
    assert files_of(rig) == before and not list(tmp_path.glob("fetched/**/*.safetensors"))
    audit = [json.loads(line) for line in (rig.folder / "jobs/audit.jsonl").read_text().splitlines()]
    refused = {(line["operator"], line["action"]) for line in audit if "refused" in line}
    assert refused >= {
        (who, action) for who in ("a", "bo") for action in ("submit", "status", "cancel", "fetch")
    }
    assert (party := rig.operate("status", kit="a")).wait() == 2 and "needs an operator kit" in party.log


def test_a_revocation_stops_a_fetch_under_way(rig):
    with Route.choose(rig.address, "").channel(load_kit(rig.kits / "cy", "operator")) as channel:
        arriving = channel.unary_stream(f"/{OPERATORS}/Fetch")(pb.JobId(id=rig.done).SerializeToString())
        next(arriving)
        provision(rig.kits, revoke=["cy"])
        with pytest.raises(grpc.RpcError, match="revoked"):
            list(arriving)


def test_an_operator_cannot_stand_as_a_site(rig):
    kit, news = load_kit(rig.kits / OPERATOR, "operator"), threading.Event()
    standby = Standby(Route.choose(rig.address, ""), kit, Audit(None), news)
    assert news.wait(PATIENCE) and "an operator's, not a site's" in str(standby.fatal)
    standby.close()


def test_an_id_reaches_only_its_job_s_own_files(rig, tmp_path):
    for id_ in [*ESCAPES, "queue", "../private", str(rig.folder / "private"), f"{rig.done}/../../private"]:
        for call in rig.remote.status, rig.remote.cancel, lambda id_: rig.remote.fetch(id_, tmp_path / "out"):
            with pytest.raises(InputError, match="There is no job"):
                call(id_)
    rig.remote.fetch(rig.done, tmp_path / "out")
    found = {path.name for path in (tmp_path / "out").iterdir()}
    assert found == {"result.json", "model.safetensors", "fetched.json", ".lock"}


def test_a_job_s_files_land_only_in_its_own_folder_and_within_the_size(rig, tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(100))
    before = files_of(rig)
    for name in [*ESCAPES, "../../../../outside", str(rig.folder / "outside")]:
        with pytest.raises(InputError, match="not a plain relative path"):
            rig.remote.submit(submission(100), {name: file})
    with pytest.raises(InputError, match="larger than was said"):
        rig.remote.submit(submission(99), {"test/file": file})
    with pytest.raises(InputError, match="the server takes 1 MB with a job"):
        rig.remote.submit(submission(10**6 + 1), {"test/file": file})
    assert files_of(rig) == before


def test_a_job_names_no_path_and_no_code_that_the_server_does_not_allow(rig, tmp_path):
    home = rig.folder
    paths = ["private/test.csv", "../../../../private/test.csv", "~", "public/link.csv", "./private/test.csv"]
    paths += [
        str(home / name) for name in ("private/test.csv", "public/link.csv", "public/../kits", "absent")
    ]
    for path in paths:
        for job in (
            submission(data={"test": path}),
            submission(model={"weights": path}),
            submission(methods=[f"fedavg:model.weights='{path}'"]),
        ):
            with pytest.raises(InputError, match="did not come with the job"):
                rig.remote.submit(job, {})
    for job in (
        submission(model={"name": "other:build"}),
        submission(model={"name": "net:other"}),
        submission(methods=['fedavg:model.name="other:build"']),
        *(submission(data={"test": code}) for code in ("other:rows", f"{home}/private/net.py:build")),
    ):
        with pytest.raises(InputError, match="the server does not allow"):
            rig.remote.submit(job, {})

    waits = rig.remote.submit(submission(data={"test": str(home / "public/test.csv")}), {})
    assert rig.when(waits, lambda job: job["waits_for"])["state"] == "waiting"
    rig.remote.cancel(waits)
    (planted := tmp_path / "net.py").write_text("open('ran-planted', 'w').close()\n")
    rig.ended(rig.remote.submit(submission(99, model={"name": "net:build"}), {"net.py": planted}), "failed")
    assert [path.name for path in home.glob("ran-*")] == ["ran-net"]


@pytest.mark.parametrize("name", [*ESCAPES, "/outside"])
def test_a_server_cannot_write_outside_an_operator_s_or_a_site_s_folder(tmp_path, name):
    (inner := tmp_path / "inner").mkdir()
    name = name if name != "/outside" else str(tmp_path / "outside")
    with pytest.raises(BadMessage):
        unpack([pb.Piece(path=name, data=b"x"), pb.Piece(last=True)], inner, 10)
    for file in f"{name}/model.json", "code/net.py", "net.py":
        with pytest.raises(BadMessage):
            parcel.unpack(json.dumps({file: 1}).encode() + b"\nx", inner)
    assert list(tmp_path.rglob("*")) == [inner]


def test_a_site_takes_no_offer_whose_key_is_a_path(rig, tmp_path):
    hub, news = Hub(load_kit(rig.kits / "server", "server"), "127.0.0.1:0", tmp_path), threading.Event()
    keys = [*ESCAPES, "offers", "0001/..", "0001..", "0001./x", "0001\n", "0001-ab", "0001-ab.1-fedavg"]
    hub.board.post([pb.Offer(key=key) for key in keys])
    hub.start()
    standby = Standby(Route.choose(str(hub.address), ""), load_kit(rig.kits / "a", "site"), Audit(None), news)
    assert news.wait(PATIENCE) and [offer.key for offer in standby.offers] == keys[-2:]
    standby.close()
    hub.stop(Goodbye())
