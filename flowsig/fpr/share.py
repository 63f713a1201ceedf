"""Cuts one platform's share out of a generation."""

import hashlib
from collections.abc import Iterator

from msgspec.structs import replace

from flowsig.fpr import health, moves, protection, standby, traffic
from flowsig.fpr.actions import ACTIONS
from flowsig.nslp.model import Action, ActionKind, Direction, Fpr, Fpro, Generation, Pm
from flowsig.nslp.platform_api import (
    MIXED_ORIGIN,
    Claim,
    Encryption,
    Peer,
    Replica,
    Share,
    Sibling,
    Transfer,
    Tunnel,
)

_GET_WHOLE_FRAMES = ("Click", "External")


def tunnel_count(fpr: Fpr, before: int | None = None) -> int:
    """How many tunnels the route has, or how many start ahead of a position."""
    return sum(len(fpro.actions_of(ActionKind.TUN_DOWNSTREAM)) for fpro in fpr.fpros[:before])


def _no_rewriters(_: Pm) -> None:
    return None


def _admitted(
    fpros: tuple[Fpro, ...],
    position: int,
    rewriters: traffic.Rewriters,
    is_plain: traffic.IsPlain | None,
) -> traffic.Filters:
    if traffic.may_be_rewritten(fpros[:position], is_plain):
        admitted: traffic.Filters = ()
        for fpro in fpros[:position]:
            admitted = traffic.tunnelled_on(fpro, admitted, rewriters)
        return admitted
    ingresses = (each for each in fpros[0].interfaces if each.direction is Direction.INGRESS)
    return traffic.union([traffic.taken(fpros[0], each.name, ()) for each in ingresses])


def _origin(earlier: tuple[Fpro, ...], rewriters: traffic.Rewriters) -> str:
    nics = {each.nic for each in earlier[0].interfaces if each.direction is Direction.INGRESS}
    kinds = {action.kind for fpro in earlier for action in fpro.actions}
    is_mixed = len(nics) != 1 or any(ACTIONS[each].hides_origin for each in kinds)
    if is_mixed or any(rewriters(pm) for fpro in earlier for pm in fpro.pms):
        return MIXED_ORIGIN
    return nics.pop()


def _reads_addresses(fpro: Fpro) -> bool:
    """Whether it may read Ethernet addresses. A wrong yes costs only a few bytes a packet."""
    # Each platform asks this of every FPRO of the route, and most FPROs recur.
    memo: dict[str, bool] = fpro.__dict__
    if "reads_addresses" not in memo:
        texts = (*(pm.config for pm in fpro.pms), *(action.pattern for action in fpro.actions))
        gets_frames = any(pm.type in _GET_WHOLE_FRAMES for pm in fpro.pms)
        memo["reads_addresses"] = gets_frames or any("ether" in text.lower() for text in texts)
    return memo["reads_addresses"]


def is_wire(fpr: Fpr) -> bool:
    """Whether the route is a bump in the wire."""
    interfaces = fpr.fpros[0].interfaces
    return any(each.is_wire for each in interfaces if each.direction is Direction.INGRESS)


def keeps_addresses(fpr: Fpr) -> bool:
    """Whether Ethernet addresses must cross its tunnels, so that a seal goes into VLAN tags."""
    return is_wire(fpr) or any(map(_reads_addresses, fpr.all_fpros))


def _claims(fpros: tuple[Fpro, ...], rewriters: traffic.Rewriters) -> tuple[Claim, ...]:
    found = filter(None, (rewriters(pm) for fpro in fpros for pm in fpro.pms))
    claims = dict.fromkeys(claim for each in found for claim in each.claims)
    return tuple(
        Claim(side, str(address), (ports.low, ports.high) if ports else None, protocol, implied)
        for side, address, ports, protocol, implied in claims
    )


def _placed(generation: Generation, rewriters: traffic.Rewriters) -> tuple[Generation, str]:
    """Tells each NAT of the tail's addresses. Also returns the one that a NAT borrows, if any."""
    fpr = generation.fpr
    found = {pm: each for fpro in fpr.all_fpros for pm in fpro.pms if (each := rewriters(pm))}
    if not found:
        return generation, ""
    tail = fpr.fpros[-1]
    outside = list(traffic.outside_addresses(tail).values())

    def placed(fpro: Fpro) -> Fpro:
        beside = generation.by_admin and fpro is tail
        pms = tuple(
            replace(pm, config=found[pm].config_at(outside, beside)) if pm in found else pm
            for pm in fpro.pms
        )
        return fpro if pms == fpro.pms else replace(fpro, pms=pms)

    standbys = tuple(replace(each, fpro=placed(each.fpro)) for each in fpr.standbys)
    changed = replace(fpr, fpros=tuple(map(placed, fpr.fpros)), standbys=standbys)
    is_borrowed = outside and any(each.borrows_address for each in found.values())
    return replace(generation, fpr=changed), str(outside[0]) if is_borrowed else ""


def _tunnels(generation: Generation, position: int) -> Iterator[Tunnel]:
    fpr, fpro = generation.fpr, generation.fpr.fpros[position]

    def peer(far: Fpro, theirs: str, downstream: Action, own: str) -> Peer:
        address, encryption = far.interface(theirs).address, None
        if protection.is_encrypted(fpr, downstream):
            own_key = _key(generation, fpro, fpro.interface(own).address)[0]
            encryption = Encryption(own_key, *_key(generation, far, address))
        return Peer(far.platform.name, address, encryption)

    def tunnel(index: int, downstream: Action, own: str, at: int, theirs: str) -> Tunnel:
        peers = [peer(*each, downstream, own) for each in _far_ends(generation, at, theirs)]
        number, secret = generation.tunnel_ids[index], b"".join(generation.secrets[index:][:1])
        # Whoever seals also answers probes.
        probed = tuple(peers) if secret or generation.stages else ()
        return Tunnel(own, peers[0].address, number, False, secret, peers[0].encryption, probed)

    first_own = tunnel_count(fpr, position)
    if position:
        previous = fpr.fpros[position - 1]
        arriving = previous.actions_of(ActionKind.TUN_DOWNSTREAM)
        for index, each in enumerate(arriving, first_own - len(arriving)):
            yield tunnel(index, each, each.other_interface, position - 1, each.interface)
    for index, each in enumerate(fpro.actions_of(ActionKind.TUN_DOWNSTREAM), first_own):
        yield tunnel(index, each, each.interface, position + 1, each.other_interface)
    yield from map(_border, fpro.actions_of(ActionKind.TUN_BORDER))


def _far_ends(generation: Generation, position: int, interface: str) -> Iterator[tuple[Fpro, str]]:
    """Yields each replica at that place, with its counterpart of the interface."""
    fpro = generation.fpr.fpros[position]
    for platform in generation.members[position]:
        if platform.name == fpro.platform.name:
            yield fpro, interface
        else:
            replica, side = (
                standby.fpro_of(generation.fpr, platform.name),
                fpro.interface(interface),
            )
            yield replica, next(e.name for e in replica.interfaces if e.direction is side.direction)


def _routes(generation: Generation, position: int) -> list[tuple[Fpro, ...]]:
    """Lists the route, and the route through each replica of the other places."""
    if not generation.stages:
        return [generation.fpr.fpros]
    others = (each for at, each in enumerate(generation.stages) if at != position)
    names = {name for stage in others for name in stage.platforms}
    return [each.fpros for each in standby.variants(generation.fpr, names)]


def _replicas(
    generation: Generation, rewriters: traffic.Rewriters
) -> Iterator[tuple[Replica, ...]]:
    for stage, platforms in zip(generation.stages, generation.members, strict=False):
        active = (standby.fpro_of(generation.fpr, each) for each in stage.platforms[: stage.active])
        rewrites = stage.active > 1 and any(
            each.actions_of(ActionKind.REDIRECT) or any(map(rewriters, each.pms)) for each in active
        )
        yield tuple(
            Replica(each.name, each.address, rank < stage.active, rewrites)
            for rank, each in enumerate(platforms)
        )


def _siblings(fpr: Fpr, position: int) -> Iterator[Sibling]:
    fpro, sides = fpr.fpros[position], standby.outer_sides(fpr, position)
    for other in (each.fpro for each in fpr.standbys if each.replaces == fpro.platform.name):
        for side in sides:
            own, theirs = ([e for e in f.interfaces if e.direction is side] for f in (fpro, other))
            for near, far in zip(own, theirs, strict=False):
                yield Sibling(near.name, other.platform.name, far.address)


def _transfers(generation: Generation, fpro: Fpro) -> Iterator[Transfer]:
    for move in generation.moves:
        held = {(fpro.platform.name, pm.name) for pm in moves.owners(fpro) if pm.type == move.type}
        for near, far in ((move.sources, move.targets), (move.targets, move.sources)):
            for own in (each for each in near if (each.platform, each.pm) in held):
                me, *peers = (Replica(each.platform, each.address, True) for each in (own, *far))
                yield Transfer(move.id, own.pm, move.type, near is move.sources, me, tuple(peers))


def topology_of(generation: Generation) -> int:
    """Hashes all that decides which path is whole. Every platform of the route gets the same."""
    fpr = generation.fpr
    words: list[object] = [fpr.heartbeat_ms, *(each.active for each in generation.stages)]
    for position, stage in enumerate(generation.stages):
        starts = fpr.fpros[position].actions_of(ActionKind.TUN_DOWNSTREAM)
        words += (int(protection.is_encrypted(fpr, each)) for each in starts)
        for name in stage.platforms:
            fpro = standby.fpro_of(fpr, name)
            words += (position, name, *(f"{each.nic} {each.address}" for each in fpro.interfaces))
            if checks := fpro.actions_of(ActionKind.CHECK):
                ways = (*checks, *fpro.actions_of(ActionKind.FORWARD))
                words += (f"{e.kind} {fpro.interface(e.interface).nic} {e.address}" for e in ways)
    digest = hashlib.sha256("\n".join(map(str, words)).encode(errors="backslashreplace")).digest()
    return (int.from_bytes(digest[:6]) | 1) << 1


def _key(generation: Generation, fpro: Fpro, address: str) -> tuple[str, int]:
    """Returns a key and its port. A draft has none, and no platform loads a tunnel without."""
    end = fpro.platform.name, address
    return next(
        ((e.key, e.port) for e in generation.keys if (e.platform, e.address) == end), ("", 0)
    )


def _border(action: Action) -> Tunnel:
    # A route that was shown has only fingerprints. It may be checked, but no platform accepts it.
    secret = bytes.fromhex(action.secret.removeprefix(protection.HIDDEN))
    keys = Encryption(action.own_key, action.peer_key, action.peer_port) if action.own_key else None
    return Tunnel(action.interface, action.address, action.tunnel_id, True, secret, keys)


def share_of(
    generation: Generation,
    position: int,
    record: bytes = b"",
    rewriters: traffic.Rewriters = _no_rewriters,
    is_plain: traffic.IsPlain | None = None,
) -> Share:
    """Works out all that the platform at `position` must know to run its part.

    The FPR must have passed `validate_at` for this position. For a replica, give it the
    generation as `standby.seen_by` that one.
    """
    borrowed = ""
    if not is_wire(generation.fpr):
        generation, borrowed = _placed(generation, rewriters)
    fpros = generation.fpr.fpros
    head, fpro = fpros[0], fpros[position]
    wire, stages = is_wire(generation.fpr), tuple(_replicas(generation, rewriters))
    if wire and not head.actions_of(ActionKind.FILTER):
        # It takes every frame, whatever its PMs make of the addresses.
        rewriters = _no_rewriters
    tunnels = tuple(_tunnels(generation, position))
    is_sealed = any(each.secret for each in tunnels)
    # Replicas may differ in their NICs and PMs, and a packet may have come through any of them.
    routes = _routes(generation, position)
    admitted = [_admitted(each, position, rewriters, is_plain) for each in routes]
    origins = {_origin(each[:position], rewriters) for each in routes} if position else {""}
    others = tuple(each for route in routes[1:] for each in route if each not in fpros)
    return Share(
        key=generation.key,
        stamp=generation.stamp,
        fpro=fpro,
        is_head=position == 0,
        is_tail=position == len(fpros) - 1,
        tunnels=tunnels,
        admitted=admitted[0] if len(set(admitted)) == 1 else traffic.union(admitted),
        claims=() if wire else _claims(fpros + others, rewriters),
        wire=wire,
        keeps_addresses=is_sealed and keeps_addresses(generation.fpr),
        is_nameless=any(each.actions_of(ActionKind.TUN_BORDER) for each in (head, fpros[-1])),
        by_admin=generation.by_admin,
        prefixes=generation.fpr.confined_to or None,
        record=record,
        origin=origins.pop() if len(origins) == 1 else MIXED_ORIGIN,
        stages=stages,
        heartbeat_ms=generation.fpr.heartbeat_ms if generation.stages else 0,
        topology=topology_of(generation) if generation.stages else 0,
        siblings=tuple(_siblings(generation.fpr, position)) if generation.stages else (),
        transfers=tuple(_transfers(generation, fpro)),
        checks=() if wire else health.checks_at(generation.fpr, position, rewriters),
        borrowed=borrowed * (position == len(fpros) - 1),
        sets=generation.fpr.sets,
    )
