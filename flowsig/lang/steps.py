"""The steps that commands return for their caller to carry out.

A step holds its own copy of what it needs, so later commands do not change it.
"""

from collections.abc import Mapping

from msgspec import Struct

from flowsig.lang.errors import Place
from flowsig.nslp import broker_api
from flowsig.nslp.model import Fpr, Fpro, Interface, Pm
from flowsig.nslp.uni import Request

Target = tuple[str, int]
"""The address and port of a Service-UNI."""
Origins = Mapping[tuple[str, str], Place]
"""Where each part of an FPR was defined, by kind and name.

The kinds are service (with no name), interface, PM, config (of a PM), action, expectation, and
`config line N` for a line that does not follow the one before.
"""


class Follow(Struct, frozen=True):
    """The limits at which a live capture ends. 0 is no limit."""

    packets: int
    seconds: float


class Send(Struct, frozen=True):
    """Sends a request to a platform."""

    request: Request
    target: Target | None
    """With None the caller finds the service's head, or asks the configured platform."""
    label: str = ""
    output: str = ""
    """The file that a capture goes to; `-` is standard output."""
    follow: Follow | None = None


class Ask(Struct, frozen=True):
    """Sends a request to the brokers in the configuration file."""

    request: broker_api.Request
    timeout_ms: int
    otherwise: Send | None = None
    """What to do instead if that file names no broker."""


class Wanted(Struct, frozen=True):
    """Applies a service file, at a head or through the broker."""

    step: Send | Ask
    origins: Origins = {}
    is_plan: bool = False
    """If true, the difference is shown and nothing is changed."""
    exit_code: bool = False
    """A plan with a difference is to end with the exit status 3."""


class WantedFolder(Struct, frozen=True):
    """Applies all service files of a folder."""

    path: str
    name: str
    heads: tuple[Target, ...]
    """This and `name` are its manifest's, and may be empty."""
    services: Mapping[str, Wanted]
    """By the paths of their files."""
    prunes: bool = False
    is_plan: bool = False
    exit_code: bool = False
    is_confirmation: bool = False
    """If true, its services are confirmed instead."""


class DeleteService(Struct, frozen=True):
    """Deletes a running service that is known only by its id."""

    service: str
    target: Target | None
    selected: tuple[str, str]
    expected: int | None


class ExportFile(Struct, frozen=True):
    """Prints a command file's service as a service file."""

    path: str
    service: str


class ExportService(Struct, frozen=True):
    """Prints a running service as a service file."""

    service: str
    target: Target | None
    selected: tuple[str, str]


class Imported(Struct, frozen=True):
    """Prints the tables that were made of a rule set."""

    text: str


class ShowInterfaces(Struct, frozen=True):
    """Prints defined interfaces."""

    interfaces: tuple[Interface, ...]


class ShowPms(Struct, frozen=True):
    """Prints defined PMs, with their rules."""

    pms: tuple[Pm, ...]


class ShowPlatforms(Struct, frozen=True):
    """Prints defined platforms."""

    fpros: tuple[Fpro, ...]


class ShowFprs(Struct, frozen=True):
    """Prints defined routes, and whether each is valid."""

    fprs: tuple[Fpr, ...]


class CheckFpr(Struct, frozen=True):
    """Runs the checker on a route."""

    fpr: Fpr
    origins: Origins
    checks: tuple[str, ...] = ()
    """If it is empty, all checks run."""


class TraceFpr(Struct, frozen=True):
    """Follows one packet through a route, offline."""

    fpr: Fpr
    origins: Origins
    packet: str
    interface: str = ""


class Why(Struct, frozen=True):
    """Explains what a running service does with a packet."""

    service: str
    target: Target | None
    selected: tuple[str, str]
    """The tenant and the flow id. An empty one matches any."""
    packet: str
    interface: str


class Top(Struct, frozen=True):
    """Shows packet rates, for one service or for all."""

    service: str
    target: Target | None


class Observe(Struct, frozen=True):
    """Shows a running service's packets."""

    service: str
    target: Target | None
    selected: tuple[str, str]
    pattern: str


class Events(Struct, frozen=True):
    """Lists events, for one service or for all."""

    service: str
    target: Target | None
    follows: bool


class DrawService(Struct, frozen=True):
    """Draws a running service."""

    service: str
    target: Target | None
    selected: tuple[str, str]
    output: str
    """The file for the SVG; `-` is standard output. If it is empty, the drawing is text."""


class DrawFpr(Struct, frozen=True):
    """Draws a defined route. `output` is as for DrawService."""

    fpr: Fpr
    output: str


class Help(Struct, frozen=True):
    """Prints the help for one command or PM type, or the list of all."""

    command: str = ""


class Quit(Struct, frozen=True):
    """Ends the session."""


Show = ShowInterfaces | ShowPms | ShowPlatforms | ShowFprs
FileStep = Wanted | DeleteService | ExportFile | ExportService | Imported
Watch = Why | Observe | Top | Events | DrawService | DrawFpr
Step = Send | Ask | WantedFolder | FileStep | Watch | CheckFpr | TraceFpr | Show | Help | Quit
