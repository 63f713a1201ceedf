"""Elements that check headers, and set checksums."""

from flowsig.click.context import ElementContext, folded, header_length
from flowsig.click.element import Element, size
from flowsig.click.elements.ip import checksums as sums
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import PACKET_LENGTH, Place
from flowsig.pattern.names import ICMP, TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

ICMP_ERRORS = (3, 4, 5, 11, 12)
MAX_LISTED = 256
_NOBODY = [0, 2**32 - 1]
_ICMP_LENGTHS = {13: 20, 14: 20, 15: 8, 16: 8}


class Check(Element, abstract=True):
    """The base of the elements that send a packet with a bad header to output 1."""

    ports = "1/1-2"
    ignored = "VERBOSE DETAILS"
    counted = ("drops",)

    def push(self, ctx: ElementContext, port: int) -> None:
        view = ctx.view
        with ctx.b.block() as bad:
            self.check(ctx, bad)
            ctx.send(0)
        ctx.view = view
        ctx.count(drops=ctx.segments)
        ctx.b.go(ctx.output(1, "malformed"))

    def check(self, ctx: ElementContext, bad: Label) -> None:
        raise NotImplementedError


def trim(ctx: ElementContext, end: Place) -> None:
    """Cuts off what pads the frame. An IP header lies before `end`, so a frame remains."""
    with ctx.b.when(end < PACKET_LENGTH):
        ctx.b.set_length(end, ctx.malformed)


class CheckIPHeader(Check):
    """Checks and marks the IPv4 header at OFFSET, and sets the destination annotation."""

    keywords = "OFFSET INTERFACES BADSRC GOODDST CHECKSUM"
    takes_rest = True
    sums_by_default = True

    def configure(self, args: a.Arguments) -> None:
        self.offset = args.get("OFFSET", size, 0)
        self.sums = args.get("CHECKSUM", a.boolean, self.sums_by_default)
        self.bad_sources = args.get("BADSRC", self.names.ips, [])
        self.good_destinations = args.get("GOODDST", self.names.ips, [])
        if "INTERFACES" in args:
            interfaces = [self.names.interface(each) for each in args.need("INTERFACES", a.words)]
            self.bad_sources += [broadcast for _, broadcast in interfaces] + _NOBODY
            self.good_destinations += [address for address, _ in interfaces]
        for each in args.rest:
            if each.isdigit():
                self.offset = size(each)
            elif each[0].isupper() and " " in each:
                a.Arguments(each, "", f"{self.keywords} {self.ignored}")
            else:
                self.bad_sources += self.names.ips(each) + _NOBODY
        if len(self.bad_sources) + len(self.good_destinations) > MAX_LISTED:
            raise PmError(f"it lists more than {MAX_LISTED} addresses; an IPFilter takes more")

    def check(self, ctx: ElementContext, bad: Label) -> None:
        b = ctx.b
        ctx.mark_network(self.offset)
        ip = ctx.ip(bad)
        b.goto(bad, (ip.version_and_words < 0x45) | (ip.version_and_words > 0x4F))
        end = b.variable(U64, ip.length + ctx.network)
        b.goto(bad, (end > PACKET_LENGTH) | (ip.length < header_length(ip)))
        if self.sums:
            b.goto(bad, header_sum(ctx, ip) != 0xFFFF)
        is_spared = ip.destination.among(*self.good_destinations)
        b.goto(bad, ip.source.among(*self.bad_sources) & ~is_spared)
        b.set(ctx.destination, ip.destination)
        trim(ctx, end)


class CheckIPHeader2(CheckIPHeader):
    """Like CheckIPHeader, but does not check the checksum."""

    sums_by_default = False


def header_sum(ctx: ElementContext, ip: Place) -> Place:
    """Returns the Internet sum of that header, and of the options that follow it in the packet."""
    b = ctx.b
    total = b.sum_of(ip)
    with b.when(header_length(ip) > h.IP4.size):
        options = b.sum(ctx.network + h.IP4.size, header_length(ip) - h.IP4.size, ctx.malformed)
        b.set(total, folded(b, total + options))
    return total


def write_with_checksum(ctx: ElementContext, ip: Place) -> None:
    ctx.b.set(ip.checksum, 0)
    ctx.b.set(ip.checksum, header_sum(ctx, ip) ^ 0xFFFF)
    ctx.write(ip, ctx.network)


def _segment(ctx: ElementContext, ip: Place, least: int, bad: Label) -> tuple[Place, Place]:
    """Returns where the IP packet's payload starts, and its length."""
    b = ctx.b
    b.goto(bad, (ip.length < header_length(ip) + least) | (ip.length + ctx.network > PACKET_LENGTH))
    return b.variable(U64, ctx.transport_at(ip)), b.variable(U64, ip.length - header_length(ip))


def _check_sum(
    ctx: ElementContext, ip: Place, at: Place, length: Place, protocol: int, bad: Label
) -> None:
    b = ctx.b
    with b.when(sums.is_unfinished(ctx, at + sums.CHECKSUM_AT[protocol]) == 0):
        total = b.sum(at, length, bad) + sums.routed_pseudo_sum(ctx, ip, length)
        b.goto(bad, folded(b, total) != 0xFFFF)


class CheckTCPHeader(Check):
    """Checks the lengths and the checksum of TCP in IPv4."""

    def check(self, ctx: ElementContext, bad: Label) -> None:
        b, ip = ctx.b, ctx.ip(bad)
        b.goto(bad, ip.protocol != TCP)
        at, length = _segment(ctx, ip, h.TCP_HEADER.size, bad)
        stated = (ctx.read(h.TCP_HEADER, at, bad).words >> 4) * 4
        b.goto(bad, (stated < h.TCP_HEADER.size) | (stated > length))
        _check_sum(ctx, ip, at, length, TCP, bad)


class CheckUDPHeader(Check):
    """Checks the length and the checksum of UDP in IPv4."""

    def check(self, ctx: ElementContext, bad: Label) -> None:
        b, ip = ctx.b, ctx.ip(bad)
        at = b.variable(U64, ctx.transport_at(ip))
        udp = ctx.read(sums.UDP_HEADER, at, bad)
        b.goto(bad, (ip.protocol != UDP) | (udp.length < sums.UDP_HEADER.size))
        b.goto(bad, at + udp.length > PACKET_LENGTH)
        with b.when(udp.checksum != 0):
            _check_sum(ctx, ip, at, udp.length, UDP, bad)


class CheckICMPHeader(Check):
    """Checks the length and the checksum of ICMP."""

    def check(self, ctx: ElementContext, bad: Label) -> None:
        b, ip = ctx.b, ctx.ip(bad)
        at = b.variable(U64, ctx.transport_at(ip))
        kind, length = ctx.read(h.ICMP_HEADER, at, bad).type, PACKET_LENGTH - at
        b.goto(bad, (ip.protocol != ICMP) | (kind.among(*ICMP_ERRORS) & (length < 36)))
        for number, exact in _ICMP_LENGTHS.items():
            b.goto(bad, (kind == number) & (length != exact))
        b.goto(bad, b.sum(at, length, bad) != 0xFFFF)


class SetIPChecksum(Element):
    """Sets the IPv4 header's checksum."""

    def act(self, ctx: ElementContext) -> None:
        if ctx.view.network is None:
            ctx.mark_network(0)
        ip = ctx.ip()
        ctx.b.goto(ctx.malformed, header_length(ip) < h.IP4.size)
        write_with_checksum(ctx, ip)


class SetTCPChecksum(Element):
    """Sets the checksum of TCP in IPv4."""

    def act(self, ctx: ElementContext) -> None:
        ip = ctx.ip()
        at, length = _segment(ctx, ip, h.TCP_HEADER.size, ctx.malformed)
        pseudo = sums.routed_pseudo_sum(ctx, ip, length)
        sums.set_checksum(ctx, at, length, sums.CHECKSUM_AT[TCP], pseudo)


class SetUDPChecksum(Element):
    """Sets the checksum of UDP in IPv4. Fragments and short packets go to output 1."""

    ports = "1/1-2"

    def act(self, ctx: ElementContext) -> None:
        b, ip, bad = ctx.b, ctx.ip(), ctx.output(1, "malformed")
        at = b.variable(U64, ctx.transport_at(ip))
        length = ctx.read(sums.UDP_HEADER, at, bad).length
        b.goto(bad, ip.fragment & (h.MORE_FRAGMENTS | h.FRAGMENT_OFFSET) != 0)
        b.goto(bad, at + length > PACKET_LENGTH)
        pseudo = sums.routed_pseudo_sum(ctx, ip, length)
        sums.set_checksum(ctx, at, length, sums.CHECKSUM_AT[UDP], pseudo, is_udp=True)
