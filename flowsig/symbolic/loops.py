"""Runs loops. A short loop is unrolled, and one round of a long loop stands for all its rounds."""

from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.values import Place
from flowsig.symbolic.bdd import Undecided
from flowsig.symbolic.context import Code
from flowsig.symbolic.frame_access import FrameAccess
from flowsig.symbolic.paths import Paths
from flowsig.symbolic.state import State, is_in_table
from flowsig.symbolic.tables import Contents, Log, RowField, TableRow, Written
from flowsig.symbolic.terms import bounds
from flowsig.symbolic.workspace import Workspace

_MAX_ROUNDS, _MAX_OPEN_ROUNDS = 48, 4
"""How many rounds are unrolled, if the loop's count is known, and if it is not."""
_TARGETS = ("target", "before", "index", "counter", "result")


class Loops(Paths):
    def __init__(
        self, workspace: Workspace, code: Code, contents: Contents | None, log: Log
    ) -> None:
        super().__init__(workspace, code, contents, log)
        self._access = FrameAccess(self)
        self._summed_up: dict[s.Iterate, bool] = {}
        """The loops that are now in the round that stands for all the rest. The value is True for
        the one that began to record writes to the frame."""

    def _repeat(self, state: State, statement: s.Repeat) -> bool:
        rounds = self.algebra.apply("+", self.value(state, statement.counter), 1)
        self.assign(state, statement.counter, rounds)
        goes_on = self.algebra.compare("<", rounds, statement.bound)
        return self._jump(state, goes_on, statement.label)

    def _iterate(self, state: State, statement: s.Iterate) -> bool:
        self.assign(state, statement.index, 0)
        count = self.value(state, statement.count)
        if self._jump(state, self.algebra.equal(count, 0), statement.stop):
            return True
        is_long = self.algebra.compare(">", count, _MAX_OPEN_ROUNDS) & state.guard
        if statement in self._summed_up or (not isinstance(count, int) and is_long.satisfiable()):
            self._sum_up(state, statement)
        return False

    def _iterated(self, state: State, statement: s.Iterated) -> bool:
        opening = statement.opening
        if opening in self._summed_up:
            return False
        index = self.algebra.apply("+", self.value(state, opening.index), 1)
        self.assign(state, opening.index, index)
        is_over = self.algebra.compare(">=", index, self.value(state, opening.count))
        if not self._jump(state, is_over, opening.stop):
            if not isinstance(index, int) or index >= _MAX_ROUNDS:
                self._sum_up(state, opening)
            self._send(state, statement.again)
        return True

    def _sum_up(self, state: State, loop: s.Iterate) -> None:
        """Forgets all that the loop can change, so that its next round stands for any round."""
        statements, end = self._code.statements, self._code.positions[loop.stop]
        closing = statements[end - 1]
        assert isinstance(closing, s.Iterated)
        body = range(self._code.positions[closing.again], end)
        if loop not in self._summed_up and any(each in body for each in self._waiting):
            raise Undecided("frames of two layouts are in one long loop")
        tables = {row: found.table for row, found in state.rows.items()}
        writes = False
        for each in statements[body.start : end]:
            if isinstance(each, s.Resize | s.SetLength):
                raise Undecided("a long loop changes the packet's length")
            writes |= isinstance(each, s.Write | s.AdjustChecksum)
            changed = [each.table] if isinstance(each, s.Update | s.Delete) else []
            if isinstance(each, s.Lookup):
                tables[each.row] = each.table
            for place in (getattr(each, name, None) for name in _TARGETS):
                if not isinstance(place, Place):
                    continue
                if is_in_table(place):
                    changed.append(tables[place.root_])
                else:
                    self.spoil(state, place)
            for table in changed:
                self.log.append(Written(state.guard, RowField(TableRow(table, ()), 0, 0), None))
        most = self.value(state, loop.count)
        self.assign(state, loop.index, self.algebra.unknown(min(bounds(most)[1], 2**32) - 1))
        is_first_to_write = writes and self._access.changed is None
        self._summed_up[loop] = is_first_to_write or self._summed_up.get(loop, False)
        if is_first_to_write:
            self._access.changed = []

    def _leave_loop(self, mark: s.Statement, states: list[State]) -> None:
        for loop in [each for each in self._summed_up if each.stop is getattr(mark, "label", None)]:
            if self._summed_up.pop(loop):
                for state in states:
                    for start, end in set(self._access.changed or ()):
                        state.frame = self.memory.spoiled(state.frame, start, end)
                self._access.changed = None
