"""Collects the other platforms' records of the services that this one may coordinate."""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from flowsig.nslp import codec
from flowsig.nslp.model import Platform, ServiceKey
from flowsig.nslp.nni import Recall, Recollection, Record
from signald.protocol.core.state import participants
from signald.protocol.head.context import HeadContext
from signald.protocol.policy import validation_error
from signald.protocol.rpc import RpcClient

PAGE_BYTES = 2 << 20


def _order(key: ServiceKey) -> tuple[str, str, str, str]:
    return key.tenant, key.service, key.flow, key.head


def answer(head: HeadContext, asker: Platform, question: Recall) -> None:
    """Sends the next page of this platform's records of the services that the asker may lead."""
    services = head.table.services
    after = question.after and _order(question.after)
    keys = [key for key, each in services.items() if each.record.may_lead(asker.name)]
    keys = sorted((key for key in keys if not after or _order(key) > after), key=_order)
    page: list[Record] = []
    size = 0
    for key in keys:
        if size > PAGE_BYTES:
            break
        record = services[key].record
        heads = {each.name for held in record.generations for each in held.fpr.heads}
        # One that has left the route has no business with its rules and secrets.
        is_concerned = asker.name in (record.coordinator, *heads)
        page.append(record if is_concerned else replace(record, generations=()))
        size += len(codec.encode(page[-1]))
    head.env.send(asker, Recollection(question.id, tuple(page), len(page) < len(keys)))


class Census(Struct):
    """Asks some platforms, and all that their records name. Then it calls `done`."""

    _head: HeadContext
    _rpc: RpcClient
    _wait: float
    _concerns: Callable[[Record], bool]
    """Whether to ask the platforms that this record names, too."""
    _done: Callable[[], None]
    asked: dict[str, Platform] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    found: dict[ServiceKey, dict[str, Record]] = field(default_factory=dict)
    """For each service, the records by the platform that has them."""
    _open: int = 0

    def start(self, platforms: Iterable[Platform]) -> None:
        self._ask_all(platforms)
        if not self._open:
            self._done()

    def _ask_all(self, platforms: Iterable[Platform]) -> None:
        for platform in platforms:
            if platform.name not in self.asked and platform.name != self._head.me.name:
                self.asked[platform.name] = platform
                self._ask(platform, None)

    def _ask(self, platform: Platform, after: ServiceKey | None) -> None:
        self._open += 1
        take = partial(self._take, platform)
        self._rpc.ask(platform, Recall(0, after), Recollection, self._wait, take)

    def _take(self, platform: Platform, page: Recollection | str) -> None:
        if isinstance(page, str):
            self.failures[platform.name] = page
        else:
            for record in filter(_is_sound, page.records):
                self.found.setdefault(record.key, {})[platform.name] = record
                if self._concerns(record):
                    self._ask_all((*participants(record.generations, ""), record.head))
            if page.more and page.records:
                self._ask(platform, page.records[-1].key)
        self._open -= 1
        if not self._open:
            self._done()


def _is_sound(record: Record) -> bool:
    return all(
        each.key == record.key and not validation_error(each, each.coordinator)
        for each in record.generations
    )
