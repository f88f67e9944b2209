from __future__ import annotations

import itertools
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unskew.cli.options import (
    DeviceOption,
    OutOption,
    PolicyOption,
    SiteAllowOption,
    export_proxy,
    say,
    table,
)
from unskew.errors import InputError, Stopped

if TYPE_CHECKING:
    from unskew.client.policy import Policy
    from unskew.kits.kit import Kit


def command(
    kit: Annotated[Path, typer.Option(help="This site's kit.")],
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server to dial.")],
    data: Annotated[
        str, typer.Option(metavar="PATH", help="A table, .npz, image folder, or module:factory.")
    ],
    out: OutOption = None,
    device: DeviceOption = "auto",
    proxy: Annotated[
        str | None, typer.Option(metavar="URL", help="An HTTP proxy. Default: HTTPS_PROXY.")
    ] = None,
    accept: Annotated[
        str | None, typer.Option(metavar="HASH", help="Run only the job with this hash.")
    ] = None,
    allow: SiteAllowOption = None,
    min_sites: Annotated[
        int | None,
        typer.Option(min=1, help="The fewest sites in a private sum. Default: 3; fewer hide little."),
    ] = None,
    policy_file: PolicyOption = None,
    share_counts: Annotated[
        bool, typer.Option("--share-counts", help="Agree to a job that sends class counts in clear.")
    ] = False,
    unguarded: Annotated[
        bool,
        typer.Option(
            "--unguarded", help="Also take jobs without the guard, which can show this site's rows."
        ),
    ] = False,
    score: Annotated[bool, typer.Option(help="Tell the server the model's main score at this site.")] = True,
    alone: Annotated[
        bool | None,
        typer.Option(
            "--alone/--no-alone",
            help="At the end, train a model on this site alone, to compare. Default: unless it stays.",
            show_default=False,
        ),
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Take part in job after job, each in a folder under --out.")
    ] = False,
    share_scores: Annotated[
        bool,
        typer.Option("--share-scores", help="With --stay: tell how a submitted, finished model scores here."),
    ] = False,
    consent: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="From `unskew consent`, at a site that the job exposes. Repeatable."
        ),
    ] = None,
    revoked: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Agree to expose this revoked site by going on without it. Repeatable."
        ),
    ] = None,
    report: Annotated[bool, typer.Option(help="At the end, write this site's report.html.")] = True,
) -> None:
    """Run one site. It only dials out."""
    from unskew.data.spec import BUILT_IN, factory_of
    from unskew.kits.ckks_keys import context_of
    from unskew.kits.kit import load_kit

    site_kit = load_kit(kit, "site")
    if not (Path(data).exists() or data in BUILT_IN or factory_of(data)):
        raise InputError(f"--data {data} does not exist. Give this site's table, .npz file or image folder.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)

    from unskew.cli.watching import progress_display
    from unskew.client.join import join
    from unskew.client.policy import Policy
    from unskew.client.training.devices import own_device, own_rank, together
    from unskew.models.flat import pick_device

    pick_device(device := own_device(device))
    context_of(site_kit.ckks)
    export_proxy(proxy)
    policy = Policy(
        accept,
        tuple(allow or ()),
        share_counts=share_counts,
        share_score=score,
        device=device,
        unguarded=unguarded,
    )
    if own_rank():
        return _assist(site_kit, data, partial(policy.under, policy_file, min_sites))
    if stay:
        if consent or revoked:
            raise InputError("--consent and --revoked are for one job. A standing site asks in `approve`.")
        from unskew.client.standing import stay as standing

        folder, rules = (
            out or Path("runs", f"standing-{site_kit.name}"),
            partial(policy.under, policy_file, min_sites),
        )
        more = (proxy, bool(alone), share_scores, progress_display, report)
        with together():
            standing.stay(standing.Terms(site_kit, server, data, folder, rules, *more))
    if share_scores:
        raise InputError("--share-scores is for a standing site; add --stay.")
    out, policy = out or _unfinished_folder(site_kit.name), policy.under(policy_file, min_sites)
    with together(), progress_display() as watch:
        result = join(
            site_kit,
            server,
            data,
            out,
            policy,
            proxy=proxy,
            alone=alone is not False,
            report=report,
            watch=watch,
            consents=consent or (),
            revoked=revoked or (),
        )
    _summarise(result, out)


def _assist(kit: Kit, data: str, policy: Callable[[], Policy]) -> None:
    from unskew.client.assist import assist
    from unskew.client.training.devices import together

    for number in (signal.SIGINT, signal.SIGTERM):  # no handler would run while it waits for work
        signal.signal(number, signal.SIG_DFL)
    with together():
        assist(kit, data, policy)


def _stop(number: int, frame: object) -> None:
    raise Stopped("Stopped. The same command joins the run again.")


def _unfinished_folder(name: str) -> Path:
    folders = (Path("runs", name if count == 1 else f"{name}.{count}") for count in itertools.count(1))
    return next(folder for folder in folders if not (folder / "result.json").exists())


def _summarise(result: dict[str, Any], out: Path) -> None:
    from unskew.tasks.measures import measures_of

    if "analysis" in result:
        from unskew.cli.watching import summarise_analysis

        return summarise_analysis(result, out)
    scored = {
        "federated model, all sites": result,
        "federated model, this site's held-back rows": result.get("here"),
        "this site's own model, the same rows": result.get("alone"),
    }
    shown = [m for m in measures_of(result) if any(s and s.get(m.key) is not None for s in scored.values())]
    rows = [(name, *(m.shown(s.get(m.key)) for m in shown)) for name, s in scored.items() if s]
    table(["", *(m.title.removesuffix(" accuracy") for m in shown)], rows)
    say(f"The model is in {out}" + "; open its report.html" * (out / "report.html").exists())
