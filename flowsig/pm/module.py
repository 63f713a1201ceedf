"""The interface between a PM (`Module`) and the place where it runs (`Context`)."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import TYPE_CHECKING, NamedTuple, Protocol

from flowsig.compiler.ir.types import U64, Array, Type
from flowsig.fpr.traffic import Claim as Claim
from flowsig.nslp.model import Pm
from flowsig.pattern import Box

if TYPE_CHECKING:
    from flowsig.compiler.ir.builder import Builder
    from flowsig.compiler.ir.statements import Label, Point
    from flowsig.compiler.ir.types import Table
    from flowsig.compiler.ir.values import Operand, Place
    from flowsig.fpr.health import Verdict
    from flowsig.nslp.platform_api import Check

MAX_COUNTERS = 8
CAPTURE_COUNTERS = ("passed", "copied", "missed")
ANNOTATION_BYTES = 128
SCRATCH_BYTES = 2048
NO_RATE = 2**31 - 1
MAX_DRAIN_SECONDS = 120
"""The longest that an old generation stays after an update, for the packets that its PMs hold."""


class PmError(ValueError):
    """A PM cannot run as it is given."""


class Arrival(NamedTuple):
    """Packets that come in by one port. Ports go by their positions in the PM."""

    port: int
    is_return: bool
    onward: tuple[int, ...]
    """The ports that are connected to it through the PM, in the order of the PM's ports."""
    point: Point


class Rate(NamedTuple):
    """A queue that lets so many bytes of frames leave in a second."""

    bytes_a_second: int
    burst: int
    """How many nanoseconds ahead of the rate a packet may be without waiting."""


class Context(Protocol):
    """What a PM's code may use and do: on a platform, alone, or in the checker.

    Each method writes code. After one that sends the packet away, no further code runs for it.
    """

    b: Builder
    packet: Place
    """The parsed packet, a `parse.PACKET`.

    A PM that rewrites a field must update it here too, or set `changes_frames`.
    """
    scratch_packet: Place
    """A second `parse.PACKET`, for parsing a frame without disturbing the first."""
    scratch: Place
    """SCRATCH_BYTES of working memory.

    They start with any content, and do not outlast a `capture`.
    """
    arrivals: Sequence[Arrival]
    """The ways in which packets enter the PM here. One that needs a wire gets both directions."""
    queue_ahead: int
    """The capacity of a SimpleQueue that leads straight to this PM, or 0."""
    has_qdiscs: bool
    """Whether a packet that is held for a `rate` waits in a qdisc, which has a clock of its own."""

    @property
    def annotations(self) -> Place:
        """Returns ANNOTATION_BYTES that start as zeros, and stay with the packet and its copies."""

    def now(self, coarse: bool = False) -> Place:
        """Reads the clock of `Tables.now`, in nanoseconds.

        A coarse reading is cheap, and lags by 20 ms.
        """

    def random(self) -> Place:
        """Draws 32 random bits."""

    def slot(self, missing: Label) -> Operand:
        """Returns the PM's number in the tables that all PMs of a platform share."""

    def count(self, counter: str) -> None: ...

    def drop(self, counter: str) -> None: ...

    def reject(self, counter: str, port: int) -> None:
        """Drops the packet, and sends a reset or an ICMP error out by the port that it came in by.

        The caller must bound the rate, and leave out what may not be answered.
        """

    def log(self, detail: Operand, missed: Label) -> None:
        """Adds the packet to the platform's log. Call it through `allowances.log`."""

    def leave(self, port: int) -> None:
        """Sends the packet on by an egress port, or back by an ingress port, and counts it as
        passed.
        """

    def to_host(self) -> None:
        """Gives the frame to the host's own stack, as if it had come in like this."""

    def leave_xdp(self, point: Point) -> None:
        """In XDP, hands the packet to tc, where it goes on from `point`. Elsewhere it does nothing.

        Call it before the frame is lengthened at its end, for which XDP may have no room.
        """

    def copy(self, point: Point) -> None:
        """Makes a copy of the frame, which goes on from `point` later, with `packet` parsed anew.

        XDP cannot, so the whole chain runs in tc unless `leave_xdp` comes before.
        """

    def hold(self, point: Point, until: Operand, rate: int = NO_RATE) -> None:
        """Holds the packet until a time, and then goes on from `point`.

        Equal times keep their order. If the time follows from one of `Module.rates` alone, `rate`
        is that one's position. The time 0 has a GSO packet cut into segments, by the worker.
        """

    def punt(self, port: int) -> None:
        """Gives the frame to `Module.slow_path`, as one that came in by that port."""

    def divert(self, port: int, appliance: int = 0) -> None:
        """Sends the frame through one of the PM's appliances. What comes out leaves by the port."""

    def capture(self) -> None:
        """Copies the frame to the PM's capture.

        It ends in a Point, so it must not stand in a block.
        """


def leave_by(ctx: Context, chosen: Place, among: Iterable[int]) -> None:
    """Sends the packet out by the port whose number `chosen` holds, which is one of `among`."""
    *others, last = sorted(set(among))
    for port in others:
        with ctx.b.when(chosen == port):
            ctx.leave(port)
    ctx.leave(last)


class Rows(NamedTuple):
    """The rows of a table, packed for one batch call: all keys in a row, and likewise
    all values."""

    keys: bytes
    values: bytes

    @classmethod
    def of(cls, pairs: Iterable[tuple[bytes, bytes]]) -> Rows:
        found = dict(pairs)
        return cls(b"".join(found), b"".join(found.values()))


class Tables(Protocol):
    """One running PM's tables, from user space. A per-CPU value is the sum of its U64 words."""

    slot: int
    """The PM's number in the shared tables, as `Context.slot` gives it in the kernel."""

    def now(self) -> int: ...

    def items(self, table: Table) -> list[tuple[bytes, bytes]]: ...

    def get(self, table: Table, key: bytes) -> bytes | None: ...

    def put(self, table: Table, key: bytes, value: bytes) -> None: ...

    def delete(self, table: Table, key: bytes) -> None: ...


class Handler(NamedTuple):
    """Something that `pm-read` or `pm-write` can name. Each function may raise PmError."""

    summary: str
    read: Callable[[Tables], str] | None = None
    edit: Callable[[str], str] | None = None
    """Makes the PM's new configuration from the written text. An update then puts it in force."""
    act: Callable[[Tables, str], None] | None = None
    """Carries out a write that changes only state, such as a reset."""


class LogEntry(NamedTuple):
    """What a PM adds to the record of a logged packet."""

    event_type: str
    fields: Mapping[str, object]
    """They stand in an object that has the event type's name, as in Suricata's EVE."""


class Keywords(NamedTuple):
    """The keywords of a PM's configuration. Each field is names with spaces between."""

    names: str = ""
    positional: str = ""
    """These may also be given without their names, in this order."""
    repeatable: str = ""
    """Each time that one of these is given, it adds to the earlier ones."""


class Module:
    """A PM with its configuration read. The constructor raises PmError; nothing changes later."""

    counters: tuple[str, ...] = ("passed",)
    """The names of up to MAX_COUNTERS counters. The context counts the first, `passed`, itself."""
    keywords = Keywords()
    tables: tuple[Table, ...] = ()
    """The PM's own tables, under names of its choice.

    They are made anew for another configuration.
    """
    persistent_tables: tuple[Table, ...] = ()
    """The PM's tables that outlast a change of its configuration, as long as their layout stays."""
    local_tables: tuple[Table, ...] = ()
    """Those of its `persistent_tables` that are not replicated, as they hold no flow state."""
    connection_data: Type = Array(U64, 4)
    """What it keeps in the `data` of its connections, for `Layout.shared_as` to describe."""
    connections: int | None = None
    """How many connections it may track, if it uses `conntrack`. 0 leaves that to the platform."""
    adoption_seconds: int = 0
    """For how many seconds the module from `adopting` takes up connections that stood before."""
    claims: tuple[Claim, ...] = ()
    checks: tuple[Check, ...] = ()
    """The health checks that the route's tail is to make for it. It must override `rewritten`."""
    borrows_address = False
    """Whether it cannot run until `config_at` has given it the address of the tail's egress."""
    shares_ports = False
    """Whether it reads the table HOST_PORTS, which the platform then keeps up to date."""
    remarks: tuple[str, ...] = ()
    """What the operator should hear at set-up."""
    captures = False
    """Whether it calls `Context.capture`. Its counters must then start with CAPTURE_COUNTERS."""
    rejects = False
    """Whether it calls `Context.reject`."""
    logs = False
    """Whether it calls `allowances.log`."""
    changes_frames = False
    """Whether a frame must be parsed again when it leaves the PM."""
    forks = False
    """Whether an ingress port may lead to several egress ports."""
    needs_wire = False
    """Whether it works on whole frames, so that a routed service refuses it."""
    uses_worker = False
    """Whether it calls `Context.punt`, has packets cut, or has a periodic task."""
    rates: tuple[Rate, ...] = ()
    """The queues for which it calls `Context.hold`."""
    delays = False
    """Whether it calls `Context.hold` with a time that follows from none of its `rates`."""
    can_do_without_worker = False
    """Whether it needs the worker only to cut GSO packets, and so loads where none can start."""
    appliance: tuple[str, ...] = ()
    """For each appliance, the NIC by which forward traffic leaves, and that by which it returns."""
    collector: tuple[IPv4Address | IPv6Address, int] | None = None
    """Where its periodic task's datagrams go. The platform's configuration must allow the
    address."""

    def __init__(self, pm: Pm) -> None:
        self.pm = pm

    @classmethod
    def arguments(cls, pm: Pm) -> str:
        """The part of the configuration in which its `keywords` stand."""
        return pm.config

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        """Why a request may not bring this configuration, though a stored one still loads.

        The head asks this of every new or changed PM, so it must not compile anything.
        """
        return iter(())

    @property
    def code_key(self) -> Hashable:
        """Modules of one class with equal keys have the same code, and differ in their rows at
        most.
        """
        return self.pm.config, tuple((each.nic, each.direction) for each in self.pm.ports)

    @classmethod
    def longest_hold(cls, pm: Pm, queue_ahead: int) -> float:
        """For how many seconds it may hold a packet. Like `refusals`, it compiles nothing."""
        return 0

    @property
    def holds(self) -> bool:
        return self.delays or bool(self.rates)

    @property
    def rewrites(self) -> bool:
        return type(self).rewritten is not Module.rewritten

    def describe(self) -> list[str]:
        """Returns the lines that `pm-show` prints."""
        raise NotImplementedError

    def rows(self) -> Mapping[Table, Rows]:
        """Returns the rows that its tables hold when they are made."""
        return {}

    def handlers(self) -> Mapping[str, Handler]:
        """Returns its own handlers, beside those that every PM has."""
        return {}

    def verdicts(self, tables: Tables) -> dict[Check, Verdict]:
        """Reads back what `set_verdicts` has written."""
        return {}

    def set_verdicts(self, tables: Tables, verdicts: Mapping[Check, Verdict]) -> None:
        """Writes into its tables what its `checks` have found."""

    def config_at(self, outside: Sequence[IPv4Address], is_beside_host: bool) -> str:
        """Returns its configuration in a route whose tail's egresses have these addresses.

        With `is_beside_host` it runs on the tail, and may give packets to the host. Only a PM that
        `rewrites` is asked.
        """
        return self.pm.config

    def adopting(self, earlier: Module) -> Module:
        """Returns the module to run in a share where the PM ran as `earlier`, without state."""
        return self

    def carry_over(self, tables: Tables) -> None:
        """Brings its `persistent_tables` up to date, each time that a generation is loaded."""

    @classmethod
    def novelty(cls, pm: Pm) -> str:
        """Says what it does by default that the last release would silently leave undone."""
        return ""

    def losses(self, earlier: Module) -> Iterator[str]:
        """Says which standing connections end if it replaces that configuration of the same PM."""
        if set(earlier.persistent_tables) - set(self.persistent_tables):
            yield "it forgets its state, so connections that depend on that end"

    def rewritten(self, boxes: Sequence[Box]) -> Sequence[Box]:
        """Returns the traffic that may leave forward, given what comes in. Replies to that are let
        back.

        A PM that has claims, or that changes addresses or ports, must override this.
        """
        return boxes

    def log_entry(self, detail: int) -> LogEntry:
        """Says what a packet was logged for, given the detail that the code passed."""
        raise NotImplementedError

    def slow_path(self, tables: Tables, port: int, frame: bytes) -> Iterable[tuple[int, bytes]]:
        """Answers a punted frame with frames, each with the port by which it leaves."""
        return ()

    def overdue(self, tables: Tables) -> Iterable[tuple[int, bytes]]:
        """Runs about once a second after a frame was punted. Gives frames as `slow_path` does."""
        return ()

    def periodic(self, tables: Tables) -> Iterable[bytes]:
        """Runs about once a second, and gives datagrams for the collector."""
        return ()

    def write(self, ctx: Context) -> None:
        """Writes the code for every arrival. A context may ask for it more than once."""
        for arrival in ctx.arrivals:
            ctx.b.enter(arrival.point)
            self.emit(ctx, arrival)
            ctx.leave(arrival.onward[0])

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        """Writes the code for one arrival.

        A packet that falls through leaves by the first onward port.
        """
