"""All that the protocol needs from outside. The daemon gives it sockets; tests, a simulation.

A `done` callback is never called before the call that took it has returned.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from flowsig.check.worker.pool import Case, Ruling
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Fpr, Generation, Platform, ServiceKey
from flowsig.nslp.nni import DnsName, Notify, Record
from flowsig.nslp.uni import Reply
from flowsig.nslp.wire import Object

T = TypeVar("T")


class Timer(Protocol):
    def cancel(self) -> None: ...


class Environment(Protocol):
    def now(self) -> float:
        """Seconds on a clock that never jumps."""

    def microseconds(self) -> int:
        """The time of day, which keeps stamps rising even if the store is lost."""

    def random_bits(self, count: int, /) -> int: ...

    def call_later(self, delay: float, function: Callable[[], object]) -> Timer: ...

    def compute(self, tenant: str, work: Callable[[], T], done: Callable[[T], None]) -> None:
        """For work that may take seconds, and touches nothing of the protocol's."""

    def send(self, to: Platform, message: Object) -> None: ...

    def ask_platform(self, request: api.AnyRequest, done: Callable[[api.Reply], None]) -> None:
        """Replies come in the order of the requests."""

    def write(self, record: Record, done: Callable[[str], None], *, urgent: bool) -> None:
        """`done` gets "" once the record is on disk, or else the cause. Writes keep their order."""

    def remember(self, tenant: str, reply: Reply) -> None:
        """Stores a request's outcome, in one transaction with a write made just before."""

    def erase(self, key: ServiceKey) -> None: ...

    def update_dns(
        self, add: tuple[DnsName, ...], remove: tuple[DnsName, ...], done: Callable[[str], None]
    ) -> None:
        """`done` gets "" or the cause. Updates keep their order."""

    def run_notify_plugin(
        self, notify: Notify, generation: Generation, done: Callable[[str, str], None]
    ) -> None:
        """`done` gets the answer, and the cause if it failed."""

    def complete_route(
        self, key: ServiceKey, fpr: Fpr, missing: str, done: Callable[[Fpr | str], None]
    ) -> None:
        """`done` gets the routing helper's FPR, or the cause why there is none."""

    def examine(
        self, tenant: str, case: Case, seconds: float, done: Callable[[Ruling], None]
    ) -> None:
        """Checks an FPR's expectations. `done` is called within that time."""
