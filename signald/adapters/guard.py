"""Says what the stored services would take, so that the host forwards none of it unjudged.

`flowstream --protect` runs this module early in the boot. Later, signald says what is still left.
"""

from __future__ import annotations

import logging
import sqlite3
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flowsig.fpr import traffic
from flowsig.fpr.actions import TUNNELS
from flowsig.fpr.share import share_of
from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import ActionKind, Direction, Generation, ServiceKey
from flowsig.nslp.nni import Record
from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from signald.adapters import store

if TYPE_CHECKING:
    from signald.protocol.node import Node

_NO_TENANT = ""

log = logging.getLogger(__name__)


def request_for(records: Iterable[Record], me: str) -> api.Guard:
    generations = (each for record in records for each in record.generations)
    return api.Guard(
        tuple(dict.fromkeys(each for one in generations for each in _awaited(one, me)))
    )


def _awaited(generation: Generation, me: str) -> Iterator[api.Awaited]:
    """It reads no PM but those that rewrite addresses, since the boot waits for this."""
    position = generation.fpr.position(me)
    if position is None:
        return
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


class Guarding:
    """Follows the services that the platform did not hold when it was met."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.doubtful: list[Record] = []
        """The damaged records, until another platform has given each back."""
        self._instance = ""
        self._awaited: set[ServiceKey] = set()
        self._told: set[tuple[ServiceKey, int]] | None = None

    def follow(self, health: api.Reply) -> None:
        node = self._node
        if not health.guards:
            return
        if health.instance != self._instance:
            self._instance, self._awaited, self._told = health.instance, set(node.services), None
        if returned := {each.key for each in self.doubtful if _is_known(node, each.key)}:
            self._awaited |= returned
            self.doubtful = [each for each in self.doubtful if each.key not in returned]
        services = filter(None, map(node.services.get, self._awaited))
        awaited = [each for each in services if each.record.generations and not each.active]
        self._awaited = {each.key for each in awaited}
        records = (*(each.record for each in awaited), *self.doubtful)
        news = {(each.key, each.live) for each in records}
        # While shares are still being loaded, the rules from the boot stay as they are.
        if news != self._told and not any(each.asking and not each.refusals for each in awaited):
            self._told = news
            tell = partial(node.world.ask_platform, done=_complain)
            node.world.compute(_NO_TENANT, partial(request_for, records, node.me.name), tell)


def _is_known(node: Node, key: ServiceKey) -> bool:
    return key in node.services and bool(node.services[key].record.decided)


def _complain(reply: api.Reply) -> None:
    if not reply.ok:
        log.error(
            "the host may forward the traffic of services that are not loaded: %s", reply.cause
        )


def main() -> int:
    try:
        platform = settings.for_platform(sys.argv[1])
        stored = store.Store(platform.sigmgr.state_dir, platform.platform_id)
        contents = stored.read_copy(Path(tempfile.gettempdir()))
    except (StartError, OSError, sqlite3.Error) as error:
        print(f"cannot read the store: {error}", file=sys.stderr)
        return 1
    sys.stdout.buffer.write(
        api.encode(request_for((*contents.records, *contents.doubtful), platform.platform_id))
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
