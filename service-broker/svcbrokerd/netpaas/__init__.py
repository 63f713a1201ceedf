"""NetPaaS: tells a CDN which servers to use, and where to put more. See docs/netpaas.md."""

from svcbrokerd.netpaas.allocation import allocate
from svcbrokerd.netpaas.lookup import discover, rank
from svcbrokerd.netpaas.network_map import Atlas
from svcbrokerd.netpaas.service import Adviser

__all__ = ["Adviser", "Atlas", "allocate", "discover", "rank"]
