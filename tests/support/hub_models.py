"""Tiny models in the formats of transformers and timm, with data that they can learn. Nothing is fetched."""

import csv
import json
import random

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

TOPICS = {
    "card": ["card", "stolen", "pin", "wallet"],
    "loan": ["loan", "rate", "borrow", "mortgage"],
    "app": ["app", "crash", "login", "screen"],
}
FILLER = ["my", "the", "is", "help", "please", "with", "zebrafish"]
COLOURS = {"red": (190, 60, 60), "green": (60, 190, 60), "blue": (60, 60, 190)}


def tiny_bert(folder, seed=0, more_words=(), width=32):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *FILLER,
        *(w for ws in TOPICS.values() for w in ws),
        *more_words,
    ]
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(vocab_size=len(words), hidden_size=width, max_position_embeddings=24, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        BertModel(config).save_pretrained(folder)
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


def tiny_vit(folder):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = ViTConfig(hidden_size=16, image_size=16, patch_size=8, initializer_range=0.2, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def tiny_resnet(folder):
    import timm

    arguments = {"channels": [8, 8, 16, 16], "zero_init_last": False}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = timm.create_model("resnet10t", num_classes=5, **arguments)
    preprocessing = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic"}
    settings = net.pretrained_cfg | preprocessing | {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
    config = {
        "architecture": "resnet10t",
        "num_classes": 5,
        "pretrained_cfg": settings,
        "model_args": arguments,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), folder / "model.safetensors")
    return folder


def notes(path, rows, seed=0, topics=tuple(TOPICS)):
    """A table of `text` and `topic`, with a column that no text model may use."""
    draw = random.Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "branch", "topic"])
        for row in range(rows):
            topic = topics[row % len(topics)]
            words = draw.choices(TOPICS[topic], k=draw.randint(3, 9)) + draw.choices(FILLER, k=4)
            writer.writerow([" ".join(draw.sample(words, len(words))), draw.choice(["Leeds", "York"]), topic])
    return path


def photos(folder, each, seed=0):
    """Files of several sizes, a folder for each colour."""
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = rng.normal(colour, 50, (*rng.integers(20, 50, 2), 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder
