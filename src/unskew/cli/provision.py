"""`unskew provision`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unskew.base.text import listed
from unskew.cli.options import say

if TYPE_CHECKING:
    from unskew.kits.provision import Changes


def command(
    host: Annotated[
        list[str] | None,
        typer.Option(help="The names or IP addresses that sites dial the server by, separated by commas."),
    ] = None,
    sites: Annotated[
        list[str] | None, typer.Option(help="Site names, as in a,b,c. Only new ones are given a kit.")
    ] = None,
    operators: Annotated[
        list[str] | None,
        typer.Option(help="People who may submit jobs to a standing server and fetch results, as in ann,bo."),
    ] = None,
    sign: Annotated[
        list[Path] | None,
        typer.Option(metavar="REQUEST", help="Grant this request from `unskew enrol`. Repeatable."),
    ] = None,
    fingerprint: Annotated[
        list[str] | None,
        typer.Option(help="With --sign: refuse a request unless it has this fingerprint. Repeatable."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder of the kits.")] = Path("kits"),
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long new certificates are valid.")] = 730,
    revoke: Annotated[list[str] | None, typer.Option(help="Bar these sites or operators for good.")] = None,
    renew: Annotated[bool, typer.Option("--renew", help="Give every kit a new certificate.")] = False,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Reissue the sites' shared secrets, and every kit with them.")
    ] = False,
) -> None:
    """Make the kits of a server and its sites, or grant requests; run it again to add, revoke or renew."""
    from unskew.kits.provision import provision

    named, people, barred = _items(sites), _items(operators), _items(revoke)
    changes = provision(
        out,
        _items(host),
        named,
        operators=people,
        days=days,
        revoke=barred,
        renew=renew,
        rotate=rotate,
        sign=sign or (),
        fingerprints=_items(fingerprint),
    )
    for name in (*named, *people):
        if name in changes.register.revoked and name not in barred:
            say(f"{name} stays revoked. To readmit it, provision it under a new name.")
    _report(changes, out)
    if changes.granted:
        _report_grants(changes, out, compared=bool(fingerprint))
    if barred:
        _report_revocation(
            barred, out, has_secrets=not (rotate or set(barred).isdisjoint(changes.register.sites))
        )
    if rotate:
        say(
            "Old and new site kits cannot share a sum: replace all of them together, between runs. A standing"
            " site uses the kit in its --kit folder from its next job."
        )


def _items(options: list[str] | None) -> list[str]:
    return [item.strip() for option in options or () for item in option.split(",") if item.strip()]


def _report(changes: Changes, out: Path) -> None:
    if not (changes.issued or changes.granted or changes.register_changed):
        say(f"Nothing to do: {out} has kits for {listed(changes.register.active)}. --renew reissues them.")
    if "server" in changes.issued:
        restart = "" if changes.founded else " Copy it to the server, and restart that."
        say(f"Wrote {out / 'server'}, for a server dialled as {listed(changes.hosts)}.{restart}")
    if kits := [str(out / name) for name in changes.issued if name in changes.register.sites]:
        shown = ", ".join(kits[:8]) + (f" and {len(kits) - 8} more" if len(kits) > 8 else "")
        say(f"Wrote {shown}. Send each site its own kit privately, and keep them off the server's machine.")
    for name in (name for name in changes.issued if name in changes.register.operators):
        say(f"Wrote {out / name}, an operator's kit. It submits jobs and fetches results, and cannot join.")
    if changes.founded:
        say(f"Keep {out / 'authority'} safe and off the server's machine too: it adds and revokes sites.")
        if not changes.register.sites:
            say("It has no sites yet. Add them with --sign REQUEST, or for a rehearsal with --sites a,b,c.")


def _report_grants(changes: Changes, out: Path, *, compared: bool) -> None:
    from unskew.kits.grant import SUFFIX

    for request in changes.requests:
        print(f"Fingerprint of {request.name}'s request: {request.fingerprint}", flush=True)
    print(f"Fingerprint of the federation: {changes.federation}", flush=True)
    if changes.requests and not compared:
        say("Send no grant until its owner has read you the same request fingerprint, by another channel.")
    for name in changes.granted:
        whose = "a site" if name in changes.register.sites else "an operator"
        say(f"Wrote {out / f'{name}{SUFFIX}'}, for {whose}. Only {name}'s own key opens it.")
    say("Each owner installs theirs with: unskew enrol NAME --grant FILE --out KIT")
    if changes.register_changed and "server" not in changes.issued:
        say(f"Copy {out / 'server' / 'sites.json'} into the server's kit, so that runs wait for new sites.")


def _report_revocation(barred: list[str], out: Path, *, has_secrets: bool) -> None:
    say(
        f"Revoked {listed(barred)}. This takes effect, also on a running server, once "
        f"{out / 'server' / 'sites.json'} is copied into the server's kit."
    )
    if has_secrets:
        say(
            "A revoked kit still holds the group secret and the CKKS key, which open label tokens and "
            f"encrypted totals. Reissue both: unskew provision --rotate --out {out}"
        )
