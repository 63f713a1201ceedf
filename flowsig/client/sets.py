"""Moves the large parts of sets, which fit into no request, to a head and back."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from flowsig.client.connection import Target
from flowsig.client.errors import checked
from flowsig.client.sender import Sender
from flowsig.fpr import sets
from flowsig.nslp import uni
from flowsig.nslp.model import Fpr, NamedSet, ServiceKey
from flowsig.pattern.lists import of_entries, read_list

Entries = str | Iterable[object]
_PIECE_BYTES = 2 << 20


def uploaded(
    request: uni.Request, send: Callable[[uni.Request], uni.Reply]
) -> uni.Request | uni.Reply:
    """Uploads the large parts in a request, and returns it without them, or else the refusal."""
    stated: tuple[NamedSet, ...] = ()
    if isinstance(request, uni.SetupRequest) and request.fpr.sets:
        stated = request.fpr.sets
        request = replace(request, fpr=replace(request.fpr, sets=sets.emptied(stated)))
    elif isinstance(request, uni.SetChangeRequest):
        stated = (request.entries,)
        request = replace(request, entries=sets.emptied(stated)[0])
    for each in stated:
        total, done, size = len(each.content), 0, 0
        # The first piece is empty, as the head may have it all.
        while done < total:
            piece = uni.SetUploadRequest(
                digest=each.digest,
                total=total,
                offset=done,
                data=each.content[done : done + size],
                timeout_ms=request.timeout_ms,
            )
            if not (reply := send(piece)).ok:
                # Whatever became of the piece, the request itself was not sent.
                return replace(reply, id=request.id, outcome=uni.Outcome.REFUSED)
            done, size = reply.position, _PIECE_BYTES
    return request


def change(
    service: str, name: str, edit: uni.SetEdit, entries: Entries, tenant: str = "", flow: str = ""
) -> uni.SetChangeRequest:
    """Raises ValueError for a wrong entry."""
    members = read_list(entries) if isinstance(entries, str) else of_entries([*map(str, entries)])
    return uni.SetChangeRequest(
        service=service,
        tenant=tenant,
        flow=flow,
        edit=edit,
        entries=sets.named(name, members),
        timeout_ms=uni.SET_TIMEOUT_MS,
    )


def filled(client: Sender, key: ServiceKey, fpr: Fpr, target: Target | None = None) -> Fpr:
    """Returns a route that a platform has shown, with all that its sets hold."""

    def whole(one: NamedSet) -> NamedSet:
        request = uni.SetShowRequest(
            service=key.service, tenant=key.tenant, flow=key.flow, set=one.name
        )
        return checked(client.send(request, target)).sets[0]

    return replace(fpr, sets=tuple(whole(e) if e.digest and not e.content else e for e in fpr.sets))


def filled_service(
    client: Sender, service: uni.ServiceInfo, target: Target | None = None
) -> uni.ServiceInfo:
    return replace(service, fpr=service.fpr and filled(client, service.key, service.fpr, target))
