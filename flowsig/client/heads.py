"""Asks several heads at once, and finds a service among them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from flowsig.client.connection import Target
from flowsig.client.errors import Refused
from flowsig.client.sender import Sender
from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey
from flowsig.text import quoted

T = TypeVar("T")

SEARCH_TIMEOUT_MS = 3000
_MAX_AT_ONCE = 32


class Answer(NamedTuple):
    """One platform's reply."""

    target: Target
    platform: str
    """Its id, if it has ever answered."""
    reply: uni.Reply

    def __str__(self) -> str:
        address, port = self.target
        where = address if port == uni.API_PORT else f"{address} port {port}"
        return f"{self.platform} ({where})" if self.platform else where

    def coordinates(self, service: uni.ServiceInfo) -> bool:
        heir = service.coordinator
        return self.platform == (heir.name if heir else service.key.head)


def at_once(work: Callable[[Target], T], targets: Sequence[Target]) -> list[T]:
    """Does the work for each of some different platforms, so that a dead one delays no other."""
    if len(targets) <= 1:
        return [work(each) for each in targets]
    with ThreadPoolExecutor(_MAX_AT_ONCE) as pool:
        return list(pool.map(work, targets))


def ask_all(client: Sender, request: uni.Request, targets: Iterable[Target]) -> list[Answer]:
    def ask(target: Target) -> Answer:
        (reply,) = client.send_all([request], target=target)
        return Answer(target, client.platform_at(target), reply)

    return at_once(ask, list(dict.fromkeys(targets)))


def merged(answers: Iterable[Answer]) -> dict[ServiceKey, tuple[uni.ServiceInfo, Answer]]:
    """Lists each service once, as its coordinator has it if that was asked."""
    found: dict[ServiceKey, tuple[uni.ServiceInfo, Answer]] = {}
    for answer in answers:
        for each in answer.reply.services:
            if each.key not in found or answer.coordinates(each):
                found[each.key] = each, answer
    return found


def search(
    client: Sender,
    targets: Iterable[Target],
    service: str,
    selected: tuple[str, str],
    *,
    with_deleted: bool = False,
    with_routes: bool = False,
    timeout_ms: int = SEARCH_TIMEOUT_MS,
) -> tuple[list[tuple[uni.ServiceInfo, Answer]], list[Answer]]:
    """Returns the services with this id, and all answers. An empty tenant or flow matches any."""
    request = uni.ListRequest(
        service=service, with_deleted=with_deleted, with_routes=with_routes, timeout_ms=timeout_ms
    )
    answers, (tenant, flow) = ask_all(client, request, targets), selected
    found = [
        each
        for key, each in merged(answers).items()
        if key.service == service and tenant in ("", key.tenant) and flow in ("", key.flow)
    ]
    running = [each for each in found if each[0].state is not uni.State.DELETING]
    return running or found, answers


def absent(service: str, answers: Sequence[Answer]) -> Refused:
    """Says that a service was not found, and where it may be all the same."""
    asked = ", ".join(str(each) for each in answers if each.reply.ok)
    causes = [each.reply.cause for each in answers if not each.reply.ok]
    return Refused(
        "; ".join([f"there is no service {quoted(service)} at {asked}"] * bool(asked) + causes)
    )


def ambiguous(found: Sequence[tuple[uni.ServiceInfo, Answer]]) -> Refused:
    listed = "; ".join(str(each.key) for each, _ in found[:5])
    return Refused(f"choose with service-select among {len(found)}: {listed}")


def deletion(service: uni.ServiceInfo, target: Target, expected: int | None) -> uni.DeleteRequest:
    """Returns the request that deletes a listed service."""
    key = service.key
    head = service.route[0].address if service.route else target[0]
    return uni.DeleteRequest(
        service=key.service, tenant=key.tenant, flow=key.flow, head=head, expected=expected
    )
