"""Keeps the XDP dispatcher on the xdp-nics, and knows what their drivers and routes allow."""

import logging
from collections.abc import Collection
from pathlib import Path

from flowsig.bpf.programs import Program
from flowstream.host import tunnel_device, xdp
from flowstream.host.hooks import Hooks
from flowstream.host.network import Link, Network
from flowstream.programs.enums import XdpEgress

_ROUTES6 = Path("/proc/thread-self/net/ipv6_route")
_FORWARDING6 = Path("/proc/sys/net/ipv6/conf", tunnel_device.DEVICE, "forwarding")
_FROM_ADVERTISEMENT = 0x10000 | 0x40000
_STAND_INS = {"lo", tunnel_device.DEVICE}

log = logging.getLogger(__name__)


class XdpNics:
    def __init__(
        self, network: Network, hooks: Hooks, names: Collection[str], program: Program | None
    ) -> None:
        self._network, self._hooks, self._program = network, hooks, program
        self.without_xdp = dict.fromkeys(names, "")
        """For each of the xdp-nics, the reason why it has no XDP, or "" if it has."""
        self.without_ip6 = ""
        """Why XDP cannot look IPv6 routes up, or ""."""
        self._mute: set[str] = set()
        """Those whose drivers cannot send what XDP redirects to them."""

    def has_xdp(self, name: str) -> bool:
        return self.without_xdp.get(name) == ""

    def follow(self, link: Link) -> None:
        """Attaches the dispatcher to one of the xdp-nics, and takes it off any other device."""
        if link.name not in self.without_xdp:
            self._hooks.put_xdp(link, None)
            return
        cause = self._hooks.put_xdp(link, self._program if link.is_ethernet else None)
        cause = cause if link.is_ethernet else f"{link.name} is not an Ethernet device"
        if cause and cause != self.without_xdp[link.name]:
            log.warning("%s; tc does its work", cause)
        self.without_xdp[link.name] = cause

    def follow_drivers(self) -> set[str]:
        """Asks the drivers again, since no event tells of a change. Returns those that changed."""
        links = filter(None, map(self._network.links.get, self.without_xdp))
        mute = {each.name for each in links if not xdp.can_send(each)}
        changed, self._mute = mute ^ self._mute, mute
        return changed

    def hindrance(self, name: str, asks_routes: bool) -> str:
        """Returns why tc does the work of one of the xdp-nics, or ""."""
        link = self._network.links.get(name)
        if link is None or self.without_xdp[name]:
            return self.without_xdp[name]
        if name in self._mute:
            advice = ": switch GRO on at its other end" * (link.kind == "veth")
            return f"{name} cannot send what XDP redirects to it{advice}"
        if asks_routes and 4 not in link.forwards and self._has_rules_for(name):
            return f"XDP can follow the routing rules for {name} only if that NIC forwards"
        return ""

    def egress(self, link: Link) -> XdpEgress:
        if not self.has_xdp(link.name) or link.name in self._mute:
            return XdpEgress.NEVER
        if 4 in link.forwards or self._has_rules_for(link.name):
            return XdpEgress.BY_OWN_ROUTES
        return XdpEgress.BY_ANY_ROUTE

    def open_ip6_routes(self, device: Link) -> None:
        """Lets XDP look IPv6 routes up as from the tunnel device, where that does no harm."""
        cause = self._obstacle_to_ip6(device) if self.without_xdp else ""
        try:
            if self.without_xdp and not cause and 6 not in device.forwards:
                _FORWARDING6.write_text("1")
                device.forwards += (6,)
        except OSError as error:
            cause = f"cannot switch IPv6 forwarding on for {device.name}: {error.strerror}"
        if cause and cause != self.without_ip6:
            log.warning("routed IPv6 stays in tc: %s", cause)
        self.without_ip6 = cause

    def _obstacle_to_ip6(self, device: Link) -> str:
        network = self._network
        links = filter(None, map(network.links.get, self.without_xdp))
        silent = {each.name for each in links if 6 not in each.forwards}
        if silent and (silent & network.ruled_out6 or _STAND_INS & network.ruled_in6):
            return "XDP can follow the IPv6 routing rules only on NICs that forward IPv6"
        if 6 in device.forwards:
            return ""
        if not _ROUTES6.exists():
            return "the host has no IPv6"
        # Switching forwarding on for any one device makes the kernel drop all such routes.
        flags = (int(line.split()[8], 16) for line in _ROUTES6.read_bytes().splitlines())
        if any(each & _FROM_ADVERTISEMENT for each in flags):
            return "the host has routes from router advertisements, and does not forward IPv6"
        return ""

    def _has_rules_for(self, name: str) -> bool:
        """Whether a look-up as if from the tunnel device may meet other rules than tc's does."""
        network = self._network
        return name in network.ruled_out or bool(network.ruled_in & _STAND_INS)
