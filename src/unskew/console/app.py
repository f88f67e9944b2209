"""What the two consoles share: the door, the templates, and how a fault is shown."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Generic, TypeVar

import jinja2
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse
from starlette.exceptions import HTTPException

from unskew.base.text import printable
from unskew.base.wording import clock, counted, size
from unskew.console.access import SANDBOX, Access
from unskew.errors import InputError, UnskewError
from unskew.protos.parcels import is_plain
from unskew.reports.page import REPORT, with_code

PER_PAGE = 25
T = TypeVar("T")


@dataclass(frozen=True)
class Paged(Generic[T]):
    """One page of a long list."""

    whole: Sequence[T]
    asked: int

    @property
    def count(self) -> int:
        return max(1, math.ceil(len(self.whole) / PER_PAGE))

    @property
    def number(self) -> int:
        return min(max(self.asked, 1), self.count)

    @property
    def items(self) -> Sequence[T]:
        return self.whole[(self.number - 1) * PER_PAGE :][:PER_PAGE]


class Console:
    """An app to which a role adds its routes. `menu` maps each link's words to its path."""

    def __init__(self, access: Access, who: str, menu: Mapping[str, str]) -> None:
        self._access = access
        self._templates = jinja2.Environment(
            loader=jinja2.ChoiceLoader([jinja2.PackageLoader(f"unskew.{p}") for p in ("console", "reports")]),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"code": with_code, "plain": printable, "when": _when}
        self._templates.filters |= {"size": size, "clock": clock, "counted": counted}
        self._frame = {"who": who, "menu": menu, "token": access.token}
        self.app = app = FastAPI(
            openapi_url=None, redirect_slashes=False, dependencies=[Depends(access.check_form)]
        )
        app.middleware("http")(self._admit)
        app.get("/live.js")(_script)
        for kind in (HTTPException, RequestValidationError, UnskewError, OSError):
            app.exception_handler(kind)(self._fault)

    def page(self, template: str, status: int = 200, /, **content: object) -> HTMLResponse:
        text = self._templates.get_template(template).render(self._frame | content)
        return HTMLResponse(text.encode(errors="replace"), status)

    async def _admit(self, request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        return await self._access.admit(request, proceed, self._refusal)

    def _refusal(self, error: HTTPException) -> Response:
        """A stranger is not told whose console this is."""
        return self.page("fault.html", error.status_code, who="", menu={}, token="", text=error.detail)

    def _fault(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, text = error.status_code, error.detail.replace("Not Found", "There is no such page.")
        elif isinstance(error, RequestValidationError):
            status, text = 400, f"This is missing or not valid: {error.errors()[0]['loc'][-1]}."
        elif isinstance(error, OSError):
            status, text = 503, f"{error.filename or 'A file'}: {error.strerror}. Mend that and try again."
        else:
            status, text = 400 if isinstance(error, InputError) else 503, str(error)
        return self.page("fault.html", status, text=printable(text, 2000))


def _script() -> Response:
    return Response(files("unskew.console").joinpath("live.js").read_bytes(), media_type="text/javascript")


def _when(time: str | None) -> str:
    return f"{time[:10]} {time[11:16]} UTC" if time else ""


def file_in(folder: Path, name: str) -> FileResponse:
    """A report is shown, with no rights of its own. Any other file is a download."""
    path = folder / name
    if not (is_plain(name) and path.is_file() and path.resolve() == folder.resolve() / name):
        raise HTTPException(404)
    if path.name == REPORT:
        return FileResponse(path, headers=SANDBOX, media_type="text/html")
    return FileResponse(path, headers=SANDBOX, media_type="application/octet-stream", filename=path.name)
