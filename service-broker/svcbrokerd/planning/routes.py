"""Writes a solution out as an FPR: interfaces, PMs, connections and tunnels."""

from itertools import pairwise

from msgspec.structs import replace

from flowsig.nslp.broker import Attachment, Placed, Registration
from flowsig.nslp.model import (
    Action,
    ActionKind,
    Connection,
    Direction,
    Fpr,
    Fpro,
    Interface,
    Pm,
    Standby,
)
from flowsig.text import quoted
from svcbrokerd.domain import Border, End, Infeasible, Segment, Solution, View


def fpr_of(
    view: View,
    segment: Segment,
    solution: Solution,
    entry: Border | None,
    exit: Border | None,
    name: str,
) -> Fpr:
    """Writes a solution out as an FPR, with a tunnel at each border that is given."""
    pms, fpros = {each.name: each.as_pm() for each in solution.chain}, []
    route, standbys = solution.part.route, []
    for first in route:
        own = tuple(pms[each] for each in first.pms)
        fpros.append(fpro_of(*_offered(view, first), own))
        for each in first.replicas:
            fpro = fpro_of(*_offered(view, each), own)
            filters = _filters(segment, fpro) if first is route[0] else ()
            standbys.append(Standby(first.platform, _with_actions(fpro, *filters), each.is_active))
    fpros = joined(fpros)
    ingress, egress = fpros[0].interfaces[0], fpros[-1].interfaces[1]
    inside = _floating(segment.entry, ingress, _offered(view, route[0])[1])
    outside = _floating(segment.exit, egress, _offered(view, route[-1])[2])
    filters = _filters(segment, fpros[0])
    fpros[0] = _with_actions(fpros[0], *filters, *_border(ingress, entry), *inside)
    fpros[-1] = _with_actions(fpros[-1], *_border(egress, exit), *outside)
    return Fpr(
        name,
        tuple(fpros),
        tuple(standbys),
        expectations=segment.expectations,
        confined_to=segment.confined_to,
        encrypt=segment.encrypt,
        heartbeat_ms=segment.heartbeat_ms,
    )


def _offered(view: View, placed: Placed) -> tuple[Registration, Attachment, Attachment]:
    platform = view.platforms.get(placed.platform)
    nics = {each.nic: each for each in platform.attachments} if platform else {}
    if platform is None or not nics.keys() >= {placed.ingress, placed.egress}:
        raise Infeasible("path", f"{placed.platform} has gone since the plan was made")
    return platform, nics[placed.ingress], nics[placed.egress]


def _filters(segment: Segment, head: Fpro) -> tuple[Action, ...]:
    return tuple(
        Action(f"filter:{number}", ActionKind.FILTER, head.interfaces[0].name, pattern=text)
        for number, text in enumerate(segment.traffic, 1)
    )


def _floating(end: End, interface: Interface, nic: Attachment) -> list[Action]:
    return [
        Action(
            f"floating-{interface.name}-{each}", ActionKind.FLOATING, interface.name, address=each
        )
        for each in sorted(set(nic.floating))
        if not end.provider
    ]


def fpro_of(
    platform: Registration, ingress: Attachment, egress: Attachment, pms: tuple[Pm, ...] = ()
) -> Fpro:
    name = platform.platform.name
    interfaces = (
        Interface(f"{name}:ingress", ingress.nic, Direction.INGRESS, ingress.address),
        Interface(f"{name}:egress", egress.nic, Direction.EGRESS, egress.address),
    )
    return connected(Fpro(platform.platform, interfaces, pms))


def only(interfaces: tuple[Interface, ...], direction: Direction, owner: str) -> Interface:
    found = [each for each in interfaces if each.direction is direction]
    if len(found) != 1:
        raise Infeasible("path", f"{quoted(owner)} needs exactly one {direction}, not {len(found)}")
    return found[0]


def external_interface(fpro: Fpro, direction: Direction) -> Interface:
    return only(fpro.interfaces, direction, fpro.platform.name)


def connected(fpro: Fpro) -> Fpro:
    """Returns the FPRO with its PMs connected in a row, in their order."""
    steps, last = [], external_interface(fpro, Direction.INGRESS).name
    for pm in fpro.pms:
        into, out = (only(pm.ports, each, pm.name).name for each in Direction)
        steps += [(last, into, ""), (into, out, pm.name)]
        last = out
    steps.append((last, external_interface(fpro, Direction.EGRESS).name, ""))
    made = tuple(Connection(f"from-{source}", source, target, pm) for source, target, pm in steps)
    return replace(fpro, connections=made)


def joined(fpros: list[Fpro]) -> list[Fpro]:
    """Returns the FPROs with a tunnel between all neighbours that have none."""
    made = list(fpros)
    for position, (before, after) in enumerate(pairwise(fpros)):
        if not before.actions_of(ActionKind.TUN_DOWNSTREAM):
            out, into = (
                external_interface(before, Direction.EGRESS).name,
                external_interface(after, Direction.INGRESS).name,
            )
            made[position] = _with_actions(
                made[position], _tunnel(ActionKind.TUN_DOWNSTREAM, out, into)
            )
            made[position + 1] = _with_actions(after, _tunnel(ActionKind.TUN_UPSTREAM, into, out))
    return made


def _tunnel(kind: ActionKind, near: str, far: str) -> Action:
    return Action(f"tunnel-{near}", kind, near, f"tunnel-{far}", far)


def _border(interface: Interface, far_end: Border | None) -> list[Action]:
    if far_end is None:
        return []
    action = Action(f"border-{interface.name}", ActionKind.TUN_BORDER, interface.name)
    return [
        replace(
            action,
            address=far_end.address,
            tunnel_id=far_end.tunnel_id,
            secret=far_end.secret,
            own_key=far_end.own_key,
            peer_key=far_end.peer_key,
            peer_port=far_end.peer_port,
        )
    ]


def _with_actions(fpro: Fpro, *actions: Action) -> Fpro:
    return replace(fpro, actions=(*fpro.actions, *actions))
