"""A broker's API for its own domain: one JSON object a line, a reply for each. docs/broker.md."""

import ipaddress
from typing import Literal

import msgspec
from msgspec import Struct

from flowsig import pattern
from flowsig.nslp.broker import Intent, News, Plan, Registration
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.model import DEFAULT_HEARTBEAT_MS, HEARTBEATS_MS, MAX_REPLICAS, Fpr
from flowsig.nslp.netpaas import Answer, Question
from flowsig.nslp.uni import Outcome
from flowsig.text import quoted

VERSION = 1
ENCRYPTING_VERSION, REPLICATING_VERSION = 2, 3
"""Those of intents with `encrypt` and with replicas, so that a broker refuses what it would ignore.
"""
HEARTBEAT = 0.5
"""Seconds between a platform's registrations."""
MAX_NAME_LENGTH = 128
MAX_CHAIN_LENGTH = 64
MAX_FIGURE = 1e15


class _Request(Struct, frozen=True, kw_only=True, tag_field="op", tag=str.lower):
    version: int = VERSION


class Register(_Request, frozen=True):
    """A platform's heartbeat, with its offer and its reports."""

    registration: Registration
    news: News | None = None
    """None from a platform whose release makes no reports."""


class Complete(_Request, frozen=True):
    """Asks for the gaps in an operator's route to be filled."""

    fpr: Fpr


class Propose(_Request, frozen=True, tag="plan"):
    """Asks for an intent's plan, and books nothing."""

    intent: Intent


class Send(_Request, frozen=True):
    """Asks for an intent to be set up or updated."""

    intent: Intent
    folder: str | None = None
    """The name of the folder that it comes from, or "". Without it, a service keeps its own."""


class Delete(_Request, frozen=True):
    """Asks for a service to be deleted."""

    service: str
    tenant: str


class Show(_Request, frozen=True):
    """Asks for the broker's platforms, bookings and services."""


class Drain(_Request, frozen=True):
    """Asks for all services to be moved off a platform."""

    platform: str


class Undrain(_Request, frozen=True):
    """Lets the broker use a platform again."""

    platform: str


class NetPaas(_Request, frozen=True):
    """Asks a CDN's question about its servers."""

    question: Question


Request = Register | Complete | Propose | Send | Delete | Show | Drain | Undrain | NetPaas

ServiceState = Literal["active", "degraded", "reserved", "changing", "deleting"]


class PlatformInfo(Struct, frozen=True):
    """A platform, as `broker-show` lists it."""

    name: str
    state: str
    """One of `alive`, `drained` and `lost`."""
    capacity: float
    load: float
    booked: float
    silent: float
    """Seconds since this broker heard from it."""


class LinkInfo(Struct, frozen=True):
    """A link, with the Mbit/s that are booked on it."""

    name: str
    booked: float


class ServiceInfo(Struct, frozen=True):
    """A service or a part of one, as `broker-show` lists it."""

    tenant: str
    service: str
    state: ServiceState
    cause: str = ""
    plan: Plan | None = None
    intent: Intent | None = None
    """None for a part that is held for another provider, or is left of an earlier attempt."""
    folder: str = ""
    """The folder that it was applied from. Another caller's is followed by whose it is."""


class Reply(Struct, frozen=True):
    """The answer to any request. Only the fields that the request bears on are set."""

    outcome: Outcome
    cause: str = ""
    constraint: str = ""
    """The constraint that no plan meets."""
    remarks: tuple[str, ...] = ()
    plan: Plan | None = None
    fpr: Fpr | None = None
    provider: str = ""
    platforms: tuple[PlatformInfo, ...] = ()
    links: tuple[LinkInfo, ...] = ()
    services: tuple[ServiceInfo, ...] = ()
    netpaas: Answer | None = None
    version: int = VERSION

    @property
    def ok(self) -> bool:
        return self.outcome in (Outcome.DONE, Outcome.UNCHANGED)


class _Versioned(Struct):
    version: int


def encode(message: Request | Reply) -> bytes:
    """Returns a message as one line of JSON."""
    if isinstance(message, Send | Propose):
        version = max(message.version, _version_for(message.intent))
        message = msgspec.structs.replace(message, version=version)
    return msgspec.json.encode(message) + b"\n"


def _version_for(intent: Intent) -> int:
    if (intent.replicas, intent.heartbeat_ms) != (1, DEFAULT_HEARTBEAT_MS):
        return REPLICATING_VERSION
    return ENCRYPTING_VERSION if intent.encrypt else VERSION


def _decode(line: bytes, kind: object) -> object:
    try:
        version = msgspec.json.decode(line, type=_Versioned).version
        if VERSION <= version <= REPLICATING_VERSION:
            return msgspec.json.decode(line, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DecodeError(f"not a message of the broker's API: {error}") from None
    raise DecodeError(f"the message is of version {version} of the broker's API, not {VERSION}")


def decode_request(line: bytes) -> Request:
    """Reads a request, or raises DecodeError."""
    request = _decode(line, Request)
    assert isinstance(request, Request)
    return request


def decode_reply(line: bytes) -> Reply:
    """Reads a reply, or raises DecodeError."""
    reply = _decode(line, Reply)
    assert isinstance(reply, Reply)
    return reply


def validation_error(intent: Intent) -> str:
    """Says what is wrong with an intent in any domain. It does not look at PMs' configurations."""
    names = [pm.name for pm in intent.chain]
    if not all(
        0 < len(each) <= MAX_NAME_LENGTH for each in (intent.service, intent.tenant, *names)
    ):
        return f"a service id, a tenant and a PM's name have 1 to {MAX_NAME_LENGTH} characters"
    if len(names) > MAX_CHAIN_LENGTH:
        return f"{len(names)} PMs are too many for a chain; the limit is {MAX_CHAIN_LENGTH}"
    if twice := [name for name in names if names.count(name) > 1]:
        return f"two PMs are named {quoted(twice[0])}"
    try:
        ends = [ipaddress.ip_network(each) for each in (intent.source, intent.destination)]
        if intent.only:
            pattern.parse_filter(intent.only)
    except (ValueError, pattern.PatternError) as error:
        return str(error)
    if "%" in intent.source + intent.destination:
        return "an end point has no zone"
    if ends[0].version != ends[1].version:
        return "one end point is IPv4, and the other IPv6"
    if not 0 < intent.bandwidth <= MAX_FIGURE:
        return "the bandwidth must be above 0"
    if not 20 <= intent.packet_size <= 65_535:
        return "the packet size must be 20 to 65535 bytes"
    if intent.most_delay is not None and not 0 <= intent.most_delay <= MAX_FIGURE:
        return "the delay must be 0 or more"
    if not all(0 <= pm.cycles <= MAX_FIGURE for pm in intent.chain):
        return "a PM's cycles must be 0 or more"
    if not 1 <= intent.replicas <= MAX_REPLICAS:
        return f"a stage has 1 to {MAX_REPLICAS} replicas"
    if intent.heartbeat_ms not in HEARTBEATS_MS:
        return f"the heartbeat must be from {HEARTBEATS_MS[0]} to {HEARTBEATS_MS[-1]} ms"
    if any(each.interface for each in intent.expectations or ()):
        return "an intent's expectation cannot name an interface: the broker chooses those"
    return ""
