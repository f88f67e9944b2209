"""A site's checks before it joins. They send the server a greeting, and nothing derived from data."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import grpc
import torch

from unskew import __version__
from unskew.base.text import listed, printable
from unskew.census.stages import local_schema
from unskew.client.policy import Policy
from unskew.client.transport.diagnosis import check_server, open_tunnel, shown_certificate
from unskew.client.transport.route import Route
from unskew.data.labels import Labels
from unskew.data.raw import RawData
from unskew.data.read import check_source, read_data
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.data.tables.review import review
from unskew.errors import UnskewError
from unskew.job import Job
from unskew.kits.kit import Kit
from unskew.models.build import build_model
from unskew.models.checks.size import TO_TRAIN
from unskew.models.factory import OtherWidth
from unskew.models.flat import pick_device
from unskew.models.trial import try_model
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import REFUSED, SERVICE, WRONG_VERSION, details_of, hello
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode

CHECKS = ("proxy", "connection", "certificate", "versions", "clock", "job", "policy", "data", "model")
_TIMEOUT = 30.0
_NOTABLE_SKEW, _HARMFUL_SKEW = 120, 86_400  # seconds; a new certificate is backdated by a day


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "FAILED", "skipped"]
    text: str


class _Failed(Exception):
    def __init__(self, check: str, text: str) -> None:
        self.finding = Finding(check, "FAILED", text)


@contextmanager
def _checking(check: str) -> Iterator[None]:
    try:
        yield
    except UnskewError as error:
        raise _Failed(check, str(error)) from None


def preflight(
    kit: Kit, server: str, data: str, *, proxy: str | None = None, policy: Policy | None = None
) -> Iterator[Finding]:
    """At least one finding for each of CHECKS, as it is made. Those that a failure rules out are skipped."""
    route, made = Route.choose(server, proxy), set()
    try:
        for finding in _findings(kit, route, data, policy or Policy()):
            made.add(finding.check)
            yield finding
    except _Failed as failure:
        yield failure.finding
        made.add(failure.finding.check)
        reason = f"needs the {failure.finding.check} check to pass"
        yield from (Finding(check, "skipped", reason) for check in CHECKS if check not in made)


def _findings(kit: Kit, route: Route, data: str, policy: Policy) -> Iterator[Finding]:
    welcome = yield from _reach(kit, route)
    yield Finding("versions", "ok", f"{__version__} here, {printable(welcome.version)} at the server")
    yield clock_finding(time.time() - welcome.unix_time)
    if not welcome.job:  # a standing server between jobs
        with _checking("data"):
            check_source(data)
        yield Finding("data", "ok", "it is there; whether it fits a job shows once one is submitted")
        yield from (
            Finding(c, "skipped", "the server has no job to train now") for c in ("job", "policy", "model")
        )
        return
    with _checking("job"):
        job = Job.from_wire(welcome.job)
    yield Finding("job", "ok", f"its hash is {job.hash}")
    with _checking("policy"):
        policy.check_job(job)
        policy.check_budget(job)
    yield Finding("policy", "ok", f"the job's keys keep to {policy.file}" if policy.file else "none is given")
    with _checking("data"):
        raw = read_data(data, job.data, allow=[data])
        policy.check_data(job, raw)
        schema = _own_schema(raw, job.data)
        schema.encode(raw)
    counts = raw.class_counts()
    held = listed(f"{name} ({rows:,})" for name, rows in counts.items())
    found = f"classes: {held}" if schema.classes else schema.target.describe()
    yield Finding("data", "ok", f"{len(raw):,} rows fit the job; {found}")
    yield from (Finding("data", "warning", warning) for warning in review(schema, raw))
    yield from _model_findings(job, schema, policy.allow, pick_device(policy.device))


def _model_findings(
    job: Job, schema: Schema, allow: Sequence[str], device: torch.device
) -> Iterator[Finding]:
    spec, width = job.model, task_of(schema).width
    build = partial(build_model, spec, schema.input_shape, width, job.seed, allow=allow, folder=Path())
    build = partial(build, dtype=schema.dtype, copies=TO_TRAIN)
    warnings, verdict = [], "can be built here"
    with _checking("model"):
        OwnCode.of(spec, allow, Path())
        try:
            if spec.is_factory and job.rounds != 0:
                warnings, verdict = try_model(build, spec.name, schema, width, device), "trains here"
            else:
                build()
        except OtherWidth as error:
            if job.data.classes or not schema.classes:
                raise
            warnings = [f"{error} That is no fault if the other sites hold more classes than this one."]
            verdict = "can be imported here"
    yield Finding("model", "ok", f"{printable(spec.name)} {verdict}")
    yield from (Finding("model", "warning", warning) for warning in warnings)


def _reach(kit: Kit, route: Route) -> Generator[Finding, None, pb.Welcome]:
    if route.proxy is None:
        yield Finding("proxy", "ok", "none is used")
    with _checking("proxy" if route.proxy else "connection"):
        tunnel = open_tunnel(route)
    with tunnel:
        if route.proxy:
            yield Finding("proxy", "ok", f"{route.proxy} lets this site through")
        with _checking("connection"):
            certificate = shown_certificate(tunnel, route)
    yield Finding("connection", "ok", f"{route.server} answers")
    with _checking("certificate"):
        check_server(certificate, route, kit)
    welcome = _greet(kit, route)
    expires = f"{kit.identity.expires:%Y-%m-%d}"
    yield Finding("certificate", "ok", f"the server is genuine, and admits {kit.name} until {expires}")
    if warning := kit.expiry_warning():
        yield Finding("certificate", "warning", warning)
    return welcome


def _greet(kit: Kit, route: Route) -> pb.Welcome:
    with route.channel(kit) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{SERVICE}/Check")
        try:
            raw = call(hello().SerializeToString(), timeout=_TIMEOUT)
        except grpc.RpcError as error:
            details = details_of(error)
            if error.code() not in (REFUSED, WRONG_VERSION):
                raise _Failed("connection", f"TLS works, but gRPC does not get through: {details}") from None
            check = "certificate" if error.code() == REFUSED else "versions"
            raise _Failed(check, f"The server refuses this site: {details}.") from None
    return pb.Welcome.FromString(raw)


def clock_finding(ahead: float) -> Finding:
    """`ahead` is how many seconds this machine's clock is ahead of the server's."""
    if abs(ahead) <= _NOTABLE_SKEW:
        return Finding("clock", "ok", f"within {abs(ahead) + 1:.0f} s of the server's")
    gap = f"{abs(ahead) / 60:,.0f} minutes {'ahead of' if ahead > 0 else 'behind'} the server's"
    if abs(ahead) < _HARMFUL_SKEW:
        return Finding("clock", "warning", f"{gap}; the times in the two logs will not match")
    return Finding("clock", "FAILED", f"{gap}; set the wrong one, or valid certificates will be refused")


def _own_schema(raw: RawData, spec: DataSpec) -> Schema:
    """A federation needs two classes, but one site may well hold a single one. So too with events."""
    if (
        (values := raw.target_values) is not None
        and values.ndim == 2
        and (values[:, -1] == values.flat[-1]).all()
    ):
        varied = values.copy()
        varied[0, -1] = not varied[0, -1]
        raw = replace(raw, targets=Labels.numbers(varied))
    if spec.has_classes and not spec.classes and len(names := tuple(raw.class_counts())) == 1:
        spec = spec.model_copy(update={"classes": (*names, f"not {names[0][:50]}")})
    return local_schema(raw, spec)
