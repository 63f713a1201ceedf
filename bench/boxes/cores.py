"""How many more packets two cores carry through one service than one core does."""

import contextlib
import os
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import IPv4Network

from bench.boxes import contenders
from bench.boxes.cases import CASES
from bench.boxes.testbed import Testbed
from flowbench import programs
from flowsig.bpf import generating
from flowsig.bpf.maps import Map, MapSpec, MapType, possible_cpus
from flowsig.bpf.programs import Hook

_SOURCES = (IPv4Network("198.18.0.0/22"), IPv4Network("198.18.4.0/22"))
"""Each core has flows of its own, as a NIC's receive queues would give it."""
_TOKEN, _ROW = 1, bytes(4)
_BURSTS, _TURNS = 600, 7
_APART = 256
"""A generator's row is this large, so that two share no line of the cache."""


def _row(stack, name, kind, size):
    return stack.enter_context(contextlib.closing(Map.create(MapSpec(name, kind, 4, size, 1))))


class _Platform:
    """A running middlebox, with a generator for each of two cores and one sink."""

    def __init__(self, stack, bed, traffic, running):
        self._near, far = bed.ports
        self._sink = _row(stack, "sink", MapType.PERCPU_ARRAY, programs.SINK.size)
        self._sink[_ROW] = _TOKEN.to_bytes(programs.SINK.size, "little") * possible_cpus()
        with programs.sink(Hook.TC, self._sink) as program, far.entered():
            stack.callback(os.close, generating.link(program, far.index, Hook.TC))
        self._senders = []
        for core, sources in zip(sorted(os.sched_getaffinity(0)), _SOURCES, strict=False):
            own = traffic._replace(sources=sources, to_mac=running.to_mac, from_mac=self._near.mac)
            state = _row(stack, "sender", MapType.ARRAY, _APART)
            program = programs.sender(Hook.TC, state, self._near.index, own, _TOKEN, 2**62, None)
            self._senders.append((core, stack.enter_context(program), own.template(_TOKEN)))

    def send(self, number, together):
        """Returns when that core's generator started and ended."""
        core, program, frame = self._senders[number]
        os.sched_setaffinity(0, {core})
        with self._near.entered():
            together.wait()
            started = time.perf_counter()
            program.time(frame, _BURSTS)
            return started, time.perf_counter()

    def received(self):
        return sum(each[1] for each in programs.SINK.iter_unpack(self._sink.get(_ROW)))


def _rate(pool, *sources):
    """Of packets that arrive while each (platform, core's number) sends."""
    platforms, together = {platform for platform, _ in sources}, threading.Barrier(len(sources))
    before = sum(each.received() for each in platforms)
    starts, ends = zip(*pool.map(lambda s: s[0].send(s[1], together), sources), strict=True)
    return (sum(each.received() for each in platforms) - before) / (max(ends) - min(starts))


def _gains(beds, traffic, start):
    """What a second core gains on the same platform, and on one that shares nothing with it."""
    with contextlib.ExitStack() as stack:
        one, other = (
            _Platform(stack, bed, traffic, stack.enter_context(start(bed))) for bed in beds
        )
        pool, turns = stack.enter_context(ThreadPoolExecutor(2)), []
        for _ in range(_TURNS):
            alone = statistics.mean(_rate(pool, (one, number)) for number in range(2))
            turns.append([_rate(pool, (one, 0), (each, 1)) / alone for each in (one, other)])
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def measure(names, rounds):
    """Each round's two gains, for a bare redirect and for each case."""
    if len(os.sched_getaffinity(0)) < len(_SOURCES):
        raise SystemExit("this part needs two cores")
    gains, cases = defaultdict(list), {name: CASES[name]() for name in names}
    with contextlib.ExitStack() as stack:
        plain = [stack.enter_context(Testbed("--no-daemons")) for _ in range(2)]
        beds = [stack.enter_context(Testbed()) for _ in range(2)]
        for _ in range(rounds):
            bare = partial(contenders.bare, hook=Hook.TC)
            gains["bare"].append(_gains(plain, CASES["wire"]().traffic, bare))
            for name, case in cases.items():
                start = partial(contenders.flowsig, case=case)
                gains[name].append(_gains(beds, case.traffic, start))
    return gains
