"""Measures what a PM costs for each packet, by repeated test runs in the kernel."""

import statistics
import time
from typing import Any

from flowbench.traffic import Traffic
from flowsig.bpf.asm import R0, R1, Alu, Assembler
from flowsig.bpf.programs import Program
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Direction, Interface, Pm
from flowsig.pm.standalone.runner import Standalone

_RUNS = 5


def clock_hz() -> float:
    """Measures this core's clock rate, by timing a chain of steps that each take one cycle.

    A virtual machine seldom has a cycle counter, and the frequency that it states is nominal.
    """
    steps, rounds, asm = 4096, 5000, Assembler()
    asm.load(4, R0, R1, 0)
    asm.load(4, R1, R1, 0)
    for step in range(steps):
        asm.alu(Alu.XOR if step % 2 else Alu.ADD, R0, R1)
    asm.exit()
    with Program.load("fb_clock", asm.assemble().instructions) as program:
        frame = Traffic().frame()
        return steps * 10**9 / min(program.time(frame, rounds) for _ in range(_RUNS))


def measure(
    kind: str, config: str, nics: list[str], traffics: list[Traffic], rounds: int
) -> dict[str, Any]:
    ports = tuple(
        Interface(nic, nic, direction, number=number)
        for number, (nic, direction) in enumerate(
            zip(nics, (Direction.INGRESS, Direction.EGRESS), strict=True), 1
        )
    )
    module, hertz, results = catalogue.configure(Pm("pm", kind, ports, config)), clock_hz(), []
    with Standalone(module, "kernel") as box:
        box.clock = time.monotonic_ns()
        for traffic in traffics:
            frame = traffic.frame()
            is_passed = bool(box.push(frame))
            spent = statistics.median(box.time(frame, 0, rounds) for _ in range(_RUNS))
            cycles = round(spent * hertz / 10**9)
            results.append(
                {"size": traffic.size, "ns": spent, "cycles": cycles, "passed": is_passed}
            )
    return {"type": kind, "clock_ghz": round(hertz / 10**9, 2), "results": results}
