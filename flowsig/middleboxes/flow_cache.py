"""Keeps a row for each flow, both directions together, in a table of bounded size."""

from collections.abc import Mapping

from flowsig.compiler.ir.types import U64, Array, Layout, Sharing
from flowsig.nslp.model import Pm
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_key, records
from flowsig.pm.conntrack.records import Connection
from flowsig.pm.conntrack.tables import MAX_CONNECTIONS
from flowsig.pm.conntrack.tcp import State
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import Tracker
from flowsig.pm.module import Arrival, Context, Handler, Keywords, Module, Tables
from flowsig.pm.packet.parse import Unknown

_COUNTS = Array(Layout(packets=U64, bytes=U64).shared_as(Sharing.COUNTER), 2)
"""A flow's counts, forward and then back."""
_LIMITS = ("RESOURCE_TCP_MAX_FLOWS", "RESOURCE_UDP_MAX_FLOWS")
_NO_EFFECT = [
    f"RESOURCE_{protocol}_{what}"
    for protocol in ("TCP", "UDP")
    for what in ("MAX_BUCKETS", "MAX_BUCKET_LENGTH", "INITIAL_BUCKETS")
] + ["ANNO"]
_KEYWORDS = ("TCP_TIMEOUT TCP_DONE_TIMEOUT UDP_TIMEOUT CAPACITY FULL", *_LIMITS, *_NO_EFFECT)


class FlowCache(Module):
    counters = ("passed", "flows", "full", "uncached")
    keywords = Keywords(" ".join(_KEYWORDS))

    connection_data = _COUNTS

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        args = a.Arguments.of(pm.config, self.keywords)
        tcp, done, other = (
            min(-(-args.get(name, a.time, default * a.SECOND) // a.SECOND), 2**30)
            for name, default in (
                ("TCP_TIMEOUT", 600),
                ("TCP_DONE_TIMEOUT", 15),
                ("UDP_TIMEOUT", 60),
            )
        )
        self._timeouts = Timeouts(udp=other, tcp=tcp, icmp=other, tcp_closed=done or 1)
        self._when_full = args.get("FULL", a.choice("drop", "pass"), "drop")
        stated = sum(args.get(each, a.integer(1, MAX_CONNECTIONS // 2), 0) for each in _LIMITS)
        self.connections = args.get("CAPACITY", a.integer(1, MAX_CONNECTIONS), stated)
        if ignored := [each for each in _NO_EFFECT if each in args]:
            self.remarks = (f"without effect: {', '.join(ignored)}",)

    def describe(self) -> list[str]:
        tcp, done, other = self._timeouts.tcp, self._timeouts.tcp_closed, self._timeouts.udp
        count = f"{self.connections} " if self.connections else ""
        return [
            f"keep {count}flows; {self._when_full} those that find no room",
            f"forget TCP after {tcp} s idle, or {done} s once closed; others after {other} s",
        ]

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "flows": Handler("each flow, with packets and bytes forward and back", _list),
            "count": Handler("how many flows there are", _count),
            "flush": records.flusher("forgets every flow"),
        }

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b, packet, is_return = ctx.b, ctx.packet, arrival.is_return
        tracker = Tracker(ctx, self._timeouts, is_return)
        with b.when((packet.flow.family != 0) & (packet.unknown == Unknown.NOTHING)) as done:
            b.goto(done, (packet.is_icmp_error != 0) | (packet.finds_neighbour != 0))
            tracker.begin(done)
            with b.block() as unknown:
                entry = tracker.find(unknown)
                if not is_return:
                    b.goto(unknown, tracker.is_reopened(entry))
                tracker.follow(entry)
                flow_key.count(b, entry.data.view(_COUNTS)[int(is_return)], packet)
                b.goto(done)
            with b.block() as full:
                flow_key.count(b, tracker.draft().view(_COUNTS)[int(is_return)], packet)
                tracker.open(full)
                ctx.count("flows")
                b.goto(done)
            if self._when_full == "drop":
                ctx.drop("full")
            else:
                ctx.count("uncached")


def _list(tables: Tables) -> str:
    return flow_key.listing(_line(each) for _, each in records.standing(tables, is_counted=True))


def _count(tables: Tables) -> str:
    return str(sum(1 for _ in records.standing(tables)))


def _line(flow: Connection) -> str:
    state = State[flow.state]
    word = "open" if state < State.FIN_WAIT else "closing" if state < State.LAST_ACK else "closed"
    return " ".join(map(str, (flow, word, *(flow.counts or ()))))
