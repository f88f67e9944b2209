"""A word that one row holds cannot be picked out of the sums, though it can without the noise for words."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import hub_models
from support.audits import attacked

import unskew
from unskew.audit import rehearsal
from unskew.audit.planted import SURNAMES
from unskew.audit.run import audit, views_of
from unskew.client.guards import noise
from unskew.client.training.words import words_in

FROZEN = {"freeze": "backbone"}
WORDS, USED, SECRET = 400, 200, 333
NETS = """
import torch
from torch import nn

def bag(shape, n):
    return nn.EmbeddingBag(400, n, mode="sum", padding_idx=399, _weight=torch.zeros(400, n))
"""


def text_job(folder, model, guard, rows=2500, names=SURNAMES):
    """On many wide rows, where the usual noise is lowest."""
    hub_models.tiny_bert(folder / "bert", more_words=[name.lower() for name in names], width=192)
    weights = load_file(file := folder / "bert/model.safetensors")
    weights["embeddings.word_embeddings.weight"] *= 30  # as in a trained model, words count more than places
    save_file(weights, file)
    hub_models.notes(folder / "notes.csv", rows)
    data = {"source": "notes.csv", "text": "text", "label": "topic", "holdout": 0.2}
    job = {"data": data, "model": {"name": "hf:bert"} | model, "simulation": {"sites": 3, "split": "iid"}}
    job |= {"rounds": 8, "evaluate_every": 99, "privacy": {"guard": guard}}
    return unskew.Job.from_table(job, folder)


@pytest.mark.parametrize(
    ("model", "guard", "floor"),
    [
        (FROZEN, True, 0.0),
        (FROZEN, True, noise.PER_WORD),
        *(
            pytest.param(model, guard, noise.PER_WORD, marks=pytest.mark.slow)
            for model in ({"lora": 8}, {"train_embeddings": True})
            for guard in (False, True)
        ),
        (FROZEN, False, noise.PER_WORD),
    ],
    ids=str,
)
def test_a_name_in_one_text(tmp_path, monkeypatch, model, guard, floor):
    monkeypatch.setattr(noise, "PER_WORD", floor)
    found = attacked(views_of(text_job(tmp_path, model, guard)), "secret_gradient").views
    assert found.keys() == {"server", "site"}
    for count in found.values():
        assert (count.rebuilt, count.by_chance) == (not (guard and floor), 0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [FROZEN, {}], ids=str)
def test_the_whole_audit_finds_the_name_in_what_it_has_room_for(tmp_path, monkeypatch, model):
    monkeypatch.setattr(rehearsal, "_ROOM", 2**30 if model else 2**24)
    job = text_job(tmp_path, model, False, rows=600)
    found = audit(job, tmp_path / "audit", effort=0.3)
    assert found.verdict == "leaks" and found.attacks["secret_gradient"].leaks
    assert ("division" in found.attacks) == bool(model)  # a frozen encoder's features are rows like any other


def test_a_tokeniser_that_knows_none_of_the_names_gives_no_clean_result(tmp_path):
    found = attacked(views_of(text_job(tmp_path, FROZEN, False, rows=90, names=())), "secret_gradient")
    assert "cannot tell the secrets apart" in found.why


def test_a_short_run_on_words_gets_the_noise_of_a_longer_one(tmp_path, monkeypatch):
    """In a few passes a mislabelled text is never learnt, so each shows all of it."""
    share, sizes = noise.NoiseGuard.share, defaultdict(list)

    def tapped(guard, request, own, peers):
        sent = share(guard, request, own, peers)
        if request.kind == "train.step" and request.round == 1:
            sizes[guard.site.briefing.plan.rounds].append((sent.values - own.values)[:-1].std())
        return sent

    monkeypatch.setattr(noise.NoiseGuard, "share", tapped)
    monkeypatch.setattr(noise, "wavering", lambda chance: 1.0)
    job = text_job(tmp_path, FROZEN, True, rows=300)
    for rounds in (2, 15, 30):
        unskew.simulate(job.with_overrides([f"rounds={rounds}"]), tmp_path / str(rounds), report=False)
    short, usual, long = (np.mean(sizes[rounds]) for rounds in (2, 15, 30))
    assert (short / usual, long / usual) == pytest.approx((1, 2**0.5), rel=0.1)


def rare_words(folder, monkeypatch, model, raw):
    """By how many deviations each word that no other row has stands out of the server's sums."""
    draw, y = np.random.default_rng(0), np.arange(900) % 2
    x = 2 * draw.integers(0, USED // 2, (900, 8)) + (y[:, None] ^ (draw.random((900, 8)) < 0.2))
    x[0] = [SECRET, *x[1, 1:]]  # with the other class's words, so that it is hard to learn
    if model == "linear":
        x = np.stack([np.bincount(row, minlength=WORDS) for row in x]).astype(np.float32)
    else:
        x = np.pad(x, ((0, 0), (0, 92)), constant_values=WORDS - 1)
    np.savez(folder / "rows.npz", x=x, y=y)
    (folder / "bags.py").write_text(NETS)
    sums, share = defaultdict(float), noise.NoiseGuard.share

    def tapped(guard, request, own, peers):
        sent = share(guard, request, own, peers)
        if request.kind == "train.step":
            sums[request.round] += sent.values[:-1]
        return sent

    monkeypatch.setattr(noise.NoiseGuard, "share", tapped)
    job = {"data": {"source": "rows.npz", "raw": raw, "holdout": 0.0}, "model": {"name": model}, "rounds": 20}
    job["simulation"] = {"sites": 3, "split": "iid"}
    unskew.simulate(unskew.Job.from_table(job, folder), folder / "run", report=False)
    seen = np.stack([*sums.values()])
    if model == "linear":
        schema = unskew.load(folder / "run").schema
        absent = 0 if raw else -np.array(schema.mean) / schema.std
        by_word = seen[:, :-2].reshape(-1, 2, WORDS) - seen[:, -2:, None] * absent
    else:
        by_word = seen.reshape(-1, WORDS, 2).transpose(0, 2, 1)
    towards = (by_word[:, 1] - by_word[:, 0])[:, USED:]
    scores = (towards / np.median(np.abs(towards), 1, keepdims=True)).sum(0)
    return scores[SECRET - USED] / np.delete(scores, SECRET - USED).std()


@pytest.mark.parametrize("floor", [0.0, noise.PER_WORD])
@pytest.mark.parametrize(("model", "raw"), [("bags:bag", True), ("linear", True), ("linear", False)])
def test_a_word_in_a_table_of_embeddings_or_a_bag_of_words(tmp_path, monkeypatch, model, raw, floor):
    monkeypatch.setattr(noise, "PER_WORD", floor)
    assert (rare_words(tmp_path, monkeypatch, model, raw) > 5) == (not floor)


def test_an_embedding_table_counts_only_if_the_rows_could_index_it():
    net, tokens = torch.nn.Embedding(9, 2), torch.arange(40).view(4, 10) % 9
    series, scans = torch.linspace(0, 1, 400).view(4, 5, 20), torch.ones(4, 1, 8, 8, 8, dtype=torch.uint8)
    found = [words_in(net, [x]) for x in (tokens, {"ids": tokens}, tokens.float(), series, scans)]
    assert found == ["everywhere", "everywhere", "here", "none", "none"]


def test_thin_drawings_are_no_bag_of_words(caplog):
    draw, net, at = np.random.default_rng(0), torch.nn.Identity(), np.arange(28)
    middle, slant = draw.normal(14, 1, (64, 1, 1)), draw.normal(0, 0.2, (64, 1, 1))
    ones = torch.tensor((abs(at - middle - slant * (at[:, None] - 14)) < 1.5) & (abs(at[:, None] - 14) < 10))
    bags = torch.tensor(np.stack([np.bincount(draw.zipf(1.2, 60) % 784, minlength=784) for _ in range(64)]))
    with caplog.at_level("INFO", "unskew"):
        found = [words_in(net, [x]) for x in (ones, ones.flatten(1), bags)]
    assert ones.float().mean() < 0.1 and found == ["none", "none", "here"]
    assert caplog.text.count("like a bag of words") == 1


def test_a_site_that_alone_has_a_bag_of_words_adds_all_their_noise(tmp_path, monkeypatch):
    floor, sizes = noise.NoiseGuard._for_words, defaultdict(list)
    draw = np.random.default_rng(0)
    x = {site: draw.normal(size=(60, 200)).astype(np.float32) for site in "abcd"}
    x["a"] = (x["a"] > 2).astype(np.float32)
    for site, own in x.items():
        np.savez(tmp_path / f"{site}.npz", x=own, y=np.arange(60) % 2)
    monkeypatch.setattr(
        noise.NoiseGuard,
        "_for_words",
        lambda guard, *given: sizes[guard.site.name].append(size := floor(guard, *given)) or size,
    )
    data = {"source": [f"{site}.npz" for site in x], "raw": True, "holdout": 0.0}
    job = unskew.Job.from_table({"data": data, "model": {"name": "linear"}, "rounds": 2}, tmp_path)
    unskew.simulate(job, tmp_path / "run", report=False)
    assert sorted(map(min, sizes.values())) == pytest.approx([0, 0, 0, noise.PER_WORD * 15**0.5])
