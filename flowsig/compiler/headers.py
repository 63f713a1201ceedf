"""Packet headers, as they are on the wire."""

from flowsig.compiler.ir.types import BE16, BE32, BE64, U8, Layout
from flowsig.pattern.names import ICMP, ICMP6

ETHERNET_SIZE, ETHERTYPE_AT = 14, 12
ETHERTYPE_IP4, ETHERTYPE_ARP, ETHERTYPE_IP6 = 0x0800, 0x0806, 0x86DD
ETHERTYPES_VLAN = (0x8100, 0x88A8)
VLAN_TAG_SIZE = 4

IP4 = Layout(
    version_and_words=U8,
    tos=U8,
    length=BE16,
    id=BE16,
    fragment=BE16,
    ttl=U8,
    protocol=U8,
    checksum=BE16,
    source=BE32,
    destination=BE32,
)
DONT_FRAGMENT, MORE_FRAGMENTS, FRAGMENT_OFFSET = 0x4000, 0x2000, 0x1FFF

ADDRESS6 = Layout(high=BE64, low=BE64)
IP6 = Layout(
    version_class_label=BE32,
    payload_length=BE16,
    next_header=U8,
    hop_limit=U8,
    source=ADDRESS6,
    destination=ADDRESS6,
)
IP6_MIN_MTU = 1280
# The last two fields are those of a fragment header.
EXTENSION = Layout(next_header=U8, length=U8, fragment=BE16, id=BE32)
HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, DESTINATION_OPTIONS, SHIM6 = 0, 43, 44, 51, 60, 140

PORTS = Layout(source=BE16, destination=BE16)
TCP_HEADER = Layout(
    ports=PORTS,
    sequence=BE32,
    acknowledgement=BE32,
    words=U8,
    flags=U8,
    window=BE16,
    checksum=BE16,
    urgent=BE16,
)
TCP_FIN, TCP_SYN, TCP_RST, TCP_ACK = 0x01, 0x02, 0x04, 0x10
ICMP_HEADER = Layout(type=U8, code=U8, checksum=BE16, rest=BE32)
ECHOES = {ICMP: (0, 8), ICMP6: (128, 129)}
"""The types of a ping and its reply, by protocol."""
