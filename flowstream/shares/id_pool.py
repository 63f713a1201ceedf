"""Numbers for things that several shares may use, held until the last of them lets go."""

from __future__ import annotations

from collections.abc import Hashable

from flowsig.pipeline.errors import Refusal

_LEAST_FREE = 512


class IdPool:
    def __init__(self, what: str, numbers: range, preferred: int | None = None) -> None:
        """The first so many numbers are `preferred`, for as long as enough of them are free."""
        self._preferred = len(numbers) if preferred is None else preferred
        self._what = what
        self._numbers = numbers
        self._turn = 0
        self._used: set[int] = set()
        self._leases: dict[Hashable, tuple[int, set[int]]] = {}

    def take(self, key: Hashable, holder: int, number: int | None = None) -> int:
        """`number` is the one that the key had before a restart."""
        if key not in self._leases:
            if number is None:
                number = self._free_number()
            self._used.add(number)
            self._leases[key] = (number, set())
        number, holders = self._leases[key]
        holders.add(holder)
        return number

    def __contains__(self, number: object) -> bool:
        return number in self._used

    def is_alone(self, key: Hashable) -> bool:
        return len(self._leases[key][1]) == 1

    def release(self, key: Hashable, holder: int) -> int | None:
        """The number, if that was its last holder."""
        number, holders = self._leases.get(key, (None, set()))
        holders.discard(holder)
        if number is None or holders:
            return None
        del self._leases[key]
        self._used.discard(number)
        return number

    def _free_number(self) -> int:
        """In turn, so that a packet still on its way does not meet the number's next holder."""
        numbers = self._numbers[: max(self._preferred, len(self._used) + _LEAST_FREE)]
        for _ in numbers:
            self._turn %= len(numbers)
            number = numbers[self._turn]
            self._turn += 1
            if number not in self._used:
                return number
        raise Refusal(f"the platform is full: it holds {len(self._numbers)} {self._what}")
