"""Reads a topology file: providers, their platforms and links, and who peers with whom."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from flowlab.record import BadInput
from flowsig.lang import CommandError
from flowsig.lang.reading import describes_providers, read_text
from flowsig.text import decoded, quoted, suggestion

MAX_PROVIDERS, MAX_PLATFORMS, MAX_PEERINGS, MAX_LANS = 30, 100, 250, 100

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,10}")
_OWN_NAMES = re.compile(r"client|server|operator|exchange|router[0-9]+")
_KM_A_MILLISECOND = 200

_Row = list[str | float]


class Link(NamedTuple):
    one: str
    other: str
    delay: float = 1.0
    bandwidth: float = 10_000.0


class _Provider(Struct, forbid_unknown_fields=True):
    platforms: list[str] = []
    links: list[_Row] | None = None
    lans: list[list[str]] = []
    topohub: str = ""
    brokers: Annotated[int, Meta(ge=0, le=7)] = 1


class _File(Struct, forbid_unknown_fields=True):
    version: Literal[1]
    client: str | list[str]
    server: str | list[str]
    provider: dict[str, _Provider]
    peerings: list[_Row] = []


class Provider(NamedTuple):
    name: str
    platforms: list[str]
    links: list[Link]
    brokers: int
    lans: list[list[str]]


class Topology(NamedTuple):
    providers: list[Provider]
    peerings: list[Link]
    client: list[str]
    server: list[str]
    """This and `client` name the platforms that those two hosts are behind."""

    def provider_of(self, platform: str) -> Provider:
        return next(each for each in self.providers if platform in each.platforms)


def is_topology(path: Path) -> bool:
    """Returns whether the file is a topology.

    `flowsig.lang` reads any other, or reports its fault.
    """
    try:
        return path.is_file() and describes_providers(read_text(path))
    except CommandError:
        return False


def read(path: Path) -> Topology:
    try:
        text = decoded(path.read_bytes())
        return _checked(msgspec.convert(tomllib.loads(text), _File))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: {error}") from None


def _checked(file: _File) -> Topology:
    providers = [_provider(name, each) for name, each in file.provider.items()]
    platforms = [name for each in providers for name in each.platforms]
    for name in platforms:
        if platforms.count(name) > 1 or _OWN_NAMES.fullmatch(name):
            raise ValueError(f"the name {quoted(name)} is taken")
    counts = (
        ("providers", len(providers), MAX_PROVIDERS),
        ("platforms", len(platforms), MAX_PLATFORMS),
        ("peerings", len(file.peerings), MAX_PEERINGS),
    )
    for what, count, maximum in counts:
        if count > maximum:
            raise ValueError(f"{count} {what} are too many; the limit is {maximum}")
    client, server = (
        [each] if isinstance(each, str) else each for each in (file.client, file.server)
    )
    topology = Topology(providers, list(_links(file.peerings, platforms)), client, server)
    for key, names in (("client", client), ("server", server)):
        _check_group(key, names, 1, platforms)
        if len({topology.provider_of(each).name for each in names}) > 1:
            raise ValueError(f"the platforms of {key} are of several providers")
    for link in topology.peerings:
        if topology.provider_of(link.one) is topology.provider_of(link.other):
            raise ValueError(f"{link.one} and {link.other} are of one provider: that is a link")
    return topology


def _provider(name: str, given: _Provider) -> Provider:
    platforms, rows = given.platforms, given.links
    if given.topohub:
        if platforms or rows:
            raise ValueError(f"provider {name}: topohub stands in place of platforms and links")
        platforms, rows = _public(name, given.topohub)
    for each in (name, *platforms):
        if not _NAME.fullmatch(each):
            raise ValueError(
                f"{quoted(each)} is no name: use a letter, and up to 10 of A-Z, 0-9, _"
            )
    if not platforms:
        raise ValueError(f"provider {name} has no platforms")
    if len(given.lans) > MAX_LANS:
        raise ValueError(f"provider {name} has more than {MAX_LANS} lans")
    for lan in given.lans:
        _check_group("a lan", lan, 2, platforms)
    every = [] if given.lans else [Link(*pair) for pair in combinations(platforms, 2)]
    links = every if rows is None else list(_links(rows, platforms))
    return Provider(name, platforms, links, given.brokers, given.lans)


def _check_group(what: str, names: list[str], least: int, platforms: list[str]) -> None:
    _check_known(names, platforms)
    if len(set(names)) < max(len(names), least):
        raise ValueError(f"{what} needs {least} or more platforms, each named once")


def _public(provider: str, key: str) -> tuple[list[str], list[_Row]]:
    try:
        import topohub  # type: ignore[import-untyped]
    except ImportError:
        raise ValueError("a public topology needs the Python package topohub") from None
    try:
        if not re.fullmatch(r"\w[\w-]*(/\w[\w-]*)+", key):
            raise KeyError(key)
        graph = topohub.get(key)
    except (KeyError, OSError):
        raise ValueError(f"topohub has no {quoted(key)}; one is topozoo/Abilene") from None
    names = {node["id"]: f"{provider[:8]}{at}" for at, node in enumerate(graph["nodes"], 1)}
    rows: list[_Row] = [
        [names[each["source"]], names[each["target"]], round(each["dist"] / _KM_A_MILLISECOND, 3)]
        for each in graph.get("edges") or graph["links"]
    ]
    return list(names.values()), rows


def _links(rows: list[_Row], platforms: list[str]) -> Iterator[Link]:
    for row in rows:
        match row:
            case [str(one), str(other), *figures] if len(figures) <= 2 and one != other:
                numbers = [each for each in figures if isinstance(each, float) and 0 <= each < 1e9]
                if numbers == figures:
                    _check_known((one, other), platforms)
                    yield Link(one, other, *numbers)
                    continue
        raise ValueError(f"{row} is not two platforms, with a delay and a bandwidth if wanted")


def _check_known(names: Iterable[str], platforms: list[str]) -> None:
    for name in names:
        if name not in platforms:
            raise ValueError(f"there is no platform {quoted(name)}{suggestion(name, platforms)}")
