"""Makes the packets of one trace.

All have the same addresses, ports and flow label, so that load balancers and NATs treat them
alike. They differ in several fields that the user left open, so that a reply names its probe even
if a box rewrites some of them.
"""

from __future__ import annotations

import secrets
from ipaddress import ip_address

from flowsig.checksum import checksum
from flowtrace import packet as p
from flowtrace.errors import BadInput
from flowtrace.packet import Packet
from flowtrace.probes import Probe

NEGATIVE_ZERO = 0xFFFF
_DEFAULT_PORTS = {"tcp": 80, "udp": 53}
_DRAWN = frozenset(
    {"ip.id", "ip.flowlabel", "tcp.src", "tcp.seq", "tcp.win", "udp.src", "icmp.id", "payload"}
)


class Flow:
    """Builds the probes of one trace."""

    def __init__(
        self, probe: Probe, source: str, destination: str, port: int, *, is_held: bool = False
    ) -> None:
        self.probe, self.port = probe, port
        self._source, self._destination = source, destination
        self._version = ip_address(destination).version
        layout = p.IP_HEADERS[self._version]
        for key in probe.ip.keys() - layout:
            raise BadInput(f"probe: IPv{self._version} has no {key}")
        if probe.ip_options and self._version == 6:
            raise BadInput("probe: IP options need IPv4")
        icmp = p.ICMP if self._version == 4 else p.ICMP6
        self.protocol = {"tcp": p.TCP, "udp": p.UDP, "icmp": icmp}[probe.layer]
        self.is_connection = probe.layer == "tcp" and (is_held or not probe.is_syn)
        """Whether its segments belong to a TCP connection, so that they must be sent one at a time.
        """
        self._label = 1 + secrets.randbelow(2**20 - 1)
        self._token = secrets.token_bytes(6)
        self._seq = secrets.randbits(32)
        self._window = 2**15 + secrets.randbits(14)
        self._count = 0
        chosen = {f"ip.{key}" for key in probe.ip} | {f"{probe.layer}.{k}" for k in probe.header}
        if probe.payload is not None or probe.layer == "tcp":
            chosen.add("payload")
        self._drawn = _DRAWN - chosen

    def follow(self, other: Flow) -> None:
        """Continues the other flow's sequence numbers, as a middlebox may take the two for one."""
        self._seq = other._seq

    def make(self, ttl: int) -> Packet:
        self._count += 1
        return Packet(self._with_ip(ttl, self._transport()), self._drawn)

    def _transport(self) -> bytes:
        probe = self.probe
        header = {"src": self.port, "dst": _DEFAULT_PORTS.get(probe.layer, 0)}
        payload = probe.payload
        if probe.layer == "tcp":
            if not self.is_connection:
                # The number rises, as a firewall takes a SYN with a lower one for a stray.
                self._seq = (self._seq + 2**16 + secrets.randbits(16)) % 2**32
            header |= {"seq": self._seq, "flags": p.SYN, "win": self._window + self._count}
            header["hlen"] = 5 + len(probe.options) // 4
        elif payload is None:
            # The count falls as an echo's number rises: some routers hash ICMP's checksum.
            payload = self._token + (0xFFFF - self._count).to_bytes(2)
        body = probe.options + (payload or b"")
        header |= {"type": p.ECHO_REQUEST[self._version], "id": self.port, "seqno": self._count}
        header |= {"length": 8 + len(body)} | probe.header
        return self._summed(header, body)

    def _sum(self, header: dict[str, int], body: bytes) -> int:
        data = p.pack(p.HEADERS[self.probe.layer], header) + body
        pseudo = p.pseudo_header(self._source, self._destination, self.protocol, len(data))
        return checksum(pseudo + data)

    def _summed(self, header: dict[str, int], body: bytes) -> bytes:
        # In UDP, 0 says that there is no checksum.
        total = self._sum(header, body) or (NEGATIVE_ZERO if self.protocol == p.UDP else 0)
        return p.pack(p.HEADERS[self.probe.layer], header | {"checksum": total}) + body

    def _with_ip(self, ttl: int, transport: bytes) -> bytes:
        layout, options = p.IP_HEADERS[self._version], self.probe.ip_options
        header = {
            "version": self._version,
            "hlen": 5 + len(options) // 4,
            "length": len(transport) + (20 + len(options) if self._version == 4 else 0),
            "id": 1 + secrets.randbelow(0xFFFF),
            "flowlabel": self._label,
            "ttl": ttl,
            "proto": self.protocol,
            "src": int(ip_address(self._source)),
            "dst": int(ip_address(self._destination)),
        } | self.probe.ip
        if header["id"] == 0:
            raise BadInput("probe: Linux would replace an id of 0 with its own")
        header["checksum"] = checksum(p.pack(layout, header) + options)
        return p.pack(layout, header) + options + transport


class MarkedFlow(Flow):
    """SYNs or echoes whose checksum is 0xFFFF.

    That is as right as 0x0000, but no calculation gives it (RFC 1624, section 3). So it comes back
    as 0x0000 from a box that changes the packet and undoes the change in the quote.
    """

    def _summed(self, header: dict[str, int], body: bytes) -> bytes:
        if self.protocol == p.TCP:
            header["win"] = self._sum(header | {"win": 0}, body)
        else:
            body += self._sum(header, body + bytes(2)).to_bytes(2)
        return p.pack(p.HEADERS[self.probe.layer], header | {"checksum": NEGATIVE_ZERO}) + body
