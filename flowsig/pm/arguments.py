"""Click's configuration strings: positional and `KEYWORD value` arguments, and their types."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import TypeVar

from flowsig.pm.module import Keywords, PmError
from flowsig.text import curly_quote, quoted, suggestion

T = TypeVar("T")
D = TypeVar("D")

SECOND = 10**9
QUOTED = r'"(?:[^"\\]|\\.)*"|\'[^\']*\'|\\<[^>\\]*>'
COMMENT = r"//[^\r\n]*|/\*.*?(?:\*/|\Z)"

_PIECE = re.compile(rf"({COMMENT})|{QUOTED}|[^\"'\\/,\n]+|.", re.S)
_PIECE_OF_LINES = re.compile(rf"({COMMENT}|#[^\r\n]*)|{QUOTED}|[^\"'\\/,\n#]+|.", re.S)
_WORD = re.compile(rf"(?:{QUOTED}|\S)+", re.S)
_ESCAPE = re.compile(r"\\(?:<([^>\\]*)>|x([0-9a-fA-F]{1,2})|([0-7]{1,3})|(.))", re.S)
_ESCAPED = dict(zip("abfnrtv\n", [*"\a\b\f\n\r\t\v", ""], strict=True))
_LOOKS_LIKE_KEYWORD = re.compile(r"[A-Z][A-Z_][A-Z0-9_]*")
_QUANTITY = re.compile(r"\+?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE]([-+]?\d\d?))?\s*(\S*)", re.A)
_TIME_UNITS = {
    prefix + second: scale
    for prefix, scale in (("", SECOND), ("m", 10**6), ("u", 1000), ("n", 1))
    for second in ("s", "sec")
} | {"": SECOND, "m": 60 * SECOND, "min": 60 * SECOND}
_TIME_UNITS |= dict.fromkeys(("h", "hr"), 3600 * SECOND) | dict.fromkeys(("d", "day"), 864 * 10**11)
_BANDWIDTH_UNITS = {
    prefix + unit: scale * bits
    for prefix, scale in (("", 1), ("k", 1000), ("K", 1000), ("M", 10**6), ("G", 10**9))
    for unit, bits in (("bps", 1), ("b/s", 1), ("baud", 1), ("Bps", 8), ("B/s", 8))
} | {"": 8}


def split(text: str, lines: bool = False) -> list[str]:
    """Splits a configuration into its arguments, without comments.

    With `lines`, a line's end also ends one, `#` starts a comment, and empty ones are left out.
    """
    found: list[list[str]] = [[]]
    for piece in (_PIECE_OF_LINES if lines else _PIECE).finditer(text):
        if piece[0] == '"':
            raise PmError(f"a quote is never closed: {quoted(piece.string[piece.start() :])}")
        if not piece[1] and piece[0][0] not in "\"'" and (word := curly_quote(piece[0])):
            raise PmError(f'{quoted(word)} has a curly quote; type a straight one (")')
        if piece[0] == "," or (lines and piece[0] == "\n"):
            found.append([])
        else:
            found[-1].append(" " if piece[1] else piece[0])
    arguments = ["".join(each).strip() for each in found]
    if lines:
        return [each for each in arguments if each]
    return arguments if arguments[-1] else arguments[:-1]


def line_numbers(text: str, arguments: Sequence[str], lines: bool = False) -> list[int]:
    """Returns the line, from 1, on which each argument starts. They must be in `split`'s order."""
    starts, line, is_new = [], 1, True
    for piece in (_PIECE_OF_LINES if lines else _PIECE).finditer(text):
        if piece[0] == "," or (lines and piece[0] == "\n"):
            is_new = True
        elif is_new and not piece[1] and piece[0].strip():
            starts.append(line + piece[0].removesuffix(piece[0].lstrip()).count("\n"))
            is_new = False
        line += piece[0].count("\n")
    left = zip(filter(None, split(text, lines)), starts, strict=True)
    return [next((at for each, at in left if each == wanted), 0) for wanted in arguments]


def words(text: str) -> list[str]:
    """Splits at spaces that are outside quotes. The quotes stay."""
    return _WORD.findall(text)


class Arguments:
    """A configuration's arguments, to be read by name.

    `positional` and `keywords` are names with spaces between, and either kind can be given by name.
    Further arguments are an error, unless `rest` collects them. Click's own elements say
    `lines=False`.
    """

    def __init__(
        self,
        text: str,
        positional: str = "",
        keywords: str = "",
        *,
        rest: bool = False,
        lines: bool = True,
    ) -> None:
        self.rest: list[str] = []
        self._given: dict[str, list[str]] = {}
        waiting = positional.split()
        names = [*waiting, *keywords.split()]
        for argument in split(text, lines):
            first, *value = argument.split(None, 1) or [""]
            if first in names:
                self._given.setdefault(first, []).append("".join(value))
            elif value and _LOOKS_LIKE_KEYWORD.fullmatch(first) and not rest:
                known = f"; the keywords are {', '.join(names)}" if names else ""
                raise PmError(f"unknown keyword {quoted(first)}{suggestion(first, names) or known}")
            elif waiting:
                name = waiting.pop(0)
                if argument:
                    self._given.setdefault(name, []).append(argument)
            elif argument and rest:
                self.rest.append(argument)
            elif argument:
                raise PmError(f"unexpected argument {quoted(argument)}{suggestion(first, names)}")

    @classmethod
    def of(cls, text: str, keywords: Keywords, rest: bool = False) -> Arguments:
        """The arguments of a PM that declares these keywords."""
        return cls(text, keywords.positional, keywords.names, rest=rest)

    def repeated(self) -> list[str]:
        """The names that are given more than once, with different values."""
        return [name for name, values in self._given.items() if len(set(values)) > 1]

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def every(self, name: str, reader: Callable[[str], T]) -> list[T]:
        """Reads every value of a keyword that may be repeated."""
        try:
            return [reader(each) for each in self._given.get(name, ())]
        except PmError as error:
            raise PmError(f"{name}: {error}") from None

    def get(self, name: str, reader: Callable[[str], T], default: D) -> T | D:
        """Reads one argument. If it is repeated, the last counts, as in Click.

        `catalogue.refusal` keeps a new request from repeating one.
        """
        return self.every(name, reader)[-1] if name in self else default

    def need(self, name: str, reader: Callable[[str], T]) -> T:
        if name not in self:
            raise PmError(f"{name} is missing")
        return self.every(name, reader)[-1]


def expected(what: str, text: str) -> PmError:
    """Makes the error for an argument that is not what it should be."""
    return PmError(f"expected {what}, not {quoted(text)}")


def data(text: str) -> bytes:
    """Reads bytes, without their quotes.

    C's escapes work in double quotes, and so does Click's hex.
    """

    def unescaped(found: re.Match[str]) -> str:
        if found[1] is not None:
            digits = re.sub(r"[^0-9a-fA-F]", "", re.sub(COMMENT, "", found[1], flags=re.S))
            return bytes.fromhex(digits[: len(digits) & ~1]).decode("latin-1")
        if found[4] is not None:
            return _ESCAPED.get(found[4], found[4])
        return chr((int(found[2], 16) if found[2] else int(found[3], 8)) & 0xFF)

    def unquoted(found: re.Match[str]) -> str:
        if found[0][0] == "'":
            return found[0][1:-1]
        return _ESCAPE.sub(unescaped, found[0][1:-1] if found[0][0] == '"' else found[0])

    raw = text.encode(errors="replace").decode("latin-1")
    return re.sub(QUOTED, unquoted, raw, flags=re.S).encode("latin-1")


def string(text: str) -> str:
    """Reads a text, without its quotes."""
    return data(text).decode(errors="replace")


def integer(least: int = 0, most: int = 2**32 - 1) -> Callable[[str], int]:
    """A reader of decimal, `0x` hexadecimal, `0b` binary and `0` octal numbers."""

    def read(text: str) -> int:
        octal = re.fullmatch(r"[-+]?0[0-7]+", text)
        try:
            number = int(text, 8 if octal else 0) if text.isascii() else None
        except ValueError:
            number = None
        if number is None or not least <= number <= most:
            raise expected(f"a whole number from {least} to {most}", text)
        return number

    return read


def boolean(text: str) -> bool:
    """Reads true or false, in any of Click's spellings."""
    word = string(text).lower()
    if word not in ("true", "yes", "1", "t", "y", "false", "no", "0", "f", "n"):
        raise expected("true or false", text)
    return word[0] in "ty1"


def choice(*options: str) -> Callable[[str], str]:
    """A reader of one of these words, in any case."""

    def read(text: str) -> str:
        for option in options:
            if option.lower() == string(text).lower():
                return option
        raise expected(f"one of {', '.join(options)}", text)

    return read


def _quantity(text: str, units: dict[str, int], what: str) -> Fraction:
    found = _QUANTITY.fullmatch(text)
    if found is None or found[3] not in units:
        raise expected(what, text)
    amount = Fraction(found[1]) * Fraction(10) ** int(found[2] or 0) * units[found[3]]
    if amount >= 2**62:
        raise PmError(f"{quoted(text)} is too large")
    return amount


def real(text: str) -> Fraction:
    """Reads a number that is not negative, exactly."""
    return _quantity(text, {"": 1}, "a number that is not negative")


def time(text: str) -> int:
    """Reads a time, and returns nanoseconds. A bare number is seconds."""
    return round(_quantity(text, _TIME_UNITS, "a time such as 30, 1.5s, 20ms or 5min"))


def bandwidth(text: str) -> int:
    """Reads a rate, and returns bytes a second, which is also what a bare number means."""
    return round(_quantity(text, _BANDWIDTH_UNITS, "a rate such as 10Mbps or 500kBps") / 8)


def address(text: str) -> IPv4Address | IPv6Address:
    """Reads an IPv4 or IPv6 address."""
    try:
        if "%" not in text:
            return ip_address(text)
    except ValueError:
        pass
    raise expected("an IP address", text)


def address4(text: str) -> IPv4Address:
    """Reads an IPv4 address."""
    try:
        return IPv4Address(text)
    except ValueError:
        raise expected("an IPv4 address", text) from None


def address6(text: str) -> IPv6Address:
    """Reads an IPv6 address."""
    try:
        if "%" not in text:
            return IPv6Address(text)
    except ValueError:
        pass
    raise expected("an IPv6 address", text)


def prefix(text: str) -> IPv4Network | IPv6Network:
    """Reads `ADDRESS/BITS`, `ADDRESS/MASK`, `18.26/16` or one address. Host bits are cleared."""
    start, slash, length = text.partition("/")
    if slash and ":" not in start:
        start += ".0" * (3 - start.count("."))
    try:
        first = address(start)
        bits = first.max_prefixlen
        if length.isdecimal():
            return ip_network((first, int(length)), strict=False)
        mask = int(type(first)(length)) if slash else 2**bits - 1
        if mask == 2**bits - 2 ** (bits - mask.bit_count()):
            return ip_network((first, mask.bit_count()), strict=False)
    except ValueError:
        pass
    raise expected("a prefix such as 10.0.0.0/8 or fd00::/16", text)


def prefix4(text: str) -> IPv4Network:
    """Reads an IPv4 prefix, in the forms of `prefix`."""
    if not isinstance(found := prefix(text), IPv4Network):
        raise expected("an IPv4 prefix", text)
    return found


def prefix6(text: str) -> IPv6Network:
    """Reads an IPv6 prefix, in the forms of `prefix`."""
    if not isinstance(found := prefix(text), IPv6Network):
        raise expected("an IPv6 prefix", text)
    return found


def ethernet(text: str) -> bytes:
    """Reads an Ethernet address, written with colons, hyphens or dots."""
    if re.fullmatch(r"[0-9a-fA-F]{1,2}([-:])(?:[0-9a-fA-F]{1,2}\1){4}[0-9a-fA-F]{1,2}", text):
        return bytes(int(each, 16) for each in re.split("[-:]", text))
    if re.fullmatch(r"(?:[0-9a-fA-F]{4}\.){2}[0-9a-fA-F]{4}", text):
        return bytes.fromhex(text.replace(".", ""))
    raise expected("an Ethernet address such as 02:00:00:00:00:01", text)


def port_range(text: str) -> tuple[int, int]:
    """Reads `FIRST-LAST` or one port, and returns the first and the last."""
    found = re.fullmatch(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?", text)
    if found is None or not int(found[1]) <= int(found[2] or found[1]) <= 0xFFFF:
        raise expected("a port, or a range such as 1024-65535", text)
    return int(found[1]), int(found[2] or found[1])
