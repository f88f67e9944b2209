"""A real GrpcGrid on loopback with sites on threads, and a relay that misbehaves on request."""

import contextlib
import queue
import select
import socket
import threading
import time
from concurrent.futures import Future

import grpc
from flwr.app import Message
from flwr.clientapp import ClientApp

from unskew.client.transport.connection import run_site
from unskew.client.transport.route import Route
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import SERVICE, hello
from unskew.protos.messages import node_id, request
from unskew.protos.payload import Payload
from unskew.server.transport.grpc_grid import GrpcGrid

PATIENCE = 60


def until(condition, patience=PATIENCE, pause=0.01):
    end = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(pause)
    return result


def app_of(handle):
    """A ClientApp that answers "train" with handle(Payload) -> Payload."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        return Message(handle(Payload.from_records(message.content)).to_records(), reply_to=message)

    return app


def in_thread(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Federation:
    def __init__(self, folder, sites=("a", "b", "c"), host="127.0.0.1", job_text="the job"):
        self.folder, self.kits, self.job_text = folder, folder / "kits", job_text
        provision(self.kits, host, sites)
        self.rejected, self.sites, self.port = [], [], 0
        self.serve()

    def serve(self):
        """Start the server, on the same port if it has run before."""
        self.grid = GrpcGrid(
            load_kit(self.kits / "server", "server"),
            f"127.0.0.1:{self.port}",
            job_text=self.job_text,
            spool=self.folder / "spool",
            on_reject=lambda site, reason: self.rejected.append((site, reason)),
        )
        self.port = self.grid.port
        self.address = f"127.0.0.1:{self.port}"

    def kit(self, name):
        return load_kit(self.kits / name, "site")

    def start(self, name, app=None, *, server=None, kit=None, **options):
        options = {"on_job": lambda text: "hash", "proxy": ""} | options
        app = app or app_of(lambda payload: payload)
        self.sites.append(in_thread(run_site, app, kit or self.kit(name), server or self.address, **options))
        return self.sites[-1]

    def join(self, name, app=None, **options):
        site = self.start(name, app, **options)
        until(lambda: name in self.names() or (site.done() and [site.result()]))
        return site

    def names(self):
        return sorted(self.grid.names().values())

    def push(self, name, payload=None):
        (id_,) = self.grid.push_messages(
            [request((payload or Payload()).to_records(), node_id(name), "train")]
        )
        return id_

    def reply(self, id_):
        end = time.monotonic() + PATIENCE
        while not (replies := self.grid.pull_messages([id_])):
            assert time.monotonic() < end, "no reply"
            self.grid.wait(PATIENCE)
        return replies[0]

    def ask(self, name, payload=None):
        return Payload.from_records(self.reply(self.push(name, payload)).content)

    def close(self):
        self.grid.close("done")
        for site in self.sites:
            site.exception(PATIENCE)


class RawSite:
    """A site that sends whatever frames a test gives it."""

    def __init__(self, federation, name, greeting=None):
        self.channel = Route.choose(federation.address, "").channel(federation.kit(name))
        self._outbox = queue.SimpleQueue()
        self.call = self.channel.stream_stream(f"/{SERVICE}/Join")(iter(self._outbox.get, None))
        self.send(pb.Frame(hello=greeting or hello(b"raw")))

    def join(self):
        assert self.receive().HasField("welcome")
        self.send(pb.Frame(ready=pb.Ready()))
        return self

    def send(self, *frames):
        for frame in frames:
            self._outbox.put(frame if isinstance(frame, bytes) else frame.SerializeToString())

    def receive(self):
        return pb.Frame.FromString(next(self.call))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self.channel.close()


def greet(address, credentials):
    """The status with which the server answers a Check made with these TLS credentials, or none."""
    options = [("grpc.enable_http_proxy", 0)]
    opened = (
        grpc.secure_channel(address, credentials, options)
        if credentials
        else grpc.insecure_channel(address, options)
    )
    with opened as channel:
        try:
            channel.unary_unary(f"/{SERVICE}/Check")(hello().SerializeToString(), timeout=PATIENCE)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


class Relay:
    """Forwards TCP to a port. It drops links that are idle for `idle` seconds, and can cut or freeze them."""

    def __init__(self, port, idle=PATIENCE):
        self._target, self._idle = ("127.0.0.1", port), idle
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._links, self._frozen = [], set()
        self.bytes_up = self.bytes_down = 0
        self.cut_after_bytes_up = None
        in_thread(self._accept)

    @property
    def connections(self):
        return len(self._links)

    def cut(self):
        for link in list(self._links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def freeze(self):
        """The open links stay open and carry nothing, as after a pulled cable."""
        self._frozen.update(self._links)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            self._links.append(near)
            in_thread(self._forward, near)

    def _forward(self, near):
        with near, socket.create_connection(self._target) as far:
            open_ends = [near, far]
            while open_ends and (readable := select.select(open_ends, [], [], self._idle)[0]):
                source = readable[0]
                data = source.recv(1 << 16)
                if near in self._frozen:
                    open_ends = [end for end in open_ends if data or end is not source]
                    continue
                if not data:
                    return
                (far if source is near else near).sendall(data)
                self.bytes_up += len(data) * (source is near)
                self.bytes_down += len(data) * (source is far)
                if self.cut_after_bytes_up is not None and self.bytes_up > self.cut_after_bytes_up:
                    self.cut_after_bytes_up = None
                    return

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
