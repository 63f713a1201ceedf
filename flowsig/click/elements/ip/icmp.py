"""Elements that make ICMP messages."""

from flowsig.click.context import ElementContext, folded, header_length, mend
from flowsig.click.element import Element, named
from flowsig.click.elements.ip import checksums, options
from flowsig.click.elements.ip.checks import ICMP_ERRORS, MAX_LISTED, write_with_checksum
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Write
from flowsig.compiler.ir.types import BE16, U8, U32, U64, Layout
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand, Place
from flowsig.pattern.names import ICMP, ICMP_TYPES
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

ECHO, ECHO_REPLY = 8, 0
UNREACHABLE, REDIRECT, EXPIRED, BAD_HEADER = 3, 5, 11, 12
_TOO_BIG = 4
_CODE_NAMES = {
    UNREACHABLE: "net host protocol port needfrag srcroutefail netunknown hostunknown isolated "
    "netprohibited hostprohibited tosnet toshost filterprohibited hostprecedence precedencecutoff",
    REDIRECT: "net host tosnet toshost",
    EXPIRED: "transit reassembly",
    BAD_HEADER: "erroratptr missingopt length",
}
CODES = {
    kind: {name: at for at, name in enumerate(each.split())} for kind, each in _CODE_NAMES.items()
}
_HEADERS = h.IP4.size + h.ICMP_HEADER.size
_ORDER = Layout(header=h.ICMP_HEADER, source=U32, mtu=U32, fixes=U32, element=U32)


def quote_only(ctx: ElementContext, headroom: int, most: Operand) -> None:
    """Keeps at most `most` bytes from the IP header on, with space for headers before them."""
    ctx.view = ctx.view._replace(start=ctx.network)
    ctx.make_bare_ip()
    with ctx.b.when(ctx.length > most) as kept:
        # The kernel will not cut into a checksum that is still to be finished.
        ctx.b.set_length(most + ctx.start, kept)
    ctx.push(headroom)
    ctx.mark_network(0)


def sum_as_sent(ctx: ElementContext, at: Operand, transport_at: Place, protocol: Place) -> Place:
    """Sums from `at` to the end, as it will be once a NIC has finished the quoted checksum."""
    b, total = ctx.b, ctx.b.variable()
    with b.block() as done:
        for number, field in checksums.CHECKSUM_AT.items():
            with b.when(protocol == number) as finished:
                b.goto(finished, checksums.is_unfinished(ctx, transport_at + field) == 0)
                before = b.sum(at, transport_at - at, ctx.malformed)
                b.set(total, folded(b, (ctx.read(BE16, transport_at + field) ^ 0xFFFF) + before))
                b.goto(done)
        b.set(total, b.sum(at, PACKET_LENGTH - at, ctx.malformed))
    return total


class ICMPError(Element):
    """Turns a packet into an ICMP error about it, where RFC 1812 allows one."""

    positional = "SRC TYPE CODE BADADDRS"
    keywords = "MTU PMTU SET_FIX_ANNO"
    reads_cast = True

    def configure(self, args: a.Arguments) -> None:
        self.source = args.need("SRC", self.names.ip)
        self.type = args.need("TYPE", named(ICMP_TYPES))
        if self.type not in ICMP_ERRORS:
            raise PmError(f"ICMP type {self.type} is not an error")
        self.code = args.get("CODE", named(CODES.get(self.type, {})), 0)
        self.bad = [*args.get("BADADDRS", self.names.ips, []), 2**32 - 1]
        if len(self.bad) > MAX_LISTED:
            raise PmError(f"BADADDRS lists more than {MAX_LISTED} addresses")
        self.mtu = args.get("MTU", a.integer(_HEADERS + options.MAX_BYTES, 0xFFFF), 576)
        self.path_mtu = args.get("PMTU", a.integer(0, 0xFFFF), 0)
        self.fixes = args.get("SET_FIX_ANNO", a.boolean, True)

    def link(self) -> None:
        self._all = [each for each in self.router.elements.values() if isinstance(each, ICMPError)]

    def push(self, ctx: ElementContext, port: int) -> None:
        ctx.cut()
        ctx.leave_xdp()
        b, ip, order = ctx.b, ctx.ip(), _order(ctx)
        ctx.send(-1, ip.destination.among(*self.bad) | ip.source.among(*self.bad))
        b.fill(order, source=self.source, mtu=self.mtu, fixes=int(self.fixes), element=self.index)
        b.fill(order.header, type=self.type, code=self.code, checksum=0, rest=self._detail(ctx))
        # A router has four for each interface, so they share their code.
        first = self._all[0]
        b.go(ctx.step(first._screen, of=first))

    def _detail(self, ctx: ElementContext) -> Operand:
        if self.type == REDIRECT:
            return ctx.destination
        if (self.type, self.code) == (BAD_HEADER, 0):
            return ctx.annotation("ICMP_PARAMPROB") << 24
        return self.path_mtu if (self.type, self.code) == (UNREACHABLE, _TOO_BIG) else 0

    def _screen(self, ctx: ElementContext) -> None:
        b, ip = ctx.b, ctx.ip()
        ctx.send(-1, (ctx.annotations.is_to_group != 0) | (ip.fragment & h.FRAGMENT_OFFSET != 0))
        ctx.send(-1, (ip.destination >> 28 == 0xE) | (header_length(ip) < h.IP4.size))
        ctx.send(-1, (ip.source >> 28 >= 0xE) | (ip.source >> 24).among(0, 127))
        with b.when(ip.protocol == ICMP):
            ctx.send(-1, ctx.read(U8, ctx.transport_at(ip)).among(*ICMP_ERRORS))
        with b.when(header_length(ip) > h.IP4.size), b.when(_reverse_route(ctx, ip) != 0):
            ctx.send(-1, _order(ctx).header.type == REDIRECT)
            b.go(ctx.step(self._answer, True))
        b.go(ctx.step(self._answer, False))

    def _answer(self, ctx: ElementContext, has_route: bool) -> None:
        b, old, route, order = ctx.b, ctx.ip(), options.state(ctx), _order(ctx)
        quote_only(ctx, _HEADERS + options.MAX_BYTES * has_route, order.mtu - _HEADERS)
        at = b.variable(U64, ctx.start + h.IP4.size)
        if has_route:
            b.emit(Write(route.new, at, route.made, ctx.malformed))
            b.set(at, at + route.made)
            quoted = ctx.start + _HEADERS + options.MAX_BYTES
            ctx.move_down(at + h.ICMP_HEADER.size, quoted, PACKET_LENGTH - quoted)
            end = b.variable(U64, PACKET_LENGTH + route.made - options.MAX_BYTES)
            b.limit(end, order.mtu + ctx.start)
            b.set_length(end, ctx.malformed)
        ctx.write(order.header, at)
        inner = b.variable(U64, header_length(old) + at + h.ICMP_HEADER.size)
        b.set(order.header.checksum, sum_as_sent(ctx, at, inner, old.protocol) ^ 0xFFFF)
        ctx.write(order.header, at)
        number = ctx.next_number()
        ip = b.record(h.IP4, version_and_words=(at - ctx.start) // 4 | 0x40, length=ctx.length)
        b.fill(ip, id=number + 1, ttl=200, protocol=ICMP)
        b.fill(ip, source=order.source, destination=old.source)
        write_with_checksum(ctx, ip)
        b.clear(ctx.annotations.user)
        b.set(ctx.destination, old.source)
        b.set(ctx.annotation("FIX_IP_SRC"), order.fixes)
        b.set(ctx.annotations.timestamp, ctx.pm.now())
        for each in self._all:
            b.go(ctx.entry(*each.targets[0]), order.element == each.index)
        ctx.send(-1)


def _order(ctx: ElementContext) -> Place:
    return ctx.pm.scratch.view(_ORDER, ctx.pm.scratch.type_.size - _ORDER.size)


def _reverse_route(ctx: ElementContext, ip: Place) -> Place:
    """Builds the reverse of the packet's source route, and gives its length."""
    b, header = ctx.b, _order(ctx).header
    with options.walk(ctx, ip) as (now, stop):
        pointer, blamed = b.variable(U64, now.old[now.at + 2]), header.rest >> 24
        is_route = now.kind.among(options.LOOSE_ROUTE, options.STRICT_ROUTE)
        with b.when(is_route & (pointer >= 4) & (pointer & 3 == 0) & (pointer <= now.length + 1)):
            b.goto(stop, (header.type == BAD_HEADER) & (blamed >= now.at) & (blamed < now.next))
            b.set(now.new[0], now.kind)
            b.set(now.new[1], pointer - 1)
            b.set(now.new[2], 4)
            with b.iterate(pointer - 4, options.MAX_BYTES) as (index, _):
                source = b.variable(U64, now.at + pointer - 5 - (index & ~3) + (index & 3))
                b.set(now.new[index + 3], now.old[source])
            b.set(now.made, pointer)
            b.goto(stop)
    return now.made


class ICMPPingResponder(Element):
    """Answers echo requests; other packets go to output 1."""

    ports = "1/1-2"

    def act(self, ctx: ElementContext) -> None:
        b, ip = ctx.b, ctx.ip()
        at = b.variable(U64, ctx.transport_at(ip))
        echo = ctx.read(h.ICMP_HEADER, at, ctx.output(1))
        ctx.send(1, (ip.protocol != ICMP) | (echo.type != ECHO))
        with ctx.changing(ip):
            b.swap(ip.source, ip.destination)
            b.fill(ip, fragment=0, ttl=255)
        mend(b, echo.checksum, echo.view(BE16), 0)
        b.fill(echo, type=ECHO_REPLY, code=0)
        write_echo(ctx, echo, at)
        b.set(ctx.destination, ip.destination)
        b.set(ctx.annotation("PAINT"), 0)
        b.set(ctx.annotations.timestamp, ctx.pm.now())


def write_echo(ctx: ElementContext, echo: Place, at: Place) -> None:
    """Writes the header. 0xffff replaces the checksum 0, which is wrong for a message of zeros."""
    with ctx.b.when(echo.checksum == 0):
        ctx.b.set(echo.checksum, 0xFFFF)
    ctx.write(echo, at, balanced=True)
