"""Generation with a tiny causal model, against plain transformers and peft."""

import csv
import io
import itertools
import random

import pytest
import torch
from safetensors.torch import load_file
from support.scan_files import table

import unskew
from unskew.cli import predict

WORDS = ["<end>", "<user>", "<bot>", "?", "say", "please", "cat", "dog", "cow", "meow", "woof", "moo"]
SOUNDS = {"cat": "meow", "dog": "woof woof", "cow": "moo moo moo"}
TEMPLATE = (
    "{% for m in messages %}{{ '<user> ' if m.role == 'user' else '<bot> ' }}"
    "{{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<bot> {% endif %}"
)
PAIRS = [
    (f"{'please ' * n}say {animal}", SOUNDS[animal]) for n, animal in itertools.product(range(3), SOUNDS)
]


def tiny_llama(folder, seed=0):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=len(WORDS), max_position_embeddings=32, initializer_range=0.2, **sizes
        )
        LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    home = tmp_path_factory.mktemp("generation")
    for animal in SOUNDS:
        table(home / f"{animal}.csv", ["ask", "reply"], [pair for pair in PAIRS * 8 if animal in pair[0]])
    table(home / "test.csv", ["ask", "reply"], PAIRS)
    data = {"source": [f"{a}.csv" for a in SOUNDS], "test": "test.csv", "text": "ask", "label": "reply"}
    name = f"hf:{tiny_llama(home / 'base')}"
    job = {"rounds": 40, "data": data | {"task": "generation"}, "model": {"name": name}}
    job["privacy"] = {"guard": False}  # its noise would drown so few rows
    return home, name, unskew.simulate(unskew.Job.from_table(job, home), home / "run", report=False)


@pytest.mark.slow
def test_the_adapter_loads_in_plain_peft_and_its_loss_is_of_the_responses_alone(tuned):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    home, _, result = tuned
    model, total, count = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(home / "base"), home / "run"),
        0,
        0,
    )
    for ask, reply in PAIRS:
        prompt, response = (
            [*map(WORDS.index, t.split())] for t in (f"<user> {ask} <end> <bot>", f"{reply} <end>")
        )
        loss = model(
            torch.tensor([prompt + response]), labels=torch.tensor([[-100] * len(prompt) + response])
        ).loss
        total, count = total + loss.item() * len(response), count + len(response)

    assert result["loss"] == pytest.approx(total / count, abs=1e-4)
    assert result["perplexity"] < 2 and result["privacy"]["masked"]  # guessing among the words gives 12
    assert all("lora_" in name for name in load_file(home / "run/model.safetensors").keys() - {"base_sha256"})


@pytest.mark.slow
def test_predict_writes_what_only_other_sites_knew(tuned, capsys):
    home, name, _ = tuned
    predict.command(home / "run", str(home / "test.csv"), allow=[name])

    assert [row["response"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == [
        r for _, r in PAIRS
    ]
    assert (
        unskew.load(home / "run", [name]).predict(["say dog", "please " * 40 + "say cat"])[0] == "woof woof"
    )


@pytest.mark.slow
def test_the_adapter_refuses_another_base(tuned):
    home, name, _ = tuned
    with pytest.raises(unskew.InputError, match="trained on another copy"):
        unskew.load(home / "run", [f"{name}={tiny_llama(home / 'other', seed=1)}"])


@pytest.mark.slow
@pytest.mark.parametrize(("passes", "leaks"), [(2, False), (150, True)])
def test_the_audit_notices_a_model_that_recites_its_rows(tuned, tmp_path, passes, leaks):
    from unskew.audit.run import audit

    draw = random.Random(0)
    table(
        tmp_path / "rows.csv",
        ["ask", "reply"],
        [[" ".join(draw.choices(WORDS[4:], k=4)) for _ in "ab"] for _ in range(60)],
    )
    data = {"source": "rows.csv", "text": "ask", "label": "reply", "task": "generation", "holdout": 0.4}
    job = {
        "passes": passes,
        "data": data,
        "model": {"name": tuned[1], "lora": 16},
        "simulation": {"sites": 3},
    }

    found = audit(
        unskew.Job.from_table(job | {"privacy": {"guard": not leaks}}, tmp_path), tmp_path / "audit"
    )

    assert found.attacks["recital"].leaks == leaks and found.attacks["recital"].by_chance == 0
