"""train.py JOBS.json OUT [ROUNDS]: simulate each job into OUT/NAME, and stop it after ROUNDS if given."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import unskew

jobs, out, *stop = sys.argv[1:]


def watch(line):
    if [str(line["round"])] == stop:
        os.kill(os.getpid(), signal.SIGTERM)


for name, table in json.loads(Path(jobs).read_text()).items():
    with suppress(*[Exception] * len(stop)):
        unskew.simulate(
            unskew.Job.from_table(table), Path(out, name), device="cpu", watch=watch, report=False
        )
