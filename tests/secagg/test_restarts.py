"""Drop-outs, repeated requests and crashes; and the rule of one sum for each purpose."""

from itertools import count

import numpy as np
import pytest
from support.private_sums import Federation, counting

from unskew.errors import InputError, RunError
from unskew.protos import census_pb2 as pb
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.history import REMEMBERED_ROUNDS

VALUES = {"a": 1, "b": 10, "c": 100, "d": 1000}


class Sums(Federation):
    """One number for each site, through either kind of sum."""

    def __init__(self, kind, names="abcd", **options):
        make = {"encrypted": lambda n: counting({"x": n}), "masked": lambda n: np.array([n])}[kind]
        super().__init__({site: make(VALUES[site]) for site in names}, **options)
        self.kind, self.upload = kind, "contribute" if kind == "encrypted" else "query"

    def total(self, sites=None, purpose="sum/7"):
        if self.kind == "encrypted":
            return self.census(purpose, sites).totals[0]
        return self.masked_sum(purpose, sites or list(self.inputs), 1)[0][0]

    def silence(self, *moments):
        """Lose the reply of each (step, site), once, after the site has acted on the request."""
        pending = [(self.upload if step == "contribute" else step, site) for step, site in moments]

        def link(step, site, request, answer):
            reply = answer(request)
            return pending.remove((step, site)) if (step, site) in pending else reply

        self.link = link


class Killed(BaseException):
    pass


@pytest.fixture(params=["encrypted", "masked"])
def kind(request):
    return request.param


@pytest.mark.parametrize(
    ("steps", "total", "attempts"),
    [(["hello"], 1110, 1), (["contribute"], 1110, 2), (["open", "release"], 1111, 1)],
)
def test_a_site_counts_only_if_its_contribution_arrived(kind, steps, total, attempts):
    sites = Sums(kind)
    sites.silence(*((step, "a") for step in steps))
    assert sites.total() == total
    assert sites.steps.count("hello") == attempts and not sites.rejected
    hellos = [
        pb.Greeting.FromString(r).hello for s, site, _, r in sites.messages if (s, site) == ("hello", "b")
    ]
    keys = {pb.Statement.FromString(hello.statement).public_key for hello in hellos}
    assert len(keys) == (attempts if kind == "encrypted" else 1)


@pytest.mark.parametrize("step", ["hello", "contribute"])
def test_a_site_that_the_others_need_is_asked_again(kind, step):
    sites = Sums(kind, "abc")
    sites.silence((step, "a"))
    assert sites.total() == 111


@pytest.mark.parametrize(("kind", "most"), [("encrypted", 3), ("masked", 5)])
def test_attempts_are_limited(kind, most):
    sites = Sums(kind, "abc")
    sites.meddle(sites.upload, "b", lambda reply: None)
    with pytest.raises(SumFailed, match=rf"{most} attempts.*b did not answer"):
        sites.total()
    assert sites.steps == ["hello", sites.upload] * most


def test_weights_are_shared_out_again_after_a_drop_out():
    sites = Sums("masked")
    sites.silence(("contribute", "a"))
    mean, roster = sites.masked_mean("update/1", {"a": 50, "b": 2, "c": 1, "d": 1}, 1)
    assert mean == pytest.approx([280]) and roster == ("b", "c", "d")


@pytest.mark.parametrize("used", [0, 1])
def test_every_request_of_a_census_may_be_repeated(used):
    sites = Sums("encrypted")
    sites.link = lambda step, site, request, answer: [answer(request), answer(request)][used]
    assert sites.total() == 1111 and len(sites.steps) == 3


def test_replaying_a_finished_sum_backwards_does_no_harm(kind):
    sites = Sums(kind)
    sites.total()
    for step, site, request, _ in reversed(sites.messages):
        sites.answer(step, site, request)
    assert sites.total() == sites.total(purpose="sum/8") == 1111


def test_the_server_may_be_killed_after_any_message(kind):
    first = Sums(kind, "abc")
    for moment in range(9):
        sites, clock = Sums(kind, "abc", kits=(first.server_kit, first.kits)), count()
        intact = sites.link

        def link(step, site, request, answer, clock=clock, moment=moment):
            reply = answer(request)
            if next(clock) == moment:
                raise Killed
            return reply

        sites.link = link
        with pytest.raises(Killed):
            sites.total()
        sites.link = intact
        assert sites.total() == 111 and not sites.rejected and not sites.refusals


class DyingStore(dict):
    """Ends the site just before its nth write."""

    def __init__(self, writes):
        self.writes = writes

    def __setitem__(self, key, value):
        self.writes -= 1
        if self.writes == -1:
            raise Killed
        super().__setitem__(key, value)

    def update(self, pairs):
        for key, value in pairs:
            self[key] = value


def test_a_site_may_be_killed_before_any_write(kind):
    def link(step, site, request, answer):
        try:
            return answer(request)
        except Killed:
            return answer(request)

    for writes in count():
        sites = Sums(kind, "abc")
        sites.link, sites.stores["a"] = link, DyingStore(writes)
        assert sites.total() == 111 and len(sites.steps) <= (3 if kind == "encrypted" else 5)
        if sites.stores["a"].writes >= 0:
            break
    assert writes >= 4


@pytest.mark.parametrize("mishap", ["other numbers", "lost store"])
def test_a_key_never_masks_two_vectors(mishap):
    sites = Sums("masked", "abc")
    seen = []

    def link(step, site, request, answer):
        if (step, site) == ("query", "a") and not seen:
            answer(request)
            sites.inputs["a"] = np.array([2])
            if mishap == "lost store":
                sites.stores["a"].clear()
            seen.append(pb.Contribution.FromString(answer(request)))
        return answer(request)

    sites.link = link
    assert sites.total() == 112 and not sites.rejected
    assert seen[0].problem == pb.STALE_KEY


def test_a_repeat_keeps_to_the_first_roster(kind):
    sites = Sums(kind)
    assert sites.total("bcd") == sites.total("abcd") == 1110
    with pytest.raises(SumFailed, match=r"same sites.*lacks d") as failure:
        sites.total("abc")
    assert failure.value.needs == ("b", "c", "d")
    assert sites.total("abc", purpose="sum/8") == 111


def test_sites_refuse_another_roster_from_a_server_that_ignores_the_rule(kind):
    sites = Sums(kind)
    sites.total()

    def link(step, site, request, answer):
        if step != "hello":
            return answer(request)
        greeting = pb.Greeting.FromString(answer(request))
        greeting.settled_roster, greeting.min_sites = b"", 1
        return greeting.SerializeToString()

    sites.link = link
    for purpose, roster, why in [("sum/7", "abc", "another roster"), ("sum/8", "ab", "needs 3")]:
        with pytest.raises(SumFailed) as failure:
            sites.total(roster, purpose)
        assert failure.value.needs == tuple("abcd") or why in sites.refusals["a"].public


def test_the_pad_of_an_abandoned_attempt_is_never_released():
    sites = Sums("masked")
    sites.silence(("contribute", "d"))
    assert sites.total() == 111
    abandoned = pb.Release(plan=pb.Roster.FromString(sites.requests("query")["d"]).plan)
    for site in "abc":
        with pytest.raises(RunError, match="another roster"):
            sites.answer("release", site, abandoned.SerializeToString())


def test_a_census_is_not_repeated_on_changed_data():
    sites = Sums("encrypted", "abc")
    sites.total()
    sites.inputs["a"] = counting({"x": 2})
    with pytest.raises(SumFailed):
        sites.total()
    assert "data has changed" in sites.refusals["a"].public


def test_a_site_does_not_swap_its_total_for_another():
    sites = Sums("encrypted", "abc")
    sites.server.deliver(sites.server.encrypted_sum("sum/7", "abc"), "a")
    sites.inputs["b"] = counting({"x": 20})
    assert sites.server.deliver(sites.server.encrypted_sum("sum/7", "abc"), "abc") == ["b", "c"]
    assert "another total" in sites.refusals["a"].public


def test_a_latecomer_opens_the_stored_sum_without_being_counted():
    sites = Sums("encrypted")
    sealed = sites.server.encrypted_sum("census/counts", "abc")
    assert sites.server.deliver(sealed, ["d"]) == ["d"]
    tally = sites.party("d").tally("census/counts")
    assert (tally.totals, tally.roster) == ((111,), ("a", "b", "c"))
    with pytest.raises(InputError, match="stored census"):
        sites.server.deliver(sealed[:50], ["d"])


def test_sites_warn_once_of_a_roster_that_nearly_repeats(caplog):
    sites = Sums("masked")
    sites.total("abcd", "scores/1")
    sites.total("abcd", "scores/2")
    assert not caplog.messages
    sites.total("abc", "scores/3")
    assert len(caplog.messages) == 3 and "only by d" in caplog.messages[0]
    sites.total("abd", "scores/4")
    assert len(caplog.messages) == 4


def test_the_store_is_bounded_and_forgotten_rounds_are_refused():
    sites = Sums("masked", "a", min_sites=1)
    sizes = []
    for number in range(REMEMBERED_ROUNDS + 50):
        sites.total(purpose=f"update/{number}")
        sizes.append(len(sites.stores["a"]))
    assert sizes[-1] == sizes[-50]
    assert sites.total(purpose="update/50") == 1
    with pytest.raises(SumFailed):
        sites.total(purpose="update/49")
    assert "too far behind" in sites.refusals["a"].public


@pytest.mark.parametrize(("record", "why"), [(b"\xff", "damaged"), (b"\x08\x02", "newer")])
def test_an_unreadable_store_is_a_clear_refusal(record, why):
    sites = Sums("masked")
    sites.stores["a"]["sum-run-key"] = record
    assert sites.total() == 1110 and why in str(sites.refusals["a"])
