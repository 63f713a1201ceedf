"""Generates eBPF instructions for the tc hook from IR statements."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from flowsig.bpf.asm import (
    FP,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    STACK_BYTES,
    Alu,
    Assembler,
    BudgetError,
    Code,
    Helper,
    Jump,
    fits_immediate,
)
from flowsig.bpf.maps import MapSpec, MapType
from flowsig.compiler.ebpf import resize
from flowsig.compiler.ebpf.operators import ALU, JUMP_IF_FALSE_AND_IF_TRUE
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.statements import Label, Pointer, Statement
from flowsig.compiler.ir.types import PAGE_ROWS, U8, U64, Array, Int, Table, TableKind
from flowsig.compiler.ir.values import (
    CONTEXT,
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
    words,
)

NOT_TAKEN = -1
"""TC_ACT_UNSPEC: the next filter, and then the host, get the packet."""
DROPPED = 2

CONTEXT_REGISTER = R6
_ROWS: tuple[int, ...] = (R7, R8, R9)
# A value is worked out in one of these, and may spoil those after it.
_NEXT = {R1: R2, R2: R3, R3: R4, R4: R5, R5: R0}
_MAX_INLINE, _FARTHEST_INLINE = 40, 4096
_RECOMPUTE_CSUM = 1
_PSEUDO_HEADER = 1 << 4

_MAP_TYPES = {
    TableKind.HASH: MapType.HASH,
    TableKind.LRU_HASH: MapType.LRU_HASH,
    TableKind.LPM_TRIE: MapType.LPM_TRIE,
    TableKind.ARRAY: MapType.ARRAY,
    TableKind.PER_CPU_ARRAY: MapType.PERCPU_ARRAY,
    TableKind.PER_CPU_HASH: MapType.PERCPU_HASH,
    TableKind.PROGRAMS: MapType.PROG_ARRAY,
}


def map_spec(table: Table) -> MapSpec:
    """Returns what the kernel needs to create the BPF map for a table."""
    if table.kind is TableKind.PER_CPU_PAGES:
        page = MapSpec(table.name, MapType.PERCPU_ARRAY, 4, table.value.size, PAGE_ROWS)
        return MapSpec(table.name, MapType.ARRAY_OF_MAPS, 4, 4, table.capacity // PAGE_ROWS, page)
    sizes = (table.key.size, table.value.size, table.capacity)
    return MapSpec(table.name, _MAP_TYPES[table.kind], *sizes)


def generate(statements: Iterable[Statement]) -> Code:
    """Compiles statements to a tc program, whose maps are linked when it is loaded."""
    return Generator().generate(statements)


def next_register(register: int) -> int:
    if register not in _NEXT:
        raise BudgetError("an expression is nested too deeply for eBPF's registers")
    return _NEXT[register]


class _Call(NamedTuple):
    """A callback that is being written."""

    caller: Assembler
    own_below: int
    """The variables below this offset last for one round."""
    written: set[tuple[int, int]]
    """The offset and size of each variable that it changes."""


class Generator:
    """Translates statements to instructions, one method for each kind. XDP has a subclass."""

    data, data_end = 76, 80
    load_bytes, store_bytes = Helper.SKB_LOAD_BYTES, Helper.SKB_STORE_BYTES

    def __init__(self) -> None:
        self.asm = self._main = Assembler()
        self.asm.touch_stack()
        self.asm.alu(Alu.MOV, CONTEXT_REGISTER, R1)
        self._calls: list[_Call] = []
        self._compared: Operand | None = None
        """What R1 still holds from the last comparison of this statement."""
        # A callback has a stack of its own, and gives up a row's register to reach the program's.
        self._stack, self._rows = FP, _ROWS

    def generate(self, statements: Iterable[Statement]) -> Code:
        for statement in statements:
            self.statement(statement)
        return self.asm.assemble()

    def statement(self, statement: Statement) -> None:
        asm, self._compared = self.asm, None
        match statement:
            case s.Mark(label):
                if isinstance(label, s.Seldom):
                    asm.begin_seldom()
                elif isinstance(label, s.Usual):
                    asm.end_seldom()
                asm.label(label)
            case s.Branch():
                self._branch(statement.condition, True, statement.label)
            case s.Assign():
                self._assign(statement.target, statement.value)
            case s.Lookup():
                self._look_up(statement)
            case s.Advance(row, offset):
                register = self._row(row, R0)
                asm.alu_immediate(Alu.ADD, register, offset)
                self._keep_row(row, register)
            case s.Handover(table, index):
                asm.alu(Alu.MOV, R1, CONTEXT_REGISTER)
                asm.map(R2, table.name)
                self._value(index, R3)
                asm.call(Helper.TAIL_CALL)
            case s.Return(verdict):
                self._value(verdict, R1)
                asm.alu(Alu.MOV, R0, R1)
                asm.exit()
            case s.Update(table, key, value, full, only_new):
                self._table_call(Helper.MAP_UPDATE_ELEM, table, key, Pointer(value), int(only_new))
                asm.jump_immediate(Jump.NE, R0, 0, full)
            case s.Delete(table, key):
                self._table_call(Helper.MAP_DELETE_ELEM, table, key)
            case s.Read(place, offset, length, short):
                self._note_write(place)
                if place.root_ is STACK:
                    self._main.deepen_stack(place.offset_ - STACK_BYTES)
                with self._unless_in_place(statement):
                    self._packet_arguments(place, offset, length, short)
                    asm.call(self.load_bytes)
                    asm.jump_immediate(Jump.NE, R0, 0, short)
            case s.Write(place, offset, length, short, balanced):
                with self._unless_in_place(statement) if balanced else nullcontext():
                    self._packet_arguments(place, offset, length, short)
                    # Some NICs give the sum of all bytes, which must stay right.
                    asm.constant(R5, 0 if balanced else _RECOMPUTE_CSUM)
                    asm.call(self.store_bytes)
                    asm.jump_immediate(Jump.NE, R0, 0, short)
            case s.AdjustChecksum():
                self._adjust_checksum(statement)
            case s.Repeat(counter, bound, label):
                self._assign(counter, counter + 1)
                asm.jump_immediate(Jump.LT, R1, bound, label)
                asm.repeats(label, bound)
            case s.Iterate():
                self._open_callback(statement)
            case s.Iterated(opening):
                self._close_callback(opening)
            case s.Resize() | s.SetLength():
                for each in resize.in_tc(statement):
                    self.statement(each)
            case s.Exchange(target, expected, new, before):
                self._value(new, R1)
                address = self._address(target, R2)
                self._value(expected, R0)
                asm.compare_exchange(target.type_.size, *address, R1)
                self._store(before, R0, R1)
            case s.FetchAdd(target, amount, before):
                self._value(amount, R1)
                asm.fetch_add(target.type_.size, *self._address(target, R2), R1)
                self._store(before, R1, R2)
            case s.Clock(target, coarse):
                asm.call(Helper.KTIME_GET_COARSE_NS if coarse else Helper.KTIME_GET_NS)
                self._store(target, R0, R1)
            case s.KernelCall(helper, arguments, result):
                self._arguments(R1, *arguments)
                asm.call(helper)
                if result is not None:
                    self._store(result, R0, R1)
            case _:
                raise TypeError(f"{statement!r} has no eBPF")

    def _look_up(self, lookup: s.Lookup) -> None:
        asm, table, key = self.asm, lookup.table, lookup.key
        if lookup.is_first and table.kind is TableKind.ARRAY and table.capacity == 1:
            asm.map(R0, table.name, is_row=True)
        elif table.kind is TableKind.PER_CPU_PAGES:
            self._table_call(Helper.MAP_LOOKUP_ELEM, table, key.page)
            asm.jump_immediate(Jump.EQ, R0, 0, lookup.missing)
            asm.alu(Alu.MOV, R1, R0)
            self._arguments(R2, Pointer(key.row))
            asm.call(Helper.MAP_LOOKUP_ELEM)
            asm.jump_immediate(Jump.EQ, R0, 0, lookup.missing)
        else:
            self._table_call(Helper.MAP_LOOKUP_ELEM, table, key)
            asm.jump_immediate(Jump.EQ, R0, 0, lookup.missing)
        self._keep_row(lookup.row, R0)

    def _adjust_checksum(self, change: s.AdjustChecksum) -> None:
        by_kernel, done, raw = Label(), Label(), Int(change.old.type_.size)
        if change.is_finished is not None:
            self._branch(change.is_finished, False, by_kernel)
            self._adjust_in_place(change, by_kernel)
            self.asm.goto(done)
            self.asm.label(by_kernel)
        flags = raw.size | _PSEUDO_HEADER * change.in_pseudo_header
        old, new = change.old.view(raw), change.new.view(raw)
        self._arguments(R1, CONTEXT, change.offset, old, new, flags)
        self.asm.call(Helper.L4_CSUM_REPLACE)
        self.asm.label(done)

    def _adjust_in_place(self, change: s.AdjustChecksum, absent: Label) -> None:
        """Updates a checksum incrementally (RFC 1624), in the machine's byte order."""
        asm, raw = self.asm, Int(change.old.type_.size)
        self._point_at(change.offset, 2, absent)
        # The 0xFFFF keeps the sum from being zero, as it never is in the kernel's own.
        added = (change.old.view(raw) ^ 256**raw.size - 1) + change.new.view(raw) + 0xFFFF
        self._value(added, R2)
        asm.load(2, R3, R1, 0)
        asm.alu_immediate(Alu.XOR, R3, 0xFFFF)
        asm.alu(Alu.ADD, R2, R3)
        for _ in range(3):
            asm.alu(Alu.MOV, R4, R2)
            asm.alu_immediate(Alu.RSH, R4, 16)
            asm.alu_immediate(Alu.AND, R2, 0xFFFF)
            asm.alu(Alu.ADD, R2, R4)
        asm.alu_immediate(Alu.XOR, R2, 0xFFFF)
        asm.store(2, R1, 0, R2)

    def _open_callback(self, opening: s.Iterate) -> None:
        callback = Assembler()
        self._calls.append(_Call(self.asm, opening.index.offset_ + U64.size, set()))
        self.asm, self._rows, self._stack = callback, _ROWS[:-1], _ROWS[-1]
        callback.alu(Alu.MOV, self._stack, R2)
        # Only the index's low half is sure to be passed.
        callback.alu_immediate(Alu.LSH, R1, 32)
        callback.alu_immediate(Alu.RSH, R1, 32)
        self._store(opening.index, R1, R2)
        callback.load(8, CONTEXT_REGISTER, self._stack, opening.context.offset_ - STACK_BYTES)
        for row, register in zip(opening.rows, self._rows, strict=False):
            callback.load(8, register, self._stack, row.stack_offset - STACK_BYTES)

    def _close_callback(self, opening: s.Iterate) -> None:
        """Ends a loop's callback so that every round leaves the stack looking the same.

        Linux 6.12 walks a callback again for each stack that it has not seen, dead variables
        included. Linux 6.1 walks it once, and takes what it learns for true of every round.
        """
        callback, (caller, own_below, written), leaving = self.asm, self._calls.pop(), Label()
        outer = sorted(each for each in written if each[0] >= own_below)
        callback.constant(R0, 0)
        callback.goto(leaving)
        callback.label(opening.stop)
        callback.constant(R0, 1)
        callback.label(leaving)
        self._blur(outer)
        inner = written.difference(outer)
        for slot in sorted({at // 8 for start, size in inner for at in range(start, start + size)}):
            callback.store_immediate(8, self._stack, 8 * slot - STACK_BYTES, 0)
        callback.exit()
        self.asm = caller
        if self._calls:
            self._calls[-1].written.update(written)
        else:
            self._stack, self._rows = FP, _ROWS
        self._blur(outer)
        self._spill(opening.context.offset_, CONTEXT_REGISTER)
        for row, register in zip(opening.rows, self._rows, strict=False):
            self._spill(row.stack_offset, register)
        self._value(opening.count, R1)
        caller.callback(R2, callback)
        caller.alu(Alu.MOV, R3, self._stack)
        caller.constant(R4, 0)
        caller.call(Helper.LOOP)

    def _blur(self, variables: Iterable[tuple[int, int]]) -> None:
        """Makes the verifier forget their values: it does not follow a swap of bytes."""
        for offset, size in variables:
            if size in (1, 2, 4, 8) and offset % size == 0:
                self.asm.load(size, R1, self._stack, offset - STACK_BYTES)
                self.asm.to_big_endian(R1, 8)
                self.asm.to_big_endian(R1, 8)
                self.asm.store(size, self._stack, offset - STACK_BYTES, R1)

    def _note_write(self, place: Place) -> None:
        if self._calls and place.root_ is STACK:
            self._calls[-1].written.add((place.offset_, place.type_.size))

    def _spill(self, offset: int, register: int) -> None:
        """Stores a register on the stack.

        A pointer must stay a pointer for the verifier, so only slots that end with the round are
        recorded for blurring.
        """
        if self._calls and offset < self._calls[-1].own_below:
            self._note_write(Place(STACK, offset, U64))
        self.asm.store(8, self._stack, offset - STACK_BYTES, register)

    def _keep_row(self, row: Row, register: int) -> None:
        if row.number >= len(self._rows):
            self._spill(row.stack_offset, register)
        elif register != _ROWS[row.number]:
            self.asm.alu(Alu.MOV, _ROWS[row.number], register)

    def _table_call(self, helper: Helper, table: Table, key: Place, *more: Pointer | int) -> None:
        self.asm.map(R1, table.name)
        self._arguments(R2, Pointer(key), *more)
        self.asm.call(helper)

    @contextmanager
    def _unless_in_place(self, copy: s.Read | s.Write) -> Iterator[None]:
        """Copies bytes directly if they lie in the packet's linear part, as headers do.

        That saves a helper call. The block's code is for the other packets.
        """
        asm, elsewhere, done, length = self.asm, Label(), Label(), copy.length
        place = copy.target if isinstance(copy, s.Read) else copy.source
        if not (isinstance(length, int) and 0 < length <= min(place.type_.size, _MAX_INLINE)):
            yield
            return
        place = place.view(Array(U8, length))
        self._point_at(copy.offset, length, elsewhere)
        for word, at in words(place.type_.size, place):
            if isinstance(copy, s.Read):
                asm.load(word.size, R2, R1, at)
                self._store(place.view(word, at), R2, R3)
            else:
                self._value(place.view(word, at), R2)
                asm.store(word.size, R1, at, R2)
        asm.goto(done)
        asm.begin_seldom()
        asm.label(elsewhere)
        yield
        asm.end_seldom()
        asm.label(done)

    def _point_at(self, offset: Operand, size: int, elsewhere: Label) -> None:
        """R1 gets the address of these bytes of the packet."""
        asm = self.asm
        if isinstance(offset, int) and 0 <= offset <= _FARTHEST_INLINE:
            asm.load(4, R1, CONTEXT_REGISTER, self.data)
            asm.alu_immediate(Alu.ADD, R1, offset)
        else:
            self._value(offset, R1)
            asm.jump_immediate(Jump.GT, R1, _FARTHEST_INLINE, elsewhere)
            asm.load(4, R2, CONTEXT_REGISTER, self.data)
            asm.alu(Alu.ADD, R1, R2)
        asm.alu(Alu.MOV, R2, R1)
        asm.alu_immediate(Alu.ADD, R2, size)
        asm.load(4, R3, CONTEXT_REGISTER, self.data_end)
        asm.jump(Jump.GT, R2, R3, elsewhere)

    def _packet_arguments(
        self, place: Place, offset: Operand, length: Operand, short: Label
    ) -> None:
        asm, size = self.asm, place.type_.size
        self._arguments(R1, CONTEXT, offset, Pointer(place), length)
        if not (isinstance(length, int) and 0 < length <= size):
            # The verifier wants to see both bounds on the very register.
            fits = Label()
            asm.jump_immediate(Jump.LE, R4, size, fits)
            asm.constant(R4, size)
            asm.label(fits)
            asm.jump_immediate(Jump.LT, R4, 1, short)

    def _arguments(self, first: int, *arguments: Operand | Pointer | Area) -> None:
        for register, argument in enumerate(arguments, first):
            if isinstance(argument, Area):
                self.asm.alu(Alu.MOV, register, CONTEXT_REGISTER)
            elif isinstance(argument, Pointer):
                base, offset = self._address(argument.place, register)
                if base != register:
                    self.asm.alu(Alu.MOV, register, base)
                self.asm.alu_immediate(Alu.ADD, register, offset)
            else:
                self._value(argument, register)

    def _assign(self, target: Place, value: Operand) -> None:
        kind = target.integer()
        # Linux 6.1's verifier forgets a constant that is stored directly, and with it the
        # bound of a loop; so a variable always gets its value from a register.
        in_row = isinstance(target.root_, Row)
        if in_row and isinstance(value, int) and fits_immediate(value) and not kind.big_endian:
            self.asm.store_immediate(kind.size, *self._address(target, R1), value)
        else:
            self._value(value, R1)
            self._store(target, R1, R2)

    def _store(self, target: Place, source: int, temporary: int) -> None:
        kind = target.integer()
        self._note_write(target)
        if kind.big_endian:
            self.asm.to_big_endian(source, kind.size)
        self.asm.store(kind.size, *self._address(target, temporary), source)

    def _address(self, place: Place, temporary: int) -> tuple[int, int]:
        root = place.root_
        if isinstance(root, Area):
            if root is CONTEXT:
                return CONTEXT_REGISTER, place.offset_
            return self._stack, place.offset_ - STACK_BYTES
        if place.index_ is None:
            return self._row(root, temporary), place.offset_
        index, array = place.index_
        self._value((index & (array.count - 1)) * array.item.size, temporary)
        other = temporary if root.number < len(self._rows) else next_register(temporary)
        self.asm.alu(Alu.ADD, temporary, self._row(root, other))
        return temporary, place.offset_

    def _row(self, row: Row, temporary: int) -> int:
        if row.number < len(self._rows):
            return _ROWS[row.number]
        self.asm.load(8, temporary, self._stack, row.stack_offset - STACK_BYTES)
        return temporary

    def _value(self, value: Operand, register: int) -> None:
        asm = self.asm
        if isinstance(value, Place):
            kind = value.integer()
            asm.load(kind.size, register, *self._address(value, register))
            if kind.big_endian:
                asm.to_big_endian(register, kind.size)
        elif isinstance(value, Arithmetic):
            self._value(value.left, register)
            operation, right = ALU[value.operator], value.right
            if (
                operation is Alu.MUL
                and isinstance(right, int)
                and 0 < right == right & -right < 2**64
            ):
                asm.alu_immediate(Alu.LSH, register, right.bit_length() - 1)
            elif isinstance(right, int) and fits_immediate(right) and right:
                asm.alu_immediate(operation, register, right)
            else:
                self._value(right, next_register(register))
                asm.alu(operation, register, next_register(register))
        elif isinstance(value, int):
            asm.constant(register, value)
        else:
            raise TypeError(f"{value!r} has no eBPF")

    def _branch(self, condition: Condition, wanted: bool, label: Label) -> None:
        """Jumps if the condition comes out as `wanted`."""
        asm = self.asm
        if isinstance(condition, Comparison):
            test, right = JUMP_IF_FALSE_AND_IF_TRUE[condition.operator][wanted], condition.right
            if condition.left is not self._compared:
                self._value(condition.left, R1)
            self._compared = condition.left
            if isinstance(right, int) and fits_immediate(right):
                asm.jump_immediate(test, R1, right, label)
            else:
                self._value(right, R2)
                asm.jump(test, R1, R2, label)
        elif isinstance(condition, Negation):
            self._branch(condition.part, not wanted, label)
        elif not isinstance(condition, Junction):
            raise TypeError(f"{condition!r} has no eBPF")
        elif condition.needs_all != wanted:
            for part in condition.parts:
                self._branch(part, wanted, label)
        elif not condition.parts:
            asm.goto(label)
        else:
            otherwise = Label()
            for part in condition.parts[:-1]:
                self._branch(part, not wanted, otherwise)
            self._branch(condition.parts[-1], wanted, label)
            asm.label(otherwise)
            self._compared = None
