"""Shows which hop of a path changes which field of a packet. See docs/flowtrace.md.

Start at `tracer`. `syntax` and `probes` parse a probe, `flow` builds its packets, and `sweep` sends
them with rising TTL. `replies` matches what comes back, `changes` and `inference` draw conclusions,
and `report` prints them.
"""

from flowtrace.errors import BadInput, TraceError
from flowtrace.packet import Packet
from flowtrace.results import Change, Finding, Hop, Trace
from flowtrace.tracer import Tracer

__all__ = ["BadInput", "Change", "Finding", "Hop", "Packet", "Trace", "TraceError", "Tracer"]
