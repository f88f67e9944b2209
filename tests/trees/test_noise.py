"""The guard's noise under the trees' sums, as it leaves a site."""

import numpy as np
import pytest
from support.tree_jobs import job_for, patients, simulated, thirds

from unskew.client.guards.tree_noise import TreeNoise
from unskew.trees.sums import apart


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """Of each sum: the request, the exact share, and what left when it was asked, and asked again."""
    seen, share = [], TreeNoise.share

    def tapped(self, request, exact, peers):
        if (first := share(self, request, exact, peers)) is not exact:
            again = share(self, request, request.share(self.site), peers)
            seen.append((request, exact.values, first.values, again.values))
        return first

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TreeNoise, "share", tapped)
        keys = {"rounds": 3, "method": {"loop": {"name": "boosting", "depth": 3}}}
        simulated(job_for(tmp_path_factory.mktemp("noise"), thirds(patients(600)), **keys))
    return seen


def test_every_sum_has_noise_and_a_repeat_has_the_same(sent):
    assert {request.kind for request, *_ in sent} == {"train.survey", "train.grow"}
    assert all((first == again).all() and (first != exact).any() for _, exact, first, again in sent)


def test_any_two_sites_noise_is_larger_than_a_rows_largest_part(sent):
    levels = [one for one in sent if len(getattr(one[0], "nodes", ())) == 1 and one[0].splits.numel()]
    noise = [first - exact for _, exact, first, _ in levels]
    assert apart(np.concatenate(noise)[None]).std(2) * 2**0.5 == pytest.approx(1.6 * 3, rel=0.15)
