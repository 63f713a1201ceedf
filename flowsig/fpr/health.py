"""Health checks: which back ends a route's tail checks, and the words for what is down."""

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from ipaddress import ip_address

from flowsig.fpr import traffic
from flowsig.fpr.actions import TUNNELS
from flowsig.nslp.model import ActionKind, Direction, Fpr, Fpro
from flowsig.nslp.platform_api import Check
from flowsig.text import address_and_port

MAX_CHECKS = 1024
"""The most back ends of one service that are checked."""

_MAX_NAMED = 16
_FAILS = " fails its health check"
_FAILURE = re.compile(rf"((?:uplink|back end|\d+ more) [^;]*){_FAILS}")


class Verdict(IntEnum):
    """What a health check has found. Only what is DOWN is avoided."""

    UNKNOWN = 0
    UP = 1
    DOWN = 2
    UNCHECKED = 3


def name(check: Check) -> str:
    """Returns the address that is checked, with its port."""
    return address_and_port(ip_address(check.address), check.port)


def fault(down: Iterable[str]) -> str:
    """Words the cause of a share whose uplinks or back ends are down. `failing` reads it again."""
    named = list(down)
    if len(named) > _MAX_NAMED:
        named[_MAX_NAMED - 1 :] = [f"{len(named) - _MAX_NAMED + 1} more back ends: each"]
    return "; ".join(each + _FAILS for each in named)


def failing(cause: str) -> list[str]:
    """Returns what a share's fault says to be down."""
    return _FAILURE.findall(cause) if _FAILS in cause else []


def checks_at(fpr: Fpr, position: int, rewriters: traffic.Rewriters) -> tuple[Check, ...]:
    """Lists the route's checks, the same for every platform from the first that has any."""
    stages = [
        (fpro, *(each.fpro for each in fpr.standbys if each.replaces == fpro.platform.name))
        for fpro in fpr.fpros
    ]
    found = {
        check: at
        for at in reversed(range(len(stages)))
        for fpro in stages[at]
        for each in filter(None, map(rewriters, fpro.pms))
        if each.checks
        for check in _reached(each.checks, stages[at:], rewriters)
    }
    return tuple(sorted(found)[:MAX_CHECKS]) if any(e <= position for e in found.values()) else ()


def _reached(
    checks: Iterable[Check], stages: list[tuple[Fpro, ...]], rewriters: traffic.Rewriters
) -> Iterator[Check]:
    """Leaves out the back ends whose flows may not leave the tail with that address."""
    fpros = [fpro for stage in stages for fpro in stage]
    for fpro in fpros:
        tunnels = {each.interface for each in fpro.actions if each.kind in TUNNELS}
        egresses = {each.name for each in fpro.interfaces if each.direction is Direction.EGRESS}
        if egresses & tunnels if fpro in stages[-1] else egresses - tunnels:
            return
    redirected = {
        ":" in each.address
        for fpro in fpros
        for each in fpro.actions_of(ActionKind.REDIRECT)
        if fpro not in stages[0] or fpro.interface(each.interface).direction is Direction.EGRESS
    }
    later = filter(None, (rewriters(pm) for fpro in fpros for pm in fpro.pms))
    claimed = {str(claim.address) for each in later for claim in each.claims}
    yield from (
        e for e in checks if e.address not in claimed and (":" in e.address) not in redirected
    )
