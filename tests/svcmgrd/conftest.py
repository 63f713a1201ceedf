"""svcmgrd as a process, and a stand-in head on loopback whose replies a test chooses."""

import os
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowsig.nslp import messages
from flowsig.nslp.uni import Outcome, Reply

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class Conversation(socketserver.BaseRequestHandler):
    def handle(self):
        head = self.server
        self.request.sendall(messages.encode(Reply("", Outcome.DONE)))
        stream = messages.Stream(messages.MAX_REQUEST_BYTES)
        while data := self.request.recv(1 << 16):
            for request in map(messages.decode, stream.feed(data)):
                head.requests.append(request)
                head.heard.set()
                if head.reply is not None:
                    self.request.sendall(messages.encode(replace(head.reply, id=request.id)))


@pytest.fixture
def head():
    """Gives `head.reply` to every request, or stays silent if that is None."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Conversation) as server:
        server.daemon_threads = True
        server.requests, server.heard = [], threading.Event()
        server.reply = Reply("", Outcome.DONE, generation=1)
        server.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def example(head):
    """The three-platform example's text, addressed to the stand-in."""
    text = (EXAMPLES / "three-platforms.svc").read_text()
    return text.replace("192.0.2.11 50001", f"127.0.0.1 {head.port}")


class Svcmgrd:
    program = str(Path(sys.executable).with_name("svcmgrd"))

    def __init__(self, folder, port):
        config = folder / "svcmgrd.conf"
        config.write_text(f"[signald]\nsecurity = none\nservice-api-port = {port}\n")
        self.folder = folder
        self.env = os.environ | {"SVCMGRD_CONF": str(config), "XDG_STATE_HOME": str(folder)}
        self.env["TERM"] = "xterm"
        self.env.pop("NO_COLOR", None)

    def __call__(self, *arguments, text=True, **options):
        return subprocess.run(
            [self.program, *arguments],
            capture_output=True,
            text=text,
            env=self.env,
            cwd=self.folder,
            timeout=30,
            **options,
        )

    def run_file(self, text, *arguments):
        (self.folder / "a.svc").write_text(text)
        return self("-k", "a.svc", *arguments)


@pytest.fixture
def svcmgrd(tmp_path, head):
    return Svcmgrd(tmp_path, head.port)
