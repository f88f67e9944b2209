"""Choosing a device. That torch sees a GPU does not mean that it can compute on it."""

from __future__ import annotations

import logging
from pathlib import Path

import torch

from unskew.base.text import printable
from unskew.errors import InputError

log = logging.getLogger(__name__)

# Of an NVIDIA driver. With one that is too old, or without its device files, torch says there is no GPU.
_DRIVER = (Path("/proc/driver/nvidia/version"), Path("/dev/nvidiactl"))


def pick_device(name: str) -> torch.device:
    if name != "auto":
        if problem := fault_of(name):
            raise InputError(
                f"--device {name} is not available on this machine ({problem}); use auto or cpu."
            )
        return torch.device(name)
    if not (torch.cuda.is_available() or (torch.version.cuda and any(map(Path.exists, _DRIVER)))):
        return torch.device("cpu")
    if problem := fault_of("cuda"):
        log.warning(
            "This machine has a GPU that torch can't use (%s), so the CPU does the work. Check that its"
            " build, for CUDA %s, supports the GPU and its driver, or pass --device cpu.",
            *(problem, torch.version.cuda),
        )
    return torch.device("cpu" if problem else "cuda")


def fault_of(name: str) -> str | None:
    """Why the device can't train. torch's kernels, cuBLAS and cuDNN can each fail by themselves."""
    if name == "cpu":
        return None
    try:
        square = torch.ones(1, 1, 4, 4, device=torch.device(name))
        torch.nn.functional.conv2d(square @ square, square).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return printable(str(error).strip().partition("\n")[0].rstrip("."), 160) or type(error).__name__
    return None
