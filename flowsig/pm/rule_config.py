"""A configuration of settings and rules: how it is read and edited, and its rules are counted."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Listing
from flowsig.compiler.ir.types import U32, U64, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand
from flowsig.pattern import Pattern, PatternError
from flowsig.pm import arguments as a
from flowsig.pm.module import Handler, PmError, Tables
from flowsig.text import quoted, suggestion

T = TypeVar("T")


_COUNTS = Layout(packets=U64, bytes=U64)


def name(word: str) -> str:
    """Reads the name of a rule or a protocol."""
    if not re.fullmatch(r"[\w.@:+-]{1,64}", word):
        raise a.expected("a name of up to 64 letters, digits and . @ : + - _", word)
    return word


def with_setting(config: str, keyword: str, values: Iterable[str]) -> str:
    """Returns a configuration in which a keyword has these values in place of its earlier ones."""
    kept = [each for each in a.split(config, lines=True) if each.split()[0] != keyword]
    return "\n".join([*kept, *(f"{keyword} {each}" for each in values)])


class Config:
    """A configuration of settings and rules. Whatever does not start with a keyword is a rule."""

    def __init__(self, text: str, keywords: str, most: int) -> None:
        self.args = a.Arguments(text, "", keywords, rest=True)
        self.texts = self.args.rest
        self._text, self._keywords = text, keywords.split()
        if len(self.texts) > most:
            raise PmError(f"{len(self.texts)} rules are too many; the limit is {most}")

    def rules(self, reader: Callable[[str], T]) -> list[T]:
        found = []
        for number, text in enumerate(self.texts, 1):
            try:
                found.append(reader(text))
            except (PmError, PatternError) as error:
                first = text.split()[0]
                if first.isupper() and (hint := suggestion(first, self._keywords)):
                    raise PmError(f"unknown keyword {quoted(first)}{hint}") from None
                raise PmError(f"rule {number} ({quoted(text)}): {error}") from None
        return found

    def listing(self, *defaults: str, patterns: Sequence[Pattern] = ()) -> Listing:
        texts = [" ".join(each.split()) for each in self.texts]
        lines = a.line_numbers(self._text, self.texts, lines=True)
        return Listing("", [*texts, *defaults], lines + [0] * len(defaults), patterns)

    def handlers(self) -> dict[str, Handler]:
        return {
            "rules": Handler(
                "the rules, in order",
                lambda _: "\n".join(self.texts),
                self._replaced,
            ),
            "add": Handler(
                "puts rules at the end",
                edit=lambda text: self._with([*self.texts, *a.split(text, lines=True)]),
            ),
            "remove": Handler("takes a rule out, by its number or text", edit=self._without),
        }

    def _replaced(self, text: str) -> str:
        if not (texts := a.split(text, lines=True)):
            raise PmError("no rules were given; to take them all out, write the whole `config`")
        return self._with(texts)

    def _with(self, texts: Iterable[str]) -> str:
        given = a.split(self._text, lines=True)
        return "\n".join([*(each for each in given if each.split()[0] in self._keywords), *texts])

    def _without(self, text: str) -> str:
        wanted = a.words(text)
        for number, rule in enumerate(self.texts, 1):
            if wanted in ([str(number)], a.words(rule)):
                return self._with([*self.texts[: number - 1], *self.texts[number:]])
        raise PmError(f"there is no rule {quoted(text)}")


class Hits:
    """Counts packets and bytes for each of some labelled things, such as rules."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self.table = Table("hits", TableKind.PER_CPU_ARRAY, U32, _COUNTS, len(labels))

    def count(self, b: Builder, index: Operand) -> None:
        with b.block() as done:
            row = b.lookup(self.table, index, done)
            b.fill(row, packets=row.packets + 1, bytes=row.bytes + PACKET_LENGTH)

    def handlers(self, what: str = "rule") -> dict[str, Handler]:
        return {
            "hits": Handler(f"packets and bytes for each {what}", self._read),
            "reset": resetter(self.table),
        }

    def _read(self, tables: Tables) -> str:
        rows = dict(tables.items(self.table))
        return "\n".join(
            "{packets} {bytes} ".format(**_COUNTS.unpack(rows[index_key(index)])) + label
            for index, label in enumerate(self._labels)
        )


def resetter(table: Table) -> Handler:
    """Makes a handler that sets a table of hits to zero."""

    def reset(tables: Tables, _: str) -> None:
        for key, row in tables.items(table):
            if any(row):
                tables.delete(table, key)

    return Handler("sets the hits to zero", act=reset)
