"""A tunnel's packet: VXLAN (RFC 7348), whose inner frame carries the tunnel's secret as its seal.

    open       outer headers | destination | source |                       ethertype | payload
    sealed     outer headers | 2 0 s s s s | 2 0 s s s s |                  ethertype | payload
    with tags  outer headers | destination | source | T s s ... four times | ethertype | payload

A sender whose Ethernet addresses matter further on puts the secret into four VLAN tags. Eight bare
bytes would be shorter, but GRO and the kernel's device could not find the payload behind them.
A receiver takes either form.
"""

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import BE16, BE32, BE64, U16, U32, Array, Layout
from flowsig.compiler.ir.values import Condition, Place, Value
from flowsig.pipeline.routing import SEAL_TAGS

UDP = Layout(source=BE16, destination=BE16, length=BE16, checksum=BE16)
VXLAN = Layout(udp=UDP, flags=BE32, id=BE32)
"""The headers between the outer IP header and the inner frame. `id` is shifted left by ID_SHIFT."""
HAS_ID, ID_SHIFT = 1 << 27, 8
IP = {4: h.IP4, 6: h.IP6}
ETHERTYPES = {4: h.ETHERTYPE_IP4, 6: h.ETHERTYPE_IP6}
INNER_AT = {family: h.ETHERNET_SIZE + ip.size + VXLAN.size for family, ip in IP.items()}

ADDRESSES = Array(U32, 3)
TAG = Layout(type=BE16, control=BE16)
TAGS = Array(TAG, SEAL_TAGS)
TAG_TYPE = h.ETHERTYPES_VLAN[0]
HEAD = Layout(addresses=ADDRESSES, tags=TAGS)
"""The start of an inner frame, if it has the tags."""

# The flags and the mode of bpf_skb_adjust_room.
AFTER_ETHERNET = 1
KEEP_SEGMENT_SIZE = 1
AS_VXLAN = KEEP_SEGMENT_SIZE | 2 | 16 | 64 | h.ETHERNET_SIZE << 56
"""It adds IPv4, UDP and Ethernet headers. GSO and the NIC learn where the inner frame starts."""

_LOCAL_UNICAST = 0x0200
_HALF = 2**32 - 1


def seal_addresses(b: Builder, addresses: Place, secret: Value | int) -> None:
    """Writes the secret in place of the addresses. With 0, it wipes a secret out."""
    b.set(addresses.view(BE64), (secret >> 32 << 16) | _LOCAL_UNICAST << 48 | _LOCAL_UNICAST)
    b.set(addresses.view(BE32, BE64.size), secret & _HALF)


def addresses_hold(addresses: Place, secret: Value) -> Condition:
    """Compares all bits at once, so the time of a drop tells nothing of the secret."""
    high, low = addresses.view(BE64) >> 16 & _HALF, addresses.view(BE32, BE64.size)
    return (high << 32 | low) == secret


def part_of(secret: Value, tag: int) -> Value:
    """Returns the 16 bits of the secret that this tag carries. The outermost tag is number 0."""
    return secret >> 16 * (SEAL_TAGS - 1 - tag) & 0xFFFF


def seal_tags(b: Builder, tags: Place, secret: Value) -> None:
    for index in range(SEAL_TAGS):
        b.fill(tags[index], type=TAG_TYPE, control=part_of(secret, index))


def tags_hold(tags: Place, secret: Value) -> Condition:
    found: Value = tags[0].control
    for index in range(1, SEAL_TAGS):
        found = found << 16 | tags[index].control
    return found == secret


def mend_ip4_checksum(b: Builder, ip: Place) -> None:
    with b.block():
        b.set(ip.checksum, 0)
        total: Value = ip.view(U32)
        for at in range(U32.size, h.IP4.size, U32.size):
            total = total + ip.view(U32, at)
        folded = b.variable(value=total)
        for _ in range(3):
            b.set(folded, (folded & 0xFFFF) + (folded >> 16))
        b.set(ip.checksum.view(U16), folded ^ 0xFFFF)
