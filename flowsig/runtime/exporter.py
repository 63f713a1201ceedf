"""Answers Prometheus's scrapes in a daemon's own loop, in slices, so that set-ups do not wait."""

import asyncio
import contextlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import prometheus_client

from flowsig import __version__
from flowsig.runtime.http import HttpConnection
from flowsig.runtime.logs import printable
from flowsig.runtime.metrics import BUILD, Metric, Sample, Source

MAX_CONNECTIONS = 8
REQUEST_SECONDS = 5.0
SCRAPE_SECONDS = 60.0
SLICE_SECONDS = 0.0005
_SAMPLES_A_SLICE = 25
_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Connection": "close"}

log = logging.getLogger(__name__)


class _Families(NamedTuple):
    """Presents finished metrics as the collector that `generate_latest` expects."""

    families: Iterable[prometheus_client.Metric]

    def collect(self) -> Iterable[prometheus_client.Metric]:
        return self.families


class Exporter:
    """Serves GET /metrics, with the samples of a daemon's sources."""

    def __init__(self, daemon: str, sources: Sequence[Source]) -> None:
        self._sources = [lambda: [BUILD.of(1, daemon, __version__)], *sources]
        self._process = prometheus_client.ProcessCollector(registry=None)
        self._connections = 0
        self._scraping = asyncio.Lock()

    async def listen(self, address: str, port: int) -> asyncio.Server | None:
        """Starts to serve.

        If the port is taken it only logs that: services matter more than metrics.
        """
        try:
            return await asyncio.start_server(self._serve, address, port)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            log.error("no metrics: cannot listen on %s port %d: %s", address, port, cause)
            return None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        try:
            with contextlib.suppress(OSError):
                if self._connections <= MAX_CONNECTIONS:
                    await self._answer(HttpConnection(reader, writer, is_server=True))
        finally:
            self._connections -= 1
            writer.transport.abort()

    async def _answer(self, http: HttpConnection) -> None:
        async with asyncio.timeout(REQUEST_SECONDS):
            await http.read_head()
        async with asyncio.timeout(SCRAPE_SECONDS):
            status, body = "404 Not Found", b"The metrics are at GET /metrics\n"
            if (http.method, http.target.partition(b"?")[0]) == (b"GET", b"/metrics"):
                async with self._scraping:
                    status, body = "200 OK", await self.scrape()
            http.send(f"HTTP/1.1 {status}", _HEADERS, body)
            http.writer.close()
            await http.writer.wait_closed()

    async def scrape(self) -> bytes:
        """Returns all metrics as text, and lets the loop run every half millisecond or so."""
        grouped = defaultdict[Metric, list[Sample]](list)
        paused_at = time.monotonic()
        for source in self._sources:
            for sample in source():
                grouped[sample.metric].append(sample)
                if time.monotonic() - paused_at > SLICE_SECONDS:
                    await asyncio.sleep(0)
                    paused_at = time.monotonic()
        parts = [prometheus_client.generate_latest(_Families(self._process.collect()))]
        while grouped:
            metric, samples = grouped.popitem()
            is_first = True
            while samples:
                text = _written(metric, samples[:_SAMPLES_A_SLICE])
                del samples[:_SAMPLES_A_SLICE]
                # Only the first slice keeps its HELP and TYPE lines.
                parts.append(text if is_first else text.split(b"\n", 2)[2])
                is_first = False
                await asyncio.sleep(0)
        return b"".join(parts)


def _written(metric: Metric, samples: list[Sample]) -> bytes:
    family = prometheus_client.Metric(metric.name.removesuffix("_total"), metric.help, metric.kind)
    for each in samples:
        labels = {name: _as_text(value) for name, value in each.labels.items()}
        family.add_sample(metric.name + each.suffix, labels, each.value)
    return prometheus_client.generate_latest(_Families([family]))


@lru_cache(1024)
def _as_text(value: str) -> str:
    """Escapes a label's value. Backslashes are doubled, so that no two names give one label."""
    return printable(value.replace("\\", "\\\\"))
