"""Runs a configuration by itself, with a port for each device that it names."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from flowsig.click.elements.devices import Device
from flowsig.click.elements.sources import Source
from flowsig.click.router import ClickRouter
from flowsig.middleboxes.click import Click
from flowsig.nslp.model import Direction, Interface, Pm
from flowsig.pm.standalone.runner import HOST, Output, Standalone

TO_HOST, TO_SNIFFERS = "host", "sniffers"
ENDLESS_LIMIT = 1000
"""How many packets a source without a LIMIT makes."""
_MAX_ROUNDS_AT_THE_END = 10**6


class Frame(NamedTuple):
    time: int
    device: str
    data: bytes


def module_of(text: str, defined: Mapping[str, str] | None = None) -> Click:
    """Wraps a configuration in a Click PM, with a port for each device."""
    router = ClickRouter(text, defined)
    devices = [
        each for each in router.elements.values() if isinstance(each, Device) and each.device
    ]
    read = dict.fromkeys((each.device for each in devices if each.targets), Direction.INGRESS)
    written = {each.device: Direction.EGRESS for each in devices if each.device not in read}
    # An ingress takes packets only if there is an egress.
    named = read | (written or {"": Direction.EGRESS})
    ports = tuple(Interface(name, name, direction) for name, direction in named.items())
    return Click(Pm("clickc", "Click", ports, text), router)


def inputs_of(module: Click) -> list[str]:
    """Returns the devices that the configuration reads."""
    devices = (each for each in module.router.elements.values() if isinstance(each, Device))
    return [each.device for each in devices if each.targets and not isinstance(each, Source)]


def outputs_of(module: Click) -> list[str]:
    devices = (each for each in module.router.elements.values() if isinstance(each, Device))
    written = (each.device for each in devices if each.inputs and each.device)
    return [*dict.fromkeys(written), TO_HOST, TO_SNIFFERS]


def made(module: Click, start: int, limit: int | None) -> Iterator[Frame]:
    """Yields the frames of the configuration's sources in time order, until one with STOP ends."""

    def emitted(source: Source) -> Iterator[tuple[int, int, bool, str, bytes]]:
        maximum = limit if limit is not None or source.limit >= 0 else ENDLESS_LIMIT
        number = time = -1
        for number, (time, data) in enumerate(islice(source.frames(), maximum)):
            yield time, number, False, source.device, data
        if source.stops and number >= 0:
            yield time, number, True, source.device, b""

    sources = [each for each in module.router.elements.values() if isinstance(each, Source)]
    for time, _, stops, device, data in heapq.merge(*map(emitted, sources), key=lambda at: at[:3]):
        if stops:
            return
        yield Frame(start + time, device, data)


def run(
    module: Click, box: Standalone, frames: Iterable[Frame], printed: Callable[[str], None]
) -> Iterator[Frame]:
    """Feeds frames in, and yields those that leave until none is held.

    Time never runs backwards.
    """
    names = {at: port.nic for at, port in enumerate(module.pm.ports)} | {HOST: TO_HOST}
    ports = {port.nic: at for at, port in enumerate(module.pm.ports)}
    position = 0

    def left(outputs: list[Output]) -> Iterator[Frame]:
        nonlocal position
        if module.log:
            lines, position = module.log.read(box.tables, position)
            for line in lines:
                printed(line)
        yield from (Frame(each.time, names[each.port], each.frame) for each in outputs)
        yield from (Frame(box.clock, TO_SNIFFERS, each) for each in box.captured)
        box.captured = []

    def until(end: int) -> Iterator[Frame]:
        for _ in range(_MAX_ROUNDS_AT_THE_END):
            if (due := box.next_due) is None or due > end:
                return
            yield from left(box.advance(max(due, box.clock)))

    for frame in frames:
        yield from until(max(frame.time, box.clock))
        box.clock = max(frame.time, box.clock)
        yield from left(box.push(frame.data, ports[frame.device]))
    yield from until(2**64)
