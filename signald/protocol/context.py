"""The parts of a platform that a participant's transitions use."""

from collections.abc import Callable

from msgspec import Struct

from flowsig.nslp.model import Platform, ServiceKey
from flowsig.nslp.uni import EventKind
from signald.protocol.core.environment import Environment
from signald.protocol.core.local import LocalPlatform
from signald.protocol.peers import Peers
from signald.protocol.policy import Policy
from signald.protocol.shares.reconciler import Reconciler


class Context(Struct):
    """What it takes to vote and to follow a decision."""

    env: Environment
    me: Platform
    policy: Policy
    peers: Peers
    reconciler: Reconciler
    local: LocalPlatform
    note: Callable[[EventKind, ServiceKey, str, str, int], None]
    """Records an event, with its text, its platform and its generation."""
