"""Answers ARP (RFC 826) and neighbour solicitations (RFC 4861) for claimed addresses."""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, BE32, BE64, U8, U16, Array, Layout
from flowsig.compiler.ir.values import ARRIVAL_IFINDEX, CONTEXT, HAS_OUTER_TAG, Operand, Place
from flowsig.pattern.names import ICMP6
from flowstream.programs import layout
from flowstream.programs.builder import NOT_TAKEN, StageBuilder

_ETHERNET = Layout(destination=layout.MAC, source=layout.MAC, type=BE16)
_STATION = Layout(mac=layout.MAC, address=Array(U8, 4))
_ARP = Layout(kind=Array(U8, 8), sender=_STATION, target=_STATION)
_ARP_REQUEST, _ARP_REPLY = 0x0001_0800_0604_0001, 0x0001_0800_0604_0002
_SOLICITATION = Layout(ip=h.IP6, icmp=h.ICMP_HEADER, target=h.ADDRESS6)
_ADVERTISEMENT = Layout(
    ip=h.IP6, icmp=h.ICMP_HEADER, target=h.ADDRESS6, option=BE16, mac=layout.MAC
)
_SOLICITS, _ADVERTISES = 135, 136
_SOLICITED, _OVERRIDE = 1 << 30, 1 << 29
_TARGET_MAC_OPTION = 0x0201


def program() -> Builder:
    b = StageBuilder()
    with b.block() as passes:
        b.goto(passes, HAS_OUTER_TAG != 0)
        number = b.lookup(layout.LISTENERS, ARRIVAL_IFINDEX, passes).nic
        nic = b.lookup(layout.NICS, number, passes)
        ethernet = b.read(_ETHERNET, 0, passes)
        with b.block() as written:
            with b.when(ethernet.type == h.ETHERTYPE_ARP):
                _arp(b, number, nic, passes)
                b.goto(written)
            b.goto(passes, ethernet.type != h.ETHERTYPE_IP6)
            _advertise(b, number, nic, passes)
        b.fill(ethernet, destination=ethernet.source, source=nic.mac)
        b.write(ethernet, 0, b.dropped)
        b.finish(b.call(Helper.REDIRECT, ARRIVAL_IFINDEX, 0))
    b.finish(NOT_TAKEN)
    return b.end()


def _require_claim(
    b: StageBuilder, nic: Place, family: int, high: Operand, low: Operand, passes: Label
) -> None:
    with b.block():
        key = b.record(layout.CLAIMS.key, nic=nic, family=family, high=high, low=low)
        b.goto(passes, b.lookup(layout.CLAIMS, key, passes) != layout.ANSWERED)


def _arp(b: StageBuilder, number: Place, nic: Place, passes: Label) -> None:
    arp = b.read(_ARP, h.ETHERNET_SIZE, passes)
    b.goto(passes, arp.kind.view(BE64) != _ARP_REQUEST)
    _require_claim(b, number, 4, 0, arp.target.address.view(BE32), passes)
    b.swap(arp.sender, arp.target)
    b.set(arp.sender.mac, nic.mac)
    b.set(arp.kind.view(BE64), _ARP_REPLY)
    b.write(arp, h.ETHERNET_SIZE, b.dropped)


def _advertise(b: StageBuilder, number: Place, nic: Place, passes: Label) -> None:
    asked = b.read(_SOLICITATION, h.ETHERNET_SIZE, passes)
    b.goto(passes, (asked.ip.next_header != ICMP6) | (asked.ip.hop_limit != 255))
    b.goto(passes, (asked.icmp.type != _SOLICITS) | (asked.icmp.code != 0))
    _require_claim(b, number, 6, asked.target.high, asked.target.low, passes)
    answer = b.record(_ADVERTISEMENT, target=asked.target, option=_TARGET_MAC_OPTION, mac=nic.mac)
    ip, size = answer.ip, _ADVERTISEMENT.size - h.IP6.size
    b.fill(ip, version_class_label=6 << 28, payload_length=size, next_header=ICMP6, hop_limit=255)
    b.fill(ip, source=asked.target, destination=asked.ip.source)
    b.fill(answer.icmp, type=_ADVERTISES, rest=_SOLICITED | _OVERRIDE)
    # Another host asks whether the address is free, and hears the answer as one of all nodes.
    with b.when((ip.destination.high == 0) & (ip.destination.low == 0)):
        b.fill(ip.destination, high=0xFF02 << 48, low=1)
        b.set(answer.icmp.rest, _OVERRIDE)
    b.set(answer.icmp.checksum, size + ICMP6)
    b.checksum(answer.icmp.checksum.view(U16), answer, h.IP6.offset("source"))
    frame_size = h.ETHERNET_SIZE + _ADVERTISEMENT.size
    b.goto(b.dropped, b.call(Helper.SKB_CHANGE_TAIL, CONTEXT, frame_size, 0) != 0)
    b.write(answer, h.ETHERNET_SIZE, b.dropped)
