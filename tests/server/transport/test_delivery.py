"""Requests and replies over real sockets, with links that drop and peers that misbehave."""

import hashlib
import json
import logging
import random
import shutil
import threading
import time

import pytest
import torch
from flwr.app import RecordDict
from support.federation import PATIENCE, RawSite, Relay, app_of, until
from support.slow_link import SlowLink

from unskew.client.guards.audit import Audit
from unskew.errors import InputError, RunError
from unskew.protos import channel
from unskew.protos import transport_pb2 as pb
from unskew.protos.codec import encode
from unskew.protos.frames import frames
from unskew.protos.messages import MALFORMED, node_id, request
from unskew.protos.payload import Payload
from unskew.server.transport import spool


class Gated:
    """An app that records each request, and answers only once the test lets it."""

    def __init__(self):
        self.seen, self.go = [], threading.Event()
        self.app = app_of(self._handle)

    def _handle(self, payload):
        self.seen.append(payload.values)
        assert self.go.wait(PATIENCE)
        return payload


def reply_frames(id_, **values):
    return frames(encode(Payload(values).to_records()), id_)


def weights(megabytes):
    return torch.arange(megabytes << 18, dtype=torch.int32)


def test_a_model_larger_than_a_frame_travels_in_chunks(federation):
    federation.join("a")
    sent = Payload({"n": 1}, {"w": weights(9), "b": torch.ones(3)}, {"blob": bytes(range(256)) * 20_000})
    received = federation.ask("a", sent)
    assert torch.equal(received.tensors["w"], sent.tensors["w"])
    assert (received.blobs, received.tensors["b"].tolist()) == (sent.blobs, [1, 1, 1])


def test_a_request_waits_for_its_site_and_requests_keep_their_order(federation):
    site = Gated()
    site.go.set()
    ids = [federation.push("a", Payload({"n": n})) for n in range(4)]
    federation.grid.withdraw([ids[1]])
    federation.start("a", site.app)
    federation.reply(ids[3])
    assert site.seen == [{"n": 0}, {"n": 2}, {"n": 3}]
    assert len(federation.grid.pull_messages(ids)) == 2
    assert federation.grid.pull_messages(ids) == []


def test_a_slow_site_skips_to_the_newest_request_and_its_late_reply_never_counts(federation):
    site = Gated()
    federation.join("a", site.app)
    late = federation.push("a", Payload({"round": 1}))
    until(lambda: site.seen)
    federation.grid.withdraw([late])
    assert federation.grid.send_and_receive([request(RecordDict(), node_id("a"), "train")], timeout=0.1) == []
    current = federation.push("a", Payload({"round": 3}))
    site.go.set()
    assert Payload.from_records(federation.reply(current).content).values == {"round": 3}
    assert federation.grid.pull_messages([late]) == []
    assert federation.rejected == []


def test_a_repeated_reply_counts_once(federation):
    with RawSite(federation, "a").join() as site:
        first, second = federation.push("a"), federation.push("a")
        site.send(*reply_frames(first, n=1), *reply_frames(first, n=2), *reply_frames("unknown"))
        site.send(*reply_frames(second))
        federation.reply(second)
        (reply,) = federation.grid.pull_messages([first, first])
    assert Payload.from_records(reply.content).values == {"n": 1}


def test_a_link_cut_during_training_costs_neither_training_nor_a_second_download(federation):
    site = Gated()
    with Relay(federation.port) as relay:
        federation.join("a", site.app, server=relay.address)
        id_ = federation.push("a", Payload({"n": 1}, {"w": weights(1)}))
        until(lambda: site.seen)
        relay.cut()
        until(lambda: not federation.names())
        site.go.set()
        assert torch.equal(Payload.from_records(federation.reply(id_).content).tensors["w"], weights(1))
        assert (len(site.seen), relay.connections) == (1, 2)
        assert relay.bytes_down < 1.5 * 2**20
        federation.close()


def test_a_link_cut_during_an_upload_leaves_nothing_behind(federation, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    site = Gated()
    site.go.set()
    with Relay(federation.port) as relay:
        federation.join("a", site.app, server=relay.address)
        relay.cut_after_bytes_up = 3 << 20
        assert torch.equal(federation.ask("a", Payload(tensors={"w": weights(6)})).tensors["w"], weights(6))
        assert len(site.seen) == 1
        assert relay.connections > 1
        until(lambda: not list((federation.folder / "spool").iterdir()))
        federation.close()


@pytest.mark.parametrize("training", [4, pytest.param(10, marks=pytest.mark.slow)])
def test_keepalives_hold_a_link_through_a_relay_that_drops_idle_ones(federation, training):
    with Relay(federation.port, idle=3) as relay:
        federation.join("a", app_of(lambda payload: time.sleep(training) or payload), server=relay.address)
        assert federation.ask("a", Payload({"n": 1})).values == {"n": 1}
        assert relay.connections == 1
        federation.close()


def test_both_ends_notice_a_dead_link(federation, monkeypatch):
    monkeypatch.setattr(channel, "PING_SECONDS", 0.2)
    monkeypatch.setattr(channel, "DEAD_SECONDS", 1.0)
    federation.grid.close("paused")
    federation.serve()
    site = Gated()
    with Relay(federation.port) as relay:
        federation.join("a", site.app, server=relay.address)
        id_ = federation.push("a")
        until(lambda: site.seen)
        relay.freeze()
        until(lambda: not federation.names())
        site.go.set()
        assert federation.reply(id_).has_content()
        federation.close()


@pytest.mark.parametrize(
    ("faster", "numbers"), [(40, 2_000_000), pytest.param(1, 1_250_000, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_megabytes_cross_a_link_of_50_kb_a_second_both_ways_on_one_connection(
    federation, monkeypatch, faster, numbers
):
    """The quick form has the link's speed and the waits in the same proportion."""
    monkeypatch.setattr(channel, "PING_SECONDS", channel.PING_SECONDS / faster)
    monkeypatch.setattr(channel, "DEAD_SECONDS", channel.DEAD_SECONDS / faster)
    federation.grid.close("paused")
    federation.serve()
    with SlowLink(federation.port, 50_000 * faster) as link:
        federation.join("a", server=link.address)
        id_ = federation.push("a", Payload(tensors={"x": (sent := torch.rand(numbers))}))
        until(lambda: federation.grid.seconds_taken(id_) or link.connections > 1, 500, pause=0.1)
        assert link.connections == 1
        assert Payload.from_records(federation.reply(id_).content).tensors["x"].equal(sent)
        federation.close()


def test_a_site_waits_out_a_pause_and_says_what_for(federation, caplog):
    caplog.set_level(logging.INFO, "unskew")
    jobs = []
    site = federation.join("a", on_job=lambda text: jobs.append(text) or "hash")
    assert federation.ask("a", Payload({"n": 1})).values == {"n": 1}
    federation.grid.close("paused")
    until(lambda: f"Cannot reach {federation.address}: nothing listens there" in caplog.text)
    federation.serve()
    assert federation.ask("a", Payload({"n": 2})).values == {"n": 2}
    federation.grid.close("done")
    assert site.result(PATIENCE) is None
    assert jobs == ["the job", "the job"]
    assert "a joined" in caplog.text


def test_a_busy_site_still_learns_that_the_run_failed(federation):
    gated = Gated()
    site = federation.join("a", gated.app)
    federation.push("a")
    until(lambda: gated.seen)
    federation.grid.close("failed", "too few sites\x1b[2J")
    gated.go.set()
    with pytest.raises(RunError, match=r"The run failed: too few sites\\x1b"):
        site.result(PATIENCE)


def test_a_site_that_declines_the_job_never_joins(federation, caplog):
    caplog.set_level(logging.INFO, "unskew")

    def decline(text):
        raise InputError("not the job that was accepted")

    federation.push("a")
    with pytest.raises(InputError, match="not the job"):
        federation.start("a", on_job=decline).result(PATIENCE)
    assert "joined" not in caplog.text


def test_a_reply_arrives_although_the_site_ends_straight_after_it(federation, caplog):
    caplog.set_level(logging.INFO, "unskew")

    def end():
        raise RunError("enough")

    site = federation.join("a", after_reply=end)
    assert torch.equal(federation.ask("a", Payload(tensors={"w": weights(5)})).tensors["w"], weights(5))
    assert str(site.exception(PATIENCE)) == "enough"
    until(lambda: "a left" in caplog.text)


def test_replies_beyond_the_memory_budget_wait_on_disk(federation, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 3 << 20)
    folder = federation.folder / "spool"
    for name in "abc":
        federation.join(name)
    for _ in range(2):  # the second time shows that the budget was given back
        ids = [federation.push(name, Payload(tensors={"w": weights(2)})) for name in "abc"]
        for name in "abc":
            federation.ask(name)
        assert len(list(folder.iterdir())) == 2
        federation.grid.withdraw(ids[:1])
        replies = federation.grid.pull_messages(ids)
        assert [torch.equal(Payload.from_records(r.content).tensors["w"], weights(2)) for r in replies] == [
            True
        ] * 2
        assert list(folder.iterdir()) == []


def test_a_spool_that_cannot_be_written_is_the_server_s_failure_not_the_site_s(federation, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    shutil.rmtree(federation.folder / "spool")
    federation.join("a")
    with pytest.raises(RunError, match=r"Cannot keep a site's reply in .*spool"):
        federation.ask("a", Payload({"n": 1}))


@pytest.mark.parametrize(
    ("size", "manifest_size", "data", "reason"),
    [
        (2**63, 0, b"", "the limit is"),
        (3 << 20, 0, b"", "the limit is"),
        (2, 0, b"abc", "longer than its header"),
        (3, 4, b"abc", "manifest is too long"),
        (3, 3, b"\xff\xff\xff", "manifest cannot be read"),
    ],
)
def test_a_malformed_reply_is_an_error_and_the_link_goes_on(federation, size, manifest_size, data, reason):
    federation.grid.limit_replies(1000)
    with RawSite(federation, "a").join() as site:
        bad, good = federation.push("a"), federation.push("a")
        site.send(pb.Frame(header=pb.Header(id=bad, size=size, manifest_size=manifest_size), data=data))
        site.send(pb.Frame(data=b"the rest"), *reply_frames(good, n=1))
        error = federation.reply(bad).error
        assert error.code == MALFORMED
        assert reason in error.reason
        assert federation.reply(good).has_content()
    assert federation.rejected == []


def test_junk_in_place_of_a_frame_answers_the_request_that_is_due(federation):
    with RawSite(federation, "a").join() as site:
        id_ = federation.push("a")
        site.send(b"\xff" * 20)
        assert federation.reply(id_).error.code == MALFORMED
        assert federation.names() == []


def test_a_site_cannot_answer_for_another(federation):
    id_ = federation.push("b", Payload({"from": "b"}))
    with RawSite(federation, "a").join() as site:
        site.send(*reply_frames(id_, forged=True))
        assert site.receive().goodbye.cause == pb.Goodbye.REFUSED
    assert until(lambda: federation.rejected) == [("a", "it answered a request made to another site")]
    federation.start("b")
    assert Payload.from_records(federation.reply(id_).content).values == {"from": "b"}


def test_the_audit_log_has_all_that_was_sent(federation):
    path = federation.folder / "site" / "audit.jsonl"
    path.parent.mkdir()
    path.write_text('{"cut short by a full di')
    federation.join("a", app_of(lambda payload: Payload({"n": 1 / payload.values["n"]})), audit=Audit(path))
    federation.ask("a", Payload({"n": 2}))
    federation.reply(federation.push("a", Payload({"n": 0})))
    lines = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    kinds = [(line["kind"], line["job"]) for line in lines]
    assert kinds == [("hello", None), ("ready", "hash"), ("train", "hash"), ("error", "hash")]
    sent = b"".join(pb.Frame.FromString(frame).data for frame in reply_frames("", n=0.5))
    assert (lines[2]["bytes"], lines[2]["sha256"]) == (len(sent), hashlib.sha256(sent).hexdigest())


def test_links_cut_at_random_moments_never_lose_or_repeat_work(federation):
    seen, chance = {name: [] for name in "abc"}, random.Random(0)
    with Relay(federation.port) as relay:
        for name in seen:
            app = app_of(lambda payload, name=name: seen[name].append(payload.values["round"]) or payload)
            federation.join(name, app, server=relay.address)
        for round_ in range(6):
            sent = Payload({"round": round_}, {"w": weights(2) + round_})
            ids = [federation.push(name, sent) for name in seen]
            time.sleep(chance.uniform(0, 0.04))
            relay.cut()
            for id_ in ids:
                assert torch.equal(
                    Payload.from_records(federation.reply(id_).content).tensors["w"], sent.tensors["w"]
                )
        for name in seen:  # so that each is connected when the run ends
            federation.ask(name, Payload({"round": 6}))
        federation.close()
    assert seen == {name: list(range(7)) for name in "abc"}
    assert federation.rejected == []
