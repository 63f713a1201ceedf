"""Commands for a CDN: which of its servers a user should get, and where to put more."""

import re
from typing import Any, get_args

from flowsig.lang.arguments import ARGUMENTS, Argument, one_of
from flowsig.lang.commands.common import whole_number
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.steps import Ask
from flowsig.lang.table import Group
from flowsig.nslp import broker_api, netpaas
from flowsig.text import quoted, suggestion

WAIT_MS = 60_000


def _figure(_: DataModel, word: str) -> float:
    if not re.fullmatch(r"[0-9]{0,13}\.?[0-9]{1,9}([eE][0-9]{1,2})?", word):
        raise CommandError(f"{quoted(word)} is not a number such as 2.5 or 1e9, without a unit")
    return float(word)


_KEYS = {
    "bandwidth": _figure,
    "cycles": _figure,
    "servers": whole_number,
    "locations": whole_number,
    "goal": one_of(*get_args(netpaas.Goal)).read,
}
_WORDS = (*_KEYS, "existing")

ARGUMENTS["USER"] = ARGUMENTS["SERVER"] = Argument(lambda _, word: word)
ARGUMENTS["CYCLES"] = Argument(_figure)
ARGUMENTS["TERM"] = Argument(lambda _, word: word, lambda _: [f"{key}=" for key in _WORDS])

cdn = Group("NetPaaS")


def _ask(question: netpaas.Question) -> Ask:
    if cause := netpaas.validation_error(question):
        raise CommandError(cause)
    return Ask(broker_api.NetPaas(question), WAIT_MS)


@cdn(
    "netpaas-rank delay|hops|load USER SERVER...",
    "Put servers in order for a user, best first",
    "Each is an address or a prefix. load is that of the fullest link on the path. Servers outside "
    "the broker's domain come last.",
)
def rank(_: DataModel, goal: netpaas.Goal, user: str, *servers: str) -> Ask:
    return _ask(netpaas.Rank(user, servers, goal))


@cdn(
    "netpaas-discover CYCLES [USER...]",
    "List the platforms that have room for a server, nearest to the users first",
    "CYCLES is what one server needs each second, such as 1e9.",
)
def discover(_: DataModel, cycles: float, *users: str) -> Ask:
    return _ask(netpaas.Discover(cycles, users))


@cdn(
    "netpaas-allocate TERM...",
    "Find the best platforms for new servers",
    "It books nothing. A TERM is USER=MBIT, a forecast of demand; or existing=SERVER@MBIT; or "
    "KEY=VALUE. bandwidth (1000 Mbit/s) and cycles (1e9) describe one new server. servers is the "
    "most to add (the fewest that meet the demand). locations is the most platforms to use. goal "
    "is delay, hops or load.",
)
def allocate(model: DataModel, *terms: str) -> Ask:
    demands, existing = [], []
    keys: dict[str, Any] = {}
    for term in terms:
        left, equals, value = term.partition("=")
        key = left.lower()
        if not equals:
            raise CommandError(f"expected USER=MBIT or KEY=VALUE, not {quoted(term)}")
        if key in keys:
            raise CommandError(f"{key} is given twice")
        if key in _KEYS:
            keys[key] = _KEYS[key](model, value)
        elif key == "existing":
            server, at, rate = value.partition("@")
            if not at:
                raise CommandError(f"expected existing=SERVER@MBIT, not {quoted(term)}")
            existing.append((server, _figure(model, rate)))
        elif "." in left or ":" in left:
            demands.append((left, _figure(model, value)))
        else:
            hint = suggestion(left, _WORDS) or f"; there are {', '.join(_WORDS)}"
            raise CommandError(f"unknown key {quoted(left)}{hint}")
    return _ask(netpaas.Allocate(tuple(demands), tuple(existing), **keys))
