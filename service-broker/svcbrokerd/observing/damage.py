"""What has failed of a layout's platforms and links, and whether a path is left. No I/O."""

from itertools import pairwise, product
from typing import NamedTuple

from flowsig.nslp.broker import Placed
from svcbrokerd.domain import Hop, Segment
from svcbrokerd.observing.registry import Registry
from svcbrokerd.planning.graph import hops_of


class Damage(NamedTuple):
    causes: list[str]
    """The failures that another platform or link could make up for."""
    links: set[Hop]
    """The dead links among those."""
    cut_off: set[str]
    """The replicas of an end that have lost all links, and so are to blame for that themselves."""
    missing: int
    """How many replicas are dead, or have not been placed."""
    is_whole: bool
    """Whether some path through the stages between the ends is not known to have failed."""


def assess(registry: Registry, segment: Segment, route: tuple[Placed, ...]) -> Damage:
    """Holds a route against what is known of the platforms and their links."""
    inner = [each.platform for first in route[1:-1] for each in first.stage]
    dead = list(filter(registry.is_dead, inner))
    missing = segment.replicas * len(route[1:-1]) - len(inner) + len(dead)
    silent: dict[tuple[str, str], tuple[Hop, Hop]] = {}
    linked: set[str] = set()
    reached = {each.platform for each in route[0].stage}
    for before, after in pairwise(route):
        for near, far in product(before.stage, after.stage):
            pair = near.platform, far.platform
            hops = hops_of(near.platform, near.egress, far.platform, far.ingress)
            if not registry.probes.dead_links.isdisjoint(hops):
                silent[pair] = hops
            elif not any(each in dead for each in pair):
                linked.update(pair)
                reached.update(pair[1:] * (near.platform in reached))
    ends = ({each.platform for each in first.stage} for first in (route[0], route[-1]))
    cut_off = {name for stage in ends if stage & linked for name in stage - linked}
    silent = {pair: hops for pair, hops in silent.items() if cut_off.isdisjoint(pair)}
    causes = [f"{name} is lost" for name in dead]
    causes += (f"the link from {near} to {far} answers no probe" for near, far in silent)
    is_whole = any(each.platform in reached for each in route[-1].stage)
    return Damage(causes, {e for hops in silent.values() for e in hops}, cut_off, missing, is_whole)
