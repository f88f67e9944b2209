"""Who gets in: a browser that has opened the link, under the console's own name, from its own pages."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from fastapi import HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from unskew.job.reading.overrides import MAX_JOB_BYTES

MOST_BYTES = 4 * MAX_JOB_BYTES  # of a form, which may hold a job twice
_NOTHING_ELSE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
SANDBOX = {"Content-Security-Policy": f"sandbox; {_NOTHING_ELSE}"}  # for a file that another party wrote
_HEADERS = {
    "Content-Security-Policy": f"{_NOTHING_ELSE}; script-src 'self'; connect-src 'self'; form-action 'self';"
    " base-uri 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NO_LINK = "Open the link that `unskew console` printed when it started. Each start makes a new one."


def _secret() -> str:
    return secrets.token_urlsafe(32)


def _same(given: object, known: str) -> bool:
    return isinstance(given, str) and secrets.compare_digest(given.encode(errors="replace"), known.encode())


@dataclass(frozen=True)
class Access:
    """Its three secrets last as long as the process: the link's, the cookie's and the forms'."""

    hosts: Collection[str]  # as they stand in a URL; the first is the link's
    port: int
    tls: bool = False
    secret: str = field(default_factory=_secret, repr=False)
    session: str = field(default_factory=_secret, repr=False)
    token: str = field(default_factory=_secret, repr=False)

    @property
    def link(self) -> str:
        return f"{self._scheme}://{next(iter(self.hosts))}:{self.port}/?secret={self.secret}"

    @property
    def _scheme(self) -> str:
        return "https" if self.tls else "http"

    @property
    def _cookie(self) -> str:
        """Browsers share cookies between ports, and one machine may have several consoles."""
        return f"{'__Host-' * self.tls}unskew-{self.port}"

    async def admit(
        self,
        request: Request,
        proceed: Callable[[Request], Awaitable[Response]],
        refuse: Callable[[HTTPException], Response],
    ) -> Response:
        """Every request passes here."""
        try:
            response = self._entry(request) or await proceed(request)
        except HTTPException as refusal:
            response = refuse(refusal)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    def _entry(self, request: Request) -> Response | None:
        """Turns the link into a cookie; None for a request that has the cookie."""
        host = request.headers.get("host", "").lower()
        name, colon, port = host.rpartition(":")  # a tunnel may change the port
        if (name if colon and port.isdigit() else host) not in self.hosts:
            raise HTTPException(403, f"The console does not answer under this host name. {_NO_LINK}")
        if request.method == "GET" and "secret" in request.query_params:
            return self._welcome(request.query_params["secret"])
        if not _same(request.cookies.get(self._cookie), self.session):
            raise HTTPException(403, _NO_LINK)
        own = f"{self._scheme}://{host}"
        source = request.headers.get("sec-fetch-site", "none")
        if request.headers.get("origin", own).lower() != own or source not in ("none", "same-origin"):
            raise HTTPException(403, "The request came from another web site, so nothing was done.")
        if (
            "transfer-encoding" in request.headers
            or int(request.headers.get("content-length", 0)) > MOST_BYTES
        ):
            raise HTTPException(413, "The form is too large. A job file has at most 1 MB.")
        return None

    def _welcome(self, secret: str) -> Response:
        if not _same(secret, self.secret):
            raise HTTPException(403, f"This link is wrong, or from an earlier start. {_NO_LINK}")
        response = RedirectResponse("/", 303)
        response.set_cookie(self._cookie, self.session, secure=self.tls, httponly=True, samesite="strict")
        return response

    async def check_form(self, request: Request) -> None:
        if request.method != "GET" and not _same((await request.form()).get("token"), self.token):
            raise HTTPException(403, "The form is not from this console, or is too old. Nothing was done.")
