"""How many more packets two cores carry through one service than one core does."""

import contextlib
import os
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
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
_BURSTS, _TURNS = 400, 8


def _row(stack, name, kind, size):
    return stack.enter_context(contextlib.closing(Map.create(MapSpec(name, kind, 4, size, 1))))


def _gain(bed, traffic, running):
    """The median, over short turns, of the rate with two generators over that with one."""
    near, far = bed.ports
    with contextlib.ExitStack() as stack:
        sink = _row(stack, "sink", MapType.PERCPU_ARRAY, programs.SINK.size)
        sink[_ROW] = _TOKEN.to_bytes(programs.SINK.size, "little") * possible_cpus()
        with programs.sink(Hook.TC, sink) as program, far.entered():
            stack.callback(os.close, generating.link(program, far.index, Hook.TC))
        senders = []
        for core, sources in zip(sorted(os.sched_getaffinity(0)), _SOURCES, strict=False):
            own = traffic._replace(sources=sources, to_mac=running.to_mac, from_mac=near.mac)
            state = _row(stack, "sender", MapType.ARRAY, programs.SENDER.size)
            program = programs.sender(Hook.TC, state, near.index, own, _TOKEN, 2**62, None)
            senders.append((core, stack.enter_context(program), own.template(_TOKEN)))
        pool = stack.enter_context(ThreadPoolExecutor(len(senders)))

        def send(together, core, program, frame):
            os.sched_setaffinity(0, {core})
            with near.entered():
                together.wait()
                started = time.perf_counter()
                program.time(frame, _BURSTS)
                return started, time.perf_counter()

        def received():
            return sum(each[1] for each in programs.SINK.iter_unpack(sink.get(_ROW)))

        def rate(*some):
            before, together = received(), threading.Barrier(len(some))
            starts, ends = zip(*pool.map(lambda each: send(together, *each), some), strict=True)
            return (received() - before) / (max(ends) - min(starts))

        rate(*senders)
        return statistics.median(
            rate(*senders) / statistics.mean(map(rate, senders)) for _ in range(_TURNS)
        )


def measure(names, rounds):
    """Each round's gain, for a bare redirect and for each case."""
    if len(os.sched_getaffinity(0)) < len(_SOURCES):
        raise SystemExit("this part needs two cores")
    gains, cases = defaultdict(list), {name: CASES[name]() for name in names}
    with Testbed("--no-daemons") as plain, Testbed() as bed:
        for _ in range(rounds):
            with contenders.bare(plain, Hook.TC) as running:
                gains["bare"].append(_gain(plain, CASES["wire"]().traffic, running))
            for name, case in cases.items():
                with contenders.flowsig(bed, case) as running:
                    gains[name].append(_gain(bed, case.traffic, running))
    return gains
