"""Patterns that do not mean what they seem to, and their harmless neighbours."""

import itertools
import random

import pytest

from flowsig.check.packets.samples import matches
from flowsig.check.packets.text import parse_packet
from flowsig.pattern import parse, pitfall, rule_pitfalls
from flowsig.pattern.satisfying import is_satisfiable


@pytest.mark.parametrize(
    "text",
    [
        "udp dst port 69 161",
        "tcp and udp",
        "icmp and port 80",
        "src 10.0.0.1 and src net 10.1.0.0/16",
        "src 10.0.0.1 and dst fd00::1",
        "dst port > 1023 and dst port < 1024",
        "tcp dst port 80-81 and not dst port 80 and not dst port 81",
        "syn and not syn",
        "dst port > 65535",
        "(tcp dst port 22 23) or udp",
        "not (ip4 and ip6)",
    ],
)
def test_a_contradiction(text):
    assert "contradicts itself" in pitfall(text)


def test_a_list_of_values_needs_its_or():
    assert "write 'or 161'" in pitfall("udp port 69 161")
    assert "write 'or 10.0.0.2'" in pitfall("host 10.0.0.1 10.0.0.2")


@pytest.mark.parametrize(
    "text",
    [
        "tcp or udp and dst port 53",
        "src 10.0.0.1 or 10.0.0.2 tcp dst port 22",
        "tcp and port 80 or udp and port 53 or icmp",
        "ip4 and (tcp || udp && port 53)",
    ],
)
def test_both_readings_are_shown_and_pass(text):
    ours, theirs = pitfall(text).split("'")[-4::2]
    assert "(" in ours and not pitfall(ours) and not pitfall(theirs)
    assert parse(ours) != parse(theirs)
    assert parse(ours) == parse(text) or text.startswith("ip4")


@pytest.mark.parametrize(
    "text",
    [
        "tcp dst port 80 or 443",
        "udp and dst port 53 or icmp",
        "udp dst port 53 or dst port 123 and udp",
        "udp port 69 and 161",
        "tcp opt syn ack",
        "src or dst port 53 and udp",
        "none",
        "tcp ? dst port 80 : udp and port 53",
        "not ip4 and not ip6",
        "no pattern at all",
    ],
)
def test_what_has_one_meaning_passes(text):
    assert pitfall(text) == ""


def test_a_rule_is_found_among_many_of_its_form():
    rules = [f"deny src net 10.{n}.0.0/16 and src 10.{n}.0.1" for n in range(200)]
    assert list(rule_pitfalls("\n".join(rules))) == []
    rules[150] = "deny src net 10.1.0.0/16 and src 10.2.0.1"
    (cause,) = rule_pitfalls("\n".join(rules))
    assert cause.startswith("line 151 ")


def test_nothing_that_a_packet_matches_is_called_a_contradiction():
    tests = "tcp|udp|ip4|ip6|syn|dst port 80|port 81|dst port > 80|src port 80-81|dst net 10/8"
    ends = ("10.0.0.1:{} > 10.0.0.2:{}", "1.0.0.1:{} > 1.0.0.2:{}", "[fd00::1]:{} > [fd00::2]:{}")
    forms = [each.format(end) for each in ("tcp {} syn", "tcp {} ack", "udp {}") for end in ends]
    ports = list(itertools.product((79, 80, 81, 82), repeat=2))
    frames = [parse_packet(form.format(*each)) for form in forms for each in ports]
    chance, refuted = random.Random(9), 0

    def text(depth):
        if not depth:
            return chance.choice(("", "not ")) + f"({chance.choice(tests.split('|'))})"
        joint = chance.choice((" and ", " and ", " or "))
        return f"({joint.join(text(depth - 1) for _ in range(chance.randint(2, 3)))})"

    for pattern in (parse(text(2)) for _ in range(60)):
        if not is_satisfiable(pattern):
            refuted += 1
            assert not any(matches(pattern, each) for each in frames)
    assert refuted >= 5
