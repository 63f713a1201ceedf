"""Cuts a configuration into tokens, and keeps their places for error messages."""

import re
from typing import NamedTuple

from flowsig.pm.arguments import COMMENT, QUOTED
from flowsig.pm.module import PmError
from flowsig.text import CURLY_QUOTES, quoted

_SPACE = re.compile(r"(?:\s+|//[^\r\n]*|/\*.*?\*/|(?<![^\r\n])#[^\r\n]*)*", re.S)
_NAME = r"[A-Za-z0-9_@]+(?:/[A-Za-z0-9_@]+)*"
_WORD = re.compile(rf"{_NAME}|\$\w+|->|=>|::|\|\||\.\.\.|/\*|.|", re.S | re.A)
_UPPER_CASE_STATEMENT = re.compile(r"(?:DEFINE|REQUIRE)\s*\(|ELEMENTCLASS\s+\w")
_IN_PARENTHESES = re.compile(rf"{COMMENT}|{QUOTED}|[()\"']", re.S)

is_name = re.compile(_NAME).fullmatch


class Where(NamedTuple):
    text: str
    offset: int

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.offset) + 1

    @property
    def column(self) -> int:
        return self.offset - self.text.rfind("\n", 0, self.offset)


class ClickError(PmError):
    """A fault in a configuration, with its line and column."""

    def __init__(self, where: Where, cause: str) -> None:
        super().__init__(f"line {where.line}, column {where.column}: {cause}")
        self.where, self.cause = where, cause


class Scanner:
    """Reads one token ahead. `word` is that token, and is empty at the end of the text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._move(0)

    def take(self) -> str:
        word = self.word
        self._move(self.where.offset + len(word))
        return word

    def accept(self, word: str) -> bool:
        return self.word == word and bool(self.take())

    def expect(self, word: str) -> None:
        if not self.accept(word):
            raise self.unexpected(quoted(word))

    def name(self, what: str) -> str:
        if not is_name(self.word):
            raise self.unexpected(what)
        if any(each.isdigit() for each in self.word.split("/")):
            raise ClickError(self.where, f"a name cannot be a number, as {quoted(self.word)} is")
        return self.take()

    def configuration(self) -> slice:
        """Skips from a `(` to its `)`, and returns the place of the text between them."""
        start, depth = self.where.offset, 0
        if self.word != "(":
            raise self.unexpected("'('")
        for found in _IN_PARENTHESES.finditer(self._text, start):
            if found[0] in ('"', "'"):
                raise ClickError(Where(self._text, found.start()), "this quote is never closed")
            depth += (found[0] == "(") - (found[0] == ")")
            if not depth:
                self._move(found.end())
                return slice(start + 1, found.start())
        raise ClickError(self.where, "this '(' is never closed")

    def unexpected(self, wanted: str) -> ClickError:
        found = quoted(self.word) if self.word else "the end"
        found += ", a curly quote" * (self.word in CURLY_QUOTES)
        return ClickError(self.where, f"expected {wanted}, not {found}")

    def _move(self, offset: int) -> None:
        space = _SPACE.match(self._text, offset)
        self.where = Where(self._text, space.end() if space else offset)
        found = _WORD.match(self._text, self.where.offset)
        self.word = found[0] if found else ""
        if _UPPER_CASE_STATEMENT.match(self._text, self.where.offset):
            self.word = self.word.lower()
        if self.word == "/*":
            raise ClickError(self.where, "this comment has no '*/'")
