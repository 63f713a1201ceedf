"""A pair under an operator's own keepalived."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.end_to_end.probes import eventually, setting
from tests.end_to_end.replicas.test_ends import PAIR, PATIENCE, Redundant, assert_alive

pytestmark = pytest.mark.long

ADDRESSES = {"lan0": "10.10.0.1", "wan0": "10.10.1.1"}
GLOBALS = "global_defs {\n  vrrp_higher_prio_send_advert true\n  vrrp_garp_master_delay 1\n}\n"
INSTANCE = """track_file {nic} {{
  file {file}
}}
vrrp_instance {nic} {{
  interface {nic}
  virtual_router_id 1
  version 3
  advert_int 0.1
  priority {priority}
  virtual_ipaddress {{
    {address}/32
  }}
  track_file {{
    {nic}
  }}
}}
"""


def start_keepalived(lab, node, tracked, priority=100):
    folder, file = lab.folder(node), lab.folder(node) / "own.conf"
    instances = (
        INSTANCE.format(nic=nic, address=address, priority=priority, file=tracked / nic)
        for nic, address in ADDRESSES.items()
    )
    file.write_text(GLOBALS + "".join(instances))
    files = ("-f", file, "-p", folder / "main.pid", "-r", folder / "vrrp.pid")
    return lab.popen(node, "keepalived", "-nP", *files, stderr=subprocess.DEVNULL)


@pytest.fixture
def lab(tmp_path):
    # The lab routes by the floating addresses of the file that it is built from.
    with Redundant(tmp_path, PAIR) as made:
        made.text = re.sub(r", floating = \[.*?\]", "", made.text)
        yield made


def await_holder(lab, name):
    lab.await_holders(**{"left": (), "right": ()} | {name: ADDRESSES.values()})


def test_it_follows_the_path_by_the_track_files(lab):
    for node in lab.platforms:
        start_keepalived(lab, node, Path(setting(lab, node, "sigmgr", "run-dir")) / "track")
    lab.apply()
    await_holder(lab, "left")
    connections = [lab.connect()]
    # VRRP alone would leave the other cable's address where it is.
    lab.cut("left", "lan0")
    await_holder(lab, "right")
    connections.append(lab.connect())
    assert_alive(*connections)
    lab.mend("left")
    await_holder(lab, "left")
    assert_alive(*connections)
    lab.exec("left", "sigmgr", "stop", "--flush")
    await_holder(lab, "right")
    assert_alive(*connections)


def test_connections_live_where_it_chooses_against_the_path(lab, tmp_path):
    lab.apply()
    eventually(lambda: '"lag_ms"' in lab.shown(), PATIENCE)
    start_keepalived(lab, "left", tmp_path)
    await_holder(lab, "left")
    connections = [lab.connect()]
    rival = start_keepalived(lab, "right", tmp_path, priority=150)
    await_holder(lab, "right")
    connections.append(lab.connect())
    assert_alive(*connections)
    rival.terminate()
    await_holder(lab, "left")
    # The server begins, so the firewall cannot adopt them.
    assert_alive(*(each[::-1] for each in connections))
