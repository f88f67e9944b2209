"""The README and the pages of docs/, and a shell that runs their commands."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDE = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", *GUIDE, *sorted((ROOT / "docs/reference").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

# A site that fails in the background would leave its server waiting, so any failure ends the whole shell.
PRELUDE = 'set -e\nunskew() { command unskew "$@" || { echo "FAILED with $?: unskew $*"; kill 0; }; }\n'


def shell_blocks(page, section=None):
    text = page.read_text("utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [code for language, code in FENCE.findall(text) if language in ("sh", "console")]


def saved_as(code):
    """A block whose first line is `# job.toml` is that file."""
    return (found := re.match(r"# (\w+\.(?:toml|py))\n", code)) and found[1]


def steps(page):
    """Each block of a page as shell: commands as they are, a named file saved, and other Python run."""
    found = []
    for language, code in FENCE.findall(page.read_text("utf-8")):
        if name := saved_as(code):
            found.append(f"cat > {name} <<'BLOCK'\n{code}BLOCK\n")
        elif language == "python":
            found.append(f"python - <<'BLOCK'\n{code}BLOCK\n")
        elif language == "sh":
            found.append(code)
    return found


def run(blocks, folder, patience=400, programs=None):
    """Run the blocks in one shell, as printed but for the port. Returns all that they wrote."""
    assert blocks
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = "".join(blocks).replace("localhost:8443", f"localhost:{probe.getsockname()[1]}")
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    environment["PATH"] = f"{programs or Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    log = folder / "shell.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-c", f"{PRELUDE}{script}wait"],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(patience)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    said = log.read_text("utf-8")
    assert shell.wait() == 0, said
    return said
