"""Elements that make packets. A platform has nothing to drive them: `clickc run` does."""

from collections.abc import Iterator
from itertools import count

from flowsig.click.context import ElementContext, View
from flowsig.click.elements.devices import Device
from flowsig.compiler import headers as h
from flowsig.pm import arguments as a

_SOME_DATA = b"These bytes fill a packet for which the configuration gives no DATA. "
_limit = a.integer(-1, 2**63)


class Source(Device, abstract=True):
    """The base of the elements that make packets. Each gets a port of its own from `clickc run`."""

    ports = "0/1"
    ignored = "TIMESTAMP HEADROOM"
    interval = 0
    """Nanoseconds from one packet to the next."""

    def configure(self, args: a.Arguments) -> None:
        self.device = self.name
        data = args.get("DATA", a.data, _SOME_DATA)
        length = args.get("DATASIZE", a.integer(-1, 16000), -1)
        length = args.get("LENGTH", a.integer(-1, 16000), length)
        if length >= 0:
            data = ((data or b"\0") * (length // max(len(data), 1) + 1))[:length]
        self.data = data
        self.limit = args.get("LIMIT", _limit, -1) if args.get("ACTIVE", a.boolean, True) else 0
        self.stops = args.get("STOP", a.boolean, False)

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yields each frame with its time. The data stands behind an Ethernet header of zeros."""
        for number in count() if self.limit < 0 else range(self.limit):
            yield number * self.interval, bytes(h.ETHERNET_SIZE) + self.data

    def receive(self, ctx: ElementContext) -> None:
        ctx.b.clear(ctx.annotations)
        ctx.b.set(ctx.annotations.timestamp, ctx.pm.now())
        ctx.view = View(h.ETHERNET_SIZE, None)
        if len(self.data) >= h.ETHERNET_SIZE + h.IP4.size:
            # It may be a frame, which then shares its code with those from devices.
            ctx.make_frame()
        ctx.count(count=1)
        ctx.send(0)


class InfiniteSource(Source):
    """Emits LIMIT packets at once, under `clickc run` only."""

    positional = "DATA LIMIT BURST ACTIVE"
    keywords = "LENGTH DATASIZE STOP"


class RatedSource(Source):
    """Emits RATE packets a second, under `clickc run` only."""

    positional = "DATA RATE LIMIT ACTIVE"
    keywords = "LENGTH DATASIZE STOP BANDWIDTH"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.interval = a.SECOND // args.get("RATE", a.integer(1), 10)
        if bandwidth := args.get("BANDWIDTH", a.bandwidth, 0):
            self.interval = a.SECOND * len(self.data) // bandwidth


class TimedSource(Source):
    """Emits a packet every INTERVAL, under `clickc run` only."""

    positional = "INTERVAL DATA"
    keywords = "LIMIT ACTIVE STOP"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.interval = args.get("INTERVAL", a.time, a.SECOND // 2)
