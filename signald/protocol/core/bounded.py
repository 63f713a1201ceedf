"""A map of bounded size, for tombstones and for the outcomes of past requests."""

from collections import OrderedDict
from typing import Generic, TypeVar

MAX_KEPT = 5000
MAX_TRIVIAL = 500

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedMap(Generic[Key, Value]):
    """A map that drops its oldest entry when it is full.

    Trivial entries, such as refusals, have a bound of their own, so that a flood of them pushes no
    other out.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[Key, Value] = OrderedDict()
        self._trivial: OrderedDict[Key, Value] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        return self._kept.get(key) or self._trivial.get(key)

    def put(self, key: Key, value: Value, *, is_trivial: bool) -> Value | None:
        """Adds an entry, and returns the value that was dropped to make space, if any."""
        self.discard(key)
        group, bound = (self._trivial, MAX_TRIVIAL) if is_trivial else (self._kept, MAX_KEPT)
        group[key] = value
        return group.popitem(last=False)[1] if len(group) > bound else None

    def discard(self, key: Key) -> None:
        self._kept.pop(key, None)
        self._trivial.pop(key, None)
