"""Links, addresses and routes, read once and again only when the kernel tells of a change."""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_address
from socket import AF_INET, AF_INET6
from typing import NamedTuple

from flowsig.pipeline.plan import IpAddress as IpAddress
from flowsig.text import quoted, suggestion
from flowstream.host import ipsec
from flowstream.host import netlink as nl
from flowstream.host.local_routes import LOCAL_TABLE, LocalRoutes

UP, PROMISCUOUS, LOWER_UP = 0x1, 0x100, 0x10000
IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_LINKINFO, IFLA_XDP = 1, 3, 4, 18, 43
INFO_KIND, INFO_DATA = 1, 2
VXLAN_PORT = 15

SHARING_KINDS = ("macvlan", "ipvlan")
"""A device of these kinds takes some of the frames that come by the NIC below it."""
TAP_KINDS = ("macvtap", "ipvtap")
"""These take frames in the same way for a guest, or for the host while the guest is not there."""

_ETHERNET, _NO_HARDWARE = 1, 0xFFFE
_IFLA_LINK, _IFLA_LINK_NETNSID = 5, 37
_VLAN_ID, _XDP_PROGRAM = 1, 4
_PORT_ATTRIBUTES = {"vxlan": VXLAN_PORT, "geneve": 5}
_ADDRESS = struct.Struct("4BI")
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_METRICS, _RTAX_MTU = 1, 2, 4, 8, 2
_UNICAST = 1
_RULE_IIFNAME, _RULE_OIFNAME = 3, 17
_AF_SPEC, _INET_CONF, _INET6_CONF, _FORCE_FORWARDING = 26, 1, 2, 59
_PATH_MTU = {4: (socket.IPPROTO_IP, 14), 6: (socket.IPPROTO_IPV6, 24)}
_STATUS_SECONDS = 1.0
_FAMILIES = {4: AF_INET, 6: AF_INET6}
_ROUTE_GROUPS = (7, 11)
# Links; and the addresses, rules and switches of IPv4 and of IPv6.
_GROUPS = (1, 5, 8, 9, 19, 24, 25, *_ROUTE_GROUPS)


@dataclass(slots=True)
class Link:
    """A network device, as the kernel last described it."""

    name: str
    index: int
    flags: int
    mtu: int
    is_ethernet: bool
    kind: str = ""
    mac: bytes = b""
    udp_port: int = 0
    xdp_program: int = 0
    vlan: tuple[int, int] | None = None
    """For a VLAN device, its parent's index and its VLAN id."""
    forwards: tuple[int, ...] = ()
    """The IP versions that the host forwards from it."""
    lower: int = 0
    """The index of the device that it is stacked on, if that is in this namespace."""
    addresses: list[IpAddress] = field(default_factory=list)
    is_bare: bool = False
    """Its packets start with their IP header, as those of WireGuard and of a TUN do."""
    is_without_lro: bool = False
    """LRO was found or switched off. A change of offloads is an event, which makes a new Link."""


class Carrier(NamedTuple):
    """The WireGuard device that carries an encrypted tunnel, and the tunnel's addresses in it."""

    device: str
    address: IpAddress
    peer: IpAddress


@dataclass(frozen=True)
class Endpoint:
    """The NIC and address that an interface needs of the host, and the far end of its tunnel."""

    nic: str
    address: IpAddress
    peer: IpAddress | None
    carrier: Carrier | None = None

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.nic, self.carrier.device) if self.carrier else (self.nic,)

    @cached_property
    def _hash(self) -> int:
        return hash((self.nic, self.address, self.peer, self.carrier))

    def __hash__(self) -> int:
        # That of an address is slow, and a set-up asks for it many times.
        return self._hash


class EndpointStatus(NamedTuple):
    """Whether the host can serve an Endpoint.

    What is `missing` refuses a set-up, while an `outage` only degrades the service.
    """

    missing: str = ""
    outage: str = ""
    route_mtu: int = 0
    needs_stack: str = ""
    """Why its tunnel's packets must all pass the host's IP stack, if they must."""


class Network:
    """The cached state of the host's network. `catch_up` applies the kernel's events to it."""

    def __init__(self, tunnel_port: int = 0) -> None:
        self._tunnel_port = tunnel_port
        self._events = nl.Netlink(_GROUPS)
        self._events.ignore_routes_outside(LOCAL_TABLE)
        # Of the other routes it matters only that some changed, so few events need to fit.
        self._route_events = nl.Netlink(_ROUTE_GROUPS)
        self._route_events.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
        self._ipsec = ipsec.Policies()
        self._readable = select.epoll()
        for each in filter(None, (self._events, self._ipsec.events)):
            self._readable.register(each.socket, select.EPOLLIN)
        self.netlink = nl.Netlink()
        self._local_routes = LocalRoutes(self.netlink)
        self.links: dict[str, Link] = {}
        self.uppers: list[tuple[Link, list[Link]]] = []
        """Each macvlan and ipvlan device, with those whose frames it shares, the nearest first."""
        self.own_prefixes: set[tuple[IpAddress, int]] = set()
        self._statuses: dict[Endpoint, EndpointStatus] = {}
        self._statuses_due = 0.0
        self._sources: dict[tuple[int, int], IpAddress | None] = {}
        self.ruled_in: set[str] = set()
        self.ruled_out: set[str] = set()
        """The devices that IPv4's routing rules name with `iif`, and with `oif`."""
        self.ruled_in6: set[str] = set()
        self.ruled_out6: set[str] = set()
        self.read()

    def fileno(self) -> int:
        """Returns a descriptor that is readable when `catch_up` has something to do."""
        return self._readable.fileno()

    def catch_up(self) -> bool:
        """Reads the pending events, and returns whether more than routes has changed."""
        if self._route_events.events() != []:
            self._statuses.clear()
        if not self._readable.poll(0):
            return False
        events = self._events.events()
        if not self._ipsec.catch_up() and events == []:
            return False
        if events is None:
            self._local_routes.read()
        else:
            self._local_routes.follow(events)
        self.read()
        return True

    def forget_old_statuses(self) -> None:
        """Expires the cache. No event tells of a path's MTU, which ICMP or IPsec may lower."""
        if time.monotonic() > self._statuses_due:
            self._statuses_due = time.monotonic() + _STATUS_SECONDS
            self._statuses.clear()

    def read(self) -> None:
        dumped = self.netlink.dump(nl.GET_LINK, nl.LINK.pack(0, 0, 0, 0, 0))
        by_index = {link.index: link for link in map(_link, dumped)}
        own = set()
        for message in self.netlink.dump(nl.GET_ADDRESS, bytes(_ADDRESS.size)):
            family, *_, index = _ADDRESS.unpack_from(message)
            found = nl.attributes(message, _ADDRESS.size)
            if family in _FAMILIES.values() and index in by_index:
                address = ip_address(found.get(_IFA_LOCAL) or found[_IFA_ADDRESS])
                by_index[index].addresses.append(address)
                own.add((address, address.max_prefixlen))
        self.links = {link.name: link for link in by_index.values()}
        sharing = (each for each in by_index.values() if each.kind in SHARING_KINDS + TAP_KINDS)
        self.uppers = [(each, list(_shared_with(each, by_index))) for each in sharing]
        self.own_prefixes = own | self._local_routes.prefixes()
        self._read_rules()
        self._sources.clear()
        self._statuses.clear()

    def status(self, endpoint: Endpoint) -> EndpointStatus:
        if endpoint not in self._statuses:
            self._statuses[endpoint] = self._examine(endpoint)
        return self._statuses[endpoint]

    def error_source(self, link: Link, version: int) -> IpAddress | None:
        """Returns an address for the device's ICMP errors: its own, or else any of the host's."""
        if (key := (link.index, version)) not in self._sources:
            addresses = (each for at in (link, *self.links.values()) for each in at.addresses)
            usable = (each for each in addresses if each.version == version and _is_routed(each))
            self._sources[key] = next(usable, None)
        return self._sources[key]

    def set_flag(self, link: Link, flag: int, wanted: bool) -> None:
        self.netlink.ask(nl.NEW_LINK, nl.LINK.pack(0, 0, link.index, flag * wanted, flag))
        link.flags = link.flags & ~flag | flag * wanted

    def close(self) -> None:
        self._readable.close()
        self._ipsec.close()
        self._events.close()
        self._route_events.close()
        self.netlink.close()

    def _read_rules(self) -> None:
        self.ruled_in, self.ruled_out = self._ruled_devices(AF_INET)
        self.ruled_in6, self.ruled_out6 = self._ruled_devices(AF_INET6)

    def _ruled_devices(self, family: int) -> tuple[set[str], set[str]]:
        rules = []
        # A kernel may be built without rules.
        with contextlib.suppress(OSError):
            messages = self.netlink.dump(nl.GET_RULE, nl.RULE.pack(family, 0, 0, 0, 0, 0, 0))
            rules = [nl.attributes(each, nl.RULE.size) for each in messages]
        names_in, names_out = (
            {nl.text(rule[kind]) for rule in rules if kind in rule}
            for kind in (_RULE_IIFNAME, _RULE_OIFNAME)
        )
        return names_in, names_out

    def _examine(self, endpoint: Endpoint) -> EndpointStatus:
        nic, address, peer = endpoint.nic, endpoint.address, endpoint.peer
        link = self.links.get(nic)
        if link is None:
            return EndpointStatus(f"there is no NIC {quoted(nic)}{suggestion(nic, self.links)}")
        if not (link.is_ethernet or link.is_bare) and peer is None:
            kinds = "an Ethernet device, a TUN or a WireGuard device"
            return EndpointStatus(f"{nic} is not {kinds}, so it can carry only a tunnel")
        outage = ""
        if not link.flags & LOWER_UP:
            outage = f"{nic} has no carrier" if link.flags & UP else f"{nic} is down"
        needs_no_address = address.is_unspecified and peer is None
        if address not in link.addresses and not needs_no_address:
            owners = [each.name for each in self.links.values() if address in each.addresses]
            has = ", ".join(map(str, link.addresses[:8])) or "no address"
            hint = f"it is on {owners[0]}" if owners else f"{nic} has {has}"
            return EndpointStatus(f"the address {address} is not on {nic}: {hint}", outage)
        if peer is None:
            return EndpointStatus(outage=outage)
        status = self._route(link, address, peer)
        needs_stack = status.missing or self._need_of_stack(link, address, peer)
        return status._replace(outage=outage, needs_stack=needs_stack)

    def _need_of_stack(self, link: Link, address: IpAddress, peer: IpAddress) -> str:
        if self._ipsec.cover(address, peer):
            return f"an IPsec policy covers the tunnel to {peer}"
        if not link.is_ethernet:
            return f"{link.name} is not an Ethernet device"
        rules = (self.ruled_in, self.ruled_out)
        ruled_in, ruled_out = rules if peer.version == 4 else (self.ruled_in6, self.ruled_out6)
        if "lo" in ruled_in or link.name in ruled_out:
            return (
                f"a routing rule with `iif lo` or `oif {link.name}` may choose the tunnel's route"
            )
        return ""

    def _route(self, link: Link, source: IpAddress, peer: IpAddress) -> EndpointStatus:
        bits = peer.max_prefixlen
        header = nl.ROUTE.pack(_FAMILIES[peer.version], bits, bits, 0, 0, 0, 0, 0, 0)
        ends = nl.attribute(_RTA_DST, peer.packed) + nl.attribute(_RTA_SRC, source.packed)
        try:
            (route,) = self.netlink.ask(nl.GET_ROUTE, header, ends)
        except OSError as error:
            cause = f"no route from {source} to the tunnel's peer {peer}: {error.strerror}"
            return EndpointStatus(cause)
        found = nl.attributes(route, nl.ROUTE.size)
        if nl.ROUTE.unpack_from(route)[7] != _UNICAST:
            return EndpointStatus(f"the tunnel's peer {peer} is not the address of another host")
        index = nl.number(found[_RTA_OIF])
        if index != link.index:
            other = next((each.name for each in self.links.values() if each.index == index), index)
            cause = f"the route to the tunnel's peer {peer} leaves by {other}, not {link.name}"
            return EndpointStatus(cause)
        metrics = nl.attributes(found.get(_RTA_METRICS, b""))
        path_mtu = self._path_mtu(source, peer)
        mtus = (nl.number(metrics.get(_RTAX_MTU, b"")), path_mtu * (path_mtu < link.mtu))
        return EndpointStatus(route_mtu=min(filter(None, mtus), default=0))

    def _path_mtu(self, source: IpAddress, peer: IpAddress) -> int:
        """Asks a socket, whose MTU allows for IPsec, unlike the route's. Nothing is sent."""
        try:
            with socket.socket(_FAMILIES[peer.version], socket.SOCK_DGRAM) as probe:
                probe.setblocking(False)
                probe.bind((str(source), 0))
                probe.connect((str(peer), self._tunnel_port))
                return probe.getsockopt(*_PATH_MTU[peer.version])
        except OSError:
            return 0


def _is_routed(address: IpAddress) -> bool:
    return not (address.is_link_local or address.is_loopback or address.is_multicast)


def _shared_with(link: Link, by_index: dict[int, Link]) -> Iterator[Link]:
    while link.kind in SHARING_KINDS + TAP_KINDS and link.lower in by_index:
        link = by_index[link.lower]
        yield link


def _forwarded_versions(families: dict[int, bytes]) -> tuple[int, ...]:
    """Each family has an array of its switches, and the first of them is for forwarding."""
    four = nl.attributes(families.get(AF_INET, b"")).get(_INET_CONF, b"")
    six = nl.attributes(families.get(AF_INET6, b"")).get(_INET6_CONF, b"")
    forced = six[4 * _FORCE_FORWARDING :][:4]
    return (4,) * any(four[:4]) + (6,) * any(six[:4] + forced)


def _link(message: bytes) -> Link:
    _, hardware, index, flags, _ = nl.LINK.unpack_from(message)
    found = nl.attributes(message, nl.LINK.size)
    info = nl.attributes(found.get(IFLA_LINKINFO, b""))
    name, mtu = nl.text(found[IFLA_IFNAME]), nl.number(found[IFLA_MTU])
    link = Link(name, index, flags, mtu, hardware == _ETHERNET, nl.text(info.get(INFO_KIND, b"")))
    link.is_bare = hardware == _NO_HARDWARE
    link.mac = found.get(IFLA_ADDRESS, b"")
    link.xdp_program = nl.number(nl.attributes(found.get(IFLA_XDP, b"")).get(_XDP_PROGRAM, b""))
    link.forwards = _forwarded_versions(nl.attributes(found.get(_AF_SPEC, b"")))
    details = nl.attributes(info.get(INFO_DATA, b""))
    if link.kind in ("vlan", *SHARING_KINDS, *TAP_KINDS) and _IFLA_LINK_NETNSID not in found:
        link.lower = nl.number(found.get(_IFLA_LINK, b""))
    if link.kind in _PORT_ATTRIBUTES:
        link.udp_port = int.from_bytes(details.get(_PORT_ATTRIBUTES[link.kind], b""))
    elif link.kind == "vlan" and link.lower:
        link.vlan = (link.lower, nl.number(details[_VLAN_ID]))
    return link
