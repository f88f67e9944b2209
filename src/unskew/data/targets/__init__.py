"""What rows are labelled with: how it is read, counted in the census and encoded."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from unskew.data.targets.classification import Classes
from unskew.data.targets.custom import Anything
from unskew.data.targets.generation import Responses
from unskew.data.targets.multi_label import Flags
from unskew.data.targets.regression import Quantity
from unskew.data.targets.segmentation import Masks
from unskew.data.targets.survival import EventTime
from unskew.data.targets.target import NumericTarget

AnyTarget = Annotated[
    Classes | Quantity | EventTime | Flags | Masks | Responses | Anything, Field(discriminator="task")
]
TARGETS: dict[str, type[NumericTarget]] = {
    "regression": Quantity,
    "survival": EventTime,
    "multi-label": Flags,
    "segmentation": Masks,
    "generation": Responses,
    "custom": Anything,
}
