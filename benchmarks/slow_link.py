"""Links of a given speed and delay, as relays on loopback: one port for each site."""

from __future__ import annotations

import asyncio
import multiprocessing
import socket
from contextlib import suppress


async def _carry(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, speed: float, delay: float
) -> None:
    """Bytes queue for the wire, and arrive `delay` after the last of them has left."""
    loop, free = asyncio.get_running_loop(), 0.0
    with suppress(ConnectionError):
        while chunk := await reader.read(2**16):
            free = max(free, loop.time()) + len(chunk) / speed
            loop.call_at(free + delay, writer.write, chunk)
    loop.call_at(max(free, loop.time()) + 2 * delay, writer.close)


async def _relay(listeners: list[socket.socket], port: int, speed: float, delay: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        except ConnectionError:  # the server is not up yet
            return writer.close()
        await asyncio.gather(
            _carry(reader, far_writer, speed, delay), _carry(far_reader, writer, speed, delay)
        )

    servers = [await asyncio.start_server(connect, sock=listener) for listener in listeners]
    await asyncio.gather(*(server.serve_forever() for server in servers))


def links_to(port: int, count: int, megabits: float, round_trip: float) -> list[str]:
    """The addresses at which to reach `port`. The relay ends with this process."""
    listeners = [socket.create_server(("127.0.0.1", 0), backlog=8) for _ in range(count)]
    for listener in listeners:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    relay = lambda: asyncio.run(_relay(listeners, port, megabits * 1e6 / 8, round_trip / 2))  # noqa: E731
    multiprocessing.get_context("fork").Process(target=relay, daemon=True).start()
    return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
