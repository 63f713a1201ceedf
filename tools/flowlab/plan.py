"""Works out nodes, segments, addresses and routes from FPRs, without changing the machine."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface, ip_network
from itertools import pairwise, product
from typing import NamedTuple

from flowlab import bgp, variants
from flowlab.record import BadInput, LabNode, Nic, Route
from flowsig.fpr.actions import INNER_TUNNELS
from flowsig.fpr.standby import outer_sides
from flowsig.fpr.traffic import actions_at
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import ActionKind, Direction, Fpr, Fpro, Interface, Platform
from flowsig.pm.module import Module, PmError

CONTROL_NIC = "ctl0"
CLIENT = ("198.18.0.2/16", "fd00:18::2/64")
SERVER = ("198.19.0.2/16", "fd00:19::2/64")
_OWN_RANGES = {4: ip_network("100.127.0.0/16"), 6: ip_network("fd00:1ab::/112")}
_EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}
_LABEL = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,19}")
_NIC_NAME = re.compile(r"(?!(lo|all|default|\.|\.\.)\Z)[A-Za-z0-9_.@+=,-]{1,15}")

HostAddress = IPv4Interface | IPv6Interface


class Plan(NamedTuple):
    nodes: dict[str, LabNode]
    operator: LabNode
    notes: list[str]
    """These tell the user which parts of the file the lab leaves out."""


class _End(NamedTuple):
    node: LabNode
    nic: str
    address: str
    """It is empty if the file gives no address that a NIC can have."""
    floating: tuple[str, ...] = ()
    announces: bool = False


class _EdgeHost(NamedTuple):
    node: LabNode
    addresses: dict[int, HostAddress]


def _version(address: str) -> int:
    return 6 if ":" in address else 4


def _usable(address: str) -> bool:
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    special = parsed.is_unspecified or parsed.is_loopback or parsed.is_multicast
    return not special and address != "255.255.255.255" and "%" not in address


def host_addresses(defaults: Sequence[str], given: Sequence[str]) -> dict[int, HostAddress]:
    """Returns a host's address for each IP version.

    Platforms route its whole prefix to the host.
    """
    chosen: dict[int, HostAddress] = {}
    for text in (*defaults, *(word.strip() for each in given for word in each.split(","))):
        try:
            address = ip_interface(text)
        except ValueError:
            raise BadInput(f"{text!r} is not an IP address") from None
        if "%" in text or not _usable(str(address.ip)):
            raise BadInput(f"{text} cannot be a host's address")
        chosen[address.version] = address
    return chosen


def plan(
    fprs: Sequence[Fpr], client: dict[int, HostAddress], server: dict[int, HostAddress]
) -> Plan:
    return _Planner([each for fpr in fprs for each in variants.of(fpr)], client, server).plan()


def _open_interfaces(fpro: Fpro, direction: Direction) -> list[Interface]:
    """Returns the interfaces of this direction that are not the end of a tunnel."""
    taken = {action.interface for action in fpro.actions if action.kind in INNER_TUNNELS}
    return [
        each for each in fpro.interfaces if each.direction is direction and each.name not in taken
    ]


def _has_gap_after(fpr: Fpr, position: int) -> bool:
    inside = 0 <= position < len(fpr.fpros) - 1
    return inside and not fpr.fpros[position].actions_of(ActionKind.TUN_DOWNSTREAM)


def _modules(fpro: Fpro) -> Iterator[Module]:
    for pm in fpro.pms:
        # A PM that cannot run is refused later, when the file is sent.
        with suppress(PmError):
            if not catalogue.is_plain(pm):
                yield catalogue.configure(pm)


def _allow(node: LabNode, key: str, word: str) -> None:
    if word not in node.flowstream_keys.setdefault(key, []):
        node.flowstream_keys[key].append(word)


class _Planner:
    def __init__(
        self, fprs: Sequence[Fpr], client: dict[int, HostAddress], server: dict[int, HostAddress]
    ) -> None:
        self._fprs = fprs
        self._nodes: dict[str, LabNode] = {}
        self._notes: list[str] = []
        self._nics: list[Nic] = []
        self._owners: dict[str, _End] = {}
        """The interface that has each address that the file gives."""
        fpros = [fpro for fpr in fprs for fpro in fpr.fpros]
        for fpro in fpros:
            self._add_platform(fpro.platform)
        self._platforms = dict(self._nodes)
        self._operator = self._add_host("operator")
        self._client = _EdgeHost(self._add_host("client"), client)
        self._server = _EdgeHost(self._add_host("server"), server)

        taken = {fpro.platform.address for fpro in fpros}
        taken |= {each.address for fpro in fpros for each in fpro.interfaces}
        for option, addresses in (("--client", client), ("--server", server)):
            for address in (str(each.ip) for each in addresses.values()):
                if address in taken:
                    raise BadInput(f"{address} is in use; give another address with {option}")
                taken.add(address)
        taken |= {action.address for fpro in fpros for action in fpro.actions}
        self._free: dict[int, Iterator[str]] = {
            version: (str(each) for each in network.hosts() if str(each) not in taken)
            for version, network in _OWN_RANGES.items()
        }
        for fpro in fpros:
            for interface in fpro.interfaces:
                self._add_interface(fpro, interface)

    def plan(self) -> Plan:
        for node in self._platforms.values():
            for name in [each for each in node.nics if each not in node.wire_nics]:
                for version in _OWN_RANGES:
                    self._address_on(node, name, version)
        for fpr in self._fprs:
            self._add_tunnels(fpr)
            self._add_siblings(fpr)
        for fpr in self._fprs:
            self._add_edges(fpr)
        for fpr in self._fprs:
            self._add_what_pms_need(fpr)
        # This comes last, so that a tunnel between control addresses still uses its own NIC.
        self._add_control_network()
        for node in self._nodes.values():
            node.routes = list(dict.fromkeys(node.routes))
        return Plan(self._nodes, self._operator, list(dict.fromkeys(self._notes)))

    # Nodes and their NICs

    def _add_node(self, name: str, address: str = "", port: int = 0) -> LabNode:
        label = name if _LABEL.fullmatch(name) else f"node+{len(self._nodes)}"
        self._nodes[name] = LabNode(label, address, port)
        return self._nodes[name]

    def _add_host(self, name: str) -> LabNode:
        while name in self._nodes:
            self._notes.append(f"a platform is called {name}, so the lab's own is {name}-host")
            name += "-host"
        return self._add_node(name)

    def _add_platform(self, platform: Platform) -> None:
        name, address, port = platform.name, platform.address, platform.port
        if known := self._nodes.get(name):
            if (known.address, known.port) != (address, port):
                self._notes.append(f"{name} stays at {known.address} port {known.port}")
            return
        for other, node in self._nodes.items():
            if node.address == address:
                self._notes.append(f"{name} is left out: {address} is the address of {other}")
                return
        if _usable(address) or (not self._nodes and ip_address(address).is_loopback):
            self._add_node(name, address, port)
        else:
            self._notes.append(f"{name} is left out: no other host could reach {address}")

    def _add_interface(self, fpro: Fpro, interface: Interface) -> None:
        if not _NIC_NAME.fullmatch(interface.nic):
            self._notes.append(f"{interface.name} is left out: no NIC can be {interface.nic!r}")
        for end in self._ends(fpro, [interface]):
            self._assign(end)
            if end.address:
                self._owners.setdefault(end.address, end)
            if interface.is_wire and end.nic not in end.node.wire_nics:
                end.node.wire_nics.append(end.nic)

    def _ends(self, fpro: Fpro, interfaces: Sequence[Interface]) -> list[_End]:
        """Returns these interfaces as ends of links, except those that the lab leaves out."""
        node = self._platforms.get(fpro.platform.name)
        return [
            _End(
                node,
                each.nic,
                each.address if _usable(each.address) else "",
                tuple(e.address for e in actions_at(fpro, ActionKind.FLOATING, each.name)),
                bool(actions_at(fpro, ActionKind.ANNOUNCE, each.name)),
            )
            for each in interfaces
            if node is not None and _NIC_NAME.fullmatch(each.nic)
        ]

    def _assign(self, end: _End) -> Nic:
        if end.nic not in end.node.nics:
            number = len(self._nics) + 1
            end.node.nics[end.nic] = Nic(number, segment=number)
            self._nics.append(end.node.nics[end.nic])
        nic = end.node.nics[end.nic]
        if end.address and end.address not in nic.addresses:
            nic.addresses.append(end.address)
        return nic

    def _address_on(self, node: LabNode, nic: str, version: int, wanted: str = "") -> str:
        """Returns a NIC's address of this IP version, adding one if it has none."""
        addresses = self._assign(_End(node, nic, "")).addresses
        for address in (wanted, *addresses):
            if address and _version(address) == version:
                return address
        addresses.append(next(self._free[version]))
        return addresses[-1]

    # Links

    def _join(self, first: Nic, second: Nic) -> None:
        kept, merged = sorted((first.segment, second.segment))
        for nic in self._nics:
            if nic.segment == merged:
                nic.segment = kept

    def _route(self, end: _End, neighbour: str) -> None:
        source = self._address_on(end.node, end.nic, _version(neighbour), end.address)
        if (route := Route(neighbour, end.nic, source)) not in end.node.routes:
            end.node.routes.append(route)

    def _link(self, first: _End, second: _End) -> None:
        self._join(self._assign(first), self._assign(second))
        for near, far in ((first, second), (second, first)):
            if far.address and far.node is not near.node:
                self._route(near, far.address)

    def _add_tunnels(self, fpr: Fpr) -> None:
        for before, after in pairwise(fpr.fpros):
            pairs = [
                ([before.interface(action.interface)], [after.interface(action.other_interface)])
                for action in before.actions_of(ActionKind.TUN_DOWNSTREAM)
            ]
            # Across a gap, a routing helper may choose any egress and any ingress.
            gap = (
                _open_interfaces(before, Direction.EGRESS),
                _open_interfaces(after, Direction.INGRESS),
            )
            for leaving, arriving in pairs or [gap]:
                for near, far in product(self._ends(before, leaving), self._ends(after, arriving)):
                    self._link(near, far)

    def _add_siblings(self, fpr: Fpr) -> None:
        """Puts the outer interfaces of an end's replicas on one segment."""
        for position, fpro in enumerate(fpr.fpros):
            others = (each.fpro for each in fpr.standbys if each.replaces == fpro.platform.name)
            for other, side in product(others, outer_sides(fpr, position)):
                own, theirs = (self._ends(e, _open_interfaces(e, side)) for e in (fpro, other))
                for near, far in zip(own, theirs, strict=False):
                    self._link(near, far)

    def _add_edges(self, fpr: Fpr) -> None:
        wire = any(each.is_wire for each in _open_interfaces(fpr.fpros[0], Direction.INGRESS))
        redirects = [
            action.address for fpro in fpr.fpros for action in fpro.actions_of(ActionKind.REDIRECT)
        ]
        for position, fpro in enumerate(fpr.fpros):
            if not _has_gap_after(fpr, position - 1):
                for end in self._ends(fpro, _open_interfaces(fpro, Direction.INGRESS)):
                    self._attach(self._client, end, self._server if wire else None)
        for position, fpro in reversed(list(enumerate(fpr.fpros))):
            if not _has_gap_after(fpr, position):
                for egress in self._main_egress_first(fpro):
                    forwards = fpro.actions_of(ActionKind.FORWARD) + fpro.actions_of(
                        ActionKind.CHECK
                    )
                    hops = [each.address for each in forwards if each.interface == egress.name]
                    for end in self._ends(fpro, [egress]):
                        nic = self._attach(self._server, end, self._client if wire else None)
                        for address in filter(_usable, hops + redirects):
                            self._add_neighbour(end, address, nic)

    @staticmethod
    def _main_egress_first(fpro: Fpro) -> list[Interface]:
        detours = {action.other_interface for action in fpro.actions_of(ActionKind.REROUTE)}
        egresses = _open_interfaces(fpro, Direction.EGRESS)
        return sorted(egresses, key=lambda each: each.name in detours)

    def _add_neighbour(self, end: _End, address: str, server_nic: str) -> None:
        """Makes a next hop or a redirect's target reachable.

        The server has it if nobody else does.
        """
        if address in (str(each.ip) for each in self._client.addresses.values()):
            return
        if any(node.address == address for node in self._platforms.values()):
            return
        owner = self._owners.get(address)
        if owner is None:
            self._assign(_End(self._server.node, server_nic, address))
            self._route(end, address)
        elif owner.node is not end.node:
            self._link(end, owner)

    def _attach(self, host: _EdgeHost, end: _End, across_wire: _EdgeHost | None) -> str:
        """Gives the host a NIC on that segment, and returns its name."""
        platform_nic, nics = self._assign(end), host.node.nics
        present = (name for name, nic in nics.items() if nic.segment == platform_nic.segment)
        name = next(present, f"eth{len(nics)}")
        for version, address in host.addresses.items():
            own = _End(host.node, name, str(address.ip))
            self._join(self._assign(own), platform_nic)
            if across_wire is not None:
                gateway = str(across_wire.addresses[version].ip)
            else:
                gateway = self._address_on(end.node, end.nic, version, end.address)
                self._route(end, own.address)
                if address.network.num_addresses > 1:
                    range_ = str(address.network)
                    end.node.routes.append(Route(range_, end.nic, gateway, own.address))
                # Health checks come from this address, also where another one floats.
                self._route(own, gateway)
                gateway = next((e for e in end.floating if _version(e) == version), gateway)
            if end.announces and _version(end.address) == version:
                self._add_bgp_session(own, end)
                continue
            self._route(own, gateway)
            host.node.routes.append(Route(_EVERYWHERE[version], name, own.address, gateway))
        return name

    def _add_bgp_session(self, host: _End, end: _End) -> None:
        """Has the host take its routes from this end, like a router in front of it."""
        peers, nic = self._assign(end).peers, self._assign(host)
        if end.address not in peers:
            router = peers[end.address] = next(self._free[_version(end.address)])
            self._link(host._replace(address=router), end)
            nic.peers[router] = end.address
            host.node.bgp_sources = list(dict.fromkeys([*host.node.bgp_sources, host.address]))
            _allow(end.node, "bgp-as", str(bgp.PLATFORMS_AS))
            _allow(end.node, "bgp-neighbours", f"{end.nic}/{router}/{bgp.ROUTERS_AS}")

    def _add_what_pms_need(self, fpr: Fpr) -> None:
        nodes = [self._platforms.get(fpro.platform.name) for fpro in fpr.fpros]
        for fpro, node in zip(fpr.fpros, nodes, strict=True):
            for module in _modules(fpro) if node else ():
                assert node is not None
                for claim in module.claims:
                    end = nodes[0 if claim.side is Direction.INGRESS else -1] or node
                    _allow(end, "claim-addresses", str(claim.address))
                    if claim.ports is not None:
                        _allow(end, "claim-ports", "{}-{}".format(*claim.ports))
                if module.collector is not None:
                    _allow(node, "collectors", str(module.collector[0]))
                self._add_appliance(node, module)

    def _add_appliance(self, node: LabNode, module: Module) -> None:
        nics = module.appliance
        if nics and all(_NIC_NAME.fullmatch(each) and each not in node.nics for each in nics):
            for number, pair in enumerate(zip(nics[::2], nics[1::2], strict=True), 1):
                appliance = self._add_host(module.pm.name + f"-{number}" * (len(nics) > 2))
                for index, nic in enumerate(pair):
                    self._link(_End(node, nic, ""), _End(appliance, f"eth{index}", ""))
                    _allow(node, "appliance-nics", nic)

    def _add_control_network(self) -> None:
        platforms = list(self._platforms.values())
        if not platforms:
            raise BadInput("; ".join(self._notes))
        if not _usable(platforms[0].address):  # a platform on loopback is run from its own host
            self._operator.lives_with = platforms[0].label
        members = [(node, node.address) for node in platforms if _usable(node.address)]
        members += [] if self._operator.lives_with else [(self._operator, "")]
        versions = sorted({_version(address) for _, address in members if address})
        for node, address in members:
            self._assign(_End(node, CONTROL_NIC, address))
        for version in versions:
            ends = [
                _End(node, CONTROL_NIC, self._address_on(node, CONTROL_NIC, version, address))
                for node, address in members
            ]
            for index, near in enumerate(ends):
                for far in ends[:index]:
                    self._link(near, far)
