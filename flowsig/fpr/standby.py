"""A route's replicas: its stages, and the route as it runs through each of them."""

from collections.abc import Collection, Iterator
from itertools import product

from msgspec.structs import replace

from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp.model import (
    HEARTBEATS_MS,
    MAX_REPLICAS,
    ActionKind,
    Direction,
    Fpr,
    Fpro,
    Generation,
    Stage,
    Standby,
)
from flowsig.text import quoted

MAX_MIXTURES = 64
"""The most routes through replicas that expectations are checked on."""
SHARED = (ActionKind.FLOATING, ActionKind.ANNOUNCE)
"""The actions that are stated on an end, and hold for its replicas too."""

_TUNNELS = {ActionKind.TUN_UPSTREAM: Direction.INGRESS, ActionKind.TUN_DOWNSTREAM: Direction.EGRESS}


def stages_of(fpr: Fpr, absent: Collection[str] = ()) -> tuple[Stage, ...]:
    """Returns the stages without the `absent` platforms. A stage may be left empty."""
    stages = []
    for name in (each.name for each in fpr.platforms):
        active, waiting = [name] * (name not in absent), list[str]()
        for each in fpr.standbys:
            if each.replaces == name and each.fpro.platform.name not in absent:
                (active if each.is_active else waiting).append(each.fpro.platform.name)
        names = (*active, *waiting)[:MAX_REPLICAS]
        stages.append(Stage(names, max(min(len(active), len(names)), 1)))
    return tuple(stages)


def misfit(generation: Generation) -> str:
    """Returns why a generation's stages are not those of its route, or ""."""
    fpr = generation.fpr
    if not generation.stages:
        return ""
    names = [each.name for each in fpr.all_platforms]
    present = {name for stage in generation.stages for name in stage.platforms}
    fits = generation.stages == stages_of(fpr, set(names) - present)
    is_whole = all(each.platforms for each in generation.stages)
    is_sound = len(set(names)) == len(names) and fpr.heartbeat_ms in HEARTBEATS_MS
    return "" if fits and is_whole and is_sound else "the stages do not fit the route"


def needs_loading(fpr: Fpr) -> bool:
    """Whether it has replicas that are of no use unless they are loaded in advance."""
    ends = fpr.fpros[0].platform.name, fpr.fpros[-1].platform.name
    return any(each.is_active or each.replaces in ends for each in fpr.standbys)


def outer_sides(fpr: Fpr, position: int) -> list[Direction]:
    """The sides on which a place of the route meets routers, rather than another platform."""
    ends = {Direction.INGRESS: 0, Direction.EGRESS: len(fpr.fpros) - 1}
    return [side for side, at in ends.items() if at == position]


def role(replica: Standby) -> str:
    """Says in a few words what a replica is for."""
    return f"{'beside' if replica.is_active else 'standby for'} {replica.replaces}"


def variants(fpr: Fpr, among: Collection[str] | None = None) -> Iterator[Fpr]:
    """Yields the route, and then the route through each of its replicas, or each of those named."""
    yield fpr
    for each in fpr.standbys:
        if among is None or each.fpro.platform.name in among:
            yield switched(fpr, each)


def mixtures(fpr: Fpr) -> Iterator[tuple[Standby, ...]]:
    """Yields each replica alone, and each set of replicas of several stages that may act together
    as none does alone, since they differ from their platforms.
    """
    yield from ((each,) for each in fpr.standbys)
    unlike: dict[str, list[Standby | None]] = {}
    for each in fpr.standbys:
        if _work(each.fpro) != _work(fpro_of(fpr, each.replaces)):
            unlike.setdefault(each.replaces, [None]).append(each)
    for chosen in product(*unlike.values()):
        if len(several := tuple(filter(None, chosen))) > 1:
            yield several


def _work(fpro: Fpro) -> object:
    """Sums up what a platform does to packets, without the names of its external interfaces."""
    ranks = {each.name: str(rank) for rank, each in enumerate(fpro.interfaces)}
    ways = [
        (ranks.get(e.source, e.source), ranks.get(e.target, e.target)) for e in fpro.connections
    ]
    own = (e for e in fpro.actions if e.kind not in _TUNNELS and e.kind is not ActionKind.FLOATING)
    actions = [replace(each, name="", interface=ranks[each.interface]) for each in own]
    return fpro.pms, ways, actions


def seen_by(generation: Generation, platform: str) -> Generation:
    """Returns the generation with this replica on its route, for whatever reads one FPRO of it."""
    for each in generation.fpr.standbys if generation.stages else ():
        if each.fpro.platform.name == platform:
            return replace(generation, fpr=switched(generation.fpr, each))
    return generation


def fpro_of(fpr: Fpr, platform: str) -> Fpro:
    """Returns the FPRO of a platform of the route, or of a replica."""
    return next(each for each in fpr.all_fpros if each.platform.name == platform)


def switched(fpr: Fpr, standby: Standby) -> Fpr:
    """Returns the route through a replica.

    The tunnels and the SHARED actions move to it, and the platform that had them becomes its
    replica.
    """
    name, position = standby.fpro.platform.name, fpr.position(standby.replaces)
    if position is None:
        raise InvalidFpr(
            f"the replica {quoted(name)} is for {quoted(standby.replaces)}, "
            "which is not on the route"
        )
    old, new_names = fpr.fpros[position], {}
    has_neighbours = position > 0, position < len(fpr.fpros) - 1
    for (kind, direction), has_neighbour in zip(_TUNNELS.items(), has_neighbours, strict=True):
        tunnels = old.actions_of(kind)
        interfaces = [each for each in standby.fpro.interfaces if each.direction is direction]
        is_single = len(tunnels) == len(interfaces) == 1
        if standby.fpro.actions_of(kind) or (has_neighbour and not is_single):
            raise InvalidFpr(
                f"the standby {quoted(name)} needs one {direction} and no tunnel of its own, and "
                f"{quoted(standby.replaces)} one {kind} action, for the one to take over the other"
            )
        if has_neighbour:
            new_names[tunnels[0].interface] = interfaces[0].name
    moved = tuple(
        replace(each, interface=new_names.get(each.interface, each.interface))
        for each in old.actions
        if each.kind in _TUNNELS
    ) + tuple(
        replace(each, interface=counterpart(each.interface, old, standby.fpro))
        for each in old.actions
        if each.kind in SHARED
    )

    def rejoined(fpro: Fpro) -> Fpro:
        actions = (
            replace(each, other_interface=new_names.get(each.other_interface, each.other_interface))
            for each in fpro.actions
        )
        return replace(fpro, actions=tuple(actions))

    fpros = [rejoined(e) if abs(at - position) == 1 else e for at, e in enumerate(fpr.fpros)]
    fpros[position] = replace(standby.fpro, actions=standby.fpro.actions + moved)
    kept = (each for each in old.actions if each.kind not in (*_TUNNELS, *SHARED))
    retired = replace(old, actions=tuple(kept))
    others = (
        replace(each, replaces=name) if each.replaces == standby.replaces else each
        for each in fpr.standbys
        if each != standby
    )
    return replace(
        fpr,
        fpros=tuple(fpros),
        standbys=(*others, Standby(name, retired, standby.is_active)),
        expectations=tuple(
            replace(each, interface=counterpart(each.interface, old, standby.fpro))
            for each in fpr.expectations
        ),
    )


def counterpart(interface: str, old: Fpro, new: Fpro) -> str:
    """Names the replica's interface that has the same direction and rank, if there is one."""
    for direction in Direction:
        own, theirs = (
            [e.name for e in f.interfaces if e.direction is direction] for f in (old, new)
        )
        if interface in own[: len(theirs)]:
            return theirs[own.index(interface)]
    return interface
