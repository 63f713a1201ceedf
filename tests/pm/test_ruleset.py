"""Rule sets in tables find the same first rule as comparisons do."""

import random

import pytest

from flowsig.compiler.ir.types import BE32
from flowsig.pattern import parse, swapped
from flowsig.pm.classify import inline
from flowsig.pm.classify.ruleset import RuleSet
from flowsig.pm.module import Module, PmError
from flowsig.pm.standalone.runner import Standalone
from tests.pm.engines import both_of, pm_of
from tests.pm.test_patterns import CASES, tcp, udp, v4, v6


class Finder(Module):
    """Writes the rule's number, and its outcome, over the frame's first bytes."""

    def __init__(self, texts):
        super().__init__(pm_of("Finder"))
        self.patterns = [parse(each) for each in texts]
        self.rules = RuleSet("r", self.patterns, [7 * n for n in range(len(texts) + 1)])
        self.tables = self.rules.tables

    def rows(self):
        return self.rules.rows()

    def find(self, ctx, is_return):
        found = self.rules.first_match(ctx, ctx.b.variable(value=int(is_return)) != 0)
        with ctx.b.when(found.outcome != found.rule * 7):
            ctx.to_host()
        return found.rule

    def emit(self, ctx, arrival):
        with ctx.b.block() as short:
            ctx.b.write(ctx.b.variable(BE32, self.find(ctx, arrival.is_return)), 0, short)


class Comparer(Finder):
    def find(self, ctx, is_return):
        b = ctx.b
        number = b.variable(value=len(self.patterns))
        with b.block() as decided:
            for index, pattern in enumerate(self.patterns):
                seen = swapped(pattern) if is_return else pattern
                with b.block(), b.when(inline.condition(b, ctx.packet.flow, seen)):
                    b.set(number, index)
                    b.goto(decided)
        return number


def first(box, frame, port=0):
    (output,) = box.push(bytes(frame).ljust(54, b"\0"), port)
    assert output.port == 1 - port
    return int.from_bytes(output.frame[:4])


FRAMES = sorted({bytes(frame) for sides in CASES.values() for side in sides for frame in side})
PADDING = [f"udp dst port {port}" for port in range(60000, 60013)]


@pytest.mark.parametrize("others", [PADDING, PADDING[:4]], ids=["in a table", "by its key"])
def test_each_kind_of_pattern_means_the_same(others):
    for text, (matching, missing) in CASES.items():
        finder = Finder([text, *others])
        assert bool(finder.tables) == (others is PADDING)
        with Standalone(finder, "interp") as box:
            assert all(first(box, frame) == 0 for frame in matching), text
            assert all(first(box, frame) != 0 for frame in missing), text


@pytest.mark.parametrize("seed", range(4))
def test_generated_rules(seed):
    chance, texts = random.Random(seed), [text for text in CASES if text != "all"]

    def pattern(depth):
        if not depth:
            return f"{chance.choice(['', '', 'not '])}({chance.choice(texts)})"
        return f"({pattern(depth - 1)} {chance.choice(['and', 'and', 'or'])} {pattern(depth - 1)})"

    rules = [f"({chance.choice(texts)}) and {pattern(chance.randrange(3))}" for _ in range(40)]
    with both_of(Finder(rules)) as box, Standalone(Comparer(rules), "interp") as oracle:
        found = [
            (first(box, frame, port), first(oracle, frame, port))
            for port in (0, 1)
            for frame in chance.sample(FRAMES, 25)
        ]
    assert all(ours == theirs for ours, theirs in found)
    assert len(set(found)) > 2


def test_ten_thousand_overlapping_rules_with_more_masks_than_groups():
    chance = random.Random(1)
    rules = [
        (
            *(
                (0x0A000000 | chance.getrandbits(18) << 6, chance.randrange(12, 33))
                for _ in range(2)
            ),
            *sorted(chance.sample(range(100), 2)),
        )
        for _ in range(10_000)
    ]

    def dotted(number):
        return ".".join(map(str, number.to_bytes(4)))

    def expected(source, destination, port):
        return next(
            index
            for index, ((one, bits), (other, more), low, high) in enumerate(rules)
            if low <= port <= high
            and not (one ^ source) >> 32 - bits
            and not (other ^ destination) >> 32 - more
        )

    texts = [
        f"src net {dotted(one)}/{bits} and dst net {dotted(other)}/{more} and udp dst port {a}-{z}"
        for (one, bits), (other, more), a, z in rules
    ]
    with Standalone(Finder(texts), "kernel") as box:
        for (source, _), (destination, _), port, _ in chance.sample(rules, 60):
            ends = dotted(source), dotted(destination)
            number = expected(source, destination, port)
            assert first(box, v4(src=ends[0], dst=ends[1]) / udp(dport=port)) == number
            assert first(box, v4(src=ends[1], dst=ends[0]) / udp(sport=port), 1) == number
        assert first(box, v4() / tcp()) == first(box, v6() / udp()) == len(rules)


def test_other_rules_are_only_other_rows():
    one, other = (
        Finder([f"dst net 10.{n}.0.0/{bits} and tcp port {n + bits}" for n in range(count)]).rules
        for bits, count in ((16, 100), (24, 110))
    )
    assert one.code_key == other.code_key
    assert one.rows() != other.rows()


def test_too_many_fields_are_refused():
    with pytest.raises(PmError, match="more than 122 different fields"):
        Finder([f"udp[{at}] == 1" for at in range(8, 140)])
