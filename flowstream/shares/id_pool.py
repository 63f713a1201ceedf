"""Numbers for things that several shares may use, held until the last of them lets go."""

from collections.abc import Hashable

from flowsig.pipeline.errors import Refusal
from flowstream.refcount import RefCounter

_MIN_FREE = 512


class IdPool:
    """Gives each key a number from a range, for as long as some share holds the key."""

    def __init__(self, what: str, numbers: range, preferred: int | None = None) -> None:
        """It uses only the first `preferred` numbers, for as long as enough of those are free."""
        self._preferred = len(numbers) if preferred is None else preferred
        self._what, self._numbers = what, numbers
        self._turn = 0
        self._used: set[int] = set()
        self._by_key: dict[Hashable, int] = {}
        self._refs = RefCounter()

    def take(self, key: Hashable, holder: int, number: int | None = None) -> int:
        """Returns the key's number. `number` is the one that the key had before a restart."""
        if (found := self._by_key.get(key)) is None:
            found = self._by_key[key] = self._free_number() if number is None else number
            self._used.add(found)
        self._refs.take(key, holder)
        return found

    def __contains__(self, number: object) -> bool:
        return number in self._used

    def is_alone(self, key: Hashable) -> bool:
        return self._refs.count(key) == 1

    def release(self, key: Hashable, holder: int) -> int | None:
        """Returns the key's number if it is now free, and otherwise None."""
        number = self._by_key.pop(key, None) if self._refs.release(key, holder) else None
        if number is not None:
            self._used.discard(number)
        return number

    def _free_number(self) -> int:
        """Takes numbers in turn, so that no packet under way meets a number's next holder."""
        numbers = self._numbers[: max(self._preferred, len(self._used) + _MIN_FREE)]
        for _ in numbers:
            self._turn %= len(numbers)
            number = numbers[self._turn]
            self._turn += 1
            if number not in self._used:
                return number
        raise Refusal(f"the platform is full: it holds {len(self._numbers)} {self._what}")
