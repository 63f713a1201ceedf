"""FTPPortMapper, the helper that lets active FTP through a rewriter."""

from flowsig.click.context import ElementContext, equal
from flowsig.click.element import Element
from flowsig.click.elements.ip import checksums
from flowsig.click.elements.rewriter import tcp_seq
from flowsig.click.elements.rewriter.elements import IPRewriter
from flowsig.click.elements.rewriter.mappings import FLOW, WORK
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Read, Write
from flowsig.compiler.ir.types import U8, U32, U64, Array, Layout
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand, Place
from flowsig.pattern.names import TCP
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

_COMMAND, _ANY_CASE = b"PORT ", b"\xdf\xdf\xdf\xdf\xff"
_MAX_COMMAND_BYTES = 64
_TEXT = Layout(
    work=WORK,
    control=FLOW,
    old=Array(U8, _MAX_COMMAND_BYTES),
    new=Array(U8, 2 * _MAX_COMMAND_BYTES),
    numbers=Array(U32, 8),
    payload_at=U32,
    size=U32,
    sequence=U32,
    commas=U32,
    made=U32,
    end=U32,
)
"""The command's argument stands in `old` up to `end`, and the new text in `new` up to `made`."""


class FTPPortMapper(Element):
    """Maps the data connection of an FTP PORT command, and rewrites the command."""

    positional = "CONTROL_REWRITER DATA_REWRITER DATA_REWRITER_INPUT"
    rank = 3

    def configure(self, args: a.Arguments) -> None:
        rewriter = self.other(IPRewriter, "a rewriter of TCP")
        self.control, self.data = (
            args.need(f"{each}_REWRITER", rewriter) for each in ("CONTROL", "DATA")
        )
        port = args.need("DATA_REWRITER_INPUT", a.integer(0, self.data.inputs - 1))
        choices = self.data.choices[port]
        if len(choices) != 1:
            raise PmError("that input of the data rewriter needs a pattern")
        self.recipe, self.control.shifts = choices[0], True

    def push(self, ctx: ElementContext, port: int) -> None:
        b, text, passes = ctx.b, ctx.pm.scratch.view(_TEXT), ctx.output(0)
        b.clear(text.control)
        b.set(text.control.owner, self.control.owner)
        self.control.read_flow(ctx, text.control, passes)
        b.go(passes, text.control.protocol != TCP)
        ctx.cut()
        at = b.variable(U64, ctx.transport_at(ctx.ip()))
        tcp = ctx.read(h.TCP_HEADER, at, passes)
        b.fill(text, payload_at=(tcp.words >> 4) * 4 + at, sequence=tcp.sequence)
        b.set(text.size, PACKET_LENGTH - text.payload_at)
        b.go(passes, (text.size <= len(_COMMAND)) | (text.size > _MAX_COMMAND_BYTES))
        b.emit(Read(text.old, text.payload_at, text.size, passes))
        b.go(passes, ~equal(text.old, _COMMAND, _ANY_CASE))
        ctx.leave_xdp()
        b.clear(text.numbers)
        b.fill(text, commas=0, made=len(_COMMAND), end=0)
        with (
            b.iterate(text.size - len(_COMMAND), _MAX_COMMAND_BYTES) as (index, stop),
            b.block() as taken,
        ):
            character = b.variable(U64, text.old[index + len(_COMMAND)])
            number = text.numbers[text.commas]
            with b.when(character - ord("0") < 10):
                b.set(number, number * 10 + character - ord("0"))
                b.goto(stop, number > 255)
                b.goto(taken)
            with b.when(character == ord(",")):
                b.set(text.commas, text.commas + 1)
                b.goto(taken)
            with b.when((character == ord(" ")) & (text.made == index + len(_COMMAND))):
                b.set(text.made, text.made + 1)
                b.goto(taken)
            with b.when(character.among(*b"\r\n")):
                b.set(text.end, index + len(_COMMAND))
            b.goto(stop)
        b.go(passes, (text.end == 0) | (text.commas != 5))
        b.go(ctx.step(self._map))

    def _map(self, ctx: ElementContext) -> None:
        b, text, now = ctx.b, ctx.pm.scratch.view(_TEXT), ctx.pm.now()
        flow, numbers = text.work.flow, text.numbers
        with b.block() as known:
            with self.control.mappings.found(b, text.control, now):
                b.goto(known)
            ctx.send(0)
        b.set(flow, text.control)
        b.set(flow.owner, self.data.owner)
        b.set(flow.source, ((numbers[0] << 8 | numbers[1]) << 8 | numbers[2]) << 8 | numbers[3])
        b.set(flow.source_port, numbers[4] << 8 | numbers[5])
        b.set(flow.destination_port, flow.destination_port - 1)
        for is_new in (False, True):
            if is_new:
                self.data.make(ctx, self.recipe, ctx.output(0))
            with self.data.mappings.found(b, flow, now) as (row, partner):
                b.set(text.work.mapping, row)
                for each in (row, partner):
                    b.set(each.expires, now + self.data.default_timeout)
                    b.set(each.guaranteed, now + self.data.guarantee)
                b.go(ctx.step(self._rewrite))
        ctx.send(0)

    def _rewrite(self, ctx: ElementContext) -> None:
        b, text = ctx.b, ctx.pm.scratch.view(_TEXT)
        numbers = text.work.mapping.to.view(Array(U8, 16))
        b.set(text.new.view(text.old.type_), text.old)
        for at in (0, 1, 2, 3, 8, 9):
            if at:
                _put(ctx, text, ord(","))
            for power in (100, 10, 1):
                with b.when(numbers[at] >= power * (power > 1)):
                    _put(ctx, text, numbers[at] // power % 10 + ord("0"))
        with b.iterate(text.size - text.end, _MAX_COMMAND_BYTES) as (index, _):
            _put(ctx, text, text.old[text.end + index])
        with self.control.mappings.found(b, text.control, ctx.pm.now()) as (row, _):
            trigger = b.variable(U32, text.sequence + text.size)
            tcp_seq.note(b, row.shift, trigger, text.made - text.size)
        b.set_length(text.payload_at + text.made, ctx.malformed)
        b.emit(Write(text.new, text.payload_at, text.made, ctx.malformed))
        with ctx.changing(ip := ctx.ip()):
            b.set(ip.length, PACKET_LENGTH - ctx.network)
        start = b.variable(U64, ctx.transport_at(ip))
        length = b.variable(U64, PACKET_LENGTH - start)
        pseudo = checksums.pseudo_sum(ctx, ip, length)
        checksums.set_checksum(ctx, start, length, checksums.CHECKSUM_AT[TCP], pseudo)
        ctx.send(0)


def _put(ctx: ElementContext, text: Place, character: Operand) -> None:
    ctx.b.set(text.new[text.made], character)
    ctx.b.set(text.made, text.made + 1)
