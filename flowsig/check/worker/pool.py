"""Has a daemon's checks done in other processes, so that none can stall or exhaust the daemon."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from weakref import WeakSet, WeakValueDictionary

import msgspec

from flowsig.nslp.model import BEST_EFFORT, Expected, Fpr, NamedSet
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import Remark

MAX_AT_ONCE = 2
MAX_WAITING = 1000
"""The most checks of one tenant that may wait."""
IDLE_SECONDS = 10.0
"""A process waits that long for more work: it takes longer to start than most checks take."""
IDLE_SECONDS_AFTER_LONG, LONG_CASE = 3600.0, 1 << 18
"""After a case of so many bytes it waits longer, as it need not read the same rules again."""
MAX_SECONDS = 60
MAX_BYTES = 2 << 30
"""A check's budget ends it long before these two limits do, unless the checker has a fault."""

_MAX_LINE_LENGTH = 1 << 20
_OPEN_FOLDER = "/proc/self/fd/"


class Nesting(msgspec.Struct, frozen=True):
    """A service's expectations, as they bear on a narrower service that takes traffic from it."""

    subject: str
    """The words with which a refusal starts."""
    expectations: tuple[Expected, ...]
    inner: Fpr | None = None
    """The narrower service, if that is not the one that is asked for."""
    sets: tuple[NamedSet, ...] | None = None
    """The sets of the service whose expectations they are."""


class Case(msgspec.Struct, frozen=True):
    """A route whose expectations a daemon wants checked."""

    fpr: Fpr
    prefixes: tuple[str, ...] | None = None
    """The tenant's prefixes, if its limits apply."""
    unaffected: tuple[Expected, ...] = ()
    """The expectations in force that the change cannot break, and that so need no proof."""
    in_place: tuple[Expected, ...] = ()
    """The expectations in force for which the change leaves the same traffic to the hosts."""
    nestings: tuple[Nesting, ...] = ()

    def needs_proof(self, expected: Expected) -> bool:
        return expected.is_guard and not expected.best_effort and expected not in self.unaffected


class Ruling(msgspec.Struct, frozen=True):
    """The checker's answer to a Case."""

    refusal: str = ""
    remarks: tuple[Remark, ...] = ()
    """With a refusal, the packet's path. Without one, what could not be told."""
    is_last: bool = False
    """Whether the process ends after this answer, because it has grown too large."""
    proved: tuple[int, ...] = ()
    """The positions of the FPR's expectations that were proved."""
    premises: tuple[Premise, ...] = ()


def unproved(cause: str) -> str:
    """The refusal for a `deny` or `keep` that can be neither proved nor refuted."""
    return f"cannot be proved: {cause}; to go ahead without a proof, mark it {BEST_EFFORT}"


def without_answer(case: Case, cause: str) -> Ruling:
    """Returns the ruling for a case of which nothing can be told."""
    stated = (*case.fpr.expectations, *(e for each in case.nestings for e in each.expectations))
    if due := next(filter(case.needs_proof, stated), None):
        return Ruling(f"an expectation {unproved(f'{due}: {cause}')}")
    return Ruling(remarks=(Remark("", f"cannot tell: {cause}"),))


class CheckPool:
    """The checker's processes.

    Each tenant has one check under way at most, and tenants take turns.
    """

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(MAX_AT_ONCE)
        self._turns: WeakValueDictionary[str, _Turn] = WeakValueDictionary()
        self._idle: dict[Process, asyncio.TimerHandle] = {}
        self._knowing: WeakSet[Process] = WeakSet()

    async def rule(self, tenant: str, case: Case, seconds: float) -> Ruling:
        """Checks a case.

        One that finds no time or no place is refused, as load must not let it by.
        """
        turn = self._turns.setdefault(tenant, _Turn())
        if turn.waiting >= MAX_WAITING:
            return Ruling(f"{MAX_WAITING} checks of expectations are waiting already")
        turn.waiting += 1
        try:
            async with asyncio.timeout(seconds), turn, self._places:
                return await self._ask(case)
        except TimeoutError:
            return Ruling("its time ran out while its expectations were being checked")
        except (OSError, ValueError) as error:
            return Ruling(f"its expectations cannot be checked: {error}")
        finally:
            turn.waiting -= 1

    def close(self) -> None:
        for process in list(self._idle):
            self._end(process)

    async def _ask(self, case: Case) -> Ruling:
        process = self._take() or await _start()
        assert process.stdin and process.stdout and process.stderr
        ruling, encoded = Ruling(is_last=True), msgspec.json.encode(case)
        if len(encoded) > LONG_CASE:
            self._knowing.add(process)
        try:
            with contextlib.suppress(OSError, RuntimeError):  # It may have failed to start.
                process.stdin.write(encoded + b"\n")
            if line := await process.stdout.readline():
                ruling = msgspec.json.decode(line, type=Ruling)
                return ruling
            return _of_death(case, await process.stderr.read(), await process.wait())
        finally:
            if ruling.is_last:
                self._end(process)
            else:
                later = asyncio.get_running_loop().call_later
                self._idle[process] = later(
                    IDLE_SECONDS_AFTER_LONG if process in self._knowing else IDLE_SECONDS,
                    self._end,
                    process,
                )

    def _take(self) -> Process | None:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.returncode is None:
                return process
        return None

    def _end(self, process: Process) -> None:
        if timer := self._idle.pop(process, None):
            timer.cancel()
        with contextlib.suppress(ProcessLookupError):
            process.kill()


class _Turn(asyncio.Lock):
    waiting = 0


def _of_death(case: Case, errors: bytes, status: int) -> Ruling:
    last_words = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
    if status == -signal.SIGPROF:
        excess = f"{MAX_SECONDS} s"
    elif b"memory allocation of" in errors or last_words.startswith("MemoryError"):
        excess = f"{MAX_BYTES >> 20} MiB"
    else:
        how = f"was ended by signal {-status}" if status < 0 else f"failed: {last_words}"
        return Ruling(f"the check of its expectations {how}")
    return without_answer(case, f"the check takes more than {excess}")


async def _start() -> Process:
    """Starts a process.

    A daemon that has given up root may reach Python only by kept descriptors.
    """
    kept = [each for each in sys.path if each.startswith(_OPEN_FOLDER)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if libraries := [f"{each}/.." for each in kept if os.path.exists(f"{each}/os.py")]:
        environment["LD_LIBRARY_PATH"] = libraries[0]  # for libpython
    return await asyncio.create_subprocess_exec(
        sys.executable if os.access(sys.executable, os.X_OK) else "/proc/self/exe",
        *("-S", "-P", "-m", "flowsig.check.worker.main"),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        env=environment,
        pass_fds=[int(each.removeprefix(_OPEN_FOLDER).partition("/")[0]) for each in kept],
        limit=_MAX_LINE_LENGTH,
    )
