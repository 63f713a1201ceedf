"""The PM types by name. A type's module is loaded when it is first used."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Iterator
from weakref import WeakValueDictionary

from msgspec.structs import replace

from flowsig.fpr.traffic import PLAIN_PMS
from flowsig.nslp.model import Pm
from flowsig.pattern import PatternError
from flowsig.pm import handlers
from flowsig.pm.arguments import Arguments
from flowsig.pm.module import Module, PmError
from flowsig.text import comma_hint, quoted, suggestion

__all__ = [
    "TYPES",
    "PmError",
    "check",
    "configure",
    "describe",
    "edited",
    "kind",
    "losses",
    "refusal",
    "rewriter",
]

_HOMES = {
    "BRAS": "bras.module",
    "Bridge": "bridge",
    "Click": "click",
    "EtherMirror": "wire",
    "External": "external",
    "Firewall": "firewall",
    "FlowCache": "flow_cache",
    "FlowMonitor": "flow_monitor.module",
    "FlowPinner": "flow_pinner",
    "IDS": "ids",
    "L7Classifier": "l7_classifier",
    "LoadBalancer": "load_balancer.module",
    "Lookup": "lookup",
    "Mirror": "mirror",
    "NAT": "nat.module",
    "PolicyEnforcer": "policy_enforcer",
    "Router": "router",
    "Shaper": "shaper",
    "SignatureMatcher": "signature_matcher",
    "SimpleQueue": "simple_queue",
    "TupleFilter": "tuple_filter",
    "Wire": "wire",
}
TYPES = tuple(_HOMES)

_in_use: WeakValueDictionary[Pm, Module] = WeakValueDictionary()


@functools.cache
def kind(name: str) -> type[Module]:
    if name not in _HOMES:
        hint = suggestion(name, TYPES) or f"; the types are {', '.join(TYPES)}"
        raise PmError(f"unknown PM type {quoted(name)}{hint}")
    found: type[Module] = getattr(importlib.import_module(f"{__package__}.{_HOMES[name]}"), name)
    return found


@functools.lru_cache(32)
def configure(pm: Pm) -> Module:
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
    """Raises PmError with the cause. The caller names the PM."""
    configure(pm)


def refusal(pm: Pm) -> str:
    """Why a request may not bring this PM, or nothing. A stored one loads all the same."""
    try:
        module = kind(pm.type)
        return next(itertools.chain(_repetitions(module, pm), module.refusals(pm)), "")
    except (PatternError, PmError):
        # Its platform says what is wrong with it, or bypasses it if it is not required.
        return ""


def _repetitions(module: type[Module], pm: Pm) -> Iterator[str]:
    if (keywords := module.keywords).names:
        for name in Arguments.of(module.arguments(pm), keywords, rest=True).repeated():
            if name not in keywords.repeatable.split():
                yield f"{name} is given more than once, and only one can count"


def novelty(pm: Pm) -> str:
    """What the PM does that a platform of the last release would not, or nothing."""
    try:
        return kind(pm.type).novelty(pm)
    except (PatternError, PmError):
        return ""


def losses(pm: Pm, heir: Pm | None) -> Iterator[str]:
    """Which standing connections end if `heir` replaces the PM on its platform, or nothing does."""
    # One that cannot be read was bypassed, or will be refused.
    with contextlib.suppress(PmError):
        earlier = configure(pm)
        if heir is not None:
            yield from configure(heir).losses(earlier)
        elif earlier.lasting or earlier.connections is not None:
            yield "it is removed, renamed or moved, so connections that depend on its state end"


def describe(pm: Pm) -> list[str]:
    """The rules in force, in order."""
    return configure(pm).describe()


def edited(pm: Pm, handler: str, text: str) -> Pm | None:
    """The PM after a write to that handler, or None if the write changes its state alone."""
    found = handlers.find(configure(pm), handler)
    if found.edit is None:
        if found.act is None:
            raise PmError(f"the handler {quoted(handler)} cannot be written")
        return None
    changed = replace(pm, config=found.edit(text))
    check(changed)
    return changed


def rewriter(pm: Pm) -> Module | None:
    """The PM, if it can run and may change addresses: other platforms have to know of those."""
    if pm.type in PLAIN_PMS:
        return None
    try:
        return configure(pm) if kind(pm.type).rewritten is not Module.rewritten else None
    except PmError:
        return None
