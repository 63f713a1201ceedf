"""What the numbers in the fields of `layout` stand for."""

from enum import IntEnum, IntFlag


class Stage(IntEnum):
    """The shared programs, by their indexes in PROGRAMS. Chains take those from FIRST_CHAIN on."""

    EGRESS = 1
    ICMP_ERROR = 2
    CAPTURE = 3
    FRAGMENT = 4
    REDIRECT = 5
    NEIGHBOUR = 6
    KEEP_FRAGMENT = 7
    RESEND = 8
    FROM_TUNNEL = 9
    PARSE = 10
    FROM_COPY = 11
    HOLD = 12
    FROM_APPLIANCE = 13
    FROM_LOWER_NIC = 14
    ECHO = 15
    REPLICATED_REDIRECT = 20
    HAND_OVER = 21
    REJECT = 22


class Exit(IntEnum):
    """The ways out of a chain other than by an interface. NONE drops the packet."""

    REJECT = 2**31 - 6
    """It is counted as dropped, and its answer resumes the chain."""
    TC = 2**31 - 5
    """XDP hands the packet over, and its chain goes on in tc."""
    HOST = 2**31 - 4
    HOLD = 2**31 - 3
    PUNT = 2**31 - 2
    NONE = 2**31 - 1


class Parsing(IntEnum):
    """Why Stage.PARSE is to parse the frame again."""

    CHANGED = 1
    RESUMED = 2
    """The packet has come back, and its resume record is in the scratch area."""


class DispatchFlag(IntFlag):
    """What the shared programs must know of a share."""

    IS_WIRE = 1
    REWRITES = 2
    """An ICMP error has to go back through the PMs, to reach the true sender."""
    MAY_REACH_HOST = 4
    IS_NAMELESS = 8
    """Its ICMP errors come from NAMELESS."""
    RENUMBERS = 16
    """Datagrams may leave it with other addresses, and so need other identifiers."""
    RUNS_IN_XDP = 32
    HANDS_OVER = 128
    """The packet has come from a router to one of an end's active replicas."""


class Listening(IntEnum):
    """What a NIC's dispatcher takes: transit traffic, every frame, or an appliance's output."""

    ROUTED = 0
    WIRE = 1
    APPLIANCE = 2
    TUNNELS = 3
    """It takes only tunnels' packets, as it also does for ROUTED."""
    CARRIER = 4
    """It is a WireGuard device of Flowsig's own, and has a dispatcher for that."""


class Encapsulation(IntEnum):
    """What adds and removes a tunnel's outer headers."""

    NONE = 0
    """The interface has no tunnel."""
    PROGRAM = 1
    """The program does where it can, and leaves the other packets to the kernel's device."""
    DEVICE = 2
    CARRIER = 3
    """The program does, and the packets go through a WireGuard device."""


class Spreading(IntEnum):
    """What decides which of a stage's active replicas gets a new flow."""

    NONE = 0
    """The stage has only one."""
    BY_BOTH_ENDS = 1
    BY_CLIENT = 2
    BY_EXIT = 3
    """A reply at a tail does not show its client, and goes to where its flow has left."""


class XdpEgress(IntEnum):
    """A NIC's `has_xdp`: whether XDP may send by it, and how it then finds a route."""

    NEVER = 0
    BY_ANY_ROUTE = 1
    """It asks for the host's best route, and takes that if it leaves by this NIC."""
    BY_OWN_ROUTES = 2
    """It asks for a route by this NIC, as tc does. The kernel answers only if the NIC forwards."""


class Rewriting(IntEnum):
    """What Stage.REDIRECT is to rewrite."""

    DESTINATION = 1
    SOURCE = 2
    UNDO = 3
    """It restores the packet to how it came, for an ICMP error to quote."""
