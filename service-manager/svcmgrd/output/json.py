"""`--json`: one object on one line for each reply or show command. Every key is always there."""

from typing import Any

import msgspec

from flowsig.fpr import counters, protection
from flowsig.fpr.sets import entries_of
from flowsig.lang import steps
from flowsig.nslp import uni
from flowsig.nslp.model import Action, Interface, NamedSet, Pm, Unconfirmed
from flowsig.runtime.terminal import Terminal
from svcmgrd.exchange import Exchange, RouteRequest
from svcmgrd.output import catalogue, help, times

VERSION = 1
"""The version of the objects that `print_watched` prints."""


def print_step(out: Terminal, command: str, step: steps.Show | steps.Help) -> None:
    body: dict[str, Any]
    match step:
        case steps.Help(name):
            body = {"help": help.text_of(name)}
        case steps.ShowPlatforms(fpros):
            body = {"platforms": plain(fpros)}
        case _:
            body = plain(step)
    print_object(out, {"command": command, **body})


def print_exchange(out: Terminal, exchange: Exchange) -> None:
    request, reply = exchange.request, exchange.reply
    body: dict[str, Any] = {
        "command": exchange.command,
        "ok": reply.ok,
        "outcome": reply.outcome,
        "platform": reply.platform,
        "cause": reply.cause,
        "elapsed_ms": round(exchange.elapsed_ms, 3),
    }
    if isinstance(request, RouteRequest):
        body |= {
            "label": exchange.label,
            "tenant": request.tenant,
            "service": request.service,
            "flow": request.flow,
            "generation": reply.generation,
            "replaced": reply.replaced,
            "remarks": plain(reply.remarks),
            "pending": reply.pending,
            "follow_up": exchange.follow_up,
            "unconfirmed": plain(reply.unconfirmed),
        }
    elif isinstance(request, uni.HistoryRequest):
        from svcmgrd.output import history

        body |= {"service": request.service, "generation": reply.generation}
        body |= {"unconfirmed": plain(reply.unconfirmed), "revisions": history.as_json(reply)}
    elif isinstance(request, uni.RollbackRequest | uni.ConfirmRequest):
        body |= {"service": request.service, "generation": reply.generation}
        body |= {"remarks": plain(reply.remarks), "pending": reply.pending}
    elif isinstance(request, uni.CaptureRequest):
        body |= {"file": exchange.output, **plain(exchange.written)}
    elif isinstance(request, uni.ReadRequest | uni.WriteRequest):
        body |= {
            "service": request.service,
            "pm": request.pm,
            "handler": request.handler,
            "generation": reply.generation,
        }
        if isinstance(request, uni.ReadRequest):
            body["text"] = reply.text
        else:
            body |= {
                "replaced": reply.replaced,
                "remarks": plain(reply.remarks),
                "pending": reply.pending,
                "follow_up": exchange.follow_up,
            }
    elif isinstance(request, uni.SetRequest):
        body |= {"service": request.service, "generation": reply.generation}
        if isinstance(request, uni.SetChangeRequest):
            body |= {"set": request.entries.name, "remarks": plain(reply.remarks)}
            body["pending"] = reply.pending
        elif reply.ok and isinstance(request, uni.SetShowRequest):
            body["sets"] = plain(reply.sets)
            body["entries"] = list(entries_of(reply.sets[0])) if request.set else None
    elif isinstance(request, uni.KeysRequest):
        body["keys"] = plain(reply.keys)
    elif not isinstance(request, uni.ListRequest | uni.ShowRequest):
        # A request needs no code here: by default, it and its reply are printed whole.
        body |= {"request": plain(request), "reply": plain(reply)}
    elif reply.ok:  # After a failure, an empty list would say that there is no service.
        body["services"] = plain(reply.services)
    if isinstance(request, uni.ListRequest):
        body["heads"] = [
            dict(zip(("address", "port"), each.target, strict=True))
            | {"platform": each.platform, "ok": each.reply.ok, "cause": each.reply.cause}
            for each in exchange.asked
        ]
    print_object(out, body)


def print_watched(out: Terminal, command: str, /, **body: object) -> None:
    """Prints an object with a version, for `top`, `events`, `why` and the graphs."""
    print_object(out, {"command": command, "version": VERSION, **body})


def tally(each: counters.Tally) -> dict[str, Any]:
    """Returns a PM's counters as an object, with the total of its drops."""
    return each._asdict() | {"dropped": each.dropped}


def print_object(out: Terminal, body: dict[str, Any]) -> None:
    """Prints an object on one line."""
    import json

    out.lines(json.dumps(body))


def plain(value: Any) -> Any:
    """Converts messages to lists and dicts, including the fields that have their defaults."""
    if isinstance(value, tuple):
        return [plain(each) for each in value]
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, NamedSet):
        return {
            key: getattr(value, key) for key in ("name", "version", "size", "has_ports", "is_kept")
        }
    if not isinstance(value, msgspec.Struct):
        return value
    fields = {name: plain(each) for name, each in msgspec.structs.asdict(value).items()}
    fields.pop("unknown", None)
    match value:
        case Pm():
            fields["rules"] = catalogue.rules(value)
        case Unconfirmed():
            fields["until"] = times.iso(value.until)
        case Action():
            fields["secret"] = protection.fingerprint(value.secret)
        case Interface():
            fields["no_effect"] = [text for text, acts in catalogue.arguments(value) if not acts]
        case uni.ShareInfo():
            fields["counters"] = {each.name: each.value for each in value.counters}
        case uni.ServiceInfo():
            fields["pms"] = [tally(each) for each in counters.of_service(value)]
            return fields.pop("key") | fields
    return fields
