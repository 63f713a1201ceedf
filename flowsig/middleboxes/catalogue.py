"""Declares the PM types, and answers questions about a PM for those who do not run it.

A type's code is imported when it is first needed, since that takes longer than a set-up. So what
the head and the broker must know of every type stands here, in `TYPES`.
"""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from flowsig.middleboxes.simple_queue import SimpleQueue
from flowsig.nslp.broker import WantedPm
from flowsig.nslp.model import Pm
from flowsig.pattern import PatternError
from flowsig.pm import handlers
from flowsig.pm.arguments import Arguments
from flowsig.pm.module import Module
from flowsig.pm.module import PmError as PmError
from flowsig.text import comma_hint, quoted, suggestion


class PmType(NamedTuple):
    """Where a type's code is, and its traits."""

    module: str
    """The module of this package that holds the class of the type's name."""
    cycles: int = 1000
    """The CPU cycles for each packet, as `flowbench cycles` measured them.

    The default is a guess.
    """
    cycles_per_byte: int = 0
    is_plain: bool = False
    """It is common and changes no address, so a route of such PMs is planned without their code."""
    is_passive: bool = False
    """It never drops or changes a packet, so adding it cannot affect an expectation."""
    is_slow_to_compile: bool = False
    """One line of its configuration can make thousands of elements or states."""
    gets_address: bool = False
    """If it has no configuration, a broker gives it an address and ports of the last egress."""
    has_appliance: bool = False
    """Its configuration names NICs, which must be among its tenant's."""
    may_change_family: bool = False
    works_on_frames: bool = False
    """It goes by Ethernet addresses or sessions, so no hash of IP addresses can divide its work."""
    divides_by_client: bool = False
    """It changes addresses, but replicas that have different clients make no flows look alike."""


TYPES = {
    "BRAS": PmType("bras.module", works_on_frames=True),
    "Bridge": PmType("bridge", 150, works_on_frames=True),
    "Click": PmType("click", is_slow_to_compile=True, may_change_family=True),
    "EtherMirror": PmType("wire"),
    "External": PmType("external", has_appliance=True),
    "Firewall": PmType("firewall", 100, is_plain=True),
    "FlowCache": PmType("flow_cache", 100),
    "FlowMonitor": PmType("flow_monitor.module", 100),
    "FlowPinner": PmType("flow_pinner", 30),
    "IDS": PmType("ids", 100, 11, is_slow_to_compile=True),
    "L7Classifier": PmType("l7_classifier", 400, is_slow_to_compile=True),
    "LoadBalancer": PmType("load_balancer.module", 250, divides_by_client=True),
    "Lookup": PmType("lookup"),
    "Mirror": PmType("mirror", is_plain=True, is_passive=True),
    "NAT": PmType("nat.module", 450, gets_address=True, divides_by_client=True),
    "PolicyEnforcer": PmType("policy_enforcer", 30),
    "Router": PmType("router", 100),
    "Shaper": PmType("shaper"),
    "SignatureMatcher": PmType("signature_matcher", 400, is_slow_to_compile=True),
    "SimpleQueue": PmType("simple_queue", 30, is_plain=True),
    "TupleFilter": PmType("tuple_filter", 30),
    "Wire": PmType("wire", 30),
}
_UNKNOWN = PmType("")

_in_use: WeakValueDictionary[Pm, Module] = WeakValueDictionary()


def traits(pm: Pm | WantedPm) -> PmType:
    """Returns the traits of a PM's type.

    An unknown type, which no platform runs, has the defaults.
    """
    return TYPES.get(pm.type, _UNKNOWN)


def is_plain(pm: Pm) -> bool:
    """Whether the PM is known to change no address, without importing its code."""
    return traits(pm).is_plain


def needs_address(pm: Pm | WantedPm) -> bool:
    """Whether a broker has yet to write the PM's configuration."""
    return traits(pm).gets_address and not pm.config.strip()


@functools.cache
def kind(name: str) -> type[Module]:
    """Imports the class of a type. Raises PmError if there is no such type."""
    if name not in TYPES:
        hint = suggestion(name, TYPES) or f"; the types are {', '.join(TYPES)}"
        raise PmError(f"unknown PM type {quoted(name)}{hint}")
    found: type[Module] = getattr(
        importlib.import_module(f"{__package__}.{TYPES[name].module}"), name
    )
    return found


def _unmarked(pm: Pm) -> Pm:
    """Drops a byte-order mark, with which a Python program may have sent a configuration."""
    return replace(pm, config=pm.config[1:]) if pm.config.startswith("\ufeff") else pm


@functools.lru_cache(32)
def configure(pm: Pm) -> Module:
    """Reads a PM's configuration, and returns its module. Raises PmError. Results are cached."""
    pm = _unmarked(pm)
    try:
        return _in_use.get(pm) or _in_use.setdefault(pm, kind(pm.type)(pm))
    except (PatternError, PmError) as error:
        # A Click configuration's elements give their own hints, and a BRAS's may show a password.
        hint = (
            "" if pm.type in ("Click", "BRAS") or "comma" in str(error) else comma_hint(pm.config)
        )
        if hint or isinstance(error, PatternError):
            raise PmError(f"{error}{hint}") from None
        raise


def check(pm: Pm) -> None:
    """Raises PmError if the PM cannot run. The caller is to add the PM's name."""
    configure(pm)


@functools.lru_cache(32)
def refusal(pm: Pm) -> str:
    """Why a request may not bring this PM, or nothing. A stored one loads all the same."""
    try:
        module, pm = kind(pm.type), _unmarked(pm)
        return next(itertools.chain(_repetitions(module, pm), module.refusals(pm)), "")
    except (PatternError, PmError):
        # Its platform says what is wrong with it, or bypasses it if it is not required.
        return ""


def _repetitions(module: type[Module], pm: Pm) -> Iterator[str]:
    if (keywords := module.keywords).names:
        for name in Arguments.of(module.arguments(pm), keywords, rest=True).repeated():
            if name not in keywords.repeatable.split():
                yield f"{name} is given more than once, and only one can count"


@functools.lru_cache(32)
def novelty(pm: Pm) -> str:
    """What the PM does that a platform of the last release would not, or nothing."""
    try:
        return kind(pm.type).novelty(_unmarked(pm))
    except (PatternError, PmError):
        return ""


def longest_hold(pms: Collection[Pm]) -> float:
    """For how many seconds one platform's PMs may hold a packet, all together."""
    seconds, queue = 0.0, 0
    for pm in sorted(pms, key=lambda pm: pm.type != "SimpleQueue"):
        # One that cannot be read was bypassed.
        with contextlib.suppress(PatternError, PmError):
            if pm.type == "SimpleQueue":
                queue = max(queue, SimpleQueue(_unmarked(pm)).capacity)
            elif not is_plain(pm):
                seconds += kind(pm.type).longest_hold(_unmarked(pm), queue)
    return seconds


def losses(pm: Pm, heir: Pm | None) -> Iterator[str]:
    """Which standing connections end if `heir` replaces the PM on its platform, or nothing does."""
    # One that cannot be read was bypassed, or will be refused.
    with contextlib.suppress(PmError):
        earlier = configure(pm)
        if heir is not None:
            yield from configure(heir).losses(earlier)
        elif earlier.persistent_tables or earlier.connections is not None:
            yield "it is removed or renamed, so connections that depend on its state end"


def has_flow_state(pm: Pm) -> bool:
    """Whether the PM has tables that go with it to a replica, or to another platform."""
    # Only a request that moves a PM pays for loading the compiler.
    from flowsig.pm.replication import replicated

    try:
        return bool(replicated(configure(pm)))
    except PmError:
        return False


def describe(pm: Pm) -> list[str]:
    """Returns the PM's rules in force, in order."""
    return configure(pm).describe()


def edited(pm: Pm, handler: str, text: str) -> Pm | None:
    """Returns the PM after a write to a handler, or None if the write changes only its state."""
    found = handlers.find(configure(pm), handler)
    if found.edit is None:
        if found.act is None:
            raise PmError(f"the handler {quoted(handler)} cannot be written")
        return None
    changed = replace(pm, config=found.edit(text))
    check(changed)
    return changed


def rewriter(pm: Pm) -> Module | None:
    """Returns the PM's module if it may change addresses, which other platforms have to know."""
    if is_plain(pm):
        return None
    try:
        return configure(pm) if kind(pm.type).rewritten is not Module.rewritten else None
    except PmError:
        return None
