"""Pretrained models, text and adapters, on tiny models. One file, since the imports are slow."""

import json
import shutil
import socket

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import hub_models
from support.federation import in_thread
from support.lab import Lab, Ran, merged

import unskew
from unskew.cli.options import export_proxy
from unskew.client.policy import Policy
from unskew.client.site import Site
from unskew.data.read import read_data
from unskew.data.schema import Schema
from unskew.job.init.starter import starter_job
from unskew.models import extras
from unskew.models.build import build_model
from unskew.models.flat import FlatModel
from unskew.models.hub import files
from unskew.queries import disclosures
from unskew.simulation.write import write_split

FROZEN, LORA = {"freeze": "backbone"}, {"lora": 2}
TEXTS = [
    "help my card pin is stolen wallet please",
    "my loan rate is the mortgage borrow help",
    "",
    "the app is crash " * 20,
    "naïve 東京",
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    hub_models.tiny_bert(folder / "bert")
    hub_models.tiny_bert(folder / "other-bert", seed=1)
    hub_models.tiny_vit(folder / "vit")
    hub_models.tiny_resnet(folder / "resnet")
    for seed, topic in enumerate(hub_models.TOPICS):
        hub_models.notes(folder / f"{topic}.csv", 30, seed, [topic])
    hub_models.notes(folder / "test.csv", 60, 9)
    hub_models.photos(folder / "photos", 10)
    return folder


def text_job(home, model, **changes):
    sources = [f"{topic}.csv" for topic in hub_models.TOPICS]
    table = {"data": {"source": sources, "test": "test.csv", "text": "text", "label": "topic"}, "rounds": 15}
    return unskew.Job.from_table(merged(table | {"model": {"name": "hf:bert"} | model}, changes), home)


def image_job(home, name, model, **data):
    table = {
        "data": {"source": "photos", "test": "photos"} | data,
        "model": {"name": name} | model,
        "rounds": 8,
        "privacy": {"guard": False},  # a few dozen images are too few for its noise
    }
    return unskew.Job.from_table(table | {"evaluate_every": 99, "simulation": {"sites": 3}}, home)


def run(job, out):
    return Ran(job, out, unskew.simulate(job, out, report=False))


def built(home, name, *allow, **keys):
    return build_model(text_job(home, {"name": name} | keys).model, (1,), 3, 0, allow=allow, folder=home)


def plain_text_logits(folder):
    """As docs/reference/pretrained.md has it."""
    from transformers import AutoModel, AutoTokenizer

    encoder, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    batch = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    features = (encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    return (features @ state["head.weight"].T + state["head.bias"]).detach()


def assert_same_logits(model, data, logits):
    """Up to the temperature and offsets of calibration, which model.json holds."""
    samples = model._encode(model.read(data))
    own = model.module(samples.take(torch.arange(len(samples))))
    torch.testing.assert_close(own, logits, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("keys", "moved"),
    [(FROZEN, set()), (LORA, {"query", "value"}), ({}, {"query", "key", "value", "dense", "LayerNorm"})],
)
def test_text_at_one_class_sites_trains_what_the_job_says_and_loads_in_transformers(
    home, tmp_path, keys, moved, caplog
):
    ran = run(text_job(home, keys), tmp_path)

    assert ran.result["accuracy"] > 0.9
    assert ran.result["privacy"]["masked"]
    before = load_file(home / "bert/model.safetensors")
    changed = [key for key in before if not ran.weights[key].equal(before[key])]
    assert {key.split(".")[-2] for key in changed} == moved
    model = unskew.load(tmp_path)
    assert model.evaluate(home / "test.csv")["loss"] == pytest.approx(ran.result["loss"], abs=1e-4)
    assert list(model.predict(TEXTS[:2])) == ["card", "loan"]
    assert_same_logits(model, TEXTS, plain_text_logits(tmp_path))
    assert "says little" not in caplog.text


def test_no_text_other_column_or_frozen_weight_travels(home, tmp_path, monkeypatch):
    seen, handle = [], Site.handle

    def tapped(site, kind, payload):
        reply = handle(site, kind, payload)
        for message in (payload, reply):
            seen.extend([json.dumps(message.values).encode(), *message.blobs.values()])
            seen.extend(np.asarray(array).tobytes() for array in message.tensors.values())
        return reply

    monkeypatch.setattr(Site, "handle", tapped)
    run(text_job(home, LORA, rounds=2), tmp_path)

    traffic, weights = b"".join(seen), load_file(home / "bert/model.safetensors")
    assert b"topic" in traffic
    for secret in (b"zebrafish", b"Leeds", b"branch"):
        assert secret not in traffic
    assert not any(w[-1].numpy().tobytes() in traffic for w in weights.values() if w.ndim == 2)


def test_trained_embeddings_show_the_words_and_are_declared(home, tmp_path):
    job = text_job(home, {"train_embeddings": True}, rounds=2, method="fedavg")
    ran, key = run(job, tmp_path), "embeddings.word_embeddings.weight"

    moved = (ran.weights[key] != load_file(home / "bert/model.safetensors")[key]).any(1)
    assert moved[5:].all()  # the words in use
    assert not moved[4]  # [MASK]
    assert "which words the sites' texts hold" in disclosures.page(job)
    assert any("which words" in warning for warning in ran.notes["warnings"])
    assert "which words" not in disclosures.page(text_job(home, {}))


@pytest.mark.parametrize(
    ("keys", "data"), [(FROZEN, {}), (LORA, {"image_size": 48}), pytest.param({}, {}, marks=pytest.mark.slow)]
)
def test_a_timm_run_loads_in_timm_with_its_preprocessing(home, tmp_path, keys, data):
    import timm

    ran = run(image_job(home, "timm:resnet", keys, **data), tmp_path)

    assert ran.result["accuracy"] > 0.9
    net = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(net)
    assert (settings["input_size"][1], settings["crop_pct"]) == (data.get("image_size", 32), 0.8)
    assert net.pretrained_cfg["label_names"] == ["blue", "green", "red"]
    files, transform = sorted((home / "photos").glob("*/1.png")), timm.data.create_transform(**settings)
    logits = net(torch.stack([transform(Image.open(file)) for file in files]))
    assert_same_logits(unskew.load(tmp_path), files, logits)
    before = load_file(home / "resnet/model.safetensors")
    assert ran.weights["bn1.running_mean"].equal(before["bn1.running_mean"])
    assert ran.weights["conv1.0.weight"].equal(before["conv1.0.weight"]) == (keys == FROZEN)
    again = unskew.Job.load(tmp_path / "job.toml").model
    assert (again.name, again.image_side) == (f"timm:{home / 'resnet'}", data.get("image_size"))


def test_an_image_model_of_transformers_loads_there_and_reads_arrays_like_files(home, tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    ran = run(image_job(home, "hf:vit", LORA), tmp_path)

    assert ran.result["accuracy"] > 0.9
    net, model = AutoModelForImageClassification.from_pretrained(tmp_path), unskew.load(tmp_path)
    assert net.config.id2label == {0: "blue", 1: "green", 2: "red"}
    pixels = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    batch = AutoImageProcessor.from_pretrained(tmp_path)(
        list(map(Image.fromarray, pixels)), return_tensors="pt"
    )
    assert_same_logits(model, pixels, net(**batch).logits)


@pytest.mark.slow
def test_an_image_model_exports_for_resized_pixels(home, tmp_path):
    run(image_job(home, "timm:resnet", FROZEN), tmp_path)
    (model := unskew.load(tmp_path)).export(tmp_path / "model.onnx")

    pixels = np.zeros((1, 3, 32, 32), np.float32) + np.reshape([150, 90, 60], (3, 1, 1))
    Image.new("RGB", (50, 40), (150, 90, 60)).save(file := tmp_path / "flat.png")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(["probabilities"], {"pixels": pixels.astype(np.float32)})
    np.testing.assert_allclose(exported, model.predict_proba([file]), atol=1e-4)


def test_adapters_on_a_users_model_are_stored_merged(tmp_path):
    (tmp_path / "two.py").write_text(
        "from torch import nn\n"
        "def build(shape, n):\n"
        "    return nn.Sequential(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.Flatten(), nn.Linear(96, n))\n"
    )
    lab = Lab(tmp_path)
    first = lab.run(model={"name": "two:build"})
    ran = lab.run(model={"name": "two:build", "lora": 1, "weights": str(first.folder / "model.safetensors")})

    change = (ran.weights["0.weight"] - first.weights["0.weight"]).flatten(1)
    assert torch.linalg.matrix_rank(change, atol=1e-6) == 1
    assert ran.weights["0.bias"].equal(first.weights["0.bias"])
    assert ran.trained().evaluate(ran.job.data.test)["loss"] == pytest.approx(ran.result["loss"], abs=1e-4)


def test_a_run_goes_on_from_an_earlier_one_whose_frozen_weights_the_sites_have(home, tmp_path):
    first = run(text_job(home, LORA), tmp_path / "first")
    keys = FROZEN | {"weights": str(first.folder)}
    still = {"method": "fedavg", "rounds": 1, "train": {"lr": 1e-9}}

    with pytest.raises(unskew.InputError, match="frozen weights never travel"):
        run(text_job(home, keys, **still), tmp_path / "refused")
    second = run(text_job(home, keys | {"name": f"hf:{first.folder}"}, **still), tmp_path / "second")
    torch.testing.assert_close(second.weights, first.weights)


def test_a_site_needs_the_name_allowed_and_may_give_its_own_copy(home):
    wire = text_job(home, {"name": "hf:acme/encoder"}).to_wire()
    for allow in ((), ("hf:acme/encoder-2",), ("hf:acme",)):
        with pytest.raises(unskew.InputError, match="--allow hf:acme/encoder"):
            Policy(allow=allow).admit(wire)
        with pytest.raises(unskew.InputError, match="fetched only if you allow it"):
            built(home, "hf:acme/encoder", *allow)

    Policy(allow=("hf:acme/encoder=bert",)).admit(wire)
    assert (
        built(home, "hf:acme/encoder", "hf:acme/encoder=bert").sha256
        == built(home, "hf:bert", "hf:bert").sha256
    )


def edited(home, tmp_path, **config):
    folder = shutil.copytree(home / "bert", tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def test_a_site_refuses_another_model_than_the_servers(home, tmp_path):
    seal = FlatModel(built(home, "hf:bert", "hf:bert")).fixed()

    def check(folder):
        FlatModel(built(home, "hf:bert", f"hf:bert={folder}")).write_fixed(seal)

    check(copy := edited(home, tmp_path))
    state = load_file(copy / "model.safetensors")
    state["embeddings.word_embeddings.weight"][4, 0] += 1e-3  # of a token that no probe has
    save_file(state, copy / "model.safetensors")
    for folder in (copy, "other-bert"):
        with pytest.raises(unskew.InputError, match="other weights"):
            check(folder)
    with pytest.raises(unskew.InputError, match="other settings"):
        check(edited(home, tmp_path / "eps", layer_norm_eps=1.0))


def test_weights_may_come_in_shards(home, tmp_path):
    folder = edited(home, tmp_path)
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    whole = built(home, "hf:bert", "hf:bert").state_dict()
    torch.testing.assert_close(built(home, "hf:bert", f"hf:bert={folder}").state_dict(), whole)


def test_no_code_or_pickle_in_a_models_folder_runs(home, tmp_path):
    remote = {"auto_map": {"AutoModel": "trap.Model", "AutoConfig": "trap.Config"}}
    folder, sprung = edited(home, tmp_path, **remote), tmp_path / "sprung"
    (folder / "trap.py").write_text(f"open({str(sprung)!r}, 'w')")
    name = f"hf:{folder}"

    built(home, name, name)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(tmp_path / "weights")
    with pytest.raises(unskew.InputError, match="a pickle can run code"):
        built(home, name, name)
    shards = dict.fromkeys(load_file(tmp_path / "weights"), "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    with pytest.raises(unskew.InputError, match="a pickle can run code"):
        built(home, name, name)
    (tmp_path / "weights").rename(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(remote | {"model_type": "trap"}))
    with pytest.raises(unskew.InputError, match="never run"):
        built(home, name, name)
    assert not sprung.exists()


@pytest.mark.parametrize(
    ("model", "data", "remedy"),
    [
        ({"name": "mlp"}, {}, "needs a text model"),
        ({"name": "timm:resnet"}, {}, "needs a text model"),
        ({"name": "hf:"}, {}, "after the colon"),
        ({"name": "hf:./absent"}, {}, "no folder"),
        ({"name": "hf:resnet"}, {}, "write timm:resnet"),
        ({"name": "hf:vit"}, {}, "does not read text"),
        (FROZEN | LORA, {}, "remove `freeze`"),
        ({}, {"text": None}, "name the column that holds it in data.text"),
        ({}, {"text": "txet"}, "no such column"),
        ({}, {"text": "topic"}, "can't be the label"),
        ({}, {"source": "photos"}, "is not a table"),
    ],
)
def test_mistakes_are_named(home, tmp_path, model, data, remedy):
    with pytest.raises(unskew.InputError, match=remedy):
        run(text_job(home, model, data=data), tmp_path)


def test_an_absent_library_gives_the_install_command(home, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(unskew.InputError, match=r"pip install 'unskew\[hf,lora\]'"):
        run(text_job(home, LORA), tmp_path)


def test_a_module_beside_the_job_wins_over_the_hub(tmp_path):
    (tmp_path / "hf.py").write_text(
        "from torch import nn\ndef build(shape, n):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, n))\n"
    )
    ran = Lab(tmp_path).run(model={"name": "hf:build"})
    assert list(ran.trained().module.state_dict()) == ["1.weight", "1.bias"]


def test_a_split_keeps_the_texts_and_finds_the_folder(home, tmp_path):
    texts = ["=1+1 my card", "-please help", 'a "quote",\nand a line', "1.234,5"] * 3
    pl.DataFrame({"text": texts, "topic": ["a", "b"] * 6}).write_csv(tmp_path / "odd.csv")
    job = text_job(
        home, {}, data={"source": str(tmp_path / "odd.csv"), "test": None}, simulation={"sites": 2}
    )
    files = write_split(job, tmp_path / "split")

    served = unskew.Job.load(tmp_path / "split/job.toml")
    assert served.model.name == f"hf:{home / 'bert'}"
    found = [text for file in files.values() for text in read_data(file, served.data).texts("text")]
    assert sorted(found) == sorted(texts)


def test_init_uses_text_that_is_all_there_is_and_offers_it_otherwise(home, tmp_path):
    pl.read_csv(home / "test.csv").drop("branch").write_csv(tmp_path / "only.csv")

    def job_for(path, **options):
        (tmp_path / "job.toml").write_text(
            starter_job([str(path)], tmp_path, label=None, columns=None, **options).text
        )
        return unskew.Job.load(tmp_path / "job.toml")

    assert job_for(home / "test.csv").data.text is None
    assert '--text "text"' in (tmp_path / "job.toml").read_text()
    for job in (job_for(tmp_path / "only.csv"), job_for(home / "test.csv", text="text")):
        assert (job.data.text, job.data.label, job.model.hub, job.model.freeze) == (
            "text",
            "topic",
            "hf",
            "backbone",
        )


@pytest.mark.parametrize("keys", [FROZEN, pytest.param(LORA, marks=pytest.mark.slow)])
def test_a_text_model_trains_under_differential_privacy(home, tmp_path, keys):
    data = {"source": [f"{topic}.csv" for topic in hub_models.TOPICS], "test": "test.csv", "text": "text"}
    table = {"data": data | {"label": "topic"}, "model": {"name": "hf:bert", **keys}, "rounds": 30}
    result = unskew.simulate(
        unskew.Job.from_table(table | {"privacy": {"epsilon": 100}}, home), tmp_path / "run", report=False
    )
    assert result["accuracy"] > 0.7 and list(result["privacy"]["census_noise"]) == ["classes", "counts"]


def test_a_schema_cannot_point_the_model_at_another_column(home):
    table = read_data(home / "test.csv", text_job(home, {}).data)
    with pytest.raises(unskew.InputError, match="another column"):
        Schema(kind="table", classes=tuple(hub_models.TOPICS), input_shape=(1,), text="branch").encode(table)


@pytest.mark.parametrize(
    ("keys", "score", "least"),
    [
        ({"task": "regression", "label": "days"}, "r2", 0.6),
        ({"label": ["card", "loan"]}, "auc", 0.9),
        ({"label": "event", "time": "days"}, "c_index", 0.7),
    ],
)
def test_text_serves_every_task_with_held_back_rows(home, tmp_path, keys, score, least):
    topic, table = pl.col("topic"), pl.read_csv(hub_models.notes(tmp_path / "all.csv", 240))
    days = topic.replace_strict({"card": 10, "loan": 50, "app": 90}) + pl.int_range(pl.len()) % 7
    flags = {"card": topic == "card", "loan": topic == "loan", "event": days % 5 > 0}
    table.with_columns(days=days, **{k: v.cast(int) for k, v in flags.items()}).write_csv(
        tmp_path / "all.csv"
    )
    data = keys | {"source": str(tmp_path / "all.csv"), "test": None}

    ran = run(text_job(home, FROZEN, data=data, rounds=40, simulation={"sites": 3}), tmp_path / "run")
    assert ran.result[score] > least
    assert len(unskew.load(ran.folder).predict(TEXTS)) == len(TEXTS)


def test_a_file_of_nothing_but_texts_gets_a_prediction_for_each(home, tmp_path):
    model = unskew.load(run(text_job(home, FROZEN), tmp_path / "run").folder)
    texts = ["my card; pin; wallet is stolen, help", "the loan; rate; borrow", "app crash login screen"] * 2
    pl.DataFrame({"text": texts}).write_csv(tmp_path / "new.csv")
    np.testing.assert_allclose(model.predict_proba(tmp_path / "new.csv"), model.predict_proba(texts))


def test_a_long_text_fits_a_model_whose_positions_start_after_the_padding(home, tmp_path):
    from transformers import RobertaConfig, RobertaModel

    folder = shutil.copytree(home / "bert", tmp_path / "roberta")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "hidden_size": 8}
    config = RobertaConfig(vocab_size=30, max_position_embeddings=24, pad_token_id=0, **sizes)
    RobertaModel(config).save_pretrained(folder)

    model = built(home, f"hf:{folder}", f"hf:{folder}")
    ids = model._tokens(["my card " * 50]).fetch(torch.arange(1))
    assert ids.shape == (1, 23) and model(ids).isfinite().all()


def pooled_as(home, tmp_path, layer, **prompts):
    """The tiny BERT with the files that sentence-transformers would save."""
    folder = shutil.copytree(home / "bert", tmp_path / "sentences")
    (folder / "1_Pooling").mkdir()
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    contents = {"modules": modules, "1_Pooling/config": layer, "config_sentence_transformers": prompts}
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return f"hf:{folder}"


@pytest.mark.parametrize(
    ("layer", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda h: h[0]),
        ({"pooling_mode": "lasttoken"}, lambda h: h[-1]),
        ({"pooling_mode": ["max", "mean"]}, lambda h: np.concatenate([h.max(0), h.mean(0)])),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda h: h.sum(0) / len(h) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda h: np.average(h, 0, np.arange(len(h)) + 1)),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda h: h[3:].mean(0)),  # [CLS] help please
    ],
)
def test_a_model_pools_and_prompts_as_its_own_files_say(home, tmp_path, layer, pool):
    name = pooled_as(home, tmp_path, layer, prompts={"ask": "help please "}, default_prompt_name="ask")
    model, texts = built(home, name, name), ["my card is stolen", "loan"]

    alone = [model.tokenizer(f"help please {text}", return_tensors="pt") for text in texts]
    expected = np.stack([pool(model.net(**ids).last_hidden_state[0].detach().numpy()) for ids in alone])
    found = model.features(model._tokens(texts).fetch(torch.arange(2)))
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)


def test_a_finished_run_pools_as_it_was_trained(home, tmp_path):
    name = pooled_as(home, tmp_path, {"pooling_mode": "max"}, prompts={"a": "my "}, default_prompt_name="a")
    ran = run(text_job(home, FROZEN | {"name": name}, rounds=3), tmp_path / "run")

    scores = unskew.load(ran.folder).evaluate(home / "test.csv")
    assert scores["loss"] == pytest.approx(ran.result["loss"], abs=1e-4)
    (tmp_path / "sentences/modules.json").unlink()
    with pytest.raises(unskew.InputError, match="how it pools"):
        built(home, name, name)


@pytest.mark.parametrize("answer", [b"HTTP/1.1 403 Forbidden\r\n\r\n", b""])
def test_a_cached_model_serves_behind_a_proxy_that_refuses_or_is_silent(home, tmp_path, monkeypatch, answer):
    import huggingface_hub

    cached = tmp_path / "models--acme--encoder"
    shutil.copytree(home / "bert", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(files, "ANSWER_SECONDS", 0.2)
    for variable in ("https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, "")

    def proxy(listener):
        link, _ = listener.accept()
        asked = link.recv(4096)
        link.sendall(answer)
        return asked, link

    with socket.create_server(("127.0.0.1", 0)) as listener:
        export_proxy(address := f"127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"https://{address}")
        huggingface_hub.close_session()
        heard = in_thread(proxy, listener)
        try:
            model = built(home, "hf:acme/encoder", "hf:acme/encoder")
        finally:
            huggingface_hub.close_session()
    asked, link = heard.result(5)
    link.close()
    assert asked.startswith(b"CONNECT ") and model.sha256 == built(home, "hf:bert", "hf:bert").sha256


def test_the_libraries_report_nothing_and_fetch_no_kernel(home):
    from huggingface_hub.utils import build_hf_headers
    from transformers.integrations import hub_kernels

    assert "torch" not in build_hf_headers()["user-agent"]
    assert not hub_kernels._kernels_enabled()
