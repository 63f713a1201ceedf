"""Finds a plain packet that matches a pattern."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from flowsig.check.packets import build
from flowsig.check.packets.fields import fields_in, headers_of
from flowsig.compiler.interpreter import OPERATORS
from flowsig.pattern import (
    And,
    Bytes,
    Compare,
    Const,
    Field,
    Header,
    Not,
    Or,
    Pattern,
    lists,
    parse,
)
from flowsig.pattern.members import Members
from flowsig.pattern.names import ICMP, ICMP6, TCP, UDP
from flowsig.pattern.tree import ETHER_OFFSETS, AnyField, Member
from flowsig.pm.classify import inline
from flowsig.pm.module import Arrival, Context, Module
from flowsig.symbolic.concrete import ConcreteExecutor, ConcretePacket, parsed
from flowsig.symbolic.context import Exit, Passage, code_of
from flowsig.symbolic.sets import Sets, named

_MAX_TRIES, _MAX_STEPS = 200, 50_000
_EXAMPLE_BOUNDS = 8
_NAMES = {
    4: {Field.SRC4: "src", Field.DST4: "dst"},
    6: {Field.SRC6: "src", Field.DST6: "dst"},
}
_IN_BOTH = {Field.SRC_PORT: "sport", Field.DST_PORT: "dport", Field.TTL: "ttl"}
_DESTINATIONS = (Field.DST4, Field.DST6, Field.DST_PORT)

_Tests = tuple[tuple[Compare, bool], ...]
"""Comparisons, each with the outcome that it must have."""


class _Matcher(Module):
    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        with ctx.b.when(~inline.condition(ctx.b, ctx.packet.flow, self._pattern)):
            ctx.drop("dropped")


def matches(pattern: Pattern, frame: bytes, sets: Sets = None) -> bool:
    code = code_of(_Matcher(pattern), [Passage(0, False, (1,))])
    return (
        ConcreteExecutor(sets=sets)
        .step(code, code.starts[0], parsed(ConcretePacket(frame)))
        .ending.exit
        is Exit.LEFT
    )


def sample(pattern: Pattern, is_return: bool = False, sets: Sets = None) -> bytes | None:
    """Finds a frame that matches. Returns None if there is none, or if none was found soon."""
    for tests in islice(_alternatives(_with_examples(pattern, sets)), _MAX_TRIES):
        if matches(pattern, frame := _fitted(tests, is_return), sets):
            return frame
    return None


def _with_examples(pattern: Pattern, sets: Sets) -> Pattern:
    """Puts the first few ranges of each set in its place."""
    match pattern:
        case And(terms) | Or(terms):
            return type(pattern)(tuple(_with_examples(each, sets) for each in terms))
        case Not(term):
            return Not(_with_examples(term, sets))
        case Compare(Member(name, is_source, is_port)):
            members = named(sets or (), name, is_port)
            few = Members(*(e.packed[: _EXAMPLE_BOUNDS * e.width] for e in members.parts))
            side = ("src" if is_source else "dst") + " port" * is_port
            texts = (each if is_port else each.partition("-")[0] for each in lists.entries(few))
            return Or(tuple(parse(f"{side} {each}") for each in texts))
    return pattern


def usual_values(family: int, protocol: int, is_return: bool) -> dict[str, int]:
    usual = {name: each.usual for name, each in fields_in(build.outline(family, protocol)).items()}
    for one, other in (("src", "dst"), ("sport", "dport")):
        if is_return and one in usual:
            usual[one], usual[other] = usual[other], usual[one]
    return usual | {"proto": protocol}


def _alternatives(pattern: Pattern) -> Iterator[_Tests]:
    """Yields the ways to match a pattern in which no field's tests contradict each other."""
    waiting: list[tuple[_Tests, list[tuple[Pattern, bool]]]] = [((), [(pattern, True)])]
    for _ in range(_MAX_STEPS):
        if not waiting:
            return
        tests, goals = waiting.pop()
        if not goals:
            yield tests
            continue
        *rest, (goal, wanted) = goals
        if isinstance(goal, Not):
            waiting.append((tests, [*rest, (goal.term, not wanted)]))
        elif isinstance(goal, Const):
            waiting += [(tests, rest)] * (goal.value == wanted)
        elif isinstance(goal, Compare):
            tests += ((goal, wanted),)
            if not wanted or _value(tests, goal.field, (0,)) is not None:
                waiting.append((tests, rest))
        elif isinstance(goal, And) == wanted:
            waiting.append((tests, [*rest, *((each, wanted) for each in goal.terms[::-1])]))
        else:
            # Who says `port 80` thinks of a server's.
            terms = sorted(goal.terms, key=_is_of_destination, reverse=True)[::-1]
            waiting += ((tests, [*rest, (each, wanted)]) for each in terms)


def _is_of_destination(pattern: Pattern) -> bool:
    if isinstance(pattern, And | Or):
        return all(map(_is_of_destination, pattern.terms))
    return isinstance(pattern, Compare) and pattern.field in _DESTINATIONS


def _value(tests: _Tests, field: AnyField, usual: Sequence[int]) -> int | None:
    own = [(test, wanted) for test, wanted in tests if test.field == field]

    def passes(test: Compare, value: int) -> bool:
        return bool(OPERATORS[test.operator.value](value & test.mask, test.value))

    def near(value: int, test: Compare) -> Iterator[int]:
        step = test.mask & -test.mask
        return (value & ~test.mask | test.value + each & test.mask for each in (0, step, -step))

    merged = usual[0]
    for test, wanted in own:
        fitting = (each for each in (merged, *near(merged, test)) if passes(test, each) == wanted)
        merged = next(fitting, merged)
    tried = (*usual, merged, *(each for test, _ in own for each in near(merged, test)))
    return next((v for v in tried if all(passes(test, v) == wanted for test, wanted in own)), None)


def _fitted(tests: _Tests, is_return: bool) -> bytes:
    def chosen(field: AnyField, *usual: int) -> int:
        found = _value(tests, field, usual)
        return usual[0] if found is None else found

    tested = {test.field for test, wanted in tests if wanted}
    is_icmp6 = _value(tests, Field.PROTOCOL, (TCP,)) == ICMP6 and Field.PROTOCOL in tested
    family = 4 if chosen(Field.FAMILY, *((6, 4) if is_icmp6 else (4, 6))) == 4 else 6
    protocol = chosen(Field.PROTOCOL, TCP, UDP, ICMP if family == 4 else ICMP6)
    values = usual_values(family, protocol, is_return)
    names: Mapping[Field, str] = _NAMES[family] | _IN_BOTH
    values |= {name: chosen(field, values[name]) for field, name in names.items() if name in values}
    values["dscp"], values["ecn"] = divmod(chosen(Field.TOS, 0), 4)
    values["mf"] = chosen(Field.FRAGMENT, 0)
    at = build.outline(family, protocol)
    values["length"] = chosen(Field.LENGTH, at.end - at.network_at) - 40 * (family == 6)
    frame = bytearray(build.build(family, values))
    at = headers_of(bytes(frame))
    for field in dict.fromkeys(test.field for test, _ in tests):
        if isinstance(field, Bytes):
            start = at.network_at if field.header is Header.NETWORK else at.transport_at
            start += field.offset
        elif isinstance(field, Field) and field in ETHER_OFFSETS:
            start = ETHER_OFFSETS[field]
        else:
            continue
        place = slice(start, start + field.bits // 8)
        if place.stop > len(frame):
            longer = values | {"length": values["length"] + place.stop - at.end}
            grown = build.build(family, longer)
            frame[: at.transport_at] = grown[: at.transport_at]
            frame += grown[len(frame) :]
        frame[place] = chosen(field, int.from_bytes(frame[place])).to_bytes(field.bits // 8)
    return build.with_checksums(bytes(frame))
