"""Bounded memory of what is over, against late and repeated messages."""

from __future__ import annotations

from collections import OrderedDict
from typing import Generic, TypeVar

MAX_KEPT = 5000
MAX_TRIVIA = 500

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedMap(Generic[Key, Value]):
    """Trivia, such as refusals, have a bound of their own: a flood of them pushes nothing out."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Key, Value] = OrderedDict()
        self._trivia: OrderedDict[Key, Value] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        return self._kept.get(key) or self._trivia.get(key)

    def put(self, key: Key, value: Value, *, is_trivial: bool) -> Value | None:
        """Returns what had to go for it."""
        self.discard(key)
        group, bound = (self._trivia, MAX_TRIVIA) if is_trivial else (self._kept, MAX_KEPT)
        group[key] = value
        return group.popitem(last=False)[1] if len(group) > bound else None

    def discard(self, key: Key) -> None:
        self._kept.pop(key, None)
        self._trivia.pop(key, None)
