"""TCP segments between one client and one server, and what a PM does with them."""

import struct
from ipaddress import IPv4Address
from typing import NamedTuple

from flowsig.checksum import checksum

CLIENT, SERVER = "198.18.0.2", "198.19.0.2"
SECOND = 10**9
ETHERNET = bytes.fromhex("020000000002 020000000001 0800")


class Segment(NamedTuple):
    back: bool
    flags: str
    seq: int = 0
    ack: int = 0
    window: int = 8192
    size: int = 0
    scale: int | None = None

    def packet(self, port=1000, server=SERVER, server_port=80, client=CLIENT):
        """From the IP header on. It is built by hand, as scapy would take most of a test's time."""
        turn = -1 if self.back else 1
        addresses = b"".join(IPv4Address(each).packed for each in (client, server)[::turn])
        options = b"" if self.scale is None else bytes([2, 4, 5, 180, 1, 3, 3, self.scale])
        bits = sum(1 << "FSRPAU".index(each) for each in self.flags)
        numbers = (self.seq % 2**32, self.ack % 2**32, 5 + len(options) // 4 << 4, bits)
        ports = (port, server_port)[::turn]
        tcp = bytearray(struct.pack("!HHIIBBH4x", *ports, *numbers, self.window))
        tcp += options + bytes(self.size)
        tcp[16:18] = checksum(addresses + tcp, 6 + len(tcp)).to_bytes(2)
        ip = bytearray(struct.pack("!BxHHHBB2x", 0x45, 20 + len(tcp), 1, 0, 64, 6) + addresses)
        ip[10:12] = checksum(ip).to_bytes(2)
        return bytes(ip + tcp)


HANDSHAKE = (
    Segment(False, "S", 100),
    Segment(True, "SA", 500, 101),
    Segment(False, "A", 101, 501),
)
ONWARD, BACK = Segment(False, "A", 101, 501), Segment(True, "A", 501, 101)
CLOSING = (
    Segment(False, "FA", 101, 501),
    Segment(True, "FA", 501, 102),
    Segment(False, "A", 102, 502),
)


def send(box, segment, **ends):
    """The IP packet that comes out, or None."""
    outputs = box.push(ETHERNET + segment.packet(**ends), int(segment.back))
    return outputs[0].frame[len(ETHERNET) :] if outputs else None


def passes(box, *segments, **ends):
    return all(send(box, each, **ends) for each in segments)
