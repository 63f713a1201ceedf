"""The paths of a run. They part at a condition, and are merged again where they meet."""

import heapq
from functools import partial

from flowsig.compiler.ir.statements import Label
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import Code
from flowsig.symbolic.state import Evaluator, State
from flowsig.symbolic.tables import Contents, Log
from flowsig.symbolic.terms import Number, bounds
from flowsig.symbolic.workspace import Workspace

_MAX_NODES_A_CASE, _NODES_A_STEP = 600, 20


class Paths(Evaluator):
    """Keeps the states that wait at labels, and hands them out in the order of the code."""

    def __init__(
        self, workspace: Workspace, code: Code, contents: Contents | None, log: Log
    ) -> None:
        super().__init__(workspace.algebra, workspace.memory, contents, list(log))
        self._workspace, self._code = workspace, code
        self._waiting: dict[int, list[State]] = {}
        self._positions: list[int] = []
        self._max_nodes = _MAX_NODES_A_CASE

    def _send(self, state: State, label: Label) -> None:
        self._wait(state, self._code.positions[label])

    def _wait(self, state: State, position: int) -> None:
        if position not in self._waiting:
            self._waiting[position] = [state]
            heapq.heappush(self._positions, position)
        else:
            self._join(self._waiting[position], state, range(self._code.unused_at(position) // 8))

    def _join(self, states: list[State], state: State, dead: range) -> None:
        frame = state.frame
        for other in states:
            if (other.frame.tail, other.frame.shift) == (frame.tail, frame.shift):
                choose = partial(self._either, other.guard, state.guard)
                self.memory.merge(other.words, state.words, choose, dead)
                other.frame = self.memory.merged(other.frame, frame, choose)
                other.guard |= state.guard
                if other.rows is not state.rows:
                    other.rows = {k: v for k, v in other.rows.items() if state.rows.get(k) == v}
                return
        states.append(state)

    def _either(self, where: Truth, there: Truth, one: Number, other: Number) -> Number:
        """Merges two paths' values. If their conditions are too large, it keeps only a range."""
        nodes = self._workspace.nodes_in(there)
        if nodes > _NODES_A_STEP:
            self._workspace.spend(nodes // _NODES_A_STEP)
        if nodes <= self._max_nodes:
            return self.algebra.either((there, other), (where, one))
        lows, highs = zip(bounds(one), bounds(other), strict=True)
        return self.algebra.unknown(max(highs), min(lows))

    def _jump(self, state: State, condition: Truth | bool, label: Label) -> bool:
        """Sends the packets that meet the condition to the label. Returns True if none is left."""
        if condition is False:
            return False
        if condition is not True:
            taken = state.guard & condition
            if not taken.satisfiable():
                return False
            if taken != state.guard:
                self._send(state.copy(taken), label)
                state.guard = condition.imp_strict(state.guard)
                return False
        self._send(state, label)
        return True
