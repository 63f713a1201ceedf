"""The names and connections that a service file leaves out. They never depend on a position on
the route, so a change in one place renames nothing in another."""

from collections import Counter
from collections.abc import Iterator, Sequence

from flowsig.nslp.model import Direction, Interface, Pm

SIDES = {"in": Direction.INGRESS, "out": Direction.EGRESS}
PLATFORM_DEFAULTS = {"port": 50002}
PM_DEFAULTS = {"required": True, "image": "builtin", "in": "in", "out": "out"}

Link = tuple[str, str]


def numbered(name: str, index: int) -> str:
    """Returns the default name of the item at `index`: the name itself, then name2, name3."""
    return f"{name}{index + 1}" if index else name


def facing(interfaces: Sequence[Interface], side: str) -> list[Interface]:
    """Returns the interfaces on one side, `in` or `out`."""
    return [each for each in interfaces if each.direction is SIDES[side]]


def ports(pm: str, ins: Sequence[str], outs: Sequence[str]) -> tuple[Interface, ...]:
    """Makes a PM's ports from the labels of its inputs and outputs."""
    found: list[Interface] = []
    seen: Counter[str] = Counter()
    for side, labels in (("in", ins), ("out", outs)):
        for label in labels:
            seen[label] += 1
            name = f"{pm}:{label}" + f":{seen[label]}" * (seen[label] > 1)
            found.append(Interface(name, label, SIDES[side], number=len(found) + 1))
    return tuple(found)


def through(pm: Pm) -> list[Link]:
    """Returns the links inside a PM, from each of its inputs to each of its outputs."""
    return [(a.name, b.name) for a in facing(pm.ports, "in") for b in facing(pm.ports, "out")]


def chain(interfaces: Sequence[Interface], pms: Sequence[Pm]) -> Iterator[Link]:
    """Yields the default links through the PMs in order.

    Where there are as many outputs as inputs, they are paired. Otherwise all outputs lead to the
    first input.
    """
    outputs = [facing(interfaces, "in"), *(facing(pm.ports, "out") for pm in pms)]
    inputs = [*(facing(pm.ports, "in") for pm in pms), facing(interfaces, "out")]
    for sources, targets in zip(outputs, inputs, strict=True):
        paired = targets if len(sources) == len(targets) else targets[:1] * len(sources)
        yield from ((a.name, b.name) for a, b in zip(sources, paired, strict=False))
