"""A route with an encrypted service goes back to the last release, and never leaks on the way."""

import pytest

from tests.end_to_end.probes import arrives_intact, connect, eventually, pings
from tests.end_to_end.tunnels import underlay
from tests.end_to_end.tunnels.test_encryption import MARKER
from tests.lab import SERVER, Lab, from_checkout

PLATFORMS = ("edge", "dc")
SERVICE = """service = "it"
[platform]
edge = { address = "192.0.2.11", in = "lan0 10.10.0.1", out = "wan0 10.10.1.1" }
dc   = { address = "192.0.2.13", in = "wan0 10.10.1.2", out = "lan0 10.10.3.1" }
"""


@pytest.mark.long
def test_the_old_release_does_not_take_an_encrypted_share_over(checkout, tmp_path):
    old, file = from_checkout(checkout), tmp_path / "it.toml"
    file.write_text(SERVICE)
    with Lab(file, checkout=checkout) as lab:
        backups = {name: lab.folder(name) / "before.db" for name in PLATFORMS}
        lab.exec("operator", *old, "svcmgrd", "apply", file)
        for name in PLATFORMS:
            lab.exec(name, *old, "sigmgr", "backup", backups[name])
            lab.exec(name, "sigmgr", "restart")
        lab.exec("operator", "svcmgrd", "apply", "-", input=f"encrypt = true\n{SERVICE}")

        capture = underlay.Capture(lab, ("edge", "wan0"))
        lab.exec("edge", "sigmgr", "stop")
        lab.exec("edge", *old, "sigmgr", "restore", backups["edge"])
        started = lab.exec("edge", *old, "sigmgr", "start", check=False)
        pings(lab, SERVER)
        assert not underlay.shows_inner(capture.frames())
        assert started.returncode and "--flush" in started.stderr, started.stderr

        for name in PLATFORMS:
            lab.exec(name, "sigmgr", "stop", "--flush")
            assert not underlay.devices(lab, name)
            lab.exec(name, *old, "sigmgr", "restore", backups[name])
            lab.exec(name, *old, "sigmgr", "start")
        lab.exec("edge", *old, "sigmgr", "recover")
        eventually(lambda: pings(lab, SERVER), 30)
        assert arrives_intact(*connect(lab, SERVER, 81), MARKER * 5000)
