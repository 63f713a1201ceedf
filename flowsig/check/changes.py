"""What a request changes. A new refusal applies only to that, so stored services go on."""

from collections.abc import Hashable, Iterator
from functools import reduce
from ipaddress import ip_address
from itertools import islice

from flowsig import pattern
from flowsig.fpr import moves, protection, traffic
from flowsig.fpr.actions import INNER_TUNNELS
from flowsig.fpr.standby import MAX_MIXTURES, fpro_of, mixtures, switched
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Action, ActionKind, Direction, Expected, Fpr, Fpro, Pm
from flowsig.nslp.premise import Premise, PremiseKind
from flowsig.pattern.pitfalls import pitfall
from flowsig.text import quoted

_TAKING = (ActionKind.FILTER, ActionKind.ATTRACT_DNS)


def refusal(fpr: Fpr, current: Fpr | None) -> str:
    """Says why a PM, pattern or border that this FPR adds or changes is refused.

    A moved PM never is.
    """
    judged = {(pm.type, pm.config) for pm in all_pms(current)} if current else set()
    for pm in all_pms(fpr):
        if (pm.type, pm.config) not in judged and (cause := catalogue.refusal(pm)):
            return f"PM {pm.name}: {cause}"
        judged.add((pm.type, pm.config))
    known = {text for _, text in _patterns(current)} if current else set()
    for place, text in _patterns(fpr):
        if text not in known and (cause := pitfall(text)):
            return f"{place} {quoted(text)}: {cause}"
    if list(islice(mixtures(fpr), MAX_MIXTURES, MAX_MIXTURES + 1)):
        return (
            f"its replicas differ so much that over {MAX_MIXTURES} routes would need checking; "
            "let more of them run their platforms' own PMs"
        )
    return _unshared(fpr) or protection.unstated_border(fpr, current)


def _unshared(fpr: Fpr) -> str:
    """Says what keeps a stage from having active replicas: a flow must have an owner."""
    for replica in (each for each in fpr.standbys if each.is_active):
        cause = f"so its flows cannot be shared with {quoted(replica.fpro.platform.name)}"
        for pm in (*replica.fpro.pms, *fpro_of(fpr, replica.replaces).pms):
            if why := why_unshared(pm):
                return f"{why}, {cause}; use standby-for"
    return ""


def why_unshared(pm: Pm) -> str:
    """Says why a PM's flows have no owner among active replicas, or returns ""."""
    if catalogue.traits(pm).works_on_frames:
        return f"PM {pm.name} works on whole frames"
    if not catalogue.traits(pm).divides_by_client and catalogue.rewriter(pm):
        return f"PM {pm.name} may change addresses in any way"
    return ""


def losses(fpr: Fpr, current: Fpr | None) -> Iterator[str]:
    """Which standing connections end if this FPR replaces the current one."""
    if current is None:
        return
    redirecting = {fpro.platform.name: fpro for fpro in fpr.all_fpros}
    wanted = {(e.platform.name, pm.name, pm.type): pm for e in fpr.all_fpros for pm in e.pms}
    for before, after in moves.moved(current, fpr):
        target, arrived = next(iter(after.items()))
        for platform, pm in before.items():
            wanted[platform, pm.name, pm.type] = arrived
            if pm is moves.REDIRECTS:
                redirecting[platform] = fpro_of(fpr, target)
    for fpro in current.fpros:
        for pm in fpro.pms:
            heir = wanted.get((fpro.platform.name, pm.name, pm.type))
            if heir != pm:
                yield from (f"PM {pm.name}: {each}" for each in catalogue.losses(pm, heir))
        now = redirecting.get(fpro.platform.name)
        kept = now.actions_of(ActionKind.REDIRECT) if now else ()
        for action in fpro.actions_of(ActionKind.REDIRECT):
            if _effect(action) not in map(_effect, kept):
                yield f"connections that {fpro.platform.name} redirects to {action.address} end"


def text_size(fpr: Fpr) -> int:
    """Counts the characters that `refusal` may have to read."""
    return sum(len(pm.config) for pm in all_pms(fpr)) + sum(len(text) for _, text in _patterns(fpr))


def all_pms(fpr: Fpr) -> Iterator[Pm]:
    """Yields every PM of a route, those of its standbys included."""
    return (pm for fpro in fpr.all_fpros for pm in fpro.pms)


def _patterns(fpr: Fpr) -> Iterator[tuple[str, str]]:
    for fpro in fpr.all_fpros:
        yield from ((f"the {each.kind}", each.pattern) for each in fpro.actions if each.pattern)
    yield from ((f"the expectation {each.demand}", each.pattern) for each in fpr.expectations)


def unaffected(fpr: Fpr, current: Fpr | None) -> tuple[Expected, ...]:
    """Returns the expectations in force that this FPR cannot break, as it treats packets alike."""
    if current is None or not _treatments(fpr) <= _treatments(current):
        return ()
    return _kept(fpr, current)


def in_place(fpr: Fpr, current: Fpr | None) -> tuple[Expected, ...]:
    """Returns the expectations in force, if this FPR takes the same traffic on the same NICs."""
    return _kept(fpr, current) if current and _ends(fpr) == _ends(current) else ()


def is_alike(fpr: Fpr, current: Fpr | None) -> bool:
    """Whether it takes the same traffic, and does the same to it."""
    if current is None or _ends(fpr) != _ends(current):
        return False
    return _treatments(fpr) <= _treatments(current)


def _kept(fpr: Fpr, current: Fpr) -> tuple[Expected, ...]:
    is_same = _members(fpr) == _members(current)
    kept = (each for each in fpr.expectations if each in current.expectations)
    return tuple(each for each in kept if is_same or "@" not in each.pattern)


def _members(fpr: Fpr) -> Hashable:
    return frozenset(each.identity for each in fpr.sets)


def _treatments(fpr: Fpr) -> set[Hashable]:
    others = (reduce(switched, each, fpr) for each in islice(mixtures(fpr), MAX_MIXTURES))
    return {_treatment(each) for each in (fpr, *others)}


def _treatment(fpr: Fpr) -> Hashable:
    """Sums up what packets meet, in order, without names or platforms, so that routes can be
    compared.
    """
    steps: list[Hashable] = [any(each.is_wire for each in fpr.fpros[0].interfaces)]
    steps += fpr.confined_to, _members(fpr)
    for fpro in fpr.fpros:
        paths = [tuple(_along(fpro, each)) for each in traffic.courses(fpro)]
        # Where ways part, their names tell which of the next platform's they lead to.
        steps += paths[0] if len(paths) == 1 else [(*paths, fpro.connections, fpro.actions)]
    return tuple(steps)


def _along(fpro: Fpro, course: traffic.Course) -> Iterator[Hashable]:
    def at(interface: str) -> Iterator[Hashable]:
        own = (each for each in fpro.actions if each.interface == interface)
        idle = (*INNER_TUNNELS, ActionKind.FORWARD, ActionKind.FLOATING, ActionKind.ANNOUNCE)
        return (_effect(each) for each in own if each.kind not in idle)

    pms = {pm.name: pm for pm in fpro.pms}
    yield from at(course.ingress)
    for hop in course.hops:
        if hop.pm and not catalogue.traits(pm := pms[hop.pm]).is_passive:
            ports = (
                (each.nic, each.number, each.name in (hop.source, hop.target)) for each in pm.ports
            )
            yield pm.type, pm.config, pm.required, *ports
    yield from at(course.egress)


def _effect(action: Action) -> Hashable:
    return action.kind, action.pattern, action.address, action.port


def _ends(fpr: Fpr) -> set[Hashable]:
    found: set[Hashable] = set()
    for fpro in fpr.fpros:
        for each in fpro.interfaces:
            actions = [action for action in fpro.actions if action.interface == each.name]
            if not any(action.kind in INNER_TUNNELS for action in actions):
                taken = frozenset(_effect(action) for action in actions if action.kind in _TAKING)
                found.add((fpro.platform.name, each.nic, each.direction, taken))
    return found


def premises(fpr: Fpr, current: Fpr | None) -> Iterator[Premise]:
    """What this FPR newly takes for granted of its hosts."""
    yield from _intake_premises(fpr, current)
    judged = {(pm.type, pm.config) for pm in all_pms(current)} if current else set()
    for fpro in fpr.fpros[1:]:
        # Each platform works out for itself what a NAT makes of the traffic.
        nats = (pm for pm in all_pms(fpr) if catalogue.traits(pm).gets_address)
        for pm in dict.fromkeys((*fpro.pms, *nats)):
            if (pm.type, pm.config) not in judged and (what := catalogue.novelty(pm)):
                yield Premise(fpro.platform.name, PremiseKind.UPGRADED, f"PM {pm.name} {what}")


def _intake_premises(fpr: Fpr, current: Fpr | None) -> Iterator[Premise]:
    """Yields the premises that a new filter or redirect gets traffic, besides that for the host."""
    head = fpr.fpros[0]
    ingresses = [each for each in head.interfaces if each.direction is Direction.INGRESS]
    if head.actions_of(ActionKind.TUN_BORDER) or any(each.is_wire for each in ingresses):
        return
    redirects = _redirects(fpr)
    filters = head.actions_of(ActionKind.FILTER)
    boxes = traffic.boxes_of(tuple(each.pattern for each in filters))
    if not redirects and any(box.destination.low != box.destination.high for box in boxes):
        return
    is_moved = current is None or _ends(fpr) != _ends(current)
    keeps_family = not any(catalogue.traits(pm).may_change_family for pm in all_pms(fpr))
    for target in redirects if is_moved or not current else redirects - _redirects(current):
        family = ip_address(target).version * keeps_family
        what = f"the redirect to {target} can never match"
        yield Premise(head.platform.name, PremiseKind.TAKES, what, family=family)
    if is_moved and not redirects:
        yield Premise(head.platform.name, PremiseKind.TAKES, "the filter can never match")


def _redirects(fpr: Fpr) -> set[str]:
    return {each.address for fpro in fpr.fpros for each in fpro.actions_of(ActionKind.REDIRECT)}


def nested(inner: Fpr, outer: Fpr) -> Iterator[tuple[str, str]]:
    """Yields each ingress of the inner route's head that takes traffic from one of the outer's."""
    for name, nic, boxes in _intake(inner.fpros[0]):
        for other, other_nic, other_boxes in _intake(outer.fpros[0]):
            if nic == other_nic and pattern.contains(other_boxes, boxes):
                yield name, other


def _intake(head: Fpro) -> list[tuple[str, str, list[pattern.Box]]]:
    """Lists what each of a head's ingresses takes.

    The result is kept with the FPRO, since one request may look at every service of a tenant.
    """
    if "intake" not in head.__dict__:
        borders = {each.interface for each in head.actions_of(ActionKind.TUN_BORDER)}
        head.__dict__["intake"] = [
            (each.name, each.nic, traffic.boxes_of(traffic.taken(head, each.name, ())))
            for each in head.interfaces
            if each.direction is Direction.INGRESS and each.name not in borders
        ]
    found: list[tuple[str, str, list[pattern.Box]]] = head.__dict__["intake"]
    return found
