"""Remembers for a while what the dry runs of each batch would have taken."""

from collections.abc import Callable
from typing import Generic, TypeVar

MAX_OF_ADMINS, MAX_OF_TENANT = 32, 4
IDLE_SECONDS = 300.0

State = TypeVar("State")


class Batches(Generic[State]):
    """The state of each batch. Each tenant has a few, so that it cannot push others' out."""

    def __init__(self, new: Callable[[], State]) -> None:
        self._new = new
        self._held: dict[tuple[str, int], tuple[float, State]] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def get(self, tenant: str, number: int, now: float) -> State:
        """Returns a batch's state. The administrators' tenant is "", and 0 stands for no batch."""
        key = tenant, number
        state = self._held.pop(key)[1] if key in self._held else self._new()
        if number:
            self._held[key] = now, state
            own = [each for each in self._held if each[0] == tenant]
            if len(own) > (MAX_OF_TENANT if tenant else MAX_OF_ADMINS):
                del self._held[own[0]]
        return state

    def sweep(self, now: float) -> None:
        self._held = {key: each for key, each in self._held.items() if now - each[0] < IDLE_SECONDS}
