"""A site that can be told is named and left out; otherwise the sum fails with the cause."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import tenseal
from support.private_sums import Federation, counting

from unskew.errors import BadMessage, RunError
from unskew.kits import ckks_keys
from unskew.kits.folder import Register
from unskew.kits.provision import kits_in_memory
from unskew.protos import census_pb2 as pb
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.encrypted import ckks
from unskew.secagg.encrypted.isolation import ChildAdder
from unskew.secagg.survey import Survey


@pytest.fixture
def sites():
    return Federation({site: counting({"x": 10**n}) for n, site in enumerate("abcd")})


def edit(sites, step, kind, change, site="a"):
    def rewrite(reply):
        message = kind.FromString(reply)
        change(message)
        return message.SerializeToString()

    sites.meddle(step, site, rewrite)


def swap_block(sites, change):
    def swap(contribution):
        contribution.encrypted.blocks[0] = change(contribution.encrypted.blocks[0])

    edit(sites, "contribute", pb.Contribution, swap)


def foreign_block(degree=4096, bits=(40, 40, 29), scale=2.0**32, length=2048):
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, degree, coeff_mod_bit_sizes=list(bits), n_threads=1)
    return tenseal.ckks_vector(context, [1.0] * length, scale).serialize()


def in_a_right_envelope(block):
    return pb.Block(
        sizes=[2048], ciphertexts=pb.Block.FromString(block).ciphertexts, scale=2**32
    ).SerializeToString()


def assert_a_is_left_out(sites, why):
    assert sites.census().totals == (1110,)
    assert list(sites.rejected) == ["a"] and why in sites.rejected["a"]


def test_another_job(sites):
    sites.job_hashes["a"] = "other"
    assert_a_is_left_out(sites, "another job")


def test_another_federations_kit(sites):
    sites.kits["a"] = kits_in_memory(["a"], 0)[1]["a"]
    assert_a_is_left_out(sites, "another federation")


def test_another_sites_kit(sites):
    sites.kits["a"] = sites.kits["b"]
    assert_a_is_left_out(sites, "another site's")


def test_a_kit_with_old_secrets(sites):
    sites.kits["a"] = replace(sites.kits["a"], group_secret=bytes(32), fingerprint=bytes(32))
    assert_a_is_left_out(sites, "secrets differ")
    assert "--rotate" in str(sites.refusals["a"])


def test_a_revoked_kit(sites):
    sites.server_kit.register = Register(tuple("abcd"), revoked=("a",))
    assert_a_is_left_out(sites, "revoked")


def test_a_wrong_signature(sites):
    edit(sites, "hello", pb.Greeting, lambda greeting: setattr(greeting.hello, "signature", bytes(70)))
    assert_a_is_left_out(sites, "signature")


def test_a_hello_from_an_earlier_sum(sites):
    sites.census("earlier")
    old = sites.replies("hello")["a"]
    sites.meddle("hello", "a", lambda _: old)
    assert_a_is_left_out(sites, "another sum")


@pytest.mark.parametrize(("tokens", "why"), [([b"short"], "wrong size"), ([b""] * 100_001, "more than")])
def test_tokens_are_capped(sites, tokens, why):
    edit(sites, "hello", pb.Greeting, lambda greeting: greeting.tokens.extend(tokens))
    assert_a_is_left_out(sites, why)


@pytest.mark.parametrize("step", ["hello", "contribute"])
@pytest.mark.parametrize("reply", [b"", b"\xff\xff"])
def test_unparsable_replies(sites, step, reply):
    sites.meddle(step, "a", lambda _: reply)
    assert_a_is_left_out(sites, "")


BAD_BLOCKS = {
    "empty": lambda block: b"",
    "cut at a field boundary": lambda block: block[:4],
    "cut inside a field": lambda block: block[:5000],
    "oversized": lambda block: block + block,
    "degree": lambda _: in_a_right_envelope(foreign_block(2048, (27, 27), 2.0**10, 1024)),
    "moduli": lambda _: foreign_block(bits=(39, 40, 29)),
    "scale": lambda _: foreign_block(scale=2.0**30),
    "hidden scale": lambda _: in_a_right_envelope(foreign_block(scale=2.0**30)),
    "length": lambda _: foreign_block(length=10),
}


@pytest.mark.parametrize("fault", BAD_BLOCKS)
def test_malformed_ciphertexts(sites, fault):
    swap_block(sites, BAD_BLOCKS[fault])
    assert_a_is_left_out(sites, "ciphertext")


def test_a_vector_of_another_length(sites):
    sites.inputs["a"] = Survey(["x"], lambda _: [1, 2])
    assert_a_is_left_out(sites, "not as long")
    sites.inputs["b"] = sites.inputs["a"]
    with pytest.raises(SumFailed, match="none has a majority"):
        sites.census("census/again")


@pytest.mark.parametrize("fault", ["another key", "no mask"])
def test_well_formed_garbage_fails_the_census_and_names_nobody(sites, fault):
    secret = sites.kits["a"].ckks if fault == "no mask" else ckks_keys.new_secret()
    swap_block(sites, lambda _: ckks.encrypt(secret, np.array([1, 0]))[0])
    with pytest.raises(SumFailed, match="hide which"):
        sites.census()
    assert not sites.rejected and sites.party("b").tally("census/counts") is None


def test_junk_tokens_fail_the_census(sites):
    edit(sites, "hello", pb.Greeting, lambda greeting: greeting.tokens.append(bytes(144)))
    with pytest.raises(SumFailed, match="cannot be decrypted"):
        sites.census()
    assert not sites.rejected


def test_one_false_complaint_does_not_fail_the_census(sites):
    edit(sites, "contribute", pb.Contribution, lambda reply: setattr(reply, "problem", pb.BAD_VOCABULARY))
    assert_a_is_left_out(sites, "the others could")
    edit(sites, "open", pb.Receipt, lambda receipt: setattr(receipt, "opened", False), site="b")
    assert sites.census("census/again").totals == (1111,) and "could not open" in sites.rejected["b"]


def test_broken_masked_sums(sites):
    sites.inputs = {site: np.array([10**n]) for n, site in enumerate("abcd")}
    edit(sites, "query", pb.Contribution, lambda reply: setattr(reply, "masked", bytes(80)))
    with pytest.raises(SumFailed, match="did not cancel"):
        sites.masked_sum("scores/1", "abcd", 1)
    assert not sites.rejected
    edit(sites, "query", pb.Contribution, lambda reply: setattr(reply, "masked", bytes(1000)))
    assert sites.masked_sum("scores/2", "abcd", 1)[0] == [1110] and "wrong length" in sites.rejected["a"]
    edit(sites, "release", pb.Pad, lambda pad: setattr(pad, "key", bytes(32)))
    assert sites.masked_sum("scores/3", "abcd", 1)[0] == [1111] and "wrong key" in sites.rejected["a"]


def without_tokens(roster):
    plan = pb.Plan.FromString(roster.plan)
    plan.ClearField("tokens")
    roster.plan = plan.SerializeToString()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda roster: roster.hellos.pop(), "neighbours"),
        (lambda roster: roster.hellos[1].CopyFrom(roster.hellos[2]), "wrong site"),
        (lambda roster: setattr(roster.hellos[1], "signature", roster.hellos[2].signature), "signature"),
        (without_tokens, "lacks some"),
    ],
)
def test_a_site_checks_the_roster_itself(sites, change, why):
    def link(step, site, request, answer):
        if (step, site) != ("contribute", "a"):
            return answer(request)
        roster = pb.Roster.FromString(request)
        change(roster)
        return answer(roster.SerializeToString())

    sites.link = link
    assert sites.census().totals == (1110,) and why in sites.refusals["a"].public


@pytest.mark.parametrize("step", ["hello", "contribute", "open", "release", "other"])
@pytest.mark.parametrize("sent", [b"", b"\xff"])
def test_a_site_refuses_nonsense(sites, step, sent):
    with pytest.raises(RunError) as refusal:
        sites.answer(step, "a", sent)
    assert refusal.value.public and not sites.stores["a"]


def test_the_server_outlives_the_process_that_adds():
    secret = ckks_keys.new_secret()
    blocks, adder = ckks.encrypt(secret, np.array([21])), ChildAdder(ckks_keys.parameters_of(secret))
    try:
        with pytest.raises(BadMessage, match="wrong length"):
            adder.add([blocks[0][:4]])
        os.kill(adder._child.pid, signal.SIGKILL)
        with pytest.raises(BadMessage, match="crashed"):
            adder.add(blocks)
        adder.add(blocks)
        adder.add(blocks)
        assert ckks.decrypt(secret, adder.total(), 2)[0] == 42
    finally:
        adder.close()
