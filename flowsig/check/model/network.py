"""What is checked: boxes, each with the code that a platform would run, and the edges around."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from flowsig.nslp.model import Fpr, NamedSet
from flowsig.pipeline.antispoof import drop_unreadable
from flowsig.pm.module import Context, Module
from flowsig.symbolic.context import LONG_LIST, Code, Passage, code_of

UNTAKEN = "untaken"
"""The counter under which an interface drops what is not its service's traffic."""
NOT_TRANSIT = "not-transit"
"""The counter for what no filter could take, such as multicast or packets for the platform."""


class Origin(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class BuildError(ValueError):
    """The network cannot be built, because no platform would run it."""

    def __init__(self, cause: str, origin: Origin | None = None) -> None:
        super().__init__(f"{origin}: {cause}" if origin else cause)
        self.cause, self.origin = cause, origin


@dataclass(eq=False)
class Box:
    """A PM, or what a platform does at an interface or for an action."""

    name: str
    module: Module
    passages: tuple[Passage, ...]
    kind: str = "PM"
    """`PM`, `interface`, `action`, or the `junction` at which connections meet."""
    platform: str = ""
    service: str = ""
    tenant: str = ""
    origin: Origin | None = None
    configured_at: Origin | None = None
    """Where the first line of its configuration stands."""
    line_origins: Callable[[int], Origin | None] = lambda _: None
    """Finds the file and line of a configuration's line, where those do not follow each other."""
    queue_ahead: int = 0
    unknown: str = ""
    """Why its code does not tell what it does, if that is so."""
    after_changes: frozenset[int] = frozenset()
    """The ports at which frames come from a PM that may have made them unreadable."""
    repetition: int = 0
    """How many boxes ahead of it in a row have the same configuration."""
    sets: tuple[NamedSet, ...] = field(default=(), repr=False)
    """The sets of its service."""
    links: dict[int, Link | Edge] = field(default_factory=dict, repr=False)
    """Where each port leads. A packet that leaves by any other port is dropped."""

    @cached_property
    def code(self) -> Code:
        module = self.module
        names = tuple(each.name for each in module.pm.ports if module.forks)
        same = type(module), module.code_key, module.pm.config, module.tables, names
        return code_for(_Source(module, same, self.passages, self.queue_ahead, self.after_changes))

    @property
    def identity(self) -> object:
        """Names the box within its network.

        A PM that an update keeps has the same identity after it.
        """
        if self.kind != "PM":
            return self
        whose = self.tenant, self.service, self.platform, self.repetition
        place = self.passages, self.queue_ahead, self.after_changes
        used = {name for name, _ in self.code.sets} if self.sets else set()
        members = tuple(each.identity for each in self.sets if each.name in used)
        return whose, type(self.module), self.module.pm, place, members

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}" + (f" on {self.platform}" if self.platform else "")

    def origin_of(self, line: int) -> Origin | None:
        """Returns the file and line of a line of its configuration."""
        if not self.configured_at:
            return self.origin
        file, first = self.configured_at
        return self.line_origins(line) or Origin(file, first + max(line, 1) - 1)

    def join(self, port: int, target: Link | Edge) -> None:
        self.links[port] = target
        if self.module.changes_frames and isinstance(target, Link):
            target.box.after_changes |= {target.port}


@dataclass(frozen=True)
class _Source:
    """What a box's code is written from. Equal sources give the same code and the same listings."""

    module: Module = field(compare=False)
    same: object
    passages: tuple[Passage, ...]
    queue_ahead: int
    after_changes: frozenset[int]


class _Preceded(Module):
    def __init__(self, source: _Source) -> None:
        super().__init__(source.module.pm)
        self._source = source

    def write(self, ctx: Context) -> None:
        b, outer, inner = ctx.b, ctx.arrivals, []
        for arrival in outer:
            inner.append(arrival._replace(point=b.point()))
            b.enter(arrival.point)
            if arrival.port in self._source.after_changes:
                drop_unreadable(b, ctx.packet, ctx.drop)
            b.go(inner[-1].point)
        ctx.arrivals = inner
        self._source.module.write(ctx)
        ctx.arrivals = outer


@lru_cache(256)
def code_for(source: _Source) -> Code:
    """Has a box's module write its code. It is cached."""
    module = _Preceded(source) if source.after_changes else source.module
    return code_of(module, source.passages, source.queue_ahead)


class Link(NamedTuple):
    box: Box
    port: int


@dataclass(eq=False)
class Edge:
    """A place where hosts are. Clients send in at an ingress, and servers answer at an egress."""

    name: str
    is_ingress: bool
    entry: Link | None = field(default=None, repr=False)
    """Where what the hosts send arrives."""
    platform: str = ""
    nic: str = ""
    """With `platform`, it tells which edges of several services face the same hosts."""
    service: str = ""
    tenant: str = ""
    takes: str = ""
    """A pattern for what is meant to come in here. Empty for all."""
    narrower: list[Edge] = field(default_factory=list, repr=False)
    """The edges of other services that take some of its traffic away."""

    @property
    def sets(self) -> tuple[NamedSet, ...]:
        return self.entry.box.sets if self.entry else ()

    @property
    def place(self) -> object:
        """Returns a key that is equal for edges that face the same hosts."""
        return (self.platform, self.nic) if self.nic else self

    @property
    def title(self) -> str:
        return self.name + (f" on {self.platform}" if self.platform else "")


@dataclass(eq=False)
class Network:
    """The boxes to be checked, and the edges at which packets enter and leave them."""

    boxes: list[Box]
    edges: list[Edge]
    routes: tuple[tuple[Fpr, object], ...] = ()
    """The routes that it was built from, if any, each with its tenant's limits."""

    @property
    def has_long_list(self) -> bool:
        wordy = (box for box in self.boxes if len(box.module.pm.config) > 4 * LONG_LIST)
        return any(box.code.has_long_list for box in wordy)

    @property
    def ingresses(self) -> list[Edge]:
        return [each for each in self.edges if each.is_ingress]
