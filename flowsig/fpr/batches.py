"""Remembers for a while what the dry runs of each batch would have taken."""

from collections.abc import Callable
from typing import Generic, TypeVar

MAX_BATCHES = 32
IDLE_SECONDS = 300.0

State = TypeVar("State")


class Batches(Generic[State]):
    """The state of each batch, by its number. The one that has been idle longest goes first."""

    def __init__(self, new: Callable[[], State]) -> None:
        self._new = new
        self._held: dict[int, tuple[float, State]] = {}

    def get(self, number: int, now: float) -> State:
        """Returns a batch's state. The number 0 stands for no batch, and always gets a new one."""
        state = self._held.pop(number)[1] if number in self._held else self._new()
        if number:
            self._held[number] = now, state
        self.sweep(now)
        return state

    def sweep(self, now: float) -> None:
        for number, (used_at, _) in list(self._held.items()):
            if len(self._held) > MAX_BATCHES or now - used_at > IDLE_SECONDS:
                del self._held[number]
