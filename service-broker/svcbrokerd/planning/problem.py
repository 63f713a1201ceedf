"""A placement as an optimisation problem: what the search and the exact solver both minimise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from svcbrokerd.domain import Segment
from svcbrokerd.planning import costs
from svcbrokerd.planning.graph import Graph, Link, Terminal

_TIE_BREAK = 1e-6


class Walk(NamedTuple):
    entry: Terminal
    links: tuple[Link, ...]
    exit: Terminal
    places: tuple[int, ...]
    """For each PM, how many links lie ahead of its platform."""

    @property
    def platforms(self) -> list[int]:
        return [self.entry.platform, *(each.target for each in self.links)]

    @property
    def edges(self) -> list[Link | Terminal]:
        return [self.entry, *self.links, self.exit]

    @property
    def delay(self) -> float:
        """The route's delay. A border's counts for the provider that sends across it."""
        return sum(each.delay for each in self.links) + self.exit.delay


@dataclass(frozen=True)
class Problem:
    graph: Graph
    entries: list[Terminal]
    exits: list[Terminal]
    demands: list[float]
    near: list[str]
    forwarding: float
    bandwidth: float
    most_delay: float
    delay_weight: float
    load_weight: float
    """A load costs the share that it takes of what is still free."""

    @classmethod
    def of(cls, graph: Graph, segment: Segment) -> Problem:
        bandwidth, size = segment.bandwidth, segment.packet_size
        return cls(
            graph,
            graph.terminals(segment.entry),
            graph.terminals(segment.exit),
            [costs.cycles_of(each, bandwidth, size) for each in segment.chain],
            [each.near for each in segment.chain],
            costs.FORWARDING * costs.packets_a_second(bandwidth, size),
            bandwidth,
            float("inf") if segment.most_delay is None else segment.most_delay,
            *((1.0, _TIE_BREAK) if segment.objective == "delay" else (_TIE_BREAK, 1.0)),
        )

    def edge_cost(self, edge: Link | Terminal, delay: float) -> float:
        return self.delay_weight * delay + self.load_weight * self.bandwidth / max(edge.free, 1e-9)

    def has_capacity(self, edge: Link | Terminal) -> bool:
        return edge.free >= self.bandwidth

    def price(self, platform: int) -> float:
        """Returns the cost of one cycle a second on a platform."""
        return self.load_weight / max(self.graph.free[platform], 1.0)

    def cycles(self, walk: Walk) -> dict[int, float]:
        platforms = walk.platforms
        used = dict.fromkeys(platforms, self.forwarding)
        for demand, place in zip(self.demands, walk.places, strict=True):
            used[platforms[place]] += demand
        return used

    def cost(self, walk: Walk) -> float:
        edges = sum(self.edge_cost(each, each.delay) for each in walk.edges[1:])
        loads = sum(self.price(platform) * used for platform, used in self.cycles(walk).items())
        return self.edge_cost(walk.entry, 0.0) + edges + loads

    def allows(self, walk: Walk) -> bool:
        ends = {"source": 0, "destination": len(walk.links)}
        return (
            len(set(walk.platforms)) == len(walk.links) + 1
            and list(walk.places) == sorted(walk.places)
            and all(
                ends.get(near, at) == at for near, at in zip(self.near, walk.places, strict=True)
            )
            and all(map(self.has_capacity, walk.edges))
            and all(used <= self.graph.free[at] for at, used in self.cycles(walk).items())
            and walk.delay <= self.most_delay + 1e-9
        )
