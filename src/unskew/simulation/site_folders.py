"""Where a simulation whose sites are real programs keeps them: `sites`, in the run folder."""

from __future__ import annotations

import shutil
from pathlib import Path

from unskew.base.folders import claimed
from unskew.base.rng import stream
from unskew.base.store import FolderStore
from unskew.client.join import MARK
from unskew.client.site_data import SECRET
from unskew.job import Job
from unskew.kits.kit import Kit, load_kit
from unskew.kits.provision import provision
from unskew.server.run.folder import RunFolder
from unskew.simulation.deal import Dealt
from unskew.simulation.write import JOB, write_split


def seeded_secret(job: Job, site: str) -> bytes:
    return stream(job.seed, "secret", site).bytes(32)


class SiteFolders:
    """The sites' own folders stay when the run ends. Their `data` and `kits` are only for its length."""

    def __init__(self, out: Path) -> None:
        self.path = out.absolute() / "sites"
        self.data, self.kits = self.path / ".data", self.path / ".kits"

    def write(self, job: Job, dealt: Dealt, folder: RunFolder, host: str) -> dict[str, Path]:
        """Write the data and the kits, or keep those of a run that is resumed. Returns each site's file."""
        if not folder.started:
            shutil.rmtree(self.path, ignore_errors=True)
        files = write_split(job, self.data, dealt=dealt)
        provision(self.kits, host, list(files))
        for name in files:  # so that the weights are those of a simulation in one process
            with claimed(self.path / name, MARK, {"site": name}):
                FolderStore(self.path / name / "state")[SECRET] = seeded_secret(job, name)
        folder.note(holdings=dealt.stored_holdings(), attackers=sorted(dealt.attackers))
        return files

    def served_job(self) -> Job:
        return Job.load(self.data / JOB)

    def server_kit(self) -> Kit:
        return load_kit(self.kits / "server", "server")

    def clear(self) -> None:
        for scratch in (self.data, self.kits):
            shutil.rmtree(scratch)
