"""What happens to one packet, hop by hop."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from flowsig.check.model import outcomes
from flowsig.check.model.network import Box, Edge, Link, Origin
from flowsig.check.model.outcomes import MAX_VISITS, End, Fate
from flowsig.compiler.ir.statements import Point
from flowsig.symbolic.concrete import ConcreteExecutor, ConcretePacket, Met, parsed

MAX_PATHS = 256
"""The most paths of a packet and its copies. Those beyond are left out."""


class Decision(NamedTuple):
    """A rule that matched, or an element that was passed."""

    owner: str
    text: str
    origin: Origin | None
    number: int = 0
    """The rule's place, from 1, in a list whose first match wins. Otherwise it is 0."""


class Step(NamedTuple):
    box: Box
    is_return: bool
    decisions: tuple[Decision, ...]
    before: bytes
    after: bytes


class Path(NamedTuple):
    steps: tuple[Step, ...]
    end: End
    frame: bytes
    """The frame as it is at the end of the path."""


class Trace(NamedTuple):
    """All that happens to one frame that comes in at an edge."""

    edge: Edge
    frame: bytes
    paths: tuple[Path, ...]
    """The packet's own path, and one for each copy or answer that a box makes of it."""

    @property
    def is_taken(self) -> bool:
        return any(path.end.fate is not Fate.UNTAKEN or len(path.steps) > 1 for path in self.paths)

    def delivered(self) -> list[Path]:
        return [each for each in self.paths if each.end.fate is Fate.DELIVERED]


class _Place(NamedTuple):
    link: Link
    packet: ConcretePacket
    steps: tuple[Step, ...] = ()
    visited: tuple[tuple[Hashable, int], ...] = ()
    """The places that it has passed, each with the frame's length there."""
    point: Point | None = None
    """Where it goes on within the box. Then the last step is the unfinished one through that."""


class Tracer:
    """Sends real frames through a network.

    Its boxes start empty, and keep the state that is left.
    """

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._steppers: dict[Box, ConcreteExecutor] = {}

    def send(self, edge: Edge, frame: bytes) -> Trace:
        if edge.entry is None:
            return Trace(edge, frame, (Path((), outcomes.NO_ENTRY, frame),))
        paths: list[Path] = []
        waiting = deque([_Place(edge.entry, parsed(ConcretePacket(frame)).handed_on())])
        while waiting and len(paths) < MAX_PATHS:
            # Depth first, so that a loop which multiplies packets is seen to be one.
            for each in reversed(list(self._advance(waiting.popleft()))):
                if isinstance(each, Path):
                    paths.append(each)
                else:
                    waiting.appendleft(each)
        return Trace(edge, frame, tuple(paths))

    def _advance(self, place: _Place) -> Iterator[Path | _Place]:
        (box, port), frame = place.link, place.packet.frame
        if place.point:
            steps, step = place.steps[:-1], place.steps[-1]
        else:
            is_return = any(each.is_return for each in box.passages if each.port == port)
            steps, step = place.steps, Step(box, is_return, (), frame, frame)
        here = (box, place.point or port)
        visited = (*place.visited, (here, len(frame)))
        end = outcomes.refusal(box, port)
        if sum(at == here and size <= len(frame) for at, size in visited) > MAX_VISITS:
            end = End(Fate.LOOPS, box)
        if end:
            yield Path((*steps, step), end, frame)
            return

        def so_far(met: Met, packet: ConcretePacket) -> tuple[Step, ...]:
            decisions = step.decisions + _decisions(box, met)
            return *steps, step._replace(decisions=decisions, after=packet.frame)

        if box not in self._steppers:
            seed = self._seed + len(self._steppers)
            self._steppers[box] = ConcreteExecutor(box.module, seed, box.sets)
        start = place.point or box.code.starts[port]
        ending, packet, met, forks = self._steppers[box].step(box.code, start, place.packet)
        following = outcomes.after(box, ending)
        if isinstance(following, End):
            yield Path(so_far(met, packet), following, packet.frame)
        elif following:
            packet = parsed(packet) if box.module.changes_frames else packet
            yield _Place(following, packet.handed_on(), so_far(met, packet), visited)
        for point, copy, met in forks:
            yield _Place(place.link, copy, so_far(met, copy), visited, point)


def _decisions(box: Box, met: Met) -> tuple[Decision, ...]:
    return tuple(
        Decision(
            listing.owner,
            listing.texts[number],
            box.origin_of(listing.lines[number]),
            number + 1 if number < len(listing.patterns) else 0,
        )
        for listing, number in met
        if number < len(listing.texts)
    )
