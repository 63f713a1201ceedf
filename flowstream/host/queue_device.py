"""The veth pair in whose qdiscs held packets wait: HTB on one end, and fq on the other."""

import contextlib
import struct

from flowsig.pm.module import Rate
from flowstream.host import netlink as nl
from flowstream.host import tunnel_device
from flowstream.host.network import (
    IFLA_IFNAME,
    IFLA_LINKINFO,
    IFLA_MTU,
    INFO_DATA,
    INFO_KIND,
    Link,
    Network,
)

ENDS = {"htb": "flowsigq0", "fq": "flowsigq1"}
"""The name of the end that has each qdisc."""
HANDLE = 1 << 16
CLASS_IDS = range(HANDLE + 1, HANDLE + 2**15)
"""The kernel has no more handles than this for the classes' own queues."""

_ROOT = 0xFFFFFFFF
_NO_ARP, _PEER = 0x80, 1
_MTU = 65535
_NO_LIMIT = 2**24
"""The programs count what waits, and drop what is too much. A qdisc would do so unseen."""
_KIND, _OPTIONS = 1, 2
_HTB_PARMS, _HTB_INIT, _HTB_RATE64, _HTB_CEIL64, _HTB_VERSION = 1, 2, 6, 7, 3
_FQ_PLIMIT, _FQ_FLOW_PLIMIT, _FQ_HORIZON, _FQ_HORIZON_DROP = 1, 2, 14, 15
_ETHERNET, _NS_A_TICK, _QUANTUM = 1, 64, 2**16
_MIN_SLACK_NS, _MAX_SLACK_NS = 10**6, 10**7


def find(network: Network) -> dict[str, Link]:
    """Returns the end for each qdisc, or nothing if the pair is not there."""
    found = {kind: network.links.get(name) for kind, name in ENDS.items()}
    ends = {kind: link for kind, link in found.items() if link and link.kind == "veth"}
    return ends if len(ends) == len(ENDS) else {}


def make(network: Network) -> dict[str, Link]:
    """Makes the pair. It is down, so that it can be hooked first."""
    near, far = (
        nl.LINK.pack(0, 0, 0, _NO_ARP, _NO_ARP)
        + nl.attribute(IFLA_IFNAME, name.encode(), b"\0")
        + nl.attribute(IFLA_MTU, nl.u32(_MTU))
        for name in ENDS.values()
    )
    kind = nl.attribute(INFO_KIND, b"veth") + nl.attribute(INFO_DATA, nl.attribute(_PEER, far))
    flags = nl.CREATE | nl.EXCLUSIVE
    network.netlink.ask(nl.NEW_LINK, near, nl.attribute(IFLA_LINKINFO, kind), flags=flags)
    network.read()
    ends = find(network)
    for link in ends.values():
        tunnel_device.keep_without_address(network, link)
    return ends


def remove(network: Network) -> None:
    if ends := find(network):
        network.netlink.ask(nl.DEL_LINK, nl.LINK.pack(0, 0, ends["htb"].index, 0, 0))
        for link in ends.values():
            del network.links[link.name]


def add_qdisc(netlink: nl.Netlink, link: Link, kind: str, horizon_ns: int) -> bool:
    """Gives an end its qdisc, and returns False if it had one. An OSError says that it cannot."""
    if kind == "htb":
        options = nl.attribute(_HTB_INIT, struct.pack("5I", _HTB_VERSION, 1, 0, 0, 0))
    else:
        options = b"".join(
            nl.attribute(each, nl.u32(_NO_LIMIT)) for each in (_FQ_PLIMIT, _FQ_FLOW_PLIMIT)
        )
        options += nl.attribute(_FQ_HORIZON, nl.u32(horizon_ns // 1000))
        options += nl.attribute(_FQ_HORIZON_DROP, b"\0")
    with contextlib.suppress(FileExistsError):
        request = _request(link, HANDLE, _ROOT, kind, options)
        netlink.ask(nl.NEW_QDISC, request, flags=nl.CREATE | nl.EXCLUSIVE)
        return True
    return False


def put_class(netlink: nl.Netlink, link: Link, class_id: int, rate: Rate) -> None:
    """Adds an HTB class with its queue. One that is there keeps its packets.

    The PM itself lets the burst pass. The class needs a small one too, to make up for late timers.
    """
    ticks = min(max(rate.burst // 4, _MIN_SLACK_NS), _MAX_SLACK_NS) // _NS_A_TICK
    speed = min(rate.bytes_a_second, 2**63)
    spec = struct.pack("xB6xI", _ETHERNET, min(speed, 2**32 - 1))
    options = nl.attribute(_HTB_PARMS, spec, spec, struct.pack("5I", ticks, ticks, _QUANTUM, 0, 0))
    for each in (_HTB_RATE64, _HTB_CEIL64):
        options += nl.attribute(each, struct.pack("Q", speed))
    netlink.ask(nl.NEW_CLASS, _request(link, class_id, HANDLE, "htb", options), flags=nl.CREATE)
    netlink.ask(
        nl.NEW_QDISC, _request(link, 0, class_id, "pfifo", nl.u32(_NO_LIMIT)), flags=nl.CREATE
    )


def delete_class(netlink: nl.Netlink, link: Link, class_id: int) -> None:
    """Deletes a class with its packets. Someone else may have deleted it, or the whole device."""
    with contextlib.suppress(OSError):
        netlink.ask(nl.DEL_CLASS, nl.TC.pack(0, link.index, class_id, 0, 0))


def _request(link: Link, handle: int, parent: int, kind: str, options: bytes) -> bytes:
    header = nl.TC.pack(0, link.index, handle, parent, 0)
    return header + nl.attribute(_KIND, kind.encode(), b"\0") + nl.attribute(_OPTIONS, options)
