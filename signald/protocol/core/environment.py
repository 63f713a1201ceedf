"""All that the protocol needs from outside. The daemon gives it sockets; tests, a simulation.

A `done` callback is never called before the call that took it has returned.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from flowsig.check.worker.pool import Case, Ruling
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Fpr, Generation, Platform, ServiceKey
from flowsig.nslp.nni import DnsName, Notify, Record
from flowsig.nslp.uni import Reply, Revision
from flowsig.nslp.wire import Object

T = TypeVar("T")


class Timer(Protocol):
    """A pending call that can be cancelled, such as asyncio's TimerHandle."""

    def cancel(self) -> None: ...


class Environment(Protocol):
    """The clock, the network, the disk, the platform controller, DNS and the plugins."""

    def now(self) -> float:
        """Returns seconds on a clock that never jumps."""

    def microseconds(self) -> int:
        """Returns the time of day, which keeps stamps rising even if the store is lost."""

    def random_bits(self, count: int, /) -> int: ...

    def call_later(self, delay: float, function: Callable[[], object]) -> Timer: ...

    def compute(self, tenant: str, work: Callable[[], T], done: Callable[[T], None]) -> None:
        """Runs work that may take seconds on a thread. It must not touch the protocol's state."""

    def send(self, to: Platform, message: Object) -> None:
        """Sends a message to another platform. It may be lost."""

    def ask_platform(self, request: api.AnyRequest, done: Callable[[api.Reply], None]) -> None:
        """Sends a request to the platform controller. Replies come in the order of the requests."""

    def write(self, record: Record, done: Callable[[str], None], *, urgent: bool) -> None:
        """Stores a record, and gives `done` "" or the cause of the failure.

        Writes keep their order. One that is not urgent may wait for others, to share a transaction.
        """

    def remember(self, tenant: str, reply: Reply) -> None:
        """Stores a request's outcome, in one transaction with a write made just before."""

    def erase(self, key: ServiceKey) -> None:
        """Removes a service's record and its history from the store."""

    def archive(self, key: ServiceKey, revision: Revision) -> None:
        """Adds to a service's history, in one transaction with a write in the same step.

        It replaces a revision of the same generation and kind, and may drop the oldest.
        """

    def read_history(self, key: ServiceKey, done: Callable[[list[Revision] | str], None]) -> None:
        """Gives `done` all that has been archived, oldest first, or the cause of a failure."""

    def write_set(self, digest: str, content: bytes | None, done: Callable[[str], None]) -> None:
        """Stores the large part of a set, or with None removes it. It is ordered like `write`."""

    def update_dns(
        self, add: tuple[DnsName, ...], remove: tuple[DnsName, ...], done: Callable[[str], None]
    ) -> None:
        """Changes DNS, and gives `done` "" or the cause of the failure.

        Updates keep their order.
        """

    def run_notify_plugin(
        self, notify: Notify, generation: Generation, done: Callable[[str, str], None]
    ) -> None:
        """Runs the notify plugin, and gives `done` its answer and the cause if it failed."""

    def complete_route(
        self, key: ServiceKey, fpr: Fpr, missing: str, done: Callable[[Fpr | str], None]
    ) -> None:
        """Runs the routing helper, and gives `done` its FPR or the cause why there is none."""

    def examine(
        self, tenant: str, case: Case, seconds: float, done: Callable[[Ruling], None]
    ) -> None:
        """Checks an FPR's expectations with flowcheck, and calls `done` within `seconds`."""
