"""The patterns by which a rewriter changes a new flow."""

from typing import NamedTuple

from flowsig.click.address_info import attempt
from flowsig.click.element import Element, Rewrite, only
from flowsig.pattern import Span
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError
from flowsig.text import quoted


class Pattern(NamedTuple):
    """The new values of a flow's fields, where 0 keeps a field.

    The source port, or else the source address, is one of `choices` consecutive values.
    """

    source: int = 0
    source_port: int = 0
    destination: int = 0
    destination_port: int = 0
    choices: int = 1
    varies_address: bool = False
    order: str = ""
    """`#` chooses in turn and `?` at random. The default keeps the packet's port if it can."""
    cursor: int = 0
    """The row of `states` that holds the next choice in turn."""

    @property
    def rewrite(self) -> Rewrite:
        last = self.source + (self.choices - 1) * self.varies_address
        source = Span(self.source, last) if self.source else None
        return Rewrite(source, only(self.destination) if self.destination else None)


class Recipe(NamedTuple):
    pattern: Pattern
    output: int
    reply_output: int


def read_pattern(element: Element, words: list[str]) -> Pattern:
    """Reads `SADDR SPORT DADDR DPORT`, `SADDR DADDR IDENTIFIER`, or `SADDR DADDR`."""
    if not 2 <= len(words) <= 4:
        raise a.expected("a pattern such as '1.0.0.1 1024-65535 - -'", " ".join(words))
    if len(words) == 4:
        source, port, destination, destination_port = words
    else:
        source, destination, port, destination_port = [*words, "-", "-"][:4]
    names, varies_address = element.names, len(words) == 2
    varying = source if varies_address else port
    order = varying[-1] if varying[-1] in "#?" else ""
    varying = varying.removesuffix(order)
    if varying == "-":
        first = last = 0
    else:
        first, last = _addresses(element, varying) if varies_address else a.port_range(varying)

    def address(text: str) -> int:
        return 0 if text == "-" else names.ip(text)

    return Pattern(
        first if varies_address else address(source),
        0 if varies_address else first,
        address(destination),
        0 if destination_port == "-" else a.integer(1, 0xFFFF)(destination_port),
        last - first + 1,
        varies_address,
        order,
        element.router.new_state() if order == "#" else 0,
    )


def _addresses(element: Element, text: str) -> tuple[int, int]:
    if prefix := attempt(element.names.prefix, text):
        edge = int(prefix.num_addresses > 2)
        return int(prefix.network_address) + edge, int(prefix.broadcast_address) - edge
    first, _, last = (attempt(element.names.ip, each) for each in text.partition("-"))
    if not first or not last or first > last:
        raise PmError(f"{quoted(text)} is no address, prefix or range of addresses")
    return first, last
