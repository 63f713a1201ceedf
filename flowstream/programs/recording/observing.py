"""The egress program while somebody observes: it also records what becomes of packets."""

from collections.abc import Sequence
from typing import NamedTuple

from flowsig import pattern
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import U8, U16, U32, U64, Layout
from flowsig.pm import allowances
from flowsig.pm.classify import inline
from flowstream.programs import egress, layout, xdp
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Exit
from flowstream.programs.recording import records

PACKETS_PER_SECOND = 100
"""For each observer and CPU."""
BY_A_PM = "pm"
OUTCOMES = (BY_A_PM, *layout.SERVICE_COUNTERS, *layout.RARE_COUNTERS, *layout.PLATFORM_COUNTERS)
FATE = Layout(exit=U32, pm=U16, counter=U8, outcome=U8)
"""The `detail` of an observed packet's record. `outcome` is a position in OUTCOMES."""


class Watch(NamedTuple):
    """What one observer wants to see. `row` is that of OBSERVERS, and its bit in a record."""

    row: int
    slot: int
    pattern: pattern.Pattern


def program(watches: Sequence[Watch], in_xdp: bool) -> Builder:
    b = _Observing(in_xdp)
    state = b.state
    b.set(state.record.observers, 0)
    for each in watches:
        _choose(b, each)
    # XDP hands the other exits to tc, which records them.
    with b.when(state.exit.among(Exit.NONE, *(() if in_xdp else (Exit.REJECT, Exit.HOST)))):
        b.note(BY_A_PM)
    return (xdp.egress_program if in_xdp else egress.program)(b)


def _choose(b: StageBuilder, watch: Watch) -> None:
    """Sets the observer's bit if the packet, as it is or as it came, matches either way round."""
    state, came = b.state, b.state.scratch_packet.flow
    either = pattern.Or((watch.pattern, pattern.swapped(watch.pattern)))
    with b.when(state.dispatch.service == watch.slot) as done:
        with b.block() as matches:
            with b.block():
                b.goto(matches, inline.condition(b, b.packet.flow, either))
            b.goto(done, state.ruling.has_ends == 0)
            b.set(came, b.packet.flow)
            b.fill(came, source=state.came_as.source, destination=state.came_as.destination)
            b.set(came.transport.view(state.came_as.ports.type_), state.came_as.ports)
            b.goto(done, ~inline.condition(b, came, either))
        row = b.lookup(layout.OBSERVERS, watch.row, done)
        with b.block() as spent:
            allowances.spend(b, b.now(coarse=True), row.until, PACKETS_PER_SECOND, spent)
            b.set(state.record.observers, state.record.observers | 1 << watch.row)
            b.goto(done)
        b.set(row.left_out, row.left_out + 1)


class _Observing(StageBuilder):
    """Records a chosen packet when it is first counted for its service."""

    def note(self, outcome: str) -> None:
        state = self.state
        with self.rarely(state.record.observers != 0):
            with self.block() as missed:
                fate = self.variable(FATE)
                self.fill(fate, exit=state.exit, pm=state.pm, counter=state.counter)
                self.set(fate.outcome, OUTCOMES.index(outcome))
                self.fill(state.record, ruling=state.ruling, came_as=state.came_as)
                slot, share = state.dispatch.service, state.dispatch.share
                records.write(self, slot, missed, detail=fate.view(U64), share=share)
            self.set(state.record.observers, 0)

    def count_for_service(self, name: str) -> None:
        self.note(name)
        super().count_for_service(name)

    def drop_as(self, name: str) -> None:
        if name not in layout.SERVICE_COUNTERS:
            self.note(name)
        super().drop_as(name)
