"""The elements that check, ask and answer ARP."""

from flowsig.click.context import ETHERNET, MAC, ElementContext, constant, equal, store
from flowsig.click.element import size
from flowsig.click.elements.ethernet.neighbours import Querier, Responder
from flowsig.click.elements.ip.checks import Check
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, BE32, U8, Array, Layout
from flowsig.compiler.ir.values import Place
from flowsig.pm import arguments as a

_IP = Array(BE16, 2)
ARP = Layout(
    ethernet=ETHERNET,
    kinds=Array(BE16, 2),
    sizes=BE16,
    operation=BE16,
    sender=MAC,
    sender_ip=_IP,
    target=MAC,
    target_ip=_IP,
)
_ETHERNET_AND_IP = bytes.fromhex("00010800")
_ARP_TEMPLATE = bytes(12) + h.ETHERTYPE_ARP.to_bytes(2) + _ETHERNET_AND_IP + b"\6\4" + bytes(22)
_REQUEST, _REPLY = 1, 2


def _read_arp(ctx: ElementContext, operation: int, other: Label) -> Place:
    arp = ctx.read(ARP, ctx.start, other)
    ctx.b.goto(other, (arp.ethernet.type != h.ETHERTYPE_ARP) | (arp.operation != operation))
    ctx.b.goto(other, ~equal(arp.kinds, _ETHERNET_AND_IP))
    return arp


class CheckARPHeader(Check):
    """Checks the lengths in the ARP header at OFFSET."""

    positional = "OFFSET"

    def configure(self, args: a.Arguments) -> None:
        self.offset = args.get("OFFSET", size, 0)

    def check(self, ctx: ElementContext, bad: Label) -> None:
        fixed = Layout(hardware=BE16, protocol=BE16, link_size=U8, ip_size=U8, operation=BE16)
        arp = ctx.read(fixed, ctx.start + self.offset, bad)
        ctx.b.goto(bad, ctx.length < (arp.link_size + arp.ip_size) * 2 + fixed.size + self.offset)
        ctx.b.goto(bad, (arp.hardware == 1) & (arp.link_size != MAC.size))
        ctx.b.goto(bad, (arp.protocol == h.ETHERTYPE_IP4) & (arp.ip_size != 4))
        ctx.b.goto(bad, (arp.protocol == h.ETHERTYPE_IP6) & (arp.ip_size != 16))
        ctx.mark_network(self.offset)


class ARPResponder(Responder):
    """Answers ARP requests for `PREFIX... ETHERNET`; other packets go to output 1."""

    def act(self, ctx: ElementContext) -> None:
        b, other = ctx.b, ctx.output(1)
        request = _read_arp(ctx, _REQUEST, other)
        wanted = b.variable(BE32, request.target_ip[0] << 16 | request.target_ip[1])
        own = self.prefixes.find(b, wanted, other)
        reply = constant(b, ARP, _ARP_TEMPLATE)
        b.fill(reply.ethernet, destination=request.sender, source=own)
        b.fill(reply, operation=_REPLY, sender=own, sender_ip=request.target_ip)
        b.fill(reply, target=request.sender, target_ip=request.sender_ip)
        ctx.replace(ARP.size)
        ctx.write(reply, 0)


class ARPQuerier(Querier):
    """Adds the Ethernet header for the destination annotation. Input 1 takes ARP replies."""

    keywords = "BROADCAST TIMEOUT POLL_TIMEOUT ENTRY_CAPACITY ENTRY_PACKET_CAPACITY"
    ignored = "CAPACITY CAPACITY_SLIM_FACTOR BROADCAST_POLL"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.ip, broadcast = args.need("IP", self.names.interface)
        self.broadcasts = {args.get("BROADCAST", self.names.ip, broadcast), 2**32 - 1} - {self.ip}

    def wanted(self, ctx: ElementContext) -> Place:
        return ctx.destination

    def address_of_group(self, ctx: ElementContext, target: Place, found: Label) -> None:
        b, wanted = ctx.b, ctx.destination
        b.go(ctx.step(self.give_up), wanted == 0)
        with b.when(wanted.among(*sorted(self.broadcasts))):
            store(b, target, b"\xff" * MAC.size)
            b.goto(found)
        with b.when(wanted >> 28 == 0xE):
            b.set(target[0], 0x0100)
            b.set(target[1], wanted >> 16 & 0x7F | 0x5E00)
            b.set(target[2], wanted)
            b.goto(found)

    def answer(self, ctx: ElementContext) -> tuple[Place, Place]:
        arp = _read_arp(ctx, _REPLY, ctx.output(-1))
        return ctx.b.variable(BE32, arp.sender_ip[0] << 16 | arp.sender_ip[1]), arp.sender

    def query(self, ctx: ElementContext) -> None:
        sender = _REQUEST.to_bytes(2) + self.own + self.ip.to_bytes(4)
        request = constant(ctx.b, ARP, b"\xff" * 6 + self.own + _ARP_TEMPLATE[12:20] + sender)
        ctx.b.set(request.target_ip, ctx.destination)
        ctx.replace(ARP.size)
        ctx.write(request, 0)
        ctx.send(len(self.targets) - 1)
