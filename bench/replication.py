"""What the replication of flow state costs, and how fast it is, beside conntrackd.

    sudo .venv/bin/python -m bench.replication [standing] [opening] [joining]

A stateful firewall runs on a replica and its standby. All hosts share this machine's cores.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network
from pathlib import Path

from msgspec.structs import replace

from bench import common
from flowbench.ports import Port
from flowbench.tester import Tester
from flowbench.traffic import Traffic
from flowsig.bpf import syscall
from flowsig.bpf.maps import Map
from flowsig.compiler.ebpf import tc
from flowsig.pm.conntrack import tables as t
from flowsig.pm.conntrack import zones
from tests.end_to_end.domain import PLATFORMS, Domain, setup
from tests.end_to_end.probes import eventually, setting
from tests.end_to_end.replicas.test_state import await_step, redundant, start
from tests.lab import SERVER

ROUTE = redundant([("Firewall", "STATEFUL, CONNECTIONS 1048576, allow udp")])
RUNS = 7
OPENED, JOINED = 100_000, 1_000_000
_RULES = "table ip wall { chain c { type filter hook forward priority 0; ct state new accept; }; }"
_CONNTRACKD = """
Sync {{
    Mode FTFW {{
        DisableExternalCache on
    }}
    UDP {{
        IPv4_address {own}
        IPv4_Destination_Address {other}
        Port 3780
        Interface ctl0
        SndSocketBuffer 33554432
        RcvSocketBuffer 33554432
        Checksum on
    }}
}}
General {{
    Systemd off
    HashSize 262144
    HashLimit 1048576
    LockFile {folder}/conntrackd.lock
    UNIX {{
        Path {folder}/conntrackd.ctl
    }}
    NetlinkBufferSize 67108864
    NetlinkBufferSizeMaxGrowth 268435456
}}
"""


def _lab(*options):
    return Domain("--set=flowstream.connections=2097152", *options, platforms=tuple(PLATFORMS))


@contextlib.contextmanager
def _sending(lab):
    """Gives a function that sends so many packets, in so many flows, and returns the trial."""
    near, far, first = (
        Port(f"{lab.nodes[each]['namespace']}/eth0") for each in ("client", "server", "edge")
    )
    sources = IPv4Network("198.18.1.0/24")
    traffic = Traffic(sources=sources, to_mac=first.mac, from_mac=near.mac)
    with Tester(near, far) as tester:

        def send(count, flows, port=9):
            return tester.trial(traffic._replace(flows=flows, port=port), count)

        yield send


def _tracked(lab, node):
    pins = Path(setting(lab, node, "flowstream", "pin-dir"))
    for path in pins.glob(f"tables/*{t.ACCOUNTS.name}"):
        with contextlib.closing(Map(tc.map_spec(t.ACCOUNTS), syscall.open_pinned(path))) as table:
            row = table.get(zones.account_key(t.PLATFORM))
            return t.ACCOUNT.unpack(row)["rows"] if row else 0
    return 0


def standing():
    with _lab() as on, _lab("--set=flowstream.replication=no") as off:
        start(on, ROUTE)
        start(off, ROUTE, is_replicated=False)
        with _sending(on) as send_on, _sending(off) as send_off:
            turns = [[send(100_000, 1000) for send in (send_on, send_off)] for _ in range(RUNS + 1)]
        assert _tracked(on, "spare") >= 1000 and not _tracked(off, "spare")
    rates = [[each.received / each.seconds for each in turn] for turn in turns[1:]]
    ratios = [ours / plain for ours, plain in rates]
    print(f"Packets of 64 bytes in 1,000 standing flows (median of {RUNS} turns)")
    for label, column in zip(
        ("replicated", "not replicated"), zip(*rates, strict=True), strict=True
    ):
        common.show(label, f"{statistics.median(column) / 1e6:.3f} Mpps")
    common.show(
        "ratio", f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def _arrival(label, send, count):
    """Opens flows as fast as one core can, and times them until the standby has no more coming."""
    send(8, 1, port=8)
    time.sleep(0.3)
    before, seen = count(), []

    def watch():
        while not seen or (seen[-1][1] < OPENED and time.monotonic() < seen[-1][0] + 3):
            if (found := count() - before) > (seen[-1][1] if seen else 0):
                seen.append((time.monotonic(), found))
            time.sleep(0.005)

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        trial = send(OPENED, OPENED)
        watching.result(60)
    rate = (seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0])
    figure = f"{rate:9,.0f} a second of {trial.rate:,.0f} offered; {seen[-1][1]:,} arrived"
    common.show(label, figure)


def start_conntrackd(lab, addresses):
    """Gives two nodes, with these control addresses, a stateful firewall and its replication."""
    for (node, own), other in zip(addresses.items(), reversed(addresses.values()), strict=True):
        lab.exec(node, "nft", _RULES)
        path = lab.folder(node) / "conntrackd.conf"
        path.write_text(_CONNTRACKD.format(own=own, other=other, folder=path.parent))
        lab.popen(node, "conntrackd", "-C", path, stdout=subprocess.DEVNULL)
        eventually(path.with_suffix(".ctl").exists)


def _beside_conntrackd():
    with Domain("--no-daemons", platforms=tuple(PLATFORMS)) as lab:
        start_conntrackd(lab, {each: PLATFORMS[each].address for each in ("edge", "core")})
        lab.call("edge", Path("/proc/sys/net/ipv4/ip_forward").write_text, "1")
        lab.exec(
            "edge", "ip", "route", "replace", SERVER, "via", "10.10.1.1", "dev", "eth1", "onlink"
        )
        count = Path("/proc/sys/net/netfilter/nf_conntrack_count")
        with _sending(lab) as send:
            _arrival("conntrackd", send, lambda: int(lab.call("core", count.read_text)))


def opening():
    print(f"{OPENED:,} new flows, as they reach the standby")
    with _lab() as lab:
        start(lab, ROUTE)
        with _sending(lab) as send:
            _arrival("Flowsig", send, lambda: _tracked(lab, "spare"))
    if shutil.which("conntrackd"):
        _beside_conntrackd()
    else:
        common.show("conntrackd", "is not installed")


def joining():
    with _lab() as lab:
        lab.do(setup(fpr=replace(ROUTE, standbys=())))
        with _sending(lab) as send:
            send(8, 1)
            send(JOINED, JOINED)
        flows, started = _tracked(lab, "core"), time.monotonic()
        lab.do(setup(fpr=ROUTE))
        eventually(lambda: _tracked(lab, "spare") >= flows, 60)
        seconds = time.monotonic() - started
        await_step(lab)
        print("From the update that adds a replica until that has all flows")
        common.show(
            f"{flows:,} flows", f"{seconds:.2f} s, then a lag of {lab.share('spare').lag_ms} ms"
        )


def main():
    parts = {each.__name__: each for each in (standing, opening, joining)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    wanted = parser.parse_args().parts or parts
    common.describe_machine()
    for name in wanted:
        parts[name]()


if __name__ == "__main__":
    main()
