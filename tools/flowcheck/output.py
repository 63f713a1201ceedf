"""What flowcheck prints, and the pcap files that it writes."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flowsig.check import report
from flowsig.check.findings import Finding, verdict_of
from flowsig.check.trace import Trace
from flowsig.lang import CommandError
from flowsig.runtime import pcap
from flowsig.runtime.terminal import BOLD, VERDICT_COLOURS, Terminal

_APART = 10**7
"""Nanoseconds between the packets of a file."""

Pcaps = dict[int, str]
"""Maps the `id` of each trace to the file that holds its packet."""


class Result(NamedTuple):
    title: str
    findings: list[Finding]
    traces: list[Trace]


def write_pcaps(folder: str, results: Sequence[Result]) -> Pcaps:
    """Writes each finding's packets, with one file for each edge at which they come in."""
    groups: list[tuple[str, Sequence[Trace]]] = []
    for result in results:
        groups += ((each.check, each.traces) for each in result.findings if each.traces)
        groups += [("trace", result.traces)] if result.traces else []
    written = {}
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number, (check, traces) in enumerate(groups, 1):
            # An update's two traces are of one packet.
            sent = traces[-1:] if check == "update" else traces
            edges = list(dict.fromkeys(each.edge for each in sent))
            for rank, edge in enumerate(edges, 1):
                path = Path(folder, f"{number:02}-{check}{f'-{rank}' * (len(edges) > 1)}.pcap")
                with path.open("wb") as file:
                    writer = pcap.Writer(file)
                    for at, trace in enumerate(sent):
                        if trace.edge is edge:
                            writer.write(at * _APART, trace.frame)
                            written[id(trace)] = str(path)
    except OSError as error:
        raise CommandError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return written


def print_text(results: Sequence[Result], pcaps: Pcaps, *, has_total: bool) -> None:
    out = Terminal(sys.stdout)

    def show(line: report.Line) -> None:
        out.lines(line.text, colour=VERDICT_COLOURS.get(line.verdict or "", ""))

    def files_of(traces: Sequence[Trace]) -> list[str]:
        files = {pcaps[id(each)]: each.edge for each in traces if id(each) in pcaps}
        return [f"to replay at {edge.title}: {file}" for file, edge in files.items()]

    for number, result in enumerate(results):
        if len(results) > 1:
            out.lines(*[""] * bool(number), result.title[0].upper() + result.title[1:], colour=BOLD)
        for line in report.lines_of(result.findings, files_of):
            show(line)
        for trace in result.traces:
            out.lines(*report.trace_lines(trace))
        for text in files_of(result.traces):
            out.lines(text)
    if has_total:
        show(report.total([each for result in results for each in result.findings]))


def print_json(results: Sequence[Result], pcaps: Pcaps) -> None:
    def traces(listed: Sequence[Trace]) -> list[report.Json]:
        return [report.trace_json(each) | {"pcap": pcaps.get(id(each), "")} for each in listed]

    document = {
        "version": report.JSON_VERSION,
        "verdict": verdict_of(each for result in results for each in result.findings),
        "findings": [
            report.finding_json(each, traces) | {"subject": result.title}
            for result in results
            for each in result.findings
        ],
        "traces": [each for result in results for each in traces(result.traces)],
    }
    Terminal(sys.stdout).lines(json.dumps(document))
