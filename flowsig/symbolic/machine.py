"""The entry point of symbolic execution: runs code on a set of packets, and reads the results."""

from collections.abc import Collection

from flowsig.compiler.ir.statements import Point
from flowsig.compiler.ir.values import Place
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import Code, parser
from flowsig.symbolic.memory import Frame, Words
from flowsig.symbolic.run import Outcome as Outcome
from flowsig.symbolic.run import Packets as Packets
from flowsig.symbolic.run import Run
from flowsig.symbolic.sets import Sets
from flowsig.symbolic.state import Evaluator, State
from flowsig.symbolic.tables import Contents, Log
from flowsig.symbolic.terms import Number
from flowsig.symbolic.workspace import Workspace


class Machine(Workspace):
    """Runs code on sets of packets. Their terms have a meaning only within one machine."""

    def __init__(self, max_steps: int, max_nodes: int) -> None:
        super().__init__(max_steps, max_nodes)
        self._parsed: dict[tuple[Truth, Frame], Words] = {}

    def run(
        self,
        code: Code,
        start: Point,
        packets: Packets,
        contents: Contents | None = None,
        log: Log = (),
        sets: Sets = None,
    ) -> Outcome:
        """Runs the code from `start`. `log` holds what earlier runs wrote to the PM's tables."""
        return Run(self, code, contents, log, self.parsed, sets).run(start, packets)

    def parsed(self, packets: Packets) -> Packets:
        """Returns the packets with their headers parsed into `WORK.packet`. It is cached."""
        guard, frame, words = packets
        if (guard, frame) not in self._parsed:
            outcome = self.run(parser(), parser().starts[0], Packets(guard, frame, {}))
            self._parsed[guard, frame] = outcome.endings[0][1].handed_on().words
        return Packets(guard, frame, words | self._parsed[guard, frame])

    def value(self, packets: Packets, place: Place) -> Number:
        """Returns the term that a field of WORK has for these packets."""
        state = State(packets.guard, packets.words, packets.frame, {})
        return Evaluator(self.algebra, self.memory, None, []).value(state, place)

    def explained(self, number: Number, among: Truth, wanted: Collection[int]) -> set[int]:
        """Returns those `wanted` values that an Explain's number takes for some of the packets."""
        if number in self.lists.rankings:
            return set(self.lists.rankings[number].met(among, wanted))
        values = self.algebra.values(number)
        return {each for where, each in values if each in wanted and (where & among).satisfiable()}
