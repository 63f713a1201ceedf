"""The kernel and the interpreter agree on generated programs, rules and packets."""

import operator
import random
from collections import Counter

import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import ICMPv6DestUnreach, IPv6
from scapy.layers.l2 import Ether

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import AdjustChecksum, FetchAdd, Label
from flowsig.compiler.ir.types import BE16, BE32, BE64, U8, U16, U32, U64, Array, Table, TableKind
from tests.pm.engines import DROPPED, PASSED, UNREADABLE, both_engines, firewall
from tests.pm.test_patterns import A4, A6, CASES, ETHER, U4, v4, v6

SAMPLES = [frame for sides in CASES.values() for frames in sides for frame in frames]
ERRORS = [v4(dst=A4) / ICMP(type=3) / each[IP] for each in SAMPLES if IP in each] + [
    v6(dst=A6) / ICMPv6DestUnreach() / each[IPv6] for each in SAMPLES if IPv6 in each
]
FRAMES = [bytes(each) for each in SAMPLES + ERRORS]
ARITHMETIC = ("add", "sub", "mul", "floordiv", "and_", "or_", "xor", "lshift", "rshift")
EDGES = (0, 1, 63, 255, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63, 2**64 - 1, -1)


def any_pattern(chance, depth=3):
    roll = chance.random()
    if not depth or roll < 0.25:
        return f"({chance.choice(list(CASES))})"
    if roll < 0.4:
        test = chance.choice(("=", "!=", "<", "<=", ">", ">="))
        field = chance.choice(("src port", "dst port", "ip len", "tcp win", "transp[2:2]"))
        return f"({field} {test} {chance.choice((0, 48, 53, 80, 40000))})"
    if roll < 0.5:
        return f"(not {any_pattern(chance, depth - 1)})"
    joint = chance.choice((" and ", " or "))
    return f"({joint.join(any_pattern(chance, depth - 1) for _ in range(2))})"


def any_frame(chance):
    frame = bytearray(chance.choice(FRAMES))
    for _ in range(chance.choice((0, 0, 1, 3))):
        frame[chance.randrange(12, len(frame))] = chance.choice(
            (0, 1, 6, 44, chance.randrange(256))
        )
    return frame[: chance.randrange(14, len(frame))] if chance.random() < 0.1 else frame


@pytest.mark.parametrize("lists", [25, pytest.param(200, marks=pytest.mark.long)])
def test_generated_rules_on_generated_packets(lists):
    chance, seen = random.Random(1), Counter()
    for _ in range(lists):
        rules = (f"{chance.choice(('allow', 'deny'))} {any_pattern(chance)}" for _ in range(4))
        with firewall(", ".join(rules), is_return=chance.random() < 0.5) as verdict:
            seen.update(verdict(any_frame(chance)) for _ in range(50))
    assert min(seen[each] for each in (PASSED, DROPPED, UNREADABLE)) > 4 * lists


def any_value(chance, places, depth=3):
    if not depth:
        return chance.choice(places)
    name = chance.choice(ARITHMETIC)
    constant = chance.randrange(64) if "shift" in name else chance.choice(EDGES)
    right = constant if chance.random() < 0.5 else any_value(chance, places, depth - 1)
    return getattr(operator, name)(any_value(chance, places, depth - 1), right)


def test_generated_arithmetic_and_branches():
    chance = random.Random(2)
    for _ in range(100):
        b, short = Builder(), Label()
        data = b.read(Array(U64, 7), 14, short)
        kinds = (U8, U16, U32, U64, BE16, BE32, BE64)
        places = [data.view(kind, 8 * index) for index, kind in enumerate(kinds)]
        for _ in range(6):
            test = getattr(operator, chance.choice(("eq", "ne", "lt", "le", "gt", "ge")))
            with b.when(test(any_value(chance, places, 1), chance.choice((*EDGES, *places)))):
                b.set(chance.choice(places), any_value(chance, places))
        b.write(data, 14, short)
        b.mark(short)
        b.finish(places[2])
        with both_engines(b) as run:
            for _ in range(5):
                words = (chance.choice((*EDGES, chance.getrandbits(64))) % 2**64 for _ in kinds)
                run(bytes(14) + b"".join(each.to_bytes(8, "little") for each in words))


def any_blocks(b, chance, data, trail, exits, depth=4):
    """Nested blocks, some of them seldom run, that leave a trail and jump out of each other."""
    for _ in range(chance.randrange(4)):
        test = getattr(operator, chance.choice(("eq", "ne", "lt", "le", "gt", "ge")))
        condition, roll = test(data[chance.randrange(8)], 1), chance.randrange(7)
        if roll < 2:
            b.set(trail, trail * 31 + chance.randrange(1, 31))
        elif roll < 4:
            b.goto(chance.choice(exits), *[condition][: roll - 2])
        elif depth:
            opened = (b.when(condition), b.rarely(condition), b.loop(2))[roll - 4]
            with b.block() as end, opened:
                any_blocks(b, chance, data, trail, [*exits, end], depth - 1)


def test_code_that_is_moved_aside_runs_as_it_was_written():
    chance, trails = random.Random(3), set()
    for _ in range(300):
        b, short = Builder(), Label()
        data, trail = b.read(Array(U8, 8), 14, short), b.variable(U32, 0)
        for _ in range(3):
            with b.block() as end:
                any_blocks(b, chance, data, trail, [end])
        b.write(trail, 14, short, balanced=True)
        b.mark(short)
        b.finish(0)
        with both_engines(b) as run:
            for _ in range(8):
                trails.add(run(bytes(14) + bytes(chance.choices(range(3), k=46)))[1][14:18])
    assert len(trails) > 200


def test_state_lasts_from_packet_to_packet():
    """Counts the packets of each first byte, forgets the byte at 3, and has room for two."""
    seen = Table("seen", TableKind.HASH, U8, U64, 2)
    b, failed = Builder(), Label()
    key = b.read(U8, 14, failed)
    with b.block() as new:
        count, before = b.lookup(seen, key, new), b.variable()
        b.emit(FetchAdd(count, 1, before))
        with b.when(before == 2):
            b.delete(seen, key)
        b.finish(before + 1)
    b.update(seen, key, b.variable(U64, 1), failed)
    b.finish(1)
    b.mark(failed)
    b.finish(-1)
    with both_engines(b, seen) as run:
        verdicts = [run(bytes(14) + bytes([each]) * 46)[0] for each in b"aabcacb"]
    assert verdicts == [1, 2, 1, -1, 3, 1, 2]


def test_a_loop_over_the_payload_with_more_rows_than_registers():
    tallies = Table("tallies", TableKind.PER_CPU_ARRAY, U32, Array(U32, 4), 5)
    b, done = Builder(), Label()
    rows = [b.lookup(tallies, index, done) for index in range(5)]
    b.clear(rows[4])
    with b.block() as ended, b.loop(100) as position:
        tally = rows[4][b.read(U8, position + 14, ended)]
        b.set(tally, tally + 1)
    b.finish(rows[4][1] * 1000 + rows[4][2])
    b.mark(done)
    b.finish(-1)
    with both_engines(b, tallies) as run:
        assert run(bytes(14) + b"\1\5\2" * 20)[0] == 40_020
        assert run(bytes(14) + b"\2" * 200)[0] == 100


@pytest.mark.parametrize("port", [0, 1, 8080, 65535])
def test_a_rewritten_port_keeps_the_checksum_right(port):
    b, short = Builder(), Label()
    old, new = b.read(BE16, 36, short), b.variable(BE16, port)
    b.write(new, 36, short, balanced=True)
    b.emit(AdjustChecksum(40, old, new, in_pseudo_header=False))
    b.mark(short)
    b.finish(0)
    with both_engines(b) as run:
        rewritten = run(U4 / b"payload")[1]
    assert Ether(rewritten)[UDP].dport == port
    assert rewritten == bytes(
        ETHER / IP(src=A4, dst=U4[IP].dst) / UDP(sport=40000, dport=port) / b"payload"
    )
