"""Virtual environments that borrow the installed dependencies, so that a test installs only unskew."""

import os
import shutil
import sysconfig
from pathlib import Path

# pip then needs no network: it builds with the borrowed hatchling, and finds every dependency in place.
# The value 0 is pip's spelling for turning on a --no-… flag's effect.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


def environment():
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("PIP_", "PYTHONPATH"))}
    return kept | OFFLINE | {"PIP_CONFIG_FILE": os.devnull}


def site_packages(venv):
    return Path(sysconfig.get_path("purelib", "venv", vars={"base": venv}))


def borrow_dependencies(venv, shelf):
    """Let `venv` import all that this Python has, except the checkout's own editable install."""
    if not shelf.exists():
        shelf.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "unskew" not in entry.name and entry.suffix != ".pth":
                (shelf / entry.name).symlink_to(entry)
    for bundled in site_packages(venv).glob("setuptools*"):  # too old for torch, and in front of the shelf's
        shutil.rmtree(bundled)
    (site_packages(venv) / "borrowed.pth").write_text(f"{shelf}\n")
