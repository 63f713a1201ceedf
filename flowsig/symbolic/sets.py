"""The packets whose address or port is in a named set."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence

from flowsig.fpr.sets import members_of, misuse
from flowsig.nslp.model import NamedSet
from flowsig.pattern.members import IPV4, IPV6, PORTS, Bounds, Members, SetError
from flowsig.symbolic.bdd import Bdd, Truth, Undecided
from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.terms import Number

Sets = tuple[NamedSet, ...] | None
"""A service's sets. With None, a set may hold anything."""

FEW_BOUNDS, MAX_EXACT_BOUNDS = 1000, 200_000
"""A part with more than the first is large. One with more than the second never gets a diagram."""


class Memberships:
    """Builds the diagram of each set once for each number that is looked up in it."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._known: dict[Hashable, Truth] = {}
        self._divided: dict[tuple[int, bytes], tuple[Bounds, bytes]] = {}
        self.most_exact, self.focus = MAX_EXACT_BOUNDS, Members()
        """Of a part with more bounds, only those in the focus are looked at. Of the rest, a proof
        knows only that one number always gets the same answer."""
        self.certain = algebra.bdd.true
        """Rules out that a number is a member in that unknown way, so that examples are real."""

    def of(self, sets: Sets, name: str, family: Number, numbers: Sequence[Number]) -> Truth:
        """`numbers` are a port, or the low and the high half of an address."""
        algebra = self._algebra
        if sets is None:
            return algebra.equal(algebra.atom(("set", name), (family, *numbers), 0, 1), 1)
        members = named(sets, name, len(numbers) == 1)
        if len(numbers) == 1:
            return self._within(members, PORTS, numbers)
        found = algebra.bdd.false
        for part, version, own in ((IPV4, 4, numbers[:1]), (IPV6, 6, numbers)):
            if (is_family := algebra.equal(family, version)).satisfiable():
                found |= is_family & self._within(members, part, own)
        return found

    def _within(self, members: Members, part: int, numbers: Sequence[Number]) -> Truth:
        algebra, bounds, key = self._algebra, members.parts[part], (members[part], part, *numbers)
        if key not in self._known:
            is_constant = all(isinstance(each, int) for each in numbers)
            if not len(bounds):
                self._known[key] = algebra.bdd.false
            elif is_constant:
                whole = sum(n << 64 * at for at, n in enumerate(numbers) if isinstance(n, int))
                self._known[key] = algebra.bdd.of(bounds.has(whole))
            elif len(bounds) > self.most_exact:
                self._known[key] = self._in_focus(members, part, numbers)
            else:
                self._known[key] = self._exactly(bounds, numbers)
        return self._known[key]

    def _exactly(self, bounds: Bounds, numbers: Sequence[Number]) -> Truth:
        width = min(8 * bounds.width, 64)
        bits = [bit for each in numbers for bit in self._algebra.bits(each, 0, width)]
        return _diagram(self._algebra.bdd, bits, bounds.numbers())

    def _in_focus(self, members: Members, part: int, numbers: Sequence[Number]) -> Truth:
        """Sets that differ only within the focus share one unknown."""
        if (part, members[part]) not in self._divided:
            # The changes that would take the focus out are the members within it.
            inside = members.edited(Members(), self.focus, False).parts[part]
            self._divided[part, members[part]] = inside, members.parts[part].toggled(inside).packed
        inside, outside = self._divided[part, members[part]]
        known, focus = (self._exactly(each, numbers) for each in (inside, self.focus.parts[part]))
        unknown = self._algebra.equal(self._algebra.atom((part, outside), (*numbers,), 0, 1), 1)
        self.certain &= ~unknown
        return known | (~focus & unknown)


def named(sets: tuple[NamedSet, ...], name: str, as_ports: bool) -> Members:
    """Returns what a set holds. Raises Undecided."""
    if cause := misuse(sets, name, as_ports):
        raise Undecided(cause)
    try:
        return members_of(next(each for each in sets if each.name == name))
    except SetError as error:
        raise Undecided(str(error)) from None


def contains(sets: Sets, name: str, family: int, numbers: Sequence[int]) -> bool:
    """Answers for one packet what `Memberships.of` answers for many."""
    part = PORTS if len(numbers) == 1 else {4: IPV4, 6: IPV6}.get(family)
    if sets is None or part is None:
        return False
    number = numbers[0] | (numbers[1] << 64 if part == IPV6 else 0)
    return named(sets, name, part == PORTS).parts[part].has(number)


def _diagram(bdd: Bdd, bits: Sequence[Truth], bounds: Sequence[int]) -> Truth:
    """Halves the numbers bit by bit. Small pieces recur, and are built once."""
    outcomes, small = (bdd.false, bdd.true), dict[Hashable, Truth]()

    def piece(level: int, low: int, start: int, stop: int) -> Truth:
        """The 2**level numbers from `low` on, whose bounds are those from `start` to `stop`."""
        if start < stop and bounds[start] == low:
            start += 1
        if start == stop:
            return outcomes[start % 2]
        key = None
        if level <= 8:
            key = level, start % 2, *[each - low for each in bounds[start:stop]]
            if key in small:
                return small[key]
        level -= 1
        half = low + (1 << level)
        middle = bisect_left(bounds, half, start, stop)
        made = bits[level].ite(piece(level, half, middle, stop), piece(level, low, start, middle))
        if key:
            small[key] = made
        return made

    return piece(len(bits), 0, 0, len(bounds))
