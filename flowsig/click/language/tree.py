"""The syntax tree of a configuration, in which compound elements are not yet expanded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from flowsig.click.language.scanner import Where

INPUT, OUTPUT = "input", "output"
REST = "__REST__"


class Port(NamedTuple):
    element: str
    number: int


class Edge(NamedTuple):
    source: Port
    target: Port
    where: Where


class Parameter(NamedTuple):
    keyword: str
    name: str
    default: str | None


class Declaration(NamedTuple):
    class_name: str
    kind: Class
    arguments: slice | None
    """The place of its arguments in the text."""
    where: Where


@dataclass(eq=False)
class Body:
    """A whole configuration, or one definition of a compound class."""

    outer: Body | None
    parameters: list[Parameter] = field(default_factory=list)
    defined: dict[str, str] = field(default_factory=dict)
    classes: dict[str, Class] = field(default_factory=dict)
    elements: dict[str, Declaration] = field(default_factory=dict)
    mentioned: dict[str, Where] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)

    @property
    def ports(self) -> tuple[int, int]:
        """How many inputs and outputs it has."""
        inputs = (each.source.number for each in self.edges if each.source.element == INPUT)
        outputs = (each.target.number for each in self.edges if each.target.element == OUTPUT)
        return max(inputs, default=-1) + 1, max(outputs, default=-1) + 1

    def find_class(self, name: str) -> Class | None:
        if name in self.classes:
            return self.classes[name]
        return self.outer.find_class(name) if self.outer else None


Class = tuple[Body | str, ...]
"""The definitions of a class, of which the first that fits is used. A string is a built-in one."""
