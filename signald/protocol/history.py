"""Keeps the earlier generations of a service, at its head and at each replica of the head.

A generation is archived when a later one or a deletion replaces it, in the same write as that
decision. Each replica does so by itself, and fetches from the others what it has missed.
"""

from collections.abc import Callable
from functools import partial

from flowsig.middleboxes.bras import passwords
from flowsig.nslp import codec
from flowsig.nslp.model import ChangeNote, Generation, Platform, ServiceKey
from flowsig.nslp.nni import HistoryFetch, HistoryPage, Record
from flowsig.nslp.uni import Revision
from signald.protocol.core.environment import Environment
from signald.protocol.core.state import Service, other_heads
from signald.protocol.core.table import ServiceTable
from signald.protocol.rpc import RpcClient

FETCH_AFTER, FETCH_AGAIN_AFTER = 0.5, 10.0
_FETCH_WAIT = 5.0
_PAGE_BYTES = 1 << 20


def revision_of(generation: Generation) -> Revision:
    """Returns a generation as the history has it. Of 2b4f961's, only the time is known."""
    return Revision(
        generation.number,
        generation.note or ChangeNote(generation.stamp),
        fpr=None if passwords.in_clear(generation.fpr) else generation.fpr,
        amended=generation.amended,
        by_admin=generation.by_admin,
        folder=generation.folder,
    )


def archive(
    env: Environment, me: str, record: Record, new: Generation | None, deletion: ChangeNote | None
) -> tuple[str, ...]:
    """Archives the generation in force, if this replaces it. Returns the new `earlier_sets`."""
    old = record.current
    if old is None or old.position(me) != 0 or (new and new.number == old.number):
        return record.earlier_sets if new else ()
    env.archive(record.key, revision_of(old))
    if deletion:
        env.archive(record.key, Revision(old.number, deletion, is_deletion=True))
    if new is None:
        return ()
    stated = {each.digest for each in old.fpr.sets if each.digest and not each.is_kept}
    return tuple(sorted(stated - {each.digest for each in new.fpr.sets})) or record.earlier_sets


class History:
    """Reads a service's history, and keeps it alike at the replicas of its head."""

    def __init__(self, env: Environment, me: str, table: ServiceTable, rpc: RpcClient) -> None:
        self._env, self._me, self._table, self._rpc = env, me, table, rpc

    def read(self, service: Service, done: Callable[[list[Revision] | str], None]) -> None:
        """Gives `done` the revisions, oldest first and with the one in force, or else a cause."""

        def take(found: list[Revision] | str) -> None:
            record = service.record
            if isinstance(found, str):
                done(found)
            elif current := record.current:
                # A later number is left from a change that a promotion has discarded.
                done([*(e for e in found if e.generation < current.number), revision_of(current)])
            else:
                done([each for each in found if each.generation <= record.number])

        self._env.read_history(service.key, take)

    def follow(self, service: Service) -> None:
        """Has missing revisions fetched soon, if the generation or the head's replicas are new."""
        current = service.record.current
        if not (current and current.stages and current.number > 1):
            return
        state = current.note, current.stages[0], service.record.term
        if service.history_at != state and current.position(self._me) == 0:
            service.history_at = state
            for platform in other_heads(current, self._me):
                self._env.call_later(FETCH_AFTER, partial(self._begin, service, platform, state))

    def _begin(
        self, service: Service, platform: Platform, state: object, pause: float = FETCH_AGAIN_AFTER
    ) -> None:
        held: set[tuple[int, bool]] = set()
        seen: set[int] = set()

        def is_wanted() -> bool:
            return service.history_at == state and self._shares_with(platform, service.key)

        def again(next_pause: float) -> None:
            self._env.call_later(pause, partial(self._begin, service, platform, state, next_pause))

        def start(found: list[Revision] | str) -> None:
            if not isinstance(found, str):
                held.update((each.generation, each.is_deletion) for each in found)
                seen.update(each.note.time for each in found)
                fetch(has_fetched=False)

        def fetch(*, has_fetched: bool) -> None:
            question = HistoryFetch(0, service.key, tuple(sorted(seen)))
            self._rpc.ask(platform, question, HistoryPage, _FETCH_WAIT, partial(take, has_fetched))

        def take(has_fetched: bool, page: HistoryPage | str) -> None:
            if not is_wanted():
                return
            if isinstance(page, str):
                again(pause)
                return
            new = [each for each in page.revisions if each.note.time not in seen]
            seen.update(each.note.time for each in new)
            # After a promotion two may differ on a generation, and then the coordinator is right.
            is_right = platform.name == service.record.coordinator
            wanted = [e for e in new if is_right or (e.generation, e.is_deletion) not in held]
            for each in wanted:
                self._env.archive(service.key, each)
            if new:
                fetch(has_fetched=has_fetched or bool(wanted))
            elif has_fetched:
                # The disk may have been full, so it looks again, and ever more seldom.
                again(2 * pause)

        if is_wanted():
            self._env.read_history(service.key, start)

    def answer(self, sender: Platform, question: HistoryFetch) -> None:
        """Sends the newest revisions that another replica of the head lacks."""

        def send(found: list[Revision] | str) -> None:
            page, size, known = [], 0, set(question.known)
            for each in () if isinstance(found, str) else reversed(found):
                if each.note.time not in known and size < _PAGE_BYTES:
                    page.append(each)
                    size += len(codec.encode(each))
            self._env.send(sender, HistoryPage(question.id, tuple(page)))

        if self._shares_with(sender, question.key):
            self._env.read_history(question.key, send)

    def _shares_with(self, platform: Platform, key: ServiceKey) -> bool:
        service = self._table.services.get(key)
        current = service.record.current if service else None
        return current is not None and current.position(platform.name) == 0
