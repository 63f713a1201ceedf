"""A domain as a graph, with what is still free in it."""

from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

from flowsig.nslp.broker import Attachment
from flowsig.nslp.model import MAX_REPLICAS
from svcbrokerd.domain import End, Hop, Usage, View

_NOTHING = 1e-6


class Link(NamedTuple):
    """One direction of a link. Both directions share its bandwidth."""

    target: int
    delay: float
    free: float
    name: str
    egress: Attachment
    ingress: Attachment


class Terminal(NamedTuple):
    """A place where a segment can begin or end."""

    platform: int
    attachment: Attachment
    delay: float = 0.0
    free: float = float("inf")
    link: str = ""
    floating: tuple[str, ...] = ()
    siblings: tuple["Terminal", ...] = ()
    """The others with the same floating addresses. Routers may send the traffic to any of them."""

    @property
    def stage(self) -> tuple["Terminal", ...]:
        return self, *self.siblings


class Graph:
    """A domain's platforms and links. A platform's number is its position in `names`."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.names = sorted(view.platforms)
        self.positions = positions = {name: at for at, name in enumerate(self.names)}
        platforms = [view.platforms[name] for name in self.names]
        cycles = view.booked.cycles
        self.free = [
            each.capacity - each.load - cycles.get(each.platform.name, 0.0) for each in platforms
        ]
        for name, granted in view.granted.cycles.items():
            if name in positions:
                self.free[positions[name]] = max(self.free[positions[name]], granted)
        self.widths = {
            _border(name, nic, each.name): each.bandwidth
            for name, platform in view.platforms.items()
            for nic in platform.attachments
            for each in nic.providers
        }
        """The bandwidth of each link and border, by its name."""
        self._gates: dict[End, list[Terminal]] = {}
        self.links: list[list[Link]] = [[] for _ in platforms]
        # A link counts once both of its ends have named each other.
        named: dict[tuple[int, int], list[tuple[Attachment, float, float]]] = {}
        for here, platform in enumerate(platforms):
            for near in platform.attachments:
                for neighbour in near.neighbours:
                    there = positions.get(neighbour.name, here)
                    if there > here:
                        offer = (near, neighbour.delay, neighbour.bandwidth)
                        named.setdefault((there, here), []).append(offer)
                    elif offers := named.get((here, there)):
                        far, delay, width = offers.pop(0)
                        hops = hops_of(self.names[here], near.nic, neighbour.name, far.nic)
                        is_dead = any(each in view.dead_links for each in hops)
                        if (":" in near.address) == (":" in far.address) and not is_dead:
                            name = f"{neighbour.name}/{far.nic}|{self.names[here]}/{near.nic}"
                            self.widths[name] = min(width, neighbour.bandwidth)
                            free = self._free(name)
                            delay = max(delay, neighbour.delay)
                            self.links[here].append(Link(there, delay, free, name, near, far))
                            self.links[there].append(Link(here, delay, free, name, far, near))

    def _free(self, link: str) -> float:
        free = self.widths[link] - self.view.booked.bandwidth.get(link, 0.0)
        return max(free, self.view.granted.bandwidth.get(link, free))

    def terminals(self, end: End) -> list[Terminal]:
        if end not in self._gates:
            self._gates[end] = self._find_gates(end)
        return self._gates[end]

    def _find_gates(self, end: End) -> list[Terminal]:
        view = self.view
        if not end.provider:
            nearest = [
                Terminal(self.positions[name], nic, floating=tuple(sorted(set(nic.floating))))
                for name, nic in _nearest(view, end.prefix)
            ]
            return [each._replace(siblings=_siblings(each, nearest)) for each in nearest]
        found = []
        for position, name in enumerate(self.names):
            for nic in view.platforms[name].attachments:
                for each in nic.providers:
                    if each.name == end.provider:
                        link = _border(name, nic, each.name)
                        found.append(Terminal(position, nic, each.delay, self._free(link), link))
        return found


def hops_of(near: str, egress: str, far: str, ingress: str) -> tuple[Hop, Hop]:
    """Returns a link as each of its ends names it."""
    return (near, egress, far), (far, ingress, near)


def _siblings(own: Terminal, others: list[Terminal]) -> tuple[Terminal, ...]:
    if not own.floating:
        return ()
    alike = {each.platform: each for each in others if each.floating == own.floating}
    return tuple(alike[at] for at in sorted(alike) if at != own.platform)[: MAX_REPLICAS - 1]


def _border(platform: str, nic: Attachment, provider: str) -> str:
    return f"{platform}/{nic.nic}|{provider}"


@lru_cache(1 << 14)
def _network(prefix: str) -> IPv4Network | IPv6Network:
    return ip_network(prefix, strict=False)


def _nearest(view: View, prefix: str) -> list[tuple[str, Attachment]]:
    """The NICs with the longest prefix that covers it."""
    wanted = _network(prefix)
    by_length: dict[int, list[tuple[str, Attachment]]] = {}
    for name, platform in view.platforms.items():
        for nic in platform.attachments:
            for each in map(_network, nic.prefixes):
                if each.prefixlen <= wanted.prefixlen and wanted.network_address in each:
                    by_length.setdefault(each.prefixlen, []).append((name, nic))
    return by_length[max(by_length)] if by_length else []


def owns(view: View, prefix: str) -> bool:
    """Whether some platform of the domain has this prefix behind it."""
    return bool(_nearest(view, prefix))


def utilisation(view: View) -> float:
    """Returns the share of the domain's capacity that is loaded or booked."""
    platforms = view.platforms.items()
    used = sum(each.load + view.booked.cycles.get(name, 0.0) for name, each in platforms)
    capacity = sum(each.capacity for _, each in platforms)
    return min(used / capacity, 1.0) if capacity else 1.0


def plus(one: Usage, other: Usage) -> Usage:
    """Adds two usages."""
    return _combined(one, other, 1)


def minus(one: Usage, other: Usage) -> Usage:
    """Takes one usage from another."""
    return _combined(one, other, -1)


def _combined(one: Usage, other: Usage, sign: int) -> Usage:
    def sums(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
        total = first | {name: first.get(name, 0.0) + sign * each for name, each in second.items()}
        return {name: each for name, each in total.items() if each > _NOTHING}

    return Usage(
        sums(one.cycles, other.cycles),
        sums(one.bandwidth, other.bandwidth),
        sums(one.blocks, other.blocks),
    )
