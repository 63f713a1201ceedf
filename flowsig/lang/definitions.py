"""Loads and writes services for Python programs. See docs/python.md."""

from pathlib import Path

from flowsig.fpr.definition import Definition
from flowsig.lang.errors import CommandError
from flowsig.lang.interpreter import Interpreter
from flowsig.lang.steps import Ask, Send, Step, Wanted
from flowsig.nslp import broker_api, uni
from flowsig.nslp.broker import Intent


def load(path: str | Path) -> Definition:
    """Reads a service file, or a command file that sets up one service. Raises CommandError."""
    defined = (_of(each.step) for each in Interpreter().run_file(Path(path)))
    found = {_key(each.wanted): each for each in defined if each}
    if len(found) != 1:
        raise CommandError(f"{path} sets up {len(found)} services, and not one")
    return found.popitem()[1]


def loads(text: str) -> Definition:
    """Reads the text of a service file. Paths in it are relative to the working directory."""
    from flowsig.lang.service_file import reading

    found = _of(reading.wanted(text, "<text>"))
    assert found
    return found


def dumps(service: uni.ServiceInfo) -> str:
    """Returns the service file for what `Client.service` gives."""
    from flowsig.lang.export import export_service

    return export_service(service)


def _of(step: Step) -> Definition | None:
    step = step.step if isinstance(step, Wanted) else step
    if isinstance(step, Send) and isinstance(step.request, uni.SetupRequest):
        return Definition(step.request, step.target)
    if isinstance(step, Ask) and isinstance(step.request, broker_api.Send):
        return Definition(step.request.intent, None, step.timeout_ms / 1000, step.request.folder)
    return None


def _key(wanted: uni.SetupRequest | Intent) -> tuple[str, ...]:
    if isinstance(wanted, Intent):
        return wanted.service, wanted.tenant
    return wanted.service, wanted.tenant, wanted.flow, wanted.fpr.fpros[0].platform.name
