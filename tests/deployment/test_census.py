"""Broken and lying sites in the census: they are named where that is possible, or else all stop."""

import shutil
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import tenseal
from support.puppets import SITES, When, puppet

from unskew.census import stages as census
from unskew.kits import ckks_keys
from unskew.protos import census_pb2 as pb
from unskew.protos.payload import Payload
from unskew.secagg.encrypted import ckks

pytestmark = pytest.mark.slow
FEDAVG = ["method.name=fedavg", "rounds=2"]


def foreign(degree=4096, bits=(40, 40, 29), scale=2.0**32, length=2048):
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, degree, coeff_mod_bit_sizes=list(bits), n_threads=1)
    return tenseal.ckks_vector(context, [1.0] * length, scale).serialize()


MALFORMED = {
    "short": lambda block: block[:4],
    "degree": lambda _: foreign(2048, (27, 27), 2.0**10, 1024),
    "moduli": lambda _: foreign(bits=(39, 40, 29)),
    "scale": lambda _: foreign(scale=2.0**30),
    "length": lambda _: foreign(length=10),
}


@dataclass
class Block:
    """Swaps the first ciphertext of a contribution."""

    fault: str

    def __call__(self, kind, request, answer):
        contribution = pb.Contribution.FromString(answer().blobs["body"])
        blocks = contribution.encrypted.blocks
        if self.fault == "another key":
            blocks[0] = ckks.encrypt(ckks_keys.new_secret(), np.array([1, 0]))[0]
        else:
            blocks[0] = MALFORMED[self.fault](blocks[0])
        return Payload(blobs={"body": contribution.SerializeToString()})


def junk_token(kind, request, answer):
    greeting = pb.Greeting.FromString(answer().blobs["body"])
    greeting.tokens.append(bytes(144))
    return Payload(blobs={"body": greeting.SerializeToString()})


def miscount(extra):
    """Has this process claim `extra` more rows of class 0 than it holds, under the right masks and key."""
    honest = census.survey

    def survey(stage, *rest):
        true = honest(stage, *rest)

        def numbers(vocabulary):
            claimed = list(true.numbers(vocabulary))
            claimed[vocabulary.index("class:0")] += extra
            return claimed

        return replace(true, numbers=numbers) if stage == "totals" else true

    census.survey = survey


def all_stop(parties, cause):
    for party in parties:
        assert party.wait() == 1 and cause in party.log and "Traceback" not in party.log, party.log


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_ciphertext_names_its_site(rig4, fault):
    server = rig4.serve(*FEDAVG)
    puppet(rig4, "site-3", When(Block(fault), step="contribute"))
    rig4.succeed(server, *map(rig4.join, SITES))
    assert list(rig4.result()["rejected"]) == ["site-3"] and "ciphertext" in server.log


def test_a_kit_from_before_a_rotation_names_its_site(own_rig):
    rig = own_rig
    rig.run("provision", "--sites=site-3", "--out", rig.kits)
    old = shutil.copytree(rig.kits / "site-3", rig.folder / "old-kit")
    rig.run("provision", "--rotate", "--out", rig.kits)
    server, stale = rig.serve(*FEDAVG, "federation.sites=4"), rig.join("site-3", "--kit", old)
    rig.succeed(server, *map(rig.join, SITES))
    assert list(rig.result()["rejected"]) == ["site-3"] and "secrets differ" in server.log
    assert stale.wait() == 2 and "from before `unskew provision --rotate`" in stale.log


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (When(Block("another key"), step="contribute"), "the masks hide which one"),
        (When(junk_token, step="hello"), "cannot be decrypted"),
    ],
    ids=["another key", "junk token"],
)
def test_well_formed_garbage_stops_everyone_and_blames_nobody(rig4, script, cause):
    server = rig4.serve(*FEDAVG)
    puppet(rig4, "site-3", script)
    all_stop([server, *map(rig4.join, SITES)], cause)
    assert "Rejected" not in server.log


@pytest.mark.parametrize("extra", [-(10**6), 2**60])
def test_an_impossible_total_stops_everyone_with_the_cause(rig, extra):
    server, sites = rig.serve(*FEDAVG), [rig.join(site) for site in SITES[:2]]
    rig.join("site-2", before=partial(miscount, extra))
    all_stop([server, *sites], "a count is negative or impossibly large")


def test_a_plausible_false_count_goes_unnoticed_and_training_stays_finite(rig):
    server, sites = rig.serve("method.name=wola", "rounds=20"), [rig.join(site) for site in SITES[:2]]
    rig.succeed(server, *sites, rig.join("site-2", before=partial(miscount, 10**6)))
    assert rig.result()["rejected"] == {} and np.isfinite(rig.result()["loss"])
