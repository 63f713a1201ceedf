"""Numbers, ranges and addresses, as patterns spell them."""

import re
from _socket import AF_INET, AF_INET6, inet_pton  # `socket` takes ten times as long to load

from msgspec import Struct

from flowsig.pattern.tree import PatternError
from flowsig.text import quoted

_NUMBER = re.compile(r"[0-9]{1,40}|0x[0-9a-f]{1,32}|0b[01]{1,128}")
_ETHER = re.compile(r"[0-9a-f]{1,2}([:-])(?:[0-9a-f]{1,2}\1){4}[0-9a-f]{1,2}")


class Address(Struct, frozen=True):
    bits: int
    """32 for IPv4, 128 for IPv6, 48 for Ethernet."""
    value: int
    mask: int | None = None


def number(word: str) -> int | None:
    """Reads a decimal or hexadecimal number. Returns None if the word is no number."""
    if not _NUMBER.fullmatch(word):
        return None
    if word[0] == "0" and word[1:].isdigit():
        raise PatternError(f"{quoted(word)} could be octal or decimal: drop the leading zero")
    return int(word, 0)


def number_range(word: str) -> tuple[int, int] | None:
    first, _, last = word.partition("-")
    low, high = number(first), number(last)
    if low is None or high is None:
        return None
    if low > high:
        raise PatternError(f"the range {quoted(word)} runs backwards")
    return low, high


def address(word: str) -> Address | None:
    """Reads an address. Returns None if the word is no address, and raises if it is a wrong one."""
    if _ETHER.fullmatch(word):
        return Address(48, int.from_bytes(bytes(int(each, 16) for each in re.split("[:-]", word))))
    host, slash, suffix = word.partition("/")
    if host.count(":") > 1:
        family, bits = AF_INET6, 128
    elif host[:1].isdigit() and (slash or "." in host):
        family, bits = AF_INET, 32
    else:
        return None
    wrong = f"{quoted(word)} is not an IPv{4 if bits == 32 else 6} address or prefix"
    length = number(suffix)
    given = host.count(".") + 1
    if bits == 32 and length is not None and length <= 8 * given:
        host += ".0" * (4 - given)  # 10.1/16
    try:
        value = int.from_bytes(inet_pton(family, host))
        if not slash:
            return Address(bits, value)
        if length is None:
            return Address(bits, value, int.from_bytes(inet_pton(family, suffix)))
    except (OSError, ValueError):
        raise PatternError(wrong) from None
    if length > bits:
        raise PatternError(f"{wrong}: the longest is /{bits}")
    return Address(bits, value, ((1 << length) - 1) << (bits - length))
