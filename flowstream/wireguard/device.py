"""Makes and configures WireGuard devices: the kernel's, or else those of wireguard-go.

`wg` configures both kinds. wireguard-go ends by itself when its device is deleted.
"""

import base64
import errno
import re
import socket
import time
from ipaddress import IPv4Address
from typing import NamedTuple

from flowsig.pipeline.errors import Refusal
from flowsig.text import address_and_port
from flowstream.host import netlink as nl
from flowstream.host.commands import run, start_daemon
from flowstream.host.network import (
    IFLA_IFNAME,
    IFLA_LINKINFO,
    IFLA_MTU,
    INFO_KIND,
    UP,
    Link,
    Network,
)
from flowstream.host.tunnel_device import keep_without_address

IMPLEMENTATIONS = {"wireguard": "the kernel's WireGuard", "tun": "wireguard-go"}
"""By the kind of device."""
KEEPALIVE_SECONDS = 25

_NAME = re.compile("flowsig-[0-9a-f]{7}")
_MTU = 9200
"""The programs keep to the path's MTU. What they let pass in spite of it goes in fragments."""
_IFLA_TXQLEN, _QUEUE_LENGTH = 13, 4096
_PORT_SECONDS = 1.0
_UNIT_PROPERTIES = (
    "CapabilityBoundingSet=CAP_NET_ADMIN",
    "RuntimeDirectory=wireguard",
    "RuntimeDirectoryPreserve=yes",
)


class Remote(NamedTuple):
    """Where a peer listens."""

    address: str
    port: int

    def __str__(self) -> str:
        return f"{self.address} port {self.port}"


class Status(NamedTuple):
    """What a device says of itself."""

    public_key: str
    port: int
    handshakes: dict[str, int]
    """For each peer's key, the time of its last handshake, or 0."""


def name_of(public_key: str) -> str:
    """Names a key's device. wireguard-go needs names that no other network namespace has."""
    return f"flowsig-{_tag(public_key):07x}"


def inner_address(public_key: str) -> IPv4Address:
    """Returns the address that stands for a key inside WireGuard. No host ever has it."""
    return IPv4Address(0xF000_0000 | _tag(public_key))


def _tag(public_key: str) -> int:
    return int.from_bytes(base64.b64decode(public_key)[:4]) >> 4


def is_ours(link: Link | None) -> bool:
    return link is not None and link.kind in IMPLEMENTATIONS and bool(_NAME.fullmatch(link.name))


def new_key_pair() -> tuple[str, str]:
    """Returns a private key and its public key."""
    private = run("wg", "genkey").strip()
    return private, run("wg", "pubkey", given=private).strip()


def is_free(port: int) -> bool:
    """Whether WireGuard could listen on this UDP port."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
    return True


def make(network: Network, name: str, port: int) -> Link:
    """Makes a device, which is down and has no key yet."""
    # The wireguard-go of an earlier device of this name lets go of its port last.
    deadline = time.monotonic() + _PORT_SECONDS
    while not is_free(port):
        if time.monotonic() > deadline:
            raise Refusal(
                f"UDP port {port}, for WireGuard, is taken (see `ss -ulpn sport = :{port}`)"
            )
        time.sleep(0.005)
    if not make_in_kernel(network, name):
        _start_wireguard_go(name)
    network.read()
    if name not in network.links:
        raise Refusal(f"wireguard-go has not made the device {name}")
    return network.links[name]


def make_in_kernel(network: Network, name: str) -> bool:
    """Makes a device of the kernel's WireGuard, or returns False if the kernel has none."""
    try:
        network.netlink.ask(
            nl.NEW_LINK,
            nl.LINK.pack(0, 0, 0, 0, 0),
            nl.attribute(IFLA_IFNAME, name.encode(), b"\0"),
            nl.attribute(IFLA_LINKINFO, nl.attribute(INFO_KIND, b"wireguard")),
            flags=nl.CREATE | nl.EXCLUSIVE,
        )
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise Refusal(f"cannot make the WireGuard device {name}: {error.strerror}") from None
        return False
    return True


def _start_wireguard_go(name: str) -> None:
    try:
        start_daemon(("wireguard-go", name), f"Flowsig's WireGuard device {name}", _UNIT_PROPERTIES)
    except Refusal as error:
        raise Refusal(f"the kernel has no WireGuard, and {error}") from None


def bring_up(network: Network, link: Link) -> None:
    keep_without_address(network, link)
    network.netlink.ask(
        nl.NEW_LINK,
        nl.LINK.pack(0, 0, link.index, UP, UP),
        nl.attribute(IFLA_MTU, nl.u32(_MTU)),
        nl.attribute(_IFLA_TXQLEN, nl.u32(_QUEUE_LENGTH)),
    )
    network.read()


def remove(network: Network, link: Link) -> None:
    try:
        network.netlink.ask(nl.DEL_LINK, nl.LINK.pack(0, 0, link.index, 0, 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
    network.links.pop(link.name, None)


def remove_all(network: Network) -> None:
    for link in list(filter(is_ours, network.links.values())):
        remove(network, link)


def status(name: str) -> Status:
    own, *peers = (line.split("\t") for line in run("wg", "show", name, "dump").splitlines())
    return Status(own[1], int(own[2]), {each[0]: int(each[4]) for each in peers})


def set_key(name: str, private_key: str, port: int) -> None:
    run("wg", "set", name, "listen-port", str(port), "private-key", "/dev/stdin", given=private_key)


def add_peer(name: str, key: str, remote: Remote) -> None:
    """Adds a peer, or moves it. For a new one, the keepalive starts a handshake at once."""
    run(
        *("wg", "set", name, "peer", key, "endpoint", address_and_port(*remote)),
        *("allowed-ips", f"{inner_address(key)}/32"),
        *("persistent-keepalive", str(KEEPALIVE_SECONDS)),
    )


def remove_peer(name: str, key: str) -> None:
    run("wg", "set", name, "peer", key, "remove")
