"""The statements that read and change the frame."""

from collections.abc import Iterator
from functools import partial

from flowsig.compiler.headers import ETHERNET_SIZE
from flowsig.compiler.ir import statements as s
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.state import Evaluator, State
from flowsig.symbolic.terms import Number, bounds


class FrameAccess:
    """Each statement has a test of the packets for which it works, and an effect on those."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._algebra, self._memory = evaluator.algebra, evaluator.memory
        self.changed: list[tuple[int, int]] | None = None
        """The spans that a long loop may write, while one round stands for all, or else None."""

    def span(self, state: State, statement: s.Read | s.Write) -> tuple[Number, Number]:
        algebra, value = self._algebra, self._evaluator.value
        self._evaluator.is_pure = False
        place = statement.target if isinstance(statement, s.Read) else statement.source
        count, size = value(state, statement.length), place.type_.size
        if isinstance(count, int):
            count = min(count, size)
        else:
            limited = algebra.choose(algebra.within(count, 0, size), count, size)
            count = algebra.narrow(limited, state.guard)
        return algebra.wrap(value(state, statement.offset), 32), count

    def fits(self, state: State, start: Number, count: Number) -> Truth:
        algebra = self._algebra
        is_inside = algebra.compare("<=", algebra.apply("+", start, count), state.frame.length)
        return is_inside & algebra.compare("!=", count, 0)

    def may_be(self, length: Number) -> Truth:
        self._evaluator.is_pure = False
        return self._algebra.within(length, ETHERNET_SIZE, s.MAX_FRAME_BYTES)

    def read(self, state: State, statement: s.Read, start: Number, count: Number) -> None:
        size = min(bounds(count)[1], statement.target.type_.size)
        if self.changed is None:
            octets = self._octets(state, start, size)
        else:
            octets = tuple(self._memory.unknown_octets(size))
        if not isinstance(count, int):
            old = self._evaluator.octets(state, statement.target, size)
            octets = tuple(self._up_to(state, count, octets, old))
        self._evaluator.put_octets(state, statement.target, octets)

    def write(self, state: State, statement: s.Write, start: Number, count: Number) -> None:
        size = min(bounds(count)[1], statement.source.type_.size)
        octets = tuple(self._evaluator.octets(state, statement.source, size))
        if not isinstance(count, int):
            old = list(self._octets(state, start, size))
            octets = tuple(self._up_to(state, count, octets, old))
        self._put(state, start, octets)

    def adjust_checksum(self, state: State, statement: s.AdjustChecksum) -> None:
        algebra, memory, evaluator = self._algebra, self._memory, self._evaluator
        evaluator.is_pure = False
        start = evaluator.value(state, statement.offset)
        before = self._octets(state, start, 2)
        checksum, old, new = (
            memory.joined(tuple(reversed(each)))
            for each in (
                before,
                evaluator.octets(state, statement.old, statement.old.type_.size),
                evaluator.octets(state, statement.new, statement.new.type_.size),
            )
        )
        total = algebra.sum(((checksum, 1), (old, 1), (new, -1)))
        after = reversed(memory.split(algebra.checksums.remainder(total), 2))
        fits = self.fits(state, start, 2)
        if not state.guard.imp(fits).valid():
            after = (algebra.choose(fits, *pair) for pair in zip(after, before, strict=True))
        self._put(state, start, tuple(after))

    def resize(self, state: State, change: int, length: Number) -> None:
        state.frame = self._memory.resized(state.frame, ETHERNET_SIZE, change, length)

    def set_length(self, state: State, length: Number) -> None:
        if (self._algebra.compare(">", length, state.frame.length) & state.guard).satisfiable():
            state.frame = self._memory.lengthened(state.frame, length)
        else:
            state.frame = state.frame._replace(length=length)

    def _octets(self, state: State, start: Number, size: int) -> tuple[Number, ...]:
        algebra, memory = self._algebra, self._memory
        if isinstance(start, int):
            return memory.octets(state.frame, start, start + size)
        each = [
            (
                where,
                memory.octets(state.frame, at, at + size)
                if isinstance(at, int)
                else memory.unknown_octets(size),
            )
            for where, at in algebra.listed(start)
        ]
        return tuple(
            algebra.cases((where, found[at]) for where, found in each) for at in range(size)
        )

    def _put(self, state: State, start: Number, octets: tuple[Number, ...]) -> None:
        algebra, memory = self._algebra, self._memory
        for where, at in algebra.listed(start):
            low, high = bounds(at)
            if self.changed is not None:
                self.changed.append((low, high + len(octets)))
            if isinstance(at, int):
                frame = memory.written(state.frame, at, octets)
                choose = partial(algebra.choose, where)
                state.frame = frame if where.valid() else memory.merged(frame, state.frame, choose)
            else:
                state.frame = memory.spoiled(state.frame, low, high + len(octets))

    def _up_to(
        self, state: State, count: Number, new: tuple[Number, ...], old: list[Number]
    ) -> Iterator[Number]:
        for at, pair in enumerate(zip(new, old, strict=True)):
            is_reached = self._algebra.compare(">", count, at)
            yield self._algebra.narrow(self._algebra.choose(is_reached, *pair), state.guard)
