"""Gives an end's floating addresses, routes and claims to the replica that is on the path.

The path sets VRRP's priorities. A standby stays in the election with a low one, so it takes over
from a dead host as fast as keepalived alone would. Routes follow the same priorities, but those of
active replicas are equal, so that routers spread their flows.
"""

import logging
import math
import socket
import threading
import time
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from flowsig.nslp.model import ServiceKey
from flowsig.pipeline.errors import Refusal
from flowsig.runtime.settings import FlowstreamSection
from flowstream.ends.bird import Announced, Bird
from flowstream.ends.cables import Cable, known_to_host
from flowstream.ends.keepalived import Floating, Keepalived, TrackFiles
from flowstream.ends.speaker import GIVEN_UP, Speaker
from flowstream.host.network import IpAddress, Network
from flowstream.maps.nics import Nics
from flowstream.replicas.links import Group
from flowstream.replicas.paths import Flag, Topology

CARRYING, WAITING, LAST_RESORT = 200, 100, 50
"""VRRP's priorities. The last is for a replica that seems cut off and has nobody to give way to."""
_FOR_EACH_SILENT = 10
"""A replica that missed an update hears no sibling, and must not outrank the one that has it."""
_UNLESS_FIRST = 5
"""Of the active replicas, the first holds the floating addresses."""
_ROUTES_AFTER = 0.5
"""An active replica takes its flows so many seconds before routers send it any. A router's choice
then changes while that of the owners stands."""
_HANDOVER_SECONDS = 0.5
"""A replica that leaves the path resigns for so long, which is quicker than being outranked."""
_ANNOUNCED_AFTER = (0.0, 0.1, 1.0)
_UPKEEP_SECONDS = 2.0
_FIRST_SESSION_SECONDS = 10.0
"""The replica on the path gets this long for a new interface's first BGP session."""

Place = tuple[str, IpAddress]
"""A NIC, and an address on it."""

log = logging.getLogger(__name__)


class Outer(NamedTuple):
    """An interface at which an end meets routers, with the other replicas' addresses there."""

    nic: str
    own: IpAddress
    siblings: tuple[IpAddress, ...]


class EndShare(NamedTuple):
    """What a share needs of this package, if it is a replica of a head or a tail."""

    topology: int
    outer: tuple[Outer, ...]
    floating: tuple[Floating, ...]
    announced: tuple[Announced, ...]
    claims: tuple[Place, ...]
    """The addresses that it claims whole."""
    interfaces: frozenset[Place]
    """All of the share's. Services that differ in these may be on different paths."""


class _Role(NamedTuple):
    priority: int
    route_priority: int
    resigns: bool
    """It has just left the path, and drops its floating addresses whatever its priority."""
    answers: bool
    """Whether it answers for the claimed addresses."""


class _End:
    """This replica's part in one topology."""

    def __init__(self) -> None:
        self.shares: Counter[EndShare] = Counter()
        self.cables: dict[Place, Cable] = {}
        self.role: _Role | None = None
        """It is None until the siblings have been asked. What was before then stands."""
        self.fault = ""
        """Why it is cut off, if it is."""
        self.was_on_path, self.left_at = False, -_HANDOVER_SECONDS
        self.off_path_at = -math.inf


class Ends:
    """All replicated ends here. The probes' thread calls `doubt` and `follow`."""

    def __init__(
        self, network: Network, nics: Nics, run_dir: Path, settings: FlowstreamSection
    ) -> None:
        self._network, self._nics = network, nics
        self._keepalived, self._bird = Keepalived(run_dir), Bird(run_dir, settings)
        self._track_files = TrackFiles(run_dir)
        self._track_files.make_folder()
        self._without_bgp: set[Place] = set()
        self._first_session_by: dict[Place, float] = {}
        self._lock = threading.Lock()
        self._held: dict[int, tuple[ServiceKey, EndShare]] = {}
        self._ends: dict[int, _End] = {}
        self._priorities: dict[tuple[Speaker, str], int | None] = {}
        self._answered: dict[Place, bool] = {}
        self._announcements: list[float] = []
        self._floated: set[IpAddress] = set()
        """All that ever floated here. keepalived may not have taken the last ones away yet."""
        self._is_adopting, self._upkeep_at, self._fault = True, 0.0, ""

    def take(self, holder: int, key: ServiceKey, share: EndShare | None) -> None:
        """Call it before the share's claims are written, so that a standby never answers."""
        if share is None:
            return
        if not self._is_adopting:
            self.check(key, share)
            new = {e[:2] for e in share.announced} - {e[:2] for e in self._routes()}
            self._first_session_by |= dict.fromkeys(new, time.monotonic() + _FIRST_SESSION_SECONDS)
        self._held[holder] = key, share
        with self._lock:
            end = self._ends.setdefault(share.topology, _End())
            end.shares[share] += 1
            if end.shares[share] > 1:
                return
            self._apply()
        self._upkeep_at = 0.0
        self._configure()

    def release(self, holder: int) -> None:
        if holder not in self._held:
            return
        _, share = self._held.pop(holder)
        with self._lock:
            end = self._ends[share.topology]
            end.shares -= Counter([share])
            if share in end.shares:
                return
            if not end.shares:
                for each in self._ends.pop(share.topology).cables.values():
                    each.close()
            self._apply()
        self._mend()

    def finish_adopting(self) -> None:
        """Only now is the configuration whole, so the speakers have run on undisturbed."""
        self._is_adopting = False
        self._mend()

    def faults(self) -> dict[int, str]:
        """Does the upkeep, and names what is wrong for each share, by its number."""
        if self._held and time.monotonic() > self._upkeep_at:
            self._upkeep_at = time.monotonic() + _UPKEEP_SECONDS
            self._mend()
            self._learn_witnesses()
        self._ask_bird()
        causes = {
            holder: self._fault * bool(share.floating or share.announced)
            or self._ends[share.topology].fault
            for holder, (_, share) in self._held.items()
        }
        return {holder: cause for holder, cause in causes.items() if cause}

    def doubt(self, group: Group) -> Flag:
        """Tests the outer NICs on which no sibling answers."""
        with self._lock:
            end, topology = self._ends.get(group.number), group.topology
            if end is None or topology is None:
                return Flag(0)
            was_cut = bool(topology.states[topology.me].flags & Flag.CUT_OFF)
            for nic, own, siblings in {e for share in end.shares for e in share.outer}:
                if (nic, own) not in end.cables:
                    end.cables[nic, own] = Cable(nic, own, siblings, was_cut)
                    _learn(end.cables[nic, own], self._network, own)
                beside = (each for each in group.sessions.values() if not each.link.step)
                here = [each for each in beside if each.link.row.endpoint.address == own]
                heard = [each for each in here if each.is_heard]
                is_shaky = bool(heard) and not any(each.is_steady for each in heard)
                # Alone in its stage, it has nobody to give way to.
                end.cables[nic, own].judge(bool(heard) or not here, is_shaky)
            end.fault = next(self._cuts(end, topology.me in topology.carrying), "")
            return Flag.CUT_OFF if end.fault and topology.siblings else Flag(0)

    def follow(self, group: Group) -> None:
        """Takes up the role that the path gives this replica."""
        with self._lock:
            end = self._ends.get(group.number)
            if end and (role := _role(end, group)) and role != end.role:
                if not end.role or role.priority != end.role.priority:
                    log.info("as an end, this replica now has the priority %d", role.priority)
                end.role = role
                self._apply()
                self._announce_soon()
            if self._announcements and self._announcements[0] <= time.monotonic():
                del self._announcements[0]
                self._announce()

    def close(self) -> None:
        """Leaves the speakers and the claims as they are. Call it once the probes have ended."""
        for end in self._ends.values():
            for each in end.cables.values():
                each.close()

    def _cuts(self, end: _End, is_on_path: bool) -> Iterator[str]:
        for each in end.cables.values():
            if each.is_silent:
                yield f"{each.nic} is cut off: no neighbour answers on it"
            elif each.is_cut:
                yield f"{each.nic} was cut off, and is held down"
        for nic, own in self._without_bgp:
            if is_on_path and time.monotonic() < self._first_session_by.get((nic, own), 0):
                continue
            if any((e.nic, e.own) == (nic, own) for share in end.shares for e in share.announced):
                yield f"{nic} is cut off: no BGP session stands on it"

    def check(
        self,
        key: ServiceKey,
        share: EndShare,
        without: Container[ServiceKey] = (),
        beside: Iterable[tuple[ServiceKey, EndShare]] = (),
    ) -> None:
        """Raises Refusal if the share could not be taken, were some services gone and some new."""
        for route in share.announced:
            if not self._bird.neighbours(route.nic, route.own):
                raise Refusal(
                    f"to announce {route.prefix}, [flowstream] needs bgp-as, and an "
                    f"IPv{route.own.version} router on {route.nic} among bgp-neighbours"
                )
        on_host = {each for link in self._network.links.values() for each in link.addresses}
        held = [*(each for each in self._held.values() if each[0] not in without), *beside]
        others = {other for owner, other in held if owner != key}
        known = {each for _, other in held for each in other.floating}
        for router in share.floating:
            first = router.addresses[0]
            for each in on_host.intersection(router.addresses) - self._floated:
                raise Refusal(f"{each} is this host's own address, so it cannot float")
            for rival in (*known, *share.floating):
                if rival.name == router.name and rival.addresses[0] != first:
                    raise Refusal(
                        f"the floating addresses {first} and {rival.addresses[0]} would have one "
                        f"VRRP id on {router.nic}; choose another"
                    )
            for other in (each for each in others if each.interfaces != share.interfaces):
                for each in set(router.addresses) & {*_addresses(other.floating)}:
                    raise Refusal(f"{each} floats for another service, which has other interfaces")

    def _routers(self) -> list[Floating]:
        """Merges what the services ask of each virtual router."""
        merged: dict[str, Floating] = {}
        for each in (e for end in self._ends.values() for s in end.shares for e in s.floating):
            known = merged.setdefault(each.name, each)
            others = sorted({*known.addresses[1:], *each.addresses[1:]})
            merged[each.name] = each._replace(
                addresses=(each.addresses[0], *others),
                peers=tuple(sorted({*known.peers, *each.peers} - {each.own})),
                heartbeat_ms=min(known.heartbeat_ms, each.heartbeat_ms),
            )
        return [merged[name] for name in sorted(merged)]

    def _configure(self) -> None:
        routers = self._routers()
        addresses = set(_addresses(routers))
        self._floated |= addresses
        self._nics.set_floating(addresses)
        try:
            if not self._is_adopting:
                self._keepalived.run(routers)
                self._bird.run(self._routes())
        finally:
            self._ask_bird()

    def _routes(self) -> set[Announced]:
        return {each for end in self._ends.values() for e in end.shares for each in e.announced}

    def _ask_bird(self) -> None:
        if (places := self._bird.unheard(self._routes())) is not None:
            self._without_bgp = places
            self._first_session_by = {
                e: by for e, by in self._first_session_by.items() if e in places
            }

    def _mend(self) -> None:
        try:
            self._configure()
            self._fault = ""
        except (Refusal, OSError) as error:
            self._fault = f"routers cannot find it: {error}"

    def _learn_witnesses(self) -> None:
        with self._lock:
            for end in self._ends.values():
                for (_, own), cable in end.cables.items():
                    _learn(cable, self._network, own)

    def _apply(self) -> None:
        """Writes what has changed. An address of several topologies takes their lowest role."""
        offers: dict[tuple[Speaker, str], list[int]] = {}
        claims: dict[Place, list[bool]] = {}
        for end in self._ends.values():
            known = [end.role] if end.role else []
            for share in end.shares:
                routers = [(self._keepalived, each.name) for each in share.floating]
                for router in (*routers, *((self._track_files, e.nic) for e in share.outer)):
                    priorities = offers.setdefault(router, [])
                    priorities += (GIVEN_UP if e.resigns else e.priority for e in known)
                for route in share.announced:
                    priorities = offers.setdefault((self._bird, route.name), [])
                    priorities += (each.route_priority for each in known)
                for claim in share.claims:
                    claims.setdefault(claim, []).extend(e.answers for e in known)
        for (speaker, name), priorities in offers.items():
            wanted = min(priorities, default=None if speaker.knows(name) else GIVEN_UP)
            if wanted is not None and wanted != self._priorities.get((speaker, name)):
                speaker.set_priority(name, wanted)
            self._priorities[speaker, name] = wanted
        for speaker, name in self._priorities.keys() - offers.keys():
            del self._priorities[speaker, name]
            speaker.forget(name)
        for claim, answers in claims.items():
            is_answered = all(answers) if answers else self._nics.answers(*claim)
            if is_answered != self._answered.get(claim):
                self._nics.mute(*claim, not is_answered)
                self._answered[claim] = is_answered
                self._announce_soon()
        for claim in self._answered.keys() - claims.keys():
            del self._answered[claim]
            self._nics.mute(*claim, False)

    def _announce_soon(self) -> None:
        self._announcements = [time.monotonic() + each for each in _ANNOUNCED_AFTER]

    def _announce(self) -> None:
        ends = (each for each in self._ends.values() if each.role and each.role.answers)
        cables = {each.nic: each for end in ends for each in end.cables.values()}
        for (nic, address), is_answered in self._answered.items():
            if is_answered and nic in cables:
                cables[nic].announce(address)


def _role(end: _End, group: Group) -> _Role | None:
    topology, now = group.topology, time.monotonic()
    beside = [each for each in group.sessions.values() if not each.link.step]
    heard = {each.link.platform for each in beside if each.is_up and each.answered}
    awaited = {each.link.platform for each in beside if each.is_up} - heard
    if topology is None or awaited:
        return None
    is_on_path = topology.me in topology.carrying
    if end.was_on_path and not is_on_path:
        end.left_at = now
    end.was_on_path = is_on_path
    end.off_path_at = end.off_path_at if is_on_path else now
    carriers = topology.path[topology.places[topology.me][0]]
    silent = len(topology.siblings) - len(heard)
    if end.fault and topology.siblings:
        priority = GIVEN_UP if _has_successor(topology, heard) else LAST_RESORT
    elif is_on_path:
        priority = CARRYING - _FOR_EACH_SILENT * silent
    else:
        priority = WAITING
    answers, route_priority = priority not in (GIVEN_UP, WAITING), priority
    if priority > WAITING and len(carriers) > 1:
        is_new = now < end.off_path_at + topology.joining_seconds + _ROUTES_AFTER
        route_priority = WAITING if is_new else priority
        answers = topology.me == carriers[0]
        priority -= _UNLESS_FIRST * (not answers)
    if answers and silent:
        # A silent sibling may live with another generation, and then VRRP knows better.
        floating = {each for share in end.shares for each in _addresses(share.floating)}
        answers = not floating or any(map(_is_on_host, floating))
    resigns = priority == WAITING and now < end.left_at + _HANDOVER_SECONDS
    return _Role(priority, route_priority, resigns, answers)


def _has_successor(topology: Topology, heard: set[str]) -> bool:
    """Whether a replica that is cut off can give way. If all are, the first one written stays."""
    me, places = topology.me, topology.places
    neighbours = (*topology.near(me, -1), *topology.near(me, 1))
    linked = [each for each in neighbours if topology.is_linked(me, each)]
    return any(
        not topology.states[other].flags & Flag.CUT_OFF or places[other] < places[me]
        for other in topology.siblings
        if other in heard or any(topology.is_linked(each, other) for each in linked)
    )


def _addresses(routers: Iterable[Floating]) -> list[IpAddress]:
    return [each for router in routers for each in router.addresses]


def _is_on_host(address: IpAddress) -> bool:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError:
        return False
    return True


def _learn(cable: Cable, network: Network, own: IpAddress) -> None:
    if link := network.links.get(cable.nic):
        cable.learn(*known_to_host(link.index, own.version))
