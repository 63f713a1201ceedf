"""The parts of a platform that the head's transitions use."""

from collections.abc import Callable

from msgspec import field

from flowsig.nslp.model import ServiceKey
from flowsig.nslp.uni import EventKind
from signald.protocol.context import Context
from signald.protocol.core.local import LocalPlatform
from signald.protocol.core.persistence import Persistence
from signald.protocol.core.table import ServiceTable
from signald.protocol.head.jobs import Jobs
from signald.protocol.status import Status


class HeadContext(Context):
    """A head votes like any participant, and also serves requests, issues stamps and decides."""

    local: LocalPlatform
    table: ServiceTable
    persistence: Persistence
    jobs: Jobs
    status: Status
    note: Callable[[EventKind, ServiceKey, str, str, int], None]
    """Records an event, with its text, its platform and its generation."""
    surveyed: set[str] = field(default_factory=set)
    """The platforms that took part in a recovery that left nothing open."""
