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
    meshes: tuple[tuple[Link, ...], ...] = ()
    """With replicas: for each of `links`, those from every replica to every next one."""

    @property
    def hops(self) -> tuple[tuple[Link, ...], ...]:
        return self.meshes or tuple((each,) for each in self.links)

    @property
    def stages(self) -> list[list[int]]:
        """The platforms of each stage, the preferred one first."""
        later = ([*dict.fromkeys(each.target for each in mesh)] for mesh in self.hops)
        return [[each.platform for each in self.entry.stage], *later]

    @property
    def platforms(self) -> list[int]:
        return [self.entry.platform, *(each.target for each in self.links)]

    @property
    def edges(self) -> list[Link | Terminal]:
        return [self.entry, *(each for mesh in self.hops for each in mesh), self.exit]

    @property
    def delay(self) -> float:
        """The slowest path's delay. A border's counts for the provider that sends across it."""
        return sum(max(each.delay for each in mesh) for mesh in self.hops) + self.exit.delay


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
    replicas: int = 1
    are_active: bool = False
    pms: tuple[str, ...] = ()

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
            segment.replicas,
            segment.replica_mode == "active",
            tuple(each.name for each in segment.chain),
        )

    def edge_cost(self, edge: Link | Terminal, delay: float) -> float:
        return self.delay_weight * delay + self.load_weight * self.bandwidth / max(edge.free, 1e-9)

    def has_capacity(self, edge: Link | Terminal) -> bool:
        return edge.free >= self.bandwidth

    def price(self, platform: int) -> float:
        """Returns the cost of one cycle a second on a platform."""
        return self.load_weight / max(self.graph.free[platform], 1.0)

    def cycles(self, walk: Walk) -> dict[int, float]:
        """Returns what each platform needs. Any replica may have to carry all the traffic."""
        stages = walk.stages
        used = [self.forwarding] * len(stages)
        for demand, place in zip(self.demands, walk.places, strict=True):
            used[place] += demand
        return {at: cycles for stage, cycles in zip(stages, used, strict=True) for at in stage}

    def end_may_host(self, members: int) -> bool:
        """Whether a PM has the replicas that it should on an end with so many. Those only wait."""
        return self.replicas == 1 or (members >= self.replicas and not self.are_active)

    def hosts(self, walk: Walk) -> list[int]:
        """Lists the stages that a PM may be on, unless it must be near an end."""
        stages = enumerate(map(len, walk.stages))
        return [at for at, size in stages if 0 < at < len(walk.links) or self.end_may_host(size)]

    def cost(self, walk: Walk) -> float:
        edges = sum(self.edge_cost(each, each.delay) for each in walk.edges[1:])
        loads = sum(self.price(platform) * used for platform, used in self.cycles(walk).items())
        return self.edge_cost(walk.entry, 0.0) + edges + loads

    def allows(self, walk: Walk) -> bool:
        ends = {"source": 0, "destination": len(walk.links)}
        hosts = self.hosts(walk)
        return (
            len(set(walk.platforms)) == len(walk.links) + 1
            and list(walk.places) == sorted(walk.places)
            and all(
                ends[near] == at if near else at in hosts
                for near, at in zip(self.near, walk.places, strict=True)
            )
            and all(map(self.has_capacity, walk.edges))
            and all(used <= self.graph.free[at] for at, used in self.cycles(walk).items())
            and walk.delay <= self.most_delay + 1e-9
        )
