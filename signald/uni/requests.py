"""The Service-UNI's requests: who may ask what, and where each goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from flowsig.middleboxes.bras import passwords
from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.nni import Notified
from flowsig.nslp.uni import Outcome, Reply, ServiceInfo
from signald.protocol import notify
from signald.protocol.policy import misnamed
from signald.protocol.state import Job, Refusal, Service
from signald.uni import pm_requests

if TYPE_CHECKING:
    from signald.protocol.node import Node

MAX_NOTIFY_LENGTH = 65_536
MAX_QUEUED = 64
MAX_SHOWN = 100


@dataclass(slots=True)
class Call:
    """A request in hand."""

    node: Node
    request: Any
    tenant: str | None
    """None for an administrator."""
    respond: Callable[[Reply], None]

    @property
    def wait(self) -> float:
        """The time there is, less a little for the reply's way back."""
        seconds: float = min(self.request.timeout_ms, uni.MAX_TIMEOUT_MS) / 1000
        return seconds - min(0.1 * seconds, 0.25)

    def done(self, **fields: Any) -> None:
        self.respond(Reply(self.request.id, Outcome.DONE, **fields))

    def refuse(self, cause: str, platform: str = "", **fields: Any) -> None:
        blamed = platform or self.node.me.name
        self.respond(Reply(self.request.id, Outcome.REFUSED, blamed, cause, **fields))

    def queue(
        self,
        key: ServiceKey,
        change: uni.SetupRequest | uni.DeleteRequest,
        by_admin: bool,
        respond: Callable[[Reply], None],
    ) -> None:
        node = self.node
        service = node.service(key, node.me)
        if len(service.jobs) >= MAX_QUEUED:
            raise Refusal(f"{MAX_QUEUED} requests for this service are waiting already")
        node.queue(service, Job(change, by_admin, node.world.now() + self.wait, respond))

    def visible(self, name: str | None = None) -> list[Service]:
        return [
            service
            for key, service in self.node.services.items()
            if name in (None, key.service) and self.tenant in (None, key.tenant)
        ]


def serve(
    node: Node, request: uni.Request, tenant: str | None, respond: Callable[[Reply], None]
) -> None:
    call = Call(node, request, tenant, respond)
    try:
        if not 0 < len(request.id) <= uni.MAX_ID_LENGTH:
            raise Refusal(f"a request needs an id of 1 to {uni.MAX_ID_LENGTH} characters")
        if isinstance(request, uni.ServiceRequest):
            _check_names(request, tenant)
        _HANDLERS[type(request)](call)
    except Refusal as error:
        call.refuse(str(error))


def _check_names(request: uni.ServiceRequest, tenant: str | None) -> None:
    if cause := misnamed(ServiceKey("", request.tenant, request.service, request.flow)):
        raise Refusal(cause)
    if tenant not in (None, request.tenant):
        raise Refusal(f"the certificate is tenant {tenant}'s, not tenant {request.tenant}'s")


def _change(call: Call) -> None:
    node, request = call.node, call.request
    own = node.addresses
    is_brokers = request.releases if isinstance(request, uni.DeleteRequest) else request.owner
    if is_brokers and call.tenant is not None:
        raise Refusal("only a broker or an administrator may speak as a service's owner")
    if isinstance(request, uni.SetupRequest) and request.fpr.fpros:
        first = request.fpr.fpros[0].platform
        if request.head not in (first.address, *own):
            raise Refusal(f"the request's head is {request.head}, the route's {first.address}")
    if not node.is_own_address(request.head):
        raise Refusal(f"this platform is {own[0]}; send the request to its head, {request.head}")
    key = ServiceKey(node.me.name, request.tenant, request.service, request.flow)
    call.queue(key, request, call.tenant is None, call.respond)


def _notify(call: Call) -> None:
    node, request = call.node, call.request
    if len(request.text) > MAX_NOTIFY_LENGTH:
        raise Refusal(f"a Notify's text is limited to {MAX_NOTIFY_LENGTH} characters")

    def answered(result: Notified) -> None:
        if result.cause:
            call.refuse(result.cause, result.platform, remarks=result.remarks)
        else:
            call.done(remarks=result.remarks)

    for service in call.visible(request.service):
        key, current = service.key, service.record.current
        if current is None or (key.tenant, key.flow) != (request.tenant, request.flow):
            continue
        is_mine = key.head == node.me.name and node.is_own_address(request.head)
        if is_mine or current.fpr.fpros[0].platform.address == request.head:
            notify.originate(node, current, request.text, call.wait, answered)
            return
    raise Refusal(
        f"there is no service {request.service} of tenant {request.tenant} "
        f"with flow {request.flow} and head {request.head}"
    )


def _list(call: Call) -> None:
    listed = []
    for service in call.visible():
        if info := call.node.queries.summary(service):
            current = service.record.current if call.request.with_routes else None
            listed.append(replace(info, fpr=passwords.hidden(current.fpr)) if current else info)
    call.done(services=(*listed, *call.node.recovery.missed(call.tenant)))


def _show(call: Call) -> None:
    queries, name = call.node.queries, call.request.service
    if call.request.owned_flow:
        _show_owned(call)
        return
    found = [(each, info) for each in call.visible(name) if (info := queries.summary(each))]
    if not found:
        missed = (
            each for each in call.node.recovery.missed(call.tenant) if each.key.service == name
        )
        if services := tuple(missed):
            call.done(services=services)
            return
        raise Refusal(f"there is no service {name}")
    if len(found) > MAX_SHOWN:
        raise Refusal(f"{len(found)} services have the id {name}; {MAX_SHOWN} can be shown")
    shown: dict[ServiceKey, ServiceInfo] = {}

    def take(info: ServiceInfo) -> None:
        shown[info.key] = info
        if len(shown) == len(found):
            call.done(services=tuple(shown[each.key] for _, each in found))

    for service, info in found:
        queries.show(service, info, call.wait, take)


def _show_owned(call: Call) -> None:
    if call.tenant is not None:
        raise Refusal("only an administrator may do that")
    shown = []
    for service in call.visible(call.request.service):
        if service.key.flow != call.request.owned_flow:
            continue
        if service.record.is_released:
            raise Refusal(uni.RELEASED)
        if (current := service.record.current) and (info := call.node.queries.summary(service)):
            shown.append(replace(info, fpr=passwords.hidden(current.fpr), owner=current.owner))
    call.done(services=tuple(shown))


def _administer(call: Call) -> None:
    if call.tenant is not None:
        raise Refusal("only an administrator may do that")
    if isinstance(call.request, uni.RecoverRequest):
        call.node.recovery.recover(call)
    else:
        call.node.recovery.forget(call)


_HANDLERS: dict[type[uni.Request], Callable[[Call], None]] = {
    uni.SetupRequest: _change,
    uni.DeleteRequest: _change,
    uni.NotifyRequest: _notify,
    uni.ListRequest: _list,
    uni.ShowRequest: _show,
    uni.CaptureRequest: pm_requests.capture,
    uni.ReadRequest: pm_requests.read,
    uni.WriteRequest: pm_requests.write,
    uni.RecoverRequest: _administer,
    uni.ForgetRequest: _administer,
}
