"""The errors a user sees: one message, no traceback, and an exit code."""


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


class RunError(UnskewError):
    """A run that started and could not finish."""


class BadMessage(ValueError):
    """Something a peer sent that fails a check. The text says which check, and holds none of its data."""


class Stopped(UnskewError):
    """Ctrl-C or SIGTERM ended the run at a point from which the same command resumes it."""

    exit_code = 130
