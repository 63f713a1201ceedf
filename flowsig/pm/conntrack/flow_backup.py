"""Keeps the core of a flow's row with its tracked connection, where no flood reaches it.

A PM's own table forgets the flow that has been idle longest, whatever that flow is. The tracker
gives up only connections that are not assured, so the row can be made again from there.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import Table
from flowsig.compiler.ir.values import Condition, Place
from flowsig.pm.conntrack import flow_key, records
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import Tracker, is_passive
from flowsig.pm.module import Context, Handler, Tables


class Backup:
    """Saves a flow's state in its tracked connection, and finds it again.

    The PM has to set `connections`. The checker sees no full table, so it gets no code from here.
    """

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts

    def find(self, ctx: Context, is_return: Place, missing: Label) -> Place:
        """Returns the tracker's entry for the packet's connection, or jumps to `missing`."""
        for direction in _directions(ctx):
            tracker = Tracker(ctx, self._timeouts, direction)
            with ctx.b.when(is_return == int(direction)):
                tracker.begin(missing)
        return tracker.find(missing)

    @contextmanager
    def saving(
        self, ctx: Context, is_return: Place, opens: Condition, passes: Condition
    ) -> Iterator[Place]:
        """Follows a packet that `passes`, and gives its entry's data if there is an entry."""
        b = ctx.b
        with b.block() as absent:
            for direction in _directions(ctx):
                tracker = Tracker(ctx, self._timeouts, direction)
                with b.when(is_return == int(direction)) as followed:
                    tracker.begin(absent)
                    with b.block() as unknown:
                        entry = tracker.find(unknown)
                        if not direction:
                            b.goto(unknown, tracker.is_reopened(entry))
                        b.goto(followed, ~passes)
                        tracker.follow(entry)
                        b.goto(followed)
                    b.goto(absent, ~opens | is_passive(ctx.packet))
                    tracker.draft()
                    tracker.open(absent, reports_evictions=False)
            yield tracker.find(absent).data


def flusher(table: Table, has_backup: bool, summary: str) -> Handler:
    """Makes a handler that empties the PM's table, and the backup with it."""
    handlers = [records.flusher(summary)] * has_backup + [flow_key.flusher(table)]

    def flush(tables: Tables, text: str) -> None:
        for each in handlers:
            assert each.act
            each.act(tables, text)

    return Handler(summary, act=flush)


def _directions(ctx: Context) -> list[bool]:
    return sorted({each.is_return for each in ctx.arrivals})
