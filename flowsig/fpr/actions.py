"""Declares each kind of action once.

Its command, its key in a service file, its validation and its description follow from `ACTIONS`.
What it does to packets is in `flowsig.pipeline`.
"""

import re
from collections.abc import Callable, Mapping
from ipaddress import ip_network
from typing import NamedTuple

from msgspec.structs import replace

from flowsig import pattern
from flowsig.fpr import protection
from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp.model import DEFAULT_DNS_TTL, Action, ActionKind, Direction
from flowsig.text import address_and_port, quoted

MAX_TTL = 2**31 - 1  # RFC 2181 section 8
MAX_TUNNEL_ID = 2**24 - 1

_HOSTNAME = re.compile(r"(?=.{1,254}$)(?:(?!-)[\w-]{1,63}(?<!-)(?:\.|$))+", re.ASCII)


class Part(NamedTuple):
    """One key of the table that stands for an action in a service file."""

    field: str
    """The field of `Action` that it sets."""
    about: str
    default: int | str | None = None
    """Without a default, the key is required."""


class FileKey(NamedTuple):
    """How an action is written on an interface of a service file."""

    name: str
    about: str
    short: str = ""
    """The field that a plain text sets, if the action can be written as one."""
    parts: Mapping[str, Part] = {}
    """The keys of its table, if it can be written as one."""
    repeats: bool = True


class ActionType(NamedTuple):
    """All that the languages and the validation know of one kind of action.

    A field named `destination` stands for `address` and `port` together, as in 192.0.2.1:80.
    """

    arguments: Mapping[str, str]
    """The words of its command's usage after NAME, each with the field of `Action` that it sets."""
    summary: str
    effect: Callable[[Action], str]
    """Says in a few words what an action does, for lists and graphs."""
    details: str = ""
    direction: Direction | None = None
    """The side on which its interface must be. None allows both."""
    key: FileKey | None = None
    check: Callable[[Action], object] = lambda _: None
    """Raises InvalidFpr or PatternError if the action makes no sense by itself."""
    defaults: Mapping[str, int] = {}
    """For the fields whose arguments may be left out."""
    has_address: bool = False
    """Its `address` must be that of one host."""
    is_tunnel: bool = False
    """Its interface carries one tunnel, and nothing else."""
    is_one_per_family: bool = False
    works_at_tunnel: bool = True
    not_in_wire: str = ""
    """Why a bump in the wire cannot have it, if it cannot."""
    hides_origin: bool = False
    """Behind it, the NIC by which a packet entered the route is no longer known."""


def _require(holds: object, cause: str) -> None:
    if not holds:
        raise InvalidFpr(cause)


def _check_reroute(action: Action) -> None:
    pattern.parse(action.pattern)
    _require(action.other_interface != action.interface, "it needs two different egresses")


def _check_dns(action: Action) -> None:
    _require(_HOSTNAME.fullmatch(action.hostname), f"{quoted(action.hostname)} is not a host name")
    _require(0 <= action.ttl <= MAX_TTL, f"the TTL must be 0 to {MAX_TTL}")


def _check_prefix(action: Action) -> None:
    try:
        ip_network(action.prefix)
    except ValueError:
        raise InvalidFpr(f"{quoted(action.prefix)} is not a prefix without host bits") from None
    _require("%" not in action.prefix, "a prefix has no zone")


def _check_border(action: Action) -> None:
    _require(0 < action.tunnel_id <= MAX_TUNNEL_ID, f"the tunnel id must be 1 to {MAX_TUNNEL_ID}")
    protection.check_border(action)


# A service file's actions come into the FPR in this order, so a new one goes at the end.
ACTIONS = {
    ActionKind.TUN_DOWNSTREAM: ActionType(
        {"PEER-ACTION": "peer_action", "EGRESS": "interface", "REMOTE-INGRESS": "other_interface"},
        "Define the end of a tunnel that leads to the next platform",
        lambda action: f"to {action.other_interface} ({action.peer_action})",
        "PEER-ACTION is the upstream action at the other end. It may be defined later.",
        Direction.EGRESS,
        is_tunnel=True,
    ),
    ActionKind.TUN_UPSTREAM: ActionType(
        {"PEER-ACTION": "peer_action", "INGRESS": "interface", "REMOTE-EGRESS": "other_interface"},
        "Define the end of a tunnel that comes from the previous platform",
        lambda action: f"from {action.other_interface} ({action.peer_action})",
        "PEER-ACTION is the downstream action at the other end. It may be defined later.",
        Direction.INGRESS,
        is_tunnel=True,
    ),
    ActionKind.FILTER: ActionType(
        {"INGRESS": "interface", "PATTERN": "pattern"},
        "Let only matching traffic enter",
        lambda action: f"only {action.pattern}",
        "The pattern may use prefixes, protocols and port ranges.",
        Direction.INGRESS,
        FileKey("filter", "Only traffic that matches enters.", "pattern"),
        lambda action: pattern.parse_filter(action.pattern),
        works_at_tunnel=False,
    ),
    ActionKind.FORWARD: ActionType(
        {"EGRESS": "interface", "NEXT-HOP": "address"},
        "Send traffic towards a next hop",
        lambda action: f"via {action.address}",
        direction=Direction.EGRESS,
        key=FileKey(
            "next-hop", "Send traffic towards this address; one for each family.", "address"
        ),
        has_address=True,
        is_one_per_family=True,
        works_at_tunnel=False,
        not_in_wire="a wire has no next hop",
    ),
    ActionKind.REDIRECT: ActionType(
        {"EXTERNAL-INTERFACE": "interface", "ADDRESS[:PORT]": "destination"},
        "Rewrite the destination, and the source of replies",
        lambda action: f"to {action.address}" + f" port {action.port}" * bool(action.port),
        "With a port, an IPv6 address goes in square brackets.",
        key=FileKey(
            "redirect",
            "Rewrite the destination to `ADDRESS[:PORT]`; one for each family.",
            "destination",
        ),
        check=lambda action: _require(0 <= action.port < 65536, "the port must be at most 65535"),
        has_address=True,
        is_one_per_family=True,
        not_in_wire="a wire changes no frame",
        hides_origin=True,
    ),
    ActionKind.REROUTE: ActionType(
        {"EGRESS": "interface", "OTHER-EGRESS": "other_interface", "PATTERN": "pattern"},
        "Send matching traffic by another egress",
        lambda action: f"by {action.other_interface} if {action.pattern}",
        direction=Direction.EGRESS,
        key=FileKey(
            "reroute",
            "Send some traffic by another egress.",
            parts={
                "match": Part("pattern", "A pattern."),
                "by": Part(
                    "other_interface", "The name of the egress by which such traffic leaves."
                ),
            },
        ),
        check=_check_reroute,
        hides_origin=True,
    ),
    ActionKind.ATTRACT_DNS: ActionType(
        {"INGRESS": "interface", "HOSTNAME": "hostname", "[TTL]": "ttl"},
        "Make a host name resolve to an ingress while the service stands",
        lambda action: f"{action.hostname}, TTL {action.ttl} s",
        f"TTL is in seconds; the default is {DEFAULT_DNS_TTL}.",
        Direction.INGRESS,
        FileKey(
            "dns",
            "A host name that resolves to this ingress.",
            "hostname",
            {
                "name": Part("hostname", "The host name."),
                "ttl": Part("ttl", "In seconds.", DEFAULT_DNS_TTL),
            },
        ),
        _check_dns,
        {"ttl": DEFAULT_DNS_TTL},
        works_at_tunnel=False,
        not_in_wire="a wire has no address",
    ),
    ActionKind.TUN_BORDER: ActionType(
        {
            "EXTERNAL-INTERFACE": "interface",
            "PEER-ADDRESS": "address",
            "TUNNEL-ID": "tunnel_id",
            "[SECRET]": "secret",
            "[OWN-KEY": "own_key",
            "PEER-KEY": "peer_key",
            "PEER-PORT]": "peer_port",
        },
        "Begin or end the route in a tunnel to another domain",
        lambda action: f"with {action.address}, id {action.tunnel_id}",
        "The other domain's service names this interface's address, and the same id and secret. "
        "SECRET is 16 random hexadecimal digits, or the word open; a new border needs either. "
        "With the public keys of both ends, which border-key shows, the tunnel is encrypted.",
        key=FileKey(
            "border",
            "Begin or end the route in a tunnel to another domain.",
            parts={
                "peer": Part("address", "The address of the tunnel's other end."),
                "id": Part("tunnel_id", "The tunnel's id, which the other domain names too."),
                "secret": Part(
                    "secret",
                    "16 random hexadecimal digits that the other domain has too, or `open`. "
                    "A new border needs it.",
                    "",
                ),
                "own-key": Part("own_key", "To encrypt: what `border-key` shows here.", ""),
                "peer-key": Part("peer_key", "To encrypt: what `border-key` shows there.", ""),
                "peer-port": Part("peer_port", "To encrypt: the port of `peer-key`.", 0),
            },
            repeats=False,
        ),
        check=_check_border,
        has_address=True,
        is_tunnel=True,
        hides_origin=True,
    ),
    ActionKind.FLOATING: ActionType(
        {"EXTERNAL-INTERFACE": "interface", "ADDRESS": "address"},
        "Give a head or a tail an address that moves to its standby, by VRRP",
        lambda action: f"at {action.address}",
        "Routers use it as their next hop. The platform's standbys share the action.",
        key=FileKey(
            "floating",
            "With a replica of this head or tail: an address that the replica which carries the "
            "traffic has; one for each family.",
            "address",
        ),
        has_address=True,
        is_one_per_family=True,
        works_at_tunnel=False,
        not_in_wire="a wire has no address",
    ),
    ActionKind.ANNOUNCE: ActionType(
        {"EXTERNAL-INTERFACE": "interface", "ROUTE": "prefix"},
        "Have routers send a prefix to the head or the tail that carries the traffic, by BGP",
        lambda action: f"for {action.prefix}",
        "ROUTE is a prefix. The platform's standbys share the action.",
        key=FileKey(
            "announce",
            "With a replica of this head or tail: a prefix that BGP routers there are to send to "
            "the replicas which carry the traffic.",
            "prefix",
        ),
        check=_check_prefix,
        works_at_tunnel=False,
        not_in_wire="a wire has no address",
    ),
    ActionKind.CHECK: ActionType(
        {"EGRESS": "interface", "ADDRESS": "address"},
        "Use an egress only while an address answers pings through it",
        lambda action: f"while {action.address} answers",
        "Meanwhile its traffic takes the platform's first live egress that has a check.",
        Direction.EGRESS,
        FileKey(
            "check",
            "Use it only while this address answers pings through it, and else the first live "
            "egress with a `check`.",
            "address",
            repeats=False,
        ),
        has_address=True,
        works_at_tunnel=False,
        not_in_wire="a wire has no address",
        hides_origin=True,
    ),
}

TUNNELS = frozenset(kind for kind, each in ACTIONS.items() if each.is_tunnel)
INNER_TUNNELS = TUNNELS - {ActionKind.TUN_BORDER}
"""The kinds that join two platforms of one route."""


def effect(action: Action) -> str:
    """Says in a few words what the action does."""
    return ACTIONS[action.kind].effect(action)


def with_fields(action: Action, values: Mapping[str, object]) -> Action:
    """Sets fields by the names that an `ActionType` gives them, after the type's defaults."""
    fields = {**ACTIONS[action.kind].defaults, **values}
    if isinstance(destination := fields.pop("destination", None), tuple):
        fields["address"], fields["port"] = destination
    if isinstance(secret := fields.get("secret"), str):
        is_open = secret.lower() == protection.OPEN
        fields |= {"secret": "" if is_open else secret.lower(), "is_open": is_open}
    return replace(action, **fields)


def as_written(action: Action, key: FileKey) -> object:
    """The action's value in a service file, in the short form where that says it all."""

    def value(field: str) -> object:
        if field == "destination":
            return address_and_port(action.address, action.port)
        if field == "secret":
            return protection.OPEN if action.is_open else protection.fingerprint(action.secret)
        found = getattr(action, field)
        return found.strip() if field == "pattern" else found

    others = (part for part in key.parts.values() if part.field != key.short)
    if key.short and all(value(part.field) == part.default for part in others):
        return value(key.short)
    values = {name: value(part.field) for name, part in key.parts.items()}
    return {name: each for name, each in values.items() if each != key.parts[name].default}
