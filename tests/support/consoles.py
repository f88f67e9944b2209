"""A console on a thread, on a real socket."""

import threading
from contextlib import contextmanager

import httpx

from unskew.console.listening import listening


@contextmanager
def console(make_app, host="127.0.0.1", tls=None):
    """Yields its Access."""
    with listening(host, 0, tls) as listener:
        server = listener.server(make_app(listener.access))
        thread = threading.Thread(target=server.run, args=([listener.socket],), daemon=True)
        thread.start()
        try:
            yield listener.access
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def client_of(access, *, signed_in=True, **options):
    home = access.link.partition("/?")[0]
    with httpx.Client(base_url=home, trust_env=False, timeout=120, **options) as client:
        if signed_in:
            assert client.get(access.link).status_code == 303
        yield client
