"""The ports of the host's own sockets, which a PM on the host's address must leave to it."""

from collections.abc import Iterable

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U32, U64, Array, Table, TableKind
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pattern.names import TCP, UDP

HOST_PORTS = Table("fs_host_ports", TableKind.ARRAY, U32, Array(U8, 2**16), 1)
"""For each port, a bit for TCP and one for UDP. It is the platform's, and no PM's own."""
_BITS = {TCP: 1, UDP: 2}


def row_of(sockets: Iterable[tuple[int, int]]) -> bytes:
    """Makes the table's row from each socket's protocol and port."""
    row = bytearray(HOST_PORTS.value.size)
    for protocol, port in sockets:
        row[port] |= _BITS[protocol]
    return bytes(row)


def if_taken(b: Builder, protocol: Place, port: Operand, taken: Label) -> None:
    """Jumps if the host has the port. A check takes it to have none."""
    if b.explains:
        return
    with b.block() as free:
        bits = b.variable(U64, b.lookup(HOST_PORTS, 0, free)[b.variable(U64, port)])
        b.goto(free, bits == 0)
        for each, bit in _BITS.items():
            b.goto(taken, (protocol == each) & (bits & bit != 0))
