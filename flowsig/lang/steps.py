"""What a command leaves for its caller to do. Each holds the data model as it was just then."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from flowsig.lang.errors import Place
from flowsig.nslp import broker_api
from flowsig.nslp.model import Fpr, Fpro, Interface, Pm
from flowsig.nslp.uni import Request

Target = tuple[str, int]
"""The address and port of a Service-UNI."""
Origins = Mapping[tuple[str, str], Place]
"""By kind and name. The kinds are service (with no name), interface, PM, config (of a PM), action,
expectation, and `config line N` for a line that does not follow the one before."""


class Follow(Struct, frozen=True):
    """When a live capture ends; 0 is no limit."""

    packets: int
    seconds: float


class Send(Struct, frozen=True):
    request: Request
    target: Target | None
    """None for the one in the configuration file."""
    label: str = ""
    output: str = ""
    """The file that a capture goes to; `-` is standard output."""
    follow: Follow | None = None


class Ask(Struct, frozen=True):
    """For the brokers of the configuration file."""

    request: broker_api.Request
    timeout_ms: int


class Wanted(Struct, frozen=True):
    """What a service file asks for, of a head or of the broker."""

    step: Send | Ask
    origins: Origins = {}
    is_plan: bool = False
    """Only show the difference."""


class ExportFile(Struct, frozen=True):
    path: str
    service: str


class ExportService(Struct, frozen=True):
    service: str
    target: Target | None
    selected: tuple[str, str]


class ShowInterfaces(Struct, frozen=True):
    interfaces: tuple[Interface, ...]


class ShowPms(Struct, frozen=True):
    pms: tuple[Pm, ...]


class ShowPlatforms(Struct, frozen=True):
    fpros: tuple[Fpro, ...]


class ShowFprs(Struct, frozen=True):
    fprs: tuple[Fpr, ...]


class CheckFpr(Struct, frozen=True):
    fpr: Fpr
    origins: Origins
    checks: tuple[str, ...] = ()
    """Empty for all."""


class TraceFpr(Struct, frozen=True):
    fpr: Fpr
    origins: Origins
    packet: str
    interface: str = ""


class Why(Struct, frozen=True):
    service: str
    target: Target | None
    selected: tuple[str, str]
    """The tenant and the flow id; empty for any."""
    packet: str
    interface: str


class Top(Struct, frozen=True):
    service: str
    target: Target | None


class Events(Struct, frozen=True):
    service: str
    target: Target | None
    follows: bool


class DrawService(Struct, frozen=True):
    service: str
    target: Target | None
    selected: tuple[str, str]
    output: str
    """The file that the SVG goes to; `-` is standard output. Empty for text."""


class DrawFpr(Struct, frozen=True):
    fpr: Fpr
    output: str


class Help(Struct, frozen=True):
    command: str = ""


class Quit(Struct, frozen=True):
    pass


Show = ShowInterfaces | ShowPms | ShowPlatforms | ShowFprs
Watch = Why | Top | Events | DrawService | DrawFpr
FileStep = Wanted | ExportFile | ExportService
Step = Send | Ask | FileStep | Watch | CheckFpr | TraceFpr | Show | Help | Quit
