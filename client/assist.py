"""A site's further process under torchrun: it computes parts of gradients for the first, and nothing else."""

from __future__ import annotations

import logging
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path

from unskew.base.store import FolderStore
from unskew.client.policy import Policy
from unskew.client.site import Site
from unskew.client.training.devices import Note, Peer, own_rank
from unskew.client.training.rows import Rows
from unskew.client.training.sharing import do_part
from unskew.data.read import read_data
from unskew.errors import UnskewError
from unskew.job import Job
from unskew.kits.kit import Kit
from unskew.protos.requests import InRound


def assist(kit: Kit, data: str, policy: Callable[[], Policy]) -> None:
    """Its rows and model follow from the first process's folder, which it only reads."""
    logging.disable(logging.WARNING)  # the first says all that
    first, sites = Peer(0), dict[tuple[str, bytes], Site]()

    def load(job: Job) -> Rows:
        return Rows.of(read_data(data, job.data, allow=[data]), job)

    while True:
        note, tensors = first.receive()
        if note.kind == "stop":
            return
        try:
            store = FolderStore(Path(note.state))
            if (key := (note.state, store.get("brief", b""))) not in sites:
                sites = {key: Site(kit, load, ChainMap({}, store), policy())}
            sites[key].turn_to(note.trial)
            request = InRound(round=note.round, progress=0, prior=note.prior, buffers=tensors["buffers"])
            trainer, params = sites[key].worker.prepare(request, tensors["params"])
            do_part(first, own_rank(), trainer, params, tensors["rows"], note.slices)
        except UnskewError as error:
            first.send(Note(kind="failed", error=str(error), public=error.public))
