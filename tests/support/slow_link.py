"""A relay on loopback that carries so many bytes a second each way, and queues the rest as a router does."""

import contextlib
import queue
import socket
import time

from support.federation import in_thread


class SlowLink:
    def __init__(self, port, rate):
        self._target, self._rate, self.connections = ("127.0.0.1", port), rate, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        in_thread(self._accept)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            far, self.connections = socket.create_connection(self._target), self.connections + 1
            for source, sink in (near, far), (far, near):
                in_thread(self._take, source, waiting := queue.SimpleQueue())
                in_thread(self._give, waiting, sink)

    def _take(self, source, waiting):
        with contextlib.suppress(OSError):
            while data := source.recv(self._rate // 20):
                waiting.put(data)
        waiting.put(b"")

    def _give(self, waiting, sink):
        for data in iter(waiting.get, b""):
            time.sleep(len(data) / self._rate)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
