"""Asks the heads for the names that Tab completes: services, PMs, handlers and sets."""

from flowsig.client import heads
from flowsig.client.errors import RequestError, checked
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.nslp import uni
from flowsig.runtime.errors import StartError
from svcmgrd.directory import Directory
from svcmgrd.requester import Requester

_TIMEOUT_MS = 1000
"""A dead head must not hold the prompt up for long."""


def running(requester: Requester, model: DataModel, kind: str, before: dict[str, str]) -> list[str]:
    """Returns the names of one kind. `before` has the line's earlier words, by their kinds."""
    try:
        return _names(requester, model, kind, before)
    except (RequestError, StartError, CommandError):
        return []


def _names(requester: Requester, model: DataModel, kind: str, before: dict[str, str]) -> list[str]:
    client, name = requester.client, before.get("service", "")
    if kind != "service" and not name:
        return []
    directory = Directory(client, model.used)
    request = uni.ListRequest(service=name, with_routes=bool(name), timeout_ms=_TIMEOUT_MS)
    answers = heads.ask_all(client, request, [model.chosen] if model.chosen else directory.all)
    listed = [each for each in heads.merged(answers).values() if each[0].generation]
    if kind == "service":
        return [each.key.service for each, _ in listed]
    tenant, flow = model.selected
    names = []
    for service, answer in listed:
        key, fpr = service.key, service.fpr
        if not (
            fpr and key.service == name and tenant in ("", key.tenant) and flow in ("", key.flow)
        ):
            continue
        if kind == "set":
            names += [each.name for each in fpr.sets]
        elif kind == "pm":
            names += [pm.name for fpro in fpr.all_fpros for pm in fpro.pms]
        else:
            read = uni.ReadRequest(
                service=name,
                tenant=key.tenant,
                flow=key.flow,
                pm=before.get("pm", ""),
                handler="handlers",
                timeout_ms=_TIMEOUT_MS,
            )
            lines = checked(client.send(read, answer.target)).text.splitlines()
            names += [each.split()[0] for each in lines if each.strip()]
    return names
