"""The base class of all elements, and readers for the arguments that many of them take."""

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
from flowsig.pm.module import Handler, PmError, Rate, Rows, Tables
from flowsig.text import quoted, suggestion

ROW = Array(U64, 4)
"""The type of an element's row of state, and of its row of counters."""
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
    """An element of a configuration.

    A subclass with a docstring becomes a class of the language, with that docstring's first line as
    its summary. A base class opts out with `abstract=True`, or by a name that starts with `_`.
    """

    aliases: ClassVar[str] = ""
    ports: ClassVar[str] = "1/1"
    """The numbers of inputs and outputs. Each is `1`, a range `1-2`, or `1-` for one or more."""
    positional: ClassVar[str] = ""
    keywords: ClassVar[str] = ""
    ignored: ClassVar[str] = ""
    """Click's keywords that are accepted, but have no effect here."""
    takes_rest: ClassVar[bool] = False
    remark: ClassVar[str] = ""
    """What its user should know, where it does less than in Click."""
    rank: ClassVar[int] = 1
    """Elements of a lower rank are configured first, so that others can refer to them."""

    pulls = False
    """In Click it pulls packets from a queue, so the shapers behind that queue end here."""
    reads_time = reads_cast = delays = needs_wire = gives_to_host = False
    queues: tuple[Rate, ...] = ()
    """Its part of `Module.rates`. Like `delays`, it is known once the code has been written."""
    tables: tuple[Table, ...] = ()
    persistent_tables: tuple[Table, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if cls.__doc__ and not abstract and not cls.__name__.startswith("_"):
            own = vars(cls).get("aliases", "")
            CLASSES.update(dict.fromkeys([cls.__name__, *own.split()], cls))

    def __init__(self, node: FlatElement, index: int, router: RouterState) -> None:
        super().__init__(node, index)
        self.router = router
        self.names = AddressNames(router.named, node.name)
        self.targets: list[tuple[Element, int]] = []
        self.inputs = 0

    def configure(self, args: a.Arguments) -> None:
        """Reads the element's arguments. Its ports are already connected."""

    def link(self) -> None:
        """Runs after all elements are configured, for what depends on the others."""

    def listing(
        self, arguments: Sequence[str], *defaults: str, patterns: Sequence[Pattern] = ()
    ) -> Listing:
        """Returns the arguments with their lines, so that flowcheck can name a deciding rule."""
        where, place = self.node.where, self.node.place
        first = (where._replace(offset=place.start) if place else where).line - 1
        lines = [first + each for each in a.line_numbers(self.node.config, arguments)]
        texts = [*(" ".join(each.split()) for each in arguments), *defaults]
        return Listing(self.itself.owner, texts, lines + [0] * len(defaults), patterns)

    def push(self, ctx: ElementContext, port: int) -> None:
        """Writes the code for one input. That code must end by sending the packet somewhere."""
        self.act(ctx)
        ctx.send(0)

    def act(self, ctx: ElementContext) -> None:
        """Writes the element's code. A packet that reaches its end goes to output 0."""

    def rows(self) -> Mapping[Table, Rows]:
        return {}

    def first_state(self) -> int:
        """Returns the initial value of the first word of its state."""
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
        row = tables.get(self.router.states, self.key) or bytes(ROW.size)
        return list(memoryview(row).cast("Q"))

    def with_config(self, config: str) -> str:
        """Returns the whole configuration's text, with other arguments for this element."""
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
        """Returns a reader for an argument that names another element of that kind."""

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
    """Returns a reader for the name or the offset of an annotation of that width."""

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
    """Returns a reader for a number that may also be given by its name."""

    def read(text: str) -> int:
        if text[:1].isalpha() and text not in numbers:
            raise PmError(f"unknown name {quoted(text)}{suggestion(text, numbers)}")
        return numbers[text] if text in numbers else a.integer(0, most)(text)

    return read


def only(number: int) -> Span:
    return Span(number, number)
