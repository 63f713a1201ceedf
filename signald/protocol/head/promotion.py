"""Serves `sigmgr promote`: makes this replica of a dead head the coordinator of its services."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from flowsig.nslp import uni
from flowsig.nslp.model import Term, rank
from flowsig.nslp.nni import MAX_HEIRS, Record
from flowsig.nslp.uni import Outcome, Remark, Reply
from signald.protocol import terms
from signald.protocol.core.events import Promoted
from signald.protocol.core.state import Service, participants
from signald.protocol.head.context import HeadContext
from signald.protocol.head.recall import Census
from signald.protocol.policy import validation_error
from signald.protocol.rpc import RpcClient

MAX_WAIT = 5.0
LEFT_OUT = "this platform was left out of the latest generation; promote another replica"


def _is_joining(me: str, own: Record, latest: Record) -> bool:
    """Whether it has only prepared the service, which may be running without it."""
    has_missed_one = any(each.number > latest.number + 1 for each in own.generations)
    return own.current is None and (me != own.key.head or has_missed_one)


class Promotion:
    """Asks all platforms of those services, the old head too, and begins a term for each."""

    def __init__(
        self,
        head: HeadContext,
        rpc: RpcClient,
        request: uni.PromoteRequest,
        wait: float,
        respond: Callable[[Reply], None],
    ) -> None:
        self._head, self._request, self._respond = head, request, respond
        self._services = list(filter(self._is_meant, head.table.services.values()))
        keys, wait = {each.key for each in self._services}, min(wait / 3, MAX_WAIT)
        self._census = Census(head, rpc, wait, lambda each: each.key in keys, self._finish)
        self._doubts: list[str] = []
        self._taken, self._refused = Counter[str](), Counter[str]()

    def start(self) -> None:
        records, me = [each.record for each in self._services], self._head.me.name
        known = (e for each in records for e in (each.head, *participants(each.generations, me)))
        self._census.start(known)

    def _is_meant(self, service: Service) -> bool:
        record, me = service.record, self._head.me.name
        if record.coordinator == me or self._request.platform not in ("", record.coordinator):
            return False
        if not record.generations:
            # Its first head must be able to set a deleted service up again.
            return record.key.head == me
        return any(each.position(me) == 0 for each in record.generations)

    def _finish(self) -> None:
        for service in filter(self._is_meant, self._services):
            old = service.record.coordinator
            result = self._head.persistence.error or self._merged(service)
            if isinstance(result, str):
                self._refused[result] += 1
            else:
                self._taken[old] += 1
                self._head.table.post(service, Promoted(result))
        self._head.persistence.when_saved(self._report)

    def _merged(self, service: Service) -> Record | str:
        """Returns the first record of the new term, or why there is none."""
        head, census, own = self._head, self._census, service.record
        me, records = head.me.name, {**census.found.get(own.key, {}), head.me.name: own}
        held = [each for record in records.values() for each in record.generations]
        seen = (*(each.term for each in records.values()), *(each.term for each in held))
        number, leader = max(map(rank, seen))
        leader = leader or own.key.head
        if leader in census.asked and leader not in census.failures:
            return f"{leader} still answers, and stays the coordinator"
        # One that is alive and out of reach may have been promoted already, or may be next.
        heads = {each.name for generation in held for each in generation.members[0]}
        if rivals := sorted(heads.intersection(self._request.alive, census.failures)):
            return f"{rivals[0]} is a replica of the head too, and is alive, but does not answer"
        latest = self._latest(service, records)
        current = next((each for each in held if each.stamp == latest.live), None)
        if latest.live and (current is None or current.position(me) != 0):
            return LEFT_OUT
        if not latest.live and _is_joining(me, own, latest):
            # To lead with nothing would delete the running service.
            return LEFT_OUT
        if current and (cause := validation_error(current, me)):
            return cause
        if any((rank(each.term), each.stamp) > latest.order[:2] for each in held):
            self._doubts.append(f"a change of {own.key} was under way, and is dropped")
        head.local.pass_stamp(max(e.decided for e in records.values()))
        head.local.pass_stamp(max((each.stamp for each in held), default=0))
        decided, term = head.local.new_stamp(), Term(number + 1, head.me, terms.lineage(latest))
        others = (*(each.head for each in records.values()), *participants(held, me))
        # The old head may have been told that these are dead, so they must not hold updates up.
        former = [each for each in latest.former_heads if each.name not in (me, leader)]
        heirs = dict.fromkeys((*(each.name for each in former), *own.heirs_with(current)))
        return replace(
            own,
            head=head.me,
            generations=(current,) if current else (),
            decided=decided,
            live=latest.live,
            keep_from=decided,
            number=latest.number,
            pending=tuple({e.name: e for e in (*former, *others) if e.name != me}.values()),
            term=term,
            decided_term=term,
            heirs=tuple(heirs)[-MAX_HEIRS:],
            presumed_dead=(leader,) * (leader != me) + tuple(each.name for each in former),
            former_heads=(),
        )

    def _latest(self, service: Service, records: dict[str, Record]) -> Record:
        """Returns the latest decision. What is only prepared may have been refused, and goes."""
        latest = max(records.values(), key=lambda each: each.order)
        running = service.record.generation(service.share.active)
        if running is None or running.position(self._head.me.name) != 0:
            return latest
        if (rank(running.term), running.stamp) <= latest.order[:2]:
            return latest
        # A replica of the head opens only what is committed, so its store is behind.
        stamps = {"decided": running.stamp, "live": running.stamp}
        return replace(latest, **stamps, number=running.number, decided_term=running.term)

    def _report(self, cause: str) -> None:
        me, request = self._head.me.name, self._request
        own = [f"services taken over from {name}: {count}" for name, count in self._taken.items()]
        refusals = [f"{why} (services: {count})" for why, count in self._refused.items()]
        remarks = (
            *(Remark(me, text) for text in (*own, *self._doubts[:20])),
            *(Remark(name, text) for name, text in self._census.failures.items()),
        )
        if self._taken and cause:
            cause = f"the new term counts only once it is stored: {cause}"
            self._respond(Reply(request.id, Outcome.UNKNOWN, me, cause, remarks=remarks))
        elif self._taken:
            remarks += tuple(Remark(me, f"not taken over: {each}") for each in refusals)
            self._respond(Reply(request.id, Outcome.DONE, remarks=remarks))
        elif refusals:
            self._respond(Reply(request.id, Outcome.REFUSED, me, "; ".join(refusals)))
        elif self._head.table.inherited:
            remark = Remark(me, "it has been promoted already")
            self._respond(Reply(request.id, Outcome.UNCHANGED, remarks=(remark,)))
        else:
            cause = f"it is no replica of {request.platform or 'any head'}"
            self._respond(Reply(request.id, Outcome.REFUSED, me, cause))
