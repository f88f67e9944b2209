"""Users' models with the faults that people write, before any run starts."""

import copy
import random

import numpy as np
import onnxruntime
import pytest
import torch
from support.saved_runs import save_run

import unskew
from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.models.build import build_model
from unskew.models.spec import ModelSpec
from unskew.models.trial import try_model

SCHEMA = Schema(kind="array", classes=("a", "b", "c"), input_shape=(4,), mean=(0,) * 4, std=(1,) * 4)
TOKENS = Schema(kind="array", classes=("a", "b", "c"), input_shape=(4,), dtype="int64")
NET = """
import random, numpy as np, torch, torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, shape, n):
        super().__init__()
        self.fc = nn.Linear(4, n)
        {init}

    def forward(self, x):
        return {forward}
"""


def built(folder, forward, init="", schema=SCHEMA):
    (folder / "net.py").write_text(NET.format(forward=forward, init=init))
    spec = ModelSpec(name="net:Net")
    return build_model(spec, (4,), 3, 0, allow=[spec.name], folder=folder, dtype=schema.dtype)


def tried(folder, forward, init="", schema=SCHEMA):
    return try_model(lambda: built(folder, forward, init, schema), "net:Net", schema, 3, torch.device("cpu"))


@pytest.mark.parametrize(
    ("forward", "init"),
    [
        ("self.fc(x)", ""),
        ("self.fc(x).log_softmax(1)", ""),
        ("self.fc(F.dropout(x, 0.5, self.training))", ""),
        ("self.fc(self.norm(x))", "self.norm = nn.BatchNorm1d(4)"),
        ("self.fc(x)", "nn.init.zeros_(self.fc.weight), nn.init.zeros_(self.fc.bias)"),
        ("self.fc(x / x.norm(dim=1, keepdim=True))", ""),
        ("self.fc(x.relu_())", "self.bfloat16()"),
        ("self.fc(x).squeeze()", ""),
        ("self.fc(x).squeeze().log_softmax(1)", ""),
    ],
)
def test_a_sound_model_passes_without_a_word(tmp_path, forward, init):
    assert tried(tmp_path, forward, init) == []


@pytest.mark.parametrize(
    ("forward", "init", "words"),
    [
        ("self.fc(x).softmax(1)", "", "softmax"),
        ("self.fc(x) if self.training else self.fc(x).softmax(1)", "", "softmax"),
        ("self.fc(x).sigmoid()", "", "ends in a sigmoid"),
        ("F.dropout(self.fc(x), 0.1)", "", "dropout"),
        ("self.fc(self.more[0](x))", "self.more = [nn.Linear(4, 4)]", "nn.ModuleList"),
        ("self.fc(self.rnn(x[:, None])[0][:, -1])", "self.rnn = nn.GRU(4, 4)", "batch_first"),
        ("self.fc(x).log_softmax(0)", "", "along the batch"),
        ("self.fc(self.bn(x))", "self.bn = nn.BatchNorm1d(4, track_running_stats=False)", "a single row"),
        ("self.fc(self.words(x.long()).sum(1))", "self.words = nn.Embedding(9, 4)", "data.raw"),
        ("self.fc(x.view(2, -1, 4).flatten(0, 1) if self.training else x)", "", "a batch of 3 rows"),
        ("self.fc((x - 1).log())", "", "NaN"),
        ("self.fc(x) + (0 * self.fc(x)).sqrt()", "", "infinite gradients"),
        (
            "self.fc(self.h(x))",
            "self.h = nn.Linear(4, 4); [p.data.zero_() for p in self.parameters()]",
            "zero",
        ),
    ],
)
def test_a_model_that_can_train_but_is_wrong_gets_a_warning(tmp_path, forward, init, words):
    assert words in " ".join(tried(tmp_path, forward, init))


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("(self.fc(x), x) if self.training else self.fc(x)", "while training.*gives tuple"),
        ("{'logits': self.fc(x)} if self.training else self.fc(x)", "gives dict"),
        ("self.fc(x).detach()", "no gradient"),
        ("vars(self).update(h=self.fc(x).tanh() + vars(self).get('h', x).sum()) or self.h", "second batch"),
        ("__import__('sys').exit(3)", "SystemExit"),
        ("(lambda x, mask: x)(x)", "must take one tensor"),
        ("self.fc(x).tanh().mul_(2)", "while training.*inplace"),
        ("self.fc(x).reshape(2, -1)", r"while predicting.*net\.py, line 12"),
        ("self.fc(F.embedding(x, torch.eye(4)).sum(1))", r"set data\.raw = true"),
    ],
)
def test_a_model_that_cannot_train_is_refused(tmp_path, forward, words):
    with pytest.raises(InputError, match=words):
        tried(tmp_path, forward)


def test_padding_tokens_do_not_get_a_sound_model_refused(tmp_path):
    packed = "nn.utils.rnn.pack_padded_sequence(self.words(x), (x > 0).sum(1), True, False)"
    init = "self.words, self.rnn = nn.Embedding(2, 4), nn.GRU(4, 4)"
    assert tried(tmp_path, f"self.fc(self.rnn({packed})[1][0])", init, TOKENS) == []


def test_the_trial_disturbs_no_generator_and_no_statistics(tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    forward = "self.fc(F.dropout(self.norm(x))) + random.random() + np.random.rand()"
    shared = built(tmp_path, forward, "self.norm = nn.BatchNorm1d(4)")
    before = states(), torch.get_rng_state(), copy.deepcopy(shared.state_dict())
    assert try_model(lambda: shared, "net:Net", SCHEMA, 3, torch.device("cpu"))
    assert states() == before[0]
    torch.testing.assert_close((torch.get_rng_state(), shared.state_dict()), before[1:], rtol=0, atol=0)


@pytest.mark.parametrize(
    "forward",
    ["self.fc(x).squeeze().log_softmax(1)", pytest.param("self.fc(x).squeeze()", marks=pytest.mark.slow)],
)
def test_a_model_that_squeezes_predicts_and_exports_one_row(tmp_path, forward):
    x = np.random.default_rng(0).normal(size=(9, 4))
    np.savez(tmp_path / "rows.npz", x=x, y=np.arange(9) % 3)
    built(tmp_path, forward)
    save_run(tmp_path / "run", tmp_path / "rows.npz", model={"name": "net:Net"}, code=tmp_path, steps=2)
    model = unskew.load(tmp_path / "run", allow=["net:Net"])
    expected = model.predict_proba(x)[4:5]
    np.testing.assert_allclose(model.predict_proba(x[4:5]), expected, atol=1e-6)
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"x": x[4:5]})[1], expected, atol=1e-5)
