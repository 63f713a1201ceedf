"""Probes of a tunnel, which the peer's kernel sends back, as in BFD's echo mode (RFC 5880, 6.4).

A probe is a packet of the tunnel with the id 0. Only an answer carries link states, and it counts
only with its session's random token. So a forger must be able to read the underlay, as for a seal.
"""

import struct

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Read, Write
from flowsig.compiler.ir.types import BE16, BE64, U64, Layout
from flowsig.compiler.ir.values import CONTEXT, PACKET_LENGTH
from flowstream.programs import layout
from flowstream.programs.builder import TO_INGRESS, StageBuilder
from flowstream.programs.fragments.fragment import NOTE
from flowstream.programs.send import find_interface, send

_PROBE = Layout(topology=BE64, token=BE64, number=BE64, kind=BE16)
"""It follows an IPv4 header, since only IP takes the usual way through a tunnel."""
_PROBE_AT = h.ETHERNET_SIZE + h.IP4.size
_STATES_AT = _PROBE_AT + _PROBE.size
_QUESTION, _ANSWER = 1, 2
_NETWORK_CONTROL, _FOR_EXPERIMENTS = 0xC0, 253


def frame(link: bytes, topology: int, token: int, number: int, size: int) -> bytes:
    """Returns a probe for the `sender`, with room for so many bytes of link states.

    `link` is the key of the row of INTERFACES by which it is to leave.
    """
    note = NOTE.pack(unicast=2, **layout.INTERFACE_KEY.unpack(link))[: h.ETHERTYPE_AT]
    length = h.IP4.size + _PROBE.size + size
    ip = struct.pack(
        ">HBBH4xBB10x", h.ETHERTYPE_IP4, 0x45, _NETWORK_CONTROL, length, 1, _FOR_EXPERIMENTS
    )
    probe = struct.pack(">3QH", topology, token, number, _QUESTION).ljust(_PROBE.size, b"\0")
    return note + ip + probe + bytes(size)


def sender() -> Builder:
    """Writes the program that user space runs on a `frame`. That then leaves like a fragment."""
    b, failed = Builder(), Label()
    device = b.lookup(layout.NICS, layout.TUNNEL_DEVICE, failed)
    b.call(Helper.CLONE_REDIRECT, CONTEXT, device.ifindex, TO_INGRESS)
    b.mark(failed)
    b.finish(0)
    return b


def echo() -> Builder:
    """Writes the stage that answers a probe, or records an answer."""
    b = StageBuilder()
    probe = b.read(_PROBE, _PROBE_AT, b.dropped)
    size = b.variable(U64, PACKET_LENGTH - _STATES_AT)
    with b.when(probe.kind == _ANSWER):
        answer = b.lookup(layout.ANSWERS, b.variable(U64, probe.token), b.dropped)
        b.goto(b.dropped, probe.number <= answer.number)
        with b.when(size != 0):
            b.emit(Read(answer.states, _STATES_AT, size, b.dropped))
        b.set(answer.number, probe.number)
        b.goto(b.dropped)
    b.goto(b.dropped, probe.kind != _QUESTION)
    with b.when(probe.topology != 0):
        advert = b.lookup(layout.ADVERTS, b.variable(U64, probe.topology), b.dropped)
        b.emit(Write(advert, _STATES_AT, size, b.dropped))
    b.set(probe.kind, _ANSWER)
    b.write(probe, _PROBE_AT, b.dropped)
    send(b, *find_interface(b, b.state.dispatch.interface, b.dropped), b.dropped)
    return b.end()
