"""Real transportd processes on loopback, each with this test in the place of its signald."""

import itertools
import os
import subprocess
import sys
import time

import pytest

from flowsig.gist import api
from flowsig.runtime import ipc
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Role

_ports = itertools.count(20000)


class Platform:
    def __init__(self, folder, authority, name, address="127.0.0.1", shows=None, security="tls"):
        self.folder = folder
        reached_at = {"::": "::1", "0.0.0.0": "127.0.0.1"}.get(address, address)
        self.peer = api.Peer(name, reached_at, next(_ports))
        self.process = self.socket = None
        self.inbox = []
        self.certificate = folder / "platform.pem"
        authority.issue(*(shows or (Role.PLATFORM, name)), self.certificate)
        self.config = folder / "sigmgr.conf"
        self.config.write_text(
            f"[change-nslp]\nplatform-id = {name}\n"
            f"[signald]\nsigmgr-api-addr = {address}\nsigmgr-api-port = {self.peer.port}\n"
            f"authority = {folder}/authority.pem\nsecurity = {security}\n"
            f"[transportd]\nlog = {folder}/log\n[sigmgr]\nrun-dir = {folder}\n"
        )

    def start(self):
        """Returns what the daemon says of its start."""
        reader, writer = os.pipe()
        command = [sys.executable, "-m", "transportd.main", "-c", self.config]
        self.process = subprocess.Popen([*command, f"--ready-fd={writer}"], pass_fds=[writer])
        os.close(writer)
        with open(reader) as pipe:
            return pipe.read()

    def attach(self, token=None):
        self.socket = ipc.BlockingClient(path := self.folder / "transportd.sock")
        self.socket.send(token or ipc.token_for(path))

    def register(self):
        self.inbox = [each for each in self.inbox if not isinstance(each, api.Registered)]
        self.socket.send(api.encode(api.Register()))
        return self.take(api.Registered).instance

    def send(self, peer, data):
        self.socket.send(api.encode(api.SendMessage(peer, data)))

    def take(self, kind, timeout=6.0, where=lambda message: True):
        """The first such message, or None; registers meanwhile, as signald would."""
        end = time.monotonic() + timeout
        while True:
            for index, message in enumerate(self.inbox):
                if isinstance(message, kind) and where(message):
                    return self.inbox.pop(index)
            if time.monotonic() > end:
                return None
            try:
                self.inbox.append(api.decode(self.socket.receive(0.1)))
            except TimeoutError:
                self.socket.send(api.encode(api.Register()))

    def received(self, timeout=6.0):
        return self.take(api.RecvMessage, timeout)

    def failure(self, timeout=6.0):
        return self.take(api.NetworkNotification, timeout, lambda message: not message.up)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def authority(tmp_path):
    return pki.Authority.create(tmp_path / "authority")


@pytest.fixture
def platform(tmp_path, authority):
    made = []

    def make(name, *, start=True, issuer=authority, **options):
        each = Platform(tmp_path / f"{name}-{len(made)}", issuer, name, **options)
        made.append(each)
        if start:
            assert each.start() == "ready"
            each.attach()
            each.register()
        return each

    yield make
    for each in made:
        if each.process:
            each.kill()
        if each.socket:
            each.socket.close()
    for log in tmp_path.glob("*/log"):
        assert "Traceback" not in log.read_text()
