"""The packets of a trial: UDP over IPv4, in so many flows."""

import struct
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from flowsig.checksum import checksum

CRC_SIZE = 4
MIN_SIZE = 64
FIRST_PORT, PORTS = 1024, 64512
IP_CHECKSUM_AT, SOURCE_AT, DESTINATION_AT, PORT_AT, UDP_CHECKSUM_AT = 24, 26, 30, 34, 40
TOKEN_AT, STAMP_AT, HEAD_SIZE = 42, 48, 56
"""The payload starts with a number that names the trial, and then the time and its complement."""


class Traffic(NamedTuple):
    """A trial's packets. Flows take the prefixes' hosts in turn, then the next source port."""

    size: int = MIN_SIZE
    """The size of a frame, with its CRC (RFC 2544)."""
    flows: int = 1
    sources: IPv4Network = IPv4Network("198.18.0.2/32")
    destinations: IPv4Network = IPv4Network("198.19.0.2/32")
    port: int = 9
    to_mac: bytes = b"\x02\0\0\0\0\x02"
    from_mac: bytes = b"\x02\0\0\0\0\x01"

    @property
    def max_flows(self) -> int:
        return min(hosts(self.sources)[1] * PORTS, 2**31 - 1)

    def template(self, token: int = 0) -> bytes:
        """Returns a frame with no addresses and no source port.

        Its checksums are still plain sums.
        """
        length = self.size - CRC_SIZE - 14
        payload = struct.pack("<I2xIi", token, 0, -1).ljust(length - 28, b"\0")
        ip = bytearray(struct.pack(">BBHHHBB10x", 0x45, 0, length, 0, 0x4000, 64, 17))
        udp = bytearray(struct.pack(">2xHH2x", self.port, length - 20) + payload)
        ip[10:12] = (0xFFFF - checksum(ip)).to_bytes(2)
        udp[6:8] = (0xFFFF - checksum(udp, 17 + length - 20)).to_bytes(2)
        return self.to_mac + self.from_mac + b"\x08\x00" + ip + udp

    def frame(self, flow: int = 0) -> bytes:
        (source, sources), (destination, destinations) = (
            hosts(self.sources),
            hosts(self.destinations),
        )
        made = bytearray(self.template())
        ends = (source + flow % sources, destination + flow % destinations)
        struct.pack_into(">IIH", made, SOURCE_AT, *ends, FIRST_PORT + flow // sources)
        for at, end in ((IP_CHECKSUM_AT, PORT_AT), (UDP_CHECKSUM_AT, PORT_AT + 2)):
            total = checksum(made[at : at + 2] + made[SOURCE_AT:end])
            made[at : at + 2] = (total or 0xFFFF * (at == UDP_CHECKSUM_AT)).to_bytes(2)
        return bytes(made)


def hosts(prefix: IPv4Network) -> tuple[int, int]:
    """Returns a prefix's first host as a number, and how many hosts it has."""
    first: IPv4Address = prefix.network_address
    if prefix.num_addresses <= 2:
        return int(first), prefix.num_addresses
    return int(first) + 1, min(prefix.num_addresses - 2, 2**31 - 1)
