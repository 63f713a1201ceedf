"""The interpreter: runs IR on bytes, with no privileges. It is the oracle for the eBPF back end."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from flowsig.bpf.asm import MAX_TAIL_CALLS, STACK_BYTES
from flowsig.compiler.headers import ETHERNET_SIZE
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.statements import Label, Statement
from flowsig.compiler.ir.types import Table, TableKind
from flowsig.compiler.ir.values import (
    CONTEXT,
    PACKET_LENGTH,
    SEGMENT_SIZE,
    STACK,
    Area,
    Arithmetic,
    Comparison,
    Condition,
    Junction,
    Negation,
    Operand,
    Place,
    Row,
)

_WORD = 2**64
OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: left // right if right else 0,
    "%": lambda left, right: left % right if right else left,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda left, right: left << right % 64,
    ">>": lambda left, right: left >> right % 64,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Interpreter:
    """Runs programs in Python. It holds their tables, which last from one packet to the next."""

    def __init__(self) -> None:
        self.rows: defaultdict[str, dict[bytes, bytearray]] = defaultdict(dict)
        self.programs: dict[tuple[str, int], Sequence[Statement]] = {}
        self.clock = 0
        self._packet = bytearray()
        self._marks: dict[int, tuple[Sequence[Statement], dict[Label, int]]] = {}
        self._memory: dict[Area | Row, bytearray] = {}

    def run(self, program: Sequence[Statement], frame: bytes) -> tuple[int, bytes]:
        """Runs a program on a frame.

        Returns the verdict, as a signed 32-bit number, and the frame.
        """
        self._begin(frame)
        verdict = self._run(program, MAX_TAIL_CALLS)
        return (verdict + 2**31) % 2**32 - 2**31, bytes(self._packet)

    def _begin(self, frame: bytes) -> None:
        self._packet = bytearray(frame)
        context = bytearray(SEGMENT_SIZE.offset_ + SEGMENT_SIZE.type_.size)
        self._memory = {CONTEXT: context}
        self._store(PACKET_LENGTH, len(frame))

    def _run(self, program: Sequence[Statement], handovers_left: int, position: int = 0) -> int:
        self._memory[STACK] = bytearray(STACK_BYTES)
        if id(program) not in self._marks:
            found = {each.label: at for at, each in enumerate(program) if isinstance(each, s.Mark)}
            self._marks[id(program)] = program, found
        marks = self._marks[id(program)][1]
        while True:
            statement = program[position]
            position += 1
            if isinstance(statement, s.Return):
                return self._value(statement.verdict)
            if isinstance(statement, s.Handover):
                successor = self.programs.get((statement.table.name, self._value(statement.index)))
                if successor is not None and handovers_left:
                    return self._run(successor, handovers_left - 1)
            elif label := self._execute(statement):
                position = marks[label]

    def _execute(self, statement: Statement) -> Label | None:
        match statement:
            case s.Mark():
                pass
            case s.Assign(target, value):
                self._store(target, self._value(value))
            case s.Branch(condition, label):
                return label if self._holds(condition) else None
            case s.Repeat(counter, bound, label):
                self._store(counter, self._value(counter) + 1)
                return label if self._value(counter) < bound else None
            case s.Iterate(index, rounds):
                self._store(index, 0)
                return None if self._value(rounds) else statement.stop
            case s.Iterated(opening, again):
                self._store(opening.index, self._value(opening.index) + 1)
                return again if self._value(opening.index) < self._value(opening.count) else None
            case s.Exchange(target, expected, new, before):
                old = self._value(target)
                if old == self._value(expected):
                    self._store(target, self._value(new))
                self._store(before, old)
            case s.Resize(change, failed):
                if not self._may_be(len(self._packet) + change):
                    return failed
                self._packet[ETHERNET_SIZE : ETHERNET_SIZE - min(change, 0)] = bytes(max(change, 0))
                self._store(PACKET_LENGTH, len(self._packet))
            case s.SetLength(length, failed):
                size = self._value(length)
                if not self._may_be(size):
                    return failed
                self._packet[:] = self._packet[:size].ljust(size, b"\0")
                self._store(PACKET_LENGTH, size)
            case s.FetchAdd(target, amount, before):
                old = self._value(target)
                self._store(target, old + self._value(amount))
                self._store(before, old)
            case s.Clock(target):
                self._store(target, self.clock)
            case s.Read(place, offset, length, short) | s.Write(place, offset, length, short):
                start = self._value(offset) % 2**32
                count = min(self._value(length), place.type_.size)
                if not count or start + count > len(self._packet):
                    return short
                if isinstance(statement, s.Read):
                    self._bytes(place)[:count] = self._packet[start : start + count]
                else:
                    self._packet[start : start + count] = self._bytes(place)[:count]
            case s.AdjustChecksum(offset, old_bytes, new_bytes):
                self._adjust_checksum(self._value(offset), old_bytes, new_bytes)
            case s.Lookup(table, key, row, missing):
                found = self.find(table, bytes(self._bytes(key)))
                if found is None:
                    return missing
                self._memory[row] = found
            case s.Update(table, key, value, full, only_new):
                name = bytes(self._bytes(key))
                if only_new and (table.is_array or name in self.rows[table.name]):
                    return full
                return None if self.insert(table, name, bytearray(self._bytes(value))) else full
            case s.Delete(table, key):
                self.rows[table.name].pop(bytes(self._bytes(key)), None)
            case _:
                raise TypeError(f"only the kernel can run {statement!r}")
        return None

    def _may_be(self, length: int) -> bool:
        return ETHERNET_SIZE <= length <= s.MAX_FRAME_BYTES

    def _adjust_checksum(self, at: int, old: Place, new: Place) -> None:
        if at + 2 <= len(self._packet):
            total = 0xFFFF - int.from_bytes(self._packet[at : at + 2])
            total += int.from_bytes(self._bytes(new)) - int.from_bytes(self._bytes(old))
            self._packet[at : at + 2] = (-total % 0xFFFF).to_bytes(2)

    def find(self, table: Table, key: bytes) -> bytearray | None:
        rows = self.rows[table.name]
        if table.is_array:
            if int.from_bytes(key, "little") >= table.capacity:
                return None
            return rows.setdefault(key, bytearray(table.value.size))
        if table.kind is TableKind.LPM_TRIE:
            covering = [each for each in rows if _covers(each, key)]
            return rows[max(covering, key=_prefix_length)] if covering else None
        if table.kind is TableKind.LRU_HASH and key in rows:
            rows[key] = rows.pop(key)
        return rows.get(key)

    def insert(self, table: Table, key: bytes, value: bytearray) -> bool:
        rows = self.rows[table.name]
        self.find(table, key)
        if key not in rows:
            if len(rows) >= table.capacity and table.kind is TableKind.LRU_HASH:
                del rows[next(iter(rows))]
            if len(rows) >= table.capacity or table.is_array:
                return False
        rows[key] = value
        return True

    def _bytes(self, place: Place) -> memoryview:
        start = place.offset_
        if place.index_ is not None:
            index, array = place.index_
            start += self._value(index) % array.count * array.item.size
        return memoryview(self._memory[place.root_])[start : start + place.type_.size]

    def _store(self, place: Place, value: int) -> None:
        size = place.type_.size
        self._bytes(place)[:] = (value % 256**size).to_bytes(size, _byte_order(place))

    def _value(self, value: Operand) -> int:
        if isinstance(value, Place):
            return int.from_bytes(self._bytes(value), _byte_order(value))
        if isinstance(value, Arithmetic):
            return self._apply(value) % _WORD
        if isinstance(value, int):
            return value % _WORD
        raise TypeError(f"{value!r} has no value")

    def _apply(self, node: Arithmetic | Comparison) -> int:
        return OPERATORS[node.operator](self._value(node.left), self._value(node.right))

    def _holds(self, condition: Condition) -> bool:
        if isinstance(condition, Comparison):
            return bool(self._apply(condition))
        if isinstance(condition, Negation):
            return not self._holds(condition.part)
        if isinstance(condition, Junction):
            return (all if condition.needs_all else any)(map(self._holds, condition.parts))
        raise TypeError(f"{condition!r} is no condition")


def _byte_order(place: Place) -> Literal["big", "little"]:
    return "big" if place.integer().big_endian else "little"


def _prefix_length(key: bytes) -> int:
    return int.from_bytes(key[:4], "little")


def _covers(prefix: bytes, key: bytes) -> bool:
    bits = _prefix_length(prefix)
    differing = int.from_bytes(prefix[4:]) ^ int.from_bytes(key[4:])
    return bits <= _prefix_length(key) and differing >> (8 * len(key[4:]) - bits) == 0
