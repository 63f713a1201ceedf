"""Rebuilds a head's lost records from the other platforms, and forgets platforms that are gone."""

from collections.abc import Callable, Iterable

from flowsig.nslp import uni
from flowsig.nslp.model import Generation, Platform, ServiceKey, Term, rank
from flowsig.nslp.nni import Decision, Recall, Record
from flowsig.nslp.uni import Outcome, Remark, Reply
from signald.protocol import terms
from signald.protocol.core.events import Heard, Repair, TermHeard
from signald.protocol.core.state import Phase, Service, participants
from signald.protocol.head import absence, recall
from signald.protocol.head.context import HeadContext
from signald.protocol.head.promotion import Promotion
from signald.protocol.policy import validation_error
from signald.protocol.rpc import RpcClient

MAX_WAIT = 10.0
FETCH_WAIT = 9.75
MISSED = "its record is damaged, and no other platform has given it back yet; or apply it again"


def _may_lead(generation: Generation, me: str) -> bool:
    """Whether this platform can run it as its head. Another may have made it, in another term."""
    if generation.coordinator == me:
        return True
    return generation.position(me) == 0 and not validation_error(generation, me)


def _stands(record: Record, term: Term | None) -> bool:
    """Whether it has a decision that the promotion to this term has not discarded."""
    is_earlier = rank(record.decided_term) < rank(term)
    return bool(record.decided) and not (term and is_earlier and terms.discards(record, term))


class Recovery:
    """Serves `sigmgr recover`, `promote` and `forget`, and fetches damaged records unasked."""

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
        """Answers a platform that recovers, or is being promoted."""
        recall.answer(self._head, head, question)

    def note_alive(self, platform: Platform) -> None:
        absence.note_alive(self._head, platform)

    def promote(
        self, request: uni.PromoteRequest, wait: float, respond: Callable[[Reply], None]
    ) -> None:
        Promotion(self._head, self._rpc, request, wait, respond).start()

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
                if record.coordinator != head.me.name or service.phase is Phase.WRITING:
                    continue
                if absence.presume_dead(service, name) or len(others) < len(record.pending):
                    count += 1
                    service.change(pending=others)
                    head.table.post(service, Repair())
            elif record.coordinator == name != head.me.name and record.generations:
                count += 1
                stamp = max(record.decided, record.generations[-1].stamp) + 1
                deletion = Decision(record.key, stamp, 0, stamp, record.number, term=record.term)
                head.table.post(service, Heard(record.head, deletion))
        what = f"headed by {name} removed" if request.as_head else f"no longer wait for {name}"
        remark = Remark(head.me.name, f"{count} service{'s' * (count != 1)} {what}")
        outcome = Outcome.DONE if count else Outcome.UNCHANGED
        return Reply(request.id, outcome, remarks=(remark,))


class _RecoveryRun:
    """Asks every platform that it can learn of, and keeps the latest decision on each service."""

    def __init__(
        self,
        head: HeadContext,
        rpc: RpcClient,
        request: uni.RecoverRequest,
        wait: float,
        respond: Callable[[Reply], None],
    ) -> None:
        self._head, self._request, self._respond = head, request, respond
        census = recall.Census(
            head, rpc, wait, lambda e: e.coordinator == head.me.name, self._finish
        )
        self._census = census
        self._asked, self._failures, self._found = census.asked, census.failures, census.found
        self._open = 0
        """The set-ups that have yet to end."""
        self._remarks: list[str] = []
        self._is_whole = False

    def start(self) -> None:
        head = self._head
        platforms = [*self._request.platforms, *(e.platform for e in head.peers.known.values())]
        for key, service in head.table.services.items():
            if (record := service.record).coordinator == head.me.name:
                self._found[key] = {}
                platforms += participants(record.generations, head.me.name) + record.pending
        self._census.start(platforms)

    def _finish(self) -> None:
        # This step counts as open too, or a set-up that ends at once would reply too early.
        self._open = 1
        self._found = {key: each for key, each in self._found.items() if self._leads(key, each)}
        unsure = [key for key, records in self._found.items() if not self._settle(key, records)]
        self._remarks += [f"{key} is not settled" for key in unsure[:20]]
        self._is_whole = not (unsure or self._failures)
        if self._is_whole:
            self._head.surveyed |= self._asked.keys()
        self._close()

    def _leads(self, key: ServiceKey, theirs: dict[str, Record]) -> bool:
        """Takes the highest term in these records, and returns whether it is this platform's."""
        table = self._head.table
        for name, term in ((name, each.term) for name, each in theirs.items()):
            # A store that was lost no longer knows who has been a replica of the head.
            if term and terms.is_credible(None, self._asked[name], term):
                table.post(table.service(key, term.coordinator), TermHeard(term))
        return table.coordinator(key) == self._head.me.name

    def _close(self) -> None:
        self._open -= 1
        if not self._open:
            self._head.persistence.when_saved(self._report)

    def _report(self, cause: str) -> None:
        head = self._head
        services = head.table.services
        standing = sum(bool(services[key].record.live) for key in self._found if key in services)
        asked = ", ".join(sorted(self._asked)) or "no other platform"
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
        latest = max(records, key=lambda each: (_stands(each, own.term), each.order))
        known = {each.stamp: each for record in records for each in record.generations}
        involved = participants(known.values(), head.me.name)
        all_heard = not any(each.name in self._failures for each in involved)
        # This store's own attempts need no judging: it knows that it has not committed them.
        open_ones = [
            each
            for _, each in sorted(known.items())
            if each.stamp > latest.decided and each.epoch != head.local.epoch
            if rank(each.term) == rank(own.term)
        ]
        if latest is own and not own.unverified and not open_ones:
            return True
        if open_ones and not all_heard:
            return False
        decided, live, number = latest.decided, latest.live, latest.number
        head.local.pass_stamp(max(decided, *known, 0))
        is_outdated = rank(latest.decided_term) != rank(own.term)
        if open_ones or is_outdated:
            # A decision of this epoch ends them all.
            decided = head.local.new_stamp()
        if live in known and not _may_lead(known[live], head.me.name):
            if known[live].position(head.me.name) != 0:
                heir = known[live].members[0][0].name
                self._remarks.append(f"{key} has other heads; stop sigmgr here, and promote {heir}")
            return False
        if live and live not in known:
            if self._failures:
                return False
            self._remarks.append(f"no platform holds {key}; set it up again")
            live, decided = 0, head.local.new_stamp()
        keep_from = latest.keep_from if live and not is_outdated else decided
        kept = (known[each] for each in sorted(known) if each == live or keep_from <= each < live)
        kept = (each for each in kept if _may_lead(each, head.me.name))
        service.change(
            generations=tuple(kept),
            decided=decided,
            live=live,
            keep_from=keep_from,
            number=number,
            pending=tuple({each.name: each for each in own.pending + involved}.values()),
            asked=own.asked if live == own.live else b"",
            unverified=False,
            decided_term=own.term,
            heirs=own.heirs_with(known.get(live)),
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
