"""Encrypted against plain counts: do they give the same totals, and what does the encryption cost?

python benchmarks/census.py examples/papers/fedwcm.toml
"""

import sys
import time

from unskew import Job
from unskew.census.stages import STAGES, conclude, plain_schema, survey
from unskew.kits.provision import kits_in_memory
from unskew.secagg.coordinator import Coordinator
from unskew.secagg.party import Party
from unskew.simulation.deal import deal


def encrypted_schema(sites, job):
    """The schema by the real protocol, and the bytes that the sites sent for it."""
    server_kit, kits = kits_in_memory(list(sites), job.seed)
    parties = {name: Party(kits[name], "example", job.hash, {}) for name in sites}
    tallies, sent = {}, 0

    def ask(step, requests):
        nonlocal sent
        for name in sorted(requests):
            own = sites[name]
            reply = parties[name].answer(
                step, requests[name], lambda stage, peers, own=own: survey(stage, own, job.data, tallies)
            )
            sent += len(reply)
            yield name, reply

    server = Coordinator(server_kit, "example", job.hash, ask, print)
    for stage in STAGES:
        server.deliver(server.encrypted_sum(stage, sites), sites)
        tallies[stage] = next(iter(parties.values())).tally(stage)
    return conclude(tallies, job.data, blind=False), sent


def main(path):
    for seed in range(3):
        job = Job.load(path, [f"seed={seed}"])
        sites = deal(job).sites
        started = time.process_time()
        plain = plain_schema(list(sites.values()), job.data)
        halfway = time.process_time()
        encrypted, sent = encrypted_schema(sites, job)
        print(
            f"seed {seed}: {'the same' if encrypted == plain else 'DIFFERENT'} counts and scaling;"
            f" plain {halfway - started:.2f} s, encrypted {time.process_time() - halfway:.2f} s"
            f" and {sent / len(sites) / 1000:.0f} kB up per site"
        )


if __name__ == "__main__":
    main(sys.argv[1])
