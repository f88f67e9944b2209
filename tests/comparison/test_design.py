"""Which job each method gets. Nothing is trained here."""

import pytest

from unskew.comparison.design import Design
from unskew.comparison.entries import Contender, Sweep, entries_of
from unskew.comparison.pool import Trial
from unskew.errors import InputError
from unskew.job import Job


def design(methods, *overrides, vary=None):
    job = Job.from_table({"passes": 2, "data": {"source": "digits"}}).with_overrides(overrides)
    return Design.of(job, entries_of(methods, ["pooled", "alone"]), 2, vary and Sweep.parse(vary))


def test_entries_keep_commas_and_colons_that_belong_to_values():
    text = 'pooled:passes=3, wola:pre=["nnm","clip"]:lr=0.1,fedavg:model.name=nets:small,fedavg,fedavg'
    assert [(entry.method, entry.own) for entry in entries_of(text, ["pooled", "alone"])] == [
        ("wola", ('method.pre=["nnm","clip"]', "train.lr=0.1")),
        ("fedavg", ("model.name=nets:small",)),
        ("fedavg", ()),
        ("pooled", ("passes=3",)),
        ("alone", ()),
    ]


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("fedavh", "did you mean 'fedavg'"),
        ("fedavg:fast", "NAME:KEY=VALUE"),
        ("fedavg:seed=4", "share"),
        ("fedavg:simulation.alpha=1", "share"),
    ],
)
def test_an_entry_that_is_wrong_or_unfair_is_refused(text, remedy):
    with pytest.raises(InputError, match=remedy):
        Contender.parse(text)


def test_only_the_keys_that_a_method_refuses_are_dropped():
    found = design("wola,stratify", "method.tolerate=2", "method.rule=median", "train.lr=0.25")
    wola, stratify = found.jobs["wola", ""], found.jobs["stratify", ""]
    assert (wola.method.tolerate, wola.method.rule.name, wola.train.lr) == (2, "median", 0.25)
    assert (stratify.method.tolerate, stratify.method.rule.name, stratify.train.lr) == (0, "mean", 0.25)
    (note,) = found.notes
    assert note.startswith("stratify runs without method.tolerate, method.rule")


def test_an_entrys_own_key_beats_the_jobs_and_is_never_dropped():
    found = design("fedbss,fedbss:curriculum.ranking=random:lr=0.5", "train.lr=0.1")
    plain, ablated = list(found.jobs.values())[:2]
    assert (plain.train.lr, plain.method.curriculum.ranking) == (0.1, "global")
    assert (ablated.train.lr, ablated.method.curriculum.ranking) == (0.5, "random")
    with pytest.raises(InputError, match="ranking"):
        design("fedavg:curriculum.ranking=random")


def test_a_budget_in_rounds_needs_rounds_that_are_alike():
    with pytest.raises(InputError, match="local epochs for fedavg and one gradient step for wola"):
        design("fedavg,wola", "rounds=5")
    assert design("fedavg,wola:rounds=500", "rounds=5").jobs["wola:rounds=500", ""].rounds == 500
    assert [job.rounds for job in design("fedavg,auto,summed", "rounds=5").jobs.values()][:3] == [5, 5, 5]
    found = design("heavy-ball,wola", "rounds=5")
    assert [job.rounds for job in found.jobs.values()] == [5, 5, None, None]
    assert "default number of passes" in found.notes[0]


def test_runs_that_differ_in_nothing_share_a_folder():
    keys = ("simulation.attackers=2", "method.tolerate=2")
    found = design("wola", *keys, vary="simulation.attack=alie,nan,label-flip")
    folders = {cell: Trial(job, "").folder for cell, job in found.jobs.items()}
    assert len({folders["pooled", attack] for attack in found.values}) == 1
    assert len({folders["wola", attack] for attack in found.values}) == 3


@pytest.mark.parametrize(
    ("vary", "remedy"),
    [
        ("train.lrr=1,2", "did you mean 'lr'"),
        ("train.lr=0.1,-1", "no method takes it"),
        ("simulation.alpha=x", "alpha"),
        ("simulation.attack=alie,foe", "simulation.attackers"),
        ("seed=1,2", "--seeds"),
        ("train.lr", "KEY=a,b,c"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_runs(vary, remedy):
    with pytest.raises(InputError, match=remedy):
        design("fedavg", vary=vary)


def test_the_baseline_is_fedavg_or_else_the_first():
    assert design("wola,fedavg").baseline == "fedavg"
    assert design("pooled,wola,sfl").baseline == "wola"
