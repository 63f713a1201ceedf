"""Gives a running service a new generation when its tunnels or its replicas are out of date.

That seals a service once its whole route can be sealed, moves it off retired keys, loads it on a
replica that is back, and ends its moves. The route stays as it is, and so does the generation's
number, which operators and brokers rely on.
"""

import logging
from functools import partial

from flowsig.fpr import standby
from flowsig.nslp.model import Generation
from flowsig.nslp.uni import Outcome, Reply
from signald.protocol.core.state import Service, participants
from signald.protocol.head import commit, survey
from signald.protocol.head.context import HeadContext
from signald.protocol.head.jobs import REFRESH

INTERVAL = 0.5
FULL_SCAN_INTERVAL = 15.0
SETTLING_SECONDS = 1.0
"""A peer that has just appeared gets this long to tell of a decision that the head has lost."""
MAX_AT_ONCE = 8
FIRST_RETRY, MAX_RETRY = 2.0, 300.0

log = logging.getLogger(__name__)


class Refresher:
    """Looks for services that are behind, whenever a platform's abilities or keys change."""

    def __init__(self, head: HeadContext) -> None:
        self._head = head
        self._seen: object = None
        self._scan_at = 0.0
        self._behind: dict[Service, None] = {}
        self._queue: list[Service] = []
        self._running = 0

    def run_periodically(self) -> None:
        head, now = self._head, self._head.env.now()
        head.env.call_later(INTERVAL, self.run_periodically)
        seen = (
            head.reconciler.abilities,
            [
                (each.abilities, bool(each.down or each.platform_error))
                for each in head.peers.known.values()
            ],
        )
        if seen != self._seen or now >= self._scan_at:
            if seen != self._seen:
                self._hasten(now + FIRST_RETRY)
            self._seen, self._scan_at = seen, now + FULL_SCAN_INTERVAL
            self._behind = dict.fromkeys(head.table.services.values())
        self._behind = dict.fromkeys(filter(self._is_behind, self._behind | head.moving))
        head.moving.clear()
        self._queue = list(self._behind)
        self._start_more()

    def _hasten(self, when: float) -> None:
        """A replica that is back must not wait out the pause that earlier failures have earned."""
        for service in self._head.table.services.values():
            if service.at_head.refresh_at > when and service.running and service.running.standbys:
                service.at_head.refresh_at = when

    def _is_behind(self, service: Service) -> bool:
        current, status = service.record.current, self._head.status
        if current is None or service.record.coordinator != self._head.me.name:
            return False
        if current.moves or (current.fpr.standbys and self._has_other_replicas(current)):
            return True
        if not current.tunnel_ids:
            return False
        abilities = {each.name: status.abilities_of(each.name) for each in current.platforms}
        known = {name: each for name, each in abilities.items() if each is not None}
        if len(known) < len(abilities):
            return False
        is_retired = any(each.key not in known[each.platform].keys for each in current.keys)
        return is_retired or all(each.seals for each in known.values()) != bool(current.secrets)

    def _has_other_replicas(self, current: Generation) -> bool:
        """Whether a new generation would be loaded on other replicas than this one is."""
        head, fpr = self._head, current.fpr
        able, unable = set[str](), set[str]()
        for each in fpr.all_platforms:
            # Asking also keeps the digests going, by which the head hears that it is back.
            is_up = each.name == head.me.name or head.peers.worth_trying(each)
            can = head.status.abilities_of(each.name)
            if can and is_up and not head.peers.error(each.name):
                (able if can.replicates else unable).add(each.name)
        if unable:
            # One that was left out is back, and can serve only by the signalled failover.
            return bool(current.stages) and not standby.needs_loading(fpr)
        loaded = {each.name for each in current.platforms}
        absent = {each.fpro.platform.name for each in fpr.standbys} - able - loaded
        wanted = {name for each in standby.stages_of(fpr, absent) for name in each.platforms}
        return bool(wanted & (able - loaded))

    def _is_ready(self, service: Service, current: Generation) -> bool:
        """Whether the head's record can be trusted, and the whole route would answer."""
        head, at_head, now = self._head, service.at_head, self._head.env.now()
        if at_head.jobs or service.record.unverified or now < at_head.refresh_at:
            return False
        if current.moves and service.record.keep_from < service.record.decided:
            # The earlier generation may still have news of flows.
            return False
        if commit.BEHIND in at_head.faults.values() or not all(at_head.agreement.values()):
            return False
        if any(not head.peers.error(each.name) for each in survey.stale_replicas(service)):
            return False
        peers = [head.peers.peer(each) for each in participants([current], head.me.name)]
        if current.stages:
            # The survey finds out whether the service can do without those that are down.
            peers = [each for each in peers if not (each.down or each.platform_error)]
        is_calm = (not (e.down or e.platform_error) for e in peers)
        is_settled = (now >= each.abilities_since + SETTLING_SECONDS for each in peers)
        return not head.status.platform_error and all(is_calm) and all(is_settled)

    def _start_more(self) -> None:
        while self._queue and self._running < MAX_AT_ONCE:
            service = self._queue.pop()
            current = service.record.current
            if current and self._is_behind(service) and self._is_ready(service, current):
                self._running += 1
                ended = partial(self._ended, service)
                self._head.jobs.set_up(service, current.fpr, current.by_admin, REFRESH, ended)

    def _ended(self, service: Service, reply: Reply) -> None:
        at_head = service.at_head
        at_head.refresh_error = "" if reply.ok else f"{reply.platform}: {reply.cause}"
        if at_head.refresh_error:
            log.warning("%s keeps its keys and replicas: %s", service.key, at_head.refresh_error)
        pause = 0 if reply.outcome is Outcome.DONE else 2 * at_head.refresh_pause
        at_head.refresh_pause = min(max(pause, FIRST_RETRY), MAX_RETRY)
        at_head.refresh_at = self._head.env.now() + at_head.refresh_pause
        self._running -= 1
        self._head.env.call_later(0, self._start_more)
