"""supervise.py ARGUMENTS: run `unskew ARGUMENTS`, and again after a failure, but never after bad input.

Docker's restart policies cannot tell exit codes apart. Code 2 means that a file, flag or kit has to change,
and trying again would only bury the message. So a container for one job has no restart policy, and ends with
that code. A standing one needs `unless-stopped` to outlive a reboot, so it waits, unhealthy, to be restarted.
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESTARTS, BAD_INPUT = 10, 2
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30.0
HELD = Path(tempfile.gettempdir(), "unskew-held")  # a standing site's health check looks for it
STOP = {signal.SIGINT, signal.SIGTERM}


def run_once(arguments: list[str]) -> tuple[int, bool]:
    """The exit code, and whether it was told to stop. In a session of its own, it gets each signal once."""
    child = subprocess.Popen(
        ["unskew", *arguments],
        start_new_session=True,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
    )
    stopped = False
    while child.poll() is None:
        if (number := signal.sigwait({*STOP, signal.SIGCHLD})) in STOP:
            child.send_signal(number)
            stopped = True
    return child.returncode if child.returncode >= 0 else 128 - child.returncode, stopped


def supervise(arguments: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP, signal.SIGCHLD})
    HELD.unlink(missing_ok=True)
    for restart in range(RESTARTS + 1):
        code, stopped = run_once(arguments)
        if stopped or code in (0, BAD_INPUT) or restart == RESTARTS:
            break
        say(f"unskew exited with {code}; starting it again ({restart + 1} of {RESTARTS}).")
        if signal.sigtimedwait(STOP, min(FIRST_PAUSE * 2**restart, LONGEST_PAUSE)):
            break
    if code == BAD_INPUT and "--stay" in arguments and not stopped:
        HELD.touch()
        say("Not starting it again. Mend what it says above, then: docker compose up -d --force-recreate")
        signal.sigwait(STOP)
    return code


def say(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
