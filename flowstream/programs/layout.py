"""Every table and record that programs share with each other and with user space."""

from ipaddress import IPv4Address, IPv6Address

from flowsig.compiler.ir.types import (
    BE64,
    PAGE_KEY,
    PAGE_ROWS,
    U8,
    U16,
    U32,
    U64,
    Array,
    Layout,
    Table,
    TableKind,
)
from flowsig.pipeline import antispoof, notices, redirect, replies
from flowsig.pipeline.graph import MAX_PMS as MAX_PMS
from flowsig.pm import host_ports
from flowsig.pm.module import ANNOTATION_BYTES, MAX_COUNTERS, SCRATCH_BYTES
from flowsig.pm.packet.parse import ADDRESS, FLOW, PACKET

LAYOUT_VERSION = 2
"""It names the folder of the pins. Any change to a table here, or to PACKET, needs a new one."""

MAX_NICS = 512
PMS_A_WORD = 64
INLINE_PMS = 16
MAX_MASKS = 256
CAPTURE_CHUNKS = 4096
RING_RECORDS = 1024
MAX_SLOTS = 2**16
"""A slot is the number of a service or a PM on this platform, and of its row of counters."""
DATAGRAMS_A_TENANT = 8192
EARLY_FRAGMENTS_A_TENANT = 512
QUEUED_FRAMES_A_TENANT = 1024
"""How many of a tenant's frames may be on their way to the worker."""
SENT_FLOWS_A_TENANT = 2**16
"""The quota is less than this where many tenants have such flows; see `maps.flow_quotas`."""
TUNNEL_DEVICE = 0
"""The tunnel device's row in NICS."""
WORKER_DEVICE = 0
"""The row of the worker's TAP device in DEVICES."""
SEGMENTER = 1
"""The row in DEVICES of the veth that cuts joined packets; see `host.segmenter`."""
HTB_DEVICE, FQ_DEVICE = 2, 3
"""The rows in DEVICES of the devices that have those qdiscs."""
HELD_BYTES_A_PM, HELD_BYTES_A_TENANT = 64 << 20, 256 << 20
"""The most that may wait in the qdiscs, and again in the worker."""


NAMELESS: dict[int, IPv4Address | IPv6Address] = {
    4: IPv4Address("192.0.0.8"),
    6: IPv6Address("100:0:0:1::8"),
}
"""The source of ICMP errors from a host that shows no address (RFC 7600, RFC 9780)."""


FIRST_CHAIN = 32

PLATFORM_SLOT = 0
PLATFORM_COUNTERS = (
    "unknown-tunnel",
    "wrong-peer",
    "unreadable",
    "unserved",
    "wrong-secret",
    "congested",
)
SERVICE_COUNTERS = (
    "forwarded",
    "returned",
    "malformed",
    "early-fragments",
    "ttl-expired",
    "too-big",
    "unsent",
    "fragmented",
)
RARE_COUNTERS = ("foreign-source", "guarded-port", "not-redirected", "no-flow")
"""Only a service with an anti-spoofing set, a border or a redirect has these counters."""

MAC = Array(U8, 6)
INTERFACE_KEY = Layout(share=U32, interface=U32)
DISPATCH = Layout(
    share=U32,
    interface=U32,
    program=U32,
    service=U32,
    pms=Array(U16, INLINE_PMS),
    exit=U32,
    tunnel_id=U32,
    shared_interface=INTERFACE_KEY,
    flags=U32,
    tenant=U32,
    secret=U64,
)
"""A dispatch record: what a dispatcher finds for a packet that a share takes.

`share` is never 0 for a real share. `interface` is the one by which the packet came, by its
position in the FPRO. `program` is the chain's index in PROGRAMS, `service` a slot, and `tenant` a
row of TENANTS.

The other fields spare most packets a look-up of rows that only their share uses, and that are
therefore seldom in the cache. `pms` is the start of the share's row of PMS. `exit` is the usual
egress, and `shared_interface` the key of a row that equals that egress's but for its `tunnel_id`
and `secret`.
"""

MASK = Layout(
    source_high=U8,
    source_low=U8,
    destination_high=U8,
    destination_low=U8,
    protocol=U8,
    source_port=U8,
    destination_port=U8,
    kind=U8,
)
"""How many low bits of each field a match ignores. `kind` is 1 + Unknown, or 0 if it is unused."""

ENTRY_KEY = Layout(
    mask=MASK,
    source=ADDRESS,
    destination=ADDRESS,
    nic=U16,
    family=U8,
    protocol=U8,
    source_port=U16,
    destination_port=U16,
)
"""A tuple under a mask. Each field is shifted right by the bits that the mask ignores."""
CLAIMED = MAX_NICS
"""It is added to a NIC's number in the entries for claimed addresses, which are not transit."""

ENTRY = Layout(rank=U64, dispatch=DISPATCH)
"""Of the entries that match, the one of lowest rank wins."""

TUNNEL_ADDRESS = Array(U32, 4)
TUNNEL_KEY = Layout(
    id=U32,
    remote=TUNNEL_ADDRESS,
    tos=U8,
    ttl=U8,
    flags=U16,
    label=U32,
    local=TUNNEL_ADDRESS,
)
"""struct bpf_tunnel_key. An IPv4 address is a native number in the first word."""
TUNNEL = Layout(
    dispatch=DISPATCH, secret=U64, key=TUNNEL_KEY, carrier=U16, outer_family=U8, encapsulation=U8
)

NEXT_HOP = Layout(family=U32, address=Array(U8, 16))
"""struct bpf_redir_neigh. Family 0 leaves the choice to the routes."""

INTERFACE = Layout(
    address=Array(U8, 16),
    family=U8,
    is_egress=U8,
    is_wire=U8,
    is_appliance=U8,
    encapsulation=U8,
    outer_family=U8,
    keeps_addresses=U8,
    overhead=U8,
    nic=U32,
    route_mtu=U32,
    antispoof_set=U64,
    path=U64,
    secret=U64,
    port=U16,
    carrier=U16,
    rank=U16,
    spreading=U16,
    choice=U64,
    siblings=U64,
    tunnel=TUNNEL_KEY,
    next_hop4=NEXT_HOP,
    next_hop6=NEXT_HOP,
)
"""How a packet leaves by an interface. `nic` and `carrier` are rows of NICS.

`path` is the key of its next hop in HOPS. A tunnel adds `overhead` bytes to an IP packet, and is
open if its `secret` is 0. One that leads to several replicas has a row for each: the first has the
key of its `choice` in CHOICES, and the others have their `rank` in their key; see RANK_SHIFT.
An outer interface of an end with active replicas has its key in SIBLINGS.
"""

NIC = Layout(
    address6=Array(U8, 16),
    address4=Array(U8, 4),
    ifindex=U32,
    mtu=U32,
    made_promiscuous=U32,
    name=Array(U8, 16),
    mac=MAC,
    answers_neighbours=U8,
    has_xdp=U8,
)
"""A NIC's addresses are the source of ICMP errors in a family in which an interface has none.

The tunnel device's `has_xdp` says whether XDP can look IPv6 routes up.
"""

DATAGRAM_KEY = Layout(
    source=ADDRESS,
    destination=ADDRESS,
    origin=U64,
    arrival=U32,
    id=U32,
    vlan=U32,
    family=U16,
    protocol=U16,
)
"""Identifies a fragmented datagram. Only inside a chain has it an `origin`; see `note_origin`."""
DATAGRAM = Layout(
    dispatch=DISPATCH,
    since=U64,
    owner=U64,
    headers_end=U32,
    seen=U32,
    total=U32,
    waiting=U32,
    flow=FLOW,
)
"""What a datagram's later fragments take from its first. Until that has come, `waiting` is the
number of the latest fragment that waits. `owner` is for `tracking.renumber`."""
TURN_KEY = Layout(tenant=U32, turn=U32)
DATAGRAM_TURN = Layout(since=U64, key=DATAGRAM_KEY)
EARLY_TURN = Layout(since=U64, number=U32, service=U32)
PIECE_KEY = Layout(number=U32, index=U32)
EARLY_PIECE = Layout(
    datagram=DATAGRAM_KEY, previous=U32, ifindex=U32, start=U32, length=U32, data=Array(U8, 1920)
)
"""A piece of a fragment that waits for its first. It has an `ifindex` only if it came by a NIC."""

REDIRECT_KEY = Layout(share=U32, interface=U32, family=U32)
CLAIM_KEY = Layout(nic=U32, family=U32, high=BE64, low=BE64)

CHUNK_KEY = Layout(pm=U32, index=U32)
CHUNK = Layout(number=U64, time=U64, length=U32, offset=U32, tag=U32, data=Array(U8, 1920))
"""A piece of a captured frame. `tag` is the VLAN tag that the kernel held apart, plus 2**16."""
RULING = Layout(number=U32, listing=U16, pm=U8, has_ends=U8)
"""The last rule that a packet has met. `listing` counts from 1 in `chain.listings`, or is 0.
`has_ends` says whether the chain has noted the ENDS with which the packet came."""
ENDS = Layout(source=ADDRESS, destination=ADDRESS, ports=Array(U32, 1))
RECORD = Layout(
    number=U64,
    time=U64,
    detail=U64,
    ruling=RULING,
    came_as=ENDS,
    share=U32,
    interface=U32,
    observers=U64,
    packet=PACKET,
)
"""A logged or observed packet; see `recording`."""

DOCUMENT_KEY = Layout(share=U32, page=U32)
DOCUMENT_PAGE = Layout(opened=U64, size=U32, data=Array(U8, 948))

ANNOTATIONS = Array(U64, ANNOTATION_BYTES // 8)
HANDOVER = Layout(
    exit=U32,
    counter=U32,
    rewritten=U32,
    came_by_nic=U16,
    parsing=U16,
    before=redirect.ENDPOINT,
    ruling=RULING,
    came_as=ENDS,
)
"""The further fields of STATE_ROW that a packet takes from XDP to tc."""
RESUME_RECORD = Layout(
    number=U32,
    start=U32,
    budget=U32,
    pm=U32,
    slot=U32,
    is_punted=U32,
    until=U64,
    since=U64,
    queued=U64,
    origin=U64,
    dispatch=DISPATCH,
    annotations=ANNOTATIONS,
    flow=FLOW,
    handover=HANDOVER,
    source=MAC,
)
"""What a packet needs to resume its chain later; see `recirculate` and `xdp`.

For a punted frame, `start` is its port. `flow` is kept only for a later fragment. `queued` counts
the tenant's frames that have gone to the worker, up to this one.
"""

STATE_ROW = Layout(
    packet=PACKET,
    scratch_packet=PACKET,
    dispatch=DISPATCH,
    rank=U64,
    passed=Array(U64, MAX_PMS // PMS_A_WORD),
    start=U32,
    exit=U32,
    pm=U32,
    counter=U32,
    mtu=U32,
    tunnel_id=U32,
    secret=U64,
    outer_id=U32,
    is_congested=U32,
    rewriting=U32,
    rewritten=U32,
    budget=U32,
    came_by_nic=U16,
    parsing=U16,
    until=U64,
    ruling=RULING,
    came_as=ENDS,
    before=redirect.ENDPOINT,
    answers_paid_until=U64,
    used_neighbour_at=U64,
    clock=Layout(tick=U64, time=U64),
    origin=U64,
    annotations=ANNOTATIONS,
    scratch=Array(U64, SCRATCH_BYTES // 8),
    datagram=DATAGRAM_KEY,
    resume=RESUME_RECORD,
    watch=notices.WATCH,
    record=RECORD,
)
"""What the programs know of the packet that a CPU is working on.

`start` says where the chain begins: at an interface, or after a tail call. The chain sets a bit in
`passed` for each PM that passed the packet, and puts the egress into `exit`. For a drop, `exit` is
Exit.NONE, and `pm` and `counter` say where to count it. For Exit.HOLD, `counter` is the position of
one of the PM's `rates`, if the packet waits for that.

`rewritten` is the side that a redirect has changed, or 0, and `before` is what stood there.
`tunnel_id` and `secret` are of the tunnel by which the packet comes, or is to leave.
`ruling` and `came_as` are for observers.
`scratch` is for what is too large for the stack.
"""

STATE = Table("fs_state", TableKind.PER_CPU_ARRAY, U32, STATE_ROW, 1)
_COUNTS, _INLINE = Array(U64, MAX_COUNTERS), Array(U64, 8)
COUNTER_ROW = Layout(counters=_COUNTS, inline=_INLINE).stored_as(inline="tally")
"""A slot's counters. `inline` holds the PM's only table if that fits; see `inline_table`."""
COUNTERS = Table("fs_counters", TableKind.PER_CPU_ARRAY, U32, COUNTER_ROW, PAGE_ROWS)
"""The counters by slot. Higher slots are in MORE_COUNTERS, which takes memory only as it fills."""
MORE_COUNTERS = Table("fs_count_pages", TableKind.PER_CPU_PAGES, PAGE_KEY, COUNTER_ROW, MAX_SLOTS)
CARRIED = Table("fs_carried", TableKind.HASH, U32, COUNTER_ROW, MAX_SLOTS)
"""The counts that user space adds to a slot. It could not write to the others without a loss."""
PROGRAMS = Table("fs_programs", TableKind.PROGRAMS, U32, U32, 2**15)
XDP_PROGRAMS = Table("fs_xdp_programs", TableKind.PROGRAMS, U32, U32, PROGRAMS.capacity)
"""It replaces PROGRAMS in XDP, and has no entry for a chain that cannot run there."""
NICS = Table("fs_nics", TableKind.ARRAY, U32, NIC, MAX_NICS)
LISTENER = Layout(nic=U32, listening=U8, has_xdp=U8, tunnel_port=U16, lower=U64)
LISTENERS = Table("fs_listeners", TableKind.HASH, U32, LISTENER, 2**16)
"""The NICs on which some share takes traffic, by ifindex. `tunnel_port` is 0 without tunnels.

A macvlan or ipvlan device has the row of the NIC below it. If it has shares of its own, `lower` is
the ifindex of that NIC, whose shares get what these leave. For an ipvlan's own shares it is the
other way round.
"""
_CACHED_LISTENER = Layout(key=U64, value=LISTENER)
LISTENER_CACHE = Table("fs_listen_cache", TableKind.ARRAY, U32, _CACHED_LISTENER, 2**8)
"""The array cache of LISTENERS; see `maps.array_cache`."""
VLANS = Table("fs_vlans", TableKind.HASH, Layout(ifindex=U32, id=U32), U8, 2**14)
"""The tags for which a NIC has a VLAN device. Such frames are left to that device."""
LOCAL_KEY = Layout(bits=U32, family=U32, high=BE64, low=BE64)
LOCALS = Table("fs_locals", TableKind.LPM_TRIE, LOCAL_KEY, U8, 2**20)
"""The host's own addresses, and those that are claimed whole."""
OWN_LOCAL, CLAIMED_LOCAL = 1, 2
MAYBE_LOCAL = Table("fs_maybe_local", TableKind.ARRAY, U32, Array(U8, 2**13), 1)
"""A bit for each IPv4 /16: whether LOCALS has any of it. It saves most packets that look-up."""
CLAIMS = Table("fs_claims", TableKind.HASH, CLAIM_KEY, U8, 2**16)
"""The claimed addresses, each with one of the values below."""
SOME_PORTS, ANSWERED, MUTED = range(3)
"""The last two are for a whole address. It is muted where another replica answers for it."""
SEEN_CLAIM = Layout(stamp=U64, nic=U32, address=U32)
SEEN_CLAIMS = Table("fs_seen_claims", TableKind.PER_CPU_ARRAY, U32, SEEN_CLAIM, 2**6)
"""A cache of IPv4 addresses found in CLAIMS. A row's stamp is the sum of the tick and EDITION, so
it is valid until either changes."""
ANTISPOOF, GUARDED = antispoof.ANTISPOOF, antispoof.GUARDED
NOTICES, LOST_NOTICES = notices.NOTICES, notices.LOST
HOST_PORTS = host_ports.HOST_PORTS
_PING = Layout(own=U32, peer=U32, identifier=U32)
SENT_PINGS = Table("fs_sent_pings", TableKind.LRU_HASH, _PING, U8, 2**13)
"""The pings that left with the host's address, from a NAT elsewhere; see `host_traffic`."""
REDIRECTS = Table("fs_redirects", TableKind.HASH, REDIRECT_KEY, redirect.ROW, 2**17)
RARE = Table("fs_rare", TableKind.HASH, U32, Array(U64, len(RARE_COUNTERS)), 2**16)
"""Each service's RARE_COUNTERS, by its slot."""
FAILED = Table("fs_failed", TableKind.HASH, U32, U8, 2**16)
"""The slots of the Mirrors that could not capture a frame."""
MASK_LIST = Layout(count=U64, masks=Array(MASK, MAX_MASKS))
MASKS = Table("fs_masks", TableKind.ARRAY, U32, MASK_LIST, 4 * MAX_NICS)
"""The masks in use on each NIC, and on what is CLAIMED there. The odd rows are for IPv6."""
ENTRIES = Table("fs_entries", TableKind.HASH, ENTRY_KEY, ENTRY, 2**18)
"""The tuple space of all shares' matches."""
EDITION = Table("fs_edition", TableKind.ARRAY, U32, U64, 1)
"""A number that grows with each change of ENTRIES, and so invalidates the caches."""
FLOW_WORDS = Array(U64, 5)
"""The halves of both addresses, and a word with all else that an ENTRY_KEY is made from."""
MEMO = Layout(edition=U64, mask=U64, words=FLOW_WORDS, heeded=FLOW_WORDS, entry=ENTRY)
MEMOS = Table("fs_memos", TableKind.PER_CPU_ARRAY, U32, MEMO, 2**6)
"""The last look-up in ENTRIES for each NIC and mask. Its rank is NO_RANK if it found nothing.

It holds for each packet whose `words` are the same in the `heeded` bits.
"""
NO_RANK = 2**64 - 1
EGRESS_KEY = Layout(nic=U32, service=U32, interface=U32)
REPLY_ENTRY = Layout(owner=U64, tenant=U64, entry=ENTRY)
REPLY_ENTRIES = Table("fs_reply_entry", TableKind.HASH, EGRESS_KEY, REPLY_ENTRY, 2**16)
"""The reply matches that take only SENT_FLOWS, and so are not in ENTRIES.

`owner` and `tenant` are hashes of the names. A later service may get the same slot, and a tenant
may get another row of TENANTS after a restart.
"""
SENDER = Layout(owner=U64, egress=EGRESS_KEY, turn=U32)
SENT_FLOWS = Table("fs_sent_flows", TableKind.HASH, replies.FLOW_KEY, SENDER, 2**18)
FLOW_TURN_KEY = Layout(tenant=U64, place=U64)
FLOW_TURN = Layout(flow=replies.FLOW_KEY, owner=U64, turn=U64)
FLOW_TURNS = Table("fs_sent_log", TableKind.HASH, FLOW_TURN_KEY, FLOW_TURN, SENT_FLOWS.capacity)
"""A ring for each tenant, of the flows that it put on record last."""
FLOW_COUNTS = Table("fs_sent_count", TableKind.HASH, U64, U32, REPLY_ENTRIES.capacity)
"""How many turns each tenant has ever taken in its ring."""
CONTESTED = Table("fs_contested", TableKind.ARRAY, U32, U32, MAX_NICS)
"""For each NIC, the size of the rings, or 0 if REPLY_ENTRIES has no row for that NIC."""
TUNNELS = Table("fs_tunnels", TableKind.HASH, U32, TUNNEL, 2**16)
"""The dispatch record and the expected peer for each tunnel id."""
ENDS_KEY = Layout(remote=TUNNEL_ADDRESS, local=TUNNEL_ADDRESS, id=U32)
MORE_TUNNELS = Table("fs_more_tunnels", TableKind.HASH, ENDS_KEY, TUNNEL, 2**18)
"""The rows for a tunnel's further replicas. The id 0, which no service has, is for probes."""
RANK_SHIFT = 16
MEMBERS, ALL_RANKS = Array(U32, 8), 0xFF
MEMBER_SHIFT = 8
"""The `flags` of a tunnel from an active replica have its member number above so many bits."""
CHOICE = Layout(ranks=Array(U8, 256), members=MEMBERS, carrying=U64)
CHOICES = Table("fs_choices", TableKind.HASH, U64, CHOICE, 2**16)
"""The rank of the replica for each bucket, the member number of each rank that is of any use, and
a bit for each rank that carries traffic. A member number outlasts generations, unlike a rank."""
_STEERED_KEY = Layout(service=U32, place=U32, flow=U64)
STEERED = Table(
    "fs_steered", TableKind.LRU_HASH, _STEERED_KEY, Layout(member=U64, until=U64), 2**17
)
"""The active replica that has each recent flow; see `steering`."""
_STATIONS = Array(U64, MEMBERS.count)
SIBLING_ROW = Layout(
    choice=CHOICE, known=_STATIONS, reached=_STATIONS, first=U64, onward=Array(U64, 2), settled=U64
)
SIBLINGS = Table("fs_siblings", TableKind.HASH, U64, SIBLING_ROW, 2**16)
"""The Ethernet addresses of an end's other replicas by rank, and of those that answer probes. A
reply that looks for its flow goes to the `first`, and then `onward`; see `handover`."""
LINK_STATES = Array(U8, 1280)
ADVERTS = Table("fs_adverts", TableKind.HASH, U64, LINK_STATES, 2**15)
"""What this platform knows of each topology. It answers a probe with that."""
ANSWER = Layout(number=U64, states=LINK_STATES)
ANSWERS = Table("fs_answers", TableKind.HASH, U64, ANSWER, 2**16)
"""The latest answer of each session of probes, by the session's random token."""
INTERFACES = Table("fs_interfaces", TableKind.HASH, INTERFACE_KEY, INTERFACE, 2**17)
_CACHED_INTERFACE = Layout(key=U64, value=INTERFACE)
INTERFACE_CACHE = Table("fs_iface_cache", TableKind.ARRAY, U32, _CACHED_INTERFACE, 2**10)
"""The array cache of the shared rows of INTERFACES."""
MACS = Array(U32, 3)
HOP = Layout(tick=U64, path=U64, ifindex=U32, macs=MACS)
HOPS = Table("fs_hops", TableKind.PER_CPU_ARRAY, U32, HOP, 2**10)
"""A cache of the next hops' Ethernet addresses; see `next_hop`. The odd rows are XDP's."""
PMS = Table("fs_pms", TableKind.HASH, U32, Array(U32, MAX_PMS), 2**16)
"""The slots of each share's PMs. Only a share with more than INLINE_PMS has a row."""
TENANT = Layout(datagrams=U32, early=U32, resumes=U64, queued=U64, queued_at=U64)
TENANTS = Table("fs_tenants", TableKind.ARRAY, U32, TENANT, MAX_SLOTS)
"""Each tenant's running counts, which index its rings. Row 0 is for what no share takes."""
DEQUEUED = Table("fs_dequeued", TableKind.ARRAY, U32, U64, TENANTS.capacity)
"""How many of each tenant's `queued` frames the worker has read."""
DATAGRAMS = Table("fs_datagrams", TableKind.HASH, DATAGRAM_KEY, DATAGRAM, 2**18)
"""The datagrams of which some fragments have come, and others have not."""
DATAGRAM_TURNS = Table("fs_datagram_log", TableKind.HASH, TURN_KEY, DATAGRAM_TURN, 2**18)
"""A ring for each tenant, of the rows that it last added to DATAGRAMS."""
EARLY_PIECES = Table("fs_early", TableKind.HASH, PIECE_KEY, EARLY_PIECE, 2**16)
EARLY_TURNS = Table("fs_early_log", TableKind.HASH, TURN_KEY, EARLY_TURN, 2**16)
EARLY_COUNT = Table("fs_early_count", TableKind.ARRAY, U32, U32, 1)
"""These three tables hold, order and number the fragments that wait; see `reordering`."""
CAPTURES = Table("fs_captures", TableKind.HASH, U32, U64, 2**16)
"""How many chunks each Mirror has ever captured, by its slot."""
CHUNKS = Table("fs_chunks", TableKind.HASH, CHUNK_KEY, CHUNK, 2**16)
RECORD_COUNTS = Table("fs_record_count", TableKind.HASH, U32, U64, 2**16)
"""How many records each slot has ever put into its ring. A slot without a row has no ring."""
RECORDS = Table("fs_records", TableKind.HASH, CHUNK_KEY, RECORD, 2**16)
READ_SO_FAR = Layout(position=U64, left_out=U64)
RECORDS_READ = Table("fs_records_read", TableKind.HASH, U32, READ_SO_FAR, 2**16)
"""How far user space has got with each ring. No program reads it."""
OBSERVERS = Table("fs_observers", TableKind.PER_CPU_ARRAY, U32, Layout(until=U64, left_out=U64), 16)
"""Each observer's token bucket, and how many packets that has held back."""
RESUME_RECORDS = Table("fs_resumes", TableKind.HASH, U32, RESUME_RECORD, 2**17)
"""The resume records, by number. Whoever gets the packet removes its record."""
QUEUED_RECORD = Layout(resume=RESUME_RECORD, size=U32, segments=U32)
QUEUED = Table("fs_queued", TableKind.HASH, U32, QUEUED_RECORD, 2**19)
"""The packets that wait in a qdisc, by their marks; see `queueing`."""
HELD_BYTES = Table("fs_held_bytes", TableKind.ARRAY, U32, U64, 2 * MAX_SLOTS)
"""The sizes in QUEUED, summed for each tenant and then for each PM. Row 0 numbers the packets."""
LOST_BYTES = Table("fs_lost_bytes", TableKind.ARRAY, U32, U64, HELD_BYTES.capacity)
"""The part of HELD_BYTES that is of lost packets. User space cannot subtract it atomically."""
CLASS_KEY = Layout(slot=U32, rate=U32)
CLASSES = Table("fs_classes", TableKind.HASH, CLASS_KEY, U32, 2**16)
"""The id of the HTB class for each of a PM's `rates`."""
DEVICES = Table("fs_devices", TableKind.ARRAY, U32, U32, 4)
"""The ifindex of each device of Flowsig's own that is no NIC, or 0."""
APPLIANCE = Layout(dispatch=DISPATCH, start=U32)
APPLIANCES = Table("fs_appliances", TableKind.HASH, U32, APPLIANCE, MAX_NICS)
"""For each NIC of an appliance, where the frames that come out of it resume their chain."""
PROBES = Table("fs_probes", TableKind.ARRAY, U32, U64, MAX_NICS)
"""For each NIC of an appliance, how many health probes have come out of it."""
UPLINKS = Table("fs_uplinks", TableKind.HASH, U32, U32, 2**16)
"""For each share with uplinks, a bit for each that is down."""
DOCUMENTS = Table("fs_documents", TableKind.HASH, DOCUMENT_KEY, DOCUMENT_PAGE, 2**18)
"""The saved shares; see `shares.saved`. No program reads them, but they must last as the rest."""
QDISCS = Table("fs_qdiscs", TableKind.HASH, U32, U8, 2**12)
"""The ifindexes of the NICs that got their clsact qdisc from Flowsig."""

ALL = tuple(each for each in list(vars().values()) if isinstance(each, Table))
