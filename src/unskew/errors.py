"""The errors a user sees: one message, no traceback, and an exit code."""

from collections.abc import Iterator
from contextlib import contextmanager


class UnskewError(Exception):
    """A failure whose message names the cause and the remedy.

    The message may quote a site's data, so it never leaves that site. `public` is the wording,
    free of data and paths, that the site may pass on to the server.
    """

    exit_code = 1

    def __init__(self, message: str, *, public: str | None = None) -> None:
        super().__init__(message)
        self.public = public


class InputError(UnskewError):
    """A file, key, flag or kit that the user has to change."""

    exit_code = 2


class DataError(InputError):
    """One that a site has met in its rows. Even which fault it is says something of them."""


class Objection(InputError):
    """One that follows from the job, the policy, a header or released figures, so the server may hear why."""


@contextmanager
def touching_rows() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if isinstance(error, Objection | DataError):
            raise
        raise DataError(str(error), public=error.public) from error


class RunError(UnskewError):
    """A run that started and could not finish."""


class BadMessage(ValueError):
    """Something a peer sent that fails a check. The text says which check, and holds none of its data."""


class Stopped(UnskewError):
    """Ctrl-C or SIGTERM ended the run at a point from which the same command resumes it."""

    exit_code = 130


class Unbriefed(Exception):
    """A request builds on something that this site does not have, or no longer has."""
