"""tcpdump's tests of a whole frame: its size, its type, and whether it goes to many."""

from collections.abc import Sequence

from flowsig.pattern import literals, names
from flowsig.pattern.tree import (
    Compare,
    Field,
    Not,
    Operator,
    Pattern,
    PatternError,
    all_of,
    equals,
    full_mask,
)
from flowsig.text import quoted

_HEADER_SIZE, _MAX_SIZE = 14, 0xFFFF
_FAMILIES = {names.ETHER_TYPES["ip"]: 4, names.ETHER_TYPES["ip6"]: 6}
_TAGS = (0x8100, 0x88A8)
_MULTICAST: dict[str, Pattern] = {
    "ether": Compare(Field.DST_ETHER, names.ETHER_GROUP_BIT, Operator.EQ, names.ETHER_GROUP_BIT),
    "ip": all_of([equals(Field.FAMILY, 4), Compare(Field.DST4, 15 << 28, Operator.EQ, 14 << 28)]),
    "ip6": all_of(
        [equals(Field.FAMILY, 6), Compare(Field.DST6, 255 << 120, Operator.EQ, 255 << 120)]
    ),
}
_NO_TAGS = "rules look past VLAN tags: give the service the VLAN's own device"
_REFUSED = {
    "vlan": _NO_TAGS,
    "mpls": "rules do not look into MPLS: write 'ether proto 0x8847' for all of it",
    "pppoes": "rules do not look into PPPoE: write 'ether proto 0x8864' for all of it",
    "gateway": "'gateway' needs a host's name: write 'ether host MAC and not host ADDRESS'",
}

WORDS = frozenset({"less", "greater", "multicast", "broadcast", "arp", "rarp", *_REFUSED})


def test_at(words: Sequence[str], at: int) -> tuple[Pattern, int] | None:
    """Reads such a test, and returns it with the place after it. None if none starts there."""
    layer = "ether"
    if words[at] in _MULTICAST and words[at + 1] in ("multicast", "broadcast"):
        layer, at = words[at], at + 1
    match words[at : at + 3]:
        case ["less" | "greater" as word, size, _]:
            return _size(word, size), at + 2
        case ["multicast", *_]:
            return _MULTICAST[layer], at + 1
        case ["broadcast", *_]:
            if layer != "ether":
                raise PatternError(f"'{layer} broadcast' depends on a network: write 'dst ADDRESS'")
            return equals(Field.DST_ETHER, full_mask(Field.DST_ETHER)), at + 1
        case ["arp" | "rarp" as word, "host" | "net" | "src" | "dst" | "[", _]:
            raise PatternError(f"rules do not look into ARP: write '{word}' for all of it")
        case ["arp" | "rarp" as word, *_]:
            return _of_type(word), at + 1
        case ["ether", "proto", word]:
            return _of_type(word), at + 3
        case [word, *_] if word in _REFUSED:
            raise PatternError(_REFUSED[word])
    return None


def _size(word: str, text: str) -> Pattern:
    size = literals.number(text)
    if size is None or size > _MAX_SIZE:
        raise PatternError(f"'{word}' needs a frame's size, up to {_MAX_SIZE}, not {quoted(text)}")
    operator, bound = (Operator.LT, size + 1) if word == "less" else (Operator.GE, size)
    return Compare(Field.LENGTH, _MAX_SIZE, operator, max(bound - _HEADER_SIZE, 0))


def _of_type(word: str) -> Pattern:
    number = names.ETHER_TYPES.get(word, literals.number(word))
    if number is None or not 0x600 <= number <= 0xFFFF:
        raise PatternError(f"'ether proto' needs a type such as 0x88cc, not {quoted(word)}")
    if number in _TAGS:
        raise PatternError(_NO_TAGS)
    if number in _FAMILIES:
        return equals(Field.FAMILY, _FAMILIES[number])
    # Saying that it is not IP shows `arp and host 192.0.2.1` to be a contradiction.
    others = (Not(equals(Field.FAMILY, each)) for each in _FAMILIES.values())
    return all_of([equals(Field.ETHER_TYPE, number), *others])
