"""Long loops, resizing, sums, and programs that are cut into parts: the same in both engines."""

import random

import pytest
from scapy.utils import checksum

from flowsig.bpf.asm import BudgetError
from flowsig.compiler.ebpf import partition
from flowsig.compiler.ir.types import BE16, U8, U32, U64, Array, Table, TableKind
from flowsig.compiler.ir.values import PACKET_LENGTH
from flowsig.pm.module import Module
from flowsig.pm.standalone.context import StandaloneContext, check_size
from tests.pm.engines import both_of, pm_of

WORDS = Table("words", TableKind.ARRAY, U32, Array(U64, 4), 8)
SEEN = Table("seen", TableKind.PER_CPU_HASH, U32, U64, 2)


def module(body):
    class Made(Module):
        counters = ("passed", "failed")
        tables = (WORDS, SEEN)

        def emit(self, ctx, arrival):
            if not arrival.is_return:
                failed, done = ctx.b.point(), ctx.b.point()
                body(ctx, ctx.b, failed)
                ctx.b.go(done)
                ctx.b.enter(failed)
                ctx.drop("failed")
                ctx.b.enter(done)

    return Made(pm_of("Made"))


def frame(size, ethertype=0x0800):
    data = random.Random(size).randbytes(size)
    return data[:12] + ethertype.to_bytes(2) + data[14:]


def only(outputs):
    (output,) = outputs
    return output.frame


@pytest.mark.parametrize("change", [8, 1, -8, -21])
def test_any_frame_can_be_resized(change):
    with both_of(module(lambda ctx, b, failed: b.resize(change, failed))) as box:
        for ethertype in (0x0800, 0x86DD, 0x8864, 0x0806, 0x8100, 0x0040):
            for size in (14, 22, 35, 60, 1514):
                given = frame(size, ethertype)
                wanted = given[:14] + bytes(max(change, 0)) + given[14 - min(change, 0) :]
                left = [each.frame for each in box.push(given)]
                assert left == [wanted] * (size + change >= 14)


def test_the_sum_is_the_internet_checksum():
    def body(ctx, b, failed):
        with b.block():
            b.write(b.variable(BE16, b.sum(14, PACKET_LENGTH - 14, failed) ^ 0xFFFF), 0, failed)
            head = b.read(Array(U8, 6), 14, failed)
            b.write(b.variable(BE16, b.sum_of(head) ^ 0xFFFF), 2, failed)

    with both_of(module(body)) as box:
        for given in (*map(frame, (20, 21, 78, 79, 1514)), b"\xff" * 99, bytes(60)):
            sums = checksum(given[14:]).to_bytes(2) + checksum(given[14:20]).to_bytes(2)
            assert only(box.push(given))[:4] == sums


def test_nested_iterations_see_every_row_and_stop():
    def body(ctx, b, failed):
        with b.block():
            rows = [b.lookup(WORDS, index, failed) for index in range(4)]
            with b.iterate(PACKET_LENGTH, 50) as (outer, _), b.iterate(9, 9) as (inner, stop):
                b.goto(stop, inner == 3)
                b.add(b.lookup(WORDS, 4, stop)[0], 1)
                for row in rows:
                    b.set(row[0], row[0] + outer % 7)

    with both_of(module(body)) as box:
        box.push(frame(60))
        found = [int.from_bytes(row[:8], "little") for _, row in box.tables.items(WORDS)]
        assert found[:5] == [3 * sum(each % 7 for each in range(50))] * 4 + [150]


def test_only_the_first_inserts_or_exchanges():
    def body(ctx, b, failed):
        with b.block():
            before = b.exchange(b.lookup(WORDS, 0, failed)[0], 0, PACKET_LENGTH)
            b.write(b.variable(U8, before), 0, failed)
            b.insert(SEEN, PACKET_LENGTH, b.variable(U64, 5), failed)

    with both_of(module(body)) as box:
        outcomes = [[each.frame[0] for each in box.push(frame(size))] for size in (60, 60, 61, 62)]
        assert outcomes == [[0], [], [60], []]
        assert box.tables.get(SEEN, (61).to_bytes(4, "little")) == (5).to_bytes(8, "little")


def counting(pieces, steps):
    def body(ctx, b, failed):
        for _ in range(pieces):
            b.enter(b.point())
            b.go(failed, PACKET_LENGTH == 99)
            for _ in range(steps):
                b.set(ctx.annotations[0], ctx.annotations[0] + 1)
        with b.block():
            b.write(b.variable(BE16, ctx.annotations[0]), 0, failed)

    return module(body)


def test_a_large_program_runs_in_parts():
    large = counting(12, 900)
    assert len(partition.cut(StandaloneContext(large).whole)) > 4
    with both_of(large) as box:
        assert only(box.push(frame(60)))[:2] == (12 * 900).to_bytes(2)
        assert box.push(frame(99)) == [] and box.counters == {"passed": 1, "failed": 1}


@pytest.mark.parametrize(
    ("pieces", "steps", "cause"), [(1, 10_500, "cannot be cut"), (17, 5200, "may have 16")]
)
def test_a_program_past_the_budgets_is_refused_by_name(pieces, steps, cause):
    with pytest.raises(BudgetError, match=cause):
        check_size(counting(pieces, steps))


def test_a_circle_ends():
    def body(ctx, b, failed):
        again = b.point()
        b.enter(again)
        b.set(ctx.annotations[0], ctx.annotations[0] + 1)
        b.go(again, ctx.annotations[0] < PACKET_LENGTH)

    with both_of(module(body)) as box:
        assert len(box.push(frame(20))) == 1 and box.stranded == 0
        assert box.push(frame(60)) == [] and box.stranded == 1


def test_copies_and_held_packets_keep_their_notes():
    def body(ctx, b, failed):
        copied, held = b.point(), b.point()
        b.set(ctx.annotations[0], 1)
        ctx.copy(copied)
        b.set(ctx.annotations[0], 2)
        with b.block():
            ctx.hold(held, ctx.now() + 500)
        b.enter(copied)
        b.enter(held)
        with b.block():
            b.write(b.variable(U8, ctx.annotations[0]), 0, failed)

    with both_of(module(body)) as box:
        assert [each.frame[0] for each in box.push(frame(60))] == [1]
        assert box.advance(499) == []
        assert [(each.frame[0], each.time) for each in box.advance(900)] == [(2, 500)]


def test_a_part_may_lead_to_thousands_of_points_in_others():
    def body(ctx, b, failed):
        points = [b.point() for _ in range(1500)]
        for length, point in enumerate(points):
            b.go(point, PACKET_LENGTH.among(length))
        for point in points:
            b.enter(point)
            for _ in range(2):
                b.set(ctx.annotations[0], ctx.annotations[0] + 1)
        with b.block():
            b.write(b.variable(BE16, ctx.annotations[0]), 0, failed)
        b.resize(5000, failed)

    with both_of(module(body)) as box:
        left = only(box.push(frame(1400)))
        assert (left[:2], len(left)) == ((200).to_bytes(2), 6400)
