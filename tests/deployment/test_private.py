"""Private jobs among real processes, which are killed at random moments."""

import json
import random
import time
from collections import defaultdict

import pytest
from rig import until
from support.private_runs import note_releases
from support.puppets import SITES

from unskew.client.ledger import Ledger

STEPS = 40
PRIVATE = ["method.name=summed", "privacy.epsilon=6", "privacy.delta=1e-5", f"rounds={STEPS}"]


def join(rig, site, *flags):
    (rig.folder / f"{site}.toml").write_text(f'epsilon = 10\nmasked = true\nledger = "{site}-spent.json"')
    return rig.join(site, "--policy", f"{site}.toml", *flags, before=note_releases)


def releases(rig, site):
    path = rig.folder / f"{site}.releases"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.parametrize(
    ("kills", "seed"), [(3, 0), *(pytest.param(12, s, marks=pytest.mark.slow) for s in (1, 2))]
)
@pytest.mark.slow
def test_kills_never_give_two_answers_for_one_charge_and_never_lose_one(rig, kills, seed):
    draw = random.Random(seed)
    start = {"server": lambda: rig.serve(*PRIVATE)} | {
        site: lambda site=site: join(rig, site) for site in SITES
    }
    parties = {name: begin() for name, begin in start.items()}
    for turn, after in enumerate([1, *sorted(draw.sample(range(2, STEPS - 5), kills - 1))]):
        until(lambda after=after: len(releases(rig, "site-0")) >= after, rig.logs)
        time.sleep(draw.uniform(0, 0.03))
        parties[victim := "server" if turn % 2 else draw.choice(SITES)].stop()
        parties[victim] = start[victim]()
    rig.succeed(*parties.values())
    for site in SITES:
        answers = defaultdict(set)
        for charge, request, answer, had_paid in releases(rig, site):
            answers[charge, request].add(answer)
            assert had_paid
        charges = [charge for charge, _ in answers]
        assert {len(own) for own in answers.values()} == {1}
        assert charges.count("step") == STEPS and len(charges) == STEPS - 1 + len(set(charges))
        assert [run.epsilon for run in Ledger(rig.folder / f"{site}-spent.json").entries()] == [6]
    result = rig.result()
    assert (result["rounds"], result["privacy"]["steps"], result["rejected"]) == (STEPS, STEPS, {})
    assert result["accuracy"] > 0.6 and rig.gap("run", "site-0") == 0

    server, site = rig.serve(*PRIVATE, out="second"), join(rig, "site-0", "--out", "anew")
    assert site.wait() == 2 and "total epsilon to 12, over 10" in site.log
    server.says("rule `epsilon`")
