"""Where a packet goes next: along a connection, by a reroute, or back where several meet."""

from collections.abc import Callable

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.values import ALWAYS, Condition, Place
from flowsig.nslp.model import Direction
from flowsig.pattern import swapped
from flowsig.pipeline.graph import INTERFACE, Chain, ChainPort
from flowsig.pm.classify import inline

Go = Callable[[ChainPort, Condition], None]
"""Writes the jump into a PM's port, or out by an interface."""


class Branches:
    """Writes the code that leads a packet from one port of a chain to the next."""

    def __init__(self, chain: Chain, down: Callable[[Builder], Place]) -> None:
        """`down` writes the code that gives a bit for each uplink that is down."""
        self._chain, self._down = chain, down
        self._wires, self._sources = dict(chain.wires), dict(chain.sources)

    def after(self, b: Builder, flow: Place, node: ChainPort, go: Go) -> None:
        """Writes the jump for a packet that has come in by an interface, or out of a PM's port."""
        if node.pm == INTERFACE:
            (self._on if node in self._wires else self._back)(b, flow, node, go)
            return
        step = self._chain.steps[node.pm]
        if step.module.pm.ports[node.port].direction is Direction.EGRESS:
            self._on(b, flow, node, go)
        elif step.module.forks:
            self._back(b, flow, node, go)
        else:
            # The PM cannot know which of the ports that lead to one egress the reply belongs to.
            self._back(b, flow, ChainPort(node.pm, dict(step.through)[node.port]), go)

    def _on(self, b: Builder, flow: Place, source: ChainPort, go: Go) -> None:
        target = self._wires[source]
        for reroute in self._chain.reroutes:
            if ChainPort(INTERFACE, reroute.egress) == target:
                with b.block():
                    matches = inline.condition(b, flow, reroute.pattern)
                    self._out(b, ChainPort(INTERFACE, reroute.other), matches, go)
        self._out(b, target, ALWAYS, go)

    def _out(self, b: Builder, target: ChainPort, condition: Condition, go: Go) -> None:
        """An uplink that is down gives way to the first live one. With none, it is tried anyway."""
        uplinks = self._chain.uplinks
        if target.pm == INTERFACE and target.port in uplinks and len(uplinks) > 1:
            with b.when(condition):
                down = self._down(b)
                with b.when(down >> uplinks.index(target.port) & 1 != 0):
                    for rank, other in enumerate(uplinks):
                        if other != target.port:
                            go(ChainPort(INTERFACE, other), down >> rank & 1 == 0)
        go(target, condition)

    def _back(self, b: Builder, flow: Place, target: ChainPort, go: Go) -> None:
        *filtered, rest = sorted(self._sources[target], key=lambda each: each.admitted is None)
        for choice in filtered:
            if choice.admitted is None:
                rest = choice
                break
            with b.block(), b.when(inline.condition(b, flow, swapped(choice.admitted))):
                self._back_to(b, flow, choice.source, go)
        self._back_to(b, flow, rest.source, go)

    def _back_to(self, b: Builder, flow: Place, source: ChainPort, go: Go) -> None:
        if source.pm == INTERFACE or source in self._wires:
            go(source, ALWAYS)
        else:
            self._back(b, flow, source, go)
