"""Which of a platform's other services may take a packet. There may be thousands that cannot."""

from collections.abc import Iterable, Sequence

from flowsig.check.model.from_fpr import Service
from flowsig.check.packets.fields import headers_of, values_of
from flowsig.check.trace import Trace
from flowsig.fpr import traffic
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import ActionKind, Fpr
from flowsig.pattern import Box, Span


def concerned(services: Sequence[Service], traces: Iterable[Trace]) -> list[Service]:
    """Returns the services that have a NIC at which one of the packets comes in, and
    may match it."""
    arrivals = {((each.edge.platform, each.edge.nic), _flow(each.frame)) for each in traces}
    return [
        each
        for each in services
        if any(place in _places(each.fpr) and _may_take(each.fpr, flow) for place, flow in arrivals)
    ]


def _places(fpr: Fpr) -> set[tuple[str, str]]:
    return {(fpro.platform.name, each.nic) for fpro in fpr.fpros for each in fpro.interfaces}


def _flow(frame: bytes) -> Box | None:
    """Reads a frame's flow quickly. Returns None if only the full parser can tell."""
    at, values = headers_of(frame), values_of(frame)
    if at.is_icmp_error or "dst" not in values:
        return None
    whole, names = Box.everything(at.family), ("src", "dst", "proto", "sport", "dport")
    spans = (
        Span(values[name], values[name]) if name in values else span
        for name, span in zip(names, whole.spans, strict=True)
    )
    return Box(at.family, *spans)


def _may_take(fpr: Fpr, flow: Box | None) -> bool:
    head = fpr.fpros[0]
    filters = head.actions_of(ActionKind.FILTER)
    is_filtered = len({each.interface for each in filters}) == len(head.interfaces) - 1
    may_rewrite = traffic.may_be_rewritten(fpr.fpros, catalogue.is_plain)
    is_plain = not (may_rewrite or head.actions_of(ActionKind.ATTRACT_DNS))
    if flow is None or not (is_filtered and is_plain):
        return True
    boxes = traffic.boxes_of(tuple(each.pattern for each in filters))
    return any(each.overlaps(flow) or each.overlaps(flow.swapped()) for each in boxes)
