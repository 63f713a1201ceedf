"""The symbolic back end may leave a result open, but never rules the true one out."""

from random import Random

import pytest

from flowsig.compiler.interpreter import OPERATORS
from flowsig.symbolic.bdd import Bdd
from flowsig.symbolic.conditions import Algebra

WIDTHS = (4, 8, 8, 16, 16, 32)
CONSTANTS = (
    0,
    1,
    2,
    3,
    5,
    8,
    16,
    20,
    24,
    32,
    255,
    256,
    0xF0F,
    0xFFFF,
    0x10000,
    2**32 - 1,
    2**64 - 1,
)


@pytest.fixture
def algebra():
    return Algebra(Bdd(1 << 22))


def inputs(algebra, chance):
    """Terms with their values, and the condition that they have those."""
    pool, here = [], algebra.bdd.true
    for number, width in enumerate(WIDTHS):
        term = algebra.atom("input", (number,), 0, 2**width - 1)
        value = chance.choice(
            (0, 1, 2**width - 1, chance.getrandbits(width), chance.getrandbits(width))
        )
        pool.append((term, value))
        here &= algebra.equal(term, value)
    return pool, here


def derived(algebra, chance, pool, here):
    (one, a), (other, b) = chance.choice(pool), chance.choice(pool)
    if chance.random() < 0.6:
        other = b = chance.choice(CONSTANTS)
    size = chance.choice((1, 2, 4))
    match chance.randrange(9):
        case 0:
            return algebra.fitted(one, 8 * size, here), a % 256**size
        case 1:
            swapped = int.from_bytes((a % 256**size).to_bytes(size), "little")
            return algebra.swapped(algebra.wrap(one, 8 * size), size), swapped
        case 2:
            term, value = chance.choice(pool[: len(WIDTHS)])
            return algebra.choose(algebra.compare("<", term, 9), one, other), a if value < 9 else b
        case 3:
            halves = algebra.apply("&", one, 0xFFFF), algebra.apply(">>", one, 16)
            return algebra.apply("+", *halves), (a & 0xFFFF) + (a >> 16)
    operator = chance.choice(("+", "+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>"))
    if chance.random() < 0.2:
        one, a, other, b = other, b, one, a
    return algebra.apply(operator, one, other), OPERATORS[operator](a, b) % 2**64


@pytest.mark.parametrize("seed", range(6))
def test_the_true_outcome_of_every_comparison_stays_possible(seed):
    decided = 0
    for round_ in range(25):
        algebra, chance = Algebra(Bdd(1 << 22)), Random(f"{seed} {round_}")
        pool, here = inputs(algebra, chance)
        for _ in range(25):
            term, value = derived(algebra, chance, pool, here)
            pool.append((term, value))
            other, its = chance.choice(
                (chance.choice(pool), (value, value), (value ^ 1, value ^ 1))
            )
            operator = chance.choice(("==", "!=", "<", "<=", ">", ">="))
            holds = algebra.compare(operator, term, other)
            true, false = (holds, ~holds) if OPERATORS[operator](value, its) else (~holds, holds)
            decided += not (here & false).satisfiable()
            here &= true
            assert here.satisfiable(), (round_, operator, value, its)
    assert decided > 25 * 25 // 2


def test_what_is_added_and_taken_away_again_cancels(algebra):
    number, shift = (algebra.atom(name, (), 0, 2**32 - 1) for name in ("number", "shift"))
    on_the_wire = algebra.swapped(algebra.wrap(algebra.apply("+", number, shift), 32), 4)
    answered = algebra.wrap(algebra.apply("+", algebra.swapped(on_the_wire, 4), 1), 32)
    back = algebra.wrap(algebra.apply("-", answered, shift), 32)
    assert back is algebra.wrap(algebra.apply("+", number, 1), 32)


def test_a_header_with_its_checksum_sums_to_all_ones(algebra):
    words = [algebra.atom("word", (at,), 1, 0xFFFF) for at in range(9)]
    checksum = algebra.checksums.remainder(algebra.sum((each, -1) for each in words))
    total = algebra.sum((algebra.swapped(each, 2), 1) for each in (*words, checksum, 0xFFFF))
    for _ in range(2):
        total = algebra.apply(
            "+", algebra.apply("&", total, 0xFFFF), algebra.apply(">>", total, 16)
        )
    assert total == 0xFFFF


def test_hashes_agree_where_their_keys_do(algebra):
    key, secret = algebra.atom("key", (), 0, 2**32 - 1), algebra.atom("secret", (), 0, 2**64 - 1)
    one, other = (
        algebra.apply(">>", algebra.apply("*", algebra.apply("^", each, secret), 0x9E3779B1), 40)
        for each in (key, 7)
    )
    assert algebra.equal(one, other, by_chance=False) == algebra.equal(key, 7)
    assert (algebra.equal(one, other) & ~algebra.equal(key, 7)).satisfiable()
