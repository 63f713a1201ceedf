"""Rebuilds a head's lost records from the other platforms, and forgets platforms that are gone."""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct, field

from flowsig.nslp import codec, uni
from flowsig.nslp.model import Generation, Platform, ServiceKey
from flowsig.nslp.nni import Decision, Recall, Recollection, Record
from flowsig.nslp.uni import Outcome, Remark, Reply
from signald.protocol.core.events import Heard, Repair
from signald.protocol.core.state import Phase, Service, participants
from signald.protocol.head.context import HeadContext
from signald.protocol.policy import validation_error
from signald.protocol.rpc import RpcClient

PAGE_BYTES = 2 << 20
MAX_WAIT = 10.0
FETCH_WAIT = 9.75
MISSED = "its record is damaged, and no other platform has given it back yet; or apply it again"


def _order(key: ServiceKey) -> tuple[str, str, str]:
    return key.tenant, key.service, key.flow


class Recovery:
    """Serves `sigmgr recover` and `sigmgr forget`, and fetches single damaged records unasked."""

    def __init__(self, head: HeadContext, rpc: RpcClient) -> None:
        self._head, self._rpc = head, rpc
        self._missed: dict[ServiceKey, None] = {}
        self._is_fetching = False

    def miss(self, damaged: Iterable[ServiceKey]) -> None:
        """Notes the damaged records. Only a head must fetch its own; digests bring the others."""
        self._missed |= dict.fromkeys(key for key in damaged if key.head == self._head.me.name)

    def _still_missed(self) -> dict[ServiceKey, None]:
        self._missed = {key: None for key in self._missed if not self._head.table.is_decided(key)}
        return self._missed

    def missed(self, tenant: str | None) -> list[uni.ServiceInfo]:
        """Lists the services whose records are damaged and not yet recovered, as degraded."""
        cause = f"{self._head.me.name}: {MISSED}"
        keys = (key for key in self._still_missed() if tenant in (None, key.tenant))
        return [uni.ServiceInfo(key, uni.State.DEGRADED, cause=cause) for key in keys]

    def fetch(self, key: ServiceKey, holder: Platform) -> None:
        """Recovers from a platform that has reported on a service whose record is damaged.

        If that fails, the platform's next Report starts another try.
        """

        def ended(_: Reply) -> None:
            self._is_fetching = False

        if self._missed and not self._is_fetching and key in self._still_missed():
            self._is_fetching = True
            self.recover(uni.RecoverRequest(platforms=(holder,)), FETCH_WAIT, ended)

    def answer(self, head: Platform, question: Recall) -> None:
        """Sends a recovering head the next page of this platform's records of its services."""
        services = self._head.table.services
        after = question.after and _order(question.after)
        keys = [key for key in services if key.head == head.name]
        keys = sorted((key for key in keys if not after or _order(key) > after), key=_order)
        page: list[Record] = []
        size = 0
        for key in keys:
            if size > PAGE_BYTES:
                break
            page.append(services[key].record)
            size += len(codec.encode(page[-1]))
        self._head.env.send(head, Recollection(question.id, tuple(page), len(page) < len(keys)))

    def recover(
        self, request: uni.RecoverRequest, wait: float, respond: Callable[[Reply], None]
    ) -> None:
        """Starts a recovery, which waits up to `wait` seconds for each answer."""
        _RecoveryRun(self._head, self._rpc, request, min(wait, MAX_WAIT), respond).start()

    def forget(self, request: uni.ForgetRequest) -> Reply:
        """Stops waiting for a platform or, with `as_head`, removes the services that it heads."""
        head, name = self._head, request.platform
        count = 0
        for service in list(head.table.services.values()):
            record = service.record
            if request.flow not in ("", record.key.flow):
                continue
            if not request.as_head:
                others = tuple(each for each in record.pending if each.name != name)
                if len(others) < len(record.pending) and service.phase is not Phase.WRITING:
                    count += 1
                    service.change(pending=others)
                    head.table.post(service, Repair())
            elif record.key.head == name != head.me.name and record.generations:
                count += 1
                stamp = max(record.decided, record.generations[-1].stamp) + 1
                deletion = Decision(record.key, stamp, 0, stamp, record.number)
                head.table.post(service, Heard(record.head, deletion))
        what = f"headed by {name} removed" if request.as_head else f"no longer wait for {name}"
        remark = Remark(head.me.name, f"{count} service{'s' * (count != 1)} {what}")
        outcome = Outcome.DONE if count else Outcome.UNCHANGED
        return Reply(request.id, outcome, remarks=(remark,))


class _RecoveryRun(Struct):
    """Asks every platform that it can learn of, and keeps the latest decision on each service."""

    _head: HeadContext
    _rpc: RpcClient
    _request: uni.RecoverRequest
    _wait: float
    _respond: Callable[[Reply], None]
    _asked: set[str] = field(default_factory=set)
    _open: int = 0
    """The questions and set-ups that have yet to end."""
    _failures: dict[str, str] = field(default_factory=dict)
    _remarks: list[str] = field(default_factory=list)
    _is_whole: bool = False
    _found: dict[ServiceKey, dict[str, Record]] = field(default_factory=dict)

    def start(self) -> None:
        head = self._head
        self._asked.add(head.me.name)
        self._ask_all(self._request.platforms)
        self._ask_all(tuple(peer.platform for peer in head.peers.known.values()))
        for key, service in head.table.services.items():
            if key.head == head.me.name:
                self._found[key] = {}
                record = service.record
                self._ask_all(participants(record.generations, head.me.name) + record.pending)
        if not self._open:
            self._finish()

    def _ask_all(self, platforms: tuple[Platform, ...]) -> None:
        for platform in platforms:
            if platform.name not in self._asked:
                self._asked.add(platform.name)
                self._ask(platform, None)

    def _ask(self, platform: Platform, after: ServiceKey | None) -> None:
        self._open += 1
        take = partial(self._take, platform)
        self._rpc.ask(platform, Recall(0, after), Recollection, self._wait, take)

    def _take(self, platform: Platform, page: Recollection | str) -> None:
        head = self._head
        if isinstance(page, str):
            self._failures[platform.name] = page
        else:
            for record in page.records:
                if record.key.head == head.me.name and all(
                    each.key == record.key and not validation_error(each, head.me.name)
                    for each in record.generations
                ):
                    self._found.setdefault(record.key, {})[platform.name] = record
                    self._ask_all(participants(record.generations, head.me.name))
            if page.more and page.records:
                self._ask(platform, page.records[-1].key)
        self._open -= 1
        if not self._open:
            self._finish()

    def _finish(self) -> None:
        # This step counts as open too, or a set-up that ends at once would reply too early.
        self._open = 1
        unsure = [key for key, records in self._found.items() if not self._settle(key, records)]
        self._remarks += [f"{key} is not settled" for key in unsure[:20]]
        self._is_whole = not (unsure or self._failures)
        if self._is_whole:
            self._head.surveyed |= self._asked
        self._close()

    def _close(self) -> None:
        self._open -= 1
        if not self._open:
            self._head.persistence.when_saved(self._report)

    def _report(self, cause: str) -> None:
        head = self._head
        services = head.table.services
        standing = sum(bool(services[key].record.live) for key in self._found if key in services)
        asked = ", ".join(sorted(self._asked - {head.me.name})) or "no other platform"
        own = (f"services on record: {standing}; asked: {asked}", *self._remarks)
        remarks = (
            *(Remark(head.me.name, text) for text in own),
            *(Remark(name, text) for name, text in self._failures.items()),
        )
        if not self._is_whole:
            cause = cause or "not all could be recovered; what could is kept, so run it again"
        outcome, blamed = (Outcome.REFUSED, head.me.name) if cause else (Outcome.DONE, "")
        self._respond(Reply(self._request.id, outcome, blamed, cause, remarks=remarks))

    def _set_up_again(self, service: Service, generation: Generation) -> None:
        def ended(reply: Reply) -> None:
            if not reply.ok:
                self._remarks.append(f"{service.key} was under way, and fails: {reply.cause}")
            self._close()

        self._open += 1
        fpr, by_admin = generation.fpr, generation.by_admin
        self._head.jobs.set_up(service, fpr, by_admin, "recovery", ended, generation.owner)

    def _settle(self, key: ServiceKey, theirs: dict[str, Record]) -> bool:
        """Merges the others' records of a service into the head's.

        It returns False if the outcome is in doubt, because the service is busy or a platform has
        not answered.
        """
        head = self._head
        service = head.table.service(key, head.me)
        if service.phase is not Phase.IDLE:
            return False
        own = service.record
        records = [own, *theirs.values()]
        latest = max(records, key=lambda each: (each.decided, each.keep_from))
        known = {each.stamp: each for record in records for each in record.generations}
        involved = participants(known.values(), head.me.name)
        all_heard = not any(each.name in self._failures for each in involved)
        # This store's own attempts need no judging: it knows that it has not committed them.
        open_ones = [
            each
            for _, each in sorted(known.items())
            if each.stamp > latest.decided and each.epoch != head.local.epoch
        ]
        if latest is own and not own.unverified and not open_ones:
            return True
        if open_ones and not all_heard:
            return False
        decided, live, number = latest.decided, latest.live, latest.number
        head.local.pass_stamp(max(decided, *known, 0))
        if open_ones:
            # A decision of this epoch ends them all.
            decided = head.local.new_stamp()
        if live and live not in known:
            if self._failures:
                return False
            self._remarks.append(f"no platform holds {key}; set it up again")
            live, decided = 0, head.local.new_stamp()
        keep_from = latest.keep_from if live else decided
        kept = (known[each] for each in sorted(known) if each == live or keep_from <= each < live)
        service.change(
            generations=tuple(kept),
            decided=decided,
            live=live,
            keep_from=keep_from,
            number=number,
            pending=tuple({each.name: each for each in own.pending + involved}.values()),
            asked=own.asked if live == own.live else b"",
            unverified=False,
        )
        service.at_head.faults.clear()
        head.table.post(service, Repair())
        # A generation that all hold may have been committed. If one does not, it cannot have been.
        for each in reversed(open_ones):
            holders = (theirs.get(platform.name) for platform in participants([each], head.me.name))
            if all(record and record.generation(each.stamp) for record in holders):
                self._set_up_again(service, each)
                break
        return True
