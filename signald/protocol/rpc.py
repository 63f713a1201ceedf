"""Requests to other platforms that get one answer each, outside two-phase commit."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from flowsig.nslp.model import Platform
from flowsig.nslp.nni import (
    HistoryFetch,
    HistoryPage,
    Inspect,
    Inspection,
    Notified,
    Notify,
    Recall,
    Recollection,
    SetFetch,
    SetPiece,
)
from signald.protocol.core.environment import Environment, Timer

Answer = TypeVar("Answer", Inspection, Notified, Recollection, SetPiece, HistoryPage)


class _Call(NamedTuple):
    platform: Platform
    kind: type
    done: Callable[[Any], None]
    timer: Timer


class RpcClient:
    """Matches answers to questions by id, and fails those that get no answer in time."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._open: dict[int, _Call] = {}

    def ask(
        self,
        platform: Platform,
        question: Inspect | Notify | Recall | SetFetch | HistoryFetch,
        kind: type[Answer],
        wait: float,
        done: Callable[[Answer | str], None],
    ) -> None:
        """Sends a question under a new id. `done` gets the answer, or the cause why none came."""
        number = self._env.random_bits(62)
        timer = self._env.call_later(wait, lambda: self._end(number, "did not answer in time"))
        self._open[number] = _Call(platform, kind, done, timer)
        self._env.send(platform, replace(question, id=number))

    def take(
        self,
        sender: Platform,
        answer: Inspection | Notified | Recollection | SetPiece | HistoryPage,
    ) -> None:
        """Ends a call, if the answer is of the right kind and from the platform that was asked."""
        call = self._open.get(answer.id)
        if call is not None and call.platform.name == sender.name and type(answer) is call.kind:
            self._end(answer.id, answer)

    def lost(self, platform: Platform, cause: str) -> None:
        for number in [each for each, call in self._open.items() if call.platform == platform]:
            self._end(number, f"cannot be reached: {cause}")

    def _end(self, number: int, result: object) -> None:
        call = self._open.pop(number, None)
        if call is not None:
            call.timer.cancel()
            call.done(result)
