"""What all runs of one analysis share: the terms made so far, and the budget of steps."""

from functools import lru_cache

from flowsig.symbolic.bdd import Bdd, Truth, Undecided
from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.first_match import RuleLists
from flowsig.symbolic.memory import Memory
from flowsig.symbolic.sets import Memberships


class Workspace:
    def __init__(self, max_steps: int, max_nodes: int) -> None:
        self.algebra = Algebra(Bdd(max_nodes))
        self.memory = Memory(self.algebra)
        self.max_steps, self._steps = max_steps, 0
        self.nodes_in = lru_cache(4)(Truth.node_count)
        self.memberships = Memberships(self.algebra)
        self.lists = RuleLists(self.algebra)

    @property
    def steps(self) -> int:
        """The steps spent so far. Each new term or condition counts as one too."""
        return self._steps + self.lists.steps + self.algebra.size()

    def spend(self, steps: int) -> None:
        """Raises Undecided once the budget is used up."""
        self._steps += steps
        if self.steps > self.max_steps:
            raise Undecided(f"it needs more than the budget of {self.max_steps:,} steps")
