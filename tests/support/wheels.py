"""A folder of wheels for an install with no network, fetched with this machine's own settings for pip."""

import os
import re
import subprocess
import sys

from support.dockerfile import REPO, copy

PACKAGES = ("server", "client", "strategies", "protos")
MAIN_JOB = REPO / "examples" / "digits.toml"


def run(*command, cwd=None, env=None):
    """Outside the checkout's import path. Returns the standard output."""
    env = env or {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def copy_checkout(folder):
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "src", *PACKAGES):
        copy(REPO / name, folder / name)
    return folder


def wheels(tmp_path_factory):
    """Made once, as docs/reference/install.md says. Torch is the newest CPU build that pip finds, if any."""
    folder, pip = tmp_path_factory.getbasetemp() / "wheels", (sys.executable, "-m", "pip")
    if not any(folder.glob("unskew-*.whl")):
        builds = re.findall(r"[\d.]+\+cpu", run(*pip, "index", "versions", "torch"))
        torch = f"torch=={builds[0]}" if builds else "torch"
        checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
        run(*pip, "download", "--dest", folder, torch, "torchvision", "hatchling")
        run(*pip, "wheel", "--wheel-dir", folder, "--find-links", folder, torch, checkout)
    return folder
