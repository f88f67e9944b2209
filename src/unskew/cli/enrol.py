"""`unskew enrol`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from unskew.cli.options import say
from unskew.errors import InputError


def command(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="This site's name, or this operator's.", show_default=False)
    ],
    out: Annotated[Path, typer.Option(help="The kit's folder: an empty one, or the kit to renew.")],
    grant: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Complete the kit with what `provision --sign` wrote.")
    ] = None,
    fingerprint: Annotated[
        str | None, typer.Option(help="With --grant: refuse it unless its federation has this fingerprint.")
    ] = None,
) -> None:
    """Make this site's own key and a request for its kit; with --grant, complete or renew the kit."""
    if grant is not None:
        _install(name, grant.expanduser(), out.expanduser(), fingerprint)
    elif fingerprint is not None:
        raise InputError("--fingerprint is checked against a grant; add --grant FILE.")
    else:
        _request(name, out.expanduser())


def _request(name: str, out: Path) -> None:
    from unskew.kits.enrol import request

    asked = request(name, out)
    say(f"Wrote {asked.source}. Send that file, and no other, to the provisioner. It holds no secret.")
    print(f"Fingerprint of {name}'s request: {asked.fingerprint}", flush=True)
    say("Read that to the provisioner by another channel, such as the telephone.")
    if asked.renews:
        say("The kit works as before until its grant is installed.")
    say(f"Then: unskew enrol {name} --grant {name}.grant --out {shlex.quote(str(out))}")


def _install(name: str, grant: Path, out: Path, fingerprint: str | None) -> None:
    from unskew.kits.certificates import WHOSE
    from unskew.kits.enrol import install
    from unskew.kits.grant import federation_fingerprint

    done = install(name, grant, out, fingerprint)
    say(f"{out} is {WHOSE[done.kit.role]} kit for {name}, valid until {done.kit.identity.expires:%Y-%m-%d}.")
    print(f"Fingerprint of the federation: {federation_fingerprint(done.kit.ca_pem)}", flush=True)
    if done.new_secrets:
        say(
            "The sites' shared secrets are new, so the other sites need theirs too. A standing site uses them"
            " from its next job; restart any other, between runs."
        )
    elif done.renewed:
        say("A standing site takes it up by itself. Restart anything else that uses the kit.")
    elif fingerprint is None:
        say("Before you use the kit, have the provisioner read you theirs. If it differs, delete the kit.")
