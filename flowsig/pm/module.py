"""What a PM is to the place where it runs, and what that place offers it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import TYPE_CHECKING, NamedTuple, Protocol

from flowsig.fpr.traffic import Claim as Claim
from flowsig.nslp.model import Pm
from flowsig.pattern import Box

if TYPE_CHECKING:
    from flowsig.compiler.ir.builder import Builder
    from flowsig.compiler.ir.statements import Label, Point
    from flowsig.compiler.ir.types import Table
    from flowsig.compiler.ir.values import Operand, Place

MAX_COUNTERS = 8
CAPTURE_COUNTERS = ("passed", "copied", "missed")
ANNOTATION_BYTES = 128
SCRATCH_BYTES = 2048


class PmError(ValueError):
    """A PM cannot run as it is given."""


class Arrival(NamedTuple):
    """Packets that come in by one port. Ports go by their positions in the PM."""

    port: int
    is_return: bool
    onward: tuple[int, ...]
    """The ports that are connected to it through the PM, in the order of the PM's ports."""
    point: Point


class Context(Protocol):
    """Where one PM's code runs. Nothing comes back from a call that sends the packet away."""

    b: Builder
    packet: Place
    """A `packet.PACKET`. A PM that rewrites a field keeps it in step, or sets `changes_frames`."""
    scratch_packet: Place
    """Another, to work in."""
    scratch: Place
    """SCRATCH_BYTES to work in, with anything in them at first. They do not outlast a `capture`."""
    arrivals: Sequence[Arrival]
    """Of one direction, or of both. A PM that needs a wire always gets both."""
    queue_ahead: int
    """The capacity of a SimpleQueue that leads straight to this PM, or 0."""

    @property
    def annotations(self) -> Place:
        """ANNOTATION_BYTES, zero at first, that stay with the packet and its copies in this PM."""

    def now(self, coarse: bool = False) -> Place:
        """Nanoseconds, on the clock of `Tables.now`. A coarse one is cheap, and lags by 20 ms."""

    def random(self) -> Place:
        """32 bits."""

    def slot(self, missing: Label) -> Operand:
        """The PM's number in the tables that all PMs of a platform share."""

    def count(self, counter: str) -> None: ...

    def drop(self, counter: str) -> None: ...

    def leave(self, port: int) -> None:
        """By an egress port a packet goes on, and by an ingress port back. It counts as passed."""

    def to_host(self) -> None:
        """Gives the frame to the host's own stack, as if it had come in like this."""

    def copy(self, point: Point) -> None:
        """A copy of the frame, as it is now, goes on from there later. `packet` is parsed anew."""

    def hold(self, point: Point, until: Operand) -> None:
        """The packet goes on from there at that time, as a copy would. Equal times keep order."""

    def punt(self, port: int) -> None:
        """Gives the frame to `Module.slow_path`, as one that came in by that port."""

    def divert(self, port: int) -> None:
        """Sends the frame through `Module.appliance`. What comes out of that leaves by the port."""

    def capture(self) -> None:
        """Copies the frame to the PM's capture. It ends in a Point, so it stands in no block."""


def leave_by(ctx: Context, chosen: Place, among: Iterable[int]) -> None:
    """For code that several arrivals share: `chosen` holds one of those ports."""
    *others, last = sorted(set(among))
    for port in others:
        with ctx.b.when(chosen == port):
            ctx.leave(port)
    ctx.leave(last)


class Rows(NamedTuple):
    """Keys, one after the other, and likewise their values."""

    keys: bytes
    values: bytes

    @classmethod
    def of(cls, pairs: Iterable[tuple[bytes, bytes]]) -> Rows:
        found = dict(pairs)
        return cls(b"".join(found), b"".join(found.values()))


class Tables(Protocol):
    """One running PM's tables, from user space. A per-CPU value is the sum of its U64 words."""

    slot: int
    """As `Context.slot`."""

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
    """From the written text to the PM's new configuration, which an update then puts in force."""
    act: Callable[[Tables, str], None] | None = None
    """A write that changes state alone, such as a reset."""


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
    """At most MAX_COUNTERS. The first is every PM's, and the context counts it."""
    keywords = Keywords()
    tables: tuple[Table, ...] = ()
    """Its own, under names of its choice. They are made anew for another configuration."""
    persistent_tables: tuple[Table, ...] = ()
    """More of its own. One outlasts a change of the configuration if its form stays the same."""
    connections: int | None = None
    """How many it may track, if it uses `conntrack`. 0 leaves that to the platform."""
    adoption_seconds: int = 0
    """For how long what `adopting` gives is of use."""
    claims: tuple[Claim, ...] = ()
    remarks: tuple[str, ...] = ()
    """What the operator should hear at set-up."""
    captures = False
    """It calls `Context.capture`, and its counters start with CAPTURE_COUNTERS."""
    changes_frames = False
    """Its context parses a frame again when it leaves."""
    forks = False
    """An ingress port may lead to several egress ports."""
    needs_wire = False
    """It works on whole frames, so a routed service refuses it."""
    uses_worker = False
    """It calls `Context.hold` or `Context.punt`, or has a periodic task."""
    can_do_without_worker = False
    """It holds only joined packets, to have them cut. So it loads where no worker can start."""
    appliance: tuple[str, ...] = ()
    """The NIC by which forward traffic leaves for an appliance, and the one by which it returns."""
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
        """Modules of one class and shape have the same code, and differ in their rows at most."""
        return self.pm.config, tuple((each.nic, each.direction) for each in self.pm.ports)

    @property
    def rewrites(self) -> bool:
        return type(self).rewritten is not Module.rewritten

    def describe(self) -> list[str]:
        """What `pm-show` prints."""
        raise NotImplementedError

    def rows(self) -> Mapping[Table, Rows]:
        """What tables hold when they are made."""
        return {}

    def handlers(self) -> Mapping[str, Handler]:
        """Beside those that every PM has."""
        return {}

    def adopting(self, earlier: Module) -> Module:
        """The PM for a share in which it had no state so far, and ran as `earlier`."""
        return self

    def carry_over(self, tables: Tables) -> None:
        """Brings its `persistent_tables` tables up to date, each time that a generation is
        loaded."""

    @classmethod
    def novelty(cls, pm: Pm) -> str:
        """What it does by default that the last release would silently leave undone."""
        return ""

    def losses(self, earlier: Module) -> Iterator[str]:
        """Which standing connections end if it replaces that configuration of the same PM."""
        if set(earlier.persistent_tables) - set(self.persistent_tables):
            yield "it forgets its state, so connections that depend on that end"

    def rewritten(self, boxes: Sequence[Box]) -> Sequence[Box]:
        """What may leave forward, of the traffic that comes in. Replies to that are let back.

        A PM that has claims, or that changes addresses or ports, must override this.
        """
        return boxes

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
        """The code for every arrival. A context may ask for it more than once."""
        for arrival in ctx.arrivals:
            ctx.b.enter(arrival.point)
            self.emit(ctx, arrival)
            ctx.leave(arrival.onward[0])

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        """A packet that comes out at the end of this code leaves by the first onward port."""
