"""NetPaaS: tells a CDN which servers to use, and where to put more. See docs/netpaas.md.

Start with `service`, which hands a question to `lookup` or `allocation`.
"""

from svcbrokerd.netpaas.allocation import allocate
from svcbrokerd.netpaas.lookup import discover, rank
from svcbrokerd.netpaas.network_map import NetworkMap
from svcbrokerd.netpaas.service import NetPaasService

__all__ = ["NetPaasService", "NetworkMap", "allocate", "discover", "rank"]
