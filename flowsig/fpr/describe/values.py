"""A route or an intent as the values of its shortest service file.

Two routes with the same description differ only in labels that have no effect: the names of
ports, connections and actions.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from flowsig.fpr.actions import ACTIONS, as_written
from flowsig.fpr.describe import defaults
from flowsig.fpr.describe.defaults import Link, facing
from flowsig.fpr.sets import entries_of
from flowsig.fpr.validate import InvalidFpr
from flowsig.nslp.broker import Intent, WantedPm
from flowsig.nslp.model import (
    BEST_EFFORT,
    DEFAULT_HEARTBEAT_MS,
    Action,
    ActionKind,
    Demand,
    Expected,
    Fpr,
    Fpro,
    Interface,
    NamedSet,
    Pm,
)
from flowsig.text import quoted

Values = dict[str, Any]

REPLICA_KEYS = ("standby-for", "beside")
"""The keys that make a platform a replica: one that waits, and one that is active."""

_NAME_THEIR_PORTS = ("Click", "Router")
_CONSTRAINTS = {
    "bandwidth": "bandwidth",
    "delay": "most_delay",
    "packet-size": "packet_size",
    "objective": "objective",
    "method": "method",
    "keeps": "keeps",
    "encrypt": "encrypt",
    "replicas": "replicas",
    "replica-mode": "replica_mode",
}


def of_route(fpr: Fpr) -> Values:
    """Describes a route. Raises InvalidFpr if no service file can express it."""
    fpros = {fpro.platform.name: _relabelled(fpro) for fpro in fpr.fpros}
    replaced = {each.fpro.platform.name: each.replaces for each in fpr.standbys}
    fpros |= {each.fpro.platform.name: _relabelled(each.fpro) for each in fpr.standbys}
    active = {each.fpro.platform.name for each in fpr.standbys if each.is_active}
    pms = {pm.name: pm for fpro in fpros.values() for pm in fpro.pms}
    homes: dict[str, list[str]] = {name: [] for name in pms}
    platforms = {}
    for position, (name, fpro) in enumerate(fpros.items()):
        for pm in fpro.pms:
            if pm != pms[pm.name]:
                raise InvalidFpr(f"two different PMs are named {quoted(pm.name)}; rename one")
        table = platforms[name] = _platform(fpro, fpr.fpros[position + 1 : position + 2])
        primary = fpros[replaced[name]] if name in replaced else None
        in_file_order = [pm for pm in pms.values() if pm in fpro.pms]
        is_bare = primary and not fpro.pms and (primary.pms or "links" in platforms[replaced[name]])
        if is_bare or _links(fpro) != _derived_links(fpro, in_file_order):
            table["links"] = _stated_links(fpro)
        if primary:
            table[REPLICA_KEYS[name in active]] = replaced[name]
            if fpro.pms == primary.pms and "links" not in table | platforms[replaced[name]]:
                continue
        for pm in fpro.pms:
            homes[pm.name].append(name)
    head = fpr.fpros[0].platform.name
    heads = [name for name in platforms if replaced.get(name, name) == head]
    described = {
        "filter": _lift_filter([each for name in heads for each in platforms[name]["in"]]),
        "encrypt": fpr.encrypt,
        "heartbeat": _heartbeat(fpr.heartbeat_ms),
        "platform": {name: _shortened(table) for name, table in platforms.items()},
        "pm": {name: _pm(pm, homes[name] * (len(fpr.fpros) > 1)) for name, pm in pms.items()},
        "expect": _expectations(fpr.expectations),
    }
    return {key: value for key, value in described.items() if value}


def of_sets(sets: Sequence[NamedSet]) -> Values:
    """Describes sets, which must have their contents."""
    listed = {each.name: {} if each.is_kept else list(entries_of(each)) for each in sets}
    return {"set": listed} if listed else {}


def of_intent(intent: Intent) -> Values:
    """Describes an intent, leaving out what has its default."""
    usual = Intent("", "", "", "")
    described: Values = {"service": intent.service, "tenant": intent.tenant}
    for key in ("source", "destination"):
        prefix = getattr(intent, key)
        described[key] = prefix.removesuffix("/128" if ":" in prefix else "/32")
    is_plain = {pm: pm == WantedPm(pm.type.lower(), pm.type) for pm in intent.chain}
    described["chain"] = [pm.type if is_plain[pm] else pm.name for pm in intent.chain]
    described["filter"] = intent.only
    described["heartbeat"] = _heartbeat(intent.heartbeat_ms)
    pms = {
        pm.name: _typed(pm) | _present({"near": pm.near, "cycles": pm.cycles})
        for pm in intent.chain
        if not is_plain[pm]
    }
    constraints = {
        key: list(value) if isinstance(value, tuple) else value
        for key, field in _CONSTRAINTS.items()
        if (value := getattr(intent, field)) != getattr(usual, field)
    }
    tables = _present({"pm": pms, "expect": _expectations(intent.expectations or ())})
    return _present(described) | constraints | tables


def _heartbeat(milliseconds: int) -> str:
    return f"{milliseconds}ms" * (milliseconds != DEFAULT_HEARTBEAT_MS)


def _present(values: Values) -> Values:
    return {key: value for key, value in values.items() if value}


def _without_defaults(values: Values, defaults: Mapping[str, object]) -> Values:
    return {key: value for key, value in values.items() if value != defaults.get(key)}


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _relabelled(fpro: Fpro) -> Fpro:
    """Gives an FPRO the port names of a service file, and its PMs the order of their
    connections."""
    renamed, pms = {}, []
    for pm in fpro.pms:
        sides = {side: facing(pm.ports, side) for side in defaults.SIDES}
        ports = defaults.ports(pm.name, *(_labels(pm, side) for side in sides))
        for old, new in zip([*sides["in"], *sides["out"]], ports, strict=True):
            renamed[old.name] = new.name
        pms.append(replace(pm, ports=ports, config=pm.config.rstrip()))
    connections = tuple(
        replace(e, source=renamed.get(e.source, e.source), target=renamed.get(e.target, e.target))
        for e in fpro.connections
    )
    reached = [each.name for each in facing(fpro.interfaces, "in")]
    for name in reached:
        reached += sorted({e.target for e in connections if e.source == name} - set(reached))
    rank = {name: at for at, name in enumerate(reached)}
    pms.sort(key=lambda pm: min((rank.get(port.name, 0) for port in pm.ports), default=0))
    return replace(fpro, pms=tuple(pms), connections=connections)


def _labels(pm: Pm, side: str) -> list[str]:
    ports = facing(pm.ports, side)
    if pm.type in _NAME_THEIR_PORTS:
        return [_as_configured(pm, each) for each in ports]
    if len(pm.ports) > 2:
        return [each.nic for each in ports]
    return [defaults.numbered(side, at) for at in range(len(ports))]


def _as_configured(pm: Pm, port: Interface) -> str:
    """Returns the label by which the PM's configuration knows a port.

    That may be the port's name, which a service file does not keep.
    """
    words = set(re.findall(r'[^\s,;()"]+', pm.config))
    is_derived = port.name.startswith(f"{pm.name}:{port.nic}")
    return (
        port.name if port.name in words and port.nic not in words and not is_derived else port.nic
    )


def _links(fpro: Fpro) -> set[Link]:
    return {(each.source, each.target) for each in fpro.connections}


def _derived_links(fpro: Fpro, pms: Sequence[Pm]) -> set[Link]:
    inner = (link for pm in pms for link in defaults.through(pm))
    return {*defaults.chain(fpro.interfaces, pms), *inner}


def _stated_links(fpro: Fpro) -> list[list[str]]:
    links = _links(fpro)
    for pm in fpro.pms:
        if (inner := set(defaults.through(pm))) <= links:
            links -= inner
    return sorted(map(list, links))


def _platform(fpro: Fpro, following: Sequence[Fpro]) -> Values:
    platform = fpro.platform
    table: Values = {"address": platform.address, "port": platform.port}
    for side in defaults.SIDES:
        table[side] = [
            _interface(each, defaults.numbered(f"{platform.name}-{side}", at), fpro.actions)
            for at, each in enumerate(facing(fpro.interfaces, side))
        ]
    tunnels = [each.get("tunnel") for each in table["out"]]
    usual = facing(following[0].interfaces, "in") if following else []
    if following and tunnels and not any(tunnels):
        table["out"][0]["tunnel"] = False
    elif usual and tunnels[:1] == [usual[0].name] and not any(tunnels[1:]):
        del table["out"][0]["tunnel"]
    return _without_defaults(table, defaults.PLATFORM_DEFAULTS)


def _interface(interface: Interface, usual_name: str, actions: Sequence[Action]) -> Values:
    is_only_wire = interface.config == "WIRE"
    table = {
        "name": interface.name if interface.name != usual_name else "",
        "nic": interface.nic,
        "address": interface.address if interface.address != "0.0.0.0" else "",
        "wire": is_only_wire,
        "config": "" if is_only_wire else interface.config,
    }
    own = [each for each in actions if each.interface == interface.name]
    for kind, declared in ACTIONS.items():
        if key := declared.key:
            table[key.name] = _one_or_all([as_written(e, key) for e in own if e.kind is kind])
    tunnels = (each for each in own if each.kind is ActionKind.TUN_DOWNSTREAM)
    table["tunnel"] = _one_or_all([each.other_interface for each in tunnels])
    table["encrypt"] = any(each.encrypt for each in own)
    return _present(table)


def _lift_filter(ingresses: list[Values]) -> str:
    """Removes a filter that all ingresses have from each of them, and returns it."""
    first = ingresses[0].get("filter") if ingresses else None
    if not isinstance(first, str) or any(each.get("filter") != first for each in ingresses):
        return ""
    for each in ingresses:
        del each["filter"]
    return first


def _shortened(platform: Values) -> Values:
    def short(table: Values) -> object:
        return f"{table['nic']} {table['address']}" if list(table) == ["nic", "address"] else table

    return platform | {side: _one_or_all([*map(short, platform[side])]) for side in defaults.SIDES}


def _typed(pm: Pm | WantedPm) -> Values:
    key = "rules" if pm.type == "Firewall" else "config"
    return _present({"type": pm.type, key: pm.config.rstrip()})


def _pm(pm: Pm, homes: list[str]) -> Values:
    table = _present({"on": _one_or_all(homes)}) | _typed(pm)
    table |= {"required": pm.required, "image": pm.image}
    table |= _present({"constraints": list(pm.constraints)})
    table |= {side: _one_or_all([e.nic for e in facing(pm.ports, side)]) for side in defaults.SIDES}
    return _without_defaults(table, defaults.PM_DEFAULTS)


def _expectations(expectations: Sequence[Expected]) -> Values:
    def text(each: Expected) -> str:
        is_word = each.interface.split() == [each.interface]
        where = each.interface and (
            f"from {each.interface}" if is_word else f'from "{each.interface}"'
        )
        mark = BEST_EFFORT * each.best_effort
        return " ".join(filter(None, (mark, ",".join(each.fields), where, each.pattern.strip())))

    return _present({d.value: [text(e) for e in expectations if e.demand is d] for d in Demand})
