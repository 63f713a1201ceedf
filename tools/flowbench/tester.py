"""Sends a trial's packets out of one port, and counts and times those that come in by the other."""

import contextlib
import os
import secrets
import time
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple, Self

from flowbench import programs
from flowbench.errors import BenchError
from flowbench.ports import Port
from flowbench.programs import SENDER, SINK
from flowbench.traffic import CRC_SIZE, Traffic
from flowsig.bpf import generating
from flowsig.bpf.maps import Map, MapSpec, MapType, possible_cpus
from flowsig.bpf.programs import Hook, Program, VerifierError, has_tcx

GENERATORS = {"xdp": Hook.XDP, "tc": Hook.TC}
"""Packets come from test runs: of XDP on live frames, or of a tc program that sends clones."""
PERCENTILES = {"p25": 0.25, "p50": 0.5, "p75": 0.75, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}

_ROW = bytes(4)
_BATCH = 64
_RATE_A_BATCHED_FRAME = 200_000
_MAX_ROUNDS = 2**31
_QUIET = 0.2
"""Seconds without a packet after which the rest count as lost."""


class Trial(NamedTuple):
    sent: int
    received: int
    unsent: int
    """Of those that were lost, how many the sending driver does not count as sent."""
    seconds: float
    delays: dict[str, float]
    """Percentiles of the delay in microseconds, if the packets were paced."""

    @property
    def rate(self) -> float:
        return self.sent / self.seconds

    @property
    def loss(self) -> float:
        return max(1 - self.received / self.sent, 0)


class Tester:
    """Runs trials. `sink` is the hook that receives: by default tc, where the kernel has tcx."""

    def __init__(self, sending: Port, receiving: Port, sink: Hook | None = None) -> None:
        self.sending, self.receiving = sending, receiving
        self.generator = "tc"
        self._idle_ns: dict[tuple[str, int], float] = {}
        with contextlib.ExitStack() as stack:
            self._sender, self._sink = (
                stack.enter_context(contextlib.closing(Map.create(MapSpec(name, kind, 4, size, 1))))
                for name, kind, size in (
                    ("fb_sender", MapType.ARRAY, SENDER.size),
                    ("fb_sink", MapType.PERCPU_ARRAY, SINK.size),
                )
            )
            self._expect(secrets.randbits(32))
            hook = sink or (Hook.TC if has_tcx() else Hook.XDP)
            with programs.sink(hook, self._sink) as program, receiving.entered():
                try:
                    stack.callback(os.close, generating.link(program, receiving.index, hook))
                except OSError as error:
                    raise BenchError(f"cannot listen on {receiving.text}: {error}") from None
            self._closer = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closer.close()

    def choose(self, traffic: Traffic, wanted: str | None = None) -> dict[str, str]:
        """Takes the first generator whose packets arrive. Returns why earlier ones failed."""
        passed_over: dict[str, str] = {}
        for self.generator in [wanted] if wanted else GENERATORS:
            try:
                # The first packets may be lost while the device asks for its next hop.
                if any(self.trial(traffic, 8).received for _ in range(5)):
                    return passed_over
                passed_over[self.generator] = "none of its packets arrived"
            except (OSError, VerifierError) as error:
                passed_over[self.generator] = f"the kernel refuses it: {error}"
        causes = "; ".join(f"{name}: {cause}" for name, cause in passed_over.items())
        raise BenchError(
            f"nothing gets from {self.sending.text} to {self.receiving.text} ({causes});"
            " check --to-mac, the addresses, and the device's routes and neighbours"
        )

    def trial(self, traffic: Traffic, count: int, rate: float | None = None) -> Trial:
        """Sends `count` packets, evenly at `rate`, or else as fast as the generator can."""
        if traffic.size - CRC_SIZE - 14 > self.sending.mtu:
            raise BenchError(f"{traffic.size} bytes are more than the MTU of {self.sending.text}")
        hook, token = GENERATORS[self.generator], secrets.randbits(32)
        batch = _BATCH if rate is None else min(int(rate // _RATE_A_BATCHED_FRAME) + 1, _BATCH)
        frame = traffic.template(token)
        idle_ns = 0.0 if rate is None else self._idle_cost(traffic, batch)
        self._expect(token)
        self._sender[_ROW] = bytes(SENDER.size)
        before, sent = self.sending.transmitted(), 0
        arguments = (self.sending.index, traffic, token, count, rate)
        with programs.sender(hook, self._sender, *arguments) as program, self.sending.entered():
            started = time.perf_counter()
            while sent < count:
                # Between two packets, the program runs idle.
                rounds = (count - sent) * (1 + (10**9 / rate / idle_ns if rate else 0))
                if rate is None and hook is Hook.TC:
                    rounds = rounds / programs.BURST + 1
                self._run(program, frame, min(int(rounds), _MAX_ROUNDS), batch)
                sent, _, _, first, last = SENDER.unpack(self._sender.get(_ROW) or b"")
            seconds = time.perf_counter() - started
        if rate is not None:
            seconds = (last - first) / 10**9 + 1 / rate
        received, histogram = self._settle(sent)
        lost = max(sent - received, 0)
        unsent = min(max(sent - (self.sending.transmitted() - before), 0), lost)
        return Trial(sent, received, unsent, seconds, _percentiles(histogram))

    def _run(self, program: Program, frame: bytes, rounds: int, batch: int) -> None:
        with contextlib.suppress(InterruptedError):
            if self.generator == "xdp":
                generating.run_live(program, frame, rounds, batch)
            else:
                program.time(frame, rounds)

    def _idle_cost(self, traffic: Traffic, batch: int) -> float:
        """Returns the nanoseconds that a run takes when no packet is due."""
        if (self.generator, batch) not in self._idle_ns:
            hook, rounds = GENERATORS[self.generator], 200_000
            self._sender[_ROW] = SENDER.pack(0, 0, 2**64 - 1, 0, 0)
            with programs.sender(hook, self._sender, 0, traffic, 0, 1, 1) as program:
                started = time.thread_time_ns()
                self._run(program, traffic.template(), rounds, batch)
                spent = time.thread_time_ns() - started
            self._idle_ns[self.generator, batch] = max(spent / rounds, 1) * 0.9
        return self._idle_ns[self.generator, batch]

    def _expect(self, token: int) -> None:
        self._sink[_ROW] = token.to_bytes(8, "little").ljust(SINK.size, b"\0") * possible_cpus()

    def _settle(self, sent: int) -> tuple[int, list[int]]:
        """Waits until all packets have come or none comes.

        Returns their count and their histogram.
        """
        known, deadline = -1, 0.0
        while True:
            by_cpu = SINK.iter_unpack(self._sink.get(_ROW) or b"")
            _, received, *histogram = map(sum, zip(*by_cpu, strict=True))
            if received != known:
                known, deadline = received, time.monotonic() + _QUIET
            if received >= sent or time.monotonic() > deadline:
                return received, histogram
            time.sleep(0.01)


def _percentiles(histogram: list[int]) -> dict[str, float]:
    below = list(accumulate(histogram))
    if not below[-1]:
        return {}
    shares = {"min": 1 / below[-1] / 2, **PERCENTILES, "max": 1}
    return {
        name: round(programs.delay_of(bisect_left(below, share * below[-1])) / 1000, 3)
        for name, share in shares.items()
    }
