"""The elements by which packets come into a configuration and leave it."""

from functools import partial

from flowsig.click.context import BARE_IP, FRAME, ElementContext
from flowsig.click.element import Element
from flowsig.compiler import headers as h
from flowsig.compiler.ir.types import BE16, U8
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError


class Device(Element, abstract=True):
    """The base of the elements that stand for one of the PM's ports."""

    device = ""
    """The NIC field, or the name, of the PM's port."""
    is_optional = False
    """The PM need not have that port."""
    is_ip = False
    """Its packets have no Ethernet header."""
    pulls = True
    counted = ("count",)

    def configure(self, args: a.Arguments) -> None:
        name = args.need("DEVNAME", a.string)
        self.device = name.removesuffix(":eth").removesuffix(":ethernet")

    def receive(self, ctx: ElementContext) -> None:
        """Writes the code for a frame that comes in by the port."""
        b, anno = ctx.b, ctx.annotations
        elements = self.router.elements.values()
        b.clear(anno)
        if any(each.reads_time for each in elements):
            b.set(anno.timestamp, ctx.pm.now())
        if self.is_ip:
            ethertype = ctx.read(BE16, h.ETHERTYPE_AT)
            ctx.send(-1, ~ethertype.among(h.ETHERTYPE_IP4, h.ETHERTYPE_IP6))
        elif any(each.reads_cast for each in elements):
            b.set(anno.is_to_group, ctx.read(U8, 0) & 1)
        ctx.view = BARE_IP if self.is_ip else FRAME
        ctx.count(count=ctx.segments)
        ctx.send(0)

    def push(self, ctx: ElementContext, port: int) -> None:
        self.frame(ctx)
        ctx.pm.leave(ctx.program.exits[self.name])

    def frame(self, ctx: ElementContext) -> None:
        """Writes the code that makes a whole Ethernet frame of the packet, before it leaves."""
        b = ctx.b
        if self.is_ip:
            ctx.make_bare_ip()
            ethertype = b.variable(BE16, h.ETHERTYPE_IP4)
            with b.when(ctx.read(U8, ctx.start) >> 4 == 6):
                b.set(ethertype, h.ETHERTYPE_IP6)
            ctx.write(ethertype, h.ETHERTYPE_AT)
        else:
            ctx.make_frame()
        ctx.count(count=ctx.segments)


class FromDevice(Device):
    """Emits the frames that come in by the port with that NIC field."""

    aliases = "PollDevice"
    ports = "0/1"
    positional = "DEVNAME PROMISC BURST"
    keywords = "OUTBOUND"
    ignored = "SNAPLEN SNIFFER METHOD CAPTURE HEADROOM ALIGNMENT TIMESTAMP QUIET ALLOW_NONEXISTENT"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        if args.get("OUTBOUND", a.boolean, False):
            raise PmError("OUTBOUND must be false: a service never sees what the host sends")


class ToDevice(Device):
    """Sends frames out by the port with that NIC field."""

    ports = "1/0"
    positional = "DEVNAME BURST"
    ignored = "METHOD DEBUG NO_PAD QUEUE QUIET ALLOW_NONEXISTENT"


class FromHost(Device):
    """Like FromDevice, but emits nothing if the PM has no such port."""

    ports = "0/1"
    positional = "DEVNAME PREFIX"
    keywords = "TYPE"
    ignored = "DST GATEWAY ETHER MTU HEADROOM CAPACITY BURST CLEAR_ANNO"
    is_optional = True

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.is_ip = args.get("TYPE", a.choice("ETHER", "IP"), "") == "IP"


class ToHost(Device):
    """Gives packets to the platform's own network stack."""

    gives_to_host = True
    ports = "1/0"
    positional = "DEVNAME"
    keywords = "TYPE"
    ignored = "QUIET ALLOW_NONEXISTENT"

    def configure(self, args: a.Arguments) -> None:
        self.is_ip = args.get("TYPE", a.choice("ETHER", "IP"), "") == "IP"

    def push(self, ctx: ElementContext, port: int) -> None:
        self.frame(ctx)
        ctx.pm.to_host()


class ToHostSniffers(Element):
    """Copies frames to the PM's capture, which `pm-capture` reads, and drops them."""

    ports = "1/0"
    positional = "DEVNAME"
    pulls = True

    def push(self, ctx: ElementContext, port: int) -> None:
        ctx.make_frame()
        program = ctx.program
        ctx.b.go(program.capturing(lambda: program.dropping("discarded"), self))


class ToDump(ToHostSniffers):
    """Copies frames to the PM's capture, in place of a file, and passes them on."""

    aliases = "ToIPSummaryDump"
    ports = "1/0-1"
    positional = "FILENAME"
    takes_rest = True
    pulls = False
    remark = "writes no file: pm-capture has its frames"

    def push(self, ctx: ElementContext, port: int) -> None:
        ctx.b.go(ctx.program.capturing(partial(ctx.output, 0), (self, ctx.view)))


class KernelTun(Device):
    """Both ways of the port `tun0`, or DEVNAME, for IP packets without an Ethernet header."""

    ports = "0-1/1"
    positional = "ADDR GATEWAY"
    keywords = "DEVNAME DEV_NAME"
    ignored = "HEADROOM BURST ETHER MTU IGNORE_QUEUE_OVERFLOWS"
    is_ip = True

    def configure(self, args: a.Arguments) -> None:
        args.need("ADDR", self.names.interface)
        default = args.get("DEV_NAME", a.string, "tun0" if self.is_ip else "tap0")
        self.device = args.get("DEVNAME", a.string, default)


class KernelTap(KernelTun):
    """Both ways of the port `tap0`, or DEVNAME."""

    is_ip = False
