"""How many connections a host tracks, and the rows that a zone needs before its first packet."""

import os

from flowsig.compiler.ir.types import index_key
from flowsig.pm.conntrack import tables as t
from flowsig.pm.module import Tables

BYTES_A_CONNECTION = 400
"""The memory of a connection's entry and slot, with what the kernel adds to each."""

_BYTES_A_SLOT = 15_000
"""The host's memory for each connection that it tracks, so that a full table takes about 3%."""
_MIN_SLOTS = 2**14
_ZONES_THAT_FIT = 4


def host_capacity() -> int:
    """Returns how many connections this host tracks, in all zones together."""
    slots = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_A_SLOT
    return max(1 << slots.bit_length() - 1, _MIN_SLOTS)


def default_capacity(of_host: int) -> int:
    """Returns the capacity of a zone whose PM names no number."""
    return min(max(of_host // _ZONES_THAT_FIT, 1), t.MAX_CONNECTIONS)


def account_key(tenant: int) -> bytes:
    """Returns the key of a tenant's row in ACCOUNTS."""
    return tenant.to_bytes(t.ACCOUNTS.key.size, "little")


def start_alone(tables: Tables, capacity: int) -> None:
    """Makes the zone of a PM that has the tables to itself."""
    zone = tenant = 1
    limit = t.SLOTS.capacity
    tables.put(t.ACCOUNTS, account_key(t.PLATFORM), t.ACCOUNT.pack(limit=2 * limit))
    tables.put(t.ACCOUNTS, account_key(tenant), t.ACCOUNT.pack())
    tables.put(t.ZONES, index_key(zone), t.ZONE.pack(tenant=tenant))
    setting = t.SETTING.pack(zone=zone, capacity=min(capacity or limit, limit), edition=1)
    tables.put(t.SETTINGS, index_key(tables.slot), setting)
