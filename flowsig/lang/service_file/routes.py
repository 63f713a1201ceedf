"""Turns a service file that names its platforms into the request that sets it up."""

from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from flowsig.fpr import protection
from flowsig.fpr.describe import defaults
from flowsig.fpr.describe.values import REPLICA_KEYS
from flowsig.fpr.validate import InvalidFpr, validate, validate_fpro
from flowsig.fpr.validate.objects import check_pm
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.service_file import keys, values
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.service_file.platforms import PlatformReader, identity
from flowsig.lang.steps import Send, Target, Wanted
from flowsig.nslp import uni
from flowsig.nslp.model import Action, ActionKind, Fpr, Fpro, Interface, Pm, Standby
from flowsig.text import quoted, suggestion

DEFAULT_TIMEOUT_MS = 10_000


def wanted(model: DataModel, file: TomlValue, generation: int | None, folder: str | None) -> Wanted:
    values.refuse(file, keys.BROKER_KEYS.items(), "is for a broker, but this file names platforms")
    fields, target = _addressed(model, file)
    reader = _RouteReader(model, file)
    fpr = reader.fpr(fields["service"])
    request = uni.SetupRequest(
        **fields,
        fpr=fpr,
        expected=generation,
        drops_expectations=not fpr.expectations,
        folder=folder,
    )
    return Wanted(Send(request, target), reader.origins)


def deletion(model: DataModel, file: TomlValue, generation: int | None) -> Send:
    fields, target = _addressed(model, file)
    return Send(uni.DeleteRequest(**fields, expected=generation), target)


def _addressed(model: DataModel, file: TomlValue) -> tuple[dict[str, Any], Target]:
    """Returns the fields that a set-up and a deletion share, and where to send them."""
    route = [each for each in file.get("platform").items() if not _replicated(each[1])]
    if not route:
        raise file.value["platform"].error("the route has no platform")
    head = identity(model, *route[0]).address
    address, port = head, 0
    if "api" in file.value:
        address, port = values.argument(model, "ADDRESS[:PORT]", file.value["api"])
    fields = {key: values.name(model, file.value[key]) for key in ("service", "tenant", "flow")}
    wait = values.timeout_ms(model, file, DEFAULT_TIMEOUT_MS)
    return {**fields, "head": head, "timeout_ms": wait}, (address, port or uni.API_PORT)


def _replicated(platform: TomlValue) -> TomlValue | None:
    """Returns the name of the platform that this one is a replica of, if it is one."""
    named: list[TomlValue] = [platform.value[e] for e in REPLICA_KEYS if e in platform.value]
    if len(named) > 1:
        raise named[1].error("a replica either waits (standby-for) or carries flows (beside)")
    return named[0] if named else None


class _RouteReader:
    def __init__(self, model: DataModel, file: TomlValue) -> None:
        self._model, self._file = model, file
        self.origins: dict[tuple[str, str], Place] = {("service", ""): file.value["service"].place}
        self._platforms = {
            name: PlatformReader(model, name, table, self.origins)
            for name, table in file.get("platform").items()
        }
        self._route = [e for e in self._platforms.values() if not _replicated(e.table)]
        self._pms: dict[str, list[Pm]] = {name: [] for name in self._platforms}

    def fpr(self, name: str) -> Fpr:
        tables = self._file.get("pm", {})
        configs = values.configurations(self._model, self._file)
        for pm_name, table in tables.items():
            pm = self._pm(pm_name, table, configs[pm_name])
            for platform in self._platforms_of(pm_name, table):
                self._pms[platform].append(pm)
        for node in self._file.each("filter"):
            self._filter_head(node)
        for before, after in pairwise([*self._route, None]):
            assert before is not None
            self._join(before, after)
        fpros = tuple(self._fpro(each, self._pms[each.platform.name]) for each in self._route)
        standbys = [self._standby(e) for e in self._platforms.values() if e not in self._route]
        self._model.interfaces.update({e.name: e for fpro in fpros for e in fpro.interfaces})
        expected = values.expectations(self._model, self._file)
        self.origins |= {("expectation", str(each)): place for each, place in expected.items()}
        fpr = self._encrypted(Fpr(name, fpros, tuple(standbys), tuple(expected)))
        fpr = replace(fpr, sets=values.sets(self._model, self._file))
        if given := self._file.value.get("heartbeat"):
            fpr = replace(fpr, heartbeat_ms=values.argument(self._model, "HEARTBEAT", given))
        try:
            validate(fpr)
        except InvalidFpr as error:
            raise CommandError(str(error), self._last_named(str(error))) from None
        return fpr

    def _encrypted(self, fpr: Fpr) -> Fpr:
        is_whole = self._file.get("encrypt")
        tables = (each for platform in self._platforms.values() for each in platform.tables.items())
        stated = {at.name: e.value["encrypt"] for at, e in tables if "encrypt" in e.value}
        fpr = protection.encrypted_at(fpr, {name for name, node in stated.items() if node.value})
        for name, node in stated.items():
            with node.locating_errors():
                if node.value:
                    protection.check_encrypted_at(fpr, name)
                elif is_whole:
                    raise node.error("the whole service is encrypted; say so at each out instead")
        return replace(fpr, encrypt=is_whole)

    def _last_named(self, cause: str) -> Place:
        """Returns the place of the last thing that an error names: the likeliest mistake."""
        places = [(name, each.table.place) for name, each in self._platforms.items()]
        places += [(name, place) for (_, name), place in self.origins.items()]
        named = (at for name, at in places if quoted(name) in cause)
        own = (each for each in named if each.file == self._file.place.file)
        return max(own, default=self._file.place)

    def _platform_named(self, node: TomlValue) -> PlatformReader:
        if node.value not in self._platforms:
            hint = suggestion(node.value, self._platforms)
            hint = hint or f"; there are {', '.join(self._platforms)}"
            raise node.error(f"unknown platform {quoted(node.value)}{hint}")
        return self._platforms[node.value]

    def _platforms_of(self, pm: str, table: TomlValue) -> list[str]:
        platforms = [self._platform_named(node).platform.name for node in table.each("on")]
        tables = {name: self._platforms[name].table for name in platforms}
        roles = {e.value if (e := _replicated(table)) else name for name, table in tables.items()}
        if len(tables) < len(platforms) or (len(roles) > 1 and not roles.isdisjoint(platforms)):
            raise table.value["on"].error("a PM is on one platform, and on that one's standbys")
        if not platforms and len(self._route) > 1:
            raise table.error(f"pm {quoted(pm)} needs 'on': the platform that runs it")
        return platforms or [self._route[0].platform.name]

    def _pm(self, name: str, table: TomlValue, config: values.Configuration) -> Pm:
        model = self._model
        values.argument(model, "NAME", table, name)
        brokers = [(key, keys.PM.keys[key]) for key in ("near", "cycles")]
        values.refuse(table, brokers, "is for a broker, but this file names platforms")
        ins, outs = ([values.name(model, e) for e in table.each(side)] for side in defaults.SIDES)
        pm = Pm(
            name,
            values.pm_type(model, table.value["type"], is_required=table.get("required")),
            defaults.ports(name, ins, outs),
            config.text,
            table.get("image"),
            table.get("required"),
            tuple(each.value for each in table.each("constraints")),
        )
        with table.locating_errors():
            check_pm(pm)
        with values.locating_errors_in(config):
            model.check_runs(pm)
        first = self.origins["config", name] = config.lines[0]
        self.origins["PM", name] = table.place
        for number, place in enumerate(config.lines, 1):
            if place.line != first.line + number - 1:
                self.origins[f"config line {number}", name] = place
        return pm

    def _filter_head(self, node: TomlValue) -> None:
        name = self._route[0].platform.name
        for head in self._platforms.values():
            replicated = _replicated(head.table)
            if (replicated.value if replicated else head.platform.name) != name:
                continue
            if any(each.kind is ActionKind.FILTER for each in head.actions):
                raise node.error("give a filter here or at the head's interfaces, not both")
            for ingress in head.facing("in"):
                head.add_action(node, ActionKind.FILTER, ingress, pattern=node.value.strip())

    def _join(self, before: PlatformReader, after: PlatformReader | None) -> None:
        stated = {at: e.value["tunnel"] for at, e in before.tables.items() if "tunnel" in e.value}
        if after and not stated:
            stated = {before.facing("out")[0]: TomlValue(True, after.table.place)}
        for egress, node in stated.items():
            if node.value is False:
                continue
            if after is None:
                raise node.error("no platform follows this one; to another domain, use 'border'")
            ingress = after.facing("in")[0] if node.value is True else after.named("in", node)
            self._add_tunnel_end(before, ActionKind.TUN_DOWNSTREAM, egress, ingress)
            self._add_tunnel_end(after, ActionKind.TUN_UPSTREAM, ingress, egress)

    def _add_tunnel_end(
        self, platform: PlatformReader, kind: ActionKind, near: Interface, far: Interface
    ) -> None:
        name = f"{near.name}:tunnel"
        platform.actions.append(Action(name, kind, near.name, f"{far.name}:tunnel", far.name))
        self.origins["action", name] = platform.tables[near].place

    def _standby(self, standby: PlatformReader) -> Standby:
        node = _replicated(standby.table)
        assert node is not None
        replaced, pms = self._platform_named(node), self._pms[standby.platform.name]
        if replaced not in self._route:
            raise node.error(
                f"{quoted(node.value)} is itself a replica; name a platform of the route"
            )
        if any(each.get("tunnel") for each in standby.tables.values()):
            raise node.error("a standby has no tunnel of its own: it takes over the others'")
        if not pms and "links" not in standby.table.value:
            if "links" in replaced.table.value:
                raise node.error(f"{quoted(node.value)} has links, so its standby needs its own")
            pms = self._pms[node.value]
        return Standby(node.value, self._fpro(standby, pms), "beside" in standby.table.value)

    def _fpro(self, platform: PlatformReader, pms: list[Pm]) -> Fpro:
        fpro = platform.fpro(pms)
        try:
            validate_fpro(fpro)
        except InvalidFpr as error:
            hint = "; 'links' can say how" if "is not connected" in str(error) else ""
            raise CommandError(f"{error}{hint}", self._last_named(str(error))) from None
        return fpro
