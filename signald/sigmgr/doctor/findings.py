"""What a check is given, and what it finds."""

from enum import StrEnum
from typing import NamedTuple

import msgspec

from flowsig.runtime.settings import Settings


class Status(StrEnum):
    OK = "ok"
    UNKNOWN = "unknown"
    WARNING = "warning"
    FAILED = "failed"


class Finding(NamedTuple):
    check: str
    status: Status
    text: str
    remedy: str = ""


class Nic(msgspec.Struct):
    addresses: list[str]
    flags: int
    without_xdp: str
    """Why it cannot have XDP, or ""."""


class WireGuard(msgspec.Struct):
    implementation: str
    """Empty if that could not be tried."""
    missing: list[str]
    """The packages that it needs and the host lacks."""
    addresses: list[str]
    """Those that have a key."""
    ports: list[int]
    """The UDP ports that keys may have."""


class Probed(msgspec.Struct):
    """What `flowstream.probe` prints."""

    nics: dict[str, Nic]
    tunnel: str
    """What keeps the tunnel device from being made, if anything."""
    kernel: dict[str, str]
    """The features that were tried, each with why it failed, if it did."""
    wireguard: WireGuard


class HostFacts(NamedTuple):
    """This host's settings, the result of the kernel probe, and the daemons that run."""

    settings: Settings
    probed: Probed
    running: dict[str, int]

    def nic_of(self, address: str) -> str | None:
        nics = self.probed.nics
        return next((name for name in nics if address in nics[name].addresses), None)
