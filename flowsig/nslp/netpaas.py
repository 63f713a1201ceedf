"""What a CDN asks a broker about its servers, and the answers. See docs/netpaas.md.

Users and servers are addresses or prefixes. The units are those of broker.py.
"""

import ipaddress
from typing import Literal

from msgspec import Struct

from flowsig.text import quoted

Goal = Literal["delay", "hops", "load"]

MAX_ADDRESSES = 1000
MAX_SERVERS = 200
_FIGURES = (0.001, 1e12)


class _Question(
    Struct, frozen=True, forbid_unknown_fields=True, tag_field="ask", tag=str.lower
): ...


class Rank(_Question, frozen=True):
    """Asks which of some servers is best for a user."""

    user: str
    servers: tuple[str, ...]
    goal: Goal = "delay"


class Discover(_Question, frozen=True):
    """Asks which platforms could host a server."""

    cycles: float
    """What one server needs."""
    users: tuple[str, ...] = ()


class Allocate(_Question, frozen=True):
    """Asks where to put new servers for a given demand."""

    demands: tuple[tuple[str, float], ...]
    """Users, each with the Mbit/s that they will fetch."""
    existing: tuple[tuple[str, float], ...] = ()
    """Servers that run already, each with the Mbit/s that it can send."""
    bandwidth: float = 1000.0
    cycles: float = 1e9
    """What one new server sends (`bandwidth`) and needs (`cycles`)."""
    servers: int | None = None
    """The most new servers. None asks for the fewest that meet the demand."""
    locations: int | None = None
    """The most platforms that get any new server."""
    goal: Goal = "delay"


Question = Rank | Discover | Allocate


class Site(Struct, frozen=True, omit_defaults=True):
    """A platform that could host servers.

    A figure that is None does not apply, or is not for tenants.
    """

    platform: str
    servers: int
    users: tuple[str, ...] = ()
    """Those of a discovery to whom no site is nearer."""
    free: float | None = None
    delay: float | None = None
    bandwidth: float | None = None
    """What its new servers would send."""


class Answer(Struct, frozen=True, omit_defaults=True):
    """The answer to any of the questions."""

    ranking: tuple[str, ...] = ()
    sites: tuple[Site, ...] = ()
    mean_delay: float | None = None
    worst_link: float | None = None
    """The share of the fullest link that would be used. These two are not for tenants."""
    is_cut_short: bool = False
    """The search ran out of time, and this is the best that it had found."""


def validation_error(question: Question) -> str:
    """What is wrong with a question in any domain."""
    match question:
        case Rank(user, servers):
            if not servers:
                return "there is no server to rank"
            return _validation_error_of((user,)) or _validation_error_of(servers)
        case Discover(cycles, users):
            return _validation_error_of(users, {"cycles": cycles})
    if not question.demands:
        return "there is no demand; give at least one PREFIX=MBIT"
    if len(question.existing) > MAX_SERVERS:
        return f"the limit is {MAX_SERVERS} existing servers"
    for name, count in (("servers", question.servers), ("locations", question.locations)):
        if count is not None and not 1 <= count <= MAX_SERVERS:
            return f"{name} must be 1 to {MAX_SERVERS}"
    figures = {"bandwidth": question.bandwidth, "cycles": question.cycles}
    for pairs in (question.demands, question.existing):
        rates = {f"the Mbit/s of {quoted(name)}": rate for name, rate in pairs}
        if cause := _validation_error_of(tuple(name for name, _ in pairs), figures | rates):
            return cause
    return ""


def _validation_error_of(
    addresses: tuple[str, ...], figures: dict[str, float] | None = None
) -> str:
    if len(addresses) > MAX_ADDRESSES:
        return f"{len(addresses)} addresses are too many; the limit is {MAX_ADDRESSES}"
    seen = set()
    for each in addresses:
        try:
            network = ipaddress.ip_network(each)
        except ValueError as error:
            why = "; it has host bits set" if "host bits" in str(error) else ""
            return f"{quoted(each)} is not an address or a prefix{why}"
        if "%" in each:
            return f"{quoted(each)} has a zone; leave it out"
        if network in seen:
            return f"{quoted(each)} is named twice"
        seen.add(network)
    least, most = _FIGURES
    for name, figure in (figures or {}).items():
        if not least <= figure <= most:
            return f"{name} must be {least} to {most:.0f}"
    return ""
