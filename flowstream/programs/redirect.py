"""action-redirect: rewrites a destination, or a reply's source, and goes back to the chain.

The state's `pm` is the interface whose redirect it is, and `rewriting` says what to rewrite.
"""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pipeline import notices, redirect
from flowsig.pm.packet.rewrite import Side
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Rewriting, Stage

_SIDES: dict[Rewriting, Side] = {Rewriting.DESTINATION: "destination", Rewriting.SOURCE: "source"}


class _Context:
    def __init__(self, b: StageBuilder) -> None:
        self.b: Builder = b
        self.packet, self.scratch, self._stage = b.packet, b.state.scratch, b

    def now(self, coarse: bool = False) -> Place:
        return self.b.now(coarse)

    def slot(self, missing: Label) -> Operand:
        return self._stage.state.dispatch.service

    def drop(self, counter: str) -> None:
        self._stage.drop_as(counter)


def program(is_replicated: bool = False) -> Builder:
    b = StageBuilder()
    state, flow = b.state, b.packet.flow
    # In a row, where the verifier does not follow each value that these could have.
    new = state.scratch.view(redirect.ENDPOINT)
    with b.block() as done:
        with b.block() as chosen:
            with b.when(state.rewriting == Rewriting.UNDO):
                b.set(new, state.before)
                b.goto(chosen)
            _choose(b, new, chosen, done)
        for rewriting, side in _SIDES.items():
            for family in (4, 6):
                with b.when((state.rewritten == rewriting) & (flow.family == family)):
                    redirect.apply(_Context(b), side, new, family, b.dropped)
                    b.goto(done)
    if is_replicated:
        tables = {redirect.REPLICATED.table.name: (0, redirect.REPLICATED)}
        notices.watch(b, 0, state.watch, state.dispatch.share, notices.REDIRECTS, tables)
    with b.when(state.rewriting == Rewriting.UNDO):
        b.tail_call(Stage.ICMP_ERROR)
        b.goto(b.dropped)
    b.tail_call(state.dispatch.program)
    return b.end()


def _choose(b: StageBuilder, new: Place, chosen: Label, unchanged: Label) -> None:
    state = b.state
    key = b.record(layout.REDIRECTS.key, share=state.dispatch.share, interface=state.pm)
    b.set(key.family, b.packet.flow.family)
    row = b.lookup(layout.REDIRECTS, key, unchanged)
    for rewriting, side in _SIDES.items():
        with b.when(state.rewriting == rewriting):
            old = redirect.choose(_Context(b), row, side, new, unchanged)
            with b.when(state.rewritten == 0):
                b.fill(state, rewritten=rewriting, before=old)
            b.goto(chosen)
    b.goto(b.dropped)
