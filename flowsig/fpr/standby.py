"""The route as it is once a standby has taken a platform's place."""

from msgspec.structs import replace

from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp.model import ActionKind, Direction, Fpr, Fpro, Standby
from flowsig.text import quoted

_TUNNELS = {ActionKind.TUN_UPSTREAM: Direction.INGRESS, ActionKind.TUN_DOWNSTREAM: Direction.EGRESS}


def switched(fpr: Fpr, standby: Standby) -> Fpr:
    """Returns the route after a failover.

    The tunnels move to the standby, and the platform that had them becomes its standby.
    """
    name, position = standby.fpro.platform.name, fpr.position(standby.replaces)
    if not position or position == len(fpr.fpros) - 1:
        raise InvalidFpr(
            f"the standby {quoted(name)} is for {quoted(standby.replaces)}, "
            "which is not between the head and the tail"
        )
    before, old, after = fpr.fpros[position - 1 : position + 2]
    new_names = {}
    for kind, direction in _TUNNELS.items():
        tunnels = old.actions_of(kind)
        interfaces = [each for each in standby.fpro.interfaces if each.direction is direction]
        if len(tunnels) != 1 or len(interfaces) != 1 or standby.fpro.actions_of(kind):
            raise InvalidFpr(
                f"the standby {quoted(name)} needs one {direction} and no tunnel of its own, and "
                f"{quoted(standby.replaces)} one {kind} action, for the one to take over the other"
            )
        new_names[tunnels[0].interface] = interfaces[0].name
    moved = tuple(
        replace(each, interface=new_names[each.interface])
        for each in old.actions
        if each.kind in _TUNNELS
    )

    def rejoined(fpro: Fpro) -> Fpro:
        actions = (
            replace(each, other_interface=new_names.get(each.other_interface, each.other_interface))
            for each in fpro.actions
        )
        return replace(fpro, actions=tuple(actions))

    new = replace(standby.fpro, actions=standby.fpro.actions + moved)
    retired = replace(old, actions=tuple(each for each in old.actions if each.kind not in _TUNNELS))
    others = (
        replace(each, replaces=name) if each.replaces == standby.replaces else each
        for each in fpr.standbys
        if each != standby
    )
    middle = (rejoined(before), new, rejoined(after))
    return replace(
        fpr,
        fpros=(*fpr.fpros[: position - 1], *middle, *fpr.fpros[position + 2 :]),
        standbys=(*others, Standby(name, retired)),
    )
