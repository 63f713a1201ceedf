"""Prints the differences between two versions of a service, for `plan` and `history`."""

from collections.abc import Iterable
from typing import Any

from flowsig.fpr.describe.diff import Difference
from flowsig.runtime.terminal import GREEN, RED, YELLOW, Terminal

_COLOURS = {"+": GREEN, "-": RED, "~": YELLOW, " ": ""}


def print_differences(out: Terminal, differences: Iterable[Difference], indent: str = "") -> None:
    for each in differences:
        heading = f"{indent}{each.sign} {each.kind} {each.name}".rstrip()
        out.lines(heading, colour=_COLOURS[each.sign])
        for detail in each.details:
            out.lines(f"{indent}    {detail.sign} {detail.text}", colour=_COLOURS[detail.sign])


def differences_json(differences: Iterable[Difference]) -> list[dict[str, Any]]:
    return [
        each._asdict() | {"details": [detail._asdict() for detail in each.details]}
        for each in differences
    ]
