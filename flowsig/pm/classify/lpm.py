"""Tables in which the longest prefix of an address wins."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from ipaddress import IPv4Network, IPv6Network

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Listing
from flowsig.compiler.ir.types import BE32, U32, U64, Array, Layout, Table, TableKind, Type
from flowsig.compiler.ir.values import Place, all_of
from flowsig.pm.module import Rows

Prefix = IPv4Network | IPv6Network

_KEYS = {4: Layout(bits=U32, address=BE32), 6: Layout(bits=U32, address=Array(BE32, 4))}
_NODE = Array(U32, 256)
_CHILD = 1 << 30
_MAX_NODES = 8192
_MAX_EXPLAINED = 256


class Prefixes:
    """A longest-prefix table from the prefixes of one family to rows."""

    def __init__(self, name: str, family: int, kind: Type, values: Mapping[Prefix, bytes]) -> None:
        self._family = family
        self.table = Table(name, TableKind.LPM_TRIE, _KEYS[family], kind, max(len(values), 1))
        self.rows = Rows.of(
            (prefix.prefixlen.to_bytes(4, "little") + prefix.network_address.packed, value)
            for prefix, value in values.items()
        )

    def find(self, b: Builder, address: Place, missing: Label) -> Place:
        """Writes the look-up, and returns the row.

        An IPv6 address is in the byte order of the wire.
        """
        key = b.variable(self.table.key)
        b.fill(key, bits=32 if self._family == 4 else 128, address=address)
        return b.lookup(self.table, key, missing)


class PrefixNumbers:
    """A longest-prefix table from prefixes to numbers.

    IPv4 uses a trie in arrays, one level for each byte of the address. That is several times faster
    than the kernel's trie, which is used where the arrays would need too much memory.
    """

    def __init__(self, name: str, family: int, numbers: Mapping[Prefix, int]) -> None:
        self._family = family
        self._trie: Prefixes | None = None
        if nodes := _expanded(numbers) if family == 4 else None:
            self._depth = max(1, (max(each.prefixlen for each in numbers) + 7) // 8)
            self.table = Table(name, TableKind.ARRAY, U32, _NODE, len(nodes))
            self.rows = Rows(array("I", range(len(nodes))).tobytes(), b"".join(nodes))
        else:
            values = {prefix: number.to_bytes(4, "little") for prefix, number in numbers.items()}
            self._trie = Prefixes(name, family, U32, values)
            self.table, self.rows = self._trie.table, self._trie.rows

    def find(self, b: Builder, address: Place, missing: Label) -> Place:
        """Writes the look-up of a `parse.ADDRESS`, and returns the number."""
        if self._trie and self._family == 4:
            return self._trie.find(b, address.low, missing)
        if self._trie:
            whole = b.variable(h.ADDRESS6)
            b.fill(whole, high=address.high, low=address.low)
            return self._trie.find(b, whole, missing)
        found = b.variable(U64, _CHILD)
        with b.block() as done:
            for level in range(self._depth):
                with b.block():
                    node = b.lookup(self.table, found - _CHILD, missing)
                    b.set(found, node[address.low >> 24 - 8 * level])
                b.goto(done, found < _CHILD)
        b.goto(missing, found == 0)
        b.set(found, found - 1)
        return found


def explain_route(
    b: Builder,
    listing: Callable[[], Listing],
    routes: Mapping[Prefix, int],
    halves: Sequence[Place],
) -> None:
    """Tells the checker which route matched, if there are few.

    The tables hold no route's number, so the match is worked out again. `halves` are the address:
    one number for IPv4, and two for IPv6.
    """
    if not b.explains or len(routes) > _MAX_EXPLAINED:
        return
    with b.block() as done:
        for prefix in sorted(routes, key=lambda each: -each.prefixlen):
            masks, values = (divmod(int(each), 2**64) for each in (prefix.netmask, prefix[0]))
            tests = zip(halves[::-1], masks[::-1], values[::-1], strict=False)
            with b.when(all_of(half & mask == value for half, mask, value in tests)):
                b.explain(listing, routes[prefix])
                b.goto(done)


def _expanded(numbers: Mapping[Prefix, int]) -> list[array[int]] | None:
    """Builds the arrays of the IPv4 trie.

    An item is 0, a number plus one, or _CHILD plus an index.
    """
    nodes = [array("I", [0]) * 256]
    for prefix in sorted(numbers, key=lambda each: each.prefixlen):
        level, address = max(prefix.prefixlen - 1, 0) // 8, prefix.network_address.packed
        node = nodes[0]
        for byte in address[:level]:
            if node[byte] < _CHILD:
                if len(nodes) == _MAX_NODES:
                    return None
                nodes.append(array("I", [node[byte]]) * 256)
                node[byte] = _CHILD + len(nodes) - 1
            node = nodes[node[byte] - _CHILD]
        first, count = address[level], 1 << 8 * (level + 1) - prefix.prefixlen
        node[first : first + count] = array("I", [numbers[prefix] + 1]) * count
    return nodes
