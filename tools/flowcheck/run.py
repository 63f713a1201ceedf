"""Runs the checks and traces that the options ask for, and prints them."""

import argparse
from collections.abc import Iterator, Sequence

from flowcheck.output import Result, print_json, print_text, write_pcaps
from flowcheck.subjects import CATALOGUE, Subject, subjects_of
from flowsig import pattern
from flowsig.check.findings import Budget, Check, Expectation, Finding, Verdict, verdict_of
from flowsig.check.model.from_fpr import network_of
from flowsig.check.model.network import Network
from flowsig.check.run import ask, examine, expectation_of, traces
from flowsig.check.validate_input import misread
from flowsig.fpr.validate import incompleteness
from flowsig.lang import CommandError
from flowsig.lang.commands.checks import expected
from flowsig.lang.datamodel import DataModel

_STATUS = {Verdict.HOLDS: 0, Verdict.VIOLATED: 1, Verdict.UNKNOWN: 3}


def run(options: argparse.Namespace) -> int:
    more, packets = _asked(options)
    checks = _checks(options, more, bool(packets))
    subjects = subjects_of(options.files)
    olds = (
        [each for each in subjects_of(options.against) if each.is_final] if options.against else []
    )
    named = {each.edge for each in more} | {edge for edge, _ in packets}
    results = []
    for subject in subjects:
        if gaps := list(_gaps(subject)):
            results.append(Result(subject.title, gaps, []))
            continue
        edges = _edges(subject, named, subjects) if subject.is_final else set()
        own = [each for each in more if each.edge in edges]
        findings = _examine(subject, checks, Budget(**options.budget), own, olds)
        sent = [each for each in packets if each[0] in edges]
        traced = traces(subject.network(), sent) if sent else []
        if findings or traced:
            results.append(Result(subject.title, findings, traced))
    pcaps = write_pcaps(options.pcap, results) if options.pcap else {}
    if options.json:
        print_json(results, pcaps)
    else:
        print_text(results, pcaps, has_total=bool(checks))
    return _STATUS[verdict_of(each for result in results for each in result.findings)]


def _asked(options: argparse.Namespace) -> tuple[list[Expectation], list[tuple[str, str]]]:
    """Returns the options' expectations, and the packets to trace with their edges."""
    more, packets = [], []
    for flag, text, edge, after in options.asked:
        try:
            pattern.parse(after or "all")
            if cause := pattern.pitfall(after):
                raise pattern.PatternError(cause)
        except pattern.PatternError as error:
            raise CommandError(f"--after: {error}") from None
        try:
            if flag == "trace":
                if after:
                    raise CommandError("--after is for expectations: trace the earlier packet too")
                if fault := misread("PACKET", text):
                    raise CommandError(fault)
                packets.append((edge, text))
            elif text.lower().split()[:1] == ["from"]:
                raise CommandError("here it is --from EDGE, ahead of the option")
            elif each := expected(DataModel(CATALOGUE), flag, text):
                if cause := pattern.pitfall(each.pattern):
                    raise CommandError(cause)
                more.append(expectation_of(each)._replace(edge=edge, after=after))
        except CommandError as error:
            raise CommandError(f"--{flag}: {error.cause}") from None
    return more, packets


def _checks(options: argparse.Namespace, more: list[Expectation], has_trace: bool) -> set[Check]:
    for each in (*options.only, *options.skip):
        if fault := misread("CHECK", each):
            raise CommandError(fault)
    chosen = set(map(Check, options.only or (() if has_trace else Check)))
    chosen -= set(map(Check, options.skip))
    chosen |= {Check.EXPECT} if more else set()
    chosen |= {Check.UPDATE} if options.against else set()
    if not chosen and not has_trace:
        raise CommandError("--skip leaves no check to run")
    return chosen


def _gaps(subject: Subject) -> Iterator[Finding]:
    for each in filter(None, (*subject.services, subject.replaces)):
        if missing := incompleteness(each.fpr):
            summary = f"{missing}, and only the head's routing helper knows the rest"
            yield Finding(Check.REACH, Verdict.UNKNOWN, summary, each.name)


def _edges(subject: Subject, named: set[str], subjects: Sequence[Subject]) -> set[str]:
    """Returns the named edges that the subject has, and those that none has, to be reported."""

    def has(one: Subject, name: str) -> bool:
        fpros = (fpro for service in one.services for fpro in service.fpr.fpros)
        return one.is_final and any(each.name == name for fpro in fpros for each in fpro.interfaces)

    return {name for name in named if has(subject, name) or not any(has(s, name) for s in subjects)}


def _examine(
    subject: Subject,
    checks: set[Check],
    budget: Budget,
    more: list[Expectation],
    olds: list[Subject],
) -> list[Finding]:
    if subject.replaces:
        if Check.UPDATE not in checks:
            return []
        before = network_of([subject.replaces])
        return ask(subject.network(), (), {Check.UPDATE}, budget, before)
    if not checks:
        return []
    old = _counterpart(subject, olds)
    if subject.configurations:
        return ask(subject.network(), more, checks, budget, old)
    return examine(subject.services, checks, budget, more, old)


def _counterpart(subject: Subject, olds: list[Subject]) -> Network | None:
    if not olds or not subject.is_final:
        return None
    return next((each for each in olds if each.title == subject.title), olds[0]).network()
