"""A share as this platform holds it, and what it asks for before it holds anything."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import ip_address

from flowsig.nslp.model import ServiceKey
from flowsig.nslp.platform_api import Share
from flowsig.pipeline import redirect, replies
from flowsig.pipeline.antispoof import Fence, fence_at
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.ingress import Claim, Intake, IsWhole
from flowsig.pipeline.plan import Plan, plan_of
from flowstream.host.network import Anchor, IpAddress
from flowstream.maps import interfaces
from flowstream.maps.classifier import Entry
from flowstream.maps.tuples import Match, match_of
from flowstream.programs import layout
from flowstream.programs.layout import WayFlag


@dataclass(slots=True, eq=False)
class Installed:
    key: ServiceKey
    stamp: int
    number: int
    plan: Plan
    flags: WayFlag
    anchors: tuple[Anchor, ...]
    outlets: tuple[interfaces.Outlet, ...]
    tunnel_ids: tuple[int | None, ...]
    matches: tuple[dict[bool, Match], ...]
    """These four have an item for each door. A match goes by whether it is of claimed addresses."""
    borders: frozenset[int]
    """The ids of its tunnels to other domains."""
    claims: tuple[Claim, ...]
    hairpins: tuple[Claim, ...]
    """The claims of its egresses again, at its ingresses, where nobody asks for them by ARP."""
    fences: tuple[Fence, ...]
    notes: tuple[str, ...]
    origin: replies.Origin
    program: int = 0
    program_key: Hashable = None
    own_tables: dict[str, str] = field(default_factory=dict)
    """The name of each pin, by the name that the chain's code has for the table, or by the hook
    whose parts it holds."""
    service_slot: int = 0
    adopted: dict[str, str] = field(default_factory=dict)
    """By name, the PMs that adopt connections, each with the configuration that passed those."""
    tenant_number: int = 0
    pm_slots: tuple[int, ...] = ()
    entries: list[Entry] = field(default_factory=list)
    is_active: bool = False
    runs_in_xdp: bool = False

    @property
    def is_wire(self) -> bool:
        return WayFlag.IS_WIRE in self.flags

    def pm_keys(self) -> list[Hashable]:
        """What a PM must keep from one generation to the next, to keep its state."""
        pms = (each.pm for each in self.plan.modules)
        return [(self.key, pm.name, pm.type, pm.config) for pm in pms]

    def way(self, door: int) -> bytes:
        first, out = self.pm_slots[: layout.PMS_IN_WAY], self.plan.doors[door].usual_exit
        return layout.WAY.pack(
            share=self.number,
            door=door,
            program=self.program,
            service=self.service_slot,
            pms=struct.pack(f"{len(first)}H", *first),
            exit=out,
            tunnel_id=self.tunnel_ids[out] or 0,
            common_door=self.outlets[out].key,
            flags=self.flags | WayFlag.RUNS_IN_XDP * self.runs_in_xdp,
            tenant=self.tenant_number,
        )

    def redirect_rows(self) -> Iterator[tuple[bytes, bytes]]:
        for position in self.plan.chain.redirecting:
            door = self.plan.doors[position]
            for each in door.redirects:
                family = each.address.version
                key = layout.REDIRECT_KEY.pack(share=self.number, door=position, family=family)
                yield key, redirect.row_of(door, each)


def draft_of(share: Share, number: int, is_whole: IsWhole) -> Installed:
    plan = plan_of(share.fpro, () if share.is_head else share.admitted, share.wire)
    tunnels = {each.interface: each for each in share.tunnels}
    wanted = [door.name for door in plan.doors if door.is_tunnel]
    if sorted(wanted) != sorted(each.interface for each in share.tunnels):
        raise Refusal("the share's tunnels are not those of its actions")
    ends = [tunnels[door.name] if door.is_tunnel else None for door in plan.doors]
    intake = Intake(share, plan, is_whole)
    whole = [each.address for each in intake.claims if each.ports is None]
    anchors = tuple(
        _anchor(door.nic, door.address, end.peer if end else None)
        if not (door.claims_address and door.address in whole)
        else Anchor(door.nic, type(door.address)(0), None)
        for door, end in zip(plan.doors, ends, strict=True)
    )
    fences = [fence_at(share, plan, door, intake.claims) for door in plan.doors]
    outlets = tuple(
        interfaces.Outlet(
            anchor,
            door.address.packed,
            door.is_egress,
            share.wire or door.comeback is not None,
            door.next_hops,
            fence.number if fence else 0,
            door.comeback is not None,
        )
        for door, anchor, fence in zip(plan.doors, anchors, fences, strict=True)
    )
    return Installed(
        share.key,
        share.stamp,
        number,
        plan,
        _flags(share.wire, plan.rewrites, share.by_admin, share.is_nameless, _renumbers(plan)),
        anchors,
        outlets,
        tuple(end.id if end else None for end in ends),
        tuple({kind: match_of(each) for kind, each in at.items()} for at in intake.matches),
        frozenset(each.id for each in share.tunnels if each.is_border),
        tuple(intake.claims),
        tuple(intake.hairpins),
        tuple(dict.fromkeys(filter(None, fences))),
        (*plan.notes, *intake.notes),
        replies.origin_of(share, plan),
    )


def _renumbers(plan: Plan) -> bool:
    changes_frames = any(each.changes_frames for each in plan.modules)
    return plan.rewrites or changes_frames or bool(plan.chain.redirecting)


@lru_cache
def _flags(*are_set: bool) -> WayFlag:
    return WayFlag(sum(flag for flag, is_set in zip(WayFlag, are_set, strict=False) if is_set))


@lru_cache(1024)
def _anchor(nic: str, address: IpAddress, peer: str | None) -> Anchor:
    far_end = None if peer is None else ip_address(peer)
    if far_end is not None and far_end.version != address.version:
        raise Refusal(f"a tunnel cannot lead from {address} to {peer}")
    return Anchor(nic, address, far_end)
