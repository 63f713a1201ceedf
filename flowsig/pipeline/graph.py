"""How a share's interfaces and PMs are joined.

A chain holds no number of any one service, so that equal chains can share a program.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from flowsig.bpf.asm import MAX_TAIL_CALLS
from flowsig.pattern import Pattern, Span
from flowsig.pm.module import Module

INTERFACE = -1
MAX_PMS = 128
# Three tail calls lead into the chain, out of it and to an ICMP error. A capture takes two, and
# so does parsing a frame again, and a redirect at either end; undoing those takes one.
MAX_TAIL_CALL_PAIRS = (MAX_TAIL_CALLS - 3) // 2
MAX_TAIL_CALL_PAIRS_WITH_REDIRECT = (MAX_TAIL_CALLS - 3 - 5) // 2


class ChainPort(NamedTuple):
    """A PM's port, by the positions of both. With INTERFACE as the PM, it is an interface."""

    pm: int
    port: int


class Choice(NamedTuple):
    source: ChainPort
    admitted: Pattern | None = None
    """Where several connections meet: the traffic whose replies go back by this one."""


class Reroute(NamedTuple):
    egress: int
    other: int
    pattern: Pattern


class Swap(NamedTuple):
    """An egress that has its own address in the place of a NAT's; see `outside`."""

    egress: int
    borrowed: int
    own: int


class SharedEgress(NamedTuple):
    """An egress of whose address a NAT on an earlier platform has these ports."""

    egress: int
    address: int
    ports: Span


@dataclass(frozen=True, slots=True)
class Step:
    """A PM in its place. Steps that are equal have the same code."""

    module: Module = field(compare=False)
    code_key: Hashable
    through: tuple[tuple[int, int], ...]
    """Each ingress port with an egress port that it leads to."""
    queue_ahead: int
    appliance_interface: int
    """If the PM has appliances, the position of the first of their interfaces, two for each."""

    def passages(self) -> list[tuple[int, bool, tuple[int, ...]]]:
        """Returns the PM's arrivals without their points: port, direction, and onward ports."""
        onward: dict[tuple[int, bool], list[int]] = {}
        for ingress, egress in sorted(self.through):
            onward.setdefault((ingress, False), []).append(egress)
            onward.setdefault((egress, True), []).append(ingress)
        return [(*entry, tuple(ports)) for entry, ports in sorted(onward.items())]


class Chain(NamedTuple):
    """The graph of a share's PMs, from which its program is written."""

    steps: tuple[Step, ...]
    order: tuple[int, ...]
    """The steps' positions, in the order in which forward traffic meets them."""
    wires: tuple[tuple[ChainPort, ChainPort], ...]
    sources: tuple[tuple[ChainPort, tuple[Choice, ...]], ...]
    """What leads to each node, by a wire or through a PM."""
    reroutes: tuple[Reroute, ...]
    redirecting: frozenset[int]
    """The interfaces that have a redirect."""
    guards: tuple[tuple[int, Pattern], ...] = ()
    """Each border, with the forward traffic that may cross it. Another domain is not trusted."""
    is_replicated: bool = False
    """Whether other platforms get its flow state."""
    uplinks: tuple[int, ...] = ()
    """The egresses that have a check, in order."""
    swaps: tuple[Swap, ...] = ()
    shared_egresses: tuple[SharedEgress, ...] = ()

    @property
    def modules(self) -> list[Module]:
        return [step.module for step in self.steps]


def start_after(pm: int, port: int) -> int:
    """Where a chain starts for a frame that an appliance or the worker lets out of a PM's port."""
    return (pm + 1) << 20 | port
