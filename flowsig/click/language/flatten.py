"""Expands compound elements and variables, and leaves built-in elements and their connections."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from flowsig.click.language.parser import MAX_DEPTH, parse
from flowsig.click.language.scanner import ClickError, Where
from flowsig.click.language.tree import INPUT, OUTPUT, REST, Body, Declaration, Edge, Port
from flowsig.click.language.variables import MAX_LENGTH, expand
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError
from flowsig.text import quoted, suggestion

MAX_ELEMENTS = 4096
MAX_CONNECTIONS = 2**17

_Scopes = Mapping[Body | None, ChainMap[str, str]]


class FlatElement(NamedTuple):
    """An element of a built-in class, with its full name and its variables expanded."""

    name: str
    kind: str
    config: str
    where: Where
    place: slice | None
    """Where its arguments stand in the text. It is None for a part of a compound."""


class Graph(NamedTuple):
    nodes: list[FlatElement]
    edges: list[Edge]


def read(text: str, built_in: Collection[str], defined: Mapping[str, str] | None = None) -> Graph:
    """Parses and flattens a configuration. `defined` overrides the text's own `define`."""
    top = parse(text, built_in)
    top.defined |= defined or {}
    flat = _Flattener(text, built_in)
    flat.add(top, "", {None: ChainMap()}, {}, 0)
    return Graph(list(flat.nodes.values()), list(flat.edges()))


class _Flattener:
    """A junction is a port of a compound or group: what leads to it goes where it leads."""

    def __init__(self, text: str, built_in: Collection[str]) -> None:
        self.nodes: dict[str, FlatElement] = {}
        self._text, self._built_in = text, built_in
        self._edges: defaultdict[Port, list[Edge]] = defaultdict(list)
        self._spent: Counter[str] = Counter()

    def add(
        self, body: Body, prefix: str, scopes: _Scopes, bound: dict[str, str], depth: int
    ) -> None:
        values = scopes[body.outer].new_child(bound)
        scopes = {**scopes, body: values}
        used: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        for edge in body.edges:
            for side, port in enumerate((edge.target, edge.source)):
                used[port.element][side] = max(used[port.element][side], port.number + 1)
        compounds = set()
        for name, declaration in body.elements.items():
            where, place = declaration.where, declaration.arguments
            try:
                for variable, value in body.defined.items():
                    if variable not in bound:
                        bound[variable] = self._expand(value, values, where)
                config = self._expand(self._text[place] if place else "", values, where)
            except ClickError:
                raise
            except PmError as error:
                raise ClickError(where, f"{name}: {error}") from None
            self._spend("elements", 1, MAX_ELEMENTS, where)
            kind, arguments = _choose(declaration, config, (used[name][0], used[name][1]))
            if isinstance(kind, str):
                own_place = None if prefix else place
                self._add_node(FlatElement(prefix + name, kind, config, where, own_place))
            elif depth >= MAX_DEPTH:
                raise ClickError(where, f"compounds are nested more than {MAX_DEPTH} deep")
            else:
                compounds.add(name)
                self.add(kind, f"{prefix}{name}/", scopes, arguments, depth + 1)

        def renamed(port: Port, junction: str) -> Port:
            inner = f"/{junction}" if port.element in compounds else ""
            return Port(prefix + port.element + inner, port.number)

        for source, target, where in body.edges:
            self._spend("connections", 1, MAX_CONNECTIONS, where)
            edge = Edge(renamed(source, OUTPUT), renamed(target, INPUT), where)
            self._edges[edge.source].append(edge)

    def edges(self) -> Iterator[Edge]:
        for source, edges in self._edges.items():
            waiting = edges[::-1] if source.element in self.nodes else []
            seen = set()
            while waiting:
                _, target, where = waiting.pop()
                self._spend("connections, through compounds,", 1, 4 * MAX_CONNECTIONS, where)
                if target in seen:
                    continue
                seen.add(target)
                if target.element in self.nodes:
                    yield Edge(source, target, where)
                elif target in self._edges:
                    waiting += reversed(self._edges[target])
                else:
                    cause = f"port {target.number} of the compound or group leads nowhere"
                    raise ClickError(where, cause)

    def _add_node(self, node: FlatElement) -> None:
        if node.kind not in self._built_in:
            hint = suggestion(node.kind, self._built_in)
            cause = f"the element class {quoted(node.kind)} is not supported{hint}"
            raise ClickError(node.where, cause)
        if self.nodes.setdefault(node.name, node) is not node:
            raise ClickError(node.where, f"two elements are named {quoted(node.name)}")

    def _expand(self, text: str, values: Mapping[str, str], where: Where) -> str:
        expanded = expand(text, values)
        self._spend("characters of arguments", len(expanded), MAX_LENGTH, where)
        return expanded

    def _spend(self, what: str, amount: int, most: int, where: Where) -> None:
        self._spent[what] += amount
        if self._spent[what] > most:
            raise ClickError(where, f"the configuration has more {what} than {most}")


def _choose(
    declaration: Declaration, config: str, ports: tuple[int, int]
) -> tuple[Body | str, dict[str, str]]:
    """Returns the first definition that takes these arguments and has just these ports."""
    forms = []
    for kind in declaration.kind:
        if isinstance(kind, str):
            return kind, {}
        bound = _bind(kind, a.split(config))
        if bound is not None and kind.ports == ports:
            return kind, bound
        parameters = ", ".join(f"{each.keyword} ${each.name}".strip() for each in kind.parameters)
        forms.append(_form(parameters, kind.ports))
    name = declaration.class_name or "the compound"
    used = _form(quoted(config) if config else "", ports)
    cause = f"{name} is used as {used}, but defined as {' or '.join(forms)}"
    raise ClickError(declaration.where, cause)


def _form(arguments: str, ports: tuple[int, int]) -> str:
    return f"({arguments}) with {ports[0]} in and {ports[1]} out"


def _bind(body: Body, arguments: list[str]) -> dict[str, str] | None:
    positional = [each.name for each in body.parameters if not each.keyword]
    keywords = {each.keyword: each.name for each in body.parameters if each.keyword}
    rest_name, rest = keywords.pop(REST, None), []
    bound = {each.name: each.default for each in body.parameters if each.default is not None}
    for argument in arguments:
        first, *value = argument.split(None, 1) or [""]
        if first in keywords and (value or not positional):
            bound[keywords[first]] = "".join(value)
        elif positional:
            bound[positional.pop(0)] = argument
        else:
            rest.append(argument)
    if rest_name:
        bound[rest_name] = ", ".join(rest)
    elif rest:
        return None
    return bound if len(bound) == len(body.parameters) else None
