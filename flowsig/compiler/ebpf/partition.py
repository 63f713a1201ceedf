"""Cuts a program at its points into parts that the kernel takes, joined by tail calls."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from flowsig.bpf.asm import MAX_JUMP, BudgetError, Code
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.statements import Label, Point, Statement
from flowsig.compiler.ir.types import U32, Table, TableKind
from flowsig.compiler.ir.values import ALWAYS, Place

MAX_PARTS = 16
"""The kernel allows a packet 33 tail calls, and the platform needs some of them itself."""
MAX_INSTRUCTIONS = MAX_JUMP - 2000
MAX_STEPS = 200_000
"""This is a fifth of the verifier's limit, because it walks some code more than once."""
MAX_TABLES = 56
"""These three limits hold for the code between two points, which cannot be cut."""
_FULL_AT = (7500, 37_500, MAX_TABLES)
_MANY_REPEATS = 4000
"""A piece whose loops add more steps gets a part of its own. Else Linux 6.12 walks what follows it
once for each state in which the loops may end."""
_MAX_TIMES_FULL = MAX_INSTRUCTIONS // _FULL_AT[0]

PARTS = Table("fs_parts", TableKind.PROGRAMS, U32, U32, MAX_PARTS)

Generate = Callable[[Sequence[Statement]], Code]


class Whole(NamedTuple):
    """A program that starts at the point whose number `start` holds."""

    opening: Sequence[Statement]
    """The code that finds the row in which `start` lies. Every part begins with it."""
    start: Place
    numbers: dict[Point, int]
    """The points at which a packet may come in from outside."""
    body: Sequence[Statement]
    """The code that may be cut. It begins with a point."""
    stranded: Sequence[Statement]
    """The code for a packet that has used up its tail calls. It runs on into `closing`."""
    closing: Sequence[Statement]
    """The code that every part ends with, so each may jump to its labels."""
    sets: Collection[tuple[str, bool]] = ()
    """The named sets that it reads, as `Builder.sets` has them."""


class Part(NamedTuple):
    """One piece of a cut program: its statements, and the eBPF code made of them."""

    statements: list[Statement]
    code: Code


def cut(whole: Whole, generate: Generate = tc.generate) -> list[Part]:
    """Cuts a program into parts that the verifier takes.

    A packet starts in the first part. If the code names the PARTS table, the caller must put all
    parts into it.
    """
    pieces = _pieces(whole.body)
    if len(whole.body) <= _FULL_AT[0]:
        try:
            (part,) = _join(whole, [pieces], generate)
            if _fits(_cost(part.code), _FULL_AT):
                return [part]
        except BudgetError:
            pass
    costs = [_cost_alone(whole, piece, generate) for piece in pieces]
    # Small parts are quicker to verify, so larger ones are made only if there would be too many.
    for times in range(1, _MAX_TIMES_FULL + 1):
        groups = _group(pieces, costs, (_FULL_AT[0] * times, _FULL_AT[1] * times, MAX_TABLES))
        if len(groups) <= MAX_PARTS:
            return _join(whole, groups, generate)
    raise BudgetError(f"the program needs {len(groups)} parts, and may have {MAX_PARTS}")


class _Piece(NamedTuple):
    point: Point
    statements: list[Statement]


class _Cost(NamedTuple):
    instructions: int = 0
    steps: int = 0
    tables: frozenset[str] = frozenset()

    def plus(self, other: _Cost) -> _Cost:
        sums = (self.instructions + other.instructions, self.steps + other.steps)
        return _Cost(*sums, self.tables | other.tables)


def _cost(code: Code) -> _Cost:
    return _Cost(len(code), code.steps, frozenset(name for _, name in code.maps))


def _fits(cost: _Cost, most: tuple[int, int, int]) -> bool:
    return cost.instructions <= most[0] and cost.steps <= most[1] and len(cost.tables) <= most[2]


def _pieces(body: Iterable[Statement]) -> list[_Piece]:
    pieces: list[_Piece] = []
    for statement in body:
        if isinstance(statement, s.Mark) and isinstance(statement.label, Point):
            pieces.append(_Piece(statement.label, []))
        pieces[-1].statements.append(statement)
    return pieces


def _targets(statements: Iterable[Statement]) -> Iterable[Point]:
    for each in statements:
        field = LABEL_FIELDS.get(type(each))
        if field and isinstance(label := getattr(each, field), Point):
            yield label


LABEL_FIELDS: dict[type[Statement], str] = {
    s.Branch: "label",
    s.Read: "short",
    s.Write: "short",
    s.Lookup: "missing",
    s.Update: "full",
    s.Resize: "failed",
    s.SetLength: "failed",
}


def _cost_alone(whole: Whole, piece: _Piece, generate: Generate) -> _Cost:
    exits = map(s.Mark, set(_targets(piece.statements)) - {piece.point})
    cost = _cost(generate([*whole.opening, *piece.statements, *exits, *whole.closing]))
    limits = (MAX_INSTRUCTIONS, MAX_STEPS, MAX_TABLES)
    needs = (cost.instructions, cost.steps, len(cost.tables))
    names = ("instructions", "steps of the verifier", "tables")
    for need, most, what in zip(needs, limits, names, strict=True):
        if need > most:
            raise BudgetError(f"a piece that cannot be cut needs {need} {what}, of {most}")
    return cost


def _group(
    pieces: list[_Piece], costs: list[_Cost], full_at: tuple[int, int, int]
) -> list[list[_Piece]]:
    groups: list[list[_Piece]] = [[]]
    total, was_apart = _Cost(), False
    for piece, cost in zip(pieces, costs, strict=True):
        total = total.plus(cost)
        is_apart = full_at == _FULL_AT and cost.steps - cost.instructions > _MANY_REPEATS
        if groups[-1] and (is_apart or was_apart or not _fits(total, full_at)):
            groups.append([])
            total = cost
        groups[-1].append(piece)
        was_apart = is_apart
    return groups


def _join(whole: Whole, groups: list[list[_Piece]], generate: Generate) -> list[Part]:
    home = {piece.point: index for index, group in enumerate(groups) for piece in group}
    numbers = dict(whole.numbers)
    unused = itertools.count(max(numbers.values(), default=0) + 1)
    bodies, exits = [], []
    for index, group in enumerate(groups):
        following = groups[index + 1][0].point if index + 1 < len(groups) else None
        body, leaving = _body(group, following, home, index)
        if index == 0:
            leaving |= {point: point for point in whole.numbers if home[point]}
        for point in leaving:
            if point not in numbers:
                numbers[point] = next(unused)
        bodies.append(body)
        exits.append(leaving)
    parts = []
    for index, (body, leaving) in enumerate(zip(bodies, exits, strict=True)):
        stranded, lost = Label(), Label()
        statements = list(whole.opening)
        for point, number in numbers.items():
            if home[point] == index or (index == 0 and point in whole.numbers):
                statements.append(s.Branch(whole.start == number, point))
        statements += (s.Branch(ALWAYS, lost), *body, s.Branch(ALWAYS, lost))
        # One tail call for each part: a program may have no more than 1,024.
        calls = {home[point]: Label() for point in leaving}
        for point, label in leaving.items():
            statements += (s.Mark(label), s.Assign(whole.start, numbers[point]))
            statements.append(s.Branch(ALWAYS, calls[home[point]]))
        for part, label in calls.items():
            statements += (s.Mark(label), s.Handover(PARTS, part), s.Branch(ALWAYS, stranded))
        statements += (s.Mark(stranded), *whole.stranded, s.Mark(lost), *whole.closing)
        parts.append(Part(statements, generate(statements)))
    return parts


def _body(
    group: list[_Piece], following: Point | None, home: dict[Point, int], index: int
) -> tuple[list[Statement], dict[Point, Label]]:
    """Returns one part's statements, and the points that it reaches only by a tail call.

    Each of those points comes with the label of its tail call.
    """
    body: list[Statement] = []
    leaving: dict[Point, Label] = {}
    behind: set[Label] = set()
    for piece in group:
        behind.add(piece.point)
        for statement in piece.statements:
            field = LABEL_FIELDS.get(type(statement))
            point = getattr(statement, field) if field else None
            if field and isinstance(point, Point):
                if point not in home:
                    raise TypeError("a jump leads to a point that is never entered")
                if point in behind:
                    statement = redirected(statement, field, leaving.setdefault(point, Label()))
                elif home[point] != index:
                    leaving[point] = point
            body.append(statement)
    if following is not None:
        leaving[following] = following
        body.append(s.Branch(ALWAYS, following))
    return body, leaving


def redirected(statement: Statement, field: str, label: Label) -> Statement:
    """Returns a copy of the statement in which the jump target `field` is `label`."""
    changed = copy.copy(statement)
    setattr(changed, field, label)
    return changed
