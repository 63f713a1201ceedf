"""Every metric that the daemons give to Prometheus. docs/monitoring.md lists them from here."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

Kind = Literal["counter", "gauge", "histogram"]


class Metric(NamedTuple):
    """The declaration of one metric."""

    daemon: str
    name: str
    kind: Kind
    labels: tuple[str, ...]
    help: str

    def of(self, value: float, *labels: str) -> Sample:
        """Returns a sample. The labels' values come in their declared order."""
        return Sample(self, "", dict(zip(self.labels, labels, strict=True)), value)


class Sample(NamedTuple):
    """One line of a scrape: a metric's value for one set of labels."""

    metric: Metric
    suffix: str
    labels: dict[str, str]
    value: float


Source = Callable[[], Iterable[Sample]]
"""Yields a daemon's samples. The daemon's state may change between any two of them."""

METRICS: list[Metric] = []


class Durations:
    """A histogram, in seconds."""

    BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)

    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(self.BOUNDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self.BOUNDS, seconds)] += 1
        self._sum += seconds

    def samples(self, metric: Metric, *labels: str) -> Iterator[Sample]:
        total, counts = metric.of(self._sum, *labels), list(accumulate(self._counts))
        for bound, count in zip((*map(str, self.BOUNDS), "+Inf"), counts, strict=True):
            yield Sample(metric, "_bucket", total.labels | {"le": bound}, count)
        yield total._replace(suffix="_count", value=counts[-1])
        yield total._replace(suffix="_sum")


def _declare(daemon: str, kind: Kind, name: str, labels: str, about: str) -> Metric:
    METRICS.append(Metric(daemon, f"flowsig_{name}", kind, tuple(labels.split()), about))
    return METRICS[-1]


_SHARE = "platform head tenant service flow"

BUILD = _declare("all", "gauge", "build_info", "daemon version", "Always 1.")

SERVICES = _declare(
    "signald",
    "gauge",
    "services",
    "platform state",
    "Services that this platform heads, active or degraded.",
)
DEGRADED = _declare(
    "signald",
    "gauge",
    "service_degraded",
    _SHARE,
    "1 for a service that this platform heads, for as long as it is degraded.",
)
PEER_UP = _declare(
    "signald", "gauge", "peer_up", "platform peer", "Whether that platform's signald is heard."
)
REQUESTS = _declare(
    "signald",
    "counter",
    "requests_total",
    "platform request outcome",
    "Requests on the Service-UNI that were answered.",
)
SETUP_SECONDS = _declare(
    "signald",
    "histogram",
    "setup_duration_seconds",
    "platform",
    "From a set-up or update that took effect to its reply.",
)
EVENTS = _declare(
    "signald", "counter", "events_total", "platform kind", "What `svcmgrd events` lists."
)

CONNECTIONS = _declare(
    "transportd", "gauge", "gist_connections", "platform", "TCP connections with other platforms."
)
PAYLOADS = _declare(
    "transportd",
    "counter",
    "gist_payloads_total",
    "platform direction",
    "Payloads that signald sent or received. One may hold several NSLP messages.",
)
PAYLOAD_BYTES = _declare(
    "transportd", "counter", "gist_payload_bytes_total", "platform direction", "Their bytes."
)
GIST_FAILURES = _declare(
    "transportd",
    "counter",
    "gist_failures_total",
    "platform",
    "Times that a platform was lost, or could not be reached.",
)

SHARES = _declare("flowstream", "gauge", "shares", "platform", "Services with a share here.")
SHARES_LEFT_OUT = _declare(
    "flowstream",
    "gauge",
    "shares_left_out",
    "platform",
    "Those beyond max-services, which have no series.",
)
SHARE_CARRYING = _declare(
    "flowstream",
    "gauge",
    "service_carrying",
    _SHARE,
    "With replicas: 1 if traffic goes through this one.",
)
SHARE_SENT = _declare(
    "flowstream",
    "counter",
    "service_packets_total",
    f"{_SHARE} direction",
    "Packets that the share sent on: forwarded or returned.",
)
SHARE_DROPS = _declare(
    "flowstream",
    "counter",
    "service_drops_total",
    f"{_SHARE} cause",
    "Packets that the share dropped outside its PMs.",
)
PM_PASSED = _declare(
    "flowstream", "counter", "pm_packets_total", f"{_SHARE} pm type", "Packets that the PM passed."
)
PM_DROPS = _declare(
    "flowstream",
    "counter",
    "pm_drops_total",
    f"{_SHARE} pm type cause",
    "Packets that the PM dropped.",
)
PM_OTHERS = _declare(
    "flowstream",
    "counter",
    "pm_events_total",
    f"{_SHARE} pm type event",
    "The PM's other counters, such as a NAT's mapped or an IDS's alerted.",
)
PLATFORM_DROPS = _declare(
    "flowstream",
    "counter",
    "platform_drops_total",
    "platform cause",
    "Packets that were dropped before any service had them.",
)

BROKER_PLATFORM_UP = _declare(
    "svcbrokerd",
    "gauge",
    "broker_platform_up",
    "provider platform",
    "Whether the broker hears a platform that has registered.",
)
BROKER_LOAD = _declare(
    "svcbrokerd",
    "gauge",
    "broker_platform_load_ratio",
    "provider platform",
    "The load that the platform reports, over its capacity.",
)
BROKER_REQUESTS = _declare(
    "svcbrokerd",
    "counter",
    "broker_requests_total",
    "provider request outcome",
    "Requests to the broker that were answered.",
)
