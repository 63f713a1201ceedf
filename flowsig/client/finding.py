"""Finds running services by their id. An empty tenant or flow matches any."""

from collections.abc import Sequence

from msgspec.structs import replace

from flowsig.client import sets
from flowsig.client.connection import Target
from flowsig.client.errors import Refused, checked
from flowsig.client.sender import Sender
from flowsig.fpr.actions import INNER_TUNNELS
from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey
from flowsig.text import quoted

_OTHERS_TIMEOUT_MS = 3000
_IN_FORCE = (uni.State.ACTIVE, uni.State.DEGRADED)


def every(
    client: Sender, service: str, tenant: str, flow: str, target: Target | None = None
) -> list[uni.ServiceInfo]:
    """Returns all that match, with FPRs and counters. Raises RequestError if there is none."""
    found = checked(client.send(uni.ShowRequest(service=service), target)).services
    running = [each for each in found if each.fpr]
    fitting = [e for e in running if tenant in ("", e.key.tenant) and flow in ("", e.key.flow)]
    if not fitting:
        raise Refused(f"there is no service {service}" + " of that tenant and flow" * bool(running))
    return fitting


def beside(
    client: Sender, service: uni.ServiceInfo, target: Target | None = None
) -> tuple[list[uni.ServiceInfo], list[str]]:
    """Returns the other services at its edge platforms, and the platforms that did not answer."""
    target = target or client.target
    asked = service.shares[0].platform if service.shares else service.key.head
    ends = {asked: target}
    for fpro in service.fpr.fpros if service.fpr else ():
        tunnels = sum(each.kind in INNER_TUNNELS for each in fpro.actions)
        if len(fpro.interfaces) > tunnels:
            ends.setdefault(fpro.platform.name, (fpro.platform.address, target[1]))
    found: dict[ServiceKey, uni.ServiceInfo] = {}
    unasked = []
    for name, where in ends.items():
        timeout = {} if name == asked else {"timeout_ms": _OTHERS_TIMEOUT_MS}
        reply = client.send(replace(uni.ListRequest(with_routes=True), **timeout), where)
        running = [each for each in reply.services if each.state in _IN_FORCE]
        others = [each for each in running if each.key != service.key]
        new = (each for each in others if each.fpr and each.key not in found)
        found = {each.key: sets.filled_service(client, each, where) for each in new} | found
        if not (reply.ok and all(each.fpr for each in others)):
            unasked.append(name)
    return list(found.values()), unasked


def one(
    client: Sender,
    service: str,
    tenant: str,
    flow: str,
    target: Target | None = None,
    *,
    remedy: str,
) -> uni.ServiceInfo:
    """Returns the only service that matches. If several do, the error ends with `remedy`."""
    found = every(client, service, tenant, flow, target)
    refuse_several(service, [f"{each.key.tenant} {each.key.flow}" for each in found], remedy)
    return found[0]


def refuse_several(service: str, owners: Sequence[str], remedy: str) -> None:
    """Raises Refused if more than one service has this id. `remedy` says how to choose."""
    if len(owners) > 1:
        listed = ", ".join(owners[:10])
        raise Refused(f"{len(owners)} services are {quoted(service)} ({listed}): {remedy}")
