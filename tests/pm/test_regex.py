"""The DFA against Python's own regular expressions."""

import random
import re

import pytest

from flowsig.pm.dpi.regex import dfa
from flowsig.pm.module import PmError


def match_ends(machine, text):
    table, state, found = memoryview(machine.transitions).cast("H"), dfa.START, []
    for at, byte in enumerate(text, 1):
        state = table[state << 8 | byte]
        if state >= machine.first_hit:
            rules, state = machine.hits[state - machine.first_hit]
            found += ((at, rule) for rule in rules)
    return found


def expected_ends(expressions, text):
    """The match that ends first, and so on from its end."""
    found = []
    for rule, expression in enumerate(expressions):
        compiled, start = re.compile(expression.encode()), 0
        for end in range(1, len(text) + 1):
            if compiled.search(text, start, end):
                found.append((end, rule))
                start = end
    return sorted(found)


def expression(roll, depth=0):
    atoms = ["a", "b", "B", ".", "[ab]", "[^a]", "[A-Z]", r"\d", r"\W", r"\x61", r"\n", "[]a-]"]
    repeats = ["", "", "", "*", "+", "?", "{2}", "{1,3}", "{2,}", "{,2}", "+?", "{0}"]
    parts = []
    for _ in range(roll.randint(1, 3)):
        atom = roll.choice(atoms)
        if depth < 2 and roll.random() < 0.25:
            atom = f"({expression(roll, depth + 1)}|{expression(roll, depth + 1)})"
        parts.append("^" * (roll.random() < 0.1) + atom + roll.choice(repeats[: 12 - 3 * depth]))
    return "".join(parts)


def test_it_finds_what_re_finds():
    roll, compared = random.Random(4), 0
    for _ in range(250):
        flags = roll.choice(("", "", "(?i)", "(?s)"))
        rules = tuple(flags + expression(roll) for _ in range(roll.randint(1, 2)))
        if any(re.fullmatch(each, "") for each in rules):
            with pytest.raises(PmError, match="empty text"):
                dfa.build(rules)
            continue
        machine = dfa.build(rules)
        for _ in range(8):
            text = bytes(roll.choices(b"aaabbAB1-]\n", k=8))
            assert match_ends(machine, text) == expected_ends(rules, text), (rules, text)
            compared += 1
    assert compared > 1000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a(b", r"\) is missing"),
        ("ab)", "closes nothing"),
        ("[ab", r"\] is missing"),
        ("a**", "nothing to repeat"),
        ("a$", "no end"),
        (r"(a)\1", r"\\1 is not supported"),
        (r"\bword", r"\\b is not supported"),
        ("a(?=b)", r"\(\? forms"),
        ("a{5,2}", "bounds must rise"),
        ("[z-a]", "range must rise"),
        ("[[:vowel:]]", "no class"),
        ("a\\", "backslash"),
        ("(" * 100 + "a" + ")" * 100, "nest"),
        ("(a{1000}){1000}", "more than 16384 bytes"),
        ("(?s)a.{20}b", "more than 8192 states"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_the_cause(text, cause):
    with pytest.raises(PmError, match=cause):
        dfa.build((text,))


def test_named_classes_and_text_beyond_ascii():
    machine = dfa.build(("é[[:digit:][:upper:]]",))
    assert match_ends(machine, "éa é1 éZ".encode()) == [(7, 0), (11, 0)]
