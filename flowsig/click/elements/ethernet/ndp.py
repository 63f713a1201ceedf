"""The elements that ask and answer IPv6 neighbour discovery."""

from ipaddress import ip_address

from flowsig.click.context import ETHERNET, MAC, ElementContext, constant, folded
from flowsig.click.elements.ethernet.neighbours import Querier, Responder
from flowsig.click.elements.ip import checksums
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, U8, Array, Layout
from flowsig.compiler.ir.values import Place
from flowsig.pattern.names import ICMP6
from flowsig.pm import arguments as a

_DISCOVERY = Layout(ip=h.IP6, icmp=h.ICMP_HEADER, target=h.ADDRESS6, option=BE16, address=MAC)
_SOLICITATION, _ADVERTISEMENT = 135, 136
_FROM_ROUTER_ON_REQUEST = 0xC0000000
_SOLICITED_NODES = ip_address("ff02::1:ff00:0").packed


def _read_discovery(ctx: ElementContext, kind: int, other: Label) -> tuple[Place, Place]:
    header = ctx.read(ETHERNET, ctx.start, other)
    message = ctx.read(_DISCOVERY, ctx.start + h.ETHERNET_SIZE, other)
    ctx.b.goto(other, (header.type != h.ETHERTYPE_IP6) | (message.ip.next_header != ICMP6))
    ctx.b.goto(other, (message.icmp.type != kind) | (message.icmp.code != 0))
    ctx.b.goto(other, message.ip.hop_limit != 255)
    return header, message


def _send_discovery(ctx: ElementContext, header: Place, message: Place, port: int) -> None:
    b, length = ctx.b, _DISCOVERY.size - h.IP6.size
    b.set(header.type, h.ETHERTYPE_IP6)
    b.fill(message.ip, version_class_label=6 << 28, payload_length=length)
    b.fill(message.ip, next_header=ICMP6, hop_limit=255)
    b.set(message.icmp.checksum, 0)
    total = b.sum_of(message.view(Array(U8, length), h.IP6.size))
    total = folded(b, total + checksums.pseudo_sum(ctx, message.ip, length))
    b.set(message.icmp.checksum, total ^ 0xFFFF)
    ctx.replace(h.ETHERNET_SIZE + _DISCOVERY.size)
    ctx.write(header, 0)
    ctx.write(message, h.ETHERNET_SIZE)
    ctx.send(port)


class IP6NDAdvertiser(Responder):
    """Answers neighbour solicitations for `PREFIX... ETHERNET`."""

    family = 6

    def push(self, ctx: ElementContext, port: int) -> None:
        b, other = ctx.b, ctx.output(1)
        header, message = _read_discovery(ctx, _SOLICITATION, other)
        with b.block():
            length = message.ip.payload_length
            total = b.sum(ctx.start + h.ETHERNET_SIZE + h.IP6.size, length, other)
            pseudo = checksums.pseudo_sum(ctx, message.ip, length)
            b.goto(other, folded(b, total + pseudo) != 0xFFFF)
        own = self.prefixes.find(b, message.target, other)
        b.fill(header, destination=header.source, source=own)
        b.fill(message.ip, destination=message.ip.source, source=message.target)
        b.fill(message.icmp, type=_ADVERTISEMENT, rest=_FROM_ROUTER_ON_REQUEST)
        b.fill(message, option=0x0201, address=own)
        _send_discovery(ctx, header, message, 0)


class IP6NDSolicitor(Querier):
    """Like ARPQuerier, for IPv6. Input 1 takes neighbour advertisements."""

    ethertype = h.ETHERTYPE_IP6

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.ip = args.need("IP", self.names.ip6)

    def wanted(self, ctx: ElementContext) -> Place:
        return ctx.destination6

    def address_of_group(self, ctx: ElementContext, target: Place, found: Label) -> None:
        with ctx.b.when(ctx.destination6.view(U8) == 0xFF):
            _multicast(ctx, target, ctx.destination6)
            ctx.b.goto(found)

    def answer(self, ctx: ElementContext) -> tuple[Place, Place]:
        message = _read_discovery(ctx, _ADVERTISEMENT, ctx.output(-1))[1]
        return message.target, message.address

    def query(self, ctx: ElementContext) -> None:
        b = ctx.b
        header = constant(b, ETHERNET, bytes(6) + self.own)
        message = constant(b, _DISCOVERY, bytes(8) + self.ip + _SOLICITED_NODES)
        group = message.ip.destination
        b.set(group.low, group.low | ctx.destination6.low & 0xFFFFFF)
        _multicast(ctx, header.destination, group)
        b.set(message.icmp.type, _SOLICITATION)
        b.fill(message, target=ctx.destination6, option=0x0101, address=header.source)
        _send_discovery(ctx, header, message, len(self.targets) - 1)


def _multicast(ctx: ElementContext, target: Place, group: Place) -> None:
    ctx.b.set(target[0], 0x3333)
    ctx.b.set(target[1], group.low >> 16)
    ctx.b.set(target[2], group.low)
