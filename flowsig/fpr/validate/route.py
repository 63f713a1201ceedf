"""Checks of a whole FPRO and of the route."""

from ipaddress import ip_network

from msgspec.structs import replace

from flowsig.fpr import protection, sets, standby, traffic
from flowsig.fpr.errors import InvalidFpr
from flowsig.fpr.validate.actions import check_actions, check_link
from flowsig.fpr.validate.ends import check_ends, check_shared
from flowsig.fpr.validate.objects import (
    all_interfaces,
    by_name,
    check_action,
    check_external,
    check_platform,
    check_pm,
)
from flowsig.fpr.validate.wiring import Wiring
from flowsig.nslp.model import (
    HEARTBEATS_MS,
    ActionKind,
    Fpr,
    Fpro,
)
from flowsig.text import quoted

MAX_EXPECTATIONS = 256


def validate(fpr: Fpr) -> None:
    """Checks a whole route. One that is only incomplete passes, and `incompleteness` reports it."""
    fpros = fpr.fpros
    if not fpros:
        raise InvalidFpr(f"the FPR {quoted(fpr.name)} has no platform")
    by_name("platform", fpr.platforms)
    listening: dict[tuple[str, int], str] = {}
    for position, fpro in enumerate(fpros):
        validate_fpro(fpro)
        name, address, port = fpro.platform.name, fpro.platform.address, fpro.platform.port
        if (other := listening.setdefault((address, port), name)) != name:
            raise InvalidFpr(
                f"{quoted(other)} and {quoted(name)} are both at {address} port {port}"
            )
        check_link(fpros[position - 1] if position else None, fpro)
    check_link(fpros[-1], None)
    by_name("interface", [each for fpro in fpros for each in all_interfaces(fpro)])
    by_name("PM", [each for fpro in fpros for each in fpro.pms])
    by_name("connection", [each for fpro in fpros for each in fpro.connections])
    by_name("action", [each for fpro in fpros for each in fpro.actions])
    if fpr.standbys and incompleteness(fpr) is None:
        _validate_standbys(fpr)
    if fpr.expectations:
        _validate_expectations(fpr)
    if fpr.heartbeat_ms not in HEARTBEATS_MS:
        shortest, longest = HEARTBEATS_MS[0], HEARTBEATS_MS[-1]
        raise InvalidFpr(f"the heartbeat must be from {shortest} to {longest} ms")
    protection.check_encryption(fpr)
    sets.check_sets(fpr.sets)
    sets.check_uses(fpr)
    _validate_confinement(fpr)


def _validate_confinement(fpr: Fpr) -> None:
    for each in fpr.confined_to:
        try:
            ip_network(each)
        except ValueError:
            raise InvalidFpr(f"it is confined to {quoted(each)}, which is no prefix") from None


def _validate_expectations(fpr: Fpr) -> None:
    """Checks the expectations, but not their patterns.

    Those may be long, so the checker reads them.
    """
    if (count := len(fpr.expectations)) > MAX_EXPECTATIONS:
        raise InvalidFpr(f"{count} expectations are too many; the limit is {MAX_EXPECTATIONS}")
    known = {each.name for fpro in fpr.fpros for each in fpro.interfaces}
    for each in fpr.expectations:
        if each.interface and each.interface not in known:
            raise InvalidFpr(
                f"an expectation is about {quoted(each.interface)}, "
                "which is no external interface of the route"
            )


def _validate_standbys(fpr: Fpr) -> None:
    by_name("platform", fpr.all_platforms)
    check_ends(fpr)
    for each in fpr.standbys:
        moved = replace(standby.switched(fpr, each), standbys=())
        validate(moved)
        if missing := incompleteness(moved):
            raise InvalidFpr(f"a standby must be complete: {missing}")


def validate_at(fpr: Fpr, position: int, is_plain: traffic.IsPlain | None = None) -> None:
    """Checks all that one platform relies on: its FPRO and its tunnels, which must be complete."""
    fpros = fpr.fpros
    if not 0 <= position < len(fpros):
        raise InvalidFpr(f"the route has no platform number {position}")
    fpro = fpros[position]
    validate_fpro(fpro)
    before = fpros[position - 1] if position else None
    after = fpros[position + 1] if position + 1 < len(fpros) else None
    for neighbour in (before, after):
        if neighbour is not None:
            check_platform(neighbour.platform)
    check_link(before, fpro)
    check_link(fpro, after)
    _validate_confinement(fpr)
    # The head's filters say which return traffic the others take.
    for action in fpros[0].actions_of(ActionKind.FILTER):
        check_action(action)
    # So do its claims, and the redirects and PMs on the way.
    has_claims = fpros[0].actions_of(ActionKind.ATTRACT_DNS)
    if has_claims or traffic.may_be_rewritten(fpros[:position], is_plain):
        for earlier in fpros[:position]:
            validate_fpro(earlier)
    if cause := _unwired(fpro) or _gap(before, fpro) or _gap(fpro, after):
        raise InvalidFpr(cause)


def incompleteness(fpr: Fpr) -> str | None:
    """Says what a routing helper has to fill in, or returns None."""
    before = None
    for fpro in fpr.fpros:
        if cause := _unwired(fpro) or _gap(before, fpro):
            return cause
        before = fpro
    return None


def _unwired(fpro: Fpro) -> str | None:
    if fpro.pms and not fpro.connections:
        return f"platform {quoted(fpro.platform.name)} has PMs but no connections"
    return None


def _gap(before: Fpro | None, after: Fpro | None) -> str | None:
    if before is None or after is None or before.actions_of(ActionKind.TUN_DOWNSTREAM):
        return None
    return f"no tunnel joins {quoted(before.platform.name)} to {quoted(after.platform.name)}"


def validate_fpro(fpro: Fpro) -> None:
    """Checks one FPRO by itself. The result is kept on it, since many services share one."""
    # The codec gives the same object for the same bytes, and most FPROs recur.
    if "is_valid" not in fpro.__dict__:
        _check_fpro(fpro)
        fpro.__dict__["is_valid"] = True


def _check_fpro(fpro: Fpro) -> None:
    check_platform(fpro.platform)
    try:
        by_name("interface", all_interfaces(fpro))
        by_name("PM", fpro.pms)
        by_name("connection", fpro.connections)
        by_name("action", fpro.actions)
        for interface in fpro.interfaces:
            check_external(interface)
        for pm in fpro.pms:
            check_pm(pm)
        check_actions(fpro)
        check_shared(fpro)
        if not _unwired(fpro):
            Wiring(fpro).check()
    except InvalidFpr as error:
        raise InvalidFpr(f"platform {quoted(fpro.platform.name)}: {error}") from None
