"""Keeps the kernel's tables of NICs, addresses and VLANs, and the hooks, in step with the host.

Shares know a NIC by a number of Flowsig's own, so one that is deleted and made again costs two
rows, however many services use it.
"""

import errno
import logging
import struct
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.compiler.ir.types import Table
from flowsig.pipeline.errors import Refusal
from flowsig.runtime.settings import FlowstreamSection
from flowstream.host import ethtool, multicast, queue_device, segmenter, tunnel_device
from flowstream.host.hooks import Hooks
from flowstream.host.netlink import number, text, u32
from flowstream.host.network import (
    PROMISCUOUS,
    SHARING_KINDS,
    UP,
    Endpoint,
    IpAddress,
    Link,
    Network,
)
from flowstream.maps.array_cache import CachedMap
from flowstream.maps.interfaces import Path
from flowstream.maps.pins import Pins
from flowstream.maps.xdp_nics import XdpNics
from flowstream.programs import layout
from flowstream.programs.enums import Encapsulation, Listening, Stage
from flowstream.programs.tunnels import receiving, sending
from flowstream.wireguard import device as wireguard

OWN_DEVICES = (tunnel_device.DEVICE, segmenter.EXIT, *queue_device.ENDS.values())
"""These have other programs than the NICs' dispatcher."""

_WITHOUT_HARDWARE = ("veth", "tun")
"""These kinds pass on unfinished checksums and GSO packets, which an appliance cannot use."""
_USES = {
    Listening.ROUTED: "carries routed services or tunnels",
    Listening.WIRE: "is a WIRE",
    Listening.APPLIANCE: "leads to an appliance",
    Listening.CARRIER: "is Flowsig's own WireGuard device",
}

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Nic:
    """A NIC that shares use, whether or not the host has it now. Users are the shares' numbers."""

    name: str
    number: int
    listening: Listening = Listening.ROUTED
    users: set[int] = field(default_factory=set)
    listeners: set[int] = field(default_factory=set)
    """The users that take traffic from it that is in no tunnel."""
    tunnels: set[int] = field(default_factory=set)
    """The users whose tunnels come in by it."""
    made_promiscuous: bool = False
    fault: str = ""
    listener_key: bytes = b""
    claimed: dict[IpAddress, dict[int, bool]] = field(default_factory=dict)
    """For each user, whether it claims the address whole."""

    def whole_addresses(self) -> list[IpAddress]:
        return [address for address, users in self.claimed.items() if any(users.values())]


class Nics:
    """Numbers the NICs in use, attaches the dispatchers, and follows the host's changes."""

    def __init__(
        self, network: Network, pins: Pins, hooks: Hooks, settings: FlowstreamSection
    ) -> None:
        self._network, self._pins, self._hooks = network, pins, hooks
        self._tunnel_port, self._encapsulation = settings.tunnel_port, settings.encapsulation
        self._listeners = CachedMap(pins[layout.LISTENERS], pins[layout.LISTENER_CACHE])
        self.by_name = {nic.name: nic for nic in pinned_nics(pins[layout.NICS])}
        self.tunnel_fault = ""
        self.xdp = XdpNics(network, hooks, settings.xdp_nics, pins.xdp_dispatcher)
        self._warnings: dict[int, str] = {}
        """The warning, or "", of each device that has this process's dispatcher, by ifindex."""
        self._upper_keys: set[bytes] = set()
        """The keys of LISTENERS for devices that have only another NIC's shares."""
        self.passed_over: dict[str, str] = {}
        """The fault of each NIC whose services get no traffic, because another's come first."""
        self._rows = {each: dict(pins[each].items()) for each in (layout.LOCALS, layout.VLANS)}
        self._pinned_claims = dict(pins[layout.CLAIMS].items())
        self._floating: set[IpAddress] = set()
        self._muted: set[tuple[str, IpAddress]] = set()
        self._claims_lock = threading.Lock()
        for link in network.links.values():
            is_own = link.name in OWN_DEVICES or wireguard.is_ours(link)
            if not is_own and hooks.replace(link, pins.dispatcher_for(link)):
                self._warnings[link.index] = ""
                # At once, since the two dispatchers of one layout hand packets to each other.
                self.xdp.follow(link)
        self.follow_drivers()

    def take(self, name: str, user: int, listens: bool, listening: Listening) -> Nic:
        """Adds a user of the NIC. Nothing is written until `write_if_new`."""
        nic = self.by_name.get(name)
        if nic is None:
            used = {each.number for each in self.by_name.values()}
            free = next((each for each in range(1, layout.MAX_NICS) if each not in used), None)
            if free is None:
                raise Refusal(f"the platform is full: it uses {layout.MAX_NICS - 1} NICs")
            nic = self.by_name[name] = Nic(name, free)
        if nic.users:
            check_use(name, nic.listening, listening)
        nic.listening = listening
        nic.users.add(user)
        if listens:
            nic.listeners.add(user)
        return nic

    def take_for_tunnel(self, endpoint: Endpoint, user: int) -> None:
        """Has the device by which a tunnel's packets come look for them. Its NIC is taken first."""
        if endpoint.carrier is None:
            self.by_name[endpoint.nic].tunnels.add(user)
        else:
            self.take(endpoint.carrier.device, user, False, Listening.CARRIER)

    def path(self, endpoint: Endpoint) -> Path:
        """Says how packets leave by an endpoint whose devices have been taken."""
        status, carrier = self._network.status(endpoint), 0
        encapsulation = Encapsulation.PROGRAM
        if endpoint.peer is None:
            encapsulation = Encapsulation.NONE
        elif endpoint.carrier is not None:
            encapsulation = Encapsulation.CARRIER
            carrier = self.by_name[endpoint.carrier.device].number
        elif self.need_of_device(endpoint):
            encapsulation = Encapsulation.DEVICE
        nic = self.by_name[endpoint.nic].number
        return Path(nic, status.route_mtu, encapsulation, self._tunnel_port, carrier)

    def need_of_device(self, endpoint: Endpoint) -> str:
        """Returns why all packets of a tunnel in the clear pass the kernel's device, or ""."""
        if self._encapsulation == "device":
            return "encapsulation in [flowstream] is device"
        return self._network.status(endpoint).needs_stack

    def release(self, name: str, user: int) -> None:
        if nic := self.by_name.get(name):
            was_last = 1 in (len(nic.listeners), len(nic.tunnels)) or len(nic.users) <= 1
            for users in (nic.users, nic.listeners, nic.tunnels):
                users.discard(user)
            if was_last:
                self._write(nic)

    def is_whole(self, name: str, address: IpAddress, is_adopted: bool) -> bool:
        """Whether a claim is of an address that the host does not have."""
        nic = self.by_name.get(name)
        row = self._pinned_claims.get(_claim(nic, address)) if nic and is_adopted else None
        if row is not None:
            return row[0] != layout.SOME_PORTS
        is_on_host = any(address in each.addresses for each in self._network.links.values())
        return not is_on_host and address not in self._floating

    def set_floating(self, addresses: set[IpAddress]) -> None:
        """Counts these as the host's own in advance, so that a takeover waits for no event."""
        if addresses != self._floating:
            self._floating = addresses
            self._write_locals()

    def answers(self, name: str, address: IpAddress) -> bool:
        """Whether the kernel answers neighbours that ask for the address."""
        row = self._pins[layout.CLAIMS].get(_claim(self.by_name[name], address))
        return row == bytes([layout.ANSWERED])

    def mute(self, name: str, address: IpAddress, is_muted: bool) -> None:
        """Leaves the answers for a claim to another replica, or not. Any thread may call it."""
        with self._claims_lock:
            (self._muted.add if is_muted else self._muted.discard)((name, address))
            nic, table = self.by_name.get(name), self._pins[layout.CLAIMS]
            if nic and any(table.get(key := _claim(nic, address)) or b""):
                table[key] = bytes([layout.MUTED if is_muted else layout.ANSWERED])

    def claim(self, name: str, address: IpAddress, user: int, is_whole: bool) -> None:
        """Adds a user's claim. Nothing is written until `write_claim` and `follow_claims`."""
        users = self.by_name[name].claimed.setdefault(address, {})
        users[user] = is_whole or users.get(user, False)

    def unclaim(self, name: str, address: IpAddress, user: int) -> None:
        nic = self.by_name.get(name)
        if nic and nic.claimed.get(address, {}).pop(user, None) is not None:
            if not nic.claimed[address]:
                del nic.claimed[address]
            self.write_claim(name, address)
            self.follow_claims(name)

    def write_claim(self, name: str, address: IpAddress) -> None:
        nic = self.by_name[name]
        with self._claims_lock:
            if users := nic.claimed.get(address):
                whole = layout.MUTED if (name, address) in self._muted else layout.ANSWERED
                kind = whole if any(users.values()) else layout.SOME_PORTS
                self._pins[layout.CLAIMS][_claim(nic, address)] = bytes([kind])
            else:
                self._pins[layout.CLAIMS].discard(_claim(nic, address))

    def follow_claims(self, name: str) -> None:
        self._write_locals()
        self._write(self.by_name[name])

    def _write_locals(self) -> None:
        claimed = (each for nic in self.by_name.values() for each in nic.whole_addresses())
        kinds: dict[tuple[IpAddress, int], int]
        kinds = {(each, each.max_prefixlen): layout.CLAIMED_LOCAL for each in claimed}
        kinds |= dict.fromkeys(self._network.own_prefixes, layout.OWN_LOCAL)
        kinds |= {(each, each.max_prefixlen): layout.OWN_LOCAL for each in self._floating}
        prefixes = set(kinds)
        self._set_rows(layout.LOCALS, {_local(*each): bytes([kinds[each]]) for each in kinds})
        self._pins[layout.MAYBE_LOCAL][u32(0)] = _sixteens(prefixes)

    def write_if_new(self, nic: Nic) -> str:
        """Writes the NIC's rows if it has its first user or listener. Returns a warning, or ""."""
        if 1 in (len(nic.users), len(nic.listeners), len(nic.tunnels)) or nic.fault:
            self._write(nic)
        return self._warnings.get(number(nic.listener_key), "")

    def _write(self, nic: Nic) -> None:
        """Writes the NIC's rows. The dispatcher stays on an unused NIC, as attaching takes long."""
        self._write_nic(nic)
        self._write_uppers()

    def _write_nic(self, nic: Nic) -> None:
        link = self._network.links.get(nic.name)
        listens = link is not None and (nic.listeners or (nic.tunnels and link.is_ethernet))
        key = u32(link.index) if link and listens else b""
        if nic.listener_key and nic.listener_key != key:
            self._listeners.discard(nic.listener_key)
        nic.listener_key = key
        wants_all_frames = nic.listening != Listening.ROUTED and bool(nic.listeners)
        if link and nic.made_promiscuous and not wants_all_frames:
            self._network.set_flag(link, PROMISCUOUS, False)
        lacks_flag = link is not None and not link.flags & PROMISCUOUS
        nic.made_promiscuous = wants_all_frames and (nic.made_promiscuous or lacks_flag)
        self._pins[layout.NICS][u32(nic.number)] = self._row(nic, link)
        if not nic.users:
            del self.by_name[nic.name]
        if link is not None and nic.users and nic.listening == Listening.CARRIER:
            self._hook_carrier(link)
        elif link is not None:
            multicast.listen_for(self._network.netlink, link, nic.whole_addresses())
        if link is None or not key:
            return
        if wants_all_frames and lacks_flag:
            self._network.set_flag(link, PROMISCUOUS, True)
        if nic.listening == Listening.APPLIANCE and link.kind in _WITHOUT_HARDWARE:
            ethtool.switch(link.name, ethtool.TX_CHECKSUMS, False)
        self._listen(link, nic, self._fallback(link))
        if nic.listeners:
            self._stop_lro(link)

    def _hook_carrier(self, link: Link) -> None:
        if link.index not in self._warnings:
            # What GRO joins would go on as a tunnel's packet, once the program has unpacked it.
            if not receiving.works_in_tc():
                ethtool.switch(link.name, ethtool.GRO, False)
            self._attach(link, self._pins.dispatcher(receiving.from_carrier))
        entry, exit_ = segmenter.make(self._network)
        if exit_.index not in self._warnings:
            self._attach(exit_, self._pins.dispatcher(sending.from_segmenter))
        for end in (each for each in (entry, exit_) if not each.flags & UP):
            self._network.set_flag(end, UP, True)
        self._pins[layout.DEVICES][u32(layout.SEGMENTER)] = u32(entry.index)

    def _attach(self, link: Link, program: Program) -> None:
        if link.index not in self._warnings:
            self._warnings[link.index] = self._hooks.attach(link, program)

    def _stop_lro(self, link: Link) -> None:
        """Turns LRO off, as the kernel does only for a NIC from which the host itself forwards."""
        by_index = {each.index: each for each in self._network.links.values()} if link.lower else {}
        stack = [link]
        while stack[-1].lower in by_index:
            stack.append(by_index[stack[-1].lower])
        for each in reversed(stack):
            try:
                if not each.is_without_lro:
                    ethtool.stop_lro(each.name)
                    each.is_without_lro = True
            except OSError as error:
                if error.errno != errno.ENODEV:
                    log.warning("cannot switch LRO off on %s: %s", each.name, error.strerror)

    def _listen(self, link: Link, nic: Nic, fallback: Nic | None) -> None:
        if fallback is not None:
            self._pins.need([Stage.FROM_LOWER_NIC])
        self._listeners[u32(link.index)] = layout.LISTENER.pack(
            nic=nic.number,
            listening=nic.listening if nic.listeners else Listening.TUNNELS,
            has_xdp=self.xdp.has_xdp(link.name),
            tunnel_port=self._tunnel_port * bool(nic.tunnels),
            lower=number(fallback.listener_key) if fallback else 0,
        )
        self._attach(link, self._pins.dispatcher_for(link))

    def _fallback(self, link: Link) -> Nic | None:
        return next(iter(self._fallbacks(link)), None)

    def _fallbacks(self, link: Link) -> list[Nic]:
        """The NICs whose routed services should also get this device's frames. Only the first does.

        A macvlan takes frames that its NIC's dispatcher let pass, for their MAC address. An ipvlan
        takes only those for its own addresses, so transit traffic never gets there.
        """
        related: list[Link] = []
        for upper, lowers in self._network.uppers:
            if upper is link and link.kind in SHARING_KINDS:
                related = lowers + related
            elif upper.kind == "ipvlan" and lowers and lowers[0] is link:
                related.append(upper)
        nics = filter(None, (self.by_name.get(each.name) for each in related))
        listening = (each for each in nics if each.listener_key and each.listeners)
        return [each for each in listening if each.listening == Listening.ROUTED]

    def _write_uppers(self) -> None:
        earlier, self._upper_keys = self._upper_keys, set()
        stacked = {e.index: e for upper, lowers in self._network.uppers for e in (upper, *lowers)}
        self.passed_over = {}
        for link in stacked.values():
            own, fallbacks = self.by_name.get(link.name), self._fallbacks(link)
            try:
                if own and own.listener_key:
                    self._listen(link, own, fallbacks.pop(0) if fallbacks else None)
                elif fallbacks:
                    self._upper_keys.add(u32(link.index))
                    self._listen(link, fallbacks.pop(0), fallbacks.pop(0) if fallbacks else None)
            except (OSError, Refusal) as error:
                log.warning("cannot attach to %s: %s", link.name, error)
            self.passed_over |= {
                each.name: f"{each.name} gets no transit traffic: other services share {link.name}"
                for each in fallbacks
            }
        own_keys = {each.listener_key for each in self.by_name.values()}
        for key in earlier - self._upper_keys - own_keys:
            self._listeners.discard(key)

    def is_watched(self, link: Link) -> bool:
        """Whether the device has a dispatcher that knows its services."""
        is_listener = self._pins[layout.LISTENERS].get(u32(link.index)) is not None
        return is_listener and link.index in self._warnings

    def follow_host(self) -> None:
        links = self._network.links.values()
        indexes = {link.index for link in links}
        self._warnings = {index: each for index, each in self._warnings.items() if index in indexes}
        self._write_locals()
        for link in links:
            self.xdp.follow(link)
        self.follow_drivers()
        tags = (struct.pack("II", *each.vlan) for each in links if each.vlan)
        self._set_rows(layout.VLANS, dict.fromkeys(tags, b"\1"))
        for nic in list(self.by_name.values()):
            try:
                self._write_nic(nic)
                nic.fault = ""
            except (OSError, Refusal) as error:
                nic.fault = f"cannot attach to {nic.name}: {error}"
                log.warning("%s", nic.fault)
        self._write_uppers()
        wanted = {nic.listener_key for nic in self.by_name.values()} | self._upper_keys
        for key in set(self._pins[layout.LISTENERS]) - wanted:
            self._listeners.discard(key)
        self.mend_tunnel_device()

    def follow_drivers(self) -> None:
        for nic in filter(None, map(self.by_name.get, self.xdp.follow_drivers())):
            if nic.users:
                self._write_nic(nic)

    def mend_tunnel_device(self) -> None:
        try:
            link = tunnel_device.make(self._network, self._tunnel_port)
            self._attach(link, self._pins.tunnel_dispatcher)
            # Switching ip_forward off takes this away.
            if 4 not in link.forwards:
                tunnel_device.let_forward(self._network, link)
            self.xdp.open_ip6_routes(link)
            if not link.flags & UP:
                self._network.set_flag(link, UP, True)
            fault, ifindex = "", link.index
        except Refusal as error:
            fault, ifindex = str(error), 0
        except OSError as error:
            fault, ifindex = f"cannot bring up {tunnel_device.DEVICE}: {error.strerror}", 0
        row = layout.NIC.pack(ifindex=ifindex, has_xdp=not self.xdp.without_ip6)
        self._pins[layout.NICS][u32(layout.TUNNEL_DEVICE)] = row
        if fault and fault != self.tunnel_fault:
            log.warning("there can be no tunnels: %s", fault)
        self.tunnel_fault = fault

    def _set_rows(self, table: Table, rows: dict[bytes, bytes]) -> None:
        for key, value in rows.items() - self._rows[table].items():
            self._pins[table][key] = value
        for key in self._rows[table].keys() - rows.keys():
            self._pins[table].discard(key)
        self._rows[table] = rows

    def _row(self, nic: Nic, link: Link | None) -> bytes:
        if not nic.users:
            return layout.NIC.pack()
        if link is None:
            return layout.NIC.pack(name=nic.name.encode())
        address4 = self._network.error_source(link, 4) or layout.NAMELESS[4]
        address6 = self._network.error_source(link, 6) or layout.NAMELESS[6]
        return layout.NIC.pack(
            address6=address6.packed,
            address4=address4.packed,
            ifindex=link.index,
            mtu=link.mtu,
            made_promiscuous=nic.made_promiscuous,
            name=nic.name.encode(),
            mac=link.mac,
            answers_neighbours=bool(nic.whole_addresses()),
            has_xdp=self.xdp.egress(link),
        )


def pinned_nics(table: Map) -> list[Nic]:
    """Reads the NICs that an earlier process left in the table."""
    rows = ((number(key), layout.NIC.unpack(row)) for key, row in table.items())
    return [
        Nic(text(row["name"]), index, made_promiscuous=bool(row["made_promiscuous"]))
        for index, row in rows
        if text(row["name"])
    ]


def _claim(nic: Nic, address: IpAddress) -> bytes:
    return struct.pack("II", nic.number, address.version) + int(address).to_bytes(16)


def _sixteens(prefixes: Iterable[tuple[IpAddress, int]]) -> bytes:
    bits = 0
    for address, length in prefixes:
        if address.version == 4:
            bits |= (1 << (1 << max(16 - length, 0))) - 1 << (int(address) >> 16)
    return bits.to_bytes(layout.MAYBE_LOCAL.value.size, "little")


def _local(address: IpAddress, length: int) -> bytes:
    """Makes a key of LOCALS. The family is the prefix's first 32 bits, and IPv4 stands last."""
    bits = 32 + 128 - address.max_prefixlen + length
    return struct.pack("II", bits, address.version) + int(address).to_bytes(16)


def check_use(nic: str, present: Listening, wanted: Listening) -> None:
    """Raises Refusal if a NIC that is in use is wanted in another way."""
    if present != wanted:
        raise Refusal(f"{nic} {_USES[present]} already, and a NIC cannot do both")
