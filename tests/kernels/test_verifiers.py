"""The verifiers of Debian's kernels take every program, with room to spare.

With `-s` it prints the steps that each takes. FLOWSIG_PROGRAMS=REGEX chooses some by their titles.
"""

import marshal
import os
import re
from functools import partial

import msgspec
import pytest

from flowsig import pattern
from flowsig.bpf.programs import Hook
from flowsig.fpr.share import share_of
from flowsig.lang import survey
from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import NamedSet
from flowsig.pm.conntrack import maintenance
from flowstream.programs import ingress, layout, queueing
from flowstream.programs.enums import Stage
from flowstream.programs.recording import observing
from flowstream.programs.shared import STAGES
from flowstream.programs.tunnels import receiving, sending
from tests.flowstream.rig import Rig, with_devices
from tests.kernels import guest
from tests.kernels.recording import recorded

HALF_THE_LIMIT = 500_000
TWINS = re.compile(r"\+|fs_chain XDP|redirect XDP|^IDS |^LoadBalancer ")
EXAMPLES = guest.ROOT / "examples"
NICS = ("eth0", "eth1", "eth2")
APPLIANCE_NICS = ("ids0", "ids1", "ids2", "ids3")

WALL = ("Firewall", "STATEFUL, allow tcp dst port 80 or 443, allow udp dst port 53, allow icmp")
LONG_LIST = (
    "Firewall",
    "".join(f"deny tcp dst port {n}, " for n in range(1, 900, 3)) + "allow all",
)
IDS = ("IDS", 'drop a "evil", alert b "(?i)union +select"')
BALANCER = ("LoadBalancer", "203.0.113.10, PORT 80, BACKENDS 198.19.0.2:8080, POOL 198.19.0.0/24")
NAT = ("NAT", "10.1.0.77")
EDGE_WALL = (
    "Firewall",
    "reject log tcp dst port 25, allow all, "
    "inbound allow tcp dst port 8080 and syn, inbound reject log",
)
EDGE_NAT = (
    "NAT",
    "PORTS 61000-65535, ONLY not dst net 10.0.0.0/8, LOG, BESIDE_HOST\n"
    + "".join(f"FORWARD tcp {62000 + 2 * n} 10.0.0.{n}:80\n" for n in range(160))
    + "".join(f"STATIC 10.7.0.{2 * n} 10.0.1.{n}\n" for n in range(96)),
)
APPS = ("L7Classifier", "http, tls, bittorrent drop")
MATCHER = ("SignatureMatcher", "drop any any ssh")
MONITOR = ("FlowMonitor", "COLLECTOR 198.19.0.2:4739")
CACHE = ("FlowCache", "")
SHAPER = ("Shaper", "20Mbps")
MIRROR = ("Mirror", "udp port 53")
GUARD = ("Click", (EXAMPLES / "pms/guard.click").read_text())
GATEWAY = ("Click", (EXAMPLES / "pms/gateway.click").read_text())
CHAINS = (
    (("IDS", 'drop a "evil"'),),
    (LONG_LIST,),
    (EDGE_WALL,),
    (EDGE_NAT,),
    (EDGE_WALL, IDS, EDGE_NAT),
    (("SimpleQueue", "100"), MIRROR),
    (WALL, ("External", "TO ids0, FROM ids1"), NAT),
    (("External", "TO ids0 ids2, FROM ids1 ids3"),),
    (WALL, IDS, BALANCER),
    (WALL, BALANCER, NAT),
    (WALL, CACHE, MATCHER, APPS, NAT),
    (LONG_LIST, WALL, MONITOR, IDS, APPS, MIRROR, SHAPER, NAT),
    (IDS, IDS, IDS, MATCHER, APPS),
    (WALL,) * 8,
    (("LoadBalancer", "fd00::9, BACKENDS fd00:19::2 fd00:19::3, POOL fd00:19::/64"),),
    (GUARD, WALL, IDS, GUARD),
)


def _generations(rig):
    """Each with its title."""
    kinds = set()
    for path in sorted(EXAMPLES.glob("pms/*.svc")):
        fpr = survey(path).fprs[0]
        if len(fpr.fpros) == 1:
            kinds |= {pm.type for pm in fpr.fpros[0].pms}
            yield path.stem, msgspec.structs.replace(rig.design(), fpr=fpr)
    for chain in CHAINS:
        pms = [(f"pm{at}", *each) for at, each in enumerate(chain)]
        kinds |= {kind for kind, _ in chain}
        yield "+".join(kind for kind, _ in chain), with_devices(rig.design(pms))
    for title, more in (("sets", ""), ("many-sets", LONG_LIST[1].removesuffix("allow all"))):
        rules = more + "".join(f"deny src @a{n} or dst port @p, " for n in range(50 if more else 2))
        made = with_devices(rig.design([("wall", "Firewall", f"{rules}allow dst @a0")]))
        sets = tuple(NamedSet(each) for each in ("p", *(f"a{n}" for n in range(50))))
        yield title, msgspec.structs.replace(made, fpr=msgspec.structs.replace(made.fpr, sets=sets))
    yield "gateway", with_devices(rig.design([("gateway", *GATEWAY)], wire=True))
    assert kinds == set(catalogue.TYPES)


@pytest.fixture(scope="module", params=["usual", pytest.param("twins", marks=pytest.mark.long)])
def programs(request):
    """All that a platform loads for the examples and the chains, each with its first title.

    The twins repeat code that the usual ones have: PMs in XDP, and chains of several PMs.
    """
    titles = {}
    with recorded() as loaded, Rig(1, start=False) as rig:
        head = rig.head
        for nic in ("eth2", *APPLIANCE_NICS):
            head.run(f"ip link add {nic} up type veth peer name {nic}p && ip link set {nic}p up")
        for number, nic in enumerate(NICS):
            head.run(f"ip address add 10.20.{number}.1/24 dev {nic}")
        head.start(
            xdp_nics=NICS,
            wire_nics=NICS,
            appliance_nics=APPLIANCE_NICS,
            collectors=("198.19.0.0/24",),
            claim_addresses=("0.0.0.0/0", "::/0"),
            claim_ports=((1024, 4000), (5000, 50000), (50003, 65535)),
        )
        head.controller.plane.pins.need(STAGES)
        for write in (
            ingress.from_bare_nic,
            receiving.from_carrier,
            sending.from_segmenter,
            queueing.dequeued,
        ):
            head.controller.plane.pins.dispatcher(write)
        head.controller.plane.shares.zones._run(maintenance.sweeping(0, 0, 1, 0))
        wanted = pattern.parse("port 53 or 80 or host fd00::1")
        watches = [observing.Watch(row, 1, wanted) for row in range(layout.OBSERVERS.capacity)]
        head.controller.plane.pins.put(Stage.EGRESS, partial(observing.program, watches))
        titles |= dict.fromkeys(loaded, "shared")
        for rules in (LONG_LIST[1], f"{WALL[1]}, allow tcp and syn and ip ttl > 9"):
            rig.set_up([("wall", "Firewall", rules)], service="adopting")
        rig.clear()
        titles = dict.fromkeys(loaded, "adopting") | titles
        for title, generation in _generations(rig):
            head.do(api.Prepare(share_of(generation, 0, b"record", catalogue.rewriter)))
            rig.remove(generation)
            titles = dict.fromkeys(loaded, title) | titles
    named = {each: f"{titles[each]} {each[0]} {Hook(each[1]).name}" for each in loaded}
    wanted = os.environ.get("FLOWSIG_PROGRAMS", "")
    return {
        each: title
        for each, title in named.items()
        if re.search(wanted, title) and bool(TWINS.search(title)) == (request.param == "twins")
    }


@pytest.mark.parametrize("kernel", ["6.1", pytest.param("6.12", marks=pytest.mark.long)])
def test_every_program_takes_under_half_the_limit(programs, kernel, tmp_path):
    (tmp_path / "programs").write_bytes(marshal.dumps(list(programs)))
    command = f"python -S tests/kernels/recording.py {tmp_path}/programs {tmp_path}/steps"
    status, output = guest.run(kernel, f"PYTHONPATH=. {command}", tmp_path, counts_time=False)
    assert status == 0, output
    found = list(
        zip(programs.items(), marshal.loads((tmp_path / "steps").read_bytes()), strict=True)
    )
    for (program, title), each in found:
        print(f"{kernel} {title}: {len(program[2]) // 8} instructions, steps: {each}")
    assert found
    assert [
        (title, each)
        for (_, title), each in found
        if isinstance(each, str) or each >= HALF_THE_LIMIT
    ] == []
