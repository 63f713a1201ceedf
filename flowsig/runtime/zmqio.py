"""ZeroMQ sockets on an asyncio loop, with a callback rather than a future for each message."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path

import zmq
from zmq.utils import z85

from flowsig.runtime import privileges
from flowsig.runtime.errors import StartError

MAX_FRAME = 64 << 20
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.MAXMSGSIZE: MAX_FRAME,
    zmq.SNDHWM: 50_000,
    zmq.RCVHWM: 50_000,
    zmq.RECONNECT_IVL: 10,
    zmq.RECONNECT_IVL_MAX: 100,
}
_BATCH = 64
_POLLIN = int(zmq.POLLIN)
_EVENTS = int(zmq.EVENTS)
_NOBLOCK = int(zmq.NOBLOCK)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
# zmq.Socket's own methods wrap these in Python, at several microseconds a call.
_RAW = zmq.backend.Socket

log = logging.getLogger(__name__)


class Socket:
    """A ROUTER (two frames: the peer's id and the message) or a DEALER (one frame)."""

    def __init__(self, kind: int, on_message: Callable[[list[bytes]], None]) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        for option, value in _OPTIONS.items():
            self.socket.set(option, value)
        if kind == zmq.ROUTER:
            self.socket.set(zmq.ROUTER_MANDATORY, 1)
        else:
            # With the server down, a send fails at once and nothing stale is left in a queue.
            self.socket.set(zmq.IMMEDIATE, 1)
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._read_is_due = False
        self._loop.add_reader(self.socket.fileno(), self._read)

    def bind(self, endpoint: str) -> None:
        try:
            self.socket.bind(endpoint)
        except zmq.ZMQError as error:
            cause = os.strerror(error.errno or 0)
            raise StartError(f"cannot listen on {endpoint}: {cause}") from None
        self._read_soon()

    def bind_private(self, path: Path, user: str) -> None:
        """Binds to a local socket that only root and the daemons' user can reach."""
        path.parent.mkdir(parents=True, exist_ok=True)
        umask = os.umask(0o177)
        try:
            self.bind(f"ipc://{path}")
        finally:
            os.umask(umask)
        privileges.chown_to_user(path, user)

    def connect_private(self, path: Path) -> None:
        """Connects through the folder's descriptor, as its parents may be closed to the user."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self.connect(f"ipc:///proc/self/fd/{os.open(path.parent, os.O_PATH)}/{path.name}")

    def connect(self, endpoint: str) -> None:
        try:
            self.socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise StartError(f"cannot connect to {endpoint}: {error}") from None
        self._read_soon()

    def send(self, *frames: bytes) -> bool:
        """Sends without waiting. Returns False if the peer is gone or too far behind."""
        try:
            for frame in frames[:-1]:
                _RAW.send(self.socket, frame, _MORE)
            _RAW.send(self.socket, frames[-1], _NOBLOCK)
        except zmq.ZMQError:
            return False
        finally:
            # The descriptor is edge-triggered, and a send may swallow the edge (zmq_getsockopt).
            self._read_soon()
        return True

    def close(self) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self.socket.fileno())
            self.socket.close()

    def _read_soon(self) -> None:
        if not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        socket = self.socket
        self._read_is_due = True
        for _ in range(_BATCH):
            if socket.closed or not int(_RAW.get(socket, _EVENTS)) & _POLLIN:
                self._read_is_due = False
                return
            frame = _RAW.recv(socket, _NOBLOCK, False)
            frames = [frame.bytes]
            while frame.more:
                frame = _RAW.recv(socket, _NOBLOCK, False)
                frames.append(frame.bytes)
            try:
                self._on_message(frames)
            except Exception:
                log.exception("a message could not be handled")
        self._loop.call_soon(self._read)


def curve_keys(run_dir: Path, owner: str) -> tuple[bytes, bytes]:
    """Returns a daemon's public and secret key. Whichever daemon asks first makes them."""
    path = run_dir / f"{owner}.curve"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(zmq.curve_keypair()[1])
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        finally:
            draft.unlink()
    secret = path.read_bytes()
    return zmq.curve_public(secret), secret


def secure_client(client: Socket, run_dir: Path) -> None:
    """Makes a socket signald's end of the link to transportd. Call it before `connect`."""
    client.socket.curve_publickey, client.socket.curve_secretkey = curve_keys(run_dir, "signald")
    client.socket.curve_serverkey = curve_keys(run_dir, "transportd")[0]


def secure_server(server: Socket, run_dir: Path) -> Socket:
    """Makes a socket transportd's end, which admits signald alone. Call it before `bind`.

    Returns the socket of the ZAP handler (ZeroMQ RFC 27). Close it after the server.
    """
    admitted = z85.decode(curve_keys(run_dir, "signald")[0])

    def authenticate(frames: list[bytes]) -> None:
        peer, empty, version, request = frames[:4]
        status = b"200" if frames[7:] == [b"CURVE", admitted] else b"400"
        zap_handler.send(peer, empty, version, request, status, b"", b"", b"")

    zap_handler = Socket(zmq.ROUTER, authenticate)
    zap_handler.bind("inproc://zeromq.zap.01")
    server.socket.curve_secretkey = curve_keys(run_dir, "transportd")[1]
    server.socket.curve_server = True
    server.socket.zap_domain = b"gist"
    return zap_handler
