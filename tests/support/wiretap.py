"""What really passes between a simulation's server and its sites, and a place to change it on the way."""

import math

import numpy as np

from unskew.client.site import Site
from unskew.protos import census_pb2 as pb
from unskew.protos.requests import Kind
from unskew.queries import Step
from unskew.secagg.fixed_point import Format
from unskew.secagg.handshake import read_plan
from unskew.secagg.masks import Mask
from unskew.secagg.pad import possible_keys


class Wiretap:
    """`change(site, kind, request)` may return another request, as a server that cheats would send."""

    def __init__(self, monkeypatch, change=lambda site, kind, request: None):
        self.messages, handle = [], Site.handle

        def tapped(site, kind, request):
            request = change(site.name, kind, request) or request
            reply = handle(site, kind, request)
            self.messages.append((site.name, kind, request, reply))
            return reply

        monkeypatch.setattr(Site, "handle", tapped)

    def of(self, kind):
        return [(site, request, reply) for site, asked, request, reply in self.messages if asked == kind]

    def masked_steps(self, shapes):
        """For each completed attempt: its format, each site's bytes, and the pad's key if it has one."""
        parts, shares = {}, {}
        for site, kind, request, reply in self.messages:
            if kind == Step.kind and "contribution" in reply.blobs:
                sizes = [*map(math.prod, shapes), len(request.tensors["buffers"]) + 1]  # and the loss
                form = Format(sizes, request.values["units"], request.values["bits"])
                parts[site] = pb.Contribution.FromString(reply.blobs["contribution"]).masked
                plan = read_plan(pb.Roster.FromString(request.blobs["roster"]).plan)
                if plan.unpadded and parts.keys() == set(plan.roster):
                    yield form, parts, None
                    parts = {}
            elif kind is Kind.SUM and request.values["step"] == "release" and parts:
                shares[site] = pb.Pad.FromString(reply.blobs["body"]).key
                for key, _ in possible_keys(plan, shares):  # once there are enough
                    yield form, parts, key
                    parts, shares = {}, {}


def opened(form, parts, pad=None):
    """The values that a server gets by adding these parts, whether or not their masks cancel."""
    words = form.zeros()
    for part in parts:
        form.add(words, part)
    if pad:
        words.mask(Mask(pad, adds=False))
    vector, ends, spare = [], [0, 0], 16 - form.bits
    for size, unit in zip(form.sizes, form.units, strict=True):
        place = slice(ends[not unit], ends[not unit] + size)
        narrow = (words.narrow[place] << spare).view(np.int16) >> spare
        vector.append(narrow * unit if unit else words.wide[place].view(np.int64) / 2**32)
        ends[not unit] += size
    return np.concatenate(vector)
