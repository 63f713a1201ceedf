"""Reads a regular expression over bytes, in the common syntax of PCRE and POSIX."""

from __future__ import annotations

import re
import string
from typing import NamedTuple

from flowsig.pm.module import PmError

MAX_REPEATS = 1000
MAX_NESTING = 40
ANY_BYTE = 2**256 - 1


class Bytes(NamedTuple):
    """One byte of a set. Bit N stands for the byte N."""

    members: int


class Start(NamedTuple):
    """The anchor `^`."""


class Row(NamedTuple):
    parts: tuple[Expression, ...]


class Choice(NamedTuple):
    parts: tuple[Expression, ...]


class Repeat(NamedTuple):
    part: Expression
    least: int
    most: int | None


Expression = Bytes | Start | Row | Choice | Repeat


def _span(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


def _set(characters: str) -> int:
    return sum(1 << ord(each) for each in set(characters))


_UPPER, _LOWER = _set(string.ascii_uppercase), _set(string.ascii_lowercase)
_NAMED = {
    "alpha": _UPPER | _LOWER,
    "digit": _set(string.digits),
    "alnum": _UPPER | _LOWER | _set(string.digits),
    "upper": _UPPER,
    "lower": _LOWER,
    "space": _set(string.whitespace),
    "blank": _set(" \t"),
    "punct": _set(string.punctuation),
    "xdigit": _set(string.hexdigits),
    "print": _span(0x20, 0x7E),
    "graph": _span(0x21, 0x7E),
    "cntrl": _span(0, 0x1F) | 1 << 0x7F,
}
_ESCAPES = {"d": _NAMED["digit"], "s": _NAMED["space"], "w": _NAMED["alnum"] | _set("_")}
_ESCAPES |= {name.upper(): ANY_BYTE ^ members for name, members in _ESCAPES.items()}
_ESCAPES |= {name: _set(byte) for name, byte in zip("afnrtv0e", "\a\f\n\r\t\v\0\x1b", strict=True)}
_REPEAT = re.compile(r"[*+?]|\{(\d{1,9})\}|\{(\d{0,9}),(\d{0,9})\}", re.A)
_FLAGS = re.compile(r"\(\?([is]+)\)")
_NAMED_CLASS = re.compile(r"\[:([a-z]+):\]")
_HEX = re.compile(r"x([0-9a-fA-F]{2})")
_PLAIN_GROUP = re.compile(r"\?:")


def parse(text: str, flags: str = "") -> Expression:
    """Parses an expression. The flag `i` ignores case, and `s` lets a dot match a line feed."""
    parser = _Parser(text.encode(errors="replace").decode("latin-1"), flags)
    tree = parser.choice(0)
    if parser.peek():
        raise parser.error("this ) closes nothing")
    if is_nullable(tree):
        raise PmError("it matches the empty text, and so every packet")
    return tree


def is_nullable(node: Expression) -> bool:
    match node:
        case Row(parts):
            return all(map(is_nullable, parts))
        case Choice(parts):
            return any(map(is_nullable, parts))
        case Repeat(part, least, _):
            return not least or is_nullable(part)
    return isinstance(node, Start)


class _Parser:
    def __init__(self, text: str, flags: str) -> None:
        self.text, self.at = text, 0
        while found := self.take(_FLAGS):
            flags += found[1]
        self.ignores_case = "i" in flags
        self.dot = ANY_BYTE if "s" in flags else ANY_BYTE ^ _set("\n")

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def error(self, cause: str) -> PmError:
        return PmError(f"at character {min(self.at + 1, len(self.text))}: {cause}")

    def choice(self, depth: int) -> Expression:
        if depth > MAX_NESTING:
            raise self.error(f"groups nest more than {MAX_NESTING} deep")
        parts = [self._row(depth)]
        while self.skip("|"):
            parts.append(self._row(depth))
        return Choice(tuple(parts)) if parts[1:] else parts[0]

    def _row(self, depth: int) -> Expression:
        parts = []
        while self.peek() not in ("", "|", ")"):
            part = self._atom(depth)
            if found := self.take(_REPEAT):
                part = Repeat(part, *self._bounds(found))
                # Lazy or greedy, the same texts match.
                self.skip("?")
            parts.append(part)
        return Row(tuple(parts))

    def _bounds(self, found: re.Match[str]) -> tuple[int, int | None]:
        if found[0] in "*+?":
            return int(found[0] == "+"), 1 if found[0] == "?" else None
        least, most = int(found[1] or found[2] or 0), found[1] or found[3]
        if not least <= int(most or least) <= MAX_REPEATS:
            raise self.error(f"a repeat's bounds must rise, to {MAX_REPEATS} at most")
        return least, int(most) if most else None

    def _atom(self, depth: int) -> Expression:
        if _REPEAT.match(self.text, self.at):
            raise self.error("there is nothing to repeat")
        if self.peek() == "$":
            raise self.error(r"a stream has no end for $ to match; \$ is a dollar sign")
        if self.skip("^"):
            return Start()
        if self.skip("."):
            return Bytes(self.dot)
        if self.skip("["):
            return Bytes(self._class())
        if not self.skip("("):
            return Bytes(self._cased(self._member()))
        if not self.take(_PLAIN_GROUP) and self.peek() == "?":
            raise self.error("of (? forms there are (?:...) and, at the start, (?i) and (?s)")
        inner = self.choice(depth + 1)
        if not self.skip(")"):
            raise self.error("a ) is missing")
        return inner

    def _class(self) -> int:
        is_negated, members, start = self.skip("^"), 0, self.at
        while self.at == start or not self.skip("]"):
            if named := self.take(_NAMED_CLASS):
                if named[1] not in _NAMED:
                    raise self.error(f"there is no class {named[0]}")
                members |= _NAMED[named[1]]
                continue
            first = self._member()
            if self.text[self.at : self.at + 2] != "-]" and self.skip("-"):
                last = self._member()
                if first.bit_count() > 1 or last.bit_count() > 1 or last < first:
                    raise self.error("a range must rise from one byte to another")
                first = 2 * last - first
            members |= first
        members = self._cased(members)
        return ANY_BYTE ^ members if is_negated else members

    def _member(self) -> int:
        is_escaped = self.skip("\\")
        character = self.peek()
        if not character:
            raise self.error("it ends with a backslash" if is_escaped else "a ] is missing")
        if is_escaped and (found := self.take(_HEX)):
            return 1 << int(found[1], 16)
        if is_escaped and character.isascii() and character.isalnum():
            is_octal = character == "0" and self.text[self.at + 1 : self.at + 2].isdigit()
            if character not in _ESCAPES or is_octal:
                raise self.error(f"\\{character} is not supported here; a byte is \\xHH")
            self.at += 1
            return _ESCAPES[character]
        self.at += 1
        return 1 << ord(character)

    def _cased(self, members: int) -> int:
        if not self.ignores_case:
            return members
        return members | (members & _UPPER) << 32 | (members & _LOWER) >> 32
