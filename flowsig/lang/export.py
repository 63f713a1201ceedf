"""Turns running services and command files into service files."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from flowsig.fpr.describe import values
from flowsig.fpr.validate import InvalidFpr
from flowsig.lang.datamodel import Catalogue
from flowsig.lang.errors import CommandError
from flowsig.lang.offline import history
from flowsig.lang.service_file import keys, reading, writing
from flowsig.lang.steps import Ask, Send, Target
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from flowsig.nslp.broker import Intent
from flowsig.nslp.model import Fpr
from flowsig.text import address_and_port, quoted, suggestion


def export_service(
    service: uni.ServiceInfo, api_at: Target | None = None, catalogue: Catalogue | None = None
) -> str:
    """Exports a service from the reply to a ShowRequest. `api_at` is its head's Service-UNI."""
    key, fpr = service.key, service.fpr
    if fpr is None or service.state is uni.State.DELETING:
        raise CommandError(f"{key} is being deleted")
    named = {"service": key.service, "tenant": key.tenant, "flow": key.flow}
    return _export(Send(_setup(fpr, **named), api_at), catalogue)


def export_intent(intent: Intent) -> str:
    """Exports a service that a broker has booked."""
    return _export(Ask(api.Send(intent), 0))


def export_file(path: str | Path, service: str = "", catalogue: Catalogue | None = None) -> str:
    """Exports the last version that a command file sets up. `service` chooses among several."""
    found = history(path, catalogue)
    last: dict[tuple[str, ...], Send | Ask] = {}
    for step in found.steps:
        match step:
            case Send(uni.SetupRequest() as request):
                key: tuple[str, ...] = request.service, request.tenant, request.flow, request.head
                before = last[key].request if key in last else None
                current = before.fpr if isinstance(before, uni.SetupRequest) else None
                last[key] = replace(step, request=replace(request, fpr=request.following(current)))
            case Ask(api.Send(intent) | api.Propose(intent)):
                last[intent.service, intent.tenant] = Ask(api.Send(intent), 0)
            case Send(uni.WriteRequest() as write) if service in ("", write.service):
                raise CommandError(
                    f"{path} writes to the running PM {quoted(write.pm)}: "
                    "run it, and export the service"
                )
    if not last:
        last = {(fpr.name,): Send(_setup(fpr, fpr.name), None) for fpr in found.unsent}
    if not last:
        raise found.fault or CommandError(f"{path} sets up no service")
    names = [key[0] for key in last]
    chosen = [step for key, step in last.items() if service in ("", key[0])]
    if not chosen:
        raise CommandError(f"{path} has no service {quoted(service)}{suggestion(service, names)}")
    if len(chosen) > 1:
        raise CommandError(
            f"{path} sets up {len(chosen)} services ({', '.join(names[:10])}), and a service file "
            "holds one: " + ("split the file" if service else "name one after the file")
        )
    return _export(chosen[0], catalogue)


def _setup(
    fpr: Fpr, service: str, tenant: str = keys.TENANT, flow: str = keys.FLOW
) -> uni.SetupRequest:
    head = fpr.fpros[0].platform.address
    return uni.SetupRequest(service=service, tenant=tenant, flow=flow, head=head, fpr=fpr)


def _described(step: Send | Ask) -> values.Values:
    if isinstance(step, Ask):
        assert isinstance(step.request, api.Send)
        return values.of_intent(step.request.intent)
    assert isinstance(step.request, uni.SetupRequest)
    request, named = step.request, {}
    if request.flow != keys.FLOW:
        named["flow"] = request.flow
    if step.target and step.target != (request.fpr.fpros[0].platform.address, uni.API_PORT):
        named["api"] = address_and_port(*step.target)
    route = values.of_route(request.fpr) | values.of_sets(request.fpr.sets)
    return {"service": request.service, "tenant": request.tenant, **named, **route}


def _export(step: Send | Ask, catalogue: Catalogue | None = None) -> str:
    """Writes the text and reads it back, so that an export never differs from the service."""
    if _is_of_later_version(step.request):
        raise CommandError("the service uses what a later Flowsig added; export it with that one")
    try:
        described = _described(step)
        text = writing.text_of({"version": keys.VERSION, **described})
        is_same = _described(reading.wanted(text, "export", catalogue).step) == described
    except (CommandError, InvalidFpr) as error:
        cause = error.cause if isinstance(error, CommandError) else error
        raise CommandError(f"no service file can say this: {cause}") from None
    if not is_same:
        raise CommandError("no service file can say this: it would be read as another service")
    return "".join(_left_out(step)) + text


def _is_of_later_version(value: object) -> bool:
    if isinstance(value, msgspec.Struct):
        is_later = bool(getattr(value, "unknown", ()))
        return is_later or _is_of_later_version(msgspec.structs.astuple(value))
    return isinstance(value, tuple) and any(map(_is_of_later_version, value))


def _left_out(step: Send | Ask) -> Iterator[str]:
    if isinstance(step.request, uni.SetupRequest):
        fpr = step.request.fpr
        for fpro in fpr.all_fpros:
            for port in (port for pm in fpro.pms for port in pm.ports if port.config):
                what = f"{quoted(port.config)} at the port {quoted(port.name)}"
                yield f"# Left out, since it has no effect: {what}\n"
