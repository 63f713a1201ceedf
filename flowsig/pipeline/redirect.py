"""action-redirect: rewrites a destination, or a reply's source."""

import struct
from typing import Protocol

from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U64, Layout, Sharing
from flowsig.compiler.ir.values import Condition, Place
from flowsig.pattern.names import SCTP
from flowsig.pipeline.plan import Redirect, ShareInterface
from flowsig.pm import replication
from flowsig.pm.conntrack.tables import TRANSLATION, Kind
from flowsig.pm.conntrack.tcp import State
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import Tracker, TrackingContext, is_passive
from flowsig.pm.packet.parse import ADDRESS
from flowsig.pm.packet.rewrite import Side, has_ports, rewrite

HOLD_SECONDS = 5
"""For this long after its last packet, no other flow may be rewritten to look like a flow."""
TIMEOUTS = Timeouts(udp=900)

ENDPOINT = Layout(address=ADDRESS, port=U64)
ROW = Layout(target=ENDPOINT, origin=ENDPOINT, has_one_origin=U8, is_egress=U8)
_DATA = Layout(origin=TRANSLATION, used=U64).shared_as(used=Sharing.LOCAL)
"""A flow is tracked as the target sees it. This says where it was addressed, and when."""
REPLICATED = replication.connections(_DATA)


class Where(TrackingContext, Protocol):
    def drop(self, counter: str) -> None: ...


def row_of(interface: ShareInterface, redirect: Redirect) -> bytes:
    """Returns the row that tells the kernel's code about one redirect."""
    return ROW.pack(
        target=_endpoint(int(redirect.address), redirect.port),
        origin=_endpoint(*redirect.origin or (0, 0)),
        has_one_origin=redirect.origin is not None,
        is_egress=interface.is_egress,
    )


def _endpoint(address: int, port: int) -> bytes:
    return struct.pack("3Q", *divmod(address, 2**64), port)


def choose(ctx: Where, row: Place, side: Side, new: Place, unchanged: Label) -> Place:
    """Writes into `new` what one end of the flow is to become, and returns what it is now.

    Both are an ENDPOINT.
    """
    b, tracker = ctx.b, Tracker(ctx, TIMEOUTS, is_return=side == "source")
    old = b.record(ENDPOINT)
    with b.block() as begun:
        with b.block() as failed:
            tracker.begin(failed)
            b.goto(begun)
        ctx.drop("not-redirected")
    b.set(tracker.key.kind, row.is_egress * Kind.AT_EGRESS)
    b.set(old.address, tracker.key.server)
    with b.when(has_ports(ctx.packet.flow)):
        b.set(old.port, tracker.key.server_port)
    if side == "source":
        _recall(ctx, tracker, row, old, new, unchanged)
    else:
        _record(ctx, tracker, row, old, new)
    return old


def apply(ctx: Where, side: Side, new: Place, family: int, failed: Label) -> None:
    """Writes the code that rewrites one end of the packet to the endpoint `new`."""
    b, flow = ctx.b, ctx.packet.flow
    with b.block():
        port = b.variable(U64, new.port)
        with b.when(~has_ports(flow)):
            b.set(port, flow.transport.view(h.ICMP_HEADER).rest >> 16)
        address = new.address.low if family == 4 else new.address
        rewrite(ctx, side, address, port, failed, family)


def _differ(one: Place, other: Place) -> Condition:
    return (one.high != other.high) | (one.low != other.low)


def _record(ctx: Where, tracker: Tracker, row: Place, old: Place, new: Place) -> None:
    b, flow, key = ctx.b, ctx.packet.flow, tracker.key
    b.fill(new, address=row.target.address, port=old.port)
    b.set(key.server, new.address)
    with b.when((row.target.port != 0) & has_ports(flow)):
        b.set(new.port, row.target.port)
        b.set(key.server_port, new.port)
    # Its CRC covers the whole packet, so it cannot be adjusted.
    with b.when((flow.protocol == SCTP) & (new.port != old.port)):
        ctx.drop("not-redirected")
    with b.when(~is_passive(ctx.packet)) as recorded:
        with b.block() as vacant:
            entry = tracker.find(vacant)
            b.goto(vacant, tracker.is_reopened(entry))
            known = entry.data.view(_DATA)
            with b.when(~_differ(known.origin.server, old.address)) as other:
                b.goto(other, known.origin.server_port != old.port)
                b.set(known.used, tracker.now)
                tracker.follow(entry)
                b.goto(recorded)
            is_over = (known.used + HOLD_SECONDS < tracker.now) | (entry.state >= State.LAST_ACK)
            b.goto(vacant, is_over | (row.has_one_origin != 0))
            ctx.drop("not-redirected")
        with b.block() as full:
            data = tracker.draft().view(_DATA)
            b.fill(data.origin, server=old.address, server_port=old.port)
            b.set(data.used, tracker.now)
            tracker.open(full)
            b.goto(recorded)
        with b.when(row.has_one_origin == 0):
            ctx.drop("not-redirected")


def _recall(
    ctx: Where, tracker: Tracker, row: Place, old: Place, new: Place, unchanged: Label
) -> None:
    b = ctx.b
    with b.block() as recalled:
        with b.block() as unknown:
            entry = tracker.find(unknown)
            origin = entry.data.view(_DATA).origin
            b.fill(new, address=origin.server, port=origin.server_port)
            tracker.follow(entry)
            b.goto(recalled)
        b.goto(unchanged, _differ(old.address, row.target.address))
        with b.when(row.has_one_origin == 0):
            ctx.drop("no-flow")
        b.fill(new, address=row.origin.address, port=old.port)
        with b.when(row.target.port != 0):
            b.set(new.port, row.origin.port)
