"""Runs the code that is analysed on one real packet, and reports the rules that it met."""

from __future__ import annotations

from random import Random
from typing import NamedTuple

from flowsig.compiler.interpreter import Interpreter
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.statements import Label, Listing, Point, Statement
from flowsig.pm.module import Module
from flowsig.pm.tables import InterpretedTables
from flowsig.symbolic.context import NOW, WORK, Code, Ending, parser
from flowsig.symbolic.sets import Sets, contains

Met = tuple[tuple[Listing, int], ...]


class ConcretePacket(NamedTuple):
    """One packet between two runs of code."""

    frame: bytes
    work: bytes = b""
    """The first bytes of WORK. The rest is zero."""

    def handed_on(self) -> ConcretePacket:
        return ConcretePacket(self.frame, self.work[: WORK.packet.type_.size])


class Forked(NamedTuple):
    point: Point
    packet: ConcretePacket
    met: Met


class StepResult(NamedTuple):
    ending: Ending
    packet: ConcretePacket
    met: Met
    forks: list[Forked]


class ConcreteExecutor(Interpreter):
    """An interpreter that keeps one PM's tables from packet to packet."""

    def __init__(self, module: Module | None = None, seed: int = 0, sets: Sets = None) -> None:
        super().__init__()
        self.clock, self._sets = NOW, sets
        self._random = Random(seed)
        self._met: list[tuple[Listing, int]] = []
        self._forks: list[Forked] = []
        for table, rows in module.rows().items() if module else ():
            InterpretedTables(self, lambda: NOW).fill(table, rows)

    def step(self, code: Code, start: Point, packet: ConcretePacket) -> StepResult:
        self._begin(packet.frame)
        self._memory[WORK.root_] = bytearray(packet.work.ljust(WORK.type_.size, b"\0"))
        self._marks[id(code.statements)] = code.statements, code.positions
        self._met, self._forks = [], []
        ending = code.endings[self._run(code.statements, 0, code.positions[start])]
        return StepResult(ending, self._held(), tuple(self._met), self._forks)

    def _held(self) -> ConcretePacket:
        return ConcretePacket(bytes(self._packet), bytes(self._memory[WORK.root_]))

    def _execute(self, statement: Statement) -> Label | None:
        match statement:
            case s.Explain(listing, number):
                self._met.append((listing, self._value(number)))
            case s.Draw(target):
                self._store(target, self._random.getrandbits(32))
            case s.Fork(point, parses):
                packet = parsed(self._held()) if parses else self._held()
                self._forks.append(Forked(point, packet, tuple(self._met)))
            case s.InSet(name, family, numbers, result):
                found = contains(
                    self._sets, name, self._value(family), [*map(self._value, numbers)]
                )
                self._store(result, int(found))
            case s.FirstMatch() | s.Assume():
                pass
            case _:
                return super()._execute(statement)
        return None


def parsed(packet: ConcretePacket) -> ConcretePacket:
    """Returns the packet with its headers parsed into `WORK.packet`."""
    return ConcreteExecutor().step(parser(), parser().starts[0], packet).packet
