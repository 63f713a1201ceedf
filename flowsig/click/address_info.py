"""Reads addresses and ports that may be names from AddressInfo and PortInfo."""

import contextlib
from collections.abc import Callable, Iterator
from ipaddress import IPv4Network, IPv6Network
from typing import TypeVar

from flowsig.pattern.names import PORTS
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

T = TypeVar("T")

Named = dict[tuple[str, str], str]
"""Maps a name, with its compound's prefix, and a kind such as `ipnet` to the text it stands for."""

_KINDS = {"ip4": "ip", "ip4net": "ipnet", "ethernet": "eth"}


def attempt(reader: Callable[[str], T], text: str) -> T | None:
    """Returns what the reader makes of the text, or None if it refuses it."""
    with contextlib.suppress(PmError):
        return reader(text)
    return None


class AddressNames:
    """Resolves names for one element. Those of its own compound hide those further out."""

    def __init__(self, named: Named, element: str) -> None:
        self._named = named
        self._scope = element.split("/")[:-1]

    def scoped(self, name: str) -> Iterator[str]:
        """Yields the full names that a name may mean here, from the innermost compound outwards."""
        for depth in range(len(self._scope), -1, -1):
            yield "/".join([*self._scope[:depth], name])

    def define(self, name: str, kind: str, text: str) -> None:
        self._named[next(self.scoped(name)), kind] = text

    def find(self, text: str, *kinds: str) -> str:
        """Returns what the text names, as the first of these kinds it has, or else the text."""
        name, _, suffix = text.partition(":")
        suffix = _KINDS.get(suffix, suffix)
        for each in self.scoped(name):
            for kind in kinds:
                is_wanted = suffix == kind or (not suffix and kind != "bcast")
                if is_wanted and (each, kind) in self._named:
                    return self._named[each, kind]
        return text

    def ip(self, text: str) -> int:
        return int(a.address4(self.find(text, "ip", "bcast")))

    def ips(self, text: str) -> list[int]:
        return [self.ip(each) for each in a.words(text)]

    def ip6(self, text: str) -> bytes:
        return a.address6(self.find(text, "ip6")).packed

    def packed(self, text: str, family: int) -> bytes:
        return self.ip(text).to_bytes(4) if family == 4 else self.ip6(text)

    def prefix(self, text: str) -> IPv4Network:
        """Reads an IPv4 prefix. A name without a suffix means its address, if it has one."""
        return a.prefix4(self.find(text, "ip", "ipnet", "bcast"))

    def prefix6(self, text: str) -> IPv6Network:
        return a.prefix6(self.find(text, "ip6", "ip6net"))

    def interface(self, text: str) -> tuple[int, int]:
        """Reads an address, and returns it with the broadcast address of its prefix."""
        network = a.prefix4(self.find(text, "ipnet", "ip"))
        address = attempt(self.ip, text.partition("/")[0].removesuffix(":ipnet"))
        return address or int(network.network_address), int(network.broadcast_address)

    def ethernet(self, text: str) -> bytes:
        return a.ethernet(self.find(text, "eth"))

    def port(self, text: str, protocol: str = "udp") -> int:
        text = self.find(text, protocol)
        return PORTS[text] if text in PORTS else a.integer(0, 0xFFFF)(text)
