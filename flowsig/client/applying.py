"""Compares a wanted service with what runs, and gives the request that closes the gap."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import asdict, replace

from flowsig.client import sets
from flowsig.client.connection import Target
from flowsig.client.errors import Refused, RequestError, checked
from flowsig.client.sender import Sender
from flowsig.fpr.actions import INNER_TUNNELS
from flowsig.fpr.describe import values
from flowsig.fpr.describe.diff import Detail, Difference, between, of_sets
from flowsig.fpr.sets import filled
from flowsig.fpr.standby import switched
from flowsig.fpr.validate import InvalidFpr, incompleteness
from flowsig.nslp import broker_api, uni
from flowsig.nslp.broker import Intent
from flowsig.nslp.messages import UNKNOWN_TYPE
from flowsig.nslp.model import Fpr, Platform, ServiceKey

NOT_ASKED = "no platform was asked, since the head's release has no dry runs"


class Change(NamedTuple):
    """How a wanted service differs from what runs, with the request that would apply it."""

    request: uni.SetupRequest
    """It expects the generation that was compared, so it fails if another change comes first."""
    found: uni.ServiceInfo | None
    """The running service."""
    differences: list[Difference]
    notes: list[str]
    target: Target | None = None
    """Where the request is to go: the head, or the replica that has been promoted."""

    @property
    def running(self) -> Fpr | None:
        return self.found.fpr if self.found else None

    @property
    def generation(self) -> int:
        """The running service's generation, or 0 if there is none."""
        return self.found.generation if self.found else 0


def plan(
    client: Sender, wanted: uni.SetupRequest, target: Target | None = None, *, whole: bool = False
) -> Change:
    """Asks the head what runs, and compares it with `wanted`. Raises RequestError.

    With `whole` it also fetches all that the running sets hold.
    """
    target, services = locate(client, wanted, target)
    services = tuple(
        sets.filled_service(client, each, target) if whole and _is_named(wanted, each.key) else each
        for each in services
    )
    return change(wanted, services)._replace(target=target)


def locate(
    client: Sender, wanted: uni.SetupRequest, target: Target | None = None
) -> tuple[Target, tuple[uni.ServiceInfo, ...]]:
    """Finds the service's coordinator, and returns it with what it shows. Raises RequestError."""
    target = target or client.target
    try:
        services = _shown(client, wanted, target)
    except RequestError as error:
        if error.platform:
            raise
        for replica in wanted.fpr.heads[1:]:
            with contextlib.suppress(RequestError):
                services = _shown(client, wanted, (replica.address, target[1]))
                if promoted(wanted, services):
                    break
        else:
            raise
    if heir := promoted(wanted, services):
        target = heir.address, target[1]
        services = _shown(client, wanted, target)
    return target, services


def _shown(client: Sender, wanted: uni.SetupRequest, target: Target) -> tuple[uni.ServiceInfo, ...]:
    wait = wanted.timeout_ms
    reply = client.send(uni.ShowRequest(service=wanted.service, timeout_ms=wait), target)
    if reply.outcome is uni.Outcome.REFUSED and reply.platform:
        # A head refuses to show what it does not have, and for other reasons too.
        listed = checked(client.send(uni.ListRequest(timeout_ms=wait), target)).services
        if all(each.key.service != wanted.service for each in listed):
            return ()
    return checked(reply).services


def _is_named(wanted: uni.SetupRequest, key: ServiceKey) -> bool:
    return (key.service, key.tenant, key.flow) == (wanted.service, wanted.tenant, wanted.flow)


def promoted(wanted: uni.SetupRequest, services: Iterable[uni.ServiceInfo]) -> Platform | None:
    """Returns the replica of the wanted head that coordinates the service now, if one does."""
    heads = [each.name for each in wanted.fpr.heads]
    found = (each.coordinator for each in services if _is_named(wanted, each.key))
    return next((each for each in found if each and each.name in heads), None)


def change(wanted: uni.SetupRequest, services: Iterable[uni.ServiceInfo]) -> Change:
    """Compares `wanted` with the services in the head's reply to a ShowRequest."""
    notes, running, generation, is_staged, found = [], None, 0, False, None
    for each in services:
        key = each.key
        if not _is_named(wanted, key) or each.state is uni.State.DELETING:
            continue
        if key.head != wanted.fpr.fpros[0].platform.name and not promoted(wanted, [each]):
            notes.append(f"{key} is another service, since its head differs; it stays")
        elif each.fpr:
            running, generation, found = each.fpr, each.generation, each
            is_staged = any(share.role for share in each.shares)
            notes += _notes(each)
    fpr = wanted.following(running)
    missing = incompleteness(fpr)
    if missing:
        notes.append(f"{missing}: the head's routing helper adds the rest, which is not compared")
    elif running and not is_staged:
        fpr = _with_standbys_in_place(fpr, running, notes)
    differences = differences_between(running, fpr)
    if running and not differences and not missing:
        # With its own labels, so that the head too finds nothing to do.
        fpr = replace(running, sets=filled(running.sets, {e.digest: e.content for e in fpr.sets}))
    differences += _folder_difference(found.folder if found else "", wanted.folder)
    expected = generation if wanted.expected is None else wanted.expected
    request = replace(wanted, fpr=fpr, expected=expected)
    return Change(request, found, differences, notes)


def _notes(service: uni.ServiceInfo) -> list[str]:
    notes = [f"it is {service.state}: {service.cause}"] * bool(service.cause)
    return notes + ["it goes back unless it is confirmed"] * bool(service.unconfirmed)


def _folder_difference(old: str, new: str | None) -> list[Difference]:
    if new is None or new == old:
        return []
    if old and new:
        return [Difference("~", "folder", new, (Detail("~", f"it leaves {old}"),))]
    return [Difference("+" if new else "-", "folder", new or old, ())]


def unchanged(
    wanted: uni.SetupRequest, listed: Iterable[uni.ServiceInfo], target: Target
) -> Change | None:
    """Returns the empty change if the head's listing has just what is wanted, which is quick."""
    head = wanted.fpr.fpros[0].platform.name
    for each in listed:
        running = each.fpr
        if not (running and _is_named(wanted, each.key) and each.key.head == head):
            continue
        fpr = wanted.following(running)
        is_same = replace(fpr, sets=()) == replace(running, sets=())
        is_same = is_same and wanted.folder in (None, each.folder)
        # A former head's listing may be out of date.
        if is_same and not each.coordinator and not of_sets(running.sets, fpr.sets):
            request = replace(wanted, expected=each.generation)
            return Change(request, each, [], _notes(each), target)
    return None


def dry_run(
    client: Sender, change: Change, batch: int = 0, without: tuple[ServiceKey, ...] = ()
) -> tuple[str, ...]:
    """Asks whether the platforms would take a change. Returns their remarks, or raises Refused."""
    request = uni.PlanRequest(**asdict(change.request), batch=batch, without=without)
    reply = client.send(request, change.target)
    if not reply.ok and UNKNOWN_TYPE in reply.cause:
        return (NOT_ASKED,)
    if not reply.ok:
        raise Refused(reply.cause, reply.platform)
    return remarks_of(reply)


def remarks_of(reply: uni.Reply) -> tuple[str, ...]:
    return tuple(f"{each.platform}: {each.text}" for each in reply.remarks)


def plan_intent(client: Sender, wanted: broker_api.Send, timeout: float) -> list[Difference]:
    """Asks the broker what it has booked, and compares that with `wanted`. Raises RequestError."""
    services = checked(client.ask(broker_api.Show(), timeout)).services
    return intent_differences(wanted, booked(wanted.intent, services))


def booked(
    wanted: Intent, services: Iterable[broker_api.ServiceInfo]
) -> broker_api.ServiceInfo | None:
    """Finds an intent's service among those that the broker has shown."""
    key = wanted.service, wanted.tenant
    standing = (each for each in services if each.intent and each.state != "deleting")
    return next((each for each in standing if (each.service, each.tenant) == key), None)


def intent_differences(
    wanted: broker_api.Send, found: broker_api.ServiceInfo | None
) -> list[Difference]:
    """Compares an intent with the service that the broker has for it, if any."""
    running = found.intent if found else None
    old = values.of_intent(running) if running else {}
    differences = between(old, values.of_intent(wanted.intent.following(running)))
    return differences + _folder_difference(found.folder if found else "", wanted.folder)


def _with_standbys_in_place(fpr: Fpr, running: Fpr, notes: list[str]) -> Fpr:
    """Keeps each standby that the head has moved to, since the other platform may still be dead.

    Replicas that are loaded in advance take over with no change of the route.
    """
    retired = {(each.fpro.platform.name, each.replaces) for each in running.standbys}
    for standby in fpr.standbys:
        name = standby.fpro.platform.name
        if (standby.replaces, name) in retired:
            fpr = switched(fpr, standby)
            notes.append(f"{name} has taken the place of {standby.replaces}, and keeps it")
            turns = {each.fpro.platform.name: at for at, each in enumerate(running.standbys)}
            ordered = sorted(
                fpr.standbys, key=lambda e: turns.get(e.fpro.platform.name, len(turns))
            )
            return _with_standbys_in_place(replace(fpr, standbys=tuple(ordered)), running, notes)
    return fpr


def differences_between(running: Fpr | None, wanted: Fpr) -> list[Difference]:
    """Compares two routes in the words of the service file."""
    if running and incompleteness(wanted):
        stated = (e for e in running.fpros if e.pms or wanted.position(e.platform.name) is not None)
        running, wanted = _unjoined(replace(running, fpros=tuple(stated))), _unjoined(wanted)
    try:
        old = values.of_route(running) if running else {}
    except InvalidFpr as error:
        whole = Detail(" ", f"what runs cannot be compared, and is replaced: {error}")
        return [Difference("~", "service", "", (whole,))]
    return between(old, values.of_route(wanted)) + of_sets(
        running.sets if running else (), wanted.sets
    )


def _unjoined(fpr: Fpr) -> Fpr:
    """Returns the route without tunnels and connections, which a routing helper would add."""
    fpros = (
        replace(
            e, connections=(), actions=tuple(a for a in e.actions if a.kind not in INNER_TUNNELS)
        )
        for e in fpr.fpros
    )
    return replace(fpr, fpros=tuple(fpros))
