"""Moves the services that this platform heads off a dead platform, onto their standbys.

This is for routes whose standbys cannot be loaded in advance, as with a platform plugin. Elsewhere
the platforms choose the path themselves.
"""

import logging
from functools import partial

from flowsig.fpr.standby import switched
from flowsig.nslp.uni import Reply
from signald.protocol.core.state import Service
from signald.protocol.head.context import HeadContext
from signald.protocol.peers import Peer

DEAD_AFTER = 1.0
"""Seconds until a lost peer counts as dead. sigmgr restarts a daemon in less than that."""
RETRY_AFTER = 5.0

log = logging.getLogger(__name__)


def watch(head: HeadContext, peer: Peer) -> None:
    """Starts to fail over from a peer that is down.

    It retries until the peer is back or forgotten.
    """
    head.env.call_later(DEAD_AFTER, partial(_try, head, peer, peer.down_since, 0))


def _try(head: HeadContext, peer: Peer, since: float, tries: int) -> None:
    name = peer.platform.name
    if not peer.down or peer.down_since != since or head.peers.known.get(name) is not peer:
        return
    head.env.call_later(RETRY_AFTER, partial(_try, head, peer, since, tries + 1))
    for key in [key for bucket in peer.entries for key in bucket]:
        service = head.table.services[key]
        current = service.record.current
        if (
            service.record.coordinator != head.me.name
            or current is None
            or current.stages
            or service.at_head.jobs
            or service.record.unverified
        ):
            continue
        standbys = [each for each in current.fpr.standbys if each.replaces == name]
        if standbys:
            fpr = switched(current.fpr, standbys[tries % len(standbys)])
            head.jobs.set_up(
                service, fpr, current.by_admin, "failover", partial(_log, service, name)
            )


def _log(service: Service, name: str, reply: Reply) -> None:
    if reply.ok:
        log.warning("%s has moved from %s to its standby", service.key, name)
    else:
        log.error("%s cannot move from %s: %s: %s", service.key, name, reply.platform, reply.cause)
