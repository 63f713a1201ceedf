"""What `plan`, `apply` and `confirm` print for a folder."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from flowsig.nslp.uni import Outcome
from flowsig.runtime.terminal import BOLD, GREEN, RED, Terminal
from svcmgrd.folders.entries import Action, Entry
from svcmgrd.output import json, plan, times

_DONE = {
    Action.SET_UP: "set up",
    Action.UPDATE: "updated",
    Action.DELETE: "deleted",
    Action.CONFIRM: "confirmed",
}


def title(entry: Entry) -> str:
    flow = f", flow {entry.flow}" if entry.flow else ""
    return f"service {entry.service} (tenant {entry.tenant}{flow})"


def plan_of(entry: Entry) -> plan.Plan:
    """Returns one service's plan, with what the checker finds about its packets."""
    if entry.change and entry.wanted and entry.changes:
        shown = plan.of_change(entry.change, entry.wanted)
    else:
        generation = None if entry.flow is None else entry.generation
        notes = entry.change.notes if entry.change else ()
        shown = plan.Plan(
            entry.service, entry.tenant, entry.differences, entry.flow, generation, notes
        )
    shown = shown.with_remarks(entry.remarks)
    return shown._replace(placement=entry.placement, refusal=entry.refusal or shown.refusal)


def print_plan(out: Terminal, entries: Sequence[Entry], plans: Sequence[plan.Plan]) -> None:
    for entry, shown in zip(entries, plans, strict=True):
        if entry.action is Action.DELETE:
            out.lines(f"- {title(entry)}: it has no file, and is deleted", "", colour=RED)
        elif entry.changes:
            out.lines(f"{entry.file}:", colour=BOLD)
            plan.print_text(out, shown, with_total=False)
            out.lines("")
        else:
            for note in shown.notes:
                out.lines(f"{entry.file}: {note}")
    count = Counter(each.action for each in entries)
    if count.keys() <= {Action.NONE}:
        out.lines(f"No changes: {_services(len(entries))}, as the files say.", colour=GREEN)
        return
    total = f"Plan: {count[Action.SET_UP]} to set up, {count[Action.UPDATE]} to update, "
    total += f"{count[Action.DELETE]} to delete, {count[Action.NONE]} unchanged"
    unknown = count[Action.UNKNOWN]
    out.lines(total + f", {unknown} not compared" * bool(unknown) + ".", colour=BOLD)
    if entries[0].action is Action.DELETE:
        out.lines("  note: the deletions come first, since a service needs what they free")


def print_outcome(out: Terminal, entry: Entry) -> None:
    """Prints a success. The caller prints a failure's cause, to standard error."""
    if entry.outcome is Outcome.DONE:
        number = f" to generation {entry.generation}" if entry.generation else ""
        verb = _DONE.get(entry.action, "mended") + number * (entry.action is Action.UPDATE)
        out.lines(f"{title(entry)} {verb}", colour=GREEN)
    elif entry.outcome is Outcome.UNCHANGED:
        out.lines(f"{title(entry)} is unchanged")
    for remark in entry.remarks:
        out.lines(f"  {remark}")
    if entry.pending:
        out.lines(f"  pending: {', '.join(entry.pending)}; the head goes on trying")


def print_total(out: Terminal, command: str, folder: str, entries: Sequence[Entry]) -> None:
    count = Counter(each.action for each in entries if each.outcome is Outcome.DONE)
    parts = [f"{count[action]} {verb}" for action, verb in _DONE.items() if count[action]]
    same = sum(each.action is Action.NONE for each in entries)
    out.lines(f"{command}: {', '.join([*parts, f'{same} unchanged'])}", colour=BOLD)
    if marks := [each.unconfirmed for each in entries if each.unconfirmed]:
        first = min(marks, key=lambda each: each.until)
        out.lines(f"  {times.deadline(first, folder if '/' in folder else folder + '/')}")


def failure(entries: Sequence[Entry]) -> list[str]:
    """Says of every service that was to change what has become of it."""
    groups = {
        "applied": [each for each in entries if each.outcome is Outcome.DONE],
        "refused": [each for each in entries if each.outcome is Outcome.REFUSED],
        "outcome unknown": [each for each in entries if each.outcome is Outcome.UNKNOWN],
        "not tried": [each for each in entries if each.changes and each.outcome is None],
    }
    return [
        f"  {name}: {', '.join(map(_source, group)) or 'none'}"
        for name, group in groups.items()
        if group or name == "applied"
    ]


def plan_json(entry: Entry, shown: plan.Plan) -> dict[str, Any]:
    return {"file": entry.file, "action": entry.action} | plan.as_json(shown)


def outcome_json(entry: Entry) -> dict[str, Any]:
    untouched = "not-tried" if entry.action is not Action.NONE else Outcome.UNCHANGED
    names = ("file", "action", "service", "tenant", "flow", "generation")
    return {name: getattr(entry, name) for name in names} | {
        "outcome": entry.outcome or (Outcome.REFUSED if entry.refusal else untouched),
        "cause": entry.cause or entry.refusal,
        "remarks": list(entry.remarks),
        "pending": list(entry.pending),
        "unconfirmed": json.plain(entry.unconfirmed),
    }


def _source(entry: Entry) -> str:
    return entry.file or f"the deletion of {entry.service}"


def _services(count: int) -> str:
    return f"{count} service{'s' * (count != 1)}"
