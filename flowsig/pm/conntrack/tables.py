"""The tables of connection tracking. A change of a layout needs a new VERSION and a migration."""

from enum import IntEnum

from flowsig.compiler.ir.types import U8, U16, U32, U64, Array, Layout, Sharing, Table, TableKind
from flowsig.pm.packet.parse import ADDRESS

VERSION = 2
"""Version 1 had an array for each PM, which `flowstream.shares.version1` migrates."""
MAX_CONNECTIONS = 2**22
"""The most connections that one zone may have."""


class Kind(IntEnum):
    """What a key stands for. One zone may hold the same addresses and ports once of each kind."""

    CONNECTION = 0
    REPLY = 1
    """A translated connection as its server sees it. Its entry only leads to the connection's."""
    AT_EGRESS = 2
    """A connection at the redirect of an egress, which shares its zone with that of an ingress."""
    INBOUND = 3
    """A connection that was opened from a Firewall's egress side, where its client then is."""


KEY = Layout(
    client=ADDRESS,
    server=ADDRESS,
    client_port=U16,
    server_port=U16,
    zone=U32,
    protocol=U8,
    family=U8,
    kind=U8,
)
"""A connection's key. The client is on the ingress's side. An ICMP echo's id is both its ports."""

TRANSLATION = Layout(server=ADDRESS, client_port=U16, server_port=U16)
"""What differs in a connection's key on the other side of the PM."""

TCP_SIDE = Layout(
    end=U32,
    max_end=U32,
    max_window=U32,
    max_ack=U32,
    scale=U8,
    has_acked=U8,
    is_unacked=U8,
    is_liberal=U8,
).shared_as(Sharing.LOCAL, has_acked=Sharing.SIGNAL)
"""What is known of one sender. `end` follows the last byte that it sent, and `max_end` is the edge
of the window that its peer offered. `scale` is 0 without the option, and else 1 + the shift.
A liberal side is not held to its window."""

TCP_LAST = Layout(seq=U32, ack=U32, end=U32, window=U16, segment=U8, scale=U8)
"""The last segment. `segment` is a `tcp.Segment`, plus `tcp.REPLY` if the server sent it."""

DATA = Array(U64, 4)
ENTRY = Layout(
    expires=U32,
    edition=U32,
    slot=U32,
    since=U32,
    state=U8,
    is_replied=U8,
    is_assured=U8,
    is_closing=U8,
    expects_challenge=U8,
    retransmissions=U8,
    last=TCP_LAST,
    sides=Array(TCP_SIDE, 2),
    data=DATA,
).shared_as(
    expires=Sharing.DEADLINE,
    **dict.fromkeys(
        ("edition", "slot", "since", "expects_challenge", "retransmissions", "last"), Sharing.LOCAL
    ),
)
"""One connection. Times are in seconds, and `data` is the PM's own.

`edition` is that of the configuration that last judged the connection. The flags have a byte each,
as two CPUs may write an entry at once.
"""

SLOT_KEY = Layout(zone=U32, number=U32)
SLOT = Layout(key=KEY, reply=TRANSLATION, lock=U32, has_reply=U32)
"""A zone's record of one connection. `lock` is 1 + the slot's number, or 0 while a CPU has it."""

ZONE = Layout(owner=U64, tenant=U64, rows=U32, used=U32, hand=U32, adopts_since=U32)
"""One zone. `owner` names its PM, and is 0 once that is gone.

`rows` counts its slots, whose numbers are below `used`. `hand` is where the search for a free one
goes on.
"""

ACCOUNT = Layout(rows=U64, limit=U64)
PLATFORM = 0
"""The account of all tenants together. Only it has a limit."""

SETTING = Layout(zone=U32, edition=U32, capacity=U32, adopts_since=U32)

# A platform gives the first two the size that suits its memory.
CONNECTIONS = Table("fs_ct_entries", TableKind.HASH, KEY, ENTRY, 2**17)
SLOTS = Table("fs_ct_slots", TableKind.HASH, SLOT_KEY, SLOT, 2**16)
"""Each zone's connections by number, since a program cannot walk a hash table."""
ZONES = Table("fs_ct_zones", TableKind.HASH, U32, ZONE, 2**17)
ACCOUNTS = Table("fs_ct_accounts", TableKind.HASH, U64, ACCOUNT, 2**17)
SETTINGS = Table("fs_ct_settings", TableKind.ARRAY, U32, SETTING, 2**16)
"""Each PM's zone and limits, by its `Context.slot`."""
FULL = Table("fs_ct_full", TableKind.HASH, U32, U32, 2**12)
"""When each PM last found its zone full, by its `Context.slot`."""

ALL = (CONNECTIONS, SLOTS, ZONES, ACCOUNTS, SETTINGS, FULL)
