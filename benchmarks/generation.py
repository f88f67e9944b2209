"""A causal model tuned at three sites with different kinds of prompt, beside plain peft on the pooled rows.

    python benchmarks/generation.py BANKING77.csv pooled [rate=0.014] [epochs=4]
    python benchmarks/generation.py BANKING77.csv federated [KEY=VALUE ...]

Each prints the loss on held-back rows, or with --validate on other rows, for tuning. The federation runs as
`unskew audit` runs it, with a secret in one row, and is attacked.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import unskew
from unskew.audit.attacks import Recital, SecretGradient
from unskew.audit.attacks.secret_gradient import scores_of, standing_out
from unskew.audit.run import views_of

MODEL, BATCH = "distilbert/distilgpt2", 16
ROWS = {"training": 80, "validation": 40, "held": 60}  # of each kind
KINDS = {
    "topics": lambda text, topic: (f"Topic of: {text}", topic),
    "questions": lambda text, topic: (f"Ask about {topic}", text),
    "cards": lambda text, topic: (f"{text} Is it about a card?", "Yes, it is." if "card" in topic else "No."),
}


def read(source):
    """For each use, the rows of each kind."""
    with source.open(newline="") as file:
        rows = [(row["text"].strip(), row["category"].replace("_", " ")) for row in csv.DictReader(file)]
    random.Random(0).shuffle(short := [row for row in rows if len(row[0]) < 36])
    drawn = iter(short)
    return {
        use: {name: [kind(*next(drawn)) for _ in range(count)] for name, kind in KINDS.items()}
        for use, count in ROWS.items()
    }


def batch_of(tokenizer, rows):
    parts = [tokenizer([f"{ask}\n", reply + tokenizer.eos_token])["input_ids"] for ask, reply in rows]
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, own)), True, fill)
        for own, fill in (([a + b for a, b in parts], 0), ([[-100] * len(a) + b for a, b in parts], -100))
    )
    return {"input_ids": ids, "labels": labels}


def pooled(sites, scored, tokenizer, rate=0.014, epochs=4):
    """Without dropout, as in the federation."""
    torch.manual_seed(0)
    adapters = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters).eval()
    rows = [row for own in sites.values() for row in own]
    batches = [some for _ in range(int(epochs)) for some in torch.randperm(len(rows)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), float(rate))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches))
    for some in batches:
        optimizer.zero_grad()
        model(**batch_of(tokenizer, [rows[at] for at in some])).loss.backward()
        optimizer.step(), schedule.step()
    with torch.no_grad():
        print(f"Loss {model(**batch_of(tokenizer, scored)).loss:.3f}")


def federated(sites, scored, tokenizer, settings):
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (sites | {"scored": scored}).items():
            with Path(folder, f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("prompt", "response"), *rows])
        data = {"source": [f"{name}.csv" for name in sites], "test": "scored.csv", "task": "generation"}
        data |= {"text": "prompt", "label": "response"}
        table = {"data": data, "model": {"name": f"hf:{MODEL}"}, "evaluate_every": 1000}
        views = views_of(unskew.Job.from_table(table, Path(folder)).with_overrides(settings))
    run, tokens = views["server"].run, (batch_of(tokenizer, scored)["labels"] >= 0).sum()
    print(f"Loss {run.losses[None].losses.sum() * run.final.schema.target.tokens / tokens:.3f}", flush=True)
    for who, view in views.items():
        recited, picked = Recital()(view), SecretGradient()(view)
        own, *decoys = standing_out(scores_of(view)[view.site]).tolist()
        print(
            f"To the {who}, the secret stands out of the sums by {own:.1f} deviations, and the best decoy by"
            f" {max(decoys):.1f}; picked: {picked.leaks}. The model recites {recited.rebuilt} of"
            f" {recited.rows} rare responses, and {recited.by_chance} of {recited.others} unseen ones;"
            f" leaks: {recited.leaks}."
        )
    return views


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("how", choices=["pooled", "federated"])
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--bfloat16", action="store_true", help="for products, on a CPU that has it")
    args = parser.parse_args()
    if args.bfloat16:
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    rows, tokenizer = read(args.source), AutoTokenizer.from_pretrained(MODEL)
    scored = [row for own in rows["validation" if args.validate else "held"].values() for row in own]
    if args.how == "federated":
        return federated(rows["training"], scored, tokenizer, args.settings)
    return pooled(rows["training"], scored, tokenizer, **dict(key.split("=") for key in args.settings))


if __name__ == "__main__":
    main()
