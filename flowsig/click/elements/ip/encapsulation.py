"""Elements that put a packet into a new IPv4 or IPv6 packet."""

from functools import partial

from flowsig.click.context import ElementContext, constant
from flowsig.click.element import Element, Rewrite, byte, named, only
from flowsig.click.elements.ip import checksums as sums
from flowsig.click.elements.ip import icmp
from flowsig.compiler import headers as h
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import SEGMENT_SIZE, Place
from flowsig.pattern import names
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

_protocol = named({name: each[0] for name, each in names.PROTOCOLS.items() if len(each) == 1})
_FROM_ANNOTATION = "DST_ANNO"
_HOPS = 250


class _Encap(Element):
    family = 4
    protocol = 0
    inner_size = 0
    """The size of the header that it puts between the IP header and the packet."""
    tos, hops, fragment = 0, _HOPS, 0

    def configure(self, args: a.Arguments) -> None:
        address = partial(self.names.packed, family=self.family)

        self.source, self.destination = args.need("SRC", address), None
        if args.need("DST", str) != _FROM_ANNOTATION:
            self.destination = args.need("DST", address)
        source, destination = (
            only(int.from_bytes(each)) if each else None for each in (self.source, self.destination)
        )
        self.rewrites = (Rewrite(source, destination, self.family, is_new_packet=True),)

    def act(self, ctx: ElementContext) -> None:
        b, kind = ctx.b, h.IP4 if self.family == 4 else h.IP6
        # Afterwards the kernel could no longer cut a packet that stands for several.
        ctx.cut()
        b.go(ctx.program.dropping("too-big"), (SEGMENT_SIZE != 0) | (ctx.length > 0xFFFF - 48))
        ctx.push(kind.size + self.inner_size)
        ctx.mark_network(0)
        number, addresses = ctx.next_number(), self.source + (self.destination or b"")
        ip = constant(b, kind, bytes(kind.offset("source")) + addresses)
        annotation = ctx.destination if self.family == 4 else ctx.destination6
        b.set(*((annotation, ip.destination) if self.destination else (ip.destination, annotation)))
        if self.family == 4:
            b.fill(ip, version_and_words=0x45, tos=self.tos, length=ctx.length, id=number)
            b.fill(ip, fragment=self.fragment, ttl=self.hops, protocol=self.protocol)
            b.set(ip.checksum, b.sum_of(ip) ^ 0xFFFF)
        else:
            b.fill(ip, version_class_label=6 << 28 | self.tos << 20, hop_limit=self.hops)
            b.fill(ip, payload_length=ctx.length - kind.size, next_header=self.protocol)
        ctx.write(ip, ctx.start)
        self.inner(ctx, ip, ctx.start + kind.size, b.variable(U64, ctx.length - kind.size), number)

    def inner(self, ctx: ElementContext, ip: Place, at: int, length: Place, number: Place) -> None:
        """Writes the header that follows. `number` counts the packets."""


class IPEncap(_Encap):
    """Adds an IPv4 header. DST may be `DST_ANNO`."""

    positional = "PROTO SRC DST"
    keywords = "TOS TTL DSCP ECT CE DF"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        if "TOS" in args and any(each in args for each in ("DSCP", "ECT", "CE")):
            raise PmError("TOS does not go with DSCP, ECT or CE")
        ect = args.get("ECT", lambda text: 2 if text == "2" else int(a.boolean(text)), 0)
        bits = args.get("DSCP", a.integer(0, 63), 0) << 2 | 3 * args.get("CE", a.boolean, False)
        self.tos = args.get("TOS", byte, bits | ect)
        self.protocol, self.hops = args.need("PROTO", _protocol), args.get("TTL", byte, _HOPS)
        self.fragment = h.DONT_FRAGMENT * args.get("DF", a.boolean, False)


class IP6Encap(_Encap):
    """Adds an IPv6 header. DST may be `DST_ANNO`."""

    positional = "PROTO SRC DST"
    keywords = "HLIM CLASS"
    family = 6

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.protocol, self.hops = args.need("PROTO", _protocol), args.get("HLIM", byte, _HOPS)
        self.tos = args.get("CLASS", byte, 0)


class UDPIPEncap(_Encap):
    """Adds UDP and IPv4 headers."""

    positional = "SRC SPORT DST DPORT CHECKSUM"
    protocol = names.UDP
    inner_size = sums.UDP_HEADER.size

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.both = b"".join(
            args.need(each, self.names.port).to_bytes(2) for each in ("SPORT", "DPORT")
        )
        self.sums = args.get("CHECKSUM", a.boolean, True)

    def inner(self, ctx: ElementContext, ip: Place, at: int, length: Place, number: Place) -> None:
        udp = constant(ctx.b, sums.UDP_HEADER, self.both)
        ctx.b.set(udp.length, length)
        ctx.write(udp, at)
        if self.sums:
            pseudo = sums.pseudo_sum(ctx, ip, length)
            sums.set_checksum(ctx, at, length, sums.CHECKSUM_AT[names.UDP], pseudo, is_udp=True)


class UDPIP6Encap(UDPIPEncap):
    """Adds UDP and IPv6 headers."""

    positional = "SRC SPORT DST DPORT"
    family = 6
    hops = 255


class ICMPPingEncap(_Encap):
    """Adds the ICMP and IPv4 headers of an echo request."""

    positional = "SRC DST"
    keywords = "IDENTIFIER"
    protocol = names.ICMP
    inner_size = h.ICMP_HEADER.size
    hops = 255

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.identifier = args.get("IDENTIFIER", a.integer(0, 0xFFFF), 0)

    def inner(self, ctx: ElementContext, ip: Place, at: int, length: Place, number: Place) -> None:
        rest = number + 1 & 0xFFFF | self.identifier << 16
        with ctx.changing(ip):
            ctx.b.set(ip.id, number + 1)
        ctx.write(ctx.b.record(h.ICMP_HEADER, type=icmp.ECHO, rest=rest), at)
        sums.set_checksum(ctx, at, length, h.ICMP_HEADER.offset("checksum"), None)
