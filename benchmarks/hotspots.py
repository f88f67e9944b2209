"""Where a simulated round's CPU time goes, line by line.

    python benchmarks/hotspots.py fedavg|wola|stratify

It samples, since a tracing profiler would inflate the many small calls that are in question.
"""

import linecache
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import FrameType

import peers

SECONDS = 8


def main(name: str) -> None:
    os.environ.update(peers.SETTINGS)
    from simulations import JOBS

    from unskew import Job
    from unskew.simulation.run import simulate

    samples, times = Counter(), []

    def sample(_: int, frame: FrameType) -> None:
        while frame.f_back and "unskew" not in frame.f_code.co_filename.rpartition("site-packages")[2]:
            frame = frame.f_back
        samples[frame.f_code.co_filename, frame.f_lineno or 0] += 1

    def watch(line: dict) -> None:
        if not times:
            signal.signal(signal.SIGPROF, sample)
            signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        times.append(time.process_time())
        if times[-1] - times[0] > SECONDS:
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(f"{1e3 * (times[-1] - times[0]) / (len(times) - 1):.1f} ms a round")
            for (file, number), count in samples.most_common(25):
                place = f"{Path(file).name}:{number}"
                print(f"{count / samples.total():6.1%} {place:22} {linecache.getline(file, number).strip()}")
            sys.exit()

    with tempfile.TemporaryDirectory() as out:
        job = Job.from_table(JOBS[name] | {"rounds": 10**6, "evaluate_every": 10**6})
        simulate(job, out, device="cpu", watch=watch)


if __name__ == "__main__":
    if sys.argv[1:] not in (["fedavg"], ["wola"], ["stratify"]):
        sys.exit(__doc__)
    main(sys.argv[1])
