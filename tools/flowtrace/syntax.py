"""Splits a probe such as `IP / tcp{dst=21} / mss(9000)` into its parts. Nothing is evaluated."""

import re
from dataclasses import dataclass, field

from flowsig.text import quoted, suggestion
from flowtrace.errors import BadInput
from flowtrace.packet import TCP_FLAGS

Value = int | bytes

_TOKEN = re.compile(
    r"""\s*(0[xX][0-9a-fA-F]{1,32}|[0-9]{1,32}|[A-Za-z_]\w*"""
    r"""|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\S)""",
    re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[0-9]{1,3}|.)", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"\\": b"\\", b"'": b"'", b'"': b'"'}
_CLOSING = {"(": ")", "{": "}"}
_CONSTANTS = {"true": 1, "false": 0} | {name: 1 << bit for bit, name in enumerate(TCP_FLAGS)}
_MAX_DEPTH = 4


@dataclass
class Part:
    """A header or an option. Brackets only group, so `sack({{1, 2}})` has the values 1 and 2."""

    name: str
    values: list[Value] = field(default_factory=list)
    keys: dict[str, Value] = field(default_factory=dict)


def parts_of(text: str) -> list[Part]:
    return _Reader(text).parts()


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens = [(each[1], each.start(1)) for each in _TOKEN.finditer(text.rstrip())]
        self._tokens += [("", len(text))] * 2
        self._at = 0

    def parts(self) -> list[Part]:
        parts = [self._part()]
        while self._takes("/"):
            parts.append(self._part())
        if self._next:
            raise self._expected("'/'")
        return parts

    @property
    def _next(self) -> str:
        return self._tokens[self._at][0]

    def _take(self) -> str:
        self._at += 1
        return self._tokens[self._at - 1][0]

    def _takes(self, *tokens: str) -> bool:
        return self._next in tokens and bool(self._take())

    def _expected(self, what: str, hint: str = "") -> BadInput:
        token, column = self._tokens[self._at]
        found = quoted(token) if token else "the end"
        return BadInput(f"probe, column {column + 1}: expected {what}, not {found}{hint}")

    def _part(self) -> Part:
        if not self._next.isidentifier():
            raise self._expected("a header or an option")
        part = Part(self._take())
        if self._next in _CLOSING:
            self._group(part, 1)
        elif self._is_string():
            part.values.append(self._value())
        return part

    def _group(self, part: Part, depth: int) -> None:
        closing = _CLOSING[self._take()]
        while not self._takes(closing):
            if self._next in _CLOSING and depth < _MAX_DEPTH:
                self._group(part, depth + 1)
            elif self._next.isidentifier() and self._tokens[self._at + 1][0] == "=":
                key, _ = self._take(), self._take()
                if key in part.keys:
                    raise BadInput(f"probe: {quoted(key)} is given twice")
                part.keys[key] = self._value()
            else:
                part.values.append(self._value())
            if not self._takes(",", ";") and self._next != closing:
                raise self._expected(f"',' or '{closing}'")

    def _is_string(self) -> bool:
        return len(self._next) > 1 and self._next[0] in "'\""

    def _value(self) -> Value:
        if self._is_string():
            return _ESCAPE.sub(_unescaped, self._take()[1:-1].encode(errors="surrogateescape"))
        number = self._number()
        while self._next in ("+", "|"):
            number = number + self._number() if self._take() == "+" else number | self._number()
        return number

    def _number(self) -> int:
        if self._next in _CONSTANTS:
            return _CONSTANTS[self._take()]
        if self._next[:1].isdecimal() and self._next.isascii():
            return int(self._next, 16 if self._take()[1:2] in ("x", "X") else 10)
        if self._next in ("'", '"'):
            raise BadInput("probe: a string lacks its closing quote")
        raise self._expected("a number or a string", suggestion(self._next, _CONSTANTS))


def _unescaped(match: re.Match[bytes]) -> bytes:
    """Decodes one escape as Lua does, where digits are decimal."""
    code = match[1]
    if code in _ESCAPED:
        return _ESCAPED[code]
    if code.startswith(b"x") and len(code) == 3:
        return bytes([int(code[1:], 16)])
    if code.isdigit() and int(code) < 256:
        return bytes([int(code)])
    raise BadInput(f"probe: {quoted(match[0].decode(errors='replace'))} is no escape")
