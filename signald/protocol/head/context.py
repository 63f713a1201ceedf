"""The parts of a platform that the head's transitions use."""

from msgspec import field

from signald.protocol.context import Context
from signald.protocol.core.persistence import Persistence
from signald.protocol.core.state import Service
from signald.protocol.core.table import ServiceTable
from signald.protocol.dry_run import DryRuns
from signald.protocol.head.jobs import Jobs
from signald.protocol.status import Status


class HeadContext(Context):
    """A head votes like any participant, and also serves requests, issues stamps and decides."""

    table: ServiceTable
    persistence: Persistence
    jobs: Jobs
    status: Status
    dry_runs: DryRuns
    moving: dict[Service, None] = field(default_factory=dict)
    """The services that have got a generation with moves since the refresher last looked."""
    surveyed: set[str] = field(default_factory=set)
    """The platforms that took part in a recovery that left nothing open."""
