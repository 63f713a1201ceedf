"""The IR builder that all of flowstream's programs use: per-CPU state, counters and tail calls."""

from collections.abc import Iterator
from contextlib import contextmanager

from flowsig.bpf.asm import Helper
from flowsig.compiler.ebpf.tc import DROPPED as DROPPED
from flowsig.compiler.ebpf.tc import NOT_TAKEN as NOT_TAKEN
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Advance, FetchAdd, Handover, Label, Lookup, Pointer
from flowsig.compiler.ir.types import PAGE_KEY, PAGE_ROWS, U8, U32, U64, Array, Int, Table
from flowsig.compiler.ir.values import CONTEXT, Condition, Operand, Place, Row, Value
from flowstream.programs import layout
from flowstream.programs.enums import DispatchFlag

TO_INGRESS = 1

_MAX_SUMMED_AT_ONCE = 512
_AFTER_ETHERNET = 1


class StageBuilder(Builder):
    """A Builder whose code starts by looking up this CPU's `state`."""

    def __init__(self, in_xdp: bool = False) -> None:
        super().__init__()
        self.in_xdp = in_xdp
        self.inline: tuple[Table, int] | None = None
        """The inline table of the PM that is being written, if any, and that PM's position."""
        self.dropped = Label()
        self.decided = Label()
        """Where a chain goes once it has chosen the packet's exit. No other program marks it."""
        self.state = self.lookup(layout.STATE, 0, self.dropped)
        self.packet = self.state.packet

    def end(self) -> Builder:
        """Ends the program. A packet that gets here, as after a failed tail call, is dropped."""
        self.mark(self.dropped)
        self.finish(DROPPED)
        return self

    def tail_call(self, program: Operand) -> None:
        self.emit(Handover(layout.PROGRAMS, program))

    def has(self, flag: DispatchFlag) -> Condition:
        return self.state.dispatch.flags & flag != 0

    def lacks(self, flag: DispatchFlag) -> Condition:
        return self.state.dispatch.flags & flag == 0

    def tick(self) -> Place:
        """Reads the kernel's jiffies, 100 to 1,000 a second. The verifier inlines the call."""
        return self.call(Helper.JIFFIES64)

    def now(self, coarse: bool = False) -> Place:
        """Reads the clock. The coarse one moves with the tick, so a CPU reads it once a tick."""
        if not coarse:
            return super().now()
        clock, tick = self.state.clock, self.tick()
        with self.rarely(clock.tick != tick):
            self.fill(clock, time=super().now(coarse=True), tick=tick)
        self.set(tick, clock.time)
        return tick

    def count(self, slot: Operand, index: Operand) -> None:
        with self.block() as no_row:
            counter = self._counters(slot, no_row).counters[index]
            self.set(counter, counter + 1)

    def _counters(self, slot: Operand, missing: Label) -> Place:
        far = Label()
        found = super().lookup(layout.COUNTERS, slot, far)
        assert isinstance(found.root_, Row)
        with self.block() as done:
            self.goto(done)
            with self.seldom():
                self.mark(far)
                key = self.variable(PAGE_KEY)
                self.set(key.row, slot)
                self.fill(
                    key, page=key.row >> PAGE_ROWS.bit_length() - 1, row=key.row & PAGE_ROWS - 1
                )
                self.emit(Lookup(layout.MORE_COUNTERS, key, found.root_, missing))
        return found

    def slot_of_pm(self, position: Value) -> Place:
        """Looks up the slot of the share's PM at that position."""
        dispatch = self.state.dispatch
        slot = self.variable(U64, dispatch.pms[position])
        with self.rarely(position >= layout.INLINE_PMS):
            self.set(slot, self.lookup(layout.PMS, dispatch.share, self.dropped)[position])
        return slot

    def count_for_pm(self, position: int, index: int) -> None:
        with self.block() as no_row:
            self.count(self.slot_at(position, no_row), index)

    def lookup(self, table: Table, key: Operand, missing: Label) -> Place:
        if self.inline is None or table != self.inline[0]:
            return super().lookup(table, key, missing)
        self.goto(missing, self.variable(U32, key) != 0)
        slot = self.slot_at(self.inline[1], missing)
        return self._counters(slot, missing).inline.view(table.value)

    def lookup_for_share(self, table: Table, key: Operand, missing: Label) -> Place:
        return self.lookup(table, self.state.dispatch.share + key, missing)

    def drop_shareless(self) -> None:
        self.goto(self.dropped)

    def lookup_cached(self, table: Table, cache: Table, key: Place, missing: Label) -> Place:
        """Looks in the array first, and then in the hash map. `maps.array_cache` fills both."""
        cached = self.lookup(cache, key.view(U32) & cache.capacity - 1, missing)
        row = cached.root_
        assert isinstance(row, Row)
        with self.block() as found:
            with self.rarely(cached.key != key.view(Int(key.type_.size))):
                self.emit(Lookup(table, self._key(table, key), row, missing))
                self.goto(found)
            self.emit(Advance(row, cached.value.offset_))
        return Place(row, 0, table.value)

    def look_again(self, row: Place, table: Table, key: Place, missing: Label) -> None:
        """Makes a row that has been looked up stand for another one of the same layout."""
        assert isinstance(row.root_, Row) and row.offset_ == 0
        self.emit(Lookup(table, self._key(table, key), row.root_, missing))

    def slot_at(self, position: int, missing: Label) -> Place:
        dispatch = self.state.dispatch
        if position < layout.INLINE_PMS:
            return dispatch.pms[position]
        return self.lookup(layout.PMS, dispatch.share, missing)[position]

    def count_for_service(self, name: str) -> None:
        self.count(self.state.dispatch.service, layout.SERVICE_COUNTERS.index(name))

    def drop_as(self, name: str) -> None:
        with self.seldom():
            self._count_drop(name)
            self.finish(DROPPED)

    def _count_drop(self, name: str) -> None:
        if name in layout.PLATFORM_COUNTERS:
            self.count(layout.PLATFORM_SLOT, layout.PLATFORM_COUNTERS.index(name))
        elif name in layout.RARE_COUNTERS:
            with self.block():
                row = self.lookup(layout.RARE, self.state.dispatch.service, self.dropped)
                self.emit(FetchAdd(row[layout.RARE_COUNTERS.index(name)], 1, self.variable()))
        else:
            self.count_for_service(name)

    def add_to_sum(self, total: Place, summed: Place, start: int = 0) -> None:
        """The Internet sum of `summed`, from `start` to its end."""
        for offset in range(start, summed.type_.size, _MAX_SUMMED_AT_ONCE):
            size = min(_MAX_SUMMED_AT_ONCE, summed.type_.size - offset)
            piece = Pointer(summed.view(Array(U8, size), offset))
            with self.block():
                self.set(total, self.call(Helper.CSUM_DIFF, 0, 0, piece, size, total) & 0xFFFFFFFF)

    def fold_sum(self, checksum: Place, total: Place) -> None:
        """The checksum has the byte order of the summed bytes if it is a native integer."""
        for _ in range(2):
            self.set(total, (total & 0xFFFF) + (total >> 16))
        self.set(checksum, total ^ 0xFFFF)

    def checksum(self, checksum: Place, summed: Place, start: int = 0) -> None:
        with self.block():
            total = self.variable(U64, 0)
            self.add_to_sum(total, summed, start)
            self.fold_sum(checksum, total)

    def adjust_head(self, change: Operand, failed: Label) -> None:
        """Adds up to 4,095 bytes after the Ethernet header, or cuts them off there."""
        with self.block():
            result = self.call(Helper.SKB_ADJUST_ROOM, CONTEXT, change, _AFTER_ETHERNET, 0)
            self.goto(failed, result != 0)

    @contextmanager
    def failing_as(self, name: str) -> Iterator[Label]:
        """Yields a label at which the packet is counted under that name, and dropped."""
        failed = Label()
        with self.block() as passed:
            yield failed
            self.goto(passed)
            with self.seldom():
                self.mark(failed)
                self.drop_as(name)
