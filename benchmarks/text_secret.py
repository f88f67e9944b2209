"""By how many deviations a name in one text stands out of a job's sums, under the audit's `secret_gradient`.

python benchmarks/text_secret.py JOB [--set KEY=VALUE] [--runs N] [--no-floor]
"""

import argparse
import logging
from pathlib import Path

from guard_cost import encode_texts_once

import unskew
from unskew.audit.attacks.secret_gradient import scores_of, standing_out
from unskew.audit.run import views_of
from unskew.client.guards import noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", type=Path, metavar="JOB")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--runs", type=int, default=1, help="jobs on the same rows, attacked together")
    parser.add_argument("--no-floor", action="store_true", help="only the noise that other rows get")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    encode_texts_once()
    noise.PER_WORD *= not args.no_floor
    job = unskew.Job.load(args.job, [*args.set, "evaluate_every=1000000"])
    for who, view in views_of(job, runs=args.runs).items():
        own, *decoys = standing_out(scores_of(view)[view.site]).tolist()
        print(f"To the {who}, the name stands out by {own:.1f}, and the best decoy by {max(decoys):.1f}.")


if __name__ == "__main__":
    main()
