"""Runs one PM on frames, in the kernel or in the interpreter. Nothing is sent anywhere."""

import contextlib
import functools
import heapq
import itertools
import struct
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from flowsig.bpf.asm import Code
from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.compiler.ebpf import partition, tc
from flowsig.compiler.headers import ETHERNET_SIZE, IP6
from flowsig.compiler.interpreter import Interpreter
from flowsig.compiler.ir.statements import Statement
from flowsig.compiler.ir.types import Table, index_key
from flowsig.fpr.sets import misuse
from flowsig.nslp.model import NamedSet
from flowsig.pattern.members import Members
from flowsig.pm import handlers
from flowsig.pm.classify import sets as classify_sets
from flowsig.pm.classify.sets import HEADS
from flowsig.pm.conntrack import tables as conntrack
from flowsig.pm.conntrack import zones
from flowsig.pm.host_ports import HOST_PORTS
from flowsig.pm.module import Module, PmError
from flowsig.pm.standalone import context
from flowsig.pm.standalone.context import CAPTURE, COPIES, COPY, RUN, STATE, Fate, StandaloneContext
from flowsig.pm.tables import InterpretedTables, KernelTables

HOST = -1
MAX_RUNS = 4096
"""The most runs of the program for one frame and its copies."""

Engine = Literal["kernel", "interp"]

_SHORTEST_TEST_RUN = ETHERNET_SIZE + IP6.size


class Output(NamedTuple):
    """A frame that has left the PM, with its port and the time."""

    port: int
    frame: bytes
    time: int


class _Waiting(NamedTuple):
    point: int
    frame: bytes
    annotations: bytes = b""


class Standalone:
    """One PM with its tables and a clock of its own, to which frames are pushed."""

    def __init__(self, module: Module, engine: Engine, sets: Sequence[NamedSet] = ()) -> None:
        self.module = module
        self.clock = 0
        self.captured: list[bytes] = []
        self.stranded = 0
        """Counts the packets that went round in circles until they were dropped."""
        self._held: list[tuple[int, int, _Waiting]] = []
        self._order = itertools.count()
        self._run = RUN.unpack(bytes(RUN.size))
        self._closer = contextlib.ExitStack()
        self.tables: KernelTables | InterpretedTables
        ctx = StandaloneContext(module)
        for name, as_ports in ctx.b.sets:
            if cause := misuse(sets, name, as_ports):
                raise PmError(cause)
        self._pages = classify_sets.pages([Members.decode(each.content) for each in sets])
        self._ports = {each.port for each in ctx.arrivals}
        made = partition.cut(ctx.whole)
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self._closer)
            (self._start_kernel if engine == "kernel" else self._start_interpreter)(made)
            for table, rows in module.rows().items():
                self.tables.fill(table, rows)
            if ctx.b.sets:
                self._fill_sets(sets)
            if module.connections is not None:
                zones.start_alone(self.tables, module.connections)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closer.close()

    @property
    def counters(self) -> dict[str, int]:
        counts = memoryview(self._run["counters"]).cast("Q")
        return dict(zip(self.module.counters, counts, strict=False))

    def push(self, frame: bytes, port: int = 0) -> list[Output]:
        """Gives the PM a frame.

        Returns what leaves at once: the frame itself, and then its copies.
        """
        if port not in self._ports:
            raise PmError(f"nothing leads on from port {port}")
        if len(frame) < ETHERNET_SIZE:
            raise PmError(f"a frame has at least {ETHERNET_SIZE} bytes, not {len(frame)}")
        return self._follow(_Waiting(port, bytes(frame)))

    def advance(self, clock: int) -> list[Output]:
        """Lets time pass until then, and gives what leaves meanwhile."""
        outputs = []
        for _ in range(len(self._held) * MAX_RUNS):
            if not self._held or self._held[0][0] > clock:
                break
            due, _, waiting = heapq.heappop(self._held)
            self.clock = max(self.clock, due)
            outputs += self._follow(waiting)
        self.clock = clock
        return outputs

    @property
    def next_due(self) -> int | None:
        """Returns when the first of the held packets goes on, or None."""
        return self._held[0][0] if self._held else None

    def read(self, handler: str) -> str:
        return handlers.read(self.module, handler, self.tables, self.counters)

    def act(self, handler: str, text: str) -> None:
        handlers.act(self.module, handler, self.tables, text)

    def time(self, frame: bytes, port: int = 0, rounds: int = 100_000) -> float:
        """Measures the nanoseconds for each packet, less the cost of parsing it and of
        a test run."""
        if not isinstance(self.tables, KernelTables):
            raise PmError("only the kernel's engine can be timed")
        frame, head = frame.ljust(_SHORTEST_TEST_RUN, b"\0"), frame[: RUN.fields["head"][1].size]
        spent = []
        for parses_only in (False, True):
            self._tell(
                _Waiting(port, frame), head=head, restored=len(head), parses_only=parses_only
            )
            spent.append(self._program.time(frame, rounds))
        return max(spent[0] - spent[1], 0)

    def _fill_sets(self, sets: Sequence[NamedSet]) -> None:
        table, rows = self._pages
        self.tables.fill(table, rows)
        for at, each in enumerate(sets):
            head = classify_sets.head(
                Members.decode(each.changes), rows.values[at * table.value.size :]
            )
            self.tables.put(HEADS, struct.pack("Q", classify_sets.head_key(each.name)), head)

    def _start_kernel(self, made: list[partition.Part]) -> None:
        module = self.module
        known = (
            *module.tables,
            *module.persistent_tables,
            *conntrack.ALL,
            HEADS,
            self._pages[0],
            HOST_PORTS,
            STATE,
            COPIES,
            partition.PARTS,
        )
        tables = {each.name: each for each in known}

        @functools.cache
        def open_map(table: Table) -> Map:
            return self._closer.enter_context(contextlib.closing(Map.create(tc.map_spec(table))))

        def load(code: Code) -> Program:
            descriptors = {name: open_map(tables[name]).descriptor for _, name in code.maps}
            program = Program.load("fs_standalone", code.link(descriptors), code.callbacks)
            return self._closer.enter_context(program)

        for index, part in enumerate(made):
            open_map(partition.PARTS)[index_key(index)] = struct.pack(
                "I", load(part.code).descriptor
            )
        self._program = load(_entry()[1])
        self._execute = self._program.run
        self.tables = KernelTables(open_map, lambda: self.clock)

    def _start_interpreter(self, made: list[partition.Part]) -> None:
        interpreter = Interpreter()
        for index, part in enumerate(made):
            interpreter.programs[partition.PARTS.name, index] = part.statements
        self._execute = functools.partial(interpreter.run, _entry()[0])
        self.tables = InterpretedTables(interpreter, lambda: self.clock)

    def _tell(self, waiting: _Waiting, **more: int | bytes) -> None:
        told = {"first": waiting.point, "length": len(waiting.frame), "clock": self.clock}
        run = RUN.pack(
            **{**self._run, **told, "annotations": waiting.annotations, "copies": 0, **more}
        )
        self.tables.put(STATE, index_key(0), run.ljust(STATE.value.size, b"\0"))

    def _follow(self, first: _Waiting) -> list[Output]:
        outputs, queue = [], deque([first])
        for _ in range(MAX_RUNS):
            if not queue:
                break
            waiting = queue.popleft()
            self._tell(waiting)
            try:
                fate, frame = self._execute(waiting.frame.ljust(_SHORTEST_TEST_RUN, b"\0"))
            except OSError as error:
                size = len(waiting.frame)
                raise PmError(f"the kernel tests no frame of {size} bytes: {error}") from None
            run = self._run = RUN.unpack((self.tables.get(STATE, index_key(0)) or b"")[: RUN.size])
            queue += self._copies(run["copies"])
            if fate in (Fate.LEFT, Fate.TO_HOST):
                outputs.append(
                    Output(run["where"] if fate == Fate.LEFT else HOST, frame, self.clock)
                )
            elif fate == Fate.PUNTED:
                answers = self.module.slow_path(self.tables, run["where"], frame)
                outputs += (Output(*each, self.clock) for each in answers)
            elif fate == Fate.HELD and run["until"] <= self.clock and not self._held:
                queue.append(_Waiting(run["where"], frame, run["annotations"]))
            elif fate == Fate.HELD:
                held = _Waiting(run["where"], frame, run["annotations"])
                heapq.heappush(self._held, (run["until"], next(self._order), held))
            self.stranded += fate == Fate.STRANDED
        self.stranded += len(queue)
        return outputs

    def _copies(self, count: int) -> list[_Waiting]:
        found = []
        for index in range(count):
            copy = COPY.unpack(self.tables.get(COPIES, index_key(index)) or b"")
            frame = copy["data"][: copy["length"]]
            if copy["point"] == CAPTURE:
                self.captured.append(frame)
            else:
                found.append(_Waiting(copy["point"], frame, copy["annotations"]))
        return found


@functools.cache
def _entry() -> tuple[list[Statement], Code]:
    statements = context.entry().statements
    return statements, tc.generate(statements)
