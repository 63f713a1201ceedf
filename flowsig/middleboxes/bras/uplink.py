"""What a BRAS says on its network side: ARP for its subscribers, and that a packet is too big."""

import struct

from flowsig.checksum import checksum
from flowsig.compiler import headers as h
from flowsig.compiler.ir.types import index_key
from flowsig.middleboxes.bras import pppoe
from flowsig.middleboxes.bras.sessions import GATEWAY, LINK, NEXT_HOP, Settings, Subscribers
from flowsig.pattern.names import ICMP
from flowsig.pm.conntrack import flow_key

_ARP = struct.Struct("!6s6sH6sH6sI6sI")
_ETHERNET_AND_IP4 = bytes((0, 1, 8, 0, 6, 4))
_REQUEST, _REPLY = 1, 2
_IP4 = struct.Struct("!BBHHHBBH4s4s")
_MAX_QUOTED = 548


def question(settings: Settings) -> list[bytes]:
    """Asks for the gateway's Ethernet address, unless the configuration gives it."""
    if isinstance(settings.gateway, bytes):
        return []
    own, wanted = int(settings.address), int(settings.gateway)
    return [_arp(settings, pppoe.BROADCAST, _REQUEST, own, bytes(6), wanted)]


def answer(subscribers: Subscribers, frame: bytes) -> list[bytes]:
    if len(frame) < _ARP.size:
        return []
    if int.from_bytes(frame[12:14]) == h.ETHERTYPE_ARP:
        return _answer_arp(subscribers, frame)
    return _too_big(subscribers, frame)


def _arp(
    settings: Settings, to: bytes, operation: int, own: int, their_ether: bytes, theirs: int
) -> bytes:
    start = (to, settings.ether, h.ETHERTYPE_ARP, _ETHERNET_AND_IP4, operation)
    return _ARP.pack(*start, settings.ether, own, their_ether, theirs).ljust(
        pppoe.SHORTEST_FRAME, b"\0"
    )


def _answer_arp(subscribers: Subscribers, frame: bytes) -> list[bytes]:
    settings = subscribers.settings
    *_, form, operation, ether, sender, _, wanted = _ARP.unpack_from(frame)
    if form != _ETHERNET_AND_IP4 or ether[0] & 1:
        return []
    if not isinstance(settings.gateway, bytes) and sender == int(settings.gateway):
        subscribers.tables.put(GATEWAY, flow_key.FIRST, NEXT_HOP.pack(address=sender, ether=ether))
    is_ours = wanted == int(settings.address) or subscribers.is_leased(wanted)
    if operation != _REQUEST or not is_ours:
        return []
    return [_arp(settings, ether, _REPLY, wanted, ether, sender)]


def _too_big(subscribers: Subscribers, frame: bytes) -> list[bytes]:
    settings, packet = subscribers.settings, frame[h.ETHERNET_SIZE :]
    first, _, _, _, fragment, _, protocol, _, source, destination = _IP4.unpack_from(packet)
    link = subscribers.tables.get(subscribers.forms.down, index_key(int.from_bytes(destination)))
    is_error = (
        protocol == ICMP and int.from_bytes(packet[(first & 15) * 4 :][:1]) not in h.ECHOES[ICMP]
    )
    if link is None or fragment != h.DONT_FRAGMENT or is_error or not 0 < source[0] < 224:
        return []
    icmp = struct.pack("!BBHHH", 3, 4, 0, 0, LINK.unpack(link)["mru"]) + packet[:_MAX_QUOTED]
    ip = _IP4.pack(
        0x45, 0, _IP4.size + len(icmp), 0, 0, 64, ICMP, 0, settings.address.packed, source
    )
    ethernet = frame[6:12] + settings.ether + h.ETHERTYPE_IP4.to_bytes(2)
    return [ethernet + _summed(ip, h.IP4.offset("checksum")) + _summed(icmp, 2)]


def _summed(data: bytes, at: int) -> bytes:
    return data[:at] + checksum(data).to_bytes(2) + data[at + 2 :]
