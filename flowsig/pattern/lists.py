"""Sets as text: lists as they are published, with one address, prefix, range or port to a line."""

import re
from _socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from collections.abc import Iterable, Iterator

from flowsig.pattern import names
from flowsig.pattern.members import (
    IPV4,
    IPV6,
    MAX_ENTRIES,
    PORTS,
    WIDTHS,
    Bounds,
    Members,
    SetError,
)
from flowsig.text import comma_hint, quoted

_COMMENT = re.compile(r"(?:[#;]|//)[^\n]*")
_DASH = re.compile(r"(?<=\S)[^\S\n]*[-\u2013][^\S\n]*")
_SEPARATORS = str.maketrans(",\"'", "   ")
_FAMILIES = {IPV4: AF_INET, IPV6: AF_INET6}
_SIZES = {str(length): 1 << 32 - length for length in range(33)} | {"": 1}


def read_list(text: str) -> Members:
    """Reads a list. Raises SetError, with the line."""
    text = _COMMENT.sub("", text) if any(each in text for each in ("#", ";", "//")) else text
    if any(each in text for each in (" -", "- ", "\t-", "-\t", "\u2013")):
        text = _DASH.sub("-", text)
    words = text.translate(_SEPARATORS).split()
    try:
        return of_entries(words)
    except SetError as error:
        left, line = error.line, ""
        for error.line, line in enumerate(text.split("\n") if left else (), 1):
            if (left := left - len(line.translate(_SEPARATORS).split())) <= 0:
                break
        raise SetError(f"{error}{comma_hint(line)}", error.line) from None


def of_entries(words: list[str]) -> Members:
    """Reads one entry from each word. Raises SetError, with the word's number."""
    if len(words) > MAX_ENTRIES:
        raise SetError(f"{len(words):,} entries are too many; a set's limit is {MAX_ENTRIES:,}")
    # A range is one number, its start above its end, since plain numbers sort the fastest.
    found: tuple[list[int], ...] = ([], [], [])
    add, from_bytes, sizes = found[IPV4].append, int.from_bytes, _SIZES
    for word in words:
        host, slash, length = word.partition("/")
        try:
            size = sizes[length or slash]
            low = from_bytes(inet_pton(AF_INET, host)) & -size
            add(low << 33 | low + size)
        except (OSError, KeyError, ValueError):
            try:
                part, low, high = read_entry(word.strip().lower())
            except (OSError, ValueError):
                cause = f"{quoted(word)} is no address, prefix, range or port"
                raise SetError(cause, words.index(word) + 1) from None
            if found[IPV4 if part == PORTS else PORTS] or (part == PORTS and found[IPV6]):
                raise _mixed(words) from None
            found[part].append(low << 8 * WIDTHS[part] + 1 | high + 1)
    if found[PORTS] and found[IPV4]:
        raise _mixed(words)
    return Members(*map(_merged, found, WIDTHS))


def of_ranges(ranges: Iterable[tuple[int, int, int]]) -> Members:
    """Joins ranges, each given by its part, its first number and the one after its last."""
    found: tuple[list[int], ...] = ([], [], [])
    for part, low, high in ranges:
        found[part].append(low << 8 * WIDTHS[part] + 1 | high)
    return Members(*map(_merged, found, WIDTHS))


def _mixed(words: list[str]) -> SetError:
    kinds = (read_entry(each.strip().lower())[0] == PORTS for each in words)
    first = next(kinds)
    at = next(at for at, each in enumerate(kinds, 1) if each != first)
    cause = "a port among addresses" if not first else "an address among ports"
    return SetError(f"{quoted(words[at])} is {cause}; a set holds only one kind", at + 1)


def read_entry(word: str) -> tuple[int, int, int]:
    """Returns an entry's part, and its first and last number. Raises OSError or ValueError."""
    host, slash, suffix = word.partition("/")
    if word in names.PORTS or not (slash or "-" in word):
        part, low = _number(word)
        return part, low, low
    if not slash:
        (part, low), (other, high) = map(_number, map(str.strip, word.split("-")))
        if part != other or low > high:
            raise ValueError
        return part, low, high
    part, low = _number(host)
    bits = 8 * WIDTHS[part]
    if suffix.isascii() and suffix.isdecimal():
        size = 1 << bits - int(suffix)
    else:
        other, mask = _number(suffix)
        size = ((1 << bits) - mask) * (other == part)
    if part == PORTS or size.bit_count() != 1:
        raise ValueError
    return part, low & -size, low | size - 1


def _number(word: str) -> tuple[int, int]:
    if word in names.PORTS:
        return PORTS, names.PORTS[word]
    if word.isascii() and word.isdecimal() and int(word) < 1 << 16 and word == str(int(word)):
        return PORTS, int(word)
    part = IPV6 if ":" in word else IPV4
    return part, int.from_bytes(inet_pton(_FAMILIES[part], word))


def _merged(ranges: list[int], width: int) -> bytes:
    ranges.sort()
    bounds, shift, end = list[int](), 8 * width + 1, -1
    mask = (1 << shift) - 1
    for each in ranges:
        if each >> shift > end:
            bounds += end, each >> shift
            end = each & mask
        elif each & mask > end:
            end = each & mask
    if bounds and end < 1 << 8 * width:
        bounds.append(end)
    return Bounds.of(bounds[1:], width).packed


def entries(members: Members) -> Iterator[str]:
    """Writes each range as an address, a port or a prefix if it is one, and else as `A-B`."""
    for part, bounds in enumerate(members.parts):
        yield from _written(part, bounds.ranges())


def _written(part: int, ranges: Iterable[tuple[int, int]]) -> Iterator[str]:
    width, family = WIDTHS[part], _FAMILIES.get(part)

    def text(number: int) -> str:
        return inet_ntop(family, number.to_bytes(width)) if family else str(number)

    for low, high in ranges:
        size = high - low
        if size == 1:
            yield text(low)
        elif family and size.bit_count() == 1 and not low % size:
            yield f"{text(low)}/{8 * width + 1 - size.bit_length()}"
        else:
            yield f"{text(low)}-{text(high - 1)}"
