"""Keeps the large parts of sets, by their digests: in memory, on disk, and from other platforms.

Every platform of a route stores them before it loads a generation. So any of them can hand them to
one that has lost its store or has been away, and a promoted replica has all that a head needs.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from flowsig.fpr import sets
from flowsig.nslp.model import Fpr, Generation, NamedSet, Platform
from flowsig.nslp.nni import SetFetch, SetPiece
from flowsig.pattern.members import MAX_BYTES
from flowsig.text import quoted
from signald.protocol.core.environment import Environment
from signald.protocol.core.table import ServiceTable
from signald.protocol.rpc import RpcClient
from signald.protocol.shares.uploads import Uploads

SWEEP_SECONDS = 10.0
_PIECE_BYTES = 2 << 20
_PIECE_WAIT = 5.0

log = logging.getLogger(__name__)


class SetContents:
    def __init__(self, env: Environment, me: str, table: ServiceTable, rpc: RpcClient) -> None:
        self._env, self._me, self._table, self._rpc = env, me, table, rpc
        self.held: dict[str, bytes] = {}
        self.uploads = Uploads()
        self._stored: set[str] = set()
        self._waiting: dict[str, list[Callable[[str], None]]] = {}
        self._unused: set[str] = set()
        self._is_sweeping = False

    def start(self, stored: Mapping[str, bytes]) -> None:
        self.held, self._stored = dict(stored), set(stored)
        if stored:
            self.watch()

    def keep(self, digest: str, content: bytes) -> None:
        """Holds a content for some seconds, and from then on while a generation names it."""
        self.held[digest] = content
        self._unused.discard(digest)
        self.watch()

    def drop_spare(self, digests: list[str]) -> None:
        """Forgets those of the contents that nothing names, without waiting for the sweep."""
        for digest in set(digests) - self._named():
            self._drop(digest)

    def filled(self, fpr: Fpr) -> Fpr:
        return replace(fpr, sets=sets.filled(fpr.sets, self.held)) if fpr.sets else fpr

    def lacks(self, generation: Generation) -> bool:
        return any(e.digest and e.digest not in self._stored for e in generation.fpr.sets)

    def ensure(self, generation: Generation, done: Callable[[str], None]) -> None:
        """Gets all that a generation `lacks` onto the disk. `done` gets "" or why that failed."""
        lacking = {
            e.digest: e for e in generation.fpr.sets if e.digest and e.digest not in self._stored
        }
        causes: list[str] = []

        def take(one: NamedSet, cause: str) -> None:
            causes.append(cause and f"set {quoted(one.name)}: {cause}")
            if len(causes) == len(lacking):
                done(max(causes))

        others = [each for each in generation.platforms if each.name != self._me]
        others.sort(key=lambda each: each.name != generation.coordinator)
        self.watch()
        for digest, one in lacking.items():
            waiting = self._waiting.setdefault(digest, [])
            waiting.append(partial(take, one))
            if len(waiting) == 1:
                self._env.call_later(0, partial(self._fetch, digest, others, []))

    def _fetch(self, digest: str, sources: list[Platform], pieces: list[bytes]) -> None:
        def take(answer: SetPiece | str) -> None:
            if isinstance(answer, str) or not answer.data or answer.total > MAX_BYTES:
                self._fetch(digest, sources[1:], [])
            elif offset + len(answer.data) < answer.total:
                self._fetch(digest, sources, [*pieces, answer.data])
            else:
                if sets.digest_of(content := b"".join([*pieces, answer.data])) == digest:
                    self.keep(digest, content)
                self._fetch(digest, sources[1:], [])

        offset = sum(map(len, pieces))
        if digest in self.held:
            self._env.write_set(digest, self.held[digest], partial(self._end, digest))
        elif sources:
            self._rpc.ask(sources[0], SetFetch(0, digest, offset), SetPiece, _PIECE_WAIT, take)
        else:
            self._end(digest, "no platform that answers has its contents; load it again")

    def _end(self, digest: str, cause: str) -> None:
        if not cause:
            self._stored.add(digest)
        for done in self._waiting.pop(digest):
            done(cause)

    def answer(self, sender: Platform, question: SetFetch) -> None:
        """Only a platform that was given the generation knows the digest."""
        content = self.held.get(question.digest, b"")
        piece = content[question.offset : question.offset + _PIECE_BYTES]
        self._env.send(sender, SetPiece(question.id, len(content), piece))

    def watch(self) -> None:
        """Starts the sweeps, which a platform without large sets does without."""
        if not self._is_sweeping:
            self._is_sweeping = True
            self._env.call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping, named = False, self._named()
        for digest in self._unused - named:
            self._drop(digest)
        self._unused = self.held.keys() - named
        # A share that was taken over from the kernel came without its contents.
        for service in self._table.services.values():
            if (current := service.record.current) and self.lacks(current):
                self.ensure(current, partial(_complain, current))
        self.uploads.sweep()
        if self.held or self.uploads:
            self.watch()

    def _drop(self, digest: str) -> None:
        self.held.pop(digest, None)
        if digest in self._stored:
            self._stored.remove(digest)
            self._env.write_set(digest, None, lambda _: None)

    def _named(self) -> set[str]:
        earlier = (e for each in self._table.services.values() for e in each.record.earlier_sets)
        return {*(each.digest for each in self._sets_in_use()), *earlier, *self._waiting}

    def _sets_in_use(self) -> Iterator[NamedSet]:
        for service in self._table.services.values():
            held = (*service.record.generations, *service.disk.saved.generations)
            for generation in (*held, *([service.attempt.generation] if service.attempt else ())):
                yield from generation.fpr.sets
            for job in service.at_head.jobs:
                for fpr in (job.fpr, getattr(job.request, "fpr", None)):
                    yield from fpr.sets if fpr else ()
                yield from [job.set_change.entries] if job.set_change else ()


def _complain(generation: Generation, cause: str) -> None:
    if cause:
        log.warning("%s: %s", generation.key, cause)
