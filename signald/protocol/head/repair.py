"""Repairs a service whose copies on the platforms differ, by setting it up again."""

import logging

from flowsig.nslp import codec
from flowsig.nslp.model import Platform
from flowsig.nslp.nni import Report
from signald.protocol.core.state import Service, participants
from signald.protocol.head.context import HeadContext

RETRY_AFTER = 5.0

log = logging.getLogger(__name__)


def compare(
    head: HeadContext, service: Service, sender: Platform, report: Report
) -> list[Platform]:
    """Compares a participant's copy with the head's, and returns the platforms to ask as well.

    A copy that was damaged before it got its checksum looks sound, and it may be the head's own. So
    the head's is sent out anew only once another platform has the same.
    """
    current = service.record.current
    theirs = next((e.digest for e in report.holdings if current and e.stamp == current.stamp), b"")
    if current is None or not theirs:
        return []
    service.at_head.agreement[sender.name] = is_same = theirs == codec.digest(current)
    if all(service.at_head.agreement.values()):
        return []
    if not any(service.at_head.agreement.values()):
        others = participants([current], head.me.name)
        unheard = (each for each in others if each.name not in service.at_head.agreement)
        return [] if is_same else list(unheard)
    if not service.at_head.jobs and head.env.now() >= service.at_head.repair_at:
        service.at_head.repair_at = head.env.now() + RETRY_AFTER
        log.warning("%s: a platform's copy is damaged, and is replaced", service.key)
        head.jobs.set_up(service, current.fpr, current.by_admin, "mending", lambda _: None)
    return []
