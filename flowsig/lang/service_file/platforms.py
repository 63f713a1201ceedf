"""Turns one platform of a service file into an FPRO without its tunnels."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from flowsig.fpr.actions import ACTIONS, with_fields
from flowsig.fpr.describe import defaults
from flowsig.fpr.validate.objects import check_action, check_external, check_platform
from flowsig.fpr.validate.wiring import check_connection
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import Place
from flowsig.lang.service_file import values
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.service_file.values import argument
from flowsig.nslp.model import (
    Action,
    ActionKind,
    Connection,
    Fpro,
    Interface,
    Platform,
    Pm,
)
from flowsig.text import quoted, suggestion


def identity(model: DataModel, name: str, table: TomlValue) -> Platform:
    """Returns a platform's name, control address and port."""
    address, port = (argument(model, key.upper(), table.value[key]) for key in ("address", "port"))
    with table.locating_errors():
        check_platform(platform := Platform(name, address, port))
    return platform


class PlatformReader:
    """Reads one platform's interfaces and actions, and connects them with its PMs."""

    def __init__(
        self, model: DataModel, name: str, table: TomlValue, origins: dict[tuple[str, str], Place]
    ) -> None:
        self._model, self._origins, self.table = model, origins, table
        self.platform = identity(model, name, table)
        self.actions: list[Action] = []
        self.tables: dict[Interface, TomlValue] = {}
        """The TOML table of each external interface."""
        for side in defaults.SIDES:
            if not table.each(side):
                raise table.value[side].error(f"{side} needs an interface")
            for index, node in enumerate(table.each(side)):
                self._add_interface(defaults.numbered(f"{name}-{side}", index), side, node)
        for interface, node in self.tables.items():
            self._add_actions(interface, node)

    def facing(self, side: str) -> list[Interface]:
        return defaults.facing(list(self.tables), side)

    def named(self, side: str, node: TomlValue) -> Interface:
        known = {each.name: each for each in self.facing(side)}
        if node.value not in known:
            hint = suggestion(str(node.value), known) or f"; it has {', '.join(known)}"
            what = f"{defaults.SIDES[side]} {quoted(str(node.value))}"
            raise node.error(f"platform {quoted(self.platform.name)} has no {what}{hint}")
        return known[node.value]

    def add_action(self, node: TomlValue, kind: ActionKind, at: Interface, **fields: Any) -> None:
        count = sum((each.kind, each.interface) == (kind, at.name) for each in self.actions)
        name = defaults.numbered(f"{at.name}:{kind}", count)
        action = with_fields(Action(name, kind, at.name), fields)
        with node.locating_errors():
            check_action(action)
        self.actions.append(action)
        self._origins["action", action.name] = node.place

    def fpro(self, pms: Sequence[Pm]) -> Fpro:
        interfaces = tuple(self.tables)
        if "links" in self.table.value:
            links = list(self._links(pms))
        else:
            links = list(defaults.chain(interfaces, pms))
        inner = {(a, b): pm.name for pm in pms for a, b in defaults.through(pm)}
        led_through = {inner[each] for each in links if each in inner}
        if links:
            links += [link for link, pm in inner.items() if pm not in led_through]
        connections = (Connection(f"{a}>{b}", a, b, inner.get((a, b), "")) for a, b in links)
        return Fpro(self.platform, interfaces, tuple(pms), tuple(connections), tuple(self.actions))

    def _add_interface(self, name: str, side: str, node: TomlValue) -> None:
        if isinstance(node.value, str):
            words = node.value.split()
            if len(words) != 2:
                raise node.error(
                    f'{side} takes a NIC and its address, such as "eth0 10.0.0.1", '
                    f"not {quoted(node.value)}"
                )
            nic, given = (TomlValue(word, node.place) for word in words)
            node = node._replace(value={"nic": nic, "address": given})
        config = ", ".join(filter(None, ("WIRE" * node.get("wire", False), node.get("config"))))
        if "name" in node.value:
            name = values.name(self._model, node.value["name"])
        address = "0.0.0.0"
        if "address" in node.value:
            address = argument(self._model, "ADDRESS", node.value["address"])
        interface = Interface(name, node.get("nic"), defaults.SIDES[side], address, config=config)
        if "address" not in node.value and not interface.is_wire:
            raise node.error(f"{side} needs 'address'")
        if any(each.name == name for each in self.tables):
            raise node.error(f"the interface {quoted(name)} is already defined")
        with node.locating_errors():
            check_external(interface)
        self.tables[interface] = node
        self._origins["interface", name] = node.place

    def _add_actions(self, at: Interface, table: TomlValue) -> None:
        for kind, declared in ACTIONS.items():
            if key := declared.key:
                for node in table.each(key.name):
                    given = {key.short: node}
                    if not isinstance(node.value, str):
                        parts = key.parts.items()
                        given = {part.field: node.value[name] for name, part in parts}
                    fields = {field: self._read(field, each) for field, each in given.items()}
                    self.add_action(node, kind, at, **fields)

    def _read(self, field: str, node: TomlValue) -> object:
        """Returns the value for one field of an action."""
        if field in ("address", "destination"):
            return argument(
                self._model, "ADDRESS" if field == "address" else "ADDRESS[:PORT]", node
            )
        if field == "other_interface":
            return self.named("out", node).name
        return node.value.strip() if field == "pattern" else node.value

    def _links(self, pms: Sequence[Pm]) -> Iterator[defaults.Link]:
        owners = {port.name: pm.name for pm in pms for port in pm.ports}
        ends = {each.name: each for pm in pms for each in pm.ports}
        ends |= {each.name: each for each in self.tables}
        inner = {link: pm.name for pm in pms for link in defaults.through(pm)}

        def end(node: TomlValue, side: str) -> Interface:
            if node.value in ends:
                return ends[node.value]
            for pm in pms:
                if pm.name == node.value and (ports := defaults.facing(pm.ports, side)):
                    return ports[0]
            known = [*ends, *(pm.name for pm in pms)]
            hint = suggestion(node.value, known) or f"; there are {', '.join(known)}"
            raise node.error(f"{quoted(node.value)} is no interface, PM or port here{hint}")

        for path in self.table.each("links"):
            if len(path.value) < 2:
                raise path.error("a link needs two ends")
            for before, after in pairwise(path.value):
                source, target = end(before, "out"), end(after, "in")
                link = source.name, target.name
                with after.locating_errors():
                    owned = owners.get(source.name), owners.get(target.name)
                    check_connection(inner.get(link, ""), source, target, owned)
                yield link
