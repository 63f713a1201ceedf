"""How a packet's path can end. The trace of one packet and the search over all share this."""

from enum import StrEnum
from typing import NamedTuple

from flowsig.check.model.network import NOT_TRANSIT, UNTAKEN, Box, Edge, Link
from flowsig.pipeline.antispoof import EARLY_FRAGMENTS
from flowsig.symbolic.context import Ending, Exit

MAX_VISITS = 4
"""A packet that comes to one place more often than this, and never shorter, is in a loop."""


class Fate(StrEnum):
    DELIVERED = "delivered"
    DROPPED = "dropped"
    UNTAKEN = "untaken"
    TO_HOST = "to-host"
    LOOPS = "loops"
    UNKNOWN = "unknown"


class End(NamedTuple):
    fate: Fate
    box: Box | None
    """The last box that the packet was in."""
    cause: str = ""
    """A drop's counter, or why the rest is unknown."""
    edge: Edge | None = None
    """Where it is delivered."""

    def __str__(self) -> str:
        box = self.box.title if self.box else "the edge"
        match self.fate:
            case Fate.DELIVERED:
                return f"leaves by {self.edge and self.edge.title}"
            case Fate.DROPPED:
                counter = "" if self.cause == "dropped" else f" ({self.cause})"
                return f"is dropped by {box}{counter}"
            case Fate.UNTAKEN:
                return f"is not taken by {box}" + " (it is no transit traffic)" * bool(self.cause)
            case Fate.TO_HOST:
                return f"is given to the host by {box}"
            case Fate.LOOPS:
                return f"goes round in a loop through {box}"
        return f"reaches {box}, and {self.cause}"


NO_ENTRY = End(Fate.UNTAKEN, None)


def refusal(box: Box, port: int) -> End | None:
    """Returns the end of a packet for which the box's code cannot be run, or None if it can."""
    if box.unknown:
        return End(Fate.UNKNOWN, box, box.unknown)
    return None if port in box.code.starts else End(Fate.DROPPED, box, "unconnected")


def after(box: Box, ending: Ending) -> Link | End | None:
    """Returns where a packet goes after a box, or how it ends. None if it goes on as a fork."""
    match ending.exit:
        case Exit.LEFT:
            target = box.links.get(ending.port)
            if isinstance(target, Edge):
                return End(Fate.DELIVERED, box, edge=target)
            return target or End(Fate.DROPPED, box, "unconnected")
        case Exit.DROPPED if ending.counter == NOT_TRANSIT:
            return End(Fate.UNTAKEN, box, NOT_TRANSIT)
        case Exit.DROPPED if ending.counter == UNTAKEN:
            return End(Fate.UNTAKEN, box)
        case Exit.DROPPED if ending.counter == EARLY_FRAGMENTS:
            return End(Fate.UNKNOWN, box, "goes the way of its first fragment, if that has passed")
        case Exit.DROPPED:
            return End(Fate.DROPPED, box, ending.counter)
        case Exit.TO_HOST:
            return End(Fate.TO_HOST, box)
        case Exit.PUNTED:
            return End(Fate.UNKNOWN, box, "the slow path that answers it is not checked")
        case Exit.DIVERTED:
            return End(Fate.UNKNOWN, box, "nothing describes what the appliance does")
    return None
