"""`data.raw`: the model gets what was stored, from training to the exported file."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.data_files import everything

import unskew
from unskew.census.stages import local_schema, plain_schema
from unskew.data.arrays import from_arrays
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.simulation.write import write_split

RAW = DataSpec(raw=True)
Y = np.arange(60) % 2
TOKENS = (np.random.default_rng(0).integers(0, 5, (60, 2, 3)) + 5 * Y[:, None, None]).astype(np.int32)
NET = """
import numpy as np, torch
from pathlib import Path
from torch import nn

class Words(nn.Module):
    def __init__(self, shape, n):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 8), nn.Linear(8, n)

    def forward(self, x):
        assert x.dtype == torch.int32 and x.shape[1:] == (2, 3)
        return self.head(self.words(x).mean((1, 2)))

def signals(shape, n):
    return nn.Sequential(nn.Conv1d(shape[0], n, shape[1]), nn.Flatten())

def rows():
    stored = np.load(Path(__file__).with_name("rows.npz"))
    return torch.utils.data.TensorDataset(torch.from_numpy(stored["x"]), torch.from_numpy(stored["y"]))
"""


def job(folder, model, x=TOKENS, source="rows.npz", **keys):
    np.savez(folder / "rows.npz", x=x, y=Y)
    (folder / "raw_nets.py").write_text(NET)
    table = {
        "rounds": 10,
        "method": "fedavg",
        "model": {"name": model},
        "train": {"lr": 0.1, "batch_size": 4},
    }
    table |= {"data": {"source": source, "raw": True}, "simulation": {"sites": 3, "split": "iid"}}
    return unskew.Job.from_table(table | keys, folder)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "uint16", ">i4", "uint64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(12_000,), (2, 5), (6, 5, 3), (1, 2, 3, 4)])
def test_every_shape_and_type_arrives_as_it_is(tmp_path, dtype, shape):
    x = np.random.default_rng(0).integers(0, 100, (4, *shape)).astype(dtype)
    raw = read_data(from_arrays("site", x, Y[:4], RAW).save(tmp_path, "site"), RAW)
    batch = everything(local_schema(raw, RAW).encode(raw)).numpy()
    assert batch.dtype.name == x.dtype.name and np.array_equal(batch, x)


def test_token_ids_train_split_predict_and_export(tmp_path):
    tokens = job(tmp_path, "raw_nets:Words")
    assert unskew.simulate(tokens, tmp_path / "run", report=False)["accuracy"] > 0.9
    model = unskew.load(tmp_path / "run", allow=["raw_nets:Words"])
    assert (model.predict(TOKENS.tolist()) == Y.astype(str)).mean() > 0.9
    with pytest.raises(unskew.InputError, match="can't hold these float64"):
        model.predict(TOKENS + 0.5)
    with pytest.raises(unskew.InputError, match=r"failed on this data: IndexError.*raw_nets\.py"):
        model.predict(TOKENS + 10)

    model.export(tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": TOKENS[:1]})[1]
    np.testing.assert_allclose(exported, model.predict_proba(TOKENS[:1]), atol=1e-5)

    files = write_split(tokens, tmp_path / "split")
    spec = unskew.Job.load(tmp_path / "split" / "job.toml").data
    schema = plain_schema([read_data(file, spec) for file in files.values()], spec)
    assert (schema.input_shape, schema.dtype, schema.mean) == ((2, 3), "int32", ())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("raw_nets:Words", {"source": "raw_nets:rows"}),
        ("raw_nets:Words", {"privacy": {"blind_server": True}}),
        ("raw_nets:signals", {"x": (TOKENS - 4.5) / 3}),  # float64, into float32 weights
        ("linear", {"x": TOKENS - 5}),
    ],
)
def test_other_sources_and_models_learn_from_raw_rows(tmp_path, model, options):
    assert unskew.simulate(job(tmp_path, model, **options), tmp_path / "run", report=False)["accuracy"] > 0.9


def test_a_site_with_another_type_is_told():
    types = {"a": np.int32, "b": np.int32, "c": np.float32}
    sites = [from_arrays(name, TOKENS.astype(dtype), Y, RAW) for name, dtype in types.items()]
    with pytest.raises(unskew.InputError, match=r"c holds float32 .* has int32"):
        plain_schema(sites, RAW)


def test_what_raw_cannot_apply_to_is_refused_and_gaps_are_reported(tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("a,label\n1,x\n")
    with pytest.raises(unskew.InputError, match=r"data\.raw is for"):
        read_data(tmp_path / "rows.csv", RAW)
    raw = from_arrays("site", [[1.0, np.nan]] * 2, [0, 1], RAW)
    assert "NaN" in caplog.text and torch.isnan(everything(local_schema(raw, RAW).encode(raw))[0, 1])
