"""Which packets match patterns, by the code that matches them in a PM."""

from collections.abc import Collection, Sequence

from flowsig.compiler.ir.statements import Listing
from flowsig.pattern import Pattern
from flowsig.pm.classify.ruleset import RuleSet
from flowsig.pm.module import Arrival, Context, Module
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import Exit, Passage, code_of
from flowsig.symbolic.machine import Machine, Packets
from flowsig.symbolic.sets import Sets


class Matcher(Module):
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._rules = RuleSet("patterns", patterns, [*[1] * len(patterns), 0])
        self._code = code_of(self, [Passage(0, False, (1,))])

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        found = self._rules.first_match(ctx)
        ctx.b.explain(lambda: Listing("", (), ()), found.rule)
        with ctx.b.when(found.outcome == 0):
            ctx.drop("unmatched")

    def first_matches(
        self, machine: Machine, packets: Packets, numbers: Collection[int]
    ) -> set[int]:
        """Returns those of the numbers whose pattern is the first match of some packet."""
        ((guard, _, number),) = machine.run(self._code, self._code.starts[0], packets).explained
        return machine.explained(number, guard, numbers)

    def matches(self, machine: Machine, packets: Packets, sets: Sets = None) -> Truth:
        """Returns the condition that a packet matches any of the patterns."""
        outcome = machine.run(self._code, self._code.starts[0], packets, sets=sets)
        leaving = (each.guard for ending, each in outcome.endings if ending.exit is Exit.LEFT)
        return machine.algebra.bdd.union(leaving)
