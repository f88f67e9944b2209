"""A coordinator and its sites in one process, with every message recorded and open to meddling."""

from functools import partial

from unskew.errors import BadMessage, RunError, UnskewError
from unskew.kits.provision import kits_in_memory
from unskew.protos import census_pb2 as pb
from unskew.secagg.coordinator import Coordinator
from unskew.secagg.encoding import OutOfRange
from unskew.secagg.party import Party
from unskew.secagg.survey import Survey
from unskew.strategies.rounds.masked import by_weight
from unskew.sums.layouts import MeanLayout, Whole


def counting(counts, bits=64):
    return Survey(list(counts), lambda vocabulary: [counts.get(word, 0) for word in vocabulary], bits)


class Federation:
    """Each message meets a new Party, as after a restart: only the stores last.

    `link(step, site, request, answer)` stands between server and site. It returns the reply, or None for
    silence; `answer(request)` has the site answer.
    """

    def __init__(self, inputs, *, kits=None, min_sites=3, seed=0, run_id="run"):
        self.inputs = dict(inputs)
        self.server_kit, self.kits = kits or kits_in_memory(list(inputs), seed)
        self.run_id = run_id
        self.stores = {site: {} for site in self.kits}
        self.min_sites = dict.fromkeys(self.kits, min_sites)
        self.job_hashes = dict.fromkeys(self.kits, "job")
        self.link = lambda step, site, request, answer: answer(request)
        self.messages, self.steps = [], []
        self.rejected, self.refusals = {}, {}

    @property
    def server(self):
        return Coordinator(self.server_kit, self.run_id, "job", self.ask, self.rejected.__setitem__)

    def party(self, site):
        return Party(
            self.kits[site], self.run_id, self.job_hashes[site], self.stores[site], self.min_sites[site]
        )

    def answer(self, step, site, request):
        if step != "query":
            return self.party(site).answer(step, request, lambda purpose, peers: self.inputs[site])
        roster = pb.Roster.FromString(request)
        try:
            masks = self.party(site).masks(pb.Plan.FromString(roster.plan).invitation.purpose, roster, b"")
            if isinstance(masks, pb.Contribution):
                return masks.SerializeToString()
            return self.layout.part(self.share(site, masks.peers.names), site, masks).contribution
        except BadMessage as error:
            raise RunError(str(error), public=str(error)) from None
        except OutOfRange:
            return pb.Contribution(problem=pb.OUT_OF_RANGE).SerializeToString()

    def masked_sum(self, purpose, sites, length, kind=Whole, share=None, padded=True):
        """The total and its roster, by a server that has just started."""
        self.layout, self.share = kind(length), share or (lambda site, roster: self.inputs[site])
        words, roster = self.server.masked_sum(
            purpose, sites, self.layout.form, partial(self.ask, "query"), padded=padded
        )
        return self.layout.values(words), roster

    def masked_mean(self, purpose, weights, length):
        def share(site, roster):
            return self.inputs[site].astype(float) * by_weight(weights)(roster)[site]["weight"]

        return self.masked_sum(purpose, weights, length, MeanLayout, share)

    def ask(self, step, requests):
        self.steps.append(step)
        for site, request in sorted(requests.items()):
            try:
                reply = self.link(step, site, request, lambda sent, site=site: self.answer(step, site, sent))
            except UnskewError as error:
                self.refusals[site], reply = error, None
            self.messages.append((step, site, request, reply))
            if reply is not None:
                yield site, reply

    def meddle(self, at_step, at_site, change):
        """Pass one site's replies to one step through `change`."""

        def link(step, site, request, answer):
            reply = answer(request)
            return change(reply) if (step, site) == (at_step, at_site) else reply

        self.link = link

    def census(self, purpose="census/counts", sites=None):
        sites = list(self.inputs) if sites is None else sites
        opened = self.server.deliver(self.server.encrypted_sum(purpose, sites), sites)
        return self.party(opened[0]).tally(purpose)

    def replies(self, of_step):
        return {site: reply for step, site, _, reply in self.messages if step == of_step}

    def requests(self, of_step):
        return {site: request for step, site, request, _ in self.messages if step == of_step}
