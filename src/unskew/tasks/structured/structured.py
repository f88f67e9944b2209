"""What those tasks have in common: they make their answers themselves, one row after another."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data.samples import Samples
from unskew.errors import InputError
from unskew.tasks.task import ExtraColumns, OutputColumn, Task


@dataclass(frozen=True)
class Structured(Task):
    @abstractmethod
    def predicted(self, model: nn.Module, samples: Samples) -> Iterator[Any]:
        """Each row's answer, for `TrainedModel.predict`."""

    @abstractmethod
    def written(self, model: nn.Module, samples: Samples, out: Path | None) -> list[OutputColumn]:
        """What `unskew predict` prints, once any files are in `out`."""

    def answers(self, outputs: Tensor) -> Tensor:
        raise self.no_numbers()

    def columns(self, answers: NDArray[np.float64], asked: ExtraColumns) -> list[OutputColumn]:
        raise self.no_numbers()

    def no_numbers(self) -> InputError:
        return InputError(f"A model for {self.name} gives no table of numbers; use predict.")
