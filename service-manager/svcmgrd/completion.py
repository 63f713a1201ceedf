"""Asks the heads for the names that Tab completes: services, PMs, handlers and sets."""

from flowsig.client import heads
from flowsig.client.errors import RequestError, checked
from flowsig.lang.datamodel import DataModel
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
    except (RequestError, StartError):
        return []


def _names(requester: Requester, model: DataModel, kind: str, before: dict[str, str]) -> list[str]:
    client, name = requester.client, before.get("service", "")
    if kind != "service" and not name:
        return []
    targets = [model.chosen] if model.chosen else Directory(client, model.used).all
    if kind == "service":
        answers = heads.ask_all(
            client, uni.ListRequest(service=name, timeout_ms=_TIMEOUT_MS), targets
        )
        return [key.service for key, (each, _) in heads.merged(answers).items() if each.generation]
    found, _ = heads.search(
        client, targets, name, model.selected, with_routes=True, timeout_ms=_TIMEOUT_MS
    )
    names = []
    for service, answer in found:
        key, fpr = service.key, service.fpr
        if fpr is None:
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
