"""What each upper-case word in a command's usage stands for, and how it is read."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from flowsig.fpr.actions import MAX_TTL, MAX_TUNNEL_ID
from flowsig.fpr.errors import InvalidFpr
from flowsig.fpr.validate.objects import (
    MAX_NAME_LENGTH,
    MAX_PORT_NUMBER,
    canonical_address,
)
from flowsig.lang.datamodel import DataModel, Kind
from flowsig.lang.errors import CommandError
from flowsig.lang.reading import STANDARD_INPUT
from flowsig.nslp.model import HEARTBEATS_MS, Direction
from flowsig.nslp.uni import MAX_CONFIRM_SECONDS, MAX_TIMEOUT_MS
from flowsig.text import quoted, split_port, suggestion


class Argument(Struct, frozen=True):
    """A kind of argument: how its text is checked and converted, and how it is completed."""

    read: Callable[[DataModel, str], object]
    options: Callable[[DataModel], list[str]] = lambda _: []
    """Lists the words that Tab offers."""
    is_rest_of_line: bool = False
    is_path: bool = False
    running: str = ""
    """What Tab also offers the running ones of: `service`, `pm`, `handler` or `set`."""


def _name(_: DataModel, word: str) -> str:
    if not 0 < len(word) <= MAX_NAME_LENGTH:
        raise CommandError(f"a name has 1 to {MAX_NAME_LENGTH} characters, unlike {quoted(word)}")
    return word


def _as_typed(_: DataModel, text: str) -> str:
    return text


def one_of(*choices: str) -> Argument:
    """Returns an argument that takes one of these keywords, in any case."""
    by_lower = {choice.lower(): choice for choice in choices}

    def read(_: DataModel, word: str) -> str:
        if word.lower() not in by_lower:
            wanted = " or ".join(choices)
            raise CommandError(f"expected {wanted}, not {quoted(word)}{suggestion(word, choices)}")
        return by_lower[word.lower()]

    return Argument(read, lambda _: list(choices))


def _defined(kind: Kind) -> Argument:
    def read(model: DataModel, word: str) -> str:
        model.tables[kind][word]  # raises, with a suggestion
        return word

    return Argument(read, lambda model: list(model.tables[kind]))


def _interface(external: bool, direction: Direction | None = None) -> Argument:
    wanted = f"an external {direction or 'interface'}" if external else "an internal interface"

    def fits(model: DataModel, name: str) -> bool:
        interface = model.interfaces[name]
        return bool(interface.address) == external and direction in (None, interface.direction)

    def read(model: DataModel, word: str) -> str:
        if not fits(model, word):
            found = model.interfaces[word]
            scope = "external" if found.address else "internal"
            raise CommandError(f"{quoted(word)} is an {scope} {found.direction}, not {wanted}")
        return word

    return Argument(read, lambda model: [name for name in model.interfaces if fits(model, name)])


def _whole_number(word: str, what: str, minimum: int, maximum: int) -> int:
    if not re.fullmatch("[0-9]{1,20}", word) or not minimum <= int(word) <= maximum:
        raise CommandError(f"{quoted(word)} is not {what} ({minimum} to {maximum})")
    return int(word)


def _number(what: str, minimum: int, maximum: int) -> Argument:
    return Argument(lambda _, word: _whole_number(word, what, minimum, maximum))


def _comma_hint(word: str) -> str:
    return "; write a dot, not a comma" if re.search(r"\d,\d", word) else ""


def _address(_: DataModel, word: str) -> str:
    try:
        return canonical_address(word)
    except InvalidFpr as error:
        hint = "; leave the prefix length out" if "/" in word else _comma_hint(word)
        raise CommandError(f"{error}{hint}") from None


def _destination(model: DataModel, word: str) -> tuple[str, int]:
    address, port = split_port(word)
    return _address(model, address), 0 if port is None else _whole_number(port, "a port", 1, 65535)


def _heartbeat(_: DataModel, word: str) -> int:
    """Reads a time with its unit, and returns milliseconds."""
    found = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) ?(m?s)", word.strip().lower())
    number = round(float(found[1]) * (1000 if found[2] == "s" else 1), 3) if found else 0
    if number not in HEARTBEATS_MS:
        limits = f"from {HEARTBEATS_MS[0]}ms to {HEARTBEATS_MS[-1]}ms"
        raise CommandError(f"a heartbeat is whole milliseconds {limits}, unlike {quoted(word)}")
    return int(number)


def _milliseconds(_: DataModel, word: str) -> int:
    is_number = re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", word)
    milliseconds = round(float(word) * 1000) if is_number else 0
    if not 0 < milliseconds <= MAX_TIMEOUT_MS:
        maximum = MAX_TIMEOUT_MS // 1000
        raise CommandError(
            f"{quoted(word)} is not a timeout (0.001 to {maximum} seconds){_comma_hint(word)}"
        )
    return milliseconds


def _seconds(_: DataModel, word: str) -> float:
    if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", word):
        raise CommandError(f"{quoted(word)} is not a number of seconds{_comma_hint(word)}")
    return float(word)


def _constraints(_: DataModel, word: str) -> tuple[str, ...]:
    if word.lower() in ("constraints", "none"):
        return ()
    if not re.fullmatch(r"[^=,]+=[^,]+(,[^=,]+=[^,]+)*", word):
        hint = suggestion(word, ("constraints", "none"))
        raise CommandError(f"expected KEY=VALUE,... or 'none', not {quoted(word)}{hint}")
    return tuple(word.split(","))


def _types(model: DataModel) -> list[str]:
    return list(model.catalogue.types) if model.catalogue else []


def _type(model: DataModel, word: str) -> str:
    return next((each for each in _types(model) if each.lower() == word.lower()), word)


def _path(model: DataModel, word: str) -> Path:
    """Resolves a path relative to the command file that names it."""
    path = Path(os.path.expanduser(word))
    if model.place is None or model.place.file == STANDARD_INPUT:
        return path
    return Path(model.place.file).parent / path


def _parts(model: DataModel) -> list[str]:
    return [*model.interfaces, *model.pms, *model.connections]


_NAME = Argument(_name)
_ADDRESS = Argument(_address, lambda model: [e.platform.address for e in model.platforms.values()])
_REST = Argument(_as_typed, is_rest_of_line=True)

ARGUMENTS = {
    **dict.fromkeys(("NAME", "NIC", "IMAGE", "LABEL", "HOSTNAME"), _NAME),
    **dict.fromkeys(("ADDRESS", "HEAD-ADDRESS"), _ADDRESS),
    **dict.fromkeys(("TENANT", "FLOW-ID"), _NAME),
    "SERVICE-ID": Argument(_name, running="service"),
    **dict.fromkeys(("TEXT", "PATTERN"), _REST),
    **dict.fromkeys(("FROM", "TO"), _defined(Kind.INTERFACE)),
    **{kind.name: _defined(kind) for kind in Kind},
    **dict.fromkeys(("INGRESS", "REMOTE-INGRESS"), _interface(True, Direction.INGRESS)),
    **dict.fromkeys(
        ("EGRESS", "REMOTE-EGRESS", "OTHER-EGRESS"), _interface(True, Direction.EGRESS)
    ),
    "STANDBY": _defined(Kind.PLATFORM),
    "GENERATION": _number("a generation", 0, 2**63 - 1),
    "EXTERNAL-INTERFACE": _interface(True),
    "PM-PORT": _interface(False),
    "PART": Argument(_name, _parts),
    "PEER-ACTION": Argument(_name, lambda model: list(model.actions)),
    "PM-NAME": Argument(_name, lambda model: list(model.pms), running="pm"),
    "HANDLER": Argument(_as_typed, lambda _: ["config", "counters", "handlers"], running="handler"),
    "PACKETS": _number("a number of packets", 0, 2**63 - 1),
    "SECONDS": Argument(_seconds),
    "WITHIN-SECONDS": _number("a whole number of seconds", 1, MAX_CONFIRM_SECONDS),
    "TYPE": Argument(_type, _types),
    "REQUIRED": one_of("True", "False"),
    "CONSTRAINTS": Argument(_constraints, lambda _: ["none"]),
    "ROUTE": Argument(_as_typed),
    "NEXT-HOP": Argument(_address),
    "PEER-ADDRESS": Argument(_address),
    "TUNNEL-ID": _number("a tunnel id", 1, MAX_TUNNEL_ID),
    **dict.fromkeys(("SECRET", "OWN-KEY", "PEER-KEY"), Argument(_as_typed)),
    "PEER-PORT": _number("a port", 1, 65535),
    "ADDRESS[:PORT]": Argument(_destination),
    "PORT": _number("a port", 1, 65535),
    "PORT-NUMBER": _number("a port number", 0, MAX_PORT_NUMBER),
    "TTL": _number("a TTL in seconds", 0, MAX_TTL),
    "HEARTBEAT": Argument(_heartbeat),
    "TIMEOUT-SECONDS": Argument(_milliseconds),
    "FILE": Argument(_path, is_path=True),
    "PCAP-FILE": Argument(lambda _, word: os.path.expanduser(word), is_path=True),
}
