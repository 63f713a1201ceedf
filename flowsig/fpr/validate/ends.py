"""Checks of the replicas of a route's head and tail."""

from flowsig.fpr import standby
from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp.model import ActionKind, Fpr, Fpro, Standby
from flowsig.text import quoted

_OF_ONE_HOST = {
    ActionKind.TUN_BORDER: "a border leads to one address",
    ActionKind.ATTRACT_DNS: "its DNS name leads to one host's address",
}


def check_ends(fpr: Fpr) -> None:
    """Refuses the replicas of an end that could not take over, or would do harm."""
    for each in fpr.standbys:
        position, name = fpr.position(each.replaces), quoted(each.fpro.platform.name)
        if any(map(each.fpro.actions_of, standby.SHARED)):
            raise InvalidFpr(
                f"{name} shares `floating` and `announce` with {quoted(each.replaces)}, "
                "so state them there"
            )
        if position in (0, len(fpr.fpros) - 1) and (cause := _objection(fpr, position, each)):
            raise InvalidFpr(f"{name} cannot be a replica of {quoted(each.replaces)}: {cause}")


def _objection(fpr: Fpr, position: int, replica: Standby) -> str:
    fpros = fpr.fpros[position], replica.fpro
    if any(each.is_wire for fpro in (fpr.fpros[0], *fpros) for each in fpro.interfaces):
        return "two ends of one wire would make a loop"
    for kind, cause in _OF_ONE_HOST.items():
        if any(each.actions_of(kind) for each in fpros):
            return cause
    for side in standby.outer_sides(fpr, position):
        own, theirs = ([e.address for e in f.interfaces if e.direction is side] for f in fpros)
        if [":" in each for each in own] != [":" in each for each in theirs]:
            return f"each {side} needs a counterpart with an address of the same family"
        if same := set(own) & set(theirs):
            return f"both have the address {min(same)}; an address that moves is `floating`"
    taken = {each.address for each in replica.fpro.interfaces}
    for action in fpros[0].actions_of(ActionKind.FLOATING):
        if action.address in taken:
            return f"its own address {action.address} cannot float"
    return ""


def check_shared(fpro: Fpro) -> None:
    """Checks floating addresses and announced prefixes against their interfaces."""
    for action in fpro.actions_of(ActionKind.ANNOUNCE):
        own = fpro.interface(action.interface).address
        if (":" in own) != (":" in action.prefix):
            raise InvalidFpr(f"action {quoted(action.name)}: it must have the family of {own}")
    actions = fpro.actions_of(ActionKind.FLOATING)
    for action in actions:
        own, name = fpro.interface(action.interface).address, quoted(action.name)
        if any(each.address == action.address for each in fpro.interfaces):
            raise InvalidFpr(f"action {name}: the platform's own {action.address} cannot float")
        beside = (each.address for each in actions if each.interface == action.interface)
        if not any((":" in each) == (":" in own) for each in beside):
            raise InvalidFpr(f"action {name}: one floating address must have the family of {own}")
        if any(each.address == action.address and each is not action for each in actions):
            raise InvalidFpr(f"action {name}: {action.address} floats twice")
