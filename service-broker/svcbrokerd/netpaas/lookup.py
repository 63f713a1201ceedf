"""The two questions that the map answers by itself: ranking and discovery."""

import math

from flowsig.nslp.netpaas import Answer, Discover, Rank, Site
from svcbrokerd.domain import Infeasible
from svcbrokerd.netpaas.network_map import NetworkMap


def rank(network_map: NetworkMap, question: Rank) -> Answer:
    """Sorts the servers, best first.

    Equals keep the CDN's order, and those out of reach come last.
    """
    user = network_map.place(question.user)

    def distance(server: str) -> float:
        path = network_map.path(user, network_map.find(server))
        return math.inf if path is None else path.distance(question.goal)

    return Answer(ranking=tuple(sorted(question.servers, key=distance)))


def discover(network_map: NetworkMap, question: Discover) -> Answer:
    """Lists the platforms that can host a server.

    With users, it lists the nearest that they reach.
    """
    slots = {at: count for at, count in enumerate(network_map.slots(question.cycles)) if count}
    if not slots:
        raise Infeasible("capacity", f"no platform has {question.cycles:g} cycles a second free")
    delays: dict[int, float] = {}
    nearest: dict[int, list[str]] = {at: [] for at in slots}
    for user in question.users:
        paths = network_map.paths(network_map.place(user))
        reached = {at: paths[at].delay for at in slots if at in paths}
        if not reached:
            raise Infeasible("path", f"no platform with room has a path to {user}")
        nearest[min(reached, key=reached.__getitem__)].append(user)
        delays |= {at: min(delay, delays.get(at, delay)) for at, delay in reached.items()}
    sites = []
    for at in sorted(delays, key=lambda at: (delays[at], at)) or slots:
        figures = () if network_map.for_tenant else (network_map.free[at], delays.get(at))
        sites.append(Site(network_map.names[at], slots[at], tuple(nearest[at]), *figures))
    return Answer(sites=tuple(sites))
