"""identify.py JOBS.json: print, for each job, its hash and the fingerprints that name its folders."""

import json
import sys
from pathlib import Path

import unskew

for table in json.loads(Path(sys.argv[1]).read_text()):
    job = unskew.Job.from_table(table)
    run = job.fingerprint({"federation", "evaluate_every"}, mode="simulate")
    print(json.dumps({"job": table, "hash": job.hash, "run": run, "cell": job.fingerprint({"federation"})}))
