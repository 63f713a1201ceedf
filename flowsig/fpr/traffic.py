"""Which traffic reaches each external interface, once filters, redirects and PMs have acted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, summarize_address_range
from typing import NamedTuple, Protocol

from flowsig.nslp.model import Action, ActionKind, Connection, Direction, Fpro, Pm
from flowsig.nslp.platform_api import Check
from flowsig.pattern import Box, PatternError, Span, names, parse_filter

Filters = tuple[str, ...]
"""Patterns, of which a packet must match one. An empty tuple stands for all traffic."""

_MAX_PAIRS = 4096
_LEAVING_TUNNELS = (ActionKind.TUN_DOWNSTREAM, ActionKind.TUN_BORDER)
_PORT_PROTOCOLS = {
    names.TCP: "tcp",
    names.UDP: "udp",
    names.SCTP: "sctp",
    names.DCCP: "dccp",
    names.UDPLITE: "udplite",
}


class Claim(NamedTuple):
    """An address that a PM stands for: at the route's first ingress, or at its last egress."""

    side: Direction
    address: IPv4Address | IPv6Address
    ports: Span | None = None
    """If the address is the host's own, only these TCP and UDP ports and echo ids are claimed."""
    protocol: int = 0
    """If it is not 0, the ports are claimed for this protocol alone."""
    is_implied: bool = False
    """An administrator's service has it without `claim-addresses`."""


class Rewriter(Protocol):
    claims: tuple[Claim, ...]
    checks: tuple[Check, ...]
    borrows_address: bool

    def config_at(self, outside: Sequence[IPv4Address], is_beside_host: bool) -> str: ...

    def rewritten(self, boxes: Sequence[Box]) -> Sequence[Box]: ...


Rewriters = Callable[[Pm], Rewriter | None]
"""Gives the PM's module if it may change addresses, and None otherwise."""
IsPlain = Callable[[Pm], bool]
"""Tells quickly that a PM changes no address. False means that it may."""


class Course(NamedTuple):
    """One path through a platform, from an ingress along connections to an egress."""

    ingress: str
    hops: tuple[Connection, ...]
    egress: str
    reroute: Action | None = None
    """The reroute that sends traffic to this egress, if the connections lead to another."""


def courses(fpro: Fpro) -> list[Course]:
    """Returns every path through an FPRO, which must be valid and complete."""
    leaving: dict[str, list[Connection]] = {}
    for each in fpro.connections:
        leaving.setdefault(each.source, []).append(each)
    ingresses = (each.name for each in fpro.interfaces if each.direction is Direction.INGRESS)
    found, unfinished = [], [Course(name, (), name) for name in ingresses][::-1]
    while unfinished:
        ingress, hops, at, _ = course = unfinished.pop()
        if at in leaving:
            unfinished += (Course(ingress, (*hops, hop), hop.target) for hop in leaving[at][::-1])
            continue
        found.append(course)
        for action in actions_at(fpro, ActionKind.REROUTE, at):
            found.append(Course(ingress, hops, action.other_interface, action))
    others = uplinks(fpro)
    return found + [
        course._replace(egress=other)
        for course in found
        for other in others
        if course.egress in others and other != course.egress
    ]


def uplinks(fpro: Fpro) -> list[str]:
    """Names the egresses that have a check, in the order in which they stand in for each other."""
    checked = {each.interface for each in fpro.actions_of(ActionKind.CHECK)}
    return [each.name for each in fpro.interfaces if each.name in checked]


def actions_at(fpro: Fpro, kind: ActionKind, interface: str) -> list[Action]:
    """Returns the actions of one kind at one interface."""
    return [each for each in fpro.actions if each.kind is kind and each.interface == interface]


def outside_addresses(fpro: Fpro) -> dict[str, IPv4Address]:
    """Returns the IPv4 address of each egress that has no tunnel. A floating one comes first."""
    tunnelled = {e.interface for kind in _LEAVING_TUNNELS for e in fpro.actions_of(kind)}
    found: dict[str, IPv4Address] = {}
    for each in fpro.interfaces:
        if each.direction is Direction.EGRESS and each.name not in tunnelled:
            floating = (e.address for e in actions_at(fpro, ActionKind.FLOATING, each.name))
            for address in map(ip_address, (*floating, each.address)):
                if isinstance(address, IPv4Address) and int(address):
                    found.setdefault(each.name, address)
    return found


def taken(fpro: Fpro, ingress: str, admitted: Filters) -> Filters:
    """Returns the traffic that an ingress lets in.

    Raises PatternError if its filters leave nothing for a claimed address.
    """
    filters = tuple(each.pattern for each in actions_at(fpro, ActionKind.FILTER, ingress))
    if not actions_at(fpro, ActionKind.ATTRACT_DNS, ingress):
        return filters or admitted
    address = fpro.interface(ingress).address
    if narrowed := _common(filters, f"dst host {address}"):
        return narrowed
    raise PatternError(f"the filters of its ingress take nothing for {address}")


def redirected(fpro: Fpro, interface: str, filters: Filters) -> Filters:
    """Returns what the traffic looks like after an interface's redirects."""
    actions = actions_at(fpro, ActionKind.REDIRECT, interface)
    if not actions:
        return filters
    boxes = boxes_of(filters)
    for action in actions:
        boxes = [_redirected(box, action) for box in boxes]
    return texts_of(boxes)


def along(fpro: Fpro, course: Course, admitted: Filters, rewriters: Rewriters) -> list[Filters]:
    """Returns the traffic that may reach each hop of a course, and then its end."""
    found = [redirected(fpro, course.ingress, taken(fpro, course.ingress, admitted))]
    pms = {pm.name: pm for pm in fpro.pms}
    for hop in course.hops:
        filters = found[-1]
        if hop.pm and (rewriter := rewriters(pms[hop.pm])):
            before = boxes_of(filters)
            after = list(rewriter.rewritten(before))
            filters = filters if after in ([], before) else texts_of(after)
        found.append(filters)
    return found


def at_egress(
    fpro: Fpro, course: Course, admitted: Filters, rewriters: Rewriters
) -> Filters | None:
    """Returns the traffic that may reach a course's egress, ahead of its redirects, or None."""
    filters = along(fpro, course, admitted, rewriters)[-1]
    if course.reroute is None:
        return filters
    try:
        return _common(filters, course.reroute.pattern) or None
    except PatternError:
        # The pattern is more than a filter can hold, so any of the traffic may match it.
        return filters


def may_be_rewritten(fpros: Sequence[Fpro], is_plain: IsPlain | None) -> bool:
    """Whether addresses may change on these platforms. Without `is_plain`, any PM may do that."""
    return any(
        fpro.actions_of(ActionKind.REDIRECT)
        or not all(is_plain and is_plain(pm) for pm in fpro.pms)
        for fpro in fpros
    )


def tunnelled_on(fpro: Fpro, admitted: Filters, rewriters: Rewriters) -> Filters:
    """Returns the traffic that a platform sends on to the next one."""
    egresses = {each.interface for each in fpro.actions_of(ActionKind.TUN_DOWNSTREAM)}
    reaching = ((each.egress, at_egress(fpro, each, admitted, rewriters)) for each in courses(fpro))
    return union(
        [
            redirected(fpro, egress, filters)
            for egress, filters in reaching
            if egress in egresses and filters is not None
        ]
    )


def union(several: Sequence[Filters]) -> Filters:
    """Joins sets of filters. If one of them stands for all traffic, so does the result."""
    return tuple(dict.fromkeys(text for each in several for text in each)) if all(several) else ()


def boxes_of(filters: Filters) -> list[Box]:
    """Turns filters into boxes, which can be compared."""
    boxes = [box for each in filters for box in parse_filter(each)]
    return boxes or [Box.everything(4), Box.everything(6)]


def common_boxes(boxes: Iterable[Box], others: Sequence[Box]) -> list[Box]:
    """Returns the intersection of two lists of boxes."""

    def meet(one: Box, other: Box) -> Box:
        pairs = zip(one.spans, other.spans, strict=True)
        return Box(one.family, *(Span(max(a.low, b.low), min(a.high, b.high)) for a, b in pairs))

    return [meet(one, other) for one in boxes for other in others if one.overlaps(other)]


def _common(filters: Filters, pattern: str) -> Filters:
    boxes, others = boxes_of(filters), parse_filter(pattern)
    if len(boxes) * len(others) > _MAX_PAIRS:
        raise PatternError(f"the filters have more than {_MAX_PAIRS} alternatives")
    return texts_of(common_boxes(boxes, others))


def _redirected(box: Box, action: Action) -> Box:
    target = ip_address(action.address)
    if box.family != target.version:
        return box
    box = box._replace(destination=Span(int(target), int(target)))
    if action.port and box.protocol.low in _PORT_PROTOCOLS:
        return box._replace(destination_ports=Span(action.port, action.port))
    return box


def texts_of(boxes: Iterable[Box]) -> Filters:
    """Turns boxes back into filters."""
    return tuple(dict.fromkeys(_text(each) for box in boxes for each in _with_prefixes(box)))


def _with_prefixes(box: Box) -> Iterator[Box]:
    kind = IPv4Address if box.family == 4 else IPv6Address

    def prefixes(span: Span) -> list[Span]:
        return list(map(Span.of, summarize_address_range(kind(span.low), kind(span.high))))

    for source in prefixes(box.source):
        for destination in prefixes(box.destination):
            yield box._replace(source=source, destination=destination)


def _text(box: Box) -> str:
    whole, terms = Box.everything(box.family), []
    kind, bits = (IPv4Address, 32) if box.family == 4 else (IPv6Address, 128)
    for side, span in (("src", box.source), ("dst", box.destination)):
        if span != whole.source:
            terms.append(f"{side} net {kind(span.low)}/{span.prefix_length(bits)}")
    terms = terms or [f"ip{box.family}"]
    ports = [
        f"{_PORT_PROTOCOLS[box.protocol.low]} {side} port {low}" + f"-{high}" * (low != high)
        for side, (low, high) in (("src", box.source_ports), ("dst", box.destination_ports))
        if (low, high) != whole.source_ports and box.protocol.low in _PORT_PROTOCOLS
    ]
    if box.protocol != whole.protocol:
        terms += ports or [f"proto {box.protocol.low}"]
    return " and ".join(terms)
