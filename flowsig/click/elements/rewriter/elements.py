"""The rewriters: address translation for flows, addresses, echoes and ICMP errors."""

from flowsig.click.context import ElementContext, folded, header_length, mend
from flowsig.click.element import Element, annotation
from flowsig.click.elements.ip import checksums, icmp
from flowsig.click.elements.ip.checks import ICMP_ERRORS
from flowsig.click.elements.rewriter import tcp_seq
from flowsig.click.elements.rewriter.base import FOR_EVER, SPECIFICATIONS, Rewriter
from flowsig.click.elements.rewriter.mappings import FLOW, WORK
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, U8, U32, U64
from flowsig.compiler.ir.values import NEVER, PACKET_LENGTH, Operand, Place
from flowsig.pattern.names import ICMP, TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

_DONE, _DATA, _AGAIN = 1, 2, 4


def _set_addresses(ctx: ElementContext, ip: Place, to: Place, annotates: bool) -> None:
    with ctx.changing(ip):
        ctx.b.fill(ip, source=to.source, destination=to.destination)
    if annotates:
        ctx.b.set(ctx.destination, to.destination)


def _address_changes(ip: Place, to: Place) -> list[tuple[Place, Place, bool]]:
    return [(ip.source, to.source, True), (ip.destination, to.destination, True)]


def _ports(flow: Place) -> Place:
    return flow.view(U32, FLOW.offset("source_port"))


class IPRewriter(Rewriter):
    """Rewrites the addresses and ports of TCP and UDP flows, and of their replies."""

    keywords = (
        f"{Rewriter.keywords} TCP_TIMEOUT TCP_DONE_TIMEOUT TCP_NODATA_TIMEOUT UDP_TIMEOUT "
        "UDP_STREAMING_TIMEOUT STREAMING_TIMEOUT TCP_GUARANTEE UDP_GUARANTEE"
    )
    protocols: tuple[int, ...] = (TCP, UDP)
    shifts = False
    """An FTPPortMapper changes the lengths of its segments."""

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        default = self.default_timeout
        self._tcp = args.get("TCP_TIMEOUT", a.time, args.get("TIMEOUT", a.time, 86400 * a.SECOND))
        self._done = args.get("TCP_DONE_TIMEOUT", a.time, 240 * a.SECOND)
        self._opening = args.get("TCP_NODATA_TIMEOUT", a.time, default)
        is_udp = isinstance(self, UDPRewriter)
        self._udp = args.get("UDP_TIMEOUT", a.time, self.timeout if is_udp else default)
        streaming = args.get("STREAMING_TIMEOUT", a.time, self._udp)
        self._streaming = args.get("UDP_STREAMING_TIMEOUT", a.time, streaming)
        udp_guarantee = self.guarantee if is_udp else 5 * a.SECOND
        self._udp_guarantee = args.get("UDP_GUARANTEE", a.time, udp_guarantee)
        self.guarantee = args.get("TCP_GUARANTEE", a.time, self.guarantee)

    def read_flow(self, ctx: ElementContext, flow: Place, unfit: Label) -> None:
        b, ip = ctx.b, ctx.ip(unfit)
        b.goto(unfit, ~ip.protocol.among(*self.protocols) | (ip.fragment & h.FRAGMENT_OFFSET != 0))
        b.fill(flow, source=ip.source, destination=ip.destination, protocol=ip.protocol)
        b.set(_ports(flow), ctx.read(U64, ctx.transport_at(ip), unfit).view(U32))

    def lifetime(self, ctx: ElementContext, row: Place, partner: Place) -> tuple[Operand, Operand]:
        b, ip = ctx.b, ctx.ip()
        found, guarantee = b.variable(U64, self._udp), b.variable(U64, self._udp_guarantee)
        with b.block() as done:
            with b.when(NEVER if isinstance(self, UDPRewriter) else ip.protocol == TCP):
                b.set(found, self._opening)
                b.set(guarantee, self.guarantee)
                self._note_tcp(ctx, ip, row, partner, done)
                for flag, timeout in ((_DATA, self._tcp), (_DONE, self._done)):
                    with b.when(row.seen & partner.seen & flag != 0):
                        b.set(found, timeout)
                b.goto(done)
            b.set(row.seen, (row.seen & _DATA) * (_AGAIN // _DATA) | _DATA)
            is_mutual = row.seen & partner.seen & _DATA != 0
            with b.when(is_mutual & ((row.seen | partner.seen) & _AGAIN != 0)):
                b.set(found, self._streaming)
        return found, guarantee

    def outlives(self, ctx: ElementContext, flow: Place) -> Operand:
        found = ctx.b.variable(U64, FOR_EVER if self._udp_guarantee else self._udp)
        with ctx.b.when(NEVER if isinstance(self, UDPRewriter) else flow.protocol == TCP):
            ctx.b.set(found, FOR_EVER if self.guarantee else self._opening)
        return found

    def _note_tcp(
        self, ctx: ElementContext, ip: Place, row: Place, partner: Place, short: Label
    ) -> None:
        b, tcp = ctx.b, ctx.read(h.TCP_HEADER, ctx.transport_at(ip), short)
        if self.shifts:
            tcp_seq.age(b, row.shift, tcp.sequence)
        has_data = ip.length > (tcp.words >> 4) * 4 + header_length(ip)
        with b.when(has_data):
            b.set(row.seen, row.seen | _DATA)
        with b.when(has_data | (tcp.flags & h.TCP_SYN != 0)):
            b.set(row.seen, row.seen & ~_DONE)
        with b.when(tcp.flags & (h.TCP_FIN | h.TCP_RST) != 0):
            b.set(row.seen, row.seen | _DONE)
        with b.when(tcp.flags & h.TCP_RST != 0):
            b.set(partner.seen, partner.seen | _DONE)

    def apply(self, ctx: ElementContext, work: Place) -> None:
        ip, to = ctx.ip(), work.mapping.to
        ports = (_ports(work.flow), _ports(to), False)
        checksums.adjust_transport(ctx, ip, *_address_changes(ip, to), ports)
        ctx.write(_ports(to), ctx.transport_at(ip), balanced=True)
        _set_addresses(ctx, ip, to, self.annotates)
        if self.shifts:
            with ctx.b.when(ip.protocol == TCP) as done:
                tcp_seq.shift(ctx, ip, work.mapping.shift, work.back, done)


class TCPRewriter(IPRewriter):
    """Like IPRewriter, for TCP alone."""

    protocols = (TCP,)


class UDPRewriter(IPRewriter):
    """Like IPRewriter, with UDP's time-outs for all flows."""


class IPAddrPairRewriter(Rewriter):
    """Rewrites the addresses of all packets between two hosts."""

    default_timeout = 7200 * a.SECOND

    def read_flow(self, ctx: ElementContext, flow: Place, unfit: Label) -> None:
        ip = ctx.ip(unfit)
        ctx.b.fill(flow, source=ip.source, destination=ip.destination)

    def apply(self, ctx: ElementContext, work: Place) -> None:
        ip, to = ctx.ip(), work.mapping.to
        checksums.adjust_transport(ctx, ip, *_address_changes(ip, to))
        _set_addresses(ctx, ip, to, self.annotates)


class IPAddrRewriter(IPAddrPairRewriter):
    """Rewrites a host's address as the source of packets, and back as their destination."""

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        if any(each.pattern.destination for each in self.recipes):
            raise PmError("its patterns keep the destination: write '-' for it")

    def read_flow(self, ctx: ElementContext, flow: Place, unfit: Label) -> None:
        ctx.b.set(flow.source, ctx.ip(unfit).source)

    def other_flow(self, ctx: ElementContext, flow: Place) -> Place:
        return ctx.b.record(FLOW, destination=ctx.ip().destination, owner=self.owner)

    def apply(self, ctx: ElementContext, work: Place) -> None:
        b, ip, to = ctx.b, ctx.ip(), work.mapping.to
        with b.when(work.mapping.is_reply == 0):
            b.set(to.destination, ip.destination)
        with b.when(work.mapping.is_reply != 0):
            b.set(to.source, ip.source)
        super().apply(ctx, work)


class ICMPPingRewriter(Rewriter):
    """Rewrites the addresses and identifiers of echo requests, and of their replies."""

    is_echo = True

    def configure(self, args: a.Arguments) -> None:
        first = args.rest[0] if args.rest else ""
        if len(args.rest) == 2 and self.inputs == 1 and first.split()[0] not in SPECIFICATIONS:
            # The form that Click had at first: a source and a destination.
            args.rest = [f"pattern {' '.join(args.rest)} 0-65535 0 {min(len(self.targets) - 1, 1)}"]
        super().configure(args)

    def read_flow(self, ctx: ElementContext, flow: Place, unfit: Label) -> None:
        b, ip = ctx.b, ctx.ip(unfit)
        echo = ctx.read(h.ICMP_HEADER, ctx.transport_at(ip), unfit)
        b.goto(unfit, (ip.protocol != ICMP) | (ip.fragment & h.FRAGMENT_OFFSET != 0))
        b.goto(unfit, ~echo.type.among(icmp.ECHO, icmp.ECHO_REPLY))
        b.fill(flow, source=ip.source, destination=ip.destination, protocol=ICMP)
        b.set(flow.source_port, echo.rest >> 16)
        with b.when(echo.type == icmp.ECHO_REPLY):
            b.fill(flow, destination_port=flow.source_port, source_port=0, direction=1)

    def apply(self, ctx: ElementContext, work: Place) -> None:
        b, ip, to = ctx.b, ctx.ip(), work.mapping.to
        at = b.variable(U64, ctx.transport_at(ip))
        echo, new = ctx.read(h.ICMP_HEADER, at), b.variable(U64, to.source_port)
        with b.when(to.direction != 0):
            b.set(new, to.destination_port)
        mend(b, echo.checksum, echo.rest.view(BE16), new)
        b.set(echo.rest.view(BE16), new)
        icmp.write_echo(ctx, echo, at)
        _set_addresses(ctx, ip, to, self.annotates)


class ICMPRewriter(Element):
    """Rewrites ICMP errors about the flows of those rewriters; others go to output 1."""

    ports = "1/1-"
    positional = "MAPS"
    keywords = "DST_ANNO REPLY_ANNO"
    rank = 3

    def configure(self, args: a.Arguments) -> None:
        self.annotates = args.get("DST_ANNO", a.boolean, True)
        self.kept_at = args.get("REPLY_ANNO", annotation(1), None)
        self.maps: list[tuple[Rewriter, int | None]] = []
        for name, _, offset in (each.partition(":") for each in args.need("MAPS", a.words)):
            rewriter = self.other(Rewriter, "a rewriter")(name)
            if isinstance(rewriter, IPAddrPairRewriter):
                raise PmError(f"the flows of an {rewriter.node.kind} are not supported in MAPS")
            first = self.output_number(offset) if offset else None
            if first is not None:
                self.output_number(str(first + len(rewriter.targets) - 1))
            self.maps.append((rewriter, first))
        if not 1 <= len(self.maps) <= 16:
            raise PmError("MAPS names 1 to 16 rewriters")

    def push(self, ctx: ElementContext, port: int) -> None:
        b, ip, unmapped = ctx.b, ctx.ip(), ctx.output(1, "unresolved")
        work = ctx.pm.scratch.view(WORK)
        ctx.send(-1, ip.protocol != ICMP)
        at = b.variable(U64, ctx.transport_at(ip))
        b.go(unmapped, ~ctx.read(U8, at, unmapped).among(*ICMP_ERRORS))
        inner = ctx.read(h.IP4, at + h.ICMP_HEADER.size, unmapped)
        b.go(unmapped, (inner.version_and_words < 0x45) | (inner.version_and_words > 0x4F))
        b.go(unmapped, inner.fragment & h.FRAGMENT_OFFSET != 0)
        start = ctx.read(h.ICMP_HEADER, header_length(inner) + at + h.ICMP_HEADER.size, unmapped)
        flow, ports = work.flow, start.view(h.PORTS)
        b.fill(flow, source=inner.destination, destination=inner.source, protocol=inner.protocol)
        b.fill(flow, source_port=ports.destination, destination_port=ports.source, direction=0)
        with b.when(inner.protocol == ICMP):
            b.go(unmapped, start.type != icmp.ECHO)
            b.fill(flow, source_port=0, destination_port=start.rest >> 16, direction=1)
        now = ctx.pm.now()
        for rewriter, first in self.maps:
            b.set(flow.owner, rewriter.owner)
            with rewriter.mappings.found(b, flow, now) as (row, _):
                b.set(work.mapping, row)
                b.set(work.mapping.output, 0 if first is None else row.output + first)
                b.go(ctx.step(self._rewrite))
        b.go(unmapped)

    def _rewrite(self, ctx: ElementContext) -> None:
        b, ip, work = ctx.b, ctx.ip(), ctx.pm.scratch.view(WORK)
        to, at = work.mapping.to, b.variable(U64, ctx.transport_at(ip))
        with b.when(ip.destination == work.flow.destination):
            with ctx.changing(ip):
                b.set(ip.destination, to.destination)
            if self.annotates:
                b.set(ctx.destination, to.destination)
        if self.kept_at is not None:
            with b.when(work.mapping.is_reply != 0):
                b.set(ctx.annotation(self.kept_at), work.mapping.kept)
        inner = ctx.read(h.IP4, at + h.ICMP_HEADER.size)
        old = folded(b, b.sum_of(inner.source) + b.sum_of(inner.destination))
        b.fill(inner, source=to.destination, destination=to.source)
        new = folded(b, b.sum_of(inner.source) + b.sum_of(inner.destination))
        mend(b, inner.checksum, old, new)
        ctx.write(inner, at + h.ICMP_HEADER.size, balanced=True)
        inner_at = b.variable(U64, header_length(inner) + at + h.ICMP_HEADER.size)
        with b.block() as done:
            with b.when(inner.protocol == ICMP):
                echo = ctx.read(h.ICMP_HEADER, inner_at)
                mend(b, echo.checksum, echo.rest.view(BE16), to.destination_port)
                b.set(echo.rest.view(BE16), to.destination_port)
                ctx.write(echo, inner_at, balanced=True)
                b.goto(done)
            self._rewrite_ports(ctx, inner, inner_at, (old, new))
        checksums.set_checksum(ctx, at, PACKET_LENGTH - at, h.ICMP_HEADER.offset("checksum"), None)
        ctx.send_by(work.mapping.output)

    def _rewrite_ports(
        self, ctx: ElementContext, inner: Place, at: Place, sums: tuple[Place, Place]
    ) -> None:
        b, to = ctx.b, ctx.pm.scratch.view(WORK).mapping.to
        ports = ctx.read(h.PORTS, at)
        old = folded(b, sums[0] + ports.source + ports.destination)
        b.fill(ports, source=to.destination_port, destination=to.source_port)
        new = folded(b, sums[1] + ports.source + ports.destination)
        ctx.write(ports, at)
        for protocol, field in checksums.CHECKSUM_AT.items():
            with b.when(inner.protocol == protocol) as done:
                checksum = ctx.read(BE16, at + field, done)
                b.goto(done, (checksum == 0) & (inner.protocol == UDP))
                mend(b, checksum, old, new)
                ctx.write(checksum, at + field)
