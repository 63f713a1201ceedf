"""Finds the paths to a destination, as lists of providers."""

import asyncio
from collections import deque
from collections.abc import Mapping
from ipaddress import ip_network

from flowsig.runtime.settings import PeerSection
from svcbrokerd.domain import Infeasible
from svcbrokerd.providers import addresses
from svcbrokerd.providers.hosting import PartHost
from svcbrokerd.providers.links import Links
from svcbrokerd.providers.messages import Locate, Reach

MAX_PATH_LENGTH = 8
MAX_PATHS = 16
SECOND_CHANCE = 0.25
"""Seconds to wait for a peer that was silent the last time, if there is a path without it."""

_MAX_STEPS = 10_000

Path = tuple[str, ...]


def paths_in(reaches: Mapping[str, Reach], origin: str) -> list[Path]:
    """Lists the paths, shortest first. A border counts if both sides name it."""
    lengths = {name: each.length for name, each in reaches.items() if each.length is not None}
    lengths.pop(origin, None)
    owners = {name for name, length in lengths.items() if length == max(lengths.values())}
    onward = {
        name: sorted(
            far for far in set(each.borders) & reaches.keys() if name in reaches[far].borders
        )
        for name, each in reaches.items()
    }
    hops, queue = dict.fromkeys(owners, 0), deque(owners)
    while queue:
        for name in onward[here := queue.popleft()]:
            if name not in hops:
                hops[name] = hops[here] + 1
                queue.append(name)
    if origin not in hops:
        return []
    found: list[Path] = []
    steps = 0
    for length in range(hops[origin] + 1, MAX_PATH_LENGTH + 1):
        stack: list[Path] = [(origin,)]
        while stack and len(found) < MAX_PATHS and (steps := steps + 1) < _MAX_STEPS:
            path = stack.pop()
            if path[-1] not in owners:
                fitting = (each for each in onward[path[-1]] if len(path) + hops[each] < length)
                stack += [(*path, each) for each in fitting if each not in path][::-1]
            elif len(path) == length:
                found.append(path)
    return found


class Discovery:
    def __init__(
        self, provider: str, peers: Mapping[str, PeerSection], links: Links, host: PartHost
    ) -> None:
        self._provider, self._peers, self._links, self._host = provider, peers, links, host
        self._silent: dict[str, str] = {}

    async def paths(self, destination: str) -> tuple[list[Path], list[str]]:
        """Returns the paths, and the peers that have answered.

        Raises Infeasible if there is no path.
        """
        reaches = {self._provider: await self._host.reach(destination)}

        async def ask(peer: str) -> None:
            try:
                reaches[peer] = await self._links.call(peer, Locate(destination), Reach)
                self._silent.pop(peer, None)
            except Infeasible as error:
                self._silent[peer] = str(error)

        tasks = {peer: self._links.start(ask(peer)) for peer in self._peers}
        if lively := [task for peer, task in tasks.items() if peer not in self._silent]:
            await asyncio.wait(lively)
        if late := [task for task in tasks.values() if not task.done()]:
            patience = (
                SECOND_CHANCE
                if paths_in(self._believed(reaches, destination), self._provider)
                else None
            )
            await asyncio.wait(late, timeout=patience)
        answered = sorted(reaches.keys() - {self._provider})
        believed = self._believed(reaches, destination)
        if found := paths_in(believed, self._provider):
            return found, answered
        silent = "".join(f"; {cause}" for cause in self._silent.values())
        if any(believed[each].length is not None for each in answered):
            raise Infeasible("path", f"no path of peers leads to {destination}{silent}")
        doubted = "".join(
            f"; {each} claims it, but it is not within `prefixes` in [peer {each}]"
            for each in answered
            if reaches[each].length is not None
        )
        raise Infeasible("end-point", f"no provider has {destination}{doubted}{silent}")

    def _believed(self, reaches: Mapping[str, Reach], destination: str) -> dict[str, Reach]:
        """Weighs the peers' claims.

        Each can claim any length, so our configured prefixes decide.
        """
        wanted = ip_network(destination)
        given = {
            name: addresses.longest_covering(peer.prefixes, wanted)
            for name, peer in self._peers.items()
            if name in reaches and reaches[name].length is not None
        }
        longest = max((each for each in given.values() if each is not None), default=-1)
        return {
            name: each if given.get(name) == longest else Reach(None, each.borders)
            for name, each in reaches.items()
        }
