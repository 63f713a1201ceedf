"""The elements that add, change and remove Ethernet headers and VLAN tags."""

from flowsig.click import segments
from flowsig.click.context import ETHERNET, MAC, ElementContext, constant, equal, store
from flowsig.click.element import Element, size
from flowsig.compiler import headers as h
from flowsig.compiler.ir.types import BE16, U8, Layout
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pm import arguments as a

_TAGGED = Layout(destination=MAC, source=MAC, type=BE16, tag=BE16, inner_type=BE16)
_VLAN_ID = 0xFFF
_ethertype = a.integer(0, 0xFFFF)


def put_header(ctx: ElementContext, header: Place) -> None:
    ctx.unstrip(header.type_.size)
    ctx.write(header, ctx.start)


def _read_header(element: Element, args: a.Arguments) -> bytes:
    ethernet = element.names.ethernet
    addresses = args.need("DST", ethernet) + args.need("SRC", ethernet)
    return addresses + args.need("ETHERTYPE", _ethertype).to_bytes(2)


def _encapsulate(ctx: ElementContext, header: bytes) -> None:
    # The kernel cuts only what it finds right behind an Ethernet header for IP.
    is_for_ip = int.from_bytes(header[-2:]) in (h.ETHERTYPE_IP4, h.ETHERTYPE_IP6)
    if not is_for_ip or ctx.start < h.ETHERNET_SIZE:
        ctx.cut()
    put_header(ctx, constant(ctx.b, ETHERNET, header))


class EtherEncap(Element):
    """Adds an Ethernet header."""

    positional = "ETHERTYPE SRC DST"

    def configure(self, args: a.Arguments) -> None:
        self.header = _read_header(self, args)

    def act(self, ctx: ElementContext) -> None:
        _encapsulate(ctx, self.header)


class EnsureEther(Element):
    """Puts back the Ethernet header that an IP packet had, or else adds this one."""

    positional = "ETHERTYPE SRC DST"

    def configure(self, args: a.Arguments) -> None:
        usual = bytes([2] * 6 + [1] * 6) + h.ETHERTYPE_IP4.to_bytes(2)
        self.header = _read_header(self, args) if "ETHERTYPE" in args else usual

    def act(self, ctx: ElementContext) -> None:
        network = ctx.view.network
        if network is None or network < ctx.start:
            return
        if network >= h.ETHERNET_SIZE and network - ctx.start in (0, h.ETHERNET_SIZE):
            view, ctx.view = ctx.view, ctx.view._replace(start=network - h.ETHERNET_SIZE)
            ethertype = ctx.read(BE16, network - 2)
            ctx.send(0, ethertype.among(h.ETHERTYPE_IP4, h.ETHERTYPE_IP6))
            # As in Click, a frame that is not IP has no IP header, and so stays as it is.
            ctx.view = view
            if ctx.start < network:
                return
        ctx.strip(network - ctx.start)
        _encapsulate(ctx, self.header)


class EtherMirror(Element):
    """Swaps the Ethernet addresses."""

    def act(self, ctx: ElementContext) -> None:
        header = ctx.read(ETHERNET, ctx.start)
        ctx.b.swap(header.source, header.destination)
        ctx.write(header, ctx.start, balanced=True)


class EtherRewrite(Element):
    """Sets both Ethernet addresses."""

    positional = "SRC DST"

    def configure(self, args: a.Arguments) -> None:
        self.data = args.need("DST", self.names.ethernet) + args.need("SRC", self.names.ethernet)

    def act(self, ctx: ElementContext) -> None:
        header = ctx.read(ETHERNET, ctx.start)
        store(ctx.b, header, self.data)
        ctx.write(header, ctx.start)


class StoreEtherAddress(Element):
    """Writes an Ethernet address at OFFSET, or at `src` or `dst`. Short packets go to output 1."""

    ports = "1/1-2"
    positional = "ADDR OFFSET"

    def configure(self, args: a.Arguments) -> None:
        self.address = args.need("ADDR", self.names.ethernet)
        self.offset = args.need(
            "OFFSET", lambda text: size({"dst": "0", "src": "6"}.get(text, text))
        )

    def act(self, ctx: ElementContext) -> None:
        segments.cut_for_span(ctx, self.offset, MAC.size)
        address = constant(ctx.b, MAC, self.address)
        ctx.b.write(address, ctx.start + self.offset, ctx.output(1, "malformed"))


class HostEtherFilter(Element):
    """Sends frames for other hosts to output 1, as a NIC would drop them."""

    ports = "1/1-2"
    positional = "ETHER DROP_OWN DROP_OTHER"
    keywords = "OFFSET"

    def configure(self, args: a.Arguments) -> None:
        self.address = args.need("ETHER", self.names.ethernet)
        self.drops_own = args.get("DROP_OWN", a.boolean, False)
        self.drops_other = args.get("DROP_OTHER", a.boolean, True)
        self.offset = args.get("OFFSET", size, 0)

    def act(self, ctx: ElementContext) -> None:
        header = ctx.read(ETHERNET, ctx.start + self.offset)
        is_to_group = ctx.annotations.is_to_group
        if self.drops_own:
            ctx.send(1, equal(header.source, self.address))
        ctx.b.set(is_to_group, header.view(U8) & 1)
        if self.drops_other:
            ctx.send(1, (is_to_group == 0) & ~equal(header.destination, self.address))


class SetVLANAnno(Element):
    """Sets the VLAN annotation."""

    positional = "VLAN_TCI VLAN_PCP"
    keywords = "VLAN_ID"

    def configure(self, args: a.Arguments) -> None:
        self._tag = None
        if args.get("VLAN_TCI", str, "") != "ANNO":
            number = args.get("VLAN_ID", a.integer(0, _VLAN_ID), 0)
            priority = args.get("VLAN_PCP", a.integer(0, 7), 0)
            self._tag = args.get("VLAN_TCI", _ethertype, number) | priority << 13
        self.native = args.get("NATIVE_VLAN", a.integer(-1, _VLAN_ID), 0)

    def tag(self, ctx: ElementContext) -> Operand:
        return ctx.annotation("VLAN_TCI", BE16) if self._tag is None else self._tag

    def act(self, ctx: ElementContext) -> None:
        ctx.b.set(ctx.annotation("VLAN_TCI", BE16), self.tag(ctx))


class VLANEncap(SetVLANAnno):
    """Adds a VLAN tag to a frame, unless it is that of NATIVE_VLAN."""

    keywords = "VLAN_ID NATIVE_VLAN ETHERTYPE"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.type = args.get("ETHERTYPE", _ethertype, h.ETHERTYPES_VLAN[0])

    def act(self, ctx: ElementContext) -> None:
        b = ctx.b
        tagged, header = b.variable(_TAGGED), ctx.read(ETHERNET, ctx.start)
        b.set(tagged.view(ETHERNET), header)
        b.fill(tagged, type=self.type, tag=self.tag(ctx), inner_type=header.type)
        ctx.send(0, tagged.tag & _VLAN_ID == self.native)
        ctx.strip(h.ETHERNET_SIZE)
        put_header(ctx, tagged)


class EtherVLANEncap(VLANEncap):
    """Adds an Ethernet header with a VLAN tag."""

    positional = "ETHERTYPE SRC DST VLAN_TCI VLAN_PCP"
    keywords = "VLAN_ID NATIVE_VLAN"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.header, self.type = _read_header(self, args), h.ETHERTYPES_VLAN[0]

    def act(self, ctx: ElementContext) -> None:
        _encapsulate(ctx, self.header)
        super().act(ctx)


class VLANDecap(Element):
    """Removes a frame's VLAN tag, if it has one, and keeps it in the annotation."""

    positional = "ANNO"
    keywords = "ETHERTYPE"

    def configure(self, args: a.Arguments) -> None:
        self.keeps = args.get("ANNO", a.boolean, True)
        self.type = args.get("ETHERTYPE", _ethertype, h.ETHERTYPES_VLAN[0])

    def act(self, ctx: ElementContext) -> None:
        b = ctx.b
        kept = ctx.annotation("VLAN_TCI", BE16) if self.keeps else b.variable(BE16)
        b.set(kept, 0)
        tagged = ctx.read(_TAGGED, ctx.start, ctx.output(0))
        ctx.send(0, tagged.type != self.type)
        b.set(kept, tagged.tag)
        b.set(tagged.type, tagged.inner_type)
        if ctx.view.network == ctx.start + h.ETHERNET_SIZE:
            ctx.mark_network(_TAGGED.size)
        ctx.strip(h.VLAN_TAG_SIZE)
        ctx.write(tagged.view(ETHERNET), ctx.start)


class StripEtherVLANHeader(Element):
    """Removes the Ethernet header and any VLAN tag, which it keeps in the annotation."""

    ports = "1/1-2"
    positional = "NATIVE_VLAN"

    def configure(self, args: a.Arguments) -> None:
        self.native = args.get("NATIVE_VLAN", a.integer(-1, _VLAN_ID), 0)

    def push(self, ctx: ElementContext, port: int) -> None:
        b, view, kept = ctx.b, ctx.view, ctx.annotation("VLAN_TCI", BE16)
        with b.when(ctx.read(ETHERNET, ctx.start).type == h.ETHERTYPES_VLAN[0]):
            b.set(kept, ctx.read(_TAGGED, ctx.start).tag)
            ctx.strip(_TAGGED.size)
            ctx.send(0)
        ctx.view = view
        if self.native >= 0:
            b.set(kept, self.native)
            ctx.strip(h.ETHERNET_SIZE)
        ctx.send(int(self.native < 0))
