"""Opening an encrypted total. It is pure and cached, so a simulation decrypts once for all its sites."""

from __future__ import annotations

from functools import lru_cache

from unskew.protos import census_pb2 as pb
from unskew.secagg import encoding
from unskew.secagg.blind import counts
from unskew.secagg.encrypted import ckks, tokens
from unskew.secagg.handshake import Agreement, parse, read_plan
from unskew.secagg.history import settled_record
from unskew.secagg.survey import Tally


@lru_cache(maxsize=1)
def sealed_plan(sealed: bytes) -> Agreement:
    return read_plan(parse(pb.Sealed, sealed).plan)


@lru_cache(maxsize=1)
def open_sealed(sealed: bytes, ckks_secret: bytes, group_secret: bytes) -> bytes:
    """The tally, as a record for the history; BadMessage if any check of the total fails."""
    plan, total = sealed_plan(sealed), parse(pb.Sealed, sealed).total
    if total.bits == counts.BITS:
        totals = tuple(counts.passed(total, group_secret, plan))
    else:
        encoding.check_layout(total)
        limbs = ckks.decrypt(ckks_secret, total.blocks, len(plan.roster))
        totals = tuple(encoding.from_limbs(limbs, total.length, total.bits))
    label_key = tokens.label_key(group_secret, plan.invitation.run_id)
    placeholders = tuple(map(tokens.placeholder, plan.tokens))
    tally = Tally(tokens.to_words(label_key, plan.tokens), placeholders, totals, plan.roster)
    return settled_record(plan.invitation.purpose, plan.names, tally)
