"""`plan` and `apply` for one file, `delete` by name, `export` and `import`."""

from msgspec.structs import replace

from flowsig.client import Client, applying, finding, heads, sets
from flowsig.client.errors import Refused, RequestError, checked
from flowsig.lang import export
from flowsig.lang.commands.intents import DEFAULT_TIMEOUT_MS
from flowsig.lang.interpreter import Planned
from flowsig.lang.steps import Ask, DeleteService, ExportFile, ExportService, Imported, Send, Wanted
from flowsig.middleboxes.bras import passwords
from flowsig.nslp import broker_api, uni
from flowsig.nslp.broker import Intent
from flowsig.runtime.terminal import Terminal, complain
from svcmgrd.output import catalogue
from svcmgrd.output.json import print_object
from svcmgrd.progress import Progress
from svcmgrd.requester import Requester

JSON_VERSION = 1
_REMEDY = "add the tenant, or choose with service-select"


def carry_out(out: Terminal, planned: Planned, requester: Requester) -> bool:
    """Carries out a plan, an apply or an export. Returns whether it succeeded."""
    step, as_json = planned.step, requester.as_json
    try:
        if isinstance(step, Wanted):
            if step.is_plan:
                return _plan(out, planned, step, requester)
            return _apply(out, planned, step.step, requester)
        if isinstance(step, DeleteService):
            return _delete(out, planned, step, requester)
        if isinstance(step, Imported):
            text = step.text
        elif isinstance(step, ExportFile):
            text = export.export_file(step.path, step.service, catalogue.CATALOGUE)
        else:
            assert isinstance(step, ExportService)
            text = _export(requester, step)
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


def hashed(request: uni.SetupRequest) -> uni.SetupRequest:
    """Hashes passwords as the head would, so that the request can be compared with what runs."""
    return replace(request, fpr=passwords.hashed(request.fpr, request.tenant, request.service))


def _apply(out: Terminal, planned: Planned, step: Send | Ask, requester: Requester) -> bool:
    if isinstance(step, Ask):
        return requester.ask(out, planned, step)
    assert isinstance(step.request, uni.SetupRequest)
    change = applying.plan(requester.client, hashed(step.request), step.target)
    step = replace(step, request=change.request, target=change.target)
    return requester.send(out, planned, step, change.notes)


def _delete(out: Terminal, planned: Planned, step: DeleteService, requester: Requester) -> bool:
    """A broker's service is deleted there, since the broker would set it up again."""
    if step.target is None and (intent := _booked(requester.client, step.service, step.selected)):
        if step.expected is not None:
            raise Refused("a broker's service has no generation to expect")
        deletion = broker_api.Delete(intent.service, intent.tenant)
        return requester.ask(out, planned, Ask(deletion, DEFAULT_TIMEOUT_MS))
    service, answer = requester.directory.only(step.service, step.selected, step.target)
    if not (answer.coordinates(service) or service.coordinator):
        raise Refused(f"its head is {service.key.head}, which has not been asked or not answered")
    return requester.send(
        out, planned, Send(heads.deletion(service, answer.target, step.expected), answer.target)
    )


def _plan(out: Terminal, planned: Planned, wanted: Wanted, requester: Requester) -> bool:
    from svcmgrd.output import plan  # it loads the checker, which `apply` does without

    step, client, as_json, where = wanted.step, requester.client, requester.as_json, "the head"
    if isinstance(step, Ask):
        assert isinstance(step.request, broker_api.Send)
        intent, timeout = step.request.intent, step.timeout_ms / 1000
        differences = applying.plan_intent(client, step.request, timeout)
        shown = plan.Plan(intent.service, intent.tenant, differences)
        if shown.differences:
            proposed = checked(client.ask(broker_api.Propose(intent), timeout))
            shown = shown._replace(placement=proposed.plan, notes=list(proposed.remarks))
    else:
        assert isinstance(step.request, uni.SetupRequest)
        with Progress(planned.command, doing="comparing") as progress:
            change = applying.plan(client, hashed(step.request), step.target, whole=True)
            progress.begin("working out what it does to packets")
            shown = plan.of_change(change, wanted)
            progress.begin("asking the platforms")
            try:
                if change.differences and not shown.refusal:
                    shown = shown.with_remarks(applying.dry_run(client, change))
            except Refused as error:
                shown, where = shown._replace(refusal=error.cause), error.platform or where
    requester.has_differences |= wanted.exit_code and bool(shown.differences)
    if as_json:
        _print_json(out, planned, plan.as_json(shown))
    else:
        plan.print_text(out, shown)
    if shown.refusal:
        complain(planned.failure(f"{where} would refuse this: {shown.refusal}"))
    return not shown.refusal


def _booked(client: Client, service: str, selected: tuple[str, str]) -> Intent | None:
    """Returns the intent of this name, if a broker is configured and has one."""
    if not client.settings.broker.addresses:
        return None
    booked = checked(client.ask(broker_api.Show())).services
    own = [e for e in booked if e.service == service and selected[0] in ("", e.tenant) and e.intent]
    finding.refuse_several(service, [each.tenant for each in own], _REMEDY)
    return own[0].intent if own else None


def _export(requester: Requester, step: ExportService) -> str:
    client, (tenant, flow) = requester.client, step.selected
    if not (step.target or requester.used) and (
        intent := _booked(client, step.service, step.selected)
    ):
        return export.export_intent(intent)
    target = step.target or requester.directory.head_of(step.service, step.selected)
    found = finding.one(client, step.service, tenant, flow, target, remedy=_REMEDY)
    found = sets.filled_service(client, found, target)
    # Only a head shows its own share first.
    is_head = [each.platform for each in found.shares[:1]] == [found.key.head]
    is_head = is_head and not found.coordinator
    return export.export_service(found, target if is_head else None, catalogue.CATALOGUE)
