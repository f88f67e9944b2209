"""What a coordinator could read from exact scores, within a job or between two, and the keys that aim it."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from support.censuses import clinics, job_of

import unskew
from unskew.base.store import FolderStore
from unskew.census.guarded.figures import Blur, People
from unskew.client.guards.rescoring import scored
from unskew.client.join import JoinedSite
from unskew.client.policy import Policy, Rules
from unskew.client.site import Site
from unskew.client.standing.review import Review
from unskew.client.standing.sites import Validator
from unskew.data.read import read_data
from unskew.data.samples import Dense, Samples
from unskew.data.spec import DataSpec
from unskew.errors import InputError
from unskew.job.settle import settle
from unskew.kits.provision import kits_in_memory
from unskew.migrations.editions import released_defaults
from unskew.protos.standing_pb2 import Offer
from unskew.queries.scores import Scores
from unskew.secagg.secret import Secret
from unskew.strategies.state import Facts
from unskew.tasks import calibration, verdict
from unskew.tasks.classification import Classification
from unskew.tasks.sums import numbers
from unskew.trained import parcel

AGE = {"label": "age", "task": "regression", "use": ["allergy"], "holdout": 0.1}


def blur(number):
    return Blur(Secret(bytes([number]) * 32), People(None), 2)


@pytest.fixture
def table(tmp_path):
    """Twenty patients with three visits each."""
    rng, rows = np.random.default_rng(0), np.arange(60)
    cells = {"patient_id": rows // 3, "ward": rows % 7, "kg": rng.normal(80, 9, 60), "label": rows // 3 % 2}
    pl.DataFrame(cells).write_csv(path := tmp_path / "visits.csv")
    return path


@pytest.mark.parametrize("guard", [True, False])
def test_the_sums_for_calibration_do_not_count_the_classes(guard):
    task, rng, misses = Classification(["no", "yes"]), np.random.default_rng(0), []
    samples = Samples(Dense(torch.tensor(rng.normal(size=(200, 2))).float()), torch.arange(200) // 190)
    for secret in range(20):
        sums = calibration.trials(task, torch.nn.Identity(), samples, blur(secret) if guard else None)
        rise = np.diff(sums[1:].reshape(13, -1)[:5, [0, -1]])[:, 0] / 1e6
        misses.append((6 * 200 - np.polyfit(2 ** (np.arange(-8, -3) / 2), rise, 1)[1]) / 12 - 10)
    assert 0.7 < np.std(misses) < 2 if guard else np.abs(misses).max() < 0.05


def test_a_trials_losses_hide_a_label_and_still_compare_exactly():
    counts, rng = np.full(32, 20), np.random.default_rng(0)
    sums = [np.append(counts, rng.integers(10**6, 10**7, 64)) for _ in range(2)]
    sent = [verdict.folded(own, 16, blur(0), torch.tensor([0.9, 0.1]).log()) for own in sums]
    assert (sent[0] - sums[0])[32:].std() / 1e6 == pytest.approx(np.log(9), rel=0.4)
    assert np.array_equal((sent[0] - sent[1])[32:], (sums[0] - sums[1])[32:])


@pytest.mark.parametrize("group", [False, "patient_id"])
def test_no_two_jobs_score_sets_that_differ_by_one_to_four_people(table, group):
    raw, memory, sets = read_data(table, DataSpec(group=group)), {}, []
    for run, rows in enumerate([45, 45, 48, 42, 39, 60, 57]):
        own = scored(raw.take(np.arange(rows)), memory, str(run), run).rows
        sets.append(set(own.lines - raw.lines[0]))
    apart = {len({row // (3 if group else 1) for row in a ^ b}) for a in sets for b in sets}
    assert (
        not apart & {1, 2, 3, 4} and sets[0] == sets[1] == sets[2] == set(range(45)) and min(map(len, sets))
    )
    assert len(scored(raw.take(np.arange(42)), memory, "3", 99).rows) == len(sets[3])  # as it resumes


def test_only_the_last_scores_of_a_first_job_are_exact_equations(tmp_path, monkeypatch):
    """Those of the rounds, and of a second job on so few people, could be solved for the rows."""
    share, misses, memory = Scores.share, [], {}

    def noted(query, site):
        sent, exact = share(query, site), site.briefing.task.tally(query.module(site), site.held)
        misses.append(abs(numbers(sent.values[:28])[2] / numbers(exact[:28])[2] - 1))
        return sent

    monkeypatch.setattr(Scores, "share", noted)
    monkeypatch.setattr(Site, "scored_before", lambda site: memory.setdefault(site.name, {}))
    for out in "first", "second":
        unskew.simulate(job_of(tmp_path, data=AGE), tmp_path / out, data=clinics(rows=100), report=False)
    first, second = np.reshape(misses, (2, 3, 3)).mean(2)
    assert first[2] == 0 and min(*first[:2], *second) > 0.005 and max(misses) < 1


def test_a_model_of_tokens_is_scored_during_the_run(tmp_path):
    x = np.random.default_rng(0).integers(0, 9, (300, 4))
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, 0] % 2)
    (tmp_path / "tokens.py").write_text("import torch\nnet = lambda shape, n: torch.nn.EmbeddingBag(9, n)")
    job = {"data": {"source": "rows.npz", "raw": True, "holdout": 0.2}, "model": {"name": "tokens:net"}}
    job |= {"rounds": 2, "evaluate_every": 1, "simulation": {"sites": 3, "split": "iid"}}
    unskew.simulate(unskew.Job.from_table(job, tmp_path), tmp_path / "run", report=False)
    assert (tmp_path / "run/metrics.jsonl").read_text().count('"accuracy"') >= 2


def test_held_back_rows_are_scored_at_most_a_hundred_times(tmp_path):
    facts = Facts(sites=3, rows=600, n_classes=2, counts=(300, 300), n_params=10)
    jobs = (
        job_of(tmp_path, guard, {"holdout": 0.2}, rounds=1000, evaluate_every=1) for guard in (True, False)
    )
    assert [settle(job, facts).evaluate_every for job in jobs] == [10, 1]


def test_other_names_for_the_columns_make_no_row_new(table):
    keys = [
        read_data(table, DataSpec(columns=names, label=label, group=False)).row_keys()
        for names, label in ((None, "label"), (["a", "b", "c", "d"], "d"))
    ]
    assert np.array_equal(*keys)


@pytest.mark.parametrize(
    ("keys", "is_taken"),
    [
        ({"missing": {"kg": [81.27]}}, False),
        ({"time": "kg", "missing": {"label": ["Smith"]}}, False),
        ({"missing": {"kg": [0, -1, 999, 99.9], "*": ["refused"]}}, True),
        ({"time": "kg", "missing": {"*": ["", "unknown", -9]}}, True),
        ({"group": False}, False),
        ({"group": "ward"}, False),
        ({"numeric": ["patient_id"]}, False),
        ({"group": "patient_id"}, True),
        ({"ignore": ["patient_id"]}, True),
    ],
)
def test_a_job_that_could_set_one_person_apart_needs_the_operators_word(table, keys, is_taken):
    def take(policy):
        policy.check_data(policy.admit(job.to_wire()), read_data(table, job.data))

    job = job_of(table.parent, data=keys)
    take(Policy(accept=job.hash))
    take(standing := Policy(rules=Rules(approve=False), asks=True))
    assert bool(standing.doubt(job)) != is_taken  # so it waits, and the officer is told why
    if is_taken:
        take(Policy())
    else:
        with pytest.raises(InputError, match=f"--accept {job.hash}"):
            take(Policy())


@pytest.mark.parametrize("keys", [{}, {"group": False}])
def test_a_job_that_goes_by_the_sites_own_choice_needs_no_word(table, keys):
    pl.read_csv(table).with_columns(id="patient_id", patient_id=pl.int_range(60)).write_csv(table)
    job = job_of(table.parent, data=keys)
    Policy().check_data(job, raw := read_data(table, job.data))
    assert raw.person is None


def test_the_scoring_of_a_finished_model_may_not_part_people_either(table):
    job = job_of(folder := table.parent, False, {"source": str(table), "group": "patient_id"}, rounds=1)
    unskew.simulate(
        job.with_overrides(["simulation.sites=2", "simulation.split=iid"]), folder / "run", report=False
    )
    pl.read_csv(table).with_columns(subject_id=100 + pl.int_range(60) % 12).write_csv(table)
    kit, policy = kits_in_memory(["a"], 0)[1]["a"], Policy(rules=Rules(approve=False))
    offer = Offer(key="1", job=job_of(folder, data={"group": "patient_id"}).to_wire())
    (out := folder / "site").mkdir()
    site = Validator(kit, str(table), out / "1", policy, print, offer, Review(kit, Policy, out), shares=False)
    with pytest.raises(InputError, match="does not go by 'subject_id'"):
        site._score(parcel.packed(folder / "run"))


def test_a_run_that_a_release_began_is_not_held_to_the_guards_doubts(table):
    wire = job_of(table.parent, data={"missing": {"kg": [-200]}}, privacy={}).to_wire()
    site, store = table.parent / "site", FolderStore(table.parent / "site/state")
    kit = kits_in_memory(["a"], 0)[1]["a"]
    with pytest.raises(InputError, match="--accept"):
        JoinedSite(kit, str(table), site, Policy(), print).on_job(wire)
    store["hello"] = json.dumps({"run": "r", "job": wire, "defaults": released_defaults({})}).encode()
    (resumed := JoinedSite(kit, str(table), site, Policy(), print)).on_job(wire)
    assert not resumed.job.is_guarded


@pytest.mark.parametrize("model", ["linear", "bare:net"])
def test_copies_of_a_column_do_not_thin_the_noise(tmp_path, monkeypatch, model):
    net = "nn.Sequential(nn.Linear(shape[0], n), nn.PReLU())"
    (tmp_path / "bare.py").write_text(f"from torch import nn\nnet = lambda shape, n: {net}")
    inputs, share = set(), Scores.share
    monkeypatch.setattr(
        Scores, "share", lambda own, site: inputs.add(site.briefing.inputs) or share(own, site)
    )
    data = {"holdout": 0.2, "ignore": ["load"], "derive": {f"copy{n}": "age + 0" for n in range(20)}}
    job = job_of(tmp_path, data=data, rounds=1, model={"name": model})
    unskew.simulate(job, tmp_path / "run", data=clinics(), report=False)
    assert inputs == {1 + 2 + 4}
