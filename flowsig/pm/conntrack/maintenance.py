"""The program by which user space frees and adds connections, under the packets' own locks."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U32, U64, Layout, Table, TableKind
from flowsig.pm.conntrack import allocation
from flowsig.pm.conntrack import tables as t

MAX_SWEPT = 2**14
"""The most slots that one run sweeps, which then takes a few milliseconds."""
DONE, FAILED = 0, 2

_ORDER = Layout(work=allocation.WORK, first=U32, count=U32)
ORDER = Table("fs_ct_order", TableKind.ARRAY, U32, _ORDER, 1)
"""The program's input.

With a `count` it sweeps, and without one it adds the connection in `work`.
"""


def sweeping(zone: int, first: int, count: int, now: int) -> bytes:
    """Returns the order to free those slots whose connections are over by `now`."""
    work = allocation.WORK.pack(key=t.KEY.pack(zone=zone), now=now)
    return _ORDER.pack(work=work, first=first, count=count)


def adding(key: bytes, entry: bytes, has_reply: bool, setting: bytes, now: int) -> bytes:
    """Returns the order to add a connection.

    With `has_reply`, the entry's data say how the connection's server sees it.
    """
    slot = t.SLOT.pack(reply=t.ENTRY.unpack(entry)["data"], has_reply=has_reply)
    work = allocation.WORK.pack(key=key, entry=entry, slot=slot, setting=setting, now=now)
    return _ORDER.pack(work=work)


def program() -> Builder:
    """Writes the program that carries out the order in ORDER."""
    b, failed = Builder(), Label()
    order = b.lookup(ORDER, 0, failed)
    work = order.work
    with b.when(order.count == 0):
        allocation.insert(b, work, failed)
        b.finish(DONE)
    zone = b.lookup(t.ZONES, work.key.zone, failed)
    b.set(work.search.at.zone, work.key.zone)
    with b.iterate(b.variable(U64, order.count), MAX_SWEPT) as (index, stop):
        b.set(work.search.at.number, index + order.first)
        allocation.sweep(b, work, zone, stop)
    b.finish(DONE)
    b.mark(failed)
    b.finish(FAILED)
    return b
