"""`fpr-check` and `fpr-trace`. They ask no platform."""

from flowsig.check import report, run
from flowsig.check.findings import Check, Verdict, verdict_of
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import BuildError
from flowsig.lang.steps import CheckFpr, TraceFpr
from flowsig.runtime.terminal import VERDICT_COLOURS, Terminal
from svcmgrd.output.json import print_object


def carry_out(out: Terminal, command: str, step: CheckFpr | TraceFpr, as_json: bool) -> str:
    """Runs a check or a trace, and prints it. Returns the cause of a failure, or ""."""
    try:
        if isinstance(step, CheckFpr):
            return _check(out, command, step, as_json)
        _trace(out, command, step, as_json)
    except BuildError as error:
        return str(error)
    return ""


def _check(out: Terminal, command: str, step: CheckFpr, as_json: bool) -> str:
    service = Service(step.fpr, step.fpr.name, origins=step.origins)
    findings = run.examine([service], set(map(Check, step.checks or Check)))
    verdict = verdict_of(findings)
    if as_json:
        listed = [report.finding_json(each) for each in findings]
        body = {"ok": verdict is not Verdict.VIOLATED, "verdict": verdict, "findings": listed}
        print_object(out, {"command": command, "version": report.JSON_VERSION, **body})
    else:
        for line in report.lines_of(findings):
            out.lines(line.text, colour=VERDICT_COLOURS.get(line.verdict or "", ""))
    if verdict is Verdict.VIOLATED:
        return report.total(findings).text
    return ""


def _trace(out: Terminal, command: str, step: TraceFpr, as_json: bool) -> None:
    network = network_of([Service(step.fpr, step.fpr.name, origins=step.origins)])
    traces = run.traces(network, [(step.interface, step.packet)])
    if as_json:
        listed = report.traces_json(traces)
        print_object(out, {"command": command, "version": report.JSON_VERSION, "traces": listed})
    else:
        for each in traces:
            out.lines(*report.trace_lines(each))
