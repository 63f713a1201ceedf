"""The Network Map Database: where each address is, and what the path between two places is like."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from functools import lru_cache
from ipaddress import ip_network
from typing import NamedTuple

from flowsig.nslp.netpaas import Goal
from svcbrokerd.domain import Infeasible, View
from svcbrokerd.planning.graph import Graph, Link

SLICE = 250e6
"""A tenant's answers see free cycles only in whole slices of this size."""
LOAD_STEPS = 10
"""They see a link's load in tenths. So no series of questions can measure either more finely."""

_MAX_PATHS = 400_000
"""The most paths that are cached, which then take about 50 MB."""
_TIE = 10**9
"""Weighs a goal above the microseconds of delay that break its ties."""

Place = tuple[int, ...]
"""The platforms that an address is behind."""


class Path(NamedTuple):
    delay: float
    hops: int
    load: float
    """The share that is booked of its fullest link."""
    link: Link | None = None
    before: Path | None = None

    def distance(self, goal: Goal) -> int:
        microseconds = round(self.delay * 1000)
        if goal == "delay":
            return microseconds
        return (self.hops if goal == "hops" else round(self.load * 1000)) * _TIE + microseconds

    def links(self) -> Iterator[Link]:
        path = self
        while path.link is not None and path.before is not None:
            yield path.link
            path = path.before


@lru_cache(1 << 14)
def _bits(prefix: str) -> tuple[int, int, int]:
    """Returns a prefix's address width, its length, and its first address."""
    network = ip_network(prefix)
    return network.max_prefixlen, network.prefixlen, int(network.network_address)


class NetworkMap:
    """The domain's addresses and paths.

    Traffic takes the quickest, as NetPaaS changes no routing.
    """

    def __init__(self, view: View, *, for_tenant: bool = False) -> None:
        self.view, self.for_tenant = view, for_tenant
        graph = Graph(view)
        self.names, self.links = graph.names, graph.links
        self.free = [max(each, 0.0) for each in graph.free]
        if for_tenant:
            self.free = [each // SLICE * SLICE for each in self.free]
        self._loads = {link.name: self.load(link) for links in self.links for link in links}
        self._places: dict[tuple[int, int, int], Place] = {}
        for position, name in enumerate(self.names):
            for nic in view.platforms[name].attachments:
                for key in map(_bits, nic.prefixes):
                    self._places[key] = (*self._places.get(key, ()), position)
        self._lengths = sorted({key[:2] for key in self._places}, reverse=True)
        self._trees: dict[Place, dict[int, Path]] = {}

    def load(self, link: Link, more: float = 0.0) -> float:
        booked = self.view.booked.bandwidth.get(link.name, 0.0)
        width = link.free + booked
        share = (booked + more) / width if width > 0 else 1.0
        return math.ceil(round(share * LOAD_STEPS, 6)) / LOAD_STEPS if self.for_tenant else share

    def slots(self, cycles: float) -> list[int]:
        """How many such servers each platform has room for."""
        return [int(each // cycles) for each in self.free]

    def find(self, prefix: str) -> Place:
        """Finds an address's platforms by the longest prefix. Empty if it is not in this domain."""
        width, length, first = _bits(prefix)
        for family, known in self._lengths:
            if family == width and known <= length:
                free = width - known
                if place := self._places.get((width, known, first >> free << free)):
                    return place
        return ()

    def place(self, prefix: str) -> Place:
        if place := self.find(prefix):
            return place
        provider = self.view.provider
        raise Infeasible("end-point", f"no platform of {provider} in service has {prefix}")

    def paths(self, start: Place) -> dict[int, Path]:
        """Returns the path to every platform that can be reached."""
        best = self._trees.get(start)
        if best is None:
            best = dict.fromkeys(start, Path(0.0, 0, 0.0))
            queue = [(0.0, 0, each) for each in start]
            while queue:
                delay, hops, here = heapq.heappop(queue)
                path = best[here]
                if (delay, hops) != path[:2]:
                    continue
                for link in self.links[here]:
                    # Rounded, so that of two paths of one delay the one of fewer hops wins.
                    length = round(delay + link.delay, 9), hops + 1
                    if link.target not in best or length < best[link.target][:2]:
                        load = max(path.load, self._loads[link.name])
                        best[link.target] = Path(*length, load, link, path)
                        heapq.heappush(queue, (*length, link.target))
            if len(self._trees) * len(self.names) >= _MAX_PATHS:
                self._trees.clear()
            self._trees[start] = best
        return best

    def path(self, user: Place, server: Place) -> Path | None:
        paths = self.paths(user)
        if len(server) == 1:
            return paths.get(server[0])
        found = (paths[each] for each in server if each in paths)
        return min(found, key=lambda path: path[:2], default=None)
