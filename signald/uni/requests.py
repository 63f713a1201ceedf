"""The Service-UNI's requests: who may ask what, and where each goes."""

from collections.abc import Callable

from msgspec.structs import replace

from flowsig.middleboxes.bras import passwords
from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.nni import Notified
from flowsig.nslp.uni import Reply, ServiceInfo
from signald.protocol.core.state import Refusal, Service
from signald.protocol.node import SignallingNode
from signald.protocol.policy import misnamed
from signald.protocol.status import shown_route
from signald.uni import (
    drain_requests,
    history_requests,
    key_requests,
    observe_requests,
    pm_requests,
    set_requests,
)
from signald.uni.call import Call

MAX_NOTIFY_LENGTH = 65_536
MAX_SHOWN = 100


def serve(
    node: SignallingNode,
    request: uni.Request,
    tenant: str | None,
    respond: Callable[[Reply], None],
    by: str = "",
) -> None:
    """Checks a request and passes it to its handler. `tenant` is None for an administrator."""
    call = Call(node, request, tenant, respond, by)
    try:
        if not 0 < len(request.id) <= uni.MAX_ID_LENGTH:
            raise Refusal(f"a request needs an id of 1 to {uni.MAX_ID_LENGTH} characters")
        if request.is_for_admins and tenant is not None:
            raise Refusal("only an administrator may do that")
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
    """Queues a set-up or a deletion, if this platform is the service's head."""
    node, request = call.node, call.request
    own = node.me.address, node.local.service_address
    is_brokers = request.releases if isinstance(request, uni.DeleteRequest) else request.owner
    if is_brokers and call.tenant is not None:
        raise Refusal("only a broker or an administrator may speak as a service's owner")
    what = "delete" if isinstance(request, uni.DeleteRequest) else _checked_setup(request)
    if inherited := _inherited(call):
        call.queue(inherited, request, call.tenant is None, call.respond, what)
        return
    if isinstance(request, uni.SetupRequest) and request.fpr.fpros:
        first = request.fpr.fpros[0].platform
        if request.head not in (first.address, *own):
            raise Refusal(f"the request's head is {request.head}, the route's {first.address}")
    if not node.local.is_own_address(request.head):
        raise Refusal(f"this platform is {own[0]}; send the request to its head, {request.head}")
    key = ServiceKey(node.me.name, request.tenant, request.service, request.flow)
    call.queue(key, request, call.tenant is None, call.respond, what)


def _checked_setup(request: uni.SetupRequest) -> str:
    """Returns what the history is to call a set-up, or raises Refusal."""
    if request.folder and (cause := uni.misnamed_folder(request.folder)):
        raise Refusal(cause)
    if request.confirm_seconds > uni.MAX_CONFIRM_SECONDS:
        raise Refusal(f"a change can wait {uni.MAX_CONFIRM_SECONDS} s at most to be confirmed")
    confirm = f" --confirm {request.confirm_seconds}" * bool(request.confirm_seconds)
    return f"apply{confirm}" + f" from folder {request.folder}" * bool(request.folder)


def _inherited(call: Call) -> ServiceKey | None:
    """Finds the service that a request means, among those that a promotion has brought here."""
    node, request = call.node, call.request
    own = ServiceKey(node.me.name, request.tenant, request.service, request.flow)
    has_own = own in node.services and bool(node.services[own].record.live)
    for service in node.table.inherited:
        key = service.key
        if (key.tenant, key.service, key.flow) != (own.tenant, own.service, own.flow):
            continue
        heads = service.running.heads if service.running else ()
        # A service that this platform heads by itself keeps its requests.
        others = [each for each in heads if each.name != own.head or not has_own]
        if isinstance(request, uni.SetupRequest):
            names = (key.head, *(each.name for each in others))
            is_meant = any(each.platform.name in names for each in request.fpr.fpros[:1])
        elif node.local.is_own_address(request.head):
            is_meant = bool(heads) and not has_own
        else:
            is_meant = not heads or any(each.address == request.head for each in others)
        if is_meant:
            return key
    return None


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
        is_mine = service.record.coordinator == node.me.name and node.local.is_own_address(
            request.head
        )
        if is_mine or current.fpr.fpros[0].platform.address == request.head:
            node.notifier.originate(current, request.text, call.wait, answered)
            return
    raise Refusal(
        f"there is no service {request.service} of tenant {request.tenant} "
        f"with flow {request.flow} and head {request.head}"
    )


def _list(call: Call) -> None:
    listed, request = [], call.request
    for service in call.visible(request.service or None):
        record = service.record
        if info := _summary(call, service):
            current = record.current if request.with_routes else None
            listed.append(replace(info, fpr=shown_route(current.fpr)) if current else info)
        elif request.with_deleted and record.number:
            heir = record.head if record.term else None
            listed.append(ServiceInfo(record.key, uni.State.DELETING, coordinator=heir))
    missed = call.node.recovery.missed(call.tenant)
    call.done(services=(*listed, *(e for e in missed if request.service in ("", e.key.service))))


def _summary(call: Call, service: Service) -> ServiceInfo | None:
    info, current = call.node.status.summary(service), service.record.current
    if info and current and current.folder:
        return replace(info, folder=current.folder.seen_by(call.tenant))
    return info


def _show(call: Call) -> None:
    status, name = call.node.status, call.request.service
    if call.request.owned_flow:
        _show_owned(call)
        return
    found = [(each, info) for each in call.visible(name) if (info := _summary(call, each))]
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
        status.show(service, info, call.wait, take)


def _show_owned(call: Call) -> None:
    """Shows a broker the FPR and the owner of its service, without asking other platforms.

    The broker has drawn its borders' secrets, and needs them back after a loss of its store.
    """
    if call.tenant is not None:
        raise Refusal("only an administrator may do that")
    shown = []
    for service in call.visible(call.request.service):
        if service.key.flow != call.request.owned_flow:
            continue
        if service.record.is_released:
            raise Refusal(uni.RELEASED)
        if (current := service.record.current) and (info := call.node.status.summary(service)):
            shown.append(replace(info, fpr=passwords.hidden(current.fpr), owner=current.owner))
    call.done(services=tuple(shown))


def _recover(call: Call) -> None:
    call.node.recovery.recover(call.request, call.wait, call.respond)


def _promote(call: Call) -> None:
    call.node.recovery.promote(call.request, call.wait, call.respond)


def _forget(call: Call) -> None:
    call.respond(call.node.recovery.forget(call.request))


_HANDLERS: dict[type[uni.Request], Callable[[Call], None]] = {
    uni.SetupRequest: _change,
    uni.PlanRequest: _change,
    uni.DeleteRequest: _change,
    uni.HistoryRequest: history_requests.history,
    uni.RollbackRequest: history_requests.roll_back,
    uni.ConfirmRequest: history_requests.confirm,
    uni.NotifyRequest: _notify,
    uni.ListRequest: _list,
    uni.ShowRequest: _show,
    uni.CaptureRequest: pm_requests.capture,
    uni.ObserveRequest: observe_requests.observe,
    uni.ReadRequest: pm_requests.read,
    uni.WriteRequest: pm_requests.write,
    uni.SetUploadRequest: set_requests.upload,
    uni.SetChangeRequest: set_requests.change,
    uni.SetShowRequest: set_requests.show,
    uni.RecoverRequest: _recover,
    uni.PromoteRequest: _promote,
    uni.ForgetRequest: _forget,
    uni.DrainRequest: drain_requests.drain,
    uni.KeysRequest: key_requests.keys,
}
