"""What this platform offers to brokers: its NICs, its capacity and its load."""

import ipaddress
import os
import re
from pathlib import Path

from flowsig.nslp.broker import Adjacency, Attachment, Registration
from flowsig.nslp.model import Platform
from flowsig.runtime.settings import Settings, adjacency

USUAL_HERTZ = 2e9
METER_TICKS = 500
"""The load is averaged over this many clock ticks of each CPU, which are five seconds."""


def own_capacity() -> float:
    """Returns the cycles a second of the CPUs that this process may use."""
    clock = re.search(r"^cpu MHz\s*: ([0-9.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return len(os.sched_getaffinity(0)) * (float(clock[1]) * 1e6 if clock else USUAL_HERTZ)


class Meter:
    """Measures the share of the CPUs that programs use.

    Packets run in softirqs, and do not count.
    """

    def __init__(self, source: Path = Path("/proc/stat")) -> None:
        self._source, self._share = source, 0.0
        self._ticks = self._read()

    def _read(self) -> tuple[int, int]:
        with self._source.open() as file:
            ticks = [int(word) for word in file.readline().split()[1:9]]
        user, nice, system, *_, stolen = ticks
        return user + nice + system + stolen, sum(ticks)

    def share(self) -> float:
        busy, total = now = self._read()
        if total - self._ticks[1] >= METER_TICKS * (os.cpu_count() or 1):
            self._share = (busy - self._ticks[0]) / (total - self._ticks[1])
            self._ticks = now
        return self._share


def describe(settings: Settings, capacity: float, meter: Meter, local: str) -> Registration:
    """Returns this platform's registration.

    `local`, the address that the broker sees, stands in for a wildcard address.
    """

    def reachable(address: str) -> str:
        return local if ipaddress.ip_address(address).is_unspecified else address

    def adjacencies(words: tuple[str, ...]) -> tuple[Adjacency, ...]:
        return tuple(Adjacency(name, *figures) for name, figures in map(adjacency, words))

    section, load = settings.signald, settings.broker.load
    capacity = settings.broker.capacity or capacity
    attachments = (
        Attachment(
            name,
            nic.address,
            nic.prefixes,
            adjacencies(nic.neighbours),
            adjacencies(nic.providers),
            nic.floating,
        )
        for name, nic in settings.nics.items()
    )
    return Registration(
        Platform(settings.platform_id, reachable(section.sigmgr_api_addr), section.sigmgr_api_port),
        tuple(attachments),
        capacity,
        capacity * meter.share() if load is None else load,
        settings.flowstream.claim_addresses,
        settings.flowstream.claim_ports,
        passes=settings.broker.passes,
        changes=settings.broker.changes,
        service_address=reachable(section.service_api_addr),
        service_port=section.service_api_port,
        stated_load=load or 0.0,
    )
