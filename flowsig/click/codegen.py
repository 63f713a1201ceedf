"""Writes a configuration's code, in an order in which only its loops jump backwards."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

from flowsig.click.context import ElementContext, View
from flowsig.compiler.ir.statements import Branch, Point, Statement
from flowsig.compiler.ir.values import ALWAYS
from flowsig.pm.module import Context, PmError

if TYPE_CHECKING:
    from flowsig.click.element import Element
    from flowsig.click.router import ClickRouter

MAX_VIEWS = 16
MAX_STATEMENTS = 100_000
"""More than all parts of a program hold. It bounds the work that a configuration can cause."""


class Program:
    """A piece is the code from a point on. It is written when something first leads there."""

    def __init__(self, whole: ClickRouter, pm: Context, exits: Mapping[str, int]) -> None:
        self.pm, self.states, self.counts = pm, whole.states, whole.counts
        self.whole, self.exits = whole, exits
        """The PM's port for each element that sends."""
        self._points: dict[Hashable, Point] = {}
        self._writers: dict[Point, Callable[[], None]] = {}
        self._views: Counter[Hashable] = Counter()
        self._following: list[Point] = []
        self._size = 0
        self.current = Point()
        """Where the piece that is being written starts."""

    def entry(self, element: Element, port: int, view: View) -> Point:
        if element.ignores:
            return self.dropping("discarded")
        return self.step(element, view, element.push, port)

    def step(
        self, element: Element, view: View, write: Callable[..., None], *arguments: int
    ) -> Point:
        def written() -> None:
            with element.blamed(), self.pm.b.block():
                self._views[write, arguments] += 1
                if self._views[write, arguments] > MAX_VIEWS:
                    raise PmError(
                        f"packets reach it with headers in more than {MAX_VIEWS} places; "
                        "does a loop add or strip a header each time round?"
                    )
                if write == element.push:
                    self.pm.b.explain(lambda: element.itself)
                write(ElementContext(self, element, view), *arguments)

        return self._point((write, arguments, view), written)

    def leads_to_host(self, element: Element) -> bool:
        """The host takes only a packet that comes straight from its NIC."""
        return element in self._ahead_of_host

    @cached_property
    def _ahead_of_host(self) -> set[Element]:
        sources = defaultdict(list)
        for element in self.whole.elements.values():
            for target, _ in element.targets:
                sources[target].append(element)
        waiting = [each for each in sources if each.gives_to_host]
        found = set(waiting)
        while waiting:
            new = set(sources[waiting.pop()]) - found
            found |= new
            waiting += new
        return found

    def dropping(self, counter: str) -> Point:
        return self._point(counter, partial(self.pm.drop, counter))

    def capturing(self, then: Callable[[], Point], key: Hashable) -> Point:
        """A capture stands in no block, so it is a piece of its own."""

        def written() -> None:
            self.pm.capture()
            self.pm.b.go(then())

        return self._point(key, written)

    def write(self, starts: dict[Point, Callable[[], None]]) -> None:
        self._writers |= starts
        statements = self.pm.b.statements
        pieces = [self._pieces_from(start) for start in reversed(starts)]
        for piece in (each for found in reversed(pieces) for each in found):
            last = statements[-1] if statements else None
            is_jump = isinstance(last, Branch) and last.condition is ALWAYS
            if is_jump and getattr(last, "label", None) is getattr(piece[0], "label", None):
                statements.pop()
            statements += piece

    def _point(self, key: Hashable, write: Callable[[], None]) -> Point:
        if key not in self._points:
            self._points[key] = self.pm.b.point()
            self._writers[self._points[key]] = write
        self._following.append(self._points[key])
        return self._points[key]

    def _pieces_from(self, start: Point) -> Iterable[list[Statement]]:
        """Those not yet written, in reverse postorder."""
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
