"""signald's metrics."""

from collections.abc import Iterator

from flowsig.nslp.uni import EventKind, State
from flowsig.runtime import metrics
from signald.protocol.node import SignallingNode
from signald.uni.audit import Auditor


def samples(node: SignallingNode, auditor: Auditor, max_services: int) -> Iterator[metrics.Sample]:
    """Yields the present value of each metric. At most `max_services` are named as degraded."""
    me = node.me.name
    records = (each.record for each in node.services.values())
    headed = sum(each.coordinator == me and bool(each.live) for each in records)
    degraded = [key for key in auditor.events.degraded if node.table.coordinator(key) == me]
    yield metrics.SERVICES.of(max(headed - len(degraded), 0), me, State.ACTIVE)
    yield metrics.SERVICES.of(len(degraded), me, State.DEGRADED)
    for key in degraded[:max_services]:
        yield metrics.DEGRADED.of(1, me, key.head, key.tenant, key.service, key.flow)
    for name, peer in list(node.peers.known.items()):
        yield metrics.PEER_UP.of(not peer.down, me, name)
    for (kind, outcome), count in list(auditor.answered.items()):
        yield metrics.REQUESTS.of(count, me, kind.__name__.removesuffix("Request").lower(), outcome)
    yield from auditor.setup_seconds.samples(metrics.SETUP_SECONDS, me)
    for event in EventKind:
        if event is not EventKind.MISSED:
            yield metrics.EVENTS.of(auditor.events.counts[event], me, event)
