"""A balancer's back ends and their health check, as its configuration states them."""

import re
from typing import Literal, NamedTuple

from flowsig.compiler.ir.types import U16, Layout
from flowsig.nslp.platform_api import Check
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_key
from flowsig.pm.packet.parse import ADDRESS
from flowsig.text import address_and_port

TARGET = Layout(address=ADDRESS, port=U16)

_BACKEND = re.compile(r"(?:\[([^\]]*)\](?::([^*]*))?|([^:*]*):([^:*]*)|([^*]*))(?:\*(.*))?")
_CHECK = re.compile(r"(tcp|icmp|none)|http\s+(\"?)(/[!#-~]{0,1023})\2", re.I | re.A)


class Backend(NamedTuple):
    address: flow_key.Address
    port: int
    weight: int = 1

    @property
    def name(self) -> str:
        return address_and_port(self.address, self.port)

    @property
    def packed(self) -> bytes:
        return TARGET.pack(address=flow_key.packed(self.address), port=self.port)

    @classmethod
    def unpacked(cls, key: bytes, family: int) -> "Backend":
        fields = TARGET.unpack(key)
        return cls(flow_key.unpacked(fields["address"], family), fields["port"])

    def __str__(self) -> str:
        return self.name + f"*{self.weight}" * (self.weight != 1)


def backends_of(text: str) -> list[Backend]:
    backends = []
    for word in text.split():
        found = _BACKEND.fullmatch(word)
        if found is None:
            raise a.expected("ADDRESS[:PORT][*WEIGHT]", word)
        address, port = a.address(found[1] or found[3] or found[5] or ""), found[2] or found[4]
        weight = 1 if found[6] is None else a.integer(1, 100)(found[6])
        backends.append(Backend(address, a.integer(1, 0xFFFF)(port) if port else 0, weight))
    return backends


def unusable(address: flow_key.Address) -> str:
    """Why no packet can be forwarded to it, if that is so."""
    first_byte = address.packed[0] if address.version == 4 else None
    for is_so, kind in (
        (address.is_unspecified or first_byte == 0, "an unspecified"),
        (address.is_loopback, "a loopback"),
        (address.is_multicast, "a multicast"),
        (address.packed == b"\xff" * 4, "the broadcast"),
        (address.version == 6 and address.is_link_local, "a link-local"),
        (getattr(address, "ipv4_mapped", None), "an IPv4-mapped"),
    ):
        if is_so:
            return f"is {kind} address"
    return ""


class Checking(NamedTuple):
    """The argument of CHECK."""

    kind: Literal["tcp", "http", "icmp"]
    path: str = ""

    def of(self, backend: Backend) -> Check:
        port = 0 if self.kind == "icmp" else backend.port
        return Check(self.kind, str(backend.address), port, self.path)


def checking(text: str) -> Checking | None:
    found = _CHECK.fullmatch(text.strip())
    if found is None:
        raise a.expected("tcp, http /PATH, icmp or none", text)
    kinds = {"tcp": Checking("tcp"), "icmp": Checking("icmp"), "none": None}
    return kinds[found[1].lower()] if found[1] else Checking("http", found[3])
