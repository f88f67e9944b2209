"""The totals are right, and the messages give nothing else away."""

import subprocess
import sys

import numpy as np
import pytest
import tenseal
from hypothesis import given
from hypothesis import strategies as st
from support.private_sums import Federation, counting

from unskew.errors import BadMessage, InputError, RunError
from unskew.kits import ckks_keys
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.protos import census_pb2 as pb
from unskew.secagg.coordinator import Coordinator, SumFailed
from unskew.secagg.encrypted import ckks
from unskew.secagg.survey import MAX_WORD_BYTES, Survey, plain_tally
from unskew.sums.layouts import Reals

COUNTS = {
    "a": {"melanoma": 123_456_789, "naevus": 987_654_321},
    "b": {"naevus": 555_444_333, "kératose": 222_333_444},
    "c": {"melanoma": 777_888_999},
}


def clinics(**options):
    return Federation({site: counting(counts) for site, counts in COUNTS.items()}, **options)


def by_word(tally):
    return dict(zip(tally.vocabulary, tally.totals, strict=True))


def test_every_site_gets_the_exact_totals_over_the_union():
    sites = clinics()
    tally = sites.census()
    assert by_word(tally) == {"melanoma": 901_345_788, "naevus": 1_543_098_654, "kératose": 222_333_444}
    assert by_word(tally) == by_word(plain_tally(sites.inputs))
    assert tally.roster == ("a", "b", "c")
    assert list(tally.placeholders) == sorted(tally.placeholders)
    assert all(sites.party(site).tally("census/counts") == tally for site in "abc")
    assert sites.party("a").tally("census/other") is None


@given(data=st.data(), bits=st.sampled_from([64, 256]), length=st.integers(0, 5))
def test_signed_totals_are_exact_over_the_whole_range(data, bits, length):
    most = (2 ** (bits - 1) - 1) // 3
    numbers = st.integers(-most, most) | st.sampled_from([-most, most])
    rows = [data.draw(st.lists(numbers, min_size=length, max_size=length)) for _ in range(3)]
    surveys = {site: Survey([], lambda _, row=row: row, bits) for site, row in zip("abc", rows, strict=True)}
    assert Federation(surveys).census().totals == tuple(map(sum, zip(*rows, strict=True)))


def test_kits_on_disk_sum_several_blocks_in_a_child_process(tmp_path):
    provision(tmp_path, "localhost", ["a", "b", "c"])
    kits = load_kit(tmp_path / "server", "server"), {s: load_kit(tmp_path / s, "site") for s in "abc"}
    survey = Survey([], lambda _: [-(n**20) for n in range(600)], 256)
    tally = Federation(dict.fromkeys("abc", survey), kits=kits).census()
    assert tally.totals == tuple(-3 * n**20 for n in range(600))


def test_a_large_roster_masks_with_sixteen_neighbours():
    sites = Federation({f"site-{n}": counting({"x": n, f"w{n % 7}": 1}) for n in range(70)})
    assert by_word(sites.census()) == by_word(plain_tally(sites.inputs))
    assert {len(pb.Roster.FromString(r).hellos) for r in sites.requests("contribute").values()} == {17}


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_simulation_may_have_one_or_two_sites(names):
    sites = Federation({site: counting({"x": 4}) for site in names}, min_sites=1)
    assert sites.census().totals == (4 * len(names),)
    sites.inputs = {site: np.array([4]) for site in names}
    assert sites.masked_sum("scores/1", names, 1)[0] == [4 * len(names)]


def test_two_sites_need_the_consent_of_both():
    sites = Federation({site: counting({"x": 4}) for site in "ab"})
    sites.min_sites["a"] = 2
    with pytest.raises(SumFailed, match=r"needs 3 sites and has 2.*--min-sites 2"):
        sites.census()
    sites.min_sites["b"] = 2
    assert sites.census().totals == (8,)


def test_placeholders_depend_on_the_secret_and_the_run():
    def placeholders(**options):
        return set(clinics(**options).census().placeholders)

    assert placeholders() == placeholders()
    assert not placeholders() & (placeholders(seed=1) | placeholders(run_id="other"))


def test_odd_and_long_words_come_back_unchanged():
    words = ["", "a\0", "a", "猫" * 100, "x" * MAX_WORD_BYTES, "caf\udce9"]
    sites = Federation({site: counting(dict.fromkeys(words, 1)) for site in "abc"})
    assert by_word(sites.census()) == dict.fromkeys(words, 3)
    sites.inputs["a"] = counting({"secret" * 100: 1})
    with pytest.raises(SumFailed):
        sites.census("census/again")
    assert "secret" not in sites.refusals["a"].public


def test_no_message_holds_a_word_or_a_count():
    sites = clinics()
    totals = sites.census().totals
    wire = b"".join(request + reply for _, _, request, reply in sites.messages)
    for word in ("melanoma", "naevus", "kératose"):
        assert word.encode() not in wire
    for count in [*totals, *(count for counts in COUNTS.values() for count in counts.values())]:
        spellings = [np.array(count, form).tobytes() for form in ("<i8", ">i8", "<f8")]
        varint = pb.Spent(number=count).SerializeToString()[1:]
        assert not any(spelling in wire for spelling in [*spellings, varint, str(count).encode()])
    assert (
        len({len(t) for r in sites.replies("hello").values() for t in pb.Greeting.FromString(r).tokens}) == 1
    )


def test_the_servers_kit_cannot_decrypt():
    sites = clinics()
    (block,) = pb.Sealed.FromString(sites.server.encrypted_sum("census/counts", "abc")).total.blocks
    assert len(tenseal.ckks_vector_from(tenseal.context_from(sites.kits["a"].ckks), block).decrypt()) == 2048
    with pytest.raises(ValueError, match="secret"):
        tenseal.ckks_vector_from(tenseal.context_from(sites.server_kit.ckks), block).decrypt()
    with pytest.raises(InputError, match="its own kit"):
        Coordinator(sites.kits["a"], "run", "job", sites.ask, print)
    with pytest.raises(InputError, match="its own kit"):
        ckks.Adder(sites.kits["a"].ckks)


def test_the_server_with_one_kit_finds_only_fresh_noise_in_a_contribution():
    sites = Federation({site: Survey([], lambda _: [7] * 1000) for site in "abc"})
    context = tenseal.context_from(sites.kits["c"].ckks)
    seen = []
    for purpose in ("one", "two"):
        sites.census(purpose)
        (block,) = pb.Contribution.FromString(sites.replies("contribute")["a"]).encrypted.blocks
        seen.append(np.rint(tenseal.ckks_vector_from(context, block).decrypt())[:2000])
    for limbs in (seen[0], (seen[0] - seen[1]) % 2**32):
        assert np.histogram(limbs, 8, (0, 2**32))[0].min() > 150  # 250 if uniform; unmasked, 0
    assert not any("attempt" in key for key in sites.stores["a"])


def test_a_site_signs_no_hello_for_a_sum_whose_total_the_server_would_see():
    asked = pb.Invitation(format=1, run_id="run", job_hash="job", purpose="census/counts", kind=pb.MASKED_SUM)
    with pytest.raises(RunError, match="only the census"):
        clinics().answer("hello", "a", asked.SerializeToString())


def test_real_numbers_of_any_size_keep_their_digits():
    rows = np.array([[3e12, 1e-9, -0.1], [-1.5, 2e-9, 7.25], [0.0, 0.0, 1e6]])
    total, _ = Federation(dict(zip("abc", rows, strict=True))).masked_sum("sums", "abc", 3, Reals)
    np.testing.assert_allclose(total, rows.sum(0), rtol=1e-15, atol=1e-14)


def test_a_masked_sum_is_exact_and_its_parts_are_noise():
    rows = np.random.default_rng(0).integers(-(2**61), 2**61, (3, 40_000))
    sites = Federation(dict(zip("abc", rows, strict=True)))
    total, roster = sites.masked_sum("scores/1", "abc", 40_000)
    assert total.dtype == np.int64 and np.array_equal(total, rows.sum(0)) and roster == ("a", "b", "c")
    sent = [
        np.frombuffer(pb.Contribution.FromString(r).masked, "<i8") for r in sites.replies("query").values()
    ]
    assert not (np.array(sent)[:, :40_000] == rows).any()
    assert not (sum(sent)[:40_000] == total).any()  # nor does their sum open without the pad


def test_the_mean_keeps_a_variance_of_500_and_a_site_of_a_million_rows():
    rows = np.array([[500, 1e-4, -3e8], [0.01, -2e-4, 1], [9, 0, 2]], np.float32)
    weights = {"a": 1_000_000, "b": 20, "c": 5000}
    sites = Federation({**dict(zip("abc", rows, strict=True))})
    mean, roster = sites.masked_mean("update/1", weights, 3)
    expected = np.average(rows.astype(np.float64), 0, [1_000_000, 20, 5000])
    np.testing.assert_allclose(mean, expected, rtol=1e-15, atol=3 * 2.0**-33)
    assert roster == ("a", "b", "c")


@pytest.mark.parametrize("value", [np.nan, -np.inf, 8e9])
def test_a_value_out_of_range_is_never_clipped(value):
    sites = Federation(
        {"a": np.array([value]), "b": np.array([1.0]), "c": np.array([2.0]), "d": np.array([6.0])}
    )
    mean, roster = sites.masked_mean("update/1", dict.fromkeys("abcd", 1), 1)
    assert mean == pytest.approx([3]) and roster == ("b", "c", "d") and "range" in sites.rejected["a"]
    with pytest.raises(SumFailed, match=r"a was rejected.*range"):
        sites.masked_mean("update/2", dict.fromkeys("abc", 1), 1)


def test_a_total_that_could_wrap_is_refused():
    sites = Federation({site: np.array([2**62]) for site in "abc"})
    with pytest.raises(SumFailed, match="range"):
        sites.masked_sum("scores/1", "abc", 1)
    sites.inputs = {site: counting({"x": 2**62}) for site in "abc"}
    with pytest.raises(SumFailed, match="range"):
        sites.census()


def test_without_tenseal_nothing_is_sent(tmp_path):
    provision(tmp_path, "localhost", ["a"])
    script = """
import sys
sys.modules["tenseal"] = None
from unskew import InputError
from unskew.kits.kit import load_kit
from unskew.secagg.coordinator import Coordinator
from unskew.secagg.party import Party
from unskew.secagg.survey import Survey
from unskew.protos.census_pb2 import ENCRYPTED_SUM, Invitation

hello = Invitation(format=1, run_id="r", job_hash="j", purpose="p", kind=ENCRYPTED_SUM).SerializeToString()
for call in (
    lambda: Coordinator(load_kit("server", "server"), "r", "j", None, None).encrypted_sum("p", ["a"]),
    lambda: Party(load_kit("a", "site"), "r", "j", {}).answer("hello", hello, lambda *_: Survey([], list)),
):
    try:
        call()
    except InputError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert done.stdout.count(b"pip install tenseal") == 2


def test_a_total_is_checked_before_it_is_believed():
    secret = ckks_keys.new_secret()
    context = tenseal.context_from(secret)
    for value in (0.5, -1, 2 * 2**32):
        with pytest.raises(BadMessage):
            ckks.decrypt(secret, [tenseal.ckks_vector(context, [value] * 2048).serialize()], sites=2)


@pytest.mark.slow
def test_two_thousand_sites_are_exact():
    sites = Federation({f"site-{n}": counting({"x": 10**7 + n, f"w{n % 50}": n}) for n in range(2000)})
    assert by_word(sites.census()) == by_word(plain_tally(sites.inputs))
