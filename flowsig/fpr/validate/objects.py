"""Checks of one object by itself. The command language makes them as each is defined."""

import re
from _socket import AF_INET, AF_INET6, inet_ntop, inet_pton  # `socket` is slow to load
from collections.abc import Iterable
from typing import Protocol, TypeVar

from flowsig import pattern
from flowsig.fpr.actions import ACTIONS
from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp.model import (
    Action,
    ActionKind,
    Fpro,
    Interface,
    Platform,
    Pm,
)
from flowsig.text import quoted

MAX_NAME_LENGTH = 255
MAX_PORT_NUMBER = 2**32 - 1

# The kernel's dev_valid_name(), for ASCII.
_NIC = re.compile(r"(?!\.\.?$)(?:(?![/:])[!-~]){1,15}")


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


_Named = TypeVar("_Named", bound=_HasName)


def all_interfaces(fpro: Fpro) -> list[Interface]:
    return [*fpro.interfaces, *(port for pm in fpro.pms for port in pm.ports)]


def by_name(what: str, items: Iterable[_Named]) -> dict[str, _Named]:
    found: dict[str, _Named] = {}
    for item in items:
        name = item.name
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise InvalidFpr(
                f"the {what} name {quoted(name)} needs 1 to {MAX_NAME_LENGTH} characters"
            )
        if name in found:
            raise InvalidFpr(f"the {what} {quoted(name)} is used twice")
        found[name] = item
    return found


def canonical_address(text: str) -> str:
    """Returns the one spelling of an IP address that an FPR may hold."""
    family = AF_INET6 if ":" in text else AF_INET
    try:
        return inet_ntop(family, inet_pton(family, text))
    except (OSError, ValueError):
        raise InvalidFpr(f"{quoted(text)} is not an IP address") from None


def check_address(text: str, what: str, name: str) -> None:
    try:
        canonical = canonical_address(text)
        if canonical != text:
            raise InvalidFpr(f"{quoted(text)} must be spelled {canonical}")
        first = inet_pton(AF_INET6 if ":" in text else AF_INET, text)[0]
        if text in ("0.0.0.0", "::") or first >= (0xFF if ":" in text else 224):
            raise InvalidFpr(f"{text} is not the address of one host")
    except InvalidFpr as error:
        raise InvalidFpr(f"{what} {quoted(name)}: {error}") from None


def check_platform(platform: Platform) -> None:
    """Raises InvalidFpr if a platform's name, address or port cannot be used."""
    by_name("platform", [platform])
    check_address(platform.address, "platform", platform.name)
    if not 0 < platform.port < 65536:
        raise InvalidFpr(f"platform {quoted(platform.name)}: the port must be 1 to 65535")


def check_external(interface: Interface) -> None:
    """Raises InvalidFpr if an external interface's NIC or address cannot be used."""
    if not _NIC.fullmatch(interface.nic):
        raise InvalidFpr(
            f"interface {quoted(interface.name)}: {quoted(interface.nic)} cannot name a NIC "
            "(1 to 15 ASCII characters, without '/', ':' or spaces)"
        )
    # A NIC in a wire need not have an address.
    if interface.address not in ("0.0.0.0", "::") or not interface.is_wire:
        check_address(interface.address, "interface", interface.name)


def check_pm(pm: Pm) -> None:
    """Raises InvalidFpr if a PM has no type, or a bad port or constraint."""
    if not pm.type:
        raise InvalidFpr(f"PM {quoted(pm.name)} has no type")
    for port in pm.ports:
        if port.address:
            raise InvalidFpr(f"PM {quoted(pm.name)}: {quoted(port.name)} is external, not a port")
        if not 0 <= port.number <= MAX_PORT_NUMBER:
            raise InvalidFpr(f"port {quoted(port.name)}: its number is out of range")
    for constraint in pm.constraints:
        key, _, value = constraint.partition("=")
        if not key or not value:
            raise InvalidFpr(f"PM {quoted(pm.name)}: {quoted(constraint)} is not KEY=VALUE")


def check_action(action: Action) -> None:
    """Raises InvalidFpr if the action makes no sense, whichever platform has it."""
    declared = ACTIONS[action.kind]
    try:
        declared.check(action)
        if action.encrypt and action.kind is not ActionKind.TUN_DOWNSTREAM:
            raise InvalidFpr(f"only a {ActionKind.TUN_DOWNSTREAM} action can have encrypt")
    except (InvalidFpr, pattern.PatternError) as error:
        raise InvalidFpr(f"action {quoted(action.name)}: {error}") from None
    if declared.has_address:
        check_address(action.address, "action", action.name)
