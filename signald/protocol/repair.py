"""At the head: mends a service whose copies differ."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from flowsig.nslp import codec
from flowsig.nslp.model import Platform
from flowsig.nslp.nni import Report
from signald.protocol.state import Service

if TYPE_CHECKING:
    from signald.protocol.node import Node

DIFFERS = "its copy of the service differs from the head's; apply the service again from its file"
RETRY_AFTER = 5.0

log = logging.getLogger(__name__)


def compare(node: Node, service: Service, sender: Platform, report: Report) -> list[Platform]:
    """Gives the platforms whose word is still wanted.

    A copy that was damaged before it got its checksum looks sound, and it may be the head's own.
    So the head's is sent out anew only once another platform has the same.
    """
    current = service.record.current
    theirs = next((e.digest for e in report.holdings if current and e.stamp == current.stamp), b"")
    if current is None or not theirs:
        return []
    service.agreement[sender.name] = is_same = theirs == codec.digest(current)
    if all(service.agreement.values()):
        return []
    if not any(service.agreement.values()):
        unheard = (e for e in current.fpr.platforms[1:] if e.name not in service.agreement)
        return [] if is_same else list(unheard)
    if not service.jobs and node.world.now() >= service.mend_at:
        service.mend_at = node.world.now() + RETRY_AFTER
        log.warning("%s: a platform's copy is damaged, and is replaced", service.key)
        node.set_up(service, current.fpr, current.by_admin, "mending", lambda _: None)
    return []
