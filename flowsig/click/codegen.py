"""Writes a configuration's code, in an order in which only its loops jump backwards."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial

from flowsig.compiler.ir.statements import Branch, Point, Statement
from flowsig.compiler.ir.types import Table
from flowsig.compiler.ir.values import ALWAYS
from flowsig.pm.module import Context, PmError

MAX_STATEMENTS = 100_000
"""This is more than a program can hold. It bounds the work that a configuration can cause."""


class CodeGenerator:
    """Writes a configuration's code in pieces, each of which starts at a Point.

    A piece is written only once some other piece jumps to it, so unreachable elements cost nothing.
    """

    def __init__(self, pm: Context, states: Table, counts: Table, exits: Mapping[str, int]) -> None:
        self.pm, self.states, self.counts = pm, states, counts
        self.exits = exits
        """The PM's port for each element that sends packets out."""
        self.views: Counter[Hashable] = Counter()
        """For each step of an element, the number of Views for which it has been written."""
        self._points: dict[Hashable, Point] = {}
        self._writers: dict[Point, Callable[[], None]] = {}
        self._following: list[Point] = []
        self._size = 0
        self.current = Point()
        """The start of the piece that is being written."""

    def dropping(self, counter: str) -> Point:
        """Returns the point at which a packet is dropped, and counted under that name."""
        return self.piece_for(counter, partial(self.pm.drop, counter))

    def capturing(self, then: Callable[[], Point], key: Hashable) -> Point:
        """Returns a point that captures the frame. No block may hold that, so it is a piece."""

        def written() -> None:
            self.pm.capture()
            self.pm.b.go(then())

        return self.piece_for(key, written)

    def write(self, starts: dict[Point, Callable[[], None]]) -> None:
        """Writes the pieces that start at these points, and all that they lead to."""
        self._writers |= starts
        statements = self.pm.b.statements
        pieces = [self._pieces_from(start) for start in reversed(starts)]
        for piece in (each for found in reversed(pieces) for each in found):
            last = statements[-1] if statements else None
            is_jump = isinstance(last, Branch) and last.condition is ALWAYS
            if is_jump and getattr(last, "label", None) is getattr(piece[0], "label", None):
                statements.pop()
            statements += piece

    def piece_for(self, key: Hashable, write: Callable[[], None]) -> Point:
        """Returns the start of the piece with that key. `write` writes it if the key is new."""
        if key not in self._points:
            self._points[key] = self.pm.b.point()
            self._writers[self._points[key]] = write
        self._following.append(self._points[key])
        return self._points[key]

    def _pieces_from(self, start: Point) -> Iterable[list[Statement]]:
        """Writes the new pieces that `start` leads to, and returns them in reverse postorder."""
        finished = []
        path = [self._piece(start)]
        while path:
            piece, following = path[-1]
            if not following:
                finished.append(piece)
                path.pop()
            elif (point := following.pop()) in self._writers:
                path.append(self._piece(point))
        return finished[::-1]

    def _piece(self, point: Point) -> tuple[list[Statement], list[Point]]:
        statements = self.pm.b.statements
        first = len(statements)
        self.current, self._following = point, []
        self.pm.b.enter(point)
        self._writers.pop(point)()
        piece = statements[first:]
        del statements[first:]
        self._size += len(piece)
        if self._size > MAX_STATEMENTS:
            raise PmError("the configuration needs more code than the kernel takes")
        return piece, self._following
