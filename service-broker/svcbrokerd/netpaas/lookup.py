"""The two questions that the map answers by itself: ranking and discovery."""

from __future__ import annotations

import math

from flowsig.nslp.netpaas import Answer, Discover, Rank, Site
from svcbrokerd.domain import Infeasible
from svcbrokerd.netpaas.network_map import Atlas


def rank(atlas: Atlas, question: Rank) -> Answer:
    """The same servers, best first. Equals keep the CDN's order; those out of reach come last."""
    user = atlas.place(question.user)

    def distance(server: str) -> float:
        path = atlas.path(user, atlas.find(server))
        return math.inf if path is None else path.distance(question.goal)

    return Answer(ranking=tuple(sorted(question.servers, key=distance)))


def discover(atlas: Atlas, question: Discover) -> Answer:
    """The platforms with room for a server; with users, those that they reach, nearest first."""
    slots = {at: count for at, count in enumerate(atlas.slots(question.cycles)) if count}
    if not slots:
        raise Infeasible("capacity", f"no platform has {question.cycles:g} cycles a second free")
    delays: dict[int, float] = {}
    nearest: dict[int, list[str]] = {at: [] for at in slots}
    for user in question.users:
        paths = atlas.paths(atlas.place(user))
        reached = {at: paths[at].delay for at in slots if at in paths}
        if not reached:
            raise Infeasible("path", f"no platform with room has a path to {user}")
        nearest[min(reached, key=reached.__getitem__)].append(user)
        delays |= {at: min(delay, delays.get(at, delay)) for at, delay in reached.items()}
    sites = []
    for at in sorted(delays, key=lambda at: (delays[at], at)) or slots:
        figures = () if atlas.for_tenant else (atlas.free[at], delays.get(at))
        sites.append(Site(atlas.names[at], slots[at], tuple(nearest[at]), *figures))
    return Answer(sites=tuple(sites))
