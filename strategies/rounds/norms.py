"""The server's side of BatchNorm across sites: it adds their statistics at each layer, forward and back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from unskew.protos.requests import Norm, Request, Trained
from unskew.strategies.rounds.uplink import checked
from unskew.sums.federation import Federation

MAX_EXCHANGES = 4096  # two for each use of a BatchNorm layer in one slice of a step
MAX_SUMS = 2**19

T = TypeVar("T")


def ask_with_norms(
    federation: Federation,
    requests: Mapping[str, Request[Any]],
    read: Callable[[str, Trained], T],
    *,
    few: bool,
    masked: bool = False,
    slices: int = 1,
    factors: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, T | None]]:
    """As `federation.each`, for sites that may pause for BatchNorm's sums before they answer.

    If one falls out, the step is of no use, and those that are still waiting are yielded with None.
    `factors` weigh the sites' sums, where a row does not count the same at every site.
    """
    dtype = torch.int64 if masked else torch.float64

    def either(site: str, reply: Trained) -> tuple[T] | torch.Tensor:
        if reply.sums is None:
            return (read(site, reply),)
        return checked(reply.sums, "sums", [min(reply.sums.numel(), MAX_SUMS)], dtype)

    asking = requests
    for turn in range(MAX_EXCHANGES * slices):
        sums, done = dict[str, torch.Tensor](), list[str]()
        for site, answer in federation.each(asking, either, few=few):
            if isinstance(answer, torch.Tensor):
                sums[site] = answer * factors[site] if factors else answer
            else:
                done.append(site)
                yield site, answer[0]
        if not sums:
            return
        # A masked step's reply may be a reason not to take part, which is no sign of a stray.
        places = {site: len(own) for site, own in sums.items()} | ({} if masked else dict.fromkeys(done, -1))
        if (strays := _strays(federation, places)) or len(sums) < len(requests):
            yield from ((site, None) for site in sums if site not in strays)
            return
        total = torch.stack(list(sums.values())).sum(0)
        asking = dict.fromkeys(requests, Norm(turn=turn, sums=total))
    for site in requests:
        federation.reject(site, "its BatchNorm exchanges do not end")


def _strays(federation: Federation, places: Mapping[str, int]) -> set[str]:
    """Reject the sites that are at another layer than most."""
    ((usual, _),) = Counter(places.values()).most_common(1)
    strays = {site for site, place in places.items() if place != usual}
    for site in sorted(strays):
        federation.reject(site, "its BatchNorm statistics are for another layer")
    return strays
