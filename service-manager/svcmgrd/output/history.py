"""What `history` prints: each change, with its difference from the generation before."""

from collections.abc import Iterator, Sequence
from typing import Any

from flowsig.client.applying import differences_between
from flowsig.fpr.describe.diff import Difference
from flowsig.nslp import uni
from flowsig.nslp.model import ChangeNote
from flowsig.runtime.terminal import BOLD, Terminal
from svcmgrd.output.differences import differences_json, print_differences
from svcmgrd.output.times import clock, iso


def print_text(out: Terminal, reply: uni.Reply) -> None:
    if not reply.revisions:
        out.lines("No history.")
    for revision, differences in _compared(reply.revisions):
        subject = "deleted" if revision.is_deletion else f"generation {revision.generation}"
        is_running = revision.generation == reply.generation
        out.lines(f"{subject}{' (running)' * is_running}  {_line(revision.note)}", colour=BOLD)
        if revision.amended:
            out.lines(f"    with later changes of its sets; the last: {_line(revision.amended)}")
        print_differences(out, differences or (), indent="    ")


def as_json(reply: uni.Reply) -> list[dict[str, Any]]:
    return [
        {
            "generation": revision.generation,
            "is_deletion": revision.is_deletion,
            **_note_json(revision.note),
            "amended": revision.amended and _note_json(revision.amended),
            "differences": None if differences is None else differences_json(differences),
        }
        for revision, differences in _compared(reply.revisions)
    ]


def _line(note: ChangeNote) -> str:
    return "  ".join(filter(None, (clock(note.time), note.by, note.what)))


def _note_json(note: ChangeNote) -> dict[str, str]:
    return {"time": iso(note.time), "by": note.by, "what": note.what}


def _compared(
    revisions: Sequence[uni.Revision],
) -> Iterator[tuple[uni.Revision, list[Difference] | None]]:
    """Yields each with what it has changed, or with None if the one before it is not kept."""
    before: uni.Revision | None = None
    for each in revisions:
        old = before.fpr if before and before.generation == each.generation - 1 else None
        is_new = each.generation == 1 or bool(before and before.is_deletion)
        if each.fpr and (old or is_new):
            yield each, differences_between(old, each.fpr)
        else:
            yield each, None
        before = each
