"""What leaves a site in training, when the server is honest and when it is not."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import beta
from support.private_runs import array_job, staged, table_job

from unskew import simulate
from unskew.client.guards.differential import ANSWERED
from unskew.client.site import KNOWN, Site
from unskew.dp.noise import step_value
from unskew.dp.steps import StepFormat
from unskew.errors import BadMessage, RunError
from unskew.queries import ClippedStep, NoisyScores, Scores
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.handshake import masks_with
from unskew.secagg.secret import Secret
from unskew.strategies.rounds.noised import CHARGED
from unskew.sums.federation import Roster

UNMASKED = "privacy.secure_aggregation=false"
AT_THE_CLIP = "method.loop={name='noised', reach=0}"  # so that a row adds all that it may
PLAIN_SGD = [
    AT_THE_CLIP,
    "method.name=summed",
    "method.optimizer=sgd",
    "train.schedule=constant",
    "train.compression=none",
]


def blank(sites, rows=20, width=3000):
    """The weights' gradients are zero, so whatever moves them is noise."""
    return [(np.zeros((rows, width)), np.arange(rows) % 2)] * sites


def alike(sites, rows=200):
    """Every row has the same gradient, longer than the clip."""
    return [(np.full((rows, 2), 50.0), np.zeros(rows, int))] * sites


def restarted(site):
    again = Site(site._kit, site._load, site.store, site.policy)
    assert again.secret is None
    return again


def test_rows_are_drawn_by_independent_coins_and_the_sum_is_divided_by_the_expected_number(tmp_path):
    job = array_job(tmp_path, alike(1), *PLAIN_SGD, "train.lr=1e-6", "rounds=150", "privacy.epsilon=400")
    with staged(job) as scene:
        run, moves = scene.run, []
        run.state.params = torch.zeros_like(run.state.params)
        for _ in range(150):
            before = run.state.params.clone()
            run.step()
            moves.append(float((run.state.params - before).norm()) / 1e-6)
    rate = run.plan.budget.rate
    drawn = np.array(moves) * rate * run.plan.facts.rows
    assert drawn.mean() == pytest.approx(200 * rate, rel=0.03)
    assert drawn.std() == pytest.approx((200 * rate * (1 - rate)) ** 0.5, rel=0.2)


def test_a_real_site_draws_its_noise_and_its_sample_from_a_secret_and_a_simulation_from_the_seed(tmp_path):
    def answer(name, prepare):
        with staged(array_job(tmp_path / name, blank(1)), prepare) as scene:
            return scene.gradient("s0")

    real = [answer(name, lambda site: setattr(site, "secret", None)) for name in "ab"]
    assert abs(np.corrcoef(real)[0, 1]) < 0.1
    assert (answer("c", id) == answer("d", id)).all()


@pytest.mark.parametrize("keys", [[], [UNMASKED]])
def test_the_same_request_gets_the_same_bytes_even_after_a_restart_and_for_one_charge(tmp_path, keys):
    with staged(table_job(tmp_path, *keys)) as scene:
        scene.run.step()
        scene.run.step()
        site = scene.sites["s0"]
        steps = [
            (asked, reply)
            for name, asked, reply in scene.heard
            if (name, asked.kind) == ("s0", ClippedStep.kind)
        ]
        for holder in site, restarted(site):
            assert holder.answer(steps[1][0]) == steps[1][1]
        assert site.releases.count("step") == 2


def test_any_other_request_gets_fresh_noise_and_a_charge_until_the_budget_is_spent(tmp_path):
    with staged(array_job(tmp_path, blank(1))) as scene:
        params, site = scene.run.state.params, scene.sites["s0"]
        answers = [scene.gradient("s0", 1 + turn % 2, params + turn // 2) for turn in range(6)]
        assert abs(np.corrcoef(answers) - np.eye(6)).max() < 0.1
        assert np.std(answers) == pytest.approx(scene.run.plan.budget.noise, rel=0.03)
        for holder in site, restarted(site):
            assert holder.answer(scene.step_request(3)).contribution is None
        assert (scene.gradient("s0", 1, params) == answers[0]).all()


def test_an_answer_that_cannot_be_repeated_exactly_is_withheld(tmp_path):
    with staged(array_job(tmp_path, alike(1))) as scene:
        scene.gradient("s0")
        site = restarted(scene.sites["s0"])
        site.worker.samples.y[:100] = 1
        with pytest.raises(RunError, match="cannot repeat"):
            site.answer(scene.step_request())


@pytest.mark.parametrize(("sites", "colluders"), [(3, 1), (5, 3), (4, 0), (3, 7)])
def test_the_sites_beside_the_colluders_add_all_the_noise_that_was_accounted(tmp_path, sites, colluders):
    with staged(array_job(tmp_path, blank(sites), f"privacy.colluders={colluders}")) as scene:
        scene.run.step()
        noise, honest = scene.run.plan.budget.noise, max(1, sites - colluders)
    total = sum(scene.released[f"s{site}", "step"] for site in range(honest)) * step_value(noise, honest)
    assert total.std() == pytest.approx(noise, rel=0.04)


@pytest.mark.parametrize(("sites", "colluders", "keys"), [(5, 3, []), (3, 1, [UNMASKED]), (4, 0, [])])
def test_the_signal_is_as_weak_beside_that_noise_as_was_accounted(tmp_path, sites, colluders, keys):
    job = array_job(tmp_path, alike(sites), f"privacy.colluders={colluders}", *keys)
    with staged(job.with_overrides([AT_THE_CLIP, "method.loop.rate=1"])) as scene:
        scene.run.state.params = torch.zeros_like(scene.run.state.params)
        scene.run.step()
        assert scene.run.plan.budget.rate == 1
        each = step_value(scene.run.plan.budget.noise, 1 if keys else sites - colluders)
    assert np.linalg.norm(scene.released["s0", "step"]) * each == pytest.approx(200, rel=0.05)


def test_in_a_large_roster_a_site_counts_only_on_those_that_it_masks_with():
    assert [masks_with(sites) for sites in (3, 64, 65, 1000)] == [3, 64, 17, 17]


def test_a_retry_with_another_roster_is_charged_and_the_run_ends_that_much_sooner(tmp_path):
    with staged(table_job(tmp_path, sites=4)) as scene:
        run, answer = scene.run, scene.sites["s3"].answer

        def fails_in_rounds_two_and_five(request):
            if request.kind == ClippedStep.kind and request.round in (2, 5):
                raise RunError("gone")
            return answer(request)

        scene.sites["s3"].answer = fails_in_rounds_two_and_five
        run.train(lambda line: None)
        result = run.finish()
    assert [scene.sites[f"s{n}"].releases.count("step") for n in range(4)] == [6, 6, 6, 3]
    assert (run.state.values[CHARGED], result["privacy"]["steps"], result["rounds"]) == (6, 6, 5)
    assert result["accuracy"] > 0.6


def test_a_repeat_is_charged_if_another_site_has_drawn_its_noise_anew(tmp_path):
    with staged(table_job(tmp_path)) as scene:
        run, other = scene.run, scene.sites["s1"]
        for afresh, charged in [(False, 1), (False, 1), (True, 2)]:
            if afresh:  # as with a new --out; its noise could otherwise be averaged away
                del other.store["privacy"], other.releases, other.census, other.party
                other.secret = b"another"
                run.federation.sums._keys.clear()
            run.federation.begin(scene.sites)
            run.rounds._downlink.forget()
            run.rounds.run(copy.deepcopy(run.state), run.federation, 0.0)
            assert scene.sites["s0"].releases.count("step") == charged


def test_a_sum_that_wraps_is_not_noticed_or_asked_again(tmp_path, monkeypatch):
    monkeypatch.setattr(StepFormat, "of", lambda budget, size, *_: StepFormat(size, narrow=True))
    with staged(array_job(tmp_path, alike(3, rows=4000), AT_THE_CLIP, "privacy.epsilon=400")) as scene:
        scene.run.state.params = torch.zeros_like(scene.run.state.params)
        scene.run.step()
    assert abs(sum(scene.released[site, "step"] for site in scene.sites)).max() > 2**15
    assert sum(request.kind == ClippedStep.kind for _, request, _ in scene.heard) == 3
    assert not StepFormat(6, narrow=True).words(np.full(6, 2**20 + 1), "s0", 3).wide.any()


def test_every_request_and_sum_without_a_charge_is_refused(tmp_path):
    with staged(table_job(tmp_path)) as scene:
        site, state, federation = scene.sites["s0"], scene.run.state, scene.run.federation
        for kind in KNOWN.keys() - {*ANSWERED, ClippedStep.kind, NoisyScores.kind}:
            with pytest.raises(BadMessage, match=r"no charge|no part of the job"):
                site.answer(KNOWN[kind].model_construct())
        with pytest.raises(BadMessage):
            site.answer(scene.step_request())  # without its masks
        model, everyone = {"params": state.params, "buffers": state.buffers}, Roster(scene.sites)
        with pytest.raises(SumFailed):
            federation.sum(Scores(mark="1", **model), everyone)
        assert ("s0", "scores") not in scene.released and "no charge" in scene.run.accounts.explain()
        assert federation.sum(NoisyScores(mark="1", **model), everyone)["rows"] > 0
        with pytest.raises(SumFailed, match="no room"):
            federation.sum(NoisyScores(mark="2", **model | {"params": state.params + 1}), everyone)


def test_a_plan_that_forgets_what_the_census_cost_is_refused(tmp_path):
    with staged(table_job(tmp_path)) as scene:
        door, budget = scene.sites["s0"].releases, scene.run.plan.budget
        with pytest.raises(RunError, match="no room for what the census"):
            door.step(replace(budget, charged=("counts",)), b"", 3, lambda _: np.zeros(1))
        scene.run.step()
        with pytest.raises(RunError, match="plan has changed"):
            door.step(replace(budget, steps=600), b"", 3, lambda _: np.zeros(1))


def test_a_group_of_many_rows_counts_as_one(tmp_path):
    def gradient(name, extra, unit):
        keys = [
            UNMASKED,
            "data.group=patient",
            f"privacy.unit={unit}",
            "data.holdout=0",
            "method.name=summed",
        ]
        job = table_job(tmp_path / name, *keys, AT_THE_CLIP, "method.loop.rate=1", extra=extra)
        with staged(job.with_overrides(["privacy.epsilon=400"])) as scene:
            return scene, scene.run.plan.facts.rows

    def moved(unit):
        scene, units = gradient(unit, [(30, 9.0, "east", "zz", "well")] * 50, unit)
        site, params = scene.sites["s0"], torch.zeros_like(scene.run.state.params)
        fewer = Site(
            site._kit, lambda job: without_last(site._load(job), 50), copy.copy(site.store), site.policy
        )
        with_group = scene.gradient("s0", params=params)
        scene.sites["s0"] = fewer
        return np.linalg.norm(with_group - scene.gradient("s0", params=params)), units

    def without_last(rows, count):
        return replace(rows, train=rows.train.take(np.arange(len(rows.train) - count)))

    (by_group, groups), (by_row, rows) = moved("group"), moved("row")
    assert by_group < 1.3 and by_row > 40
    assert (groups, rows) == (pytest.approx(403, abs=8), pytest.approx(1250, abs=8))


def audited(folder, loop, canaries=3000):
    """A lower bound on ε, at 95%, from the trained model: which of the planted rows were in the data?

    Each canary has a feature of its own, so each is an independent trial (Jagielski et al. 2020).
    """
    planted = np.random.default_rng(0).permutation(canaries) < canaries // 2
    parts = [(x, np.ones(len(x), int)) for x in np.array_split(100 * np.eye(canaries)[planted], 3)]
    keys = [*loop, *PLAIN_SGD[1:], "train.lr=1e-3", "rounds=20", "privacy.epsilon=2", "privacy.colluders=0"]
    with staged(array_job(folder, parts, *keys)) as scene:
        run = scene.run
        assert bool(run.plan.method.loop.reach) != bool(loop)
        run.state.params = torch.zeros_like(run.state.params)
        run.state.params[-2] = 20  # the model is surely wrong, so clipping by inputs lets a row add all too
        run.train(lambda line: None)
    weights, budget = run.state.params[: 2 * canaries].view(2, -1), run.plan.budget
    evidence = (weights[1] - weights[0]).numpy() / 2**0.5 * budget.rate * run.plan.facts.rows / 1e-3
    gap = evidence[planted].mean() - evidence[~planted].mean()
    assert gap == pytest.approx(budget.rate * budget.steps, rel=0.25)  # each time, a canary adds all it may
    bounds = []
    for threshold in (0.5, budget.noise * budget.steps**0.5):  # without noise; with it
        found, false = (int((evidence[side] > threshold).sum()) for side in (planted, ~planted))
        least = beta.ppf(0.0125, found, canaries // 2 - found + 1) if found else 0
        bounds.append(np.log(max(least - 1e-5, 1e-9) / beta.ppf(0.9875, false + 1, canaries // 2 - false)))
    return max(bounds)


@pytest.mark.parametrize("loop", [[], pytest.param([AT_THE_CLIP], marks=pytest.mark.slow)])
def test_planted_rows_are_found_no_better_than_epsilon_allows_unless_the_noise_is_taken_out(
    tmp_path, monkeypatch, loop
):
    with_noise = audited(tmp_path / "noise", loop)
    monkeypatch.setattr(Secret, "normal", lambda self, purpose, count: np.zeros(count))
    without = audited(tmp_path / "none", loop)
    print(f"lower bounds on a claimed 2: {with_noise:.2f} with the noise, {without:.2f} without")
    assert 0.1 < with_noise < 2 < without


def test_a_run_reports_its_budget_and_its_own_job_file_repeats_it(tmp_path):
    from unskew.job import Job

    first = simulate(table_job(tmp_path), tmp_path / "first", report=False)
    assert first["privacy"].items() >= {"masked": True, "epsilon": 4, "delta": 1e-5, "steps": 6}.items()
    again = simulate(Job.load(tmp_path / "first" / "job.toml"), tmp_path / "again")
    assert (again["privacy"], again["accuracy"]) == (first["privacy"], first["accuracy"])
