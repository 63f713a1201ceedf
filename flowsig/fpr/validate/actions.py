"""Whether actions fit their interfaces, and tunnels their other ends."""

from flowsig.fpr import traffic
from flowsig.fpr.actions import ACTIONS
from flowsig.fpr.errors import InvalidFpr
from flowsig.fpr.validate.objects import by_name, check_action, check_address
from flowsig.nslp.model import (
    Action,
    ActionKind,
    Direction,
    Fpro,
    Interface,
)
from flowsig.pattern import PatternError
from flowsig.text import quoted, suggestion

MAX_UPLINKS = 8

_FILTERED_BORDER = (ActionKind.FILTER, ActionKind.TUN_BORDER)


def _external(fpro: Fpro, action: Action, name: str, direction: Direction | None) -> Interface:
    for interface in fpro.interfaces:
        if interface.name == name:
            if direction not in (None, interface.direction):
                raise InvalidFpr(
                    f"action {quoted(action.name)} ({action.kind}) needs an {direction}, "
                    f"but {quoted(name)} is an {interface.direction}"
                )
            return interface
    raise InvalidFpr(
        f"action {quoted(action.name)} names {quoted(name)}, "
        f"which is no external interface of {quoted(fpro.platform.name)}"
    )


def check_actions(fpro: Fpro) -> None:
    tunnels: dict[str, Action] = {}
    addressed: dict[tuple[ActionKind, str, bool], Action] = {}
    for action in fpro.actions:
        check_action(action)
        declared, rival = ACTIONS[action.kind], action
        _external(fpro, action, action.interface, declared.direction)
        if declared.is_tunnel:
            rival = tunnels.setdefault(action.interface, action)
        elif declared.is_one_per_family:
            place = (action.kind, action.interface, ":" in action.address)
            rival = addressed.setdefault(place, action)
        elif action.kind is ActionKind.CHECK:
            rival = addressed.setdefault((action.kind, action.interface, False), action)
        elif action.kind is ActionKind.REROUTE:
            _external(fpro, action, action.other_interface, Direction.EGRESS)
        if rival is not action:
            raise InvalidFpr(
                f"interface {quoted(action.interface)} takes one of the actions "
                f"{quoted(rival.name)} and {quoted(action.name)}, not both"
            )
    for action in fpro.actions:
        if not ACTIONS[action.kind].works_at_tunnel and action.interface in tunnels:
            if (action.kind, tunnels[action.interface].kind) == _FILTERED_BORDER:
                continue
            raise InvalidFpr(
                f"action {quoted(action.name)} ({action.kind}) would have no effect: "
                f"{quoted(action.interface)} carries the tunnel "
                f"{quoted(tunnels[action.interface].name)} only"
            )
    if len(fpro.actions_of(ActionKind.CHECK)) > MAX_UPLINKS:
        raise InvalidFpr(f"at most {MAX_UPLINKS} egresses of a platform can have a check")
    for action in fpro.actions_of(ActionKind.TUN_BORDER):
        near = fpro.interface(action.interface).address
        if (":" in near) != (":" in action.address) or near == action.address:
            raise InvalidFpr(
                f"tunnel {quoted(action.name)} needs two different addresses of one family, "
                f"not {near} and {action.address}"
            )
    for action in fpro.actions_of(ActionKind.ATTRACT_DNS):
        try:
            traffic.taken(fpro, action.interface, ())
        except PatternError as error:
            raise InvalidFpr(f"action {quoted(action.name)}: {error}") from None


def check_link(before: Fpro | None, after: Fpro | None) -> None:
    """Checks the tunnels between two neighbours. None stands for beyond an end of the route."""
    leaving = by_name("action", before.actions_of(ActionKind.TUN_DOWNSTREAM) if before else ())
    arriving = by_name("action", after.actions_of(ActionKind.TUN_UPSTREAM) if after else ())
    for action in leaving.values():
        _check_peer(action, arriving, after, "upstream", "next")
    for action in arriving.values():
        _check_peer(action, leaving, before, "downstream", "previous")
    if before is None or after is None:
        return
    for action in leaving.values():
        near = _external(before, action, action.interface, Direction.EGRESS)
        far = _external(after, action, action.other_interface, Direction.INGRESS)
        check_address(near.address, "interface", near.name)
        check_address(far.address, "interface", far.name)
        if (":" in near.address) != (":" in far.address) or near.address == far.address:
            raise InvalidFpr(
                f"tunnel {quoted(action.name)} needs two different addresses of one family, "
                f"not {near.address} and {far.address}"
            )


def _check_peer(
    action: Action, peers: dict[str, Action], there: Fpro | None, kind: str, which: str
) -> None:
    peer = peers.get(action.peer_action)
    if peer is None:
        cause = f"the route has no {which} platform"
        if there is not None:
            cause = (
                f"the {which} platform, {quoted(there.platform.name)}, has no {kind} action "
                f"{quoted(action.peer_action)}{suggestion(action.peer_action, peers)}"
            )
        raise InvalidFpr(f"tunnel {quoted(action.name)} has one end only: {cause}")
    if peer.peer_action != action.name:
        raise InvalidFpr(
            f"tunnel {quoted(action.name)} names {quoted(peer.name)} as its peer, but that names "
            f"{quoted(peer.peer_action)}{suggestion(peer.peer_action, [action.name])}"
        )
    if peer.interface != action.other_interface:
        raise InvalidFpr(
            f"tunnel {quoted(action.name)} ends at {quoted(action.other_interface)}, "
            f"but its peer {quoted(peer.name)} is at {quoted(peer.interface)}"
        )
