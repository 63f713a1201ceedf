"""Commands that build requests and send them."""

from typing import Any

from msgspec.structs import replace

from flowsig.lang.commands.common import declare_deletion
from flowsig.lang.datamodel import DataModel, Kind, RequestEntry
from flowsig.lang.errors import CommandError
from flowsig.lang.steps import Send
from flowsig.lang.table import Group
from flowsig.nslp import uni
from flowsig.text import quoted

requests = Group("Requests")
_KEY = "SERVICE-ID TENANT FLOW-ID HEAD-ADDRESS"


def _declare(kind: Kind, last_argument: str, purpose: str, details: str) -> None:
    prefix = kind.name.lower()

    @requests(f"{prefix}-create NAME", f"Create an empty {kind}")
    def create(model: DataModel, name: str) -> None:
        model.requests[kind].define(name, None, model.place)

    @requests(f"{prefix}-build {kind.name} {_KEY} {last_argument}".strip(), f"Fill in a {kind}")
    def build(
        model: DataModel, name: str, service: str, tenant: str, flow: str, head: str, last: str = ""
    ) -> None:
        fpr, text = (last, "") if kind is Kind.SSREQ else ("", last)
        entry = RequestEntry(service, tenant, flow, head, fpr, text)
        _request(model, kind, entry)
        model.requests[kind][name] = entry

    def built(model: DataModel, name: str) -> RequestEntry:
        entry = model.requests[kind][name]
        if entry is None:
            raise CommandError(f"the {kind} {quoted(name)} is empty: use {prefix}-build")
        return entry

    if kind is not Kind.NOTIFY:

        @requests(
            f"{prefix}-expect {kind.name} [GENERATION]",
            f"Have a {kind} refused unless the service is at this generation",
            "0 stands for no service. Without GENERATION, and after "
            f"{prefix}-build, any generation will do.",
        )
        def expect(model: DataModel, name: str, generation: int | None = None) -> None:
            model.requests[kind][name] = replace(built(model, name), expected=generation)

    @requests(f"{prefix}-send {kind.name} LABEL ADDRESS PORT TIMEOUT-SECONDS", purpose, details)
    def send(model: DataModel, name: str, label: str, address: str, port: int, wait: int) -> Send:
        request = replace(_request(model, kind, built(model, name)), timeout_ms=wait)
        if isinstance(request, uni.SetupRequest):
            _check_head(request, address)
        model.use((address, port))
        return Send(request, (address, port), label)

    declare_deletion(requests, f"{prefix}-delete", kind, f"Forget a {kind}; sends nothing")


def _request(model: DataModel, kind: Kind, entry: RequestEntry) -> uni.ServiceRequest:
    key: dict[str, Any] = {
        name: getattr(entry, name) for name in ("service", "tenant", "flow", "head")
    }
    if kind is Kind.SDREQ:
        return uni.DeleteRequest(**key, expected=entry.expected)
    if kind is Kind.NOTIFY:
        return uni.NotifyRequest(**key, text=entry.text)
    fpr, drops = model.valid_fpr(entry.fpr), model.fprs[entry.fpr].drops_expectations
    return uni.SetupRequest(**key, fpr=fpr, expected=entry.expected, drops_expectations=drops)


def _check_head(request: uni.SetupRequest, sent_to: str) -> None:
    """Checks HEAD-ADDRESS, which may be that of the head's Internal-NNI or of its Service-UNI."""
    head = request.fpr.fpros[0].platform
    if request.head not in (head.address, sent_to):
        raise CommandError(
            f"ssreq-build gave {request.head} as HEAD-ADDRESS, "
            f"but the route's head, {quoted(head.name)}, is at {head.address}"
        )


_declare(
    Kind.SSREQ,
    "FPR",
    "Set a service up, or update it",
    "ADDRESS and PORT are the head's service-api-addr and service-api-port. LABEL is printed with "
    "the reply. The request carries the route as it is now. Either every platform takes it, or "
    "none does. Sending the same request again changes nothing.",
)
_declare(Kind.SDREQ, "", "Delete a service", "Deleting a service that does not exist succeeds.")
_declare(Kind.NOTIFY, "[TEXT]", "Pass a message to each platform of a service", "")

services = Group("Running services")


@services(
    "service-list [ADDRESS PORT]",
    "List the services of all heads, or those that one platform has a part in",
    "It says whom it has asked, and fails if one has not answered.",
)
def list_services(model: DataModel, address: str = "", port: int = 0) -> Send:
    return Send(uni.ListRequest(), (address, port) if address else model.chosen)


@services(
    "service-show SERVICE-ID [ADDRESS PORT]",
    "Show a service's route, state and counters",
    "Counters at zero appear in JSON only. Without an address it asks the service's head.",
)
def show_service(model: DataModel, service: str, address: str = "", port: int = 0) -> Send:
    return Send(uni.ShowRequest(service=service), (address, port) if address else model.chosen)
