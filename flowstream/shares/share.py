"""A share as this platform holds it, and `draft_of`, which works out what it needs."""

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import ip_address
from itertools import compress

from msgspec.structs import replace

from flowsig.nslp.model import HEARTBEATS_MS, MAX_REPLICAS, NamedSet, ServiceKey
from flowsig.nslp.platform_api import SECRET_SIZE, Check, Replica, Share, Transfer, Tunnel
from flowsig.pipeline import redirect, replies
from flowsig.pipeline.antispoof import AntispoofSet, antispoof_set_at
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.ingress import Claim, IngressMatches, IsWhole
from flowsig.pipeline.plan import Plan, ShareInterface, plan_of
from flowstream.ends.roles import EndShare
from flowstream.host.network import Carrier, Endpoint, IpAddress
from flowstream.maps import interfaces
from flowstream.maps.classifier import Entry
from flowstream.maps.tuples import Match, match_of
from flowstream.programs import layout
from flowstream.programs.enums import DispatchFlag, Listening, Spreading
from flowstream.replicas.links import choice_of
from flowstream.replicas.paths import MAX_MEMBERS, member_of, spreading_over
from flowstream.replicas.sessions import Link
from flowstream.shares.end import end_of, floating_addresses, sibling_links, with_siblings
from flowstream.shares.host_ports import with_shared_egresses
from flowstream.wireguard.carriers import EncryptedTunnel, encrypted

_TUNNEL_IDS = range(1 << 24)


@dataclass(slots=True, eq=False)
class InstalledShare:
    """One share. `draft_of` sets the fields up to `end`, and the installer the rest."""

    key: ServiceKey
    stamp: int
    number: int
    plan: Plan
    flags: DispatchFlag
    endpoints: tuple[Endpoint, ...]
    interface_rows: tuple[interfaces.InterfaceRow, ...]
    tunnel_ids: tuple[int | None, ...]
    secrets: tuple[int, ...]
    matches: tuple[dict[bool, Match], ...]
    """Like the four fields above, it has an item for each interface. The key of a match says
    whether it is for claimed addresses."""
    borders: frozenset[int]
    """The ids of its tunnels to other domains."""
    claims: tuple[Claim, ...]
    hairpins: tuple[Claim, ...]
    """The claims of its egresses again, at its ingresses, where nobody asks for them by ARP."""
    antispoof_sets: tuple[AntispoofSet, ...]
    notes: tuple[str, ...]
    origin: replies.Origin
    encrypted: tuple[EncryptedTunnel, ...]
    platform: str
    links: tuple[Link, ...]
    """Those that are probed. A tunnel has one for each replica, the first with its own row."""
    stages: tuple[tuple[Replica, ...], ...]
    heartbeat_ms: int
    topology: int
    transfers: tuple[Transfer, ...]
    is_tail: bool
    checks: tuple[Check, ...]
    prefixes: tuple[str, ...] | None
    end: EndShare | None
    program: int = 0
    program_key: Hashable = None
    own_tables: dict[str, str] = field(default_factory=dict)
    """The names of its pins. The key is the chain's name for a PM's table, or the hook whose
    program parts the table holds."""
    service_slot: int = 0
    adopted: dict[str, str] = field(default_factory=dict)
    """For each PM that adopts connections, the configuration under which those were passed."""
    tenant_number: int = 0
    pm_slots: tuple[int, ...] = ()
    entries: list[Entry] = field(default_factory=list)
    is_active: bool = False
    runs_in_xdp: bool = False
    sets: tuple[NamedSet, ...] = ()
    contents: Mapping[str, bytes] = field(default_factory=dict)
    """The large parts of its sets by digest, if they came with it, until it is loaded."""

    @property
    def is_wire(self) -> bool:
        return DispatchFlag.IS_WIRE in self.flags

    @property
    def hands_over(self) -> bool:
        """Whether it is of an end with active replicas, which hand each other packets."""
        return any(each.siblings for each in self.interface_rows)

    def pm_keys(self) -> list[Hashable]:
        """Returns what each PM must keep from one generation to the next, to keep its slot."""
        pms = (each.pm for each in self.plan.modules)
        return [(self.key, pm.name, pm.type, pm.config) for pm in pms]

    def rows(self) -> Iterator[tuple[int, interfaces.InterfaceRow]]:
        """Yields each interface's position and row, and then those for further replicas."""
        yield from enumerate(self.interface_rows)
        yield from ((each.position, each.row) for each in self.links if each.row.rank)

    def interface_key(self, position: int, rank: int = 0) -> bytes:
        place = position + (rank << layout.RANK_SHIFT)
        return layout.INTERFACE_KEY.pack(share=self.number, interface=place)

    def dispatch(self, interface: int, rank: int = 0) -> bytes:
        """`rank` is that of the replica from which the packet comes."""
        row, flags = self.interface_rows[interface], self.flags.value
        flags |= DispatchFlag.RUNS_IN_XDP * self.runs_in_xdp
        if row.siblings:
            flags |= DispatchFlag.HANDS_OVER.value
        elif row.spreading and not row.is_egress:
            senders = [each.platform for each in self.links if each.step < 0]
            flags |= member_of(senders[rank]) << layout.MEMBER_SHIFT
        first, out = self.pm_slots[: layout.INLINE_PMS], self.plan.interfaces[interface].usual_exit
        return layout.DISPATCH.pack(
            share=self.number,
            interface=interface,
            program=self.program,
            service=self.service_slot,
            pms=struct.pack(f"{len(first)}H", *first),
            exit=out,
            tunnel_id=self.tunnel_ids[out] or 0,
            shared_interface=self.interface_rows[out].key,
            flags=flags,
            tenant=self.tenant_number,
            secret=self.secrets[out],
        )

    def listening(self, position: int) -> tuple[bool, Listening]:
        """Returns whether an interface takes traffic from its NIC, and what it makes of the NIC."""
        interface = self.plan.interfaces[position]
        if interface.comeback is not None:
            return True, Listening.APPLIANCE
        listens = interface.match is not None
        return listens, Listening.WIRE if listens and self.is_wire else Listening.ROUTED

    def entries_at(self, position: int, nic: int, dispatch: bytes = b"") -> Iterator[Entry]:
        """Yields what an interface takes from the NIC with this number."""
        is_return = self.plan.interfaces[position].is_egress
        for is_claimed, match in self.matches[position].items():
            place = nic + layout.CLAIMED * is_claimed
            yield Entry(self.key, place, match, is_return, dispatch, self.origin)

    def redirect_rows(self) -> Iterator[tuple[bytes, bytes]]:
        for position in self.plan.chain.redirecting:
            interface = self.plan.interfaces[position]
            for each in interface.redirects:
                family = each.address.version
                key = layout.REDIRECT_KEY.pack(share=self.number, interface=position, family=family)
                yield key, redirect.row_of(interface, each)


def draft_of(share: Share, number: int, is_whole: IsWhole) -> InstalledShare:
    plan = plan_of(share.fpro, () if share.is_head else share.admitted, share.wire, share.borrowed)
    tunnels = {each.interface: each for each in share.tunnels}
    wanted = [interface.name for interface in plan.interfaces if interface.is_tunnel]
    if sorted(wanted) != sorted(each.interface for each in share.tunnels):
        raise Refusal("the share's tunnels are not those of its actions")
    ends = [tunnels[each.name] if each.is_tunnel else None for each in plan.interfaces]
    floating = floating_addresses(share)
    ingress = IngressMatches(share, plan, lambda nic, at: at not in floating and is_whole(nic, at))
    if share.by_admin:
        plan = with_shared_egresses(plan, ingress.claims)
    whole = [each.address for each in ingress.claims if each.ports is None]
    pairs = zip(plan.interfaces, ends, strict=True)
    carried = [encrypted(end, str(each.address)) if end else None for each, end in pairs]
    carriers = [each.carrier if each else None for each in carried]
    endpoints = tuple(
        _endpoint(interface.nic, interface.address, end.peer if end else None, carrier)
        if not (interface.claims_address and interface.address in whole)
        else Endpoint(interface.nic, type(interface.address)(0), None)
        for interface, end, carrier in zip(plan.interfaces, ends, carriers, strict=True)
    )
    sets = [antispoof_set_at(share, plan, each, ingress.claims) for each in plan.interfaces]
    secrets = tuple(_secret(end) if end else 0 for end in ends)
    interface_rows = tuple(
        interfaces.InterfaceRow(
            endpoint,
            interface.address.packed,
            interface.is_egress,
            share.wire or interface.comeback is not None,
            interface.next_hops,
            antispoof_set.number if antispoof_set else 0,
            interface.comeback is not None,
            bool(secret) and share.keeps_addresses,
            _choice(share, interface.is_egress, end),
            spreading=_spreading(share, end),
        )
        for interface, endpoint, antispoof_set, secret, end in zip(
            plan.interfaces, endpoints, sets, secrets, ends, strict=True
        )
    )
    interface_rows = with_siblings(share, plan, interface_rows)
    links = []
    for position, (end, row) in enumerate(zip(ends, interface_rows, strict=True)):
        for rank, peer in enumerate(end.peers if end else ()):
            if end and rank:
                here = row.endpoint
                other = encrypted(
                    replace(end, peer=peer.address, encryption=peer.encryption), str(here.address)
                )
                there = _endpoint(here.nic, here.address, peer.address, other and other.carrier)
                row = row._replace(endpoint=there, choice=0, rank=rank)
                carried.append(other)
            links.append(Link(position, 1 if row.is_egress else -1, peer.platform, row))
    _check_stages(share, links)
    as_end = end_of(share, plan, ingress.claims)
    links += sibling_links(share, plan)
    return InstalledShare(
        share.key,
        share.stamp,
        number,
        plan,
        _flags(share.wire, plan.rewrites, share.by_admin, share.is_nameless, _renumbers(plan)),
        endpoints,
        interface_rows,
        tuple(end.id if end else None for end in ends),
        secrets,
        tuple({kind: match_of(each) for kind, each in at.items()} for at in ingress.matches),
        frozenset(each.id for each in share.tunnels if each.is_border),
        tuple(ingress.claims),
        tuple(ingress.hairpins),
        tuple(dict.fromkeys(filter(None, sets))),
        (*plan.notes, *ingress.notes),
        replies.origin_of(share, plan),
        tuple(filter(None, carried)),
        share.fpro.platform.name,
        tuple(links),
        share.stages,
        share.heartbeat_ms * bool(share.stages),
        share.topology * bool(share.stages),
        share.transfers,
        share.is_tail,
        share.checks,
        share.prefixes,
        as_end,
    )


def _choice(share: Share, is_egress: bool, tunnel: Tunnel | None) -> int:
    has_choice = tunnel is not None and len(tunnel.peers) > 1
    return choice_of(share.topology, 1 if is_egress else -1) if has_choice else 0


def _spreading(share: Share, tunnel: Tunnel | None) -> Spreading:
    peers = {each.platform for each in tunnel.peers} if tunnel and share.stages else set()
    return spreading_over(e for stage in share.stages for e in stage if e.platform in peers)


def _check_stages(share: Share, links: list[Link]) -> None:
    """Refuses a share whose tunnels do not lead to the replicas of the stages next to its own."""
    places = {
        each.platform: (position, rank)
        for position, stage in enumerate(share.stages)
        for rank, each in enumerate(stage)
    }
    own = places.get(share.fpro.platform.name)
    if not share.stages:
        is_sound = not (share.siblings or any(each.row.rank for each in links))
    else:
        is_sized = all(0 < len(each) <= MAX_REPLICAS for each in share.stages)
        is_timed = share.heartbeat_ms in HEARTBEATS_MS and share.topology in range(2, 2**63, 2)
        is_sound = bool(own and is_sized and is_timed and len(places) <= MAX_MEMBERS) and all(
            own and places.get(e.platform) == (own[0] + e.step, e.row.rank) for e in links
        )
    if not is_sound:
        raise Refusal("the share's stages do not fit its tunnels")


def _secret(tunnel: Tunnel) -> int:
    """Returns the secret as the programs have it, where 0 stands for none."""
    secret = int.from_bytes(tunnel.secret)
    if tunnel.secret and (len(tunnel.secret) != SECRET_SIZE or not secret):
        raise Refusal(f"a tunnel's secret must have {SECRET_SIZE} bytes, and not only zeros")
    return secret


def _renumbers(plan: Plan) -> bool:
    changes_frames = any(each.changes_frames for each in plan.modules)
    return plan.rewrites or changes_frames or bool(plan.chain.redirecting)


@lru_cache
def _flags(*are_set: bool) -> DispatchFlag:
    return DispatchFlag(sum(compress(DispatchFlag, are_set)))


@lru_cache(1024)
def _endpoint(nic: str, address: IpAddress, peer: str | None, carrier: Carrier | None) -> Endpoint:
    far_end = None if peer is None else ip_address(peer)
    if far_end is not None and far_end.version != address.version:
        raise Refusal(f"a tunnel cannot lead from {address} to {peer}")
    return Endpoint(nic, address, far_end, carrier)


@contextmanager
def blaming(interface: ShareInterface) -> Iterator[None]:
    """Names the interface in a refusal."""
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{interface.title} ({interface.nic}): {error}") from None


def check_tunnel_ids(
    share: InstalledShare, users: Callable[[int], Iterable[InstalledShare]]
) -> None:
    """Refuses an id that is in use. Only the generations of one border may share theirs."""
    ids = [each for each in share.tunnel_ids if each is not None]
    for number in ids:
        if number not in _TUNNEL_IDS:
            raise Refusal(f"{number} is not a tunnel id")
        is_border = number in share.borders
        rivals = (
            not (is_border and other.key == share.key and number in other.borders)
            for other in users(number)
        )
        if any(rivals) or ids.count(number) > 1:
            # The head can draw another id for a tunnel of its own.
            cause = f"the tunnel id {number} is in use"
            raise Refusal(cause, "border-id-taken" if is_border else "tunnel-id-taken")
