"""Every preset and task on a stand-in for a GPU, which refuses mixed devices and counts copies."""

import itertools
import threading

import pytest
import torch
from support.data_files import image_folder
from support.lab import assert_same
from support.second_device import NAME, Far, MixedDevices, second_device
from support.task_tables import KEYS, job_for

from unskew import InputError, Job
from unskew.census.stages import local_schema
from unskew.client.training.worker import Worker
from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import RunError
from unskew.models import device
from unskew.strategies.presets import PRESETS


def check(lab, job):
    with second_device() as counts:
        far = lab.simulate(job, device=NAME)
    assert counts.operations > 10 and not far.result["rejected"]
    assert_same(far.weights, lab.simulate(job).weights, 1e-4)


def test_the_stand_in_refuses_what_a_gpu_would():
    with pytest.raises(AssertionError), second_device() as counts:
        far = torch.tensor([1.0, 2.0], device=NAME)
        assert (far * torch.tensor(2.0))[torch.tensor([1])].item() == 4 and counts.copies == 3
        for mistake in (lambda: far + torch.ones(2), lambda: torch.ones(3)[far.long()]):
            with pytest.raises(MixedDevices):
                mistake()
    assert len(counts.mixed) == 2 and counts.copies == 3


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.slow
def test_every_preset(lab, name):
    budget = {"passes": 1} if name in ("alone", "pooled") else {"rounds": 2}
    model = {"stratify-relay": "nets:dropout", "inco": "nets:resnet"}.get(name, "nets:normed_dropout")
    check(lab, lab.job(name, model={"name": model}, data={"augment": ["flip", "crop"]}, **budget))


@pytest.mark.parametrize(
    ("method", "model", "train"),
    [
        ("auto", "mlp", None),
        ({"name": "auto", "tolerate": 1}, "nets:tied", None),
        ({"name": "fedbss", "curriculum": {"warmup": 0}}, "nets:frozen", {}),
        ({"name": "fedavg", "refit": True}, "nets:small", {"optimizer": "adamw", "clip": 1.0}),
    ],
)
def test_other_parts(lab, method, model, train):
    check(lab, lab.job(method, model={"name": model}, train=train, rounds=2))


@pytest.mark.parametrize("method", ["auto", "fedavg"])
@pytest.mark.parametrize("task", KEYS)
def test_every_task(lab, task, method):
    check(lab, Job.from_table(job_for(task, lab.folder, 120, method=method, rounds=2)))


@pytest.mark.parametrize(
    "keys",
    [{"model": {"name": "trees"}}, {"model": {"name": "mlp"}, "privacy": {"epsilon": 8.0}}],
    ids=["trees", "private"],
)
def test_steps_of_other_kinds(lab, keys):
    check(lab, Job.from_table(job_for("classification", lab.folder, 900, rounds=2, **keys)))


def copies_in_a_step(lab, model, rows):
    """For one site, once the run is under way."""
    holdings, marks = dict.fromkeys("abc", (rows,) * 3), []
    job = lab.job("auto", holdings, model={"name": model}, train=None, rounds=3)
    with second_device() as counts:
        lab.simulate(job, device=NAME, watch=lambda line: marks.append(counts.copies))
    return min(after - before for before, after in itertools.pairwise(marks)) / 3


def test_the_defaults_step_makes_five_copies_whatever_its_size(lab):
    """Weights, row numbers and labels go there, and a gradient and the losses come back."""
    assert copies_in_a_step(lab, "mlp", 4) == copies_in_a_step(lab, "mlp", 400) == 5


def test_batchnorm_adds_its_buffers_and_a_sum_each_way_for_each_layer(lab):
    assert copies_in_a_step(lab, "nets:normed", 4) == 5 + 2 + 4


def test_shared_batchnorm_keeps_to_a_thread_for_each_site(lab, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread), start(thread)))
    lab.run("auto", model={"name": "nets:normed"}, train=None, rounds=5)
    assert len(started) <= 3


def test_a_folder_of_images_stays_on_the_device(tmp_path):
    spec = DataSpec(image_size=8)
    raw = read_data(image_folder(tmp_path, {"cat": (9, 9, 9), "dog": (99, 9, 9)}, each=3), spec)
    with second_device() as counts:
        samples = local_schema(raw, spec).encode(raw).to(NAME)
        before = counts.copies
        assert isinstance(samples.take(torch.arange(4)), Far) and counts.copies == before + 1
    assert isinstance(samples.inputs.x, Far)


def test_a_gpu_whose_driver_is_too_old_for_torch_is_noticed(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "fault_of", lambda name: "the driver is too old")
    monkeypatch.setattr(device, "_DRIVER", [tmp_path / "nvidiactl"])
    assert device.pick_device("auto").type == "cpu" and not caplog.text
    (tmp_path / "nvidiactl").touch()
    assert (
        device.pick_device("auto").type == "cpu" and "too old" in caplog.text and "CUDA 13.0" in caplog.text
    )


def test_a_gpu_that_torch_sees_and_cannot_use_is_noticed(monkeypatch, caplog):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert device.pick_device("auto").type == "cpu" and "no kernel image is available)" in caplog.text
    with pytest.raises(InputError, match="no kernel image"):
        device.pick_device("cuda")


def test_a_site_whose_gpu_dies_stops_and_says_so(lab, monkeypatch):
    def dead(*args, **kwargs):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def die(line):
        monkeypatch.setattr(torch.nn.functional, "conv2d", dead)

    with second_device(), pytest.raises(RunError, match=r"GPU no longer works .*illegal memory"):
        lab.simulate(lab.job(model={"name": "nets:headless"}), device=NAME, watch=die)


def test_a_site_that_never_counts_is_named_at_the_end(lab, monkeypatch, caplog):
    epochs = Worker.epochs
    monkeypatch.setattr(Worker, "epochs", lambda w, request: 1 / 0 if w.name == "c" else epochs(w, request))
    lab.run()
    assert "c: rejected in most rounds" in caplog.text
