"""The short way through the parser fills in what the long one does."""

import random

from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import Ether

from flowsig.compiler.ir.types import U64
from flowsig.pm.module import Module
from flowsig.pm.packet import parse
from tests.pm.engines import both_of, pm_of


class Comparer(Module):
    counters = ("passed", "differs")

    def emit(self, ctx, arrival):
        if arrival.is_return:
            return
        b, quick = ctx.b, ctx.scratch.view(parse.PACKET)
        for record in (ctx.packet, quick):
            b.clear(record)
        parse.parse(b, ctx.packet, ctx.scratch_packet)
        parse.parse_quickly(b, quick, ctx.scratch_packet)
        flow = parse.FLOW
        # What lies past the bytes that a flow says it has kept is left over.
        kept = [*range(0, flow.offset("network"), 8), *range(flow.size, parse.PACKET.size, 8)]
        for at in kept:
            with b.when(quick.view(U64, at) != ctx.packet.view(U64, at)):
                ctx.drop("differs")
        for name in ("network", "transport"):
            ours, theirs = (getattr(each.flow, name) for each in (quick, ctx.packet))
            for at in range(parse.ALWAYS_KEPT):
                is_kept = getattr(quick.flow, f"{name}_size") > at
                with b.when(is_kept & (ours[at] != theirs[at])):
                    ctx.drop("differs")


def test_both_ways_agree_on_sound_and_damaged_packets():
    start = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
    start /= IP(src="10.0.0.1", dst="10.0.0.2", tos=3, flags="DF")
    headers = (UDP(), TCP(), TCP(options=[("MSS", 1400)]), ICMP())
    sound = [bytes(start / each / bytes(size)) for each in headers for size in (0, 11, 12, 40)]
    frames, chance = [*sound, *(each[:-1] for each in sound)], random.Random(1)
    for _ in range(300):
        frame = bytearray(chance.choice(sound).ljust(60, b"\0"))
        # The type, version, length, fragment, protocol, and TCP's header length.
        frame[chance.choice((12, 14, 16, 17, 20, 21, 23, 46))] ^= 1 << chance.randrange(8)
        frames.append(bytes(frame))
    with both_of(Comparer(pm_of("Comparer"))) as box:
        for frame in frames:
            assert box.push(frame, 0), frame.hex()
