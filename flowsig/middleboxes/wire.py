"""The two smallest PMs: Wire passes every frame, and EtherMirror swaps its Ethernet addresses."""

from flowsig.compiler.ir.types import BE16, Array, Layout
from flowsig.nslp.model import Pm
from flowsig.pm import arguments as a
from flowsig.pm.module import Arrival, Context, Keywords, Module

_ADDRESSES = Layout(destination=Array(BE16, 3), source=Array(BE16, 3))


class Wire(Module):
    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        a.Arguments(pm.config)

    def describe(self) -> list[str]:
        return ["pass all"]


class EtherMirror(Module):
    keywords = Keywords("REFLECT")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._reflects = a.Arguments.of(pm.config, self.keywords).get("REFLECT", a.boolean, False)
        self.needs_wire = self._reflects

    def describe(self) -> list[str]:
        return ["swap the Ethernet addresses", "send all back" if self._reflects else "pass all"]

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b = ctx.b
        with b.block() as done:
            addresses = b.read(_ADDRESSES, 0, done)
            b.swap(addresses.source, addresses.destination)
            b.write(addresses, 0, done, balanced=True)
        if self._reflects:
            ctx.leave(arrival.port)
