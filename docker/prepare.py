"""The one-shot step of docker-compose.yml: prepare.py JOB VOLUMES RUN "KEY=VALUE ...".

Splits the job's data and provisions kits, then fills each party's volume with its own share and nothing else.
The authority stays in this step's volume, so that the next `up` keeps the kits and resumes the run.
"""

import hashlib
import logging
import os
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from unskew.errors import InputError, UnskewError
from unskew.job import Job
from unskew.kits.provision import provision
from unskew.models.hub.files import locate
from unskew.models.spec import PRETRAINED
from unskew.simulation.write import write_split
from unskew.trained.model import copy_code

log = logging.getLogger("unskew.prepare")


def prepare(job_file: Path, volumes: Path, run: Path, overrides: list[str]) -> None:
    if not job_file.is_file():
        raise InputError(f"There is no {job_file}. Give UNSKEW_JOB as a path inside UNSKEW_FOLDER.")
    job = Job.load(job_file, overrides)
    split, kits = volumes / "prepare" / "split", volumes / "prepare" / "kits"
    shutil.rmtree(split, ignore_errors=True)
    files = write_split(job, split)
    containers = len(list(volumes.glob("site-*")))
    if not 2 <= len(files) <= containers:
        raise InputError(
            f"The job has {len(files)} sites, and docker-compose.yml runs 2 to {containers}. Set "
            f"UNSKEW_SET=simulation.sites={containers}, or add services and volumes for more."
        )
    match_run(volumes, run, split)
    provision(kits, ["server", "localhost"], list(files))

    for volume in (volumes / "server", *volumes.glob("site-*")):
        for share in ("kit", "job", "data", "code"):
            shutil.rmtree(volume / share, ignore_errors=True)
    model = fill_server(volumes / "server", kits / "server", split, job, files.values())
    # Whoever starts this stack owns the job and every site, so the sites agree to what the job asks.
    options = ["--share-counts", f"--min-sites={min(len(files), 3)}"]
    options += ["--unguarded"] * (not job.privacy.guard)
    options += [f"--allow={name}" for name in job.code]
    options += [f"--allow={model}={PRETRAINED}"] if job.model.hub else []
    hub_files = locate(job.model, [job.model.name], job.folder) if job.model.hub else None
    for index, (name, file) in enumerate(files.items()):
        fill_site(volume := volumes / f"site-{index}", kits / name, file, job)
        (volume / "options").write_text(" ".join(options))
        if hub_files:
            shutil.copytree(hub_files, volume / "code" / PRETRAINED)
    log.info("Prepared a server and %d sites.", len(files))


def match_run(volumes: Path, run: Path, split: Path) -> None:
    """Keep the sites in step with the run's folder, which the user may have emptied or meant for other data.

    The server cannot tell, since it sees neither the sites' folders nor [simulation].
    """
    digest = hashlib.sha256()
    for file in sorted(path for path in split.rglob("*") if path.is_file()):
        digest.update(file.read_bytes())
    note = volumes / "prepare" / f"{run.name}.digest"
    if not (run / "job.toml").exists():
        for volume in volumes.glob("site-*"):
            shutil.rmtree(volume / "runs" / run.name, ignore_errors=True)
    elif note.exists() and note.read_text() != digest.hexdigest():
        raise InputError(
            f"results/{run.name} holds a run of another job or other data. Name a new one with UNSKEW_RUN."
        )
    note.write_text(digest.hexdigest())


def fill_site(volume: Path, kit: Path, data: Path, job: Job) -> None:
    shutil.copytree(kit, volume / "kit")
    for folder in ("data", "code"):
        (volume / folder).mkdir()
    shutil.move(data, volume / "data")
    copy_code(job.code, job.folder, volume)


def fill_server(volume: Path, kit: Path, split: Path, job: Job, sites: Iterable[Path]) -> str:
    """With the job and its files, but no site's data or counts. Returns the model's name there."""
    shutil.copytree(kit, volume / "kit")
    theirs = ["split.json", *(file.name for file in sites)]
    folder = shutil.copytree(split, volume / "job", ignore=shutil.ignore_patterns(*theirs))
    table = tomllib.loads((folder / "job.toml").read_text(encoding="utf-8"))
    model, (hub, _, source) = table.setdefault("model", {}), job.model.name.partition(":")
    if job.model.hub and (job.folder / source).is_dir():
        shutil.copytree(job.folder / source, folder / PRETRAINED)
        model["name"] = f"{hub}:./{PRETRAINED}"
    if job.model.weights not in (None, PRETRAINED):
        weights = Path(job.model.weights)
        if not weights.exists():
            raise InputError(f"There is no {weights}. Put model.weights inside UNSKEW_FOLDER.")
        copy = folder / f"start{weights.suffix}"
        (shutil.copytree if weights.is_dir() else shutil.copyfile)(weights, copy)
        model["weights"] = copy.name
    (folder / "job.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
    return model.get("name", job.model.name)


if __name__ == "__main__":
    os.umask(0o077)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("unskew").setLevel(logging.INFO)
    job_file, volumes, run, keys = sys.argv[1:]
    try:
        overrides = shlex.split(keys)
    except ValueError as error:
        log.error("UNSKEW_SET cannot be read: %s.", error)
        sys.exit(InputError.exit_code)
    try:
        prepare(Path(job_file), Path(volumes), Path(run), overrides)
    except (UnskewError, PermissionError) as error:
        log.error("%s", error)
        if "Permission denied" in str(error):
            log.error("Run the stack as the owner of the job's files: UNSKEW_USER=$(id -u):$(id -g).")
        sys.exit(getattr(error, "exit_code", InputError.exit_code))
