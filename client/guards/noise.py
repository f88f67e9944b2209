"""The guard's noise: under every gradient and update, enough that no known attack rebuilds a row from it."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unskew.client.guards.guard import Guard
from unskew.errors import BadMessage
from unskew.protos.requests import Request
from unskew.secagg.handshake import Peers
from unskew.sums.share import Bounded, Influence, Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData

SPREAD = 16  # with this, someone who knew all else would still be off by a quarter of a row's length
FEW_INPUTS, FEW_PEOPLE = 600, 100  # below these, rows are easier to tell apart and noise costs less
MOST_MARGIN = 3.2  # which leaves room for the `reruns` of a policy
MANY_ROWS, MOST_RAISE = 2000, 2.5
SMALL_SITE = 20  # people; its rows may be unlike all that the other sites' noise is sized for
COVERED, STANDS_OUT = 3.0, 8.0  # times the typical person's part
# The least for one exposure of a text, in which a code or a name is a choice among few. A name can be most of
# what a short text adds to a classifier's gradient; a language model's is spread over a response's tokens.
PER_WORD, PER_RESPONSE = 0.3, 0.1
WAVER = 0.4  # of the noise's precision, either way


def multiplier(exposures: float, inputs: int, people: float) -> float:
    """The noise in each value of an opened vector, over the length of one person's part of it.

    What leaks grows with the number of vectors that a person is in, and is spread over a row's inputs.
    """
    margin = min(MOST_MARGIN, math.sqrt(max(FEW_INPUTS / inputs, FEW_PEOPLE / people)))
    return margin * math.sqrt(max(exposures, 1) / (SPREAD * inputs))


def raise_for_few_rows(rows: int, inputs: int) -> float:
    """In a small, narrow table the other rows hide little, and further runs would show some."""
    return min(MOST_RAISE, max(1.0, (MANY_ROWS / rows) ** 0.3)) if inputs < FEW_INPUTS else 1.0


def own_variance(influence: Influence, sharers: int, site_people: int) -> float:
    """What a site adds, where 1 is all the noise that its typical person needs.

    The others' shares must be enough without any one site's, which knows its own. A site that outweighs the
    rest, or is very small, adds it all; so does one with a person who stands far out, for that person.
    """
    weight, is_alone = influence.weight, sharers < 2 or influence.weight >= 0.5 or site_people < SMALL_SITE
    part = 1.0 if is_alone else max(1 / (sharers - 1), weight / (1 - weight))
    standing_out = (influence.largest / STANDS_OUT) ** 2 if influence.largest > STANDS_OUT else 0.0
    return max(part * max(1.0, influence.largest / COVERED) ** 2, standing_out)


def wavering(chance: float) -> float:
    """A secret factor on the noise, which on average tells no more and no less.

    A long vector shows its noise's size to three digits, and with it the length of one person's gradient.
    """
    return 1 / math.sqrt(1 + WAVER * (2 * chance - 1))


@dataclass
class NoiseGuard(Guard):
    """The site sizes it from its own plan and rows, and draws it from its secret and the very values.

    So a repeated request gets the same bytes, and any other gets noise that cancels against nothing.
    """

    site: SiteData

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        if isinstance(share, Bounded):
            return share
        if (influence := share.influence) is None:
            if request.kind.startswith("train.") and share.values.dtype.kind == "f":
                raise BadMessage(f"the guard cannot size the noise for {request.kind}")
            return share
        if not influence.people:
            return share
        briefing, values = self.site.briefing, np.ascontiguousarray(share.values)
        exposures = influence.exposures or briefing.plan.exposures(influence.drawn)
        in_view = influence.people / (influence.weight or 1 / peers.sharers)
        own = math.sqrt(own_variance(influence, peers.sharers, self.site.worker.people))
        level = (
            multiplier(exposures, briefing.inputs, in_view)
            * raise_for_few_rows(briefing.plan.facts.rows, briefing.inputs)
            * own
        )
        least = self._for_words(exposures, influence, peers.sharers)
        end, drawn_for = len(values) - bool(influence.last), hashlib.sha256()
        noise = self._noise(drawn_for, values[:end], influence.typical * max(level, least))
        if influence.last:  # one number, which is not spread over a row's inputs
            deviation = influence.last * level * math.sqrt(briefing.inputs)
            noise = np.append(noise, self._noise(drawn_for, values[end:], deviation))
        return Share(values + noise)

    def _for_words(self, exposures: float, influence: Influence, sharers: int) -> float:
        """A site that has only its own rows to go by adds it all, since the others may add none."""
        worker, generates = self.site.worker, self.site.briefing.job.model.generates
        if (words := "everywhere" if generates else worker.words) == "none":
            return 0.0
        own = own_variance(influence, sharers if words == "everywhere" else 1, worker.people)
        if generates:
            return PER_RESPONSE * math.sqrt(max(exposures, 1) * own)
        return PER_WORD * math.sqrt((influence.exposures or worker.exposures_as_words(influence.drawn)) * own)

    def _noise(self, drawn_for: hashlib._Hash, values: NDArray[Any], deviation: Any) -> NDArray[np.float32]:
        drawn_for.update(values.data)
        drawn_for.update(np.asarray(deviation).tobytes())
        secret, purpose = self.site.noise_secret, drawn_for.hexdigest()
        noise = secret.rough_normal(purpose, len(values))
        noise *= deviation * wavering(secret.seed(f"size {purpose}") / 2**63)
        return noise
