"""A run's metrics as TensorBoard events."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from unskew.errors import InputError
from unskew.reports.record import TRAINING
from unskew.tasks.measures import KEYS

FLUSH_SECONDS = 10
_GROUPS = {
    "scores": KEYS,
    "training": TRAINING,
    "costs": ("progress", "passes", "bytes_up", "bytes_down", "seconds"),
    "sites": ("connected",),
}
_TAGS = {key: f"{group}/{key}" for group, keys in _GROUPS.items() for key in keys}


@contextmanager
def tensorboard(folder: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function to call with each round's metrics."""
    if find_spec("tensorboard") is None:
        raise InputError(
            "--tensorboard needs TensorBoard; install it with pip install 'unskew[tensorboard]'."
        )
    try:  # the folder is not made yet: it may lie inside a run folder, which has to start empty
        TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    except OSError as error:
        raise InputError(f"--tensorboard {folder}: {error.strerror}. Choose another folder.") from None

    from torch.utils.tensorboard import SummaryWriter

    writer = None
    with ExitStack() as stack:

        def watch(line: Mapping[str, Any]) -> None:
            nonlocal writer
            # A resumed run repeats the rounds since its checkpoint; the purge hides their first versions.
            writer = writer or stack.enter_context(
                SummaryWriter(folder, purge_step=line["round"], max_queue=1000, flush_secs=FLUSH_SECONDS)
            )
            for tag, value in _scalars(line).items():
                writer.add_scalar(tag, value, line["round"])

        yield watch


def _scalars(line: Mapping[str, Any]) -> dict[str, float]:
    sites = {"sites/counted": "sites", "sites/late": "late", "sites/rejected": "rejected"}
    return {tag: len(line.get(key, ())) for tag, key in sites.items()} | {
        _TAGS.get(key, f"method/{key}"): value
        for key, value in line.items()
        if key != "round" and isinstance(value, int | float)
    }
