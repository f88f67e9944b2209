"""The masked uplink of summed steps: its arithmetic, and what a server that cheats gets from it."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.lab import SKEWED, Lab
from support.private_sums import Federation
from support.wiretap import Wiretap, opened

from unskew import RunError
from unskew.protos import census_pb2 as pb
from unskew.protos.payload import Payload
from unskew.protos.requests import Kind
from unskew.queries import MeanUpdate, Step
from unskew.secagg import fixed_point
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.fixed_point import Format
from unskew.secagg.handshake import read_plan
from unskew.secagg.masks import Mask
from unskew.secagg.pad import possible_keys
from unskew.strategies.rounds.downlink import digest_of

FORM = Format([5, 2], [0.01, 0.0], 12)


def total_of(form, vectors):
    total = form.zeros()
    for seed, vector in enumerate(vectors):
        form.add(total, form.pack(form.encode(np.float32(vector), np.random.default_rng(seed))))
    return form.decode(total)


@given(st.integers(0, 2**32), st.sampled_from([12, 16]), st.integers(1, 40), st.integers(0, 5))
def test_values_far_too_large_for_their_bits_add_up_if_their_total_fits(seed, bits, narrow, wide):
    rng = np.random.default_rng(seed)
    small, large = rng.uniform(-1, 1, (2, narrow + wide)) * [[20], [5000]]
    total = total_of(Format([narrow, wide], [0.01, 0.0], bits), [large, small - large])
    np.testing.assert_allclose(total, small, atol=0.025)


@pytest.mark.parametrize(
    "vector", [[21, 0, 0, 0, 0, 0, 0], [30, -30, 0, 0, 0, 0, 0], [0, 0, 40.96, 0, 0, 0, 0]]
)
def test_a_total_that_does_not_fit_is_noticed(vector):
    assert total_of(FORM, [vector]) is None


def test_rounding_is_right_on_average():
    assert total_of(Format([20_000], [1.0], 12), [np.full(20_000, 0.3)]).mean() == pytest.approx(
        0.3, abs=0.01
    )


def test_statistics_keep_their_digits_at_any_size():
    values = np.array([3e12, -1e-9, 0.0, -2.75])
    total = fixed_point.split_words(values) + fixed_point.split_words(values)
    np.testing.assert_allclose(fixed_point.joined_words(total), 2 * values, rtol=1e-5)


class Steps(Federation):
    """Sites that each put a constant into every step."""

    def __init__(self, names="abcd"):
        super().__init__({name: np.full(7, i + 1, np.float32) for i, name in enumerate(names)})
        self.silent, self.sent, self.coordinator = set(), [], self.server

    def contribution(self, site, purpose, roster):
        masks = self.party(site).masks(purpose, pb.Roster.FromString(roster), b"the request")
        if isinstance(masks, pb.Contribution):
            return masks
        masks.mask(words := FORM.encode(self.inputs[site], np.random.default_rng(0)))
        return pb.Contribution(masked=FORM.pack(words))

    def step(self, purpose="step/1", sites=None, padded=True):
        def contribute(rosters):
            self.steps.append("step")
            parts = {site: self.contribution(site, purpose, roster) for site, roster in rosters.items()}
            self.sent.append((rosters, parts))
            return [
                (site, part.SerializeToString()) for site, part in parts.items() if site not in self.silent
            ]

        words, roster = self.coordinator.masked_sum(
            purpose, sites or self.inputs, FORM, contribute, padded=padded
        )
        return round(float(FORM.decode(words)[0]), 1), "".join(roster)


def test_keys_are_agreed_once_and_a_step_then_takes_two_exchanges():
    sites = Steps()
    assert [sites.step("step/1"), sites.step("step/2")] == [(10, "abcd")] * 2
    assert sites.steps == ["hello", "step", "release", "step", "release"]
    first, second = (parts["a"].masked for _, parts in sites.sent)
    assert np.mean(np.frombuffer(first, np.uint8) == np.frombuffer(second, np.uint8)) < 0.1


def test_a_late_upload_does_not_complete_the_sum_that_went_on_without_it():
    sites = Steps()
    sites.silent = {"d"}
    assert sites.step() == (6, "abc")
    rosters, parts = sites.sent[0]
    assert abs(opened(FORM, [part.masked for part in parts.values()])[-1]) > 1e3
    release = pb.Release(plan=pb.Roster.FromString(rosters["a"]).plan).SerializeToString()
    with pytest.raises(RunError, match="another roster"):
        sites.answer("release", "a", release)


def released(sites, rosters, asked):
    """The shares of an attempt's pad that a server gets from these sites."""
    request, shares = pb.Release(plan=pb.Roster.FromString(rosters["a"]).plan).SerializeToString(), {}
    for site in asked:
        with suppress(RunError):
            shares[site] = pb.Pad.FromString(sites.answer("release", site, request)).key
    return shares


def opens(rosters, parts, shares):
    plan, masked = (
        read_plan(pb.Roster.FromString(rosters["a"]).plan),
        [part.masked for part in parts.values()],
    )
    if not all(masked):
        return False
    keys = [*shares.values(), *(key for key, _ in possible_keys(plan, shares))]
    return any(abs(opened(FORM, masked, key)[-1]) < 1e3 for key in keys)


@pytest.mark.parametrize(("late", "is_opened"), [("f", False), ("ef", False), ("def", True)])
def test_a_server_that_cheats_opens_a_late_upload_only_among_three_sites(late, is_opened):
    sites = Steps("abcdef")
    sites.silent = set(late)
    sites.step()
    rosters, parts = sites.sent[0]
    assert opens(rosters, parts, released(sites, rosters, "abcdef")) == is_opened


def test_two_attempts_are_not_both_opened_in_whatever_order_the_sites_hear_of_them():
    sites, attempts = Steps("abcdefg"), []

    def noted(rosters):
        attempts.append(rosters)
        raise KeyboardInterrupt

    for names in "abcdefg", "abcdef":
        with pytest.raises(KeyboardInterrupt):
            sites.coordinator.masked_sum("step/1", names, FORM, noted)
    parts = [{}, {}]
    for site in "abcdefg":
        for at in (at for at in ((1, 0) if site < "d" else (0, 1)) if site in attempts[at]):
            parts[at][site] = sites.contribution(site, "step/1", attempts[at][site])
    shares = released(sites, attempts[0], "abcg"), released(sites, attempts[1], "def")
    assert list(map(opens, attempts, parts, shares)) == [False, True]


def test_a_server_whose_clock_was_put_back_repeats_a_sum(monkeypatch):
    sites = Steps()
    sites.step()
    monkeypatch.setattr("time.time_ns", lambda: 1)
    sites.coordinator = sites.server
    assert sites.step() == (10, "abcd") and not sites.rejected


def test_without_the_pad_a_step_takes_one_exchange():
    sites = Steps()
    assert [sites.step(f"step/{n}", padded=False) for n in (1, 2)] == [(10, "abcd")] * 2
    assert sites.steps == ["hello", "step", "step"]


@pytest.mark.parametrize("padded_again", [False, True])
def test_a_sum_that_a_late_upload_could_complete_is_had_from_no_other_roster(padded_again):
    sites = Steps()
    sites.step(), sites.silent.add("d")
    with pytest.raises(SumFailed, match="lacks d"):
        sites.step("step/2", padded=False)
    sites.coordinator = sites.server  # restarted, with a lower quorum
    with pytest.raises(SumFailed, match="lacks d"):
        sites.step("step/2", "abc", padded=padded_again)
    smaller = [parts for rosters, parts in sites.sent if len(rosters) == 3]
    assert smaller and not any(part.masked for parts in smaller for part in parts.values())


def test_a_run_that_waits_for_every_site_needs_one_exchange_a_step(tmp_path):
    lab, muon = Lab(tmp_path), {"name": "summed", "optimizer": "muon"}
    short, long = (lab.run(muon, rounds=rounds) for rounds in (3, 8))
    padded = lab.run(muon, rounds=8, federation={"quorum": 3})
    assert long.result["exchanges"] - short.result["exchanges"] == 5
    assert padded.result["exchanges"] - long.result["exchanges"] == 7
    assert all(torch.equal(long.weights[name], weights) for name, weights in padded.weights.items())


def test_after_an_abandoned_step_the_others_are_asked_at_other_weights(tmp_path, monkeypatch):
    def fails(site, kind, request):
        if (site, kind) == ("d", Step.kind) and request.values["round"] >= 3:
            return Payload(request.values | {"fraction": 0.1}, request.tensors, request.blobs)
        return None

    tap, holdings = Wiretap(monkeypatch, fails), SKEWED | {"d": (4, 4, 4)}
    ran = Lab(tmp_path).run({"name": "summed", "optimizer": "muon"}, holdings, rounds=5)
    assert ["".join(line["sites"]) for line in ran.metrics] == ["abcd", "abcd", "", "abc", "abc"]
    models = {r.values["round"]: r.blobs["digest"] for site, r, _ in tap.of(Step.kind) if site == "a"}
    assert len(set(models.values())) == 5


def test_a_masked_mean_takes_one_exchange_and_after_an_abandoned_one_the_weights_are_others(
    tmp_path, monkeypatch
):
    models = []

    def fails(site, kind, request):
        if (site, kind) == ("a", Kind.EPOCHS):
            models.append(request.tensors["params"].clone())
        if (site, kind) == ("d", MeanUpdate.kind) and request.values["round"] >= 3:
            return Payload(request.values | {"weight": 2.0}, request.tensors, request.blobs)
        return None

    Wiretap(monkeypatch, fails)
    ran = Lab(tmp_path).run(
        "fedavg", SKEWED | {"d": (4, 4, 4)}, rounds=4, privacy={"secure_aggregation": True}
    )
    assert ["".join(line["sites"]) for line in ran.metrics] == ["abcd", "abcd", "", "abc"]
    assert ran.metrics[1]["exchanges"] - ran.metrics[0]["exchanges"] == 2  # the epochs, and the mean
    torch.testing.assert_close(models[3] - models[2], (models[2] - models[1]) / 2)


def test_a_mean_of_batches_that_would_be_asked_again_keeps_its_pad(tmp_path, monkeypatch):
    tap = Wiretap(monkeypatch)
    Lab(tmp_path).run("wola", rounds=3, privacy={"secure_aggregation": True})
    rosters = [pb.Roster.FromString(request.blobs["roster"]) for _, request, _ in tap.of(MeanUpdate.kind)]
    assert len(rosters) == 9 and not any(read_plan(roster.plan).unpadded for roster in rosters)


def test_a_request_that_is_replayed_gets_no_second_vector_under_its_masks():
    sites = Steps()
    sites.step("step/1"), sites.step("step/2")
    assert sites.contribution("a", "step/1", sites.sent[0][0]["a"]).problem == pb.STALE_KEY


def test_a_restarted_server_repeats_a_step_only_with_its_roster():
    sites = Steps()
    sites.step(sites="abc")
    sites.coordinator = sites.server
    assert sites.step() == (6, "abc")
    with pytest.raises(SumFailed, match="lacks c"):
        sites.step(sites="abd")


def test_a_site_that_has_lost_its_key_gets_a_new_one():
    sites = Steps()
    sites.step("step/1")
    sites.party("b").erase_run_key()
    assert sites.step("step/2") == (10, "abcd") and not sites.rejected


def other_model(request):
    params = request.tensors["params"] * 1.5
    blobs = request.blobs | {"digest": digest_of(params)}
    return Payload(request.values, request.tensors | {"params": params}, blobs)


def other_rows(request):
    return Payload(request.values | {"position": 0.5}, request.tensors, request.blobs)


@pytest.mark.parametrize("cheat", [other_model, other_rows])
@pytest.mark.parametrize("bound", [True, False])
def test_a_server_that_asks_one_site_differently_gets_noise(tmp_path, monkeypatch, cheat, bound):
    if not bound:
        monkeypatch.setattr(Mask, "branch", lambda mask, context: mask)
    tap = Wiretap(monkeypatch, lambda site, kind, r: cheat(r) if (site, kind) == ("b", Step.kind) else None)
    if bound:
        with pytest.raises(RunError, match="the masks did not cancel"):
            Lab(tmp_path).run("summed", rounds=1)
    else:
        Lab(tmp_path).run("summed", rounds=1)
    ((form, parts, pad),) = tap.masked_steps([(3, 64), (3,)])
    assert (np.median(abs(opened(form, parts.values(), pad))) > 1e6) == bound


@pytest.mark.parametrize(
    "cheat",
    [
        lambda r: Payload(r.values, r.tensors, {k: v for k, v in r.blobs.items() if k != "roster"}),
        lambda r: Payload(r.values | {"fraction": 0.1}, r.tensors, r.blobs),
    ],
    ids=["in clear", "few rows"],
)
def test_sites_refuse_a_step_that_would_show_more(tmp_path, monkeypatch, cheat):
    tap = Wiretap(monkeypatch, lambda site, kind, request: cheat(request) if kind == Step.kind else None)
    with pytest.raises(RunError, match="no part of the job"):
        Lab(tmp_path).run("summed")
    assert not tap.of(Step.kind)


def test_batchnorm_statistics_pass_through_the_server_unread(tmp_path, monkeypatch):
    tap = Wiretap(monkeypatch)
    Lab(tmp_path).run("summed", model={"name": "nets:normed"}, rounds=1)
    totals = [request.tensors["sums"] for _, request, _ in tap.of(Kind.NORM)]
    parts = [reply.tensors["sums"] for *_, reply in tap.messages if "sums" in reply.tensors]
    assert len(totals) == len(parts) == 6
    assert all(sums.dtype == torch.int64 and sums.double().abs().median() > 2**58 for sums in totals + parts)
