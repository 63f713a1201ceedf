"""Host by host to a flowstream whose pins have another layout, and back."""

import shutil
from pathlib import Path

import flowstream
from flowstream.maps import upgrade
from flowstream.programs.layout import LAYOUT_VERSION
from tests.end_to_end.probes import EXAMPLES, setting, svcmgrd
from tests.end_to_end.steady import Steady
from tests.lab import Lab

PLATFORMS = ("edge", "core", "dc")


def later_version(folder):
    """A copy in which the fields of three records have moved."""
    shutil.copytree(Path(flowstream.__file__).parent, folder / "flowstream")
    path = folder / "flowstream/programs/layout.py"
    text = path.read_text()
    changes = {f"LAYOUT_VERSION = {LAYOUT_VERSION}": f"LAYOUT_VERSION = {LAYOUT_VERSION + 1}"}
    for record in ("INTERFACE", "TUNNEL", "STATE_ROW"):
        changes[f"\n{record} = Layout("] = f"\n{record} = Layout(novelty=U64,"
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def forwarded(lab):
    (service,) = svcmgrd(lab, "service-show", "office")[0]["services"]
    return [share["counters"]["forwarded"] for share in service["shares"]]


def test_no_packet_is_lost_and_the_counters_are_kept(tmp_path):
    later_version(tmp_path)
    with Lab(EXAMPLES / "three-platforms.svc") as lab:
        svcmgrd(lab, "-k", EXAMPLES / "three-platforms.svc")
        with Steady(lab, tcp_port=80) as traffic:
            for version, path in ((LAYOUT_VERSION + 1, tmp_path), (LAYOUT_VERSION, "")):
                for name in PLATFORMS:
                    lab.exec(name, "env", f"PYTHONPATH={path}", "sigmgr", "restart")
                    pins = Path(setting(lab, name, "flowstream", "pin-dir"))
                    assert [each.name for each in pins.glob("v*")] == [f"v{version}"]
        traffic.assert_flawless()
        assert min(forwarded(lab)) >= traffic.forward.sent
        assert svcmgrd(lab, "-k", EXAMPLES / "three-platforms-delete.svc")[0]["pending"] == []


def test_the_tables_that_every_layout_needs_are_as_released():
    assert {each.name: upgrade.form(each) for each in upgrade.IN_EVERY_LAYOUT} == {
        "fs_documents": "991664d68c0bc363",
        "fs_nics": "892e8a137a30bf7a",
        "fs_qdiscs": "cb8f4ebffe3bf92d",
    }
