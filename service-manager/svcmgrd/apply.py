"""`plan`, `apply`, `export` and `import`."""

from msgspec.structs import replace

from flowsig.client import Client, applying, finding, sets
from flowsig.client.errors import RequestError, checked
from flowsig.lang import export
from flowsig.lang.interpreter import Planned
from flowsig.lang.steps import Ask, ExportFile, ExportService, Imported, Send, Wanted
from flowsig.middleboxes.bras import passwords
from flowsig.nslp import broker_api, uni
from flowsig.runtime.terminal import Terminal, complain
from svcmgrd.output import catalogue
from svcmgrd.output.json import print_object
from svcmgrd.requester import Requester

JSON_VERSION = 1
_REMEDY = "add the tenant, or choose with service-select"


def carry_out(out: Terminal, planned: Planned, requester: Requester) -> bool:
    """Carries out a plan, an apply or an export. Returns whether it succeeded."""
    step, as_json = planned.step, requester.as_json
    try:
        if isinstance(step, Wanted):
            if step.is_plan:
                return _plan(out, planned, step, requester.client, as_json)
            return _apply(out, planned, step.step, requester)
        if isinstance(step, Imported):
            text = step.text
        elif isinstance(step, ExportFile):
            text = export.export_file(step.path, step.service, catalogue.CATALOGUE)
        else:
            assert isinstance(step, ExportService)
            text = _export(requester.client, step)
    except RequestError as error:
        complain(planned.failure(error))
        if as_json:  # nothing was changed, whether the question was answered or not
            body = {"outcome": "refused", "platform": error.platform, "cause": error.cause}
            _print_json(out, planned, {"ok": False, **body})
        return False
    if as_json:
        _print_json(out, planned, {"ok": True, "text": text})
    else:
        out.lines(*text.removesuffix("\n").split("\n"))
    return True


def _print_json(out: Terminal, planned: Planned, body: dict[str, object]) -> None:
    print_object(out, {"command": planned.command, "version": JSON_VERSION, **body})


def _hashed(request: uni.SetupRequest) -> uni.SetupRequest:
    """Hashes passwords as the head would, so that the request can be compared with what runs."""
    return replace(request, fpr=passwords.hashed(request.fpr, request.tenant, request.service))


def _apply(out: Terminal, planned: Planned, step: Send | Ask, requester: Requester) -> bool:
    if isinstance(step, Ask):
        return requester.ask(out, planned, step)
    assert isinstance(step.request, uni.SetupRequest)
    change = applying.plan(requester.client, _hashed(step.request), step.target)
    step = replace(step, request=change.request, target=change.target)
    return requester.send(out, planned, step, change.notes)


def _plan(out: Terminal, planned: Planned, wanted: Wanted, client: Client, as_json: bool) -> bool:
    from svcmgrd.output import plan  # it loads the checker, which `apply` does without

    step = wanted.step
    if isinstance(step, Ask):
        assert isinstance(step.request, broker_api.Send)
        intent, timeout = step.request.intent, step.timeout_ms / 1000
        differences = applying.plan_intent(client, intent, timeout)
        shown = plan.Plan(intent.service, intent.tenant, differences)
        if shown.differences:
            proposed = checked(client.ask(broker_api.Propose(intent), timeout))
            shown = shown._replace(placement=proposed.plan, notes=list(proposed.remarks))
    else:
        assert isinstance(step.request, uni.SetupRequest)
        change = applying.plan(client, _hashed(step.request), step.target, whole=True)
        shown = plan.of_change(change, wanted)
    if as_json:
        _print_json(out, planned, plan.as_json(shown))
    else:
        plan.print_text(out, shown)
    if shown.refusal:
        complain(planned.failure(f"the head would refuse this: {shown.refusal}"))
    elif shown.is_violated:
        cause = "the head would refuse this, since it violates an expectation"
        complain(planned.failure(cause))
    return not (shown.is_violated or shown.refusal)


def _export(client: Client, step: ExportService) -> str:
    tenant, flow = step.selected
    if step.target is None and client.settings.broker.addresses:
        booked = checked(client.ask(broker_api.Show())).services
        own = [e for e in booked if e.service == step.service and tenant in ("", e.tenant)]
        finding.refuse_several(step.service, [each.tenant for each in own if each.intent], _REMEDY)
        if intent := next((each.intent for each in own if each.intent), None):
            return export.export_intent(intent)
    target = step.target or client.target
    found = finding.one(client, step.service, tenant, flow, target, remedy=_REMEDY)
    found = sets.filled_service(client, found, target)
    # Only a head shows its own share first.
    is_head = [each.platform for each in found.shares[:1]] == [found.key.head]
    is_head = is_head and not found.coordinator
    return export.export_service(found, target if is_head else None, catalogue.CATALOGUE)
