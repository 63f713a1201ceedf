"""What every element has."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

from flowsig.click.address_info import AddressNames, Named
from flowsig.click.context import ANNO_FIELDS, USER_ANNO_BYTES, ElementBase, ElementContext
from flowsig.click.language import FlatElement
from flowsig.compiler.ir.statements import Listing
from flowsig.compiler.ir.types import U32, U64, Array, Table, TableKind
from flowsig.pattern import Pattern, Span
from flowsig.pm import arguments as a
from flowsig.pm.module import Handler, PmError, Rows, Tables
from flowsig.text import quoted, suggestion

ROW = Array(U64, 4)
"""An element's state, and also its counts."""
CLASSES: dict[str, type[Element]] = {}
byte = a.integer(0, 255)
size = a.integer(0, 4000)

_Kind = TypeVar("_Kind", bound="Element")


class Rewrite(NamedTuple):
    """The addresses that an element may give to a packet. None keeps the packet's own."""

    source: Span | None
    destination: Span | None
    family: int = 4
    is_new_packet: bool = False


class RouterState:
    """What the elements of one configuration share. `router.ClickRouter` fills it in."""

    states: Table
    """A row for each element, and one for each `new_state`. It exists once all are configured."""

    def __init__(self, size: int) -> None:
        self.elements: dict[str, Element] = {}
        self.named: Named = {}
        self.counts = Table("counts", TableKind.PER_CPU_ARRAY, U32, ROW, size)
        self._state_rows = size

    def new_state(self) -> int:
        """Adds a row to `states`, and returns its index."""
        self._state_rows += 1
        return self._state_rows - 1


class Element(ElementBase):
    """A subclass with a docstring is a class of the language, and its first line the summary."""

    aliases: ClassVar[str] = ""
    ports: ClassVar[str] = "1/1"
    """How many inputs and outputs: a number, `1-2`, or `1-` for one or more."""
    positional: ClassVar[str] = ""
    keywords: ClassVar[str] = ""
    ignored: ClassVar[str] = ""
    """Keywords that have no effect here."""
    takes_rest: ClassVar[bool] = False
    rank: ClassVar[int] = 1
    """Those of a lower rank are configured first."""

    pulls = False
    """In Click it takes packets from a queue, so the shapers behind that queue end here."""
    reads_time = reads_cast = uses_worker = needs_wire = gives_to_host = False
    tables: tuple[Table, ...] = ()
    persistent_tables: tuple[Table, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()

    def __init_subclass__(cls) -> None:
        if cls.__doc__ and not cls.__name__.startswith("_"):
            own = vars(cls).get("aliases", "")
            CLASSES.update(dict.fromkeys([cls.__name__, *own.split()], cls))

    def __init__(self, node: FlatElement, index: int, router: RouterState) -> None:
        super().__init__(node, index)
        self.router = router
        self.names = AddressNames(router.named, node.name)
        self.targets: list[tuple[Element, int]] = []
        self.inputs = 0

    def configure(self, args: a.Arguments) -> None:
        """Its ports are connected by now."""

    def link(self) -> None:
        """Runs once all elements are configured."""

    def listing(
        self, arguments: Sequence[str], *defaults: str, patterns: Sequence[Pattern] = ()
    ) -> Listing:
        where, place = self.node.where, self.node.place
        first = (where._replace(offset=place.start) if place else where).line - 1
        lines = [first + each for each in a.line_numbers(self.node.config, arguments)]
        texts = [*(" ".join(each.split()) for each in arguments), *defaults]
        return Listing(self.itself.owner, texts, lines + [0] * len(defaults), patterns)

    def push(self, ctx: ElementContext, port: int) -> None:
        """The code for one input. It ends by sending the packet somewhere."""
        self.act(ctx)
        ctx.send(0)

    def act(self, ctx: ElementContext) -> None:
        """A packet that comes out at the end of this code goes to output 0."""

    def rows(self) -> Mapping[Table, Rows]:
        return {}

    def first_state(self) -> int:
        """The first word of its state."""
        return 0

    def handlers(self) -> dict[str, Handler]:
        def reader(name: str) -> Handler:
            return Handler("a count", lambda tables: str(self.counts(tables)[name]))

        return {name: reader(name) for name in self.counted}

    @property
    def key(self) -> bytes:
        return self.index.to_bytes(4, "little")

    def counts(self, tables: Tables) -> dict[str, int]:
        row = tables.get(self.router.counts, self.key) or bytes(ROW.size)
        return dict(zip(self.counted, memoryview(row).cast("Q"), strict=False))

    def state(self, tables: Tables) -> list[int]:
        return list(
            memoryview(tables.get(self.router.states, self.key) or bytes(ROW.size)).cast("Q")
        )

    def with_config(self, config: str) -> str:
        """The whole configuration's text, with other arguments for this element."""
        text, place = self.node.where.text, self.node.place
        if place is None:
            raise PmError(f"{self.name} is in a compound, or has no '()': write 'config' instead")
        bare = re.sub(f"{a.COMMENT}|{a.QUOTED}", "", config, flags=re.S)
        depth = 0
        for character in bare:
            depth += (character == "(") - (character == ")")
            if depth < 0:
                raise PmError("the arguments have a ')' too many")
        end = "\n" if "//" in config else ""
        return text[: place.start] + config + end + text[place.stop :]

    def other(self, kind: type[_Kind], what: str) -> Callable[[str], _Kind]:
        """A reader of another element's name."""

        def read(name: str) -> _Kind:
            known = self.router.elements
            found = next((known[each] for each in self.names.scoped(name) if each in known), None)
            if found is None:
                raise PmError(f"there is no element {quoted(name)}{suggestion(name, known)}")
            if not isinstance(found, kind):
                raise PmError(f"{quoted(name)} is not {what}")
            return found

        return read

    def output_number(self, text: str) -> int:
        number = a.integer(0, 2**16)(text)
        if number >= len(self.targets):
            raise PmError(f"its output {number} is not connected")
        return number


def annotation(width: int) -> Callable[[str], int]:
    """A reader of an annotation's name or offset."""

    def read(text: str) -> int:
        if text in ANNO_FIELDS:
            offset = ANNO_FIELDS[text]
        else:
            offset = a.integer(0, USER_ANNO_BYTES - width)(text)
        if offset % width:
            raise a.expected(f"a multiple of {width}", text)
        return offset

    return read


def named(numbers: Mapping[str, int], most: int = 255) -> Callable[[str], int]:
    """A reader of a number that may have a name."""

    def read(text: str) -> int:
        if text[:1].isalpha() and text not in numbers:
            raise PmError(f"unknown name {quoted(text)}{suggestion(text, numbers)}")
        return numbers[text] if text in numbers else a.integer(0, most)(text)

    return read


def only(number: int) -> Span:
    return Span(number, number)
