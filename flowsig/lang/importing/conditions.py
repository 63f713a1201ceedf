"""What an imported rule asks of a packet: patterns, and what only netfilter knows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, summarize_address_range

from msgspec import Struct

from flowsig import pattern
from flowsig.pattern import lists, names
from flowsig.pattern.members import IPV4, IPV6
from flowsig.pattern.satisfying import is_satisfiable
from flowsig.text import quoted

TCP_FLAGS = names.TCP_FLAGS | {"ecn": 64, "ece": 64, "cwr": 128}
_ADDRESSES: dict[int, type[IPv4Address | IPv6Address]] = {IPV4: IPv4Address, IPV6: IPv6Address}


class Unsupported(ValueError):
    """A part of a rule has no counterpart, or cannot be read."""


class Test(Struct, frozen=True):
    """A pattern. One with a `side` is written after it, so that it can be turned round."""

    text: str
    side: str = ""
    family: int = 0
    """The only family that can match, if there is one."""


class Flags(Struct, frozen=True):
    """TCP, with these flags under the mask."""

    mask: int
    value: int


class Fact(Struct, frozen=True):
    """`what` is iif, oif, state, limit, or local for the host's own address."""

    what: str
    values: tuple[str, ...] = ()


class Unknown(Struct, frozen=True):
    """Cannot be carried over, which matters only if packets of the service come this far."""

    cause: str


class Not(Struct, frozen=True):
    term: Condition


class All(Struct, frozen=True):
    terms: tuple[Condition, ...]


class Some(Struct, frozen=True):
    terms: tuple[Condition, ...]


Atom = Test | Flags | Fact | Unknown
Condition = bool | Atom | Not | All | Some


def every(*terms: Condition) -> Condition:
    return _joined(All, terms)


def some(*terms: Condition) -> Condition:
    return _joined(Some, terms)


def _joined(kind: type[All | Some], terms: Iterable[Condition]) -> Condition:
    neutral = kind is All
    flat = dict.fromkeys(
        part for each in terms for part in (each.terms if isinstance(each, kind) else [each])
    )
    flat.pop(neutral, None)
    if (not neutral) in flat or any(isinstance(e, Not) and e.term in flat for e in flat):
        return not neutral
    return kind(tuple(flat)) if len(flat) > 1 else next(iter(flat), neutral)


def parts(condition: Condition) -> tuple[Condition, ...]:
    """Returns the terms that must all hold."""
    if isinstance(condition, All):
        return condition.terms
    return () if condition is True else (condition,)


def negated(term: Condition, is_so: bool = True) -> Condition:
    if not is_so:
        return term
    if isinstance(term, bool):
        return not term
    return term.term if isinstance(term, Not) else Not(term)


def mapped(condition: Condition, change: Callable[[Atom], Condition]) -> Condition:
    match condition:
        case bool():
            return condition
        case Not(term):
            return negated(mapped(term, change))
        case All(terms) | Some(terms):
            return _joined(type(condition), (mapped(each, change) for each in terms))
    return change(condition)


def atoms(condition: Condition) -> Iterator[Atom]:
    match condition:
        case Not(term):
            yield from atoms(term)
        case All(terms) | Some(terms):
            yield from (atom for each in terms for atom in atoms(each))
        case Test() | Flags() | Fact() | Unknown():
            yield condition


def swapped(condition: Condition) -> Condition:
    def swap(atom: Atom) -> Condition:
        if isinstance(atom, Test) and atom.side:
            return Test(atom.text, "dst" if atom.side == "src" else "src", atom.family)
        return atom

    return mapped(condition, swap)


def written(condition: Condition) -> str:
    """Returns the pattern for a condition of tests and flags alone."""

    def part(term: Condition) -> str:
        return f"({written(term)})" if isinstance(term, All | Some) else written(term)

    match condition:
        case Test(text, side):
            return f"{side} {text}".strip()
        case Flags(mask, value):
            return f"tcp[13] & {mask:#x} == {value:#x}"
        case Not(term):
            return f"not {part(term)}"
        case All(terms) | Some(terms):
            return (" and " if isinstance(condition, All) else " or ").join(map(part, terms))
    return "all" if condition is True else "none"


def is_possible(condition: Condition) -> bool:
    """Whether a packet can match. In doubt it can."""
    stand_ins: dict[Atom, Test] = {}

    def plain(atom: Atom) -> Condition:
        if isinstance(atom, Flags) or (isinstance(atom, Test) and "@" not in atom.text):
            return atom
        # A byte that no rule reads is as free as a set whose members are not known.
        return stand_ins.setdefault(atom, Test(f"transp[{1000 + len(stand_ins) % 500}] = 1"))

    is_ip = Some((Test("ip4"), Test("ip6")))
    return is_satisfiable(pattern.parse(written(every(is_ip, mapped(condition, plain)))))


def pruned(condition: Condition) -> Condition:
    """Leaves out the parts that no packet can match, which a pattern may not have."""
    match condition:
        case Not(term):
            return negated(pruned(term))
        case All(terms) | Some(terms):
            joined = _joined(type(condition), map(pruned, terms))
            return is_possible(joined) and joined
    return condition


def prefixes(word: str) -> list[str]:
    """Reads an address, a prefix or a range."""
    try:
        part, low, high = lists.read_entry(word)
        kind = _ADDRESSES[part]
    except (OSError, ValueError, KeyError):
        raise Unsupported(f"{quoted(word)} is no address, prefix or range") from None
    found = summarize_address_range(kind(low), kind(high))
    return [str(each[0] if each.num_addresses == 1 else each) for each in found]


def address(side: str, word: str) -> Condition:
    def test(text: str) -> Condition:
        family = 6 if ":" in text else 4
        return Test(f"ip{family}", "", family) if text.endswith("/0") else Test(text, side, family)

    return some(*map(test, prefixes(word)))


def number(word: str, most: int, named: dict[str, int] | None = None) -> int:
    if named and word.lower() in named:
        return named[word.lower()]
    if not re.fullmatch(r"[0-9]{1,9}|0x[0-9a-f]{1,8}", word):
        raise Unsupported(f"{quoted(word)} is no number, and no name that is known here")
    if (found := int(word, 16 if "x" in word else 10)) > most:
        raise Unsupported(f"{word} is larger than {most}")
    return found


def ports(word: str, dash: str = "-") -> str:
    """Reads a port or a range, and returns it in numbers."""
    first, is_range, last = (word, "", "") if word.lower() in names.PORTS else word.partition(dash)
    low = number(first or "0", 65535, names.PORTS)
    high = number(last or "65535", 65535, names.PORTS) if is_range else low
    if low > high:
        raise Unsupported(f"the range {quoted(word)} runs backwards")
    return f"{low}-{high}" if low < high else str(low)


_PROTOCOLS = {name: each[0] for name, each in names.PROTOCOLS.items() if len(each) == 1}
_PROTOCOLS |= {"ipv6-icmp": names.ICMP6, "ipv6": 41, "ipencap": 4, "eigrp": 88, "ahp": 51}


def protocol(word: str) -> Test:
    found = number(word, 255, _PROTOCOLS)
    name = next((name for name, each in names.PROTOCOLS.items() if each == (found,)), None)
    return Test(name or f"ip proto {found}")


def port(side: str, protocols: Condition, text: str) -> Test:
    """A bare `port` is TCP's or UDP's, so any other protocol is named in the test."""
    other = protocols in (Test("sctp"), Test("dccp"), Test("udplite"))
    return Test(f"{written(protocols)} port {text}" if other else f"port {text}", side)


_ICMP = {
    "echo-request": 8,
    "ping": 8,
    "pong": 0,
    "destination-unreachable": 3,
    "source-quench": 4,
    "time-exceeded": 11,
    "ttl-exceeded": 11,
    "parameter-problem": 12,
    "timestamp-request": 13,
    "router-advertisement": 9,
    "router-solicitation": 10,
}
_ICMP6 = {
    "echo-request": 128,
    "destination-unreachable": 1,
    "packet-too-big": 2,
    "time-exceeded": 3,
    "parameter-problem": 4,
    "mld-listener-query": 130,
    "mld-listener-report": 131,
    "mld-listener-done": 132,
    "mld-listener-reduction": 132,
    "mld2-listener-report": 143,
    "nd-redirect": 137,
    **dict.fromkeys(("nd-router-solicit", "router-solicitation"), 133),
    **dict.fromkeys(("nd-router-advert", "router-advertisement"), 134),
    **dict.fromkeys(("nd-neighbor-solicit", "neighbour-solicitation"), 135),
    **dict.fromkeys(("nd-neighbor-advert", "neighbour-advertisement"), 136),
}


def icmp_type(family: int, word: str) -> Condition:
    """Reads `TYPE` or `TYPE/CODE`."""
    name = "icmp" if family == 4 else "icmp6"
    kind, _, code = word.partition("/")
    if kind in ("any", "255"):
        return Test(name, "", family)
    known = names.ICMP_TYPES | _ICMP if family == 4 else names.ICMP6_TYPES | _ICMP6
    found = Test(f"{name} type {number(kind, 255, known)}", "", family)
    return every(found, Test(f"{name} code {number(code, 255)}")) if code else found


def flag_bits(words: Iterable[str]) -> int:
    return sum({number(each, 255, TCP_FLAGS | {"all": 63, "none": 0}) for each in words})
