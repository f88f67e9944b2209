"""An environment for each peer under benchmarks/.envs, and a way to run a script in it.

Each sees the project's packages through a .pth file, behind its own. So a peer is measured on the same
torch as we are, without gigabytes installed twice, and still gets any other version that it asks for.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import Any

ENVS = Path(__file__).resolve().parent / ".envs"
REQUIREMENTS = {
    "byzfl": ("byzfl==0.0.11",),
    "flower": ("flwr~=1.42.0",),
    "flower-ray": ("flwr[simulation]~=1.42.0",),
    "pfl": ("pfl==0.6.0",),
}
SETTINGS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "CUDA_VISIBLE_DEVICES": "",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}


class PeerFailed(RuntimeError):
    """A peer could not be installed, or its script failed."""


def environment(name: str) -> Path:
    """The Python of this peer's environment, which is made on first use."""
    folder = ENVS / name
    paths = sysconfig.get_paths("venv", vars={"base": str(folder)})
    python, stamp = Path(paths["scripts"]) / "python", folder / "requirements.txt"
    shared, wanted = sysconfig.get_path("purelib"), "\n".join(REQUIREMENTS[name])
    contents = f"# on top of {shared}\n{wanted}\n"
    if not stamp.exists() or stamp.read_text() != contents:
        print(f"Installing {name} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=os.name != "nt")
        (Path(paths["purelib"]) / "project.pth").write_text(f"{shared}\n")
        _call([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], {})
        stamp.write_text(contents)
    return python


def run(name: str | None, script: Path, *arguments: object) -> Any:
    """Run a script in a peer's environment, or with `None` in ours. Returns its last line, read as JSON."""
    return json.loads(_call([python_of(name), script, *arguments], SETTINGS).splitlines()[-1])


def python_of(name: str | None) -> str:
    return sys.executable if name is None else str(environment(name))


def _call(command: list[object], settings: dict[str, str]) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | settings, capture_output=True, text=True, check=False)
    if done.returncode:
        raise PeerFailed(f"`{' '.join(words)}` ended with {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout


if __name__ == "__main__":
    for peer in sys.argv[1:] or REQUIREMENTS:
        print(environment(peer))
