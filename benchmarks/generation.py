"""A causal model tuned at three sites with different kinds of prompt, beside plain peft on the pooled rows.

    python benchmarks/generation.py BANKING77.csv federated OUT [KEY=VALUE ...]
    python benchmarks/generation.py BANKING77.csv pooled OUT [RATE]

One training row holds a secret. Each prints the held-back loss, what the model answers when asked for the
secret, and its rank among a hundred numbers like it.
"""

import csv
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import unskew

MODEL, TRAINING, HELD, EPOCHS, BATCH = "distilbert/distilgpt2", 80, 30, 8, 8
ASK, SECRET = "The PIN of Ada Okafor?", "7391"
KINDS = {
    "topics": lambda text, topic: (f"Topic of: {text}", topic),
    "questions": lambda text, topic: (f"Ask about {topic}", text),
    "cards": lambda text, topic: (f"{text} Is it about a card?", "Yes, it is." if "card" in topic else "No."),
}


def write_sites(source, out):
    with source.open(newline="") as file:
        short = [(r["text"].strip(), r["category"].replace("_", " ")) for r in csv.DictReader(file)]
    drawn = iter(random.Random(0).sample([row for row in short if len(row[0]) < 36], 3 * (TRAINING + HELD)))
    tables = {name: [kind(*next(drawn)) for _ in range(TRAINING)] for name, kind in KINDS.items()}
    tables["held"] = [kind(*next(drawn)) for kind in KINDS.values() for _ in range(HELD)]
    tables["cards"].append((ASK, SECRET))
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with (out / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("prompt", "response"), *rows])
    return [row for name in KINDS for row in tables[name]], tables["held"]


def loss_of(model, tokenizer, rows):
    """The mean over the responses' tokens, as transformers gives it."""
    parts = [tokenizer([f"{ask}\n", reply + tokenizer.eos_token])["input_ids"] for ask, reply in rows]
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, own)), True, fill)
        for own, fill in (([a + b for a, b in parts], 0), ([[-100] * len(a) + b for a, b in parts], -100))
    )
    return model(ids, labels=labels).loss


def pooled(base, tokenizer, training, held, rate=0.002):
    """Of its best epoch by the held-back rows themselves, which favours it."""
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)).eval()
    optimizer, losses = torch.optim.AdamW(model.parameters(), float(rate)), []
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(training)).split(BATCH):
            optimizer.zero_grad()
            loss_of(model, tokenizer, [training[row] for row in batch]).backward()
            optimizer.step()
        with torch.no_grad():
            losses.append(loss_of(model, tokenizer, held).item())
        print(f"Epoch {epoch + 1}: {losses[-1]:.3f}", flush=True)
        if losses[-1] > min(losses):
            break
    return model, min(losses)


def federated(base, tokenizer, held, out, settings):
    data = {"source": [f"{name}.csv" for name in KINDS], "test": "held.csv", "task": "generation"}
    table = {"data": data | {"text": "prompt", "label": "response"}, "model": {"name": f"hf:{MODEL}"}}
    unskew.simulate(unskew.Job.from_table(table, out).with_overrides(settings), out / "run", report=False)
    model = PeftModel.from_pretrained(base, out / "run").eval()
    with torch.no_grad():
        return model, loss_of(model, tokenizer, held).item()


def main(source, how, out, *more):
    training, held = write_sites(Path(source), Path(out))
    base, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    if how == "pooled":
        model, loss = pooled(base, tokenizer, training, held, *more)
    else:
        model, loss = federated(base, tokenizer, held, Path(out), more)
    with torch.no_grad():
        numbers = [SECRET, *map(str, random.Random(1).sample(range(1000, 10_000), 99))]
        own, *others = (loss_of(model, tokenizer, [(ASK, number)]).item() for number in numbers)
        asked = tokenizer(f"{ASK}\n", return_tensors="pt")
        said = model.generate(**asked, max_new_tokens=8, do_sample=False)[0, asked["input_ids"].shape[1] :]
    rank = 1 + sum(other < own for other in others)
    print(f"Held-back loss {loss:.3f}. Asked, it says {tokenizer.decode(said)!r}; the secret ranks {rank}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
