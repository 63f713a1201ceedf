"""The process that checks routes for a daemon. It answers each line's Case with a Ruling."""

import contextlib
import gc
import os
import resource
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from flowsig import pattern
from flowsig.check import report, run
from flowsig.check.findings import Budget, Check, Finding, Verdict
from flowsig.check.model import network
from flowsig.check.model.from_fpr import Service
from flowsig.check.model.network import BuildError
from flowsig.check.packets.fields import headers_of
from flowsig.check.packets.text import describe
from flowsig.check.validate_input import misread
from flowsig.check.worker.pool import LONG_CASE, MAX_BYTES, MAX_SECONDS, Case, Ruling, unproved
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Demand, Expected, Fpr, NamedSet
from flowsig.nslp.premise import Premise, PremiseKind
from flowsig.nslp.uni import Remark
from flowsig.pipeline import plan
from flowsig.text import quoted

BUDGET = Budget(steps=2_000_000, nodes=4_000_000)
_HUNG_AFTER = 300
"""Seconds on the wall clock, since a check that hangs uses no processor time."""
_MAX_REMARKS = 100
_MAX_REMARK_LENGTH = 500
_MAX_KEPT_BYTES = 384 << 20


def rule(case: Case) -> Ruling:
    for each in case.fpr.expectations:
        if fault := _fault(each):
            return Ruling(f"the expectation {quoted(str(each))} cannot be read: {fault}")
    try:
        findings = _examined(case, case.fpr, case.fpr.expectations, case.prefixes)
        if refused := _refusal(case, "an expectation", findings):
            return refused
        doubts = [each for each in findings if each.verdict is Verdict.UNKNOWN]
        for nesting in case.nestings:
            prefixes = None if nesting.inner else case.prefixes
            found = _examined(
                case, nesting.inner or case.fpr, nesting.expectations, prefixes, nesting.sets
            )
            if refused := _refusal(case, nesting.subject, found):
                return refused
            doubts += (each for each in found if each.verdict is Verdict.UNKNOWN)
    except BuildError as error:
        return Ruling(str(error))
    doubted = {(each.stated.demand, each.stated.pattern) for each in doubts if each.stated}
    stated = enumerate(case.fpr.expectations)
    return Ruling(
        remarks=_remarks([f"cannot tell: {report.sentence(each)}" for each in doubts]),
        proved=tuple(at for at, each in stated if (each.demand, each.pattern) not in doubted),
        premises=tuple(_premises(case, findings)),
    )


def _examined(
    case: Case,
    fpr: Fpr,
    expectations: Sequence[Expected],
    prefixes: tuple[str, ...] | None,
    sets: tuple[NamedSet, ...] | None = None,
) -> list[Finding]:
    # They share one budget, so those that need a proof have the first call on it.
    ordered = tuple(sorted(expectations, key=lambda each: not case.needs_proof(each)))
    route = replace(fpr, expectations=ordered)
    service = Service(route, fpr.name, prefixes=prefixes, expected_sets=sets)
    return run.examine([service], {Check.EXPECT}, BUDGET) if ordered else []


def _refusal(case: Case, subject: str, findings: list[Finding]) -> Ruling | None:
    if found := [each for each in findings if each.verdict is Verdict.VIOLATED]:
        others = f" (and {len(found) - 1} more)" if found[1:] else ""
        cause = f"is violated{others}: {report.sentence(found[0])}"
    elif found := [
        each
        for each in findings
        if each.verdict is Verdict.UNKNOWN and each.stated and case.needs_proof(each.stated)
    ]:
        cause = unproved(report.sentence(found[0])[: 2 * _MAX_REMARK_LENGTH])
    else:
        return None
    refusal = f"{subject} {cause}"[: 4 * _MAX_REMARK_LENGTH]
    return Ruling(refusal, _remarks([*report.evidence(found[0])]))


def _premises(case: Case, findings: list[Finding]) -> Iterator[Premise]:
    """Yields the premise that a host does not forward a denied packet which the service leaves
    alone.
    """
    seen = set()
    for finding in findings:
        for edge, frame, _ in finding.untaken if finding.stated not in case.in_place else ():
            family = headers_of(frame).family
            if (place := (edge.platform, edge.nic, family)) not in seen:
                seen.add(place)
                matter = (
                    f"the expectation {quoted(str(finding.stated))} would not hold: "
                    f"the service does not take {describe(frame)} at {edge.name}"
                )
                yield Premise(edge.platform, PremiseKind.UNFORWARDED, matter, edge.nic, family)


def _fault(expected: Expected) -> str | None:
    if bool(expected.fields) != (expected.demand is Demand.KEEP):
        return "keep has fields, and no other demand has"
    if expected.best_effort and not expected.is_guard:
        return "only deny and keep can be best-effort"
    try:
        pattern.parse(expected.pattern)
    except pattern.PatternError as error:
        return str(error)
    return next(filter(None, (misread("FIELD", each) for each in expected.fields)), None)


def _remarks(lines: list[str]) -> tuple[Remark, ...]:
    return tuple(Remark("", each[:_MAX_REMARK_LENGTH]) for each in lines[-_MAX_REMARKS:])


def _lower_priority() -> None:
    """Makes this process yield to the daemons, for processor time and for memory."""
    os.nice(10)
    # The library's threads would reserve 1 GiB each, which counts against the limit.
    os.environ["OXIDD_STACK_SIZE"] = str(32 << 20)
    # Out of memory, it would hang in the attempt to print one.
    os.environ["RUST_BACKTRACE"] = "0"
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # It may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))


def _forget_pms() -> None:
    """Frees whole configurations. What is known of single rules stays, for the next change."""
    for cached in (catalogue.configure, plan.unfiltered, network.code_for):
        cached.cache_clear()


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main() -> None:
    _lower_priority()
    # A check makes many objects and few cycles, and each is followed by a collection.
    gc.set_threshold(200_000, 50, 100)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        signal.alarm(_HUNG_AFTER)
        ruling = rule(msgspec.json.decode(line, type=Case))
        if len(line) > LONG_CASE:
            _forget_pms()
        if _resident() > _MAX_KEPT_BYTES:
            gc.collect()
        answer = replace(ruling, is_last=_resident() > _MAX_KEPT_BYTES)
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()
        gc.collect()


if __name__ == "__main__":
    main()
