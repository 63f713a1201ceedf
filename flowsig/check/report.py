"""Findings and traces, as lines for people and as JSON. Whoever prints the lines escapes them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from flowsig.check.findings import Finding, Verdict, verdict_of
from flowsig.check.model.network import Origin
from flowsig.check.packets.text import changes, describe
from flowsig.check.trace import Path, Step, Trace

JSON_VERSION = 1
MAX_STEPS = 12
MAX_DECISIONS = 6
MAX_PATHS = 4
"""The most paths in a finding's text. Its JSON, and a trace that was asked for, have all."""

_ENDS_KEPT = 3
_MAX_RULE_LENGTH = 160
_LABELS = {
    Verdict.HOLDS: "holds",
    Verdict.VIOLATED: "VIOLATED",
    Verdict.UNKNOWN: "cannot tell",
    Verdict.NOTE: "note",
}

Json = dict[str, Any]


class Line(NamedTuple):
    """One line of a report."""

    text: str
    verdict: Verdict | None = None
    """For a heading, the verdict that gives it its colour."""


def lines_of(
    findings: Sequence[Finding], added: Callable[[Sequence[Trace]], Iterable[str]] = lambda _: ()
) -> Iterator[Line]:
    """Yields the findings as lines. `added` gives more lines about a finding's packets."""
    are_several = len({each.service for each in findings} - {""}) > 1
    shown: set[tuple[Trace, ...]] = set()
    for each in findings:
        service = f"service {each.service}: " if are_several and each.service else ""
        heading = f"{_LABELS[each.verdict]:<12}{each.check}: {service}{each.summary}"
        yield Line(_placed(heading, each.origin), each.verdict)
        lines = list(evidence(each))
        if lines and each.verdict is Verdict.NOTE and each.traces in shown:
            lines = [f"{lines[0]}, as above"]
        shown.add(each.traces)
        yield from (Line(f"    {line}") for line in (*lines, *added(each.traces)))


def total(findings: Sequence[Finding]) -> Line:
    """Makes the last line of a report, which counts the verdicts."""
    counts = Counter(each.verdict for each in findings)
    words = {Verdict.VIOLATED: "violated", Verdict.UNKNOWN: "cannot be told", Verdict.HOLDS: "held"}
    told = [f"{counts[verdict]} {word}" for verdict, word in words.items() if counts[verdict]]
    return Line(", ".join(told) or "nothing is violated", verdict_of(findings))


def evidence(finding: Finding) -> Iterator[str]:
    """Yields the lines that show a finding's packets and their paths."""
    is_update = finding.check == "update" and len(finding.traces) == 2
    labels = ("before: ", "after: ") if is_update else ("",) * len(finding.traces)
    for label, trace in zip(labels, finding.traces, strict=True):
        first, *rest = trace_lines(trace, is_short=True)
        yield from (label + first, *rest)


def sentence(finding: Finding) -> str:
    """Writes a finding as one sentence, with the last of its packets, which is the one that shows
    it.
    """
    if not finding.traces:
        return finding.summary
    return f"{finding.summary}: {describe(finding.traces[-1].frame)}"


def trace_lines(trace: Trace, *, is_short: bool = False) -> Iterator[str]:
    """Yields a packet's paths, a line for each step."""
    yield f"{describe(trace.frame)} comes in at {trace.edge.title}"
    paths = trace.paths[:MAX_PATHS] if is_short else trace.paths
    for number, path in enumerate(paths):
        shared = max((_shared(path, other) for other in paths[:number]), default=0)
        if number:
            yield "  and a copy or an answer:"
        yield from (f"  {line}" for line in _path_lines(path.steps[shared:], is_short))
        is_changed = path.frame != trace.frame and path in trace.delivered()
        yield f"  it {path.end}" + (f" as {describe(path.frame)}" if is_changed else "")
    if len(paths) < len(trace.paths):
        yield f"  ... and {len(trace.paths) - len(paths)} more copies"


def _shared(path: Path, other: Path) -> int:
    pairs = enumerate(zip(path.steps, other.steps, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(path.steps), len(other.steps)))


def _path_lines(steps: Sequence[Step], is_short: bool) -> Iterator[str]:
    last = -1
    for at in _telling(steps) if is_short else range(len(steps)):
        if at > last + 1:
            yield f"... {at - last - 1} more"
        yield from _step_lines(steps[at], is_short)
        last = at


def _telling(steps: Sequence[Step]) -> Sequence[int]:
    """Picks the steps to show of a long path: both ends, and the first that change more than the
    TTL.
    """
    places = range(len(steps))
    if len(steps) <= MAX_STEPS:
        return places
    between: list[int] = []
    for at in places[_ENDS_KEPT:-_ENDS_KEPT]:
        if len(between) < MAX_STEPS - 2 * _ENDS_KEPT and set(_changes(steps[at])) - {"ttl"}:
            between.append(at)
    return [*places[:_ENDS_KEPT], *between, *places[-_ENDS_KEPT:]]


def _changes(step: Step) -> dict[str, tuple[str, str]]:
    found = changes(step.before, step.after) if step.before != step.after else []
    return {each.field: (each.before, each.after) for each in found}


def _step_lines(step: Step, is_short: bool) -> Iterator[str]:
    yield _placed(step.box.title + ", backwards" * step.is_return, step.box.origin)
    decisions = step.decisions[-MAX_DECISIONS:] if is_short else step.decisions
    if len(decisions) < len(step.decisions):
        yield f"  ... {len(step.decisions) - len(decisions)} more"
    for each in decisions:
        text = " ".join(": ".join(filter(None, (each.owner, each.text))).split())
        yield "  " + _placed(_cut(text, _MAX_RULE_LENGTH), each.origin)
    changed = [f"{name} {_cut(a)} -> {_cut(b)}" for name, (a, b) in _changes(step).items()]
    if changed:
        yield f"  changes {', '.join(changed)}"


def _cut(text: str, most: int = 48) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def _placed(text: str, origin: Origin | None) -> str:
    return f"{text}  [{origin}]" if origin else text


def traces_json(traces: Sequence[Trace]) -> list[Json]:
    """Returns traces in the JSON form of docs/flowcheck.md."""
    return [trace_json(each) for each in traces]


def finding_json(
    finding: Finding, listed: Callable[[Sequence[Trace]], list[Json]] = traces_json
) -> Json:
    """Returns a finding in the JSON form of docs/flowcheck.md."""
    return {
        "check": finding.check,
        "verdict": finding.verdict,
        "summary": finding.summary,
        "service": finding.service,
        **_origin_json(finding.origin),
        "scope": [each.title for each in finding.scope],
        "untaken": [describe(each.frame) for each in finding.untaken],
        "traces": listed(finding.traces),
    }


def trace_json(trace: Trace) -> Json:
    """Returns one trace in the JSON form of docs/flowcheck.md."""
    return {
        "edge": trace.edge.name,
        "platform": trace.edge.platform,
        "service": trace.edge.service,
        **_packet_json(trace.frame),
        "ways": [
            {
                "fate": path.end.fate,
                "box": path.end.box.name if path.end.box else "",
                "cause": path.end.cause,
                "edge": path.end.edge.name if path.end.edge else "",
                **_packet_json(path.frame),
                "steps": [_step_json(step) for step in path.steps],
            }
            for path in trace.paths
        ],
    }


def _step_json(step: Step) -> Json:
    return {
        "kind": step.box.kind,
        "name": step.box.name,
        "platform": step.box.platform,
        "is_return": step.is_return,
        **_origin_json(step.box.origin),
        "decisions": [
            {"owner": each.owner, "text": each.text, **_origin_json(each.origin)}
            for each in step.decisions
        ],
        "changes": [
            {"field": name, "before": before, "after": after}
            for name, (before, after) in _changes(step).items()
        ],
    }


def _packet_json(frame: bytes) -> Json:
    return {"packet": describe(frame), "frame": frame.hex()}


def _origin_json(origin: Origin | None) -> Json:
    return {"file": origin.file if origin else "", "line": origin.line if origin else 0}
