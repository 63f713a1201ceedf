"""Runs a PM's code on a set of packets, statement by statement."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.statements import Listing, Point
from flowsig.compiler.ir.types import U64, Array
from flowsig.compiler.ir.values import ALWAYS, Place
from flowsig.pm.classify.terms import WIDE_KEY
from flowsig.pm.classify.tuple_space import RuleIndex
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import WORK, Code, Ending
from flowsig.symbolic.loops import Loops
from flowsig.symbolic.memory import Frame, Words
from flowsig.symbolic.sets import Sets
from flowsig.symbolic.state import WORK_AT, State
from flowsig.symbolic.tables import IS_THERE, Contents, Log, RowField, TableRow, Written
from flowsig.symbolic.terms import Number, ones
from flowsig.symbolic.workspace import Workspace

_NODES_A_RULE, _STEPS_BETWEEN_COUNTS = 400, 200
_GROWTH_BY_A_SET = 8
_PACKET_WORDS = range(WORK_AT // 8, (WORK_AT + WORK.packet.type_.size + 7) // 8)
_VARIABLES = range(WORK_AT // 8)


class Packets(NamedTuple):
    """A set of packets between two runs of code: its condition, its frame and its variables."""

    guard: Truth
    frame: Frame
    words: Words

    def handed_on(self) -> Packets:
        """Returns the packets as the next PM gets them, with only the parsed headers kept."""
        return self._replace(words=_of_packet(self.words))


_Parse = Callable[[Packets], Packets]


class Outcome(NamedTuple):
    """All that one run found: how the packets ended, and which copies go on elsewhere."""

    endings: list[tuple[Ending, Packets]]
    forks: list[tuple[Point, Packets]]
    explained: list[tuple[Truth, Listing, Number]]
    log: Log
    reads: tuple[tuple[int, int], ...] | None
    """The address and size of each part of the parsed packet on which the outcome depends. It is
    None if the code also reads the frame or state, or changes anything."""


class Run(Loops):
    """One run of one PM's code.

    Each statement has a method, which returns True if the state does not go on to the next
    statement.
    """

    def __init__(
        self,
        workspace: Workspace,
        code: Code,
        contents: Contents | None,
        log: Log,
        parse: _Parse,
        sets: Sets = None,
    ) -> None:
        super().__init__(workspace, code, contents, log)
        self._parse, self._sets = parse, sets
        self._ended: dict[int, list[State]] = {}
        self._forks: list[tuple[Point, Packets]] = []
        self._explained: list[tuple[Truth, Listing, Number]] = []

    def run(self, start: Point, packets: Packets) -> Outcome:
        self._max_nodes += packets.guard.node_count()
        statements, waiting, methods = self._code.statements, self._waiting, _METHODS
        self._send(State(packets.guard, packets.words.copy(), packets.frame, {}), start)
        steps = 0
        while self._positions:
            position = first = heapq.heappop(self._positions)
            states = waiting.pop(position)
            if self._summed_up:
                self._leave_loop(statements[position], states)
            state = states.pop()
            if states:
                waiting[position] = states
                heapq.heappush(self._positions, position)
            while True:
                position += 1
                statement = statements[position]
                if type(statement) is not s.Mark:
                    if methods[type(statement)](self, state, statement):
                        break
                elif self._summed_up or (self._positions and self._positions[0] <= position):
                    self._wait(state, position)
                    break
            steps += position - first
            if steps > _STEPS_BETWEEN_COUNTS:
                self._workspace.spend(steps)
                steps = 0
        self._workspace.spend(steps)
        endings = [
            (self._code.endings[verdict], Packets(state.guard, state.frame, state.words))
            for verdict, states in self._ended.items()
            for state in states
        ]
        is_pure = self.is_pure and not self.log and not self._forks
        reads = tuple(self.reads) if is_pure else None
        return Outcome(endings, self._forks, self._explained, tuple(self.log), reads)

    def _assign(self, state: State, statement: s.Assign) -> None:
        target, value = statement.target, statement.value
        if state.rows and self.is_forgotten(state, target):
            return
        if type(value) is Place and value.type_ == target.type_:
            size = target.type_.size
            self.put(state, target, 0, size, self.raw(state, value, 0, size))
        else:
            self.assign(state, target, self.value(state, value))

    def _branch(self, state: State, statement: s.Branch) -> bool:
        holds = statement.condition is ALWAYS or self.holds(state, statement.condition)
        return self._jump(state, holds, statement.label)

    def _return(self, state: State, statement: s.Return) -> bool:
        assert isinstance(statement.verdict, int)
        state.words = _of_packet(state.words)
        self._join(self._ended.setdefault(statement.verdict, []), state, _VARIABLES)
        return True

    def _fetch_add(self, state: State, statement: s.FetchAdd) -> None:
        old, amount = self.value(state, statement.target), self.value(state, statement.amount)
        self.assign(state, statement.target, self.algebra.apply("+", old, amount))
        self.assign(state, statement.before, old)

    def _exchange(self, state: State, statement: s.Exchange) -> None:
        algebra, old = self.algebra, self.value(state, statement.target)
        is_expected = algebra.equal(old, self.value(state, statement.expected))
        new = algebra.choose(is_expected, self.value(state, statement.new), old)
        self.assign(state, statement.target, algebra.narrow(new, state.guard))
        self.assign(state, statement.before, old)

    def _transfer(self, state: State, statement: s.Read | s.Write) -> bool:
        start, count = self._access.span(state, statement)
        if self._jump(state, ~self._access.fits(state, start, count), statement.short):
            return True
        if isinstance(statement, s.Read):
            self._access.read(state, statement, start, count)
        else:
            self._access.write(state, statement, start, count)
        return False

    def _adjust_checksum(self, state: State, statement: s.AdjustChecksum) -> None:
        self._access.adjust_checksum(state, statement)

    def _resize(self, state: State, statement: s.Resize) -> bool:
        length = self.algebra.apply("+", state.frame.length, statement.change % 2**64)
        if self._jump(state, ~self._access.may_be(length), statement.failed):
            return True
        self._access.resize(state, statement.change, length)
        return False

    def _set_length(self, state: State, statement: s.SetLength) -> bool:
        length = self.value(state, statement.length)
        if self._jump(state, ~self._access.may_be(length), statement.failed):
            return True
        self._access.set_length(state, self.algebra.wrap(length, 32))
        return False

    def _is_there(self, state: State, row: TableRow) -> Truth:
        if row.table.is_array:
            return self.algebra.compare("<", row.key[0], row.table.capacity)
        assert self.contents
        flag = self.contents.load(RowField(row, IS_THERE, 1), self.log, state.guard)
        return self.algebra.equal(flag, 1)

    def _lookup(self, state: State, statement: s.Lookup) -> bool:
        row = TableRow(statement.table, self.words(state, statement.key))
        if self._jump(state, ~self._is_there(state, row), statement.missing):
            return True
        state.rows = {**state.rows, statement.row: row}
        if self.contents and not isinstance(row.key[0], int):
            self._max_nodes += self.contents.count(row.table) * _NODES_A_RULE
        return False

    def _update(self, state: State, statement: s.Update) -> bool:
        """Writes a row. The analysis assumes that a table is never full."""
        row = TableRow(statement.table, self.words(state, statement.key))
        is_refused: Truth | bool = statement.only_new
        if statement.only_new != row.table.is_array:
            is_there = self._is_there(state, row)
            is_refused = is_there if statement.only_new else ~is_there
        if self._jump(state, is_refused, statement.full):
            return True
        self.log.append(Written(state.guard, RowField(row, IS_THERE, 1), 1))
        size = row.table.value.size
        for at, word in zip(range(0, size, 8), self.words(state, statement.value), strict=True):
            self.log.append(Written(state.guard, RowField(row, at, min(size - at, 8)), word))
        return False

    def _delete(self, state: State, statement: s.Delete) -> None:
        row = TableRow(statement.table, self.words(state, statement.key))
        self.log.append(Written(state.guard, RowField(row, IS_THERE, 1), 0))

    def _explain(self, state: State, statement: s.Explain) -> None:
        number = self.value(state, statement.number)
        self._explained.append((state.guard, statement.listing, number))

    def _first_match(self, state: State, statement: s.FirstMatch) -> bool:
        index = statement.index
        assert isinstance(index, RuleIndex)
        used = statement.words.view(Array(U64, WIDE_KEY + len(index.graph.fields)))
        words = self.words(state, used)
        result = self._workspace.lists.first_match(index, words, state.guard)
        self._workspace.spend(0)
        self.assign(state, statement.result, result)
        self._max_nodes += index.capacity * _NODES_A_RULE
        return self._jump(state, True, statement.done)

    def _in_set(self, state: State, statement: s.InSet) -> None:
        family, *numbers = (self.value(state, e) for e in (statement.family, *statement.numbers))
        found = self._workspace.memberships.of(self._sets, statement.name, family, numbers)
        self.assign(state, statement.result, self.algebra.cases([(found, 1), (~found, 0)]))
        self._max_nodes += _GROWTH_BY_A_SET * self._workspace.nodes_in(found)

    def _assume(self, state: State, statement: s.Assume) -> bool:
        return self._jump(state, True, statement.done)

    def _draw(self, state: State, statement: s.Draw) -> None:
        self.is_pure = False
        self.assign(state, statement.target, self.algebra.unknown(ones(32)))

    def _fork(self, state: State, statement: s.Fork) -> None:
        packets = _packets(state)
        self._forks.append((statement.point, self._parse(packets) if statement.parses else packets))


def _of_packet(words: Words) -> Words:
    return dict(zip(_PACKET_WORDS, map(words.get, _PACKET_WORDS, repeat(0)), strict=False))


def _packets(state: State) -> Packets:
    words = {at: word for at, word in state.words.items() if at not in _VARIABLES}
    return Packets(state.guard, state.frame, words)


_METHODS: dict[type[s.Statement], Callable[[Run, State, Any], bool | None]] = {
    s.Assign: Run._assign,
    s.Branch: Run._branch,
    s.Return: Run._return,
    s.FetchAdd: Run._fetch_add,
    s.Exchange: Run._exchange,
    s.Repeat: Run._repeat,
    s.Iterate: Run._iterate,
    s.Iterated: Run._iterated,
    s.Read: Run._transfer,
    s.Write: Run._transfer,
    s.AdjustChecksum: Run._adjust_checksum,
    s.Resize: Run._resize,
    s.SetLength: Run._set_length,
    s.Lookup: Run._lookup,
    s.Update: Run._update,
    s.Delete: Run._delete,
    s.Explain: Run._explain,
    s.FirstMatch: Run._first_match,
    s.InSet: Run._in_set,
    s.Assume: Run._assume,
    s.Draw: Run._draw,
    s.Fork: Run._fork,
}
