"""Works out which traffic the stored services would take, while their shares are not loaded.

The platform controller blocks that traffic, or the host would forward it past the middleboxes.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from flowsig.fpr import traffic
from flowsig.fpr.actions import TUNNELS
from flowsig.fpr.share import share_of
from flowsig.fpr.standby import seen_by
from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import ActionKind, Direction, Generation, ServiceKey
from flowsig.nslp.nni import Record

if TYPE_CHECKING:
    # The boot waits for this module, and has no use for what these two import.
    from signald.protocol.core.environment import Environment
    from signald.protocol.core.table import ServiceTable

_NO_TENANT = ""

log = logging.getLogger(__name__)


def request_for(records: Iterable[Record], me: str) -> api.Guard:
    """Returns the request that blocks the traffic of all generations in these records."""
    generations = (each for record in records for each in record.generations)
    return api.Guard(
        tuple(dict.fromkeys(each for one in generations for each in _awaited(one, me)))
    )


def _awaited(generation: Generation, me: str) -> Iterator[api.Awaited]:
    """Yields the traffic that a generation takes at each external interface of this platform.

    The boot waits for this, so it reads only the PMs that rewrite addresses.
    """
    position = generation.position(me)
    if position is None:
        return
    generation = seen_by(generation, me)
    fpro = generation.fpr.fpros[position]
    tunnelled = {each.interface for each in fpro.actions if each.kind in TUNNELS}
    for interface in (each for each in fpro.interfaces if each.name not in tunnelled):
        is_return = interface.direction is Direction.EGRESS
        try:
            filters = _taken_at(generation, position, interface.name, is_return)
        except (ValueError, LookupError) as error:
            log.warning("what %s takes is unknown, so all is held back: %s", generation.key, error)
            filters = ()
        if filters is not None:
            yield api.Awaited(interface.nic, filters, is_return)


def _taken_at(
    generation: Generation, position: int, interface: str, is_egress: bool
) -> traffic.Filters | None:
    """Returns the filters of the traffic that an interface takes: () for all, None for none."""
    share = share_of(
        generation, position, rewriters=catalogue.rewriter, is_plain=catalogue.is_plain
    )
    fpro, admitted = share.fpro, () if share.is_head else share.admitted
    if share.wire and not (admitted or fpro.actions_of(ActionKind.FILTER)):
        return ()
    if not is_egress:
        return traffic.taken(fpro, interface, admitted)
    courses = (each for each in traffic.courses(fpro) if each.egress == interface)
    leaving = (traffic.at_egress(fpro, each, admitted, catalogue.rewriter) for each in courses)
    feeding = [each for each in leaving if each is not None]
    return traffic.redirected(fpro, interface, traffic.union(feeding)) if feeding else None


class ForwardingGuard:
    """Keeps the controller's list of blocked traffic up to date as stored services are loaded."""

    def __init__(self, env: Environment, me: str, table: ServiceTable) -> None:
        self._env, self._me, self._table = env, me, table
        self.doubtful: list[Record] = []
        """What can be read of the damaged records, until another platform has given each back."""
        self._instance = ""
        self._awaited: set[ServiceKey] = set()
        self._told: set[tuple[ServiceKey, int]] | None = None

    def follow(self, health: api.Reply) -> None:
        """Sends a new list if it has changed. Call it with each good health reply."""
        if not health.guards:
            return
        if health.instance != self._instance:
            self._instance, self._awaited, self._told = (
                health.instance,
                set(self._table.services),
                None,
            )
        if returned := {each.key for each in self.doubtful if self._table.is_decided(each.key)}:
            self._awaited |= returned
            self.doubtful = [each for each in self.doubtful if each.key not in returned]
        services = filter(None, map(self._table.services.get, self._awaited))
        awaited = [each for each in services if each.record.generations and not each.share.active]
        self._awaited = {each.key for each in awaited}
        records = (*(each.record for each in awaited), *self.doubtful)
        news = {(each.key, each.live) for each in records}
        # While shares are still being loaded, the rules from the boot stay as they are.
        if news != self._told and not any(
            each.share.asking and not each.share.refusals for each in awaited
        ):
            self._told = news
            tell = partial(self._env.ask_platform, done=_log_refusal)
            self._env.compute(_NO_TENANT, partial(request_for, records, self._me), tell)


def _log_refusal(reply: api.Reply) -> None:
    if not reply.ok:
        log.error(
            "the host may forward the traffic of services that are not loaded: %s", reply.cause
        )
