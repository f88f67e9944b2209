import sys

import pytest
import torch

from unskew.errors import InputError
from unskew.models.build import build_model, last_linear
from unskew.models.factory import local_sources
from unskew.models.spec import ModelSpec

HEADER = "import torch\nfrom torch import nn\n"
HEAD_FIRST = """
class Net(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.head, self.body = nn.Linear(7, n), nn.LazyLinear(7)
    def forward(self, x):
        return self.head(self.body(x))
def build(shape, n):
    return Net(n)
"""


def build(folder, code, name="net:build", **keys):
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(HEADER + code)
    return build_model(ModelSpec(name=name, **keys), (4,), 3, 0, allow=[name], folder=folder)


@pytest.mark.parametrize("allow", [(), ["net:other"], ["net"], "net:build_more"])
def test_code_that_was_not_allowed_is_not_even_imported(tmp_path, allow):
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="--allow net:build") as caught:
        build_model(ModelSpec(name="net:build"), (4,), 3, 0, allow=allow, folder=tmp_path)
    assert not (tmp_path / "ran").exists()
    assert "--allow" in caught.value.public


def test_the_head_is_the_layer_that_runs_last_and_lazy_layers_are_sized(tmp_path):
    model = build(tmp_path, HEAD_FIRST, freeze="backbone")
    assert last_linear(model) is model.head
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["head.weight", "head.bias"]
    assert torch.equal(model.body.weight, build(tmp_path, HEAD_FIRST).body.weight)


def test_two_folders_may_hold_modules_of_the_same_name_and_nothing_is_left_behind(tmp_path):
    code = "from sizes import W\ndef build(s, n): return nn.Sequential(nn.Linear(4, W), nn.Linear(W, n))"
    path = list(sys.path)
    for width in (5, 6):
        folder = tmp_path / str(width)
        folder.mkdir()
        (folder / "sizes.py").write_text(f"W = {width}")
        assert build(folder, code)[0].out_features == width
        assert sorted(file.name for file in folder.iterdir()) == ["net.py", "sizes.py"]
    assert sys.path == path
    assert not {"net", "sizes"} & set(sys.modules)


def test_a_module_on_the_import_path_is_found(tmp_path, monkeypatch):
    (tmp_path / "installed_net.py").write_text(HEADER + "def build(s, n): return nn.Linear(s[0], n)")
    monkeypatch.syspath_prepend(tmp_path)
    name = "installed_net:build"
    assert build_model(ModelSpec(name=name), (4,), 3, 0, allow=[name]).weight.shape == (3, 4)


def test_the_sources_of_a_package_are_followed_and_other_files_are_not(tmp_path):
    (tmp_path / "nets").mkdir()
    files = {
        "nets/__init__.py": "",
        "nets/big.py": "from . import parts",
        "nets/parts.py": "import os, sizes",
    }
    for name, code in {**files, "sizes.py": "import nets.big", "secrets.py": ""}.items():
        (tmp_path / name).write_text(code)
    assert {path.as_posix() for path in local_sources("nets.big:build", tmp_path)} == {*files, "sizes.py"}


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def build(:", "could not be imported: SyntaxError"),
        ("import absent_library", "No module named 'absent_library'"),
        ("raise SystemExit(3)", "could not be imported: SystemExit"),
        ("def make(s, n): pass", "names no function"),
        ("def build(): pass", r"called with \(\(4,\), 3\): TypeError"),
        ("def build(s, n):\n    return 1 / 0", r"ZeroDivisionError.*net.py, line 4"),
        ("def build(s, n): return [nn.Linear(4, n)]", "returned list"),
        ("def build(s, n): return nn.Linear(9, n)", r"failed on a batch of shape \[2, 4\]"),
        ("def build(s, n): return nn.Linear(4, 1)", r"gives shape \[2, 1\].*\[2, 3\]"),
        ("def build(s, n): return nn.GRU(4, n)", "gives tuple"),
        ("def build(s, n): return nn.Linear(4, n).requires_grad_(False)", "no parameter to train"),
    ],
)
def test_a_faulty_factory_gets_a_message_and_its_details_stay_at_the_site(tmp_path, code, words):
    with pytest.raises(InputError, match=words) as caught:
        build(tmp_path, code)
    assert caught.value.public == "the model net:build could not be built here"


def test_a_missing_module_says_where_to_put_it(tmp_path):
    with pytest.raises(InputError, match=r"put elsewhere\.py in"):
        build(tmp_path, "", name="elsewhere:build")
