"""Models memory whose bytes are terms: a program's variables, and the frame."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.terms import MAX_CASES, Cases, Number, bounds

Words = dict[int, Number]
"""Memory in aligned words of eight bytes, by their numbers. One that is missing is zero."""

Choose = Callable[[Number, Number], Number]

ZEROS = "zeros"


class Frame(NamedTuple):
    """A frame whose first bytes are terms, and whose length may be one too."""

    head: tuple[Number, ...]
    tail: Hashable
    """A name for the bytes after the head. They are unknown, unless it is ZEROS."""
    shift: int
    """How far the tail has moved since it got its name."""
    length: Number


class Memory:
    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._differences: dict[tuple[Number, Number], list[tuple[int, int]]] = {}
        self._joined: dict[tuple[Number, ...], Number] = {}

    def load(self, words: Words, address: int, size: int) -> Number:
        number, start = address >> 3, address & 7
        if start + size <= 8:
            return self._algebra.slice(words.get(number, 0), 8 * start, 8 * size)
        return self.joined(tuple(self.load(words, address + at, 1) for at in range(size)))

    def store(self, words: Words, address: int, size: int, value: Number) -> None:
        number, start = address >> 3, address & 7
        if start + size > 8:
            for at, byte in enumerate(self.split(value, size)):
                self.store(words, address + at, 1, byte)
        elif size == 8:
            words[number] = value
        else:
            words[number] = self._algebra.spliced(words.get(number, 0), 8 * start, 8 * size, value)

    def joined(self, octets: tuple[Number, ...]) -> Number:
        """Makes one number of the bytes, of which the first is the least significant."""
        found = self._joined.get(octets)
        if found is None:
            found = self._algebra.join(zip(range(0, 8 * len(octets), 8), octets, strict=True))
            self._joined[octets] = found
        return found

    def split(self, value: Number, size: int) -> list[Number]:
        return [self._algebra.slice(value, at, 8) for at in range(0, 8 * size, 8)]

    def merge(self, ours: Words, theirs: Words, choose: Choose, dead: range) -> None:
        """Merges `theirs` into `ours`. Bytes that agree are left alone, to keep terms small."""
        algebra = self._algebra
        for number in {number for number, _ in ours.items() ^ theirs.items()}:
            if number not in dead:
                word, other = ours.get(number, 0), theirs.get(number, 0)
                if type(other) is int and _is_few_constants(word):
                    ours[number] = choose(word, other)
                    continue
                for start, width in self._differing(word, other):
                    parts = algebra.slice(word, start, width), algebra.slice(other, start, width)
                    word = algebra.spliced(word, start, width, choose(*parts))
                ours[number] = word

    def _differing(self, one: Number, other: Number) -> list[tuple[int, int]]:
        runs = self._differences.get((one, other))
        if runs is None:
            runs = self._differences[one, other] = []
            for at, pair in enumerate(zip(self.split(one, 8), self.split(other, 8), strict=True)):
                if pair[0] != pair[1]:
                    start = runs.pop()[0] if runs and sum(runs[-1]) == 8 * at else 8 * at
                    runs.append((start, 8 * at + 8 - start))
        return runs

    def octets(self, frame: Frame, start: int, end: int) -> tuple[Number, ...]:
        beyond = range(max(start, len(frame.head)) - frame.shift, end - frame.shift)
        most = 0 if frame.tail == ZEROS else 255
        more = (self._algebra.atom(frame.tail, (at,), 0, most) for at in beyond)
        return (*frame.head[start:end], *more) if beyond else frame.head[start:end]

    def written(self, frame: Frame, start: int, octets: Sequence[Number]) -> Frame:
        head = (*self.octets(frame, 0, start), *octets, *frame.head[start + len(octets) :])
        return frame._replace(head=head)

    def spoiled(self, frame: Frame, start: int, end: int) -> Frame:
        """Returns the frame with nothing known of the bytes from `start` to `end`."""
        if end <= len(frame.head):
            return self.written(frame, start, self.unknown_octets(end - start))
        return frame._replace(head=frame.head[:start], tail=object())

    def unknown_octets(self, count: int) -> list[Number]:
        return [self._algebra.unknown(255) for _ in range(count)]

    def resized(self, frame: Frame, at: int, change: int, length: Number) -> Frame:
        head = self.octets(frame, 0, max(at - min(change, 0), len(frame.head)))
        head = (*head[:at], *[0] * change, *head[at - min(change, 0) :])
        return Frame(head, frame.tail, frame.shift + change, length)

    def lengthened(self, frame: Frame, length: Number) -> Frame:
        least, most = bounds(frame.length)
        if least == most:
            return Frame(self.octets(frame, 0, least), ZEROS, 0, length)
        return Frame(frame.head[:least], object(), 0, length)

    def merged(self, ours: Frame, theirs: Frame, choose: Choose) -> Frame:
        """Merges two frames that have the same tail."""
        if ours == theirs:
            return ours
        size = max(len(ours.head), len(theirs.head))
        both = ((*self.octets(each, 0, size), each.length) for each in (ours, theirs))
        *head, length = (a if a == z else choose(a, z) for a, z in zip(*both, strict=True))
        return Frame(tuple(head), ours.tail, ours.shift, length)


def _is_few_constants(number: Number) -> bool:
    if isinstance(number, Cases):
        return number.are_constants and len(number.cases) < MAX_CASES // 2
    return isinstance(number, int)
