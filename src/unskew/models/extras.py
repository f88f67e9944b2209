"""The libraries that only some jobs need, and that take seconds to import."""

from __future__ import annotations

from importlib.util import find_spec

from unskew.errors import InputError
from unskew.models.spec import ModelSpec

_LIBRARIES = {
    "hf": "transformers",
    "timm": "timm",
    "lora": "peft",
    "scans": "monai",
}  # by the extra that installs each


def require_extras(spec: ModelSpec) -> None:
    """Without importing any."""
    wanted = [extra for extra in (spec.hub, spec.lora and "lora", spec.needs_monai and "scans") if extra]
    if absent := [extra for extra in wanted if find_spec(_LIBRARIES[extra]) is None]:
        names = " and ".join(_LIBRARIES[extra] for extra in absent)
        raise InputError(
            f"This model needs {names}. To install: pip install 'unskew[{','.join(absent)}]'",
            public=f"it has not installed {names}",
        )
