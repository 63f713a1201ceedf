"""flowstream as a process, and flowstream_exec.py in front of it."""

import contextlib
import json
import os
import stat
import subprocess
import sys

import pytest

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowsig.runtime import ipc
from tests.flowstream.rig import Rig


class Platform:
    def __init__(self, rig, folder):
        self.rig, self.node = rig, rig.head
        self.socket, self.config = folder / "flowstream.sock", folder / "sigmgr.conf"
        self.config.write_text(
            f"[change-nslp]\nplatform-id = a\n[sigmgr]\nrun-dir = {folder}\n"
            f"[flowstream]\nlog = {folder}/log\npin-dir = {self.node.pin_dir}\n"
        )

    def popen(self, module, *arguments, **options):
        environment = os.environ | {"SIGMGR_CONF": str(self.config)}
        with self.node.inside():
            command = [sys.executable, "-m", f"flowstream.{module}", *arguments]
            return subprocess.Popen(command, env=environment, **options)

    @contextlib.contextmanager
    def running(self):
        """Ends it with SIGKILL."""
        readable, writable = os.pipe()
        with self.popen("main", "--ready-fd", str(writable), pass_fds=[writable]) as daemon:
            try:
                os.close(writable)
                with open(readable) as pipe:
                    assert pipe.read() == "ready"
                yield
            finally:
                daemon.kill()

    def exec(self, request):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.popen("flowstream_exec", **pipes) as plugin:
            output, _ = plugin.communicate(request, timeout=20)
        return plugin.returncode, json.loads(output)


@pytest.fixture
def platform(tmp_path):
    with Rig(1, start=False) as rig:
        yield Platform(rig, tmp_path)


def test_packets_flow_without_the_daemon_until_a_flush(platform):
    rig = platform.rig
    prepare = api.Prepare(share_of(rig.design(), 0), activate=True, id=7)
    with platform.running():
        assert stat.S_IMODE(platform.socket.stat().st_mode) == 0o600
        assert platform.exec(api.encode(prepare)) == (0, {"ok": True, "id": 7})
    assert rig.echoes(7)
    status, reply = platform.exec(b'{"op": "list"}')
    assert (status, reply["ok"]) == (1, False)
    assert "cannot reach flowstream" in reply["cause"]
    assert platform.popen("main", "--flush").wait(20) == 0
    assert rig.blocks(7)
    assert not os.path.ismount(rig.head.pin_dir)
    assert "flowsig" not in rig.head.run("ip link; bpftool net")


def test_requests_are_answered_in_order_whatever_they_hold(platform):
    rig = platform.rig
    generation = rig.design()
    key, stamp = generation.key, generation.stamp
    exchanges = [
        (api.encode(api.Prepare(share_of(generation, 0), id=1)), 1, ""),
        (b"\xff rubbish", 0, "not a request of the Platform API"),
        (b'{"op": "dance", "id": 3}', 3, "not a request of the Platform API"),
        (b'{"op": "list", "id": 4, "version": 9}', 4, "version 1 of the Platform API, not 9"),
        (api.encode(api.Capture(key, stamp, "none", id=5)), 5, "no PM 'none' runs here"),
        (api.encode(api.Activate(key, stamp, id=6)), 6, ""),
    ]
    with platform.running(), contextlib.closing(ipc.BlockingClient(platform.socket)) as client:
        for request, _, _ in exchanges:
            client.send(request)
        for _, number, cause in exchanges:
            reply = api.decode_reply(client.receive(10))
            assert (reply.id, reply.ok, cause in reply.cause) == (number, not cause, True)
        assert rig.echoes(7)
        assert platform.popen("main", "--flush").wait(20) == 0
        assert rig.blocks(7)
