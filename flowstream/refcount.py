"""Counts the shares that use one kernel object, so that the last of them removes it."""

from collections.abc import Hashable


class RefCounter:
    """Keeps the holders of each key, and not just their number.

    So a share may take a key twice, and one that was installed only in part may release all.
    """

    def __init__(self) -> None:
        self._holders: dict[Hashable, set[int]] = {}

    def take(self, key: Hashable, holder: int) -> bool:
        """Returns True if the key has no other holder."""
        holders = self._holders.setdefault(key, set())
        holders.add(holder)
        return len(holders) == 1

    def release(self, key: Hashable, holder: int) -> bool:
        """Returns True if the key has no holder left."""
        holders = self._holders.get(key, set())
        holders.discard(holder)
        if not holders:
            self._holders.pop(key, None)
        return not holders

    def count(self, key: Hashable) -> int:
        return len(self._holders.get(key, ()))
