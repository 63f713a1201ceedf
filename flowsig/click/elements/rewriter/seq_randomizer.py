"""Randomises TCP sequence numbers, as some firewalls do for hosts whose own can be guessed."""

from flowsig.click.context import ElementContext
from flowsig.click.element import Element
from flowsig.click.elements.rewriter import tcp_seq
from flowsig.compiler import headers as h
from flowsig.compiler.ir.types import BE16, BE32, U32, U64, Layout, Table, TableKind
from flowsig.pattern.names import TCP
from flowsig.pm import arguments as a

_CONNECTION = Layout(client=BE32, server=BE32, client_port=BE16, server_port=BE16)


class TCPSequenceRandomizer(Element):
    """Shifts a client's sequence numbers at random (port 0), and the answers back (port 1)."""

    ports = "2/2"
    positional = "CAPACITY"

    def configure(self, args: a.Arguments) -> None:
        capacity = args.get("CAPACITY", a.integer(1, 2**22), 65536)
        self._shifts = Table(f"q{self.index}", TableKind.LRU_HASH, _CONNECTION, U32, capacity)
        self.persistent_tables = (self._shifts,)

    def push(self, ctx: ElementContext, port: int) -> None:
        b, ip = ctx.b, ctx.ip()
        with b.block() as done:
            b.goto(done, (ip.version_and_words >> 4 != 4) | (ip.protocol != TCP))
            b.goto(done, ip.fragment & h.FRAGMENT_OFFSET != 0)
            tcp = ctx.read(h.TCP_HEADER, ctx.transport_at(ip))
            old, key = b.variable(h.TCP_HEADER, tcp), b.variable(_CONNECTION)
            near, far = ("server", "client") if port else ("client", "server")
            b.fill(key, **{near: ip.source, f"{near}_port": tcp.ports.source})
            b.fill(key, **{far: ip.destination, f"{far}_port": tcp.ports.destination})
            if port == 0:
                # A SYN that is sent again finds its row, and keeps its number.
                with b.when(tcp.flags & (h.TCP_SYN | h.TCP_ACK) == h.TCP_SYN) as known:
                    b.insert(self._shifts, key, b.variable(U32, ctx.pm.random()), known)
            shift = b.variable(U64, b.lookup(self._shifts, key, done))
            if port == 0:
                b.set(tcp.sequence, tcp.sequence + shift)
            else:
                b.goto(done, tcp.flags & h.TCP_ACK == 0)
                b.set(tcp.acknowledgement, tcp.acknowledgement - shift)
            tcp_seq.write_numbers(ctx, ip, old, tcp)
            if port:
                tcp_seq.shift_sack(ctx, ip, tcp, lambda edge: b.set(edge, edge - shift), done)
        ctx.send(port)
