"""Choosing a device. That torch sees a GPU does not mean that it can compute on it."""

from __future__ import annotations

import logging

import torch

from unskew.base.text import printable
from unskew.errors import InputError

log = logging.getLogger(__name__)


def pick_device(name: str) -> torch.device:
    if name != "auto":
        if problem := fault_of(name):
            raise InputError(
                f"--device {name} is not available on this machine ({problem}); use auto or cpu."
            )
        return torch.device(name)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if problem := fault_of("cuda"):
        log.warning(
            "torch sees a GPU and can't use it (%s), so the CPU does the work. Check that this build of torch"
            " supports the GPU and its driver, or pass --device cpu.",
            problem,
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
