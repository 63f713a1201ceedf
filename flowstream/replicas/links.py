"""Probes every tunnel, and writes the choice of replicas. It has a thread of its own, so that a
long set-up delays no failover.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from flowsig.bpf.programs import Program
from flowsig.compiler.ebpf import tc
from flowsig.nslp.platform_api import ProbedLink, Replica
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.programs.answers import probes
from flowstream.replicas.paths import Flag, State, Topology
from flowstream.replicas.sessions import MISSES, Link, Session
from flowstream.replicas.siblings import Siblings

SLOW_HEARTBEAT = 0.3
"""Seconds between the probes of a tunnel without replicas, which only tell the operator."""
ALONE_AFTER = 2.0
"""A replica that has heard nothing of the others for so long since it started serves on its own."""
LOADING_SECONDS = 0.5
"""After a reboot more shares may follow, so a replica stays behind for this long after each."""
_LEAVING_SECONDS = 0.2
"""An active replica gets no new flows for so long before an update takes it out, so that the
others have heard of all that it has."""
_JOINING_SECONDS = 0.1
"""A busy platform may hear of a change so much later than the heartbeats account for."""
_USUAL_ROUND_TRIP = 0.001
_NICENESS = -10

log = logging.getLogger(__name__)


class Watched(Protocol):
    """What the probes need to know of a share."""

    number: int
    platform: str
    links: tuple[Link, ...]
    stages: tuple[tuple[Replica, ...], ...]
    heartbeat_ms: int
    topology: int
    is_active: bool


class Group:
    """The shares of one topology, which share their probes and their path. Number 0 has no path."""

    def __init__(self, number: int, heartbeat: float, topology: Topology | None) -> None:
        self.number, self.heartbeat, self.topology = number, heartbeat, topology
        self.sessions: dict[bytes, Session] = {}
        self.holders: dict[int, Watched] = {}
        self.due = self.began = self.grown_at = time.monotonic()
        self.beats_with_all = 0
        """How many heartbeats have passed since it has heard of all platforms."""
        self.in_step_at: float | None = None
        """When this replica last had all flows of those that carry traffic."""
        self.choices: dict[int, bytes] = {}
        self.siblings: Siblings | None = None
        self.leaving: dict[int, set[str]] = {}
        """By the number of a later share, the active replicas that it does without."""


def choice_of(topology: int, step: int) -> int:
    """Returns the key in CHOICES for the stage on that side."""
    return topology + (step > 0)


def _next_beat(began: float, heartbeat: float) -> float:
    """Beats fall on the wall clock's multiples of the heartbeat, and at least half of one apart.

    Both neighbours of a dead host must find it. Where their clocks agree, they so do at once.
    """
    earliest = began + heartbeat / 2
    return earliest + (time.monotonic() - time.time() - earliest) % heartbeat


def favour_thread(niceness: int) -> None:
    """Lets the calling thread run ahead of the host's other work, if it may."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)


def _key(number: int) -> bytes:
    return number.to_bytes(8, "little")


class Links:
    """All sessions of probes. Its methods are for the daemon's main thread."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._groups: dict[int, Group] = {}
        self._departures: dict[int, tuple[int, Group, float]] = {}
        """For each such share: the number and group of the earlier one, and when it may start."""
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self.sender: Program = pins.load("fs_prober", tc.generate(probes.sender().statements))
        self.doubts: list[Callable[[Group], Flag]] = []
        """Each says what speaks against this replica. The probes' thread calls them."""
        self.followers: list[Callable[[Group], None]] = []
        """The probes' thread calls each of these once a heartbeat, when the path is chosen."""
        for token in list(pins[layout.ANSWERS]):
            pins[layout.ANSWERS].discard(token)

    def take(self, share: Watched, earlier: Watched | None) -> None:
        """Starts to probe a share's links. `earlier` is the generation that it follows."""
        if not (share.links or share.stages or (earlier and earlier.stages)):
            return
        with self._changed:
            if earlier:
                self._see_off(share, earlier)
            if not (share.links or share.stages):
                return
            group = self._groups.get(share.topology) or self._add(share, earlier)
            group.holders[share.number] = share
            group.grown_at = time.monotonic()
            for link in share.links:
                session = group.sessions.get(link.for_probes.key) or self._open(group, link)
                session.holders.add(share.number)
            if group.topology and group.siblings:
                group.siblings.write(group.topology, group.sessions.values(), has_changed=False)

    def awaits_departure(self, share: Watched) -> bool:
        """Whether a replica that the share does without may still have flows that no other has."""
        found = self._departures.get(share.number)
        return found is not None and time.monotonic() < found[2]

    def release(self, share: Watched) -> None:
        with self._changed:
            for number, (earlier, before, _) in list(self._departures.items()):
                if share.number in (number, earlier):
                    del self._departures[number], before.leaving[number]
                    self._avoid_leavers(before)
            group = self._groups.get(share.topology)
            if group is None or share.number not in group.holders:
                return
            del group.holders[share.number]
            for key in {each.for_probes.key for each in share.links} & group.sessions.keys():
                group.sessions[key].holders.discard(share.number)
                if not group.sessions[key].holders:
                    self._pins[layout.ANSWERS].discard(_key(group.sessions.pop(key).token))
            if not group.holders:
                del self._groups[group.number]
                for number in group.choices:
                    self._pins[layout.CHOICES].discard(_key(number))
                if group.siblings:
                    group.siblings.discard()
                if group.topology:
                    self._pins[layout.ADVERTS].discard(_key(group.number))

    def carrying(self, share: Watched) -> tuple[str, ...]:
        """Names the replicas through which the share's traffic goes."""
        with self._changed:
            group = self._groups.get(share.topology)
            return group.topology.carrying if group and group.topology else ()

    def is_broken(self, share: Watched) -> bool:
        """Whether a link of the chosen path is down, since no other path is whole either."""
        with self._changed:
            group = self._groups.get(share.topology)
            return bool(group and group.topology and group.topology.is_broken)

    def paths(self) -> dict[int, tuple[str, ...]]:
        """Names the replicas that carry traffic, for each topology."""
        with self._changed:
            return {e.number: e.topology.carrying for e in self._groups.values() if e.topology}

    def probed(self) -> tuple[ProbedLink, ...]:
        """Lists the links of tunnels. One is up if any of its sessions is."""
        states: dict[tuple[str, str], bool] = {}
        with self._changed:
            for each in (e for group in self._groups.values() for e in group.sessions.values()):
                # A session that has just begun is up, but has no verdict yet.
                if each.link.step and (each.answered or not each.is_up):
                    way = each.link.row.endpoint.nic, each.link.platform
                    states[way] = states.get(way, False) or each.is_up
        return tuple(ProbedLink(*way, is_up) for way, is_up in sorted(states.items()))

    def faults(self) -> dict[int, str]:
        """Names a silent link for each share that has one, by the share's number."""
        causes: dict[int, str] = {}
        with self._changed:
            for group in self._groups.values():
                down = [each for each in group.sessions.values() if not each.is_up]
                if down and not group.topology:
                    # Its peer may have come just now, and the next slow probe is long away.
                    self._ask(group, down)
                    self._hear(group, down)
                for session in (each for each in down if not each.is_up):
                    causes = dict.fromkeys(session.holders, session.silence) | causes
        return causes

    def close(self) -> None:
        """Ends the probes. The kernel goes on answering the others', and the last choice stands."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._thread:
            self._thread.join()
        self.sender.close()

    def _see_off(self, share: Watched, earlier: Watched) -> None:
        before = self._groups.get(earlier.topology)
        if before is None or before.topology is None:
            return
        active = {each.platform for stage in share.stages for each in stage if each.is_active}
        staying = active or {each.platform for each in share.links}
        shared = (stage for stage in before.topology.path if len(stage) > 1)
        near = {each.platform for each in earlier.links}
        if names := {name for stage in shared for name in stage} & near - staying:
            before.leaving[share.number] = names
            until = time.monotonic() + _LEAVING_SECONDS
            if names.intersection(before.topology.siblings):
                # It hears of that by a probe, and then the routers hear from it.
                until += _LEAVING_SECONDS + 2 * before.heartbeat
            self._departures[share.number] = earlier.number, before, until
            self._avoid_leavers(before)

    def _avoid_leavers(self, group: Group) -> None:
        if group.topology and group.holders:
            group.topology.avoid(set[str]().union(*group.leaving.values()))
            self._publish(group, group.topology)

    def _add(self, share: Watched, earlier: Watched | None) -> Group:
        heartbeat = share.heartbeat_ms / 1000 or SLOW_HEARTBEAT
        joining = MISSES * heartbeat + _JOINING_SECONDS
        topology = Topology(share.stages, share.platform, joining) if share.stages else None
        group = self._groups[share.topology] = Group(share.topology, heartbeat, topology)
        if topology:
            before = self._groups.get(earlier.topology) if earlier else None
            if pinned := self._pins[layout.ADVERTS].get(_key(group.number)):
                topology.restore(pinned)
            elif before and before.topology:
                topology.follow(before.topology)
            elif earlier:
                # It has run alone so far, and so has the flows.
                topology.states[topology.me] = State(flags=0)
            if topology.is_active_end:
                group.siblings = Siblings(self._pins[layout.SIBLINGS], group.number)
            self._publish(group, topology)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="probes", daemon=True)
            self._thread.start()
        elif topology:
            self._changed.notify()
        return group

    def _open(self, group: Group, link: Link) -> Session:
        session, topology = Session(link), group.topology
        if topology:
            own, rank = topology.states[topology.me], topology.places[link.platform][1]
            session = Session(link, *(own.has_link(link.step, rank, e) for e in (False, True)))
        self._pins[layout.ANSWERS][_key(session.token)] = bytes(layout.ANSWER.size)
        group.sessions[session.key] = session
        return session

    def _run(self) -> None:
        favour_thread(_NICENESS)
        with self._changed:
            while not self._is_closed:
                now = time.monotonic()
                due = [each for each in self._groups.values() if each.due <= now]
                try:
                    self._beat(due)
                except Exception:
                    log.exception("the tunnels could not be probed")
                    self._changed.wait(SLOW_HEARTBEAT)
                for group in due:
                    group.due = _next_beat(now, group.heartbeat)
                wanted = (each.due - time.monotonic() for each in self._groups.values())
                self._changed.wait(min([SLOW_HEARTBEAT, *wanted]))

    def _beat(self, groups: list[Group]) -> None:
        for group in groups:
            self._ask(group, group.sessions.values())
        if any(self._awaits_answer(each) for each in groups if each.topology):
            self._changed.wait(_USUAL_ROUND_TRIP)
        for group in (each for each in groups if each.holders):
            self._hear(group, group.sessions.values())
            if group.topology:
                if group.topology.states[group.topology.me].flags & Flag.BEHIND:
                    # What it has just heard may take it off the path, and then it stays behind.
                    self._publish(group, group.topology)
                group.topology.announce(self._own_state(group, group.topology))
                self._publish(group, group.topology)
                for follow in self.followers:
                    follow(group)

    def _ask(self, group: Group, sessions: Iterable[Session]) -> None:
        size = group.topology.size if group.topology else 0
        for each in sessions:
            each.sent += 1
            self.sender.run(probes.frame(each.key, group.number, each.token, each.sent, size))

    def _answer(self, session: Session) -> tuple[int, bytes]:
        row = self._pins[layout.ANSWERS].get(_key(session.token)) or bytes(layout.ANSWER.size)
        return int.from_bytes(row[:8], "little"), row[8:]

    def _awaits_answer(self, group: Group) -> bool:
        return any(e.is_up and self._answer(e)[0] < e.sent for e in group.sessions.values())

    def _hear(self, group: Group, sessions: Iterable[Session]) -> None:
        for session in sessions:
            number, states = self._answer(session)
            if session.judge(number) and group.topology:
                group.topology.merge(states)

    def _own_state(self, group: Group, topology: Topology) -> State:
        """A link has two sessions while its keys are renewed, and is up if either is."""

        def ranks(step: int, is_steady: bool) -> Iterable[int]:
            for each in group.sessions.values():
                if each.link.step == step and (each.is_steady if is_steady else each.is_up):
                    yield topology.places[each.link.platform][1]

        return State.of(ranks, self._flags(group, topology))

    def _flags(self, group: Group, topology: Topology) -> Flag:
        flags, now = Flag.DRAINED if topology.is_leaving else Flag(0), time.monotonic()
        for doubt in self.doubts:
            flags |= doubt(group)
        lacked = Flag(topology.states[topology.me].flags & Flag.LACKING)
        group.beats_with_all += all(each.version for each in topology.states.values())
        if topology.me in topology.carrying:
            # Until it has heard of all, it may only think that it is on the path. And the links of
            # an earlier replica that has only just been loaded take some beats to come up.
            is_sure = group.beats_with_all > (MISSES if topology.places[topology.me][1] else 0)
            is_behind = not is_sure and now < group.began + ALONE_AFTER
            return flags & ~Flag.LACKING | lacked * is_behind
        has_leader = any(not topology.states[e].flags & Flag.BEHIND for e in topology.siblings)
        is_loading = now < group.grown_at + LOADING_SECONDS
        if group.siblings:
            # Routers would send it packets that it does not take yet.
            is_loading |= not any(each.is_active for each in group.holders.values())
        return flags | lacked * (is_loading or not has_leader)

    def _publish(self, group: Group, topology: Topology) -> None:
        before = topology.carrying
        if has_changed := topology.choose():
            for step in (each for each in (-1, 1) if len(topology.near(topology.me, each)) > 1):
                number, row = choice_of(group.number, step), topology.choice(step)
                if group.choices.get(number) != row:
                    self._pins[layout.CHOICES][_key(number)] = group.choices[number] = row
        if group.siblings:
            group.siblings.write(topology, group.sessions.values(), has_changed)
        advert = topology.packed().ljust(layout.LINK_STATES.size, b"\0")
        self._pins[layout.ADVERTS][_key(group.number)] = advert
        if topology.carrying != before:
            log.info("traffic now goes through %s", " ".join(topology.carrying))
