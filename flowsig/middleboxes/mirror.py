"""Passes all, and copies what matches to its capture."""

from collections.abc import Iterator

from flowsig import pattern
from flowsig.compiler.ir.statements import Listing
from flowsig.nslp.model import Pm
from flowsig.pm.classify import inline
from flowsig.pm.module import CAPTURE_COUNTERS, Arrival, Context, Module


class Mirror(Module):
    counters = CAPTURE_COUNTERS
    captures = True

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._text = " ".join(pm.config.split()) or "all"
        self._copied = pattern.parse(pm.config if pm.config.strip() else self._text)
        self._listing = Listing("", self.describe()[:1], [1])

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        return filter(None, [pattern.pitfall(pm.config)])

    def describe(self) -> list[str]:
        return [f"copy {self._text}", "pass all"]

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b, passes = ctx.b, ctx.b.point()
        seen = pattern.swapped(self._copied) if arrival.is_return else self._copied
        with b.block():
            b.go(passes, ~inline.condition(b, ctx.packet.flow, seen))
        b.explain(lambda: self._listing)
        ctx.capture()
        b.enter(passes)
