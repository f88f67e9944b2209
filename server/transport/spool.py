"""Where replies wait to be pulled: in memory up to a fixed total, and beyond it on disk."""

from __future__ import annotations

import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import torch

from unskew.base.files import make_folder
from unskew.errors import InputError
from unskew.protos.frames import Arrival
from unskew.protos.transport_pb2 import Header

MEMORY_BUDGET = 32 << 20
_SUFFIX = ".reply"


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held = 0
        self._lock = threading.Lock()
        try:
            make_folder(folder)
            for leftover in folder.glob(f"*{_SUFFIX}"):  # from a server that was killed
                leftover.unlink()
        except OSError as error:
            raise InputError(f"Cannot use {folder} for the sites' replies: {error.strerror}.") from None

    def open(self, header: Header) -> Arrival:
        """Room for a reply; pass it to `release` exactly once."""
        with self._lock:
            if self._held + header.size <= MEMORY_BUDGET:
                self._held += header.size
                return Arrival(header)
        return _OnDisk(header, self.folder)

    def release(self, arrival: Arrival) -> None:
        """Views that were taken of it stay valid."""
        if isinstance(arrival, _OnDisk):
            with suppress(OSError):
                arrival.path.unlink()
        else:
            with self._lock:
                self._held -= arrival.size


class _OnDisk(Arrival):
    """Holds no file open between chunks, so that sites do not cost two descriptors each."""

    def __init__(self, header: Header, folder: Path) -> None:
        super().__init__(header)
        descriptor, name = tempfile.mkstemp(_SUFFIX, dir=folder)
        os.close(descriptor)
        self.path = Path(name)

    def _store(self, data: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(data)

    def view(self) -> memoryview:
        """Mapped, not read: its pages stay the kernel's to drop, however many replies the caller holds."""
        mapped = torch.from_file(
            str(self.path), shared=False, size=self.size, dtype=torch.uint8, device="cpu"
        )
        return mapped.numpy().data
