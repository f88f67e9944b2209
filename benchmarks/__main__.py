"""Measure unskew beside its peers, and print the table of docs/reference/results.md. Linux only.

    python benchmarks [ROW ...]

Times are CPU time on one thread, unless a line says "by the clock".
"""

import argparse
import os
import sys
from importlib import import_module

import peers
from lines import HEAD

ROWS = {
    "fedavg": "simulations",
    "wola": "simulations",
    "stratify": "simulations",
    "guard": "simulations",
    "convolution": "convolution",
    "rules": "rules",
    "links": "links",
    "secagg": "links",
    "masks": "links",
    "grpc": "wire",
    "superlink": "wire",
    "memory": "wire",
    "sites": "growth",
    "startup": "growth",
    "compression": "simulations",
}


def main() -> None:
    parser = argparse.ArgumentParser("python benchmarks", description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(ROWS)}; default: all")
    rows = parser.parse_args().rows or list(ROWS)
    if unknown := [row for row in rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    os.environ.update(peers.SETTINGS)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or imports would be timed with their compiling
    from unskew.errors import UnskewError

    print(HEAD, flush=True)
    failed = []
    for row in rows:
        try:
            for line in getattr(import_module(ROWS[row]), row)():
                print(line, flush=True)
        except (peers.PeerFailed, UnskewError) as error:
            print(f"{row}: {error}", file=sys.stderr)
            failed.append(row)
    cores = f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores"
    print(f"\nOn {cores}, at a load average of {os.getloadavg()[2]:.1f}.")
    sys.exit(f"Not measured: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
