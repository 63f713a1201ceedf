"""What `plan` prints: the differences, and what they mean for packets."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from flowsig.check import changes, report, run
from flowsig.check.findings import Budget, Check, Finding, Verdict, verdict_of
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import BuildError
from flowsig.client.applying import NOT_ASKED, Change
from flowsig.fpr import protection
from flowsig.fpr.describe.diff import Difference
from flowsig.fpr.validate import incompleteness
from flowsig.lang.steps import Wanted
from flowsig.nslp import broker
from flowsig.runtime.terminal import BOLD, GREEN, VERDICT_COLOURS, Terminal
from svcmgrd.output import json
from svcmgrd.output.broker import print_plan
from svcmgrd.output.differences import differences_json, print_differences

_BUDGET = Budget(steps=Budget().steps // 5)
"""A plan must be quick, so it gets a fifth of the steps that flowcheck and the head get."""


class Plan(NamedTuple):
    """The result of `plan`, for a head's service or a broker's."""

    service: str
    tenant: str
    differences: Sequence[Difference]
    flow: str | None = None
    generation: int | None = None
    """This and `flow` are None for a broker's service."""
    notes: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    placement: broker.Plan | None = None
    refusal: str = ""
    """Why `apply` would be refused."""

    def with_remarks(self, remarks: Sequence[str]) -> Self:
        """Adds what a dry run has said. Where none was possible, the local checks must do."""
        is_violated = NOT_ASKED in remarks and verdict_of(self.findings) is Verdict.VIOLATED
        refusal = self.refusal or "it violates an expectation" * is_violated
        return self._replace(notes=[*self.notes, *remarks], refusal=refusal)


def of_change(change: Change, wanted: Wanted) -> Plan:
    """Returns the plan for a change at a head, with what the checker finds about its packets."""
    request, notes, findings = change.request, change.notes, []
    if change.differences and not incompleteness(request.fpr):
        try:
            before = (
                network_of([Service(change.running, request.service)]) if change.running else None
            )
            checks = {Check.UPDATE} if before else set()
            checks |= {Check.EXPECT} if request.fpr.expectations else set()
            new = Service(request.fpr, request.service, origins=wanted.origins)
            findings = run.examine([new], checks, _BUDGET, before=before) if checks else []
        except BuildError as error:
            notes = [*notes, f"what it does to packets is not known: {error}"]
    notes = [*notes, *changes.losses(request.fpr, change.running)] if change.differences else notes
    named = request.service, request.tenant
    plan = Plan(*named, change.differences, request.flow, change.generation, notes, findings)
    routes = request.fpr, change.running
    return plan._replace(refusal=protection.unknown_secret(*routes) or changes.refusal(*routes))


def print_text(out: Terminal, plan: Plan, *, with_total: bool = True) -> None:
    """Prints the differences, the checker's findings and a total."""
    title = f"service {plan.service} (tenant {plan.tenant}"
    title += f", flow {plan.flow})" if plan.flow else ")"
    title += f", at generation {plan.generation}" if plan.generation else ""
    if plan.differences:
        out.lines(title, "", colour=BOLD)
    print_differences(out, plan.differences)
    if plan.placement:
        out.lines("")
        print_plan(out, plan.placement)
    if plan.findings:
        out.lines("")
    for finding in plan.findings:
        mark = "packets" if finding.check is Check.UPDATE else f"expectation {finding.verdict}"
        colour = VERDICT_COLOURS.get(finding.verdict, "")
        out.lines(f"{mark}: {report.sentence(finding)}", colour=colour)
        if finding.verdict is Verdict.VIOLATED:
            out.lines(*(f"    {line}" for line in report.evidence(finding)))
    if not plan.differences:
        out.lines(f"No changes: {title}, is as the file says.", colour=GREEN)
    elif with_total:
        count = Counter(each.sign for each in plan.differences)
        total = f"Plan: {count['+']} to add, {count['~']} to change, {count['-']} to remove."
        out.lines("", total, colour=BOLD)
    for note in plan.notes:
        out.lines(f"  note: {note}")


def as_json(plan: Plan) -> dict[str, Any]:
    """Returns the plan as the object that `--json` prints."""
    return {
        "ok": not plan.refusal,
        "refusal": plan.refusal,
        "service": plan.service,
        "tenant": plan.tenant,
        "flow": plan.flow,
        "generation": plan.generation,
        "differences": differences_json(plan.differences),
        "findings": [report.finding_json(each) for each in plan.findings],
        "notes": list(plan.notes),
        "plan": json.plain(plan.placement),
    }
