"""Commands for platforms, actions and the routes made of them."""

from msgspec.structs import replace

from flowsig.fpr.actions import ACTIONS, ActionType, with_fields
from flowsig.fpr.validate.objects import check_action, check_platform
from flowsig.lang.commands.common import declare_deletion, distinct
from flowsig.lang.datamodel import PLATFORM_PARTS, DataModel, FprEntry, Kind, PlatformEntry
from flowsig.lang.errors import CommandError
from flowsig.lang.steps import ShowFprs, ShowPlatforms
from flowsig.lang.table import Group
from flowsig.nslp.model import Action, ActionKind, Platform
from flowsig.text import quoted, suggestion

platforms = Group("Platforms")


@platforms(
    "platform-add NAME ADDRESS PORT",
    "Define a platform",
    "NAME is its platform-id. ADDRESS and PORT are its sigmgr-api-addr and sigmgr-api-port.",
)
def add_platform(model: DataModel, name: str, address: str, port: int) -> None:
    platform = Platform(name, address, port)
    check_platform(platform)
    model.platforms.define(name, PlatformEntry(platform), model.place)


def _declare_config(kind: Kind, label: str, what: str) -> None:
    @platforms(f"platform-config-{kind.lower()} PLATFORM {label}...", f"Add {what} to a platform")
    def configure(model: DataModel, platform: str, *names: str) -> None:
        distinct(names)
        entry, field = model.platforms[platform], PLATFORM_PARTS[kind]
        joined = tuple(dict.fromkeys((*getattr(entry, field), *names)))
        model.platforms[platform] = replace(entry, **{field: joined})


_declare_config(Kind.INTERFACE, "EXTERNAL-INTERFACE", "external interfaces")
_declare_config(Kind.PM, "PM", "PMs")
_declare_config(Kind.CONNECTION, "CONNECTION", "connections")


@platforms("platform-remove PLATFORM PART...", "Take interfaces, PMs or connections off a platform")
def remove_parts(model: DataModel, platform: str, *names: str) -> None:
    entry = model.platforms[platform]
    parts = {field: getattr(entry, field) for field in PLATFORM_PARTS.values()}
    _require(names, [each for part in parts.values() for each in part], platform)
    kept = {field: tuple(n for n in part if n not in names) for field, part in parts.items()}
    model.platforms[platform] = replace(entry, **kept)


def _require(names: tuple[str, ...], present: list[str], holder: str) -> None:
    for name in names:
        if name not in present:
            raise CommandError(f"{quoted(holder)} has no {quoted(name)}{suggestion(name, present)}")


@platforms("platform-show [PLATFORM...]", "Show platforms")
def show_platforms(model: DataModel, *names: str) -> ShowPlatforms:
    return ShowPlatforms(tuple(map(model.fpro, names or model.platforms)))


declare_deletion(platforms, "platform-del", Kind.PLATFORM, "Delete a platform")

actions = Group("Actions")


def _declare_action(kind: ActionKind, declared: ActionType) -> None:
    usage = " ".join((f"action-{kind} NAME", *declared.arguments))

    @actions(usage, declared.summary, declared.details)
    def define(model: DataModel, name: str, *values: object) -> None:
        fields = dict(zip(declared.arguments.values(), values, strict=False))
        action = with_fields(Action(name, kind, ""), fields)
        check_action(action)
        model.actions.define(name, action, model.place)


for _kind, _declared in ACTIONS.items():
    _declare_action(_kind, _declared)

declare_deletion(actions, "action-delete", Kind.ACTION, "Delete an action")

routes = Group("Routes")


@routes("fpr-create NAME", "Create an empty flow-processing route (FPR)")
def create_fpr(model: DataModel, name: str) -> None:
    model.fprs.define(name, FprEntry(), model.place)


@routes(
    "fpr-build FPR PLATFORM...",
    "Set a route's platforms, head first",
    "Given again, it replaces them. Platforms that stay keep their actions and standbys.",
)
def build_fpr(model: DataModel, name: str, *route: str) -> None:
    distinct(route)
    entry = model.fprs[name]
    kept = tuple(pair for pair in entry.standbys if pair[0] in route and pair[1] not in route)
    model.fprs[name] = _without_stray_actions(replace(entry, platforms=route, standbys=kept))


def _without_stray_actions(entry: FprEntry) -> FprEntry:
    return replace(entry, actions=tuple(pair for pair in entry.actions if pair[0] in entry.members))


@routes(
    "fpr-standby FPR PLATFORM STANDBY",
    "Name a replica that takes over when a platform or one of its links fails",
    "STANDBY has no tunnel actions, and one interface on each side on which PLATFORM has a tunnel. "
    "It is loaded with the service and gets its flows' state. Traffic takes the first whole path, "
    "in the order in which the standbys were named.",
)
def add_standby(model: DataModel, name: str, platform: str, standby: str) -> None:
    entry = model.fprs[name]
    if platform not in entry.platforms:
        raise CommandError(f"{quoted(platform)} is not on the FPR {quoted(name)}: use fpr-build")
    if standby in entry.members:
        raise CommandError(f"the FPR {quoted(name)} already has {quoted(standby)}")
    standbys = (*entry.standbys, (platform, standby))
    model.fprs[name] = replace(entry, standbys=standbys, active=entry.active - {standby})


@routes(
    "fpr-beside FPR PLATFORM STANDBY",
    "Name a replica that carries a part of a platform's flows",
    "In all else it is a standby, and fpr-remove-standby takes it off.",
)
def add_beside(model: DataModel, name: str, platform: str, replica: str) -> None:
    add_standby(model, name, platform, replica)
    model.fprs[name] = replace(model.fprs[name], active=model.fprs[name].active | {replica})


@routes(
    "fpr-heartbeat FPR HEARTBEAT",
    "Set how often the links between replicas are probed",
    "The default is 20ms. After three misses a link counts as down.",
)
def set_heartbeat(model: DataModel, name: str, milliseconds: int) -> None:
    model.fprs[name] = replace(model.fprs[name], heartbeat_ms=milliseconds)


@routes("fpr-remove-standby FPR STANDBY...", "Take standbys off a route")
def remove_standbys(model: DataModel, name: str, *names: str) -> None:
    entry = model.fprs[name]
    if absent := set(names) - {standby for _, standby in entry.standbys}:
        raise CommandError(f"the FPR {quoted(name)} has no standby {quoted(min(absent))}")
    kept = tuple(pair for pair in entry.standbys if pair[1] not in names)
    model.fprs[name] = _without_stray_actions(replace(entry, standbys=kept))


@routes("fpr-add-actions FPR PLATFORM ACTION...", "Add actions to one platform of a route")
def add_actions(model: DataModel, name: str, platform: str, *names: str) -> None:
    entry = model.fprs[name]
    if platform not in entry.members:
        raise CommandError(f"{quoted(platform)} is not on the FPR {quoted(name)}: use fpr-build")
    distinct(names)
    for at, action in entry.actions:
        if action in names:
            raise CommandError(f"{quoted(name)} already has {quoted(action)}, at {quoted(at)}")
    added = tuple((platform, action) for action in names)
    model.fprs[name] = replace(entry, actions=entry.actions + added)


@routes("fpr-remove-actions FPR ACTION...", "Take actions off a route")
def remove_actions(model: DataModel, name: str, *names: str) -> None:
    entry = model.fprs[name]
    _require(names, [action for _, action in entry.actions], name)
    kept = tuple(pair for pair in entry.actions if pair[1] not in names)
    model.fprs[name] = replace(entry, actions=kept)


@routes(
    "fpr-encrypt FPR [EGRESS...]",
    "Put a route's tunnels into WireGuard",
    "With egresses, only the tunnels that begin there.",
)
def encrypt(model: DataModel, name: str, *egresses: str) -> None:
    entry = model.fprs[name]
    marked = tuple(dict.fromkeys((*entry.encrypted, *egresses)))
    model.fprs[name] = replace(entry, encrypt=entry.encrypt or not egresses, encrypted=marked)


@routes("fpr-remove-encryption FPR", "Undo fpr-encrypt; the tunnels stay sealed")
def remove_encryption(model: DataModel, name: str) -> None:
    model.fprs[name] = replace(model.fprs[name], encrypt=False, encrypted=())


@routes("fpr-show [FPR...]", "Show routes")
def show_fprs(model: DataModel, *names: str) -> ShowFprs:
    return ShowFprs(tuple(map(model.fpr, names or model.fprs)))


declare_deletion(routes, "fpr-delete", Kind.FPR, "Delete a route")
