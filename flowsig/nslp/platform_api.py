"""The Platform API: what signald asks of flowstream, or of a platform plugin.

One JSON object a request and one a reply. Every request may be repeated without harm.
"""

from typing import Literal

import msgspec

from flowsig.nslp.model import Direction, Fpro, NamedSet, Outlet, ServiceKey
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import KeyInfo

VERSION = 1
SECRET_SIZE = 8
MIXED_ORIGIN = "/"
"""Stands for an origin that is no single NIC. No NIC can have this name."""


class Encryption(msgspec.Struct, frozen=True):
    """The public WireGuard keys of a tunnel's two ends, in base64."""

    own_key: str
    peer_key: str
    peer_port: int


class Peer(msgspec.Struct, frozen=True):
    """A platform at the other end of a tunnel, and the address of its interface."""

    platform: str
    address: str
    encryption: Encryption | None = None


class Tunnel(msgspec.Struct, frozen=True):
    """This platform's end of a tunnel. Both directions use the one id."""

    interface: str
    peer: str
    """The address of the interface at the other end."""
    id: int
    is_border: bool = False
    """It leads out of the domain. Generations share its id, so it opens and shuts like an entry."""
    secret: bytes = b""
    """SECRET_SIZE bytes that every packet of the tunnel must carry. Without them it is open."""
    encryption: Encryption | None = None
    """With this, no packet of the tunnel may leave or be taken in the clear."""
    peers: tuple[Peer, ...] = ()
    """The replicas at the other end, by rank, if they answer probes. The first is `peer`."""


class Replica(msgspec.Struct, frozen=True):
    """One platform of a stage, with its control address."""

    platform: str
    address: str
    is_active: bool
    """It shares the flows with the other active ones. Else it is a standby."""
    keeps_clients: bool = False
    """Its stage changes addresses, so all flows of a client are to go to one active replica."""


class Sibling(msgspec.Struct, frozen=True):
    """Another replica of this head or tail, and its address beside one of the outer interfaces."""

    interface: str
    platform: str
    address: str


class Transfer(msgspec.Struct, frozen=True):
    """This platform's part in moving a PM's flow state to other platforms, or from them."""

    id: int
    pm: str
    type: str
    """The PM's type, or `redirect` for the platform's redirects."""
    is_source: bool
    me: Replica
    peers: tuple[Replica, ...]


class Claim(msgspec.Struct, frozen=True):
    """An address that a PM of the route stands for, at the interfaces on that side of it."""

    side: Direction
    address: str
    ports: tuple[int, int] | None = None
    """The first and the last: all that is claimed if the address is the host's own."""
    protocol: int = 0
    """If it is not 0, the ports are claimed for this protocol alone."""
    is_implied: bool = False
    """An administrator's service has it without `claim-addresses`."""


class Check(msgspec.Struct, frozen=True, order=True):
    """A health check of one address."""

    kind: Literal["tcp", "http", "icmp"]
    address: str
    port: int = 0
    path: str = ""


class Share(msgspec.Struct, frozen=True):
    """All that one platform needs to carry one generation of a service."""

    key: ServiceKey
    stamp: int
    fpro: Fpro
    is_head: bool
    is_tail: bool
    tunnels: tuple[Tunnel, ...] = ()
    admitted: tuple[str, ...] = ()
    """What the head takes, as it arrives here after redirects and PMs; none means all traffic."""
    wire: bool = False
    """The head's ingress is a bump in the wire, so whole frames travel, unchanged."""
    by_admin: bool = False
    may_float: bool = False
    """It is confined like a tenant's, but a broker has chosen its floating addresses."""
    prefixes: tuple[str, ...] | None = None
    """The tenant's. What leaves the last PM with another source is dropped. None: no limit."""
    claims: tuple[Claim, ...] = ()
    is_nameless: bool = False
    """The route has a border, so its ICMP errors must show no address of the platform's."""
    record: bytes = b""
    """Bytes that the platform keeps unread and lists again, so that signald can mend a lost store.
    """
    origin: str = ""
    """After the head: the head's NIC by which all of `admitted` came in, as it is. MIXED_ORIGIN if
    it came by several or from another domain, or if an earlier platform rewrites or reroutes."""
    keeps_addresses: bool = False
    """Something on the route may read Ethernet addresses, so a seal must not take their place."""
    stages: tuple[tuple[Replica, ...], ...] = ()
    """The whole route, if it has replicas. Only a platform that `replicates` is given any."""
    heartbeat_ms: int = 0
    """With `stages`: how often to probe."""
    topology: int = 0
    """With `stages`: an even number that all services with the same replicas and links have."""
    siblings: tuple[Sibling, ...] = ()
    """With `stages`, at an end. It also has the replicas that lack this generation."""
    transfers: tuple[Transfer, ...] = ()
    """Only a platform that `moves_flows` is given any."""
    checks: tuple[Check, ...] = ()
    """The route's back ends, if a PM here or earlier has any. The tail checks them."""
    borrowed: str = ""
    """At the tail: its first egress's address, if a NAT has that for want of an ADDRESS. Each other
    egress puts its own in the place of it."""
    sets: tuple[NamedSet, ...] = ()
    """Only a platform that `has_sets` is given any."""


class Request(msgspec.Struct, frozen=True, kw_only=True, tag_field="op"):
    id: int = 0
    """Comes back in the reply."""
    version: int = VERSION


class Prepare(Request, frozen=True, tag="prepare"):
    """Validate, reserve and load a share, beside the service's other generations.

    Its tunnels carry traffic from here on. Its entries (the matches by which traffic that is in
    no tunnel gets in, forward or return) are reserved, and stay shut unless `activate` is set.
    A refusal leaves nothing behind.
    """

    share: Share
    activate: bool = False
    premises: tuple[Premise, ...] = ()
    """Refuse if one of these is false. A share that is loaded again has none."""
    may_defer: bool = False
    """The answer may be the code `compiling`, upon which the request is sent again."""
    handshake_seconds: float = 0.0
    """Answer `compiling` until each encrypted tunnel but a border has had a handshake, and the
    flows of its `transfers` have come. Activate the share only then, and refuse it after this long.
    With 0, do not wait."""
    contents: dict[str, bytes] = {}
    """The large parts of the share's sets, by digest. They come after the code `needs-sets`."""


class DryRun(Request, frozen=True, tag="dry-run"):
    """Answer as to a Prepare, but change nothing. It goes only to one that `has_dry_runs`.

    The share's tunnel ids and secrets, and the WireGuard keys of all but borders, are made up.
    """

    share: Share
    premises: tuple[Premise, ...] = ()
    may_defer: bool = False
    batch: int = 0
    """Unless it is 0, the earlier dry runs with this number count as if they were loaded."""
    without: tuple[ServiceKey, ...] = ()
    """The services whose loaded shares do not count."""


class Activate(Request, frozen=True, tag="activate"):
    """Open a prepared share's entries in place of the service's earlier ones, with no gap."""

    key: ServiceKey
    stamp: int


class Remove(Request, frozen=True, tag="remove"):
    """Remove a share. It is no error if there is none."""

    key: ServiceKey
    stamp: int


class List(Request, frozen=True, tag="list"):
    """Answered with `instance` and `shares`."""


class Health(Request, frozen=True, tag="health"):
    """Answered with `instance`, `faults`, `paths`, `links`, its abilities and its `keys`.

    It is asked twice a second, so it must be cheap.
    """


class Inspect(Request, frozen=True, tag="inspect"):
    """Answered with `hook` and `counters`, and in `text` the WireGuard that the share uses.

    For a share with `stages`, `carrying` names the replicas that traffic goes through.
    """

    key: ServiceKey
    stamp: int


class Capture(Request, frozen=True, tag="capture"):
    """Answered with `pcap` and `position`: what a PM holds, oldest first, 8 MiB at most.

    Reading keeps it.
    """

    key: ServiceKey
    stamp: int
    pm: str
    since: int = 0
    """An earlier reply's `position`: only later frames. Past the end, it gives no frame."""


class Observe(Request, frozen=True, tag="observe"):
    """Answered with `text`: a line of JSON for each of the service's packets since the last time.

    The first request of an observer starts the recording, which ends when it stops asking.
    """

    key: ServiceKey
    stamp: int
    observer: int
    pattern: str = ""


class ReadHandler(Request, frozen=True, tag="read"):
    """Answered with `text`."""

    key: ServiceKey
    stamp: int
    pm: str
    handler: str


class WriteHandler(Request, frozen=True, tag="write"):
    """Changes a PM's state. A write that changes its configuration comes as a Prepare."""

    key: ServiceKey
    stamp: int
    pm: str
    handler: str
    value: str = ""


class Awaited(msgspec.Struct, frozen=True):
    """What a share that is not loaded would take from a NIC."""

    nic: str
    filters: tuple[str, ...]
    """The filters of that traffic. An empty list stands for all traffic."""
    is_return: bool
    """It would take the replies to these."""


class Guard(Request, frozen=True, tag="guard"):
    """Let the host forward none of this, and all that an earlier such request held back.

    It goes only to a platform whose health report says that it `guards`.
    """

    awaited: tuple[Awaited, ...] = ()


class Keys(Request, frozen=True, tag="keys"):
    """Answered with `keys`. It goes only to a platform whose health report says that it `encrypts`.

    With `addresses`, the answer is the current key of each, made if need be. Else it is all keys.
    """

    addresses: tuple[str, ...] = ()
    for_borders: bool = False
    renews: bool = False
    """First retire the current keys of that kind: those of `addresses`, or else all."""


class Measure(Request, frozen=True, tag="measure"):
    """Answered with `mtus`. It goes only to a platform whose health report says that it `seals`."""

    outlets: tuple[Outlet, ...]


class Drain(Request, frozen=True, tag="drain"):
    """Leave the traffic to other replicas from now on, or no longer. It outlasts a reboot.

    Answered with `is_drained` as it was. It goes only to a platform that `replicates`.
    """

    is_drained: bool


class Flush(Request, frozen=True, tag="flush"):
    """Remove all that Flowsig put into the kernel."""


AnyRequest = (
    Prepare
    | DryRun
    | Activate
    | Remove
    | List
    | Health
    | Inspect
    | Capture
    | Observe
    | ReadHandler
    | WriteHandler
    | Guard
    | Keys
    | Measure
    | Drain
    | Flush
)


class Held(msgspec.Struct, frozen=True):
    """A share that the platform has loaded."""

    key: ServiceKey
    stamp: int
    active: bool
    record: bytes = b""


class ProbedLink(msgspec.Struct, frozen=True):
    """The way of tunnels from a NIC to a platform, and whether probes are answered on it."""

    nic: str
    platform: str
    is_up: bool


class Fault(msgspec.Struct, frozen=True):
    """A share that does not work, with the cause."""

    key: ServiceKey
    stamp: int
    cause: str


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """The answer to any request. Only the fields that the request bears on are set."""

    ok: bool
    id: int = 0
    cause: str = ""
    """Why not, for the operator. signald adds the platform's name."""
    code: Literal["", "tunnel-id-taken", "border-id-taken", "compiling", "needs-sets"] = ""
    """A refusal that signald acts on."""
    notes: tuple[str, ...] = ()
    """What the operator should hear of a success, such as a PM that was bypassed."""
    instance: str = ""
    """Changes whenever the platform may have lost shares, as with each start."""
    shares: tuple[Held, ...] = ()
    faults: tuple[Fault, ...] = ()
    guards: bool = False
    seals: bool = False
    """It heeds a tunnel's `secret`, and answers the probes of its `peers`."""
    replicates: bool = False
    """It heeds a share's `stages`."""
    moves_flows: bool = False
    """It heeds a share's `transfers`."""
    has_sets: bool = False
    """It heeds a share's `sets`."""
    has_dry_runs: bool = False
    carrying: tuple[str, ...] = ()
    lag_ms: int | None = None
    """How far the share's flow state is behind that of the siblings that carry traffic."""
    is_broken: bool = False
    """With `carrying`: it knows of no whole path, so that is only the last that it knew."""
    is_drained: bool = False
    paths: dict[int, tuple[str, ...]] = {}
    """For each `topology` of its shares, the replicas that traffic goes through."""
    links: tuple[ProbedLink, ...] = ()
    encrypts: bool = False
    """It heeds a tunnel's `encryption`."""
    keys: tuple[KeyInfo, ...] = ()
    mtus: tuple[int, ...] = ()
    """In the order of the outlets, and 0 for one that is unknown."""
    hook: str = ""
    counters: dict[str, int] = {}
    """By `PM.counter`; the share's own have no dot."""
    pcap: bytes = b""
    position: int = 0
    """Where the capture ends now. It only grows, for as long as the PM keeps its capture."""
    text: str = ""

    @property
    def refusal(self) -> str:
        """Why it was refused, even if a plugin has given no cause, or ""."""
        return "" if self.ok else self.cause or "refused, with no cause"


encode = msgspec.json.Encoder().encode
decode_request = msgspec.json.Decoder(AnyRequest).decode
decode_reply = msgspec.json.Decoder(Reply).decode
