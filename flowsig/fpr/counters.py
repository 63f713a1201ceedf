"""Reads a share's counters: what each PM passed, and what was dropped for which cause."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from flowsig.nslp.uni import ServiceInfo

_NO_DROPS = {
    *("passed", "forwarded", "returned", "fragmented", "bypassed", "flooded", "held", "control"),
    *("copied", "missed", "alerted", "marked"),
    *("opened", "flows", "uncached", "mapped", "hairpinned"),
}


class Tally(NamedTuple):
    """Of one PM, or with no `pm` of the share itself: what it sent on, or dropped between PMs."""

    platform: str
    pm: str
    type: str
    passed: int
    drops: dict[str, int]
    """By cause."""
    others: dict[str, int]

    @property
    def dropped(self) -> int:
        return sum(self.drops.values())


def is_of_platform(name: str) -> bool:
    """Whether it counts for the whole platform."""
    return name.startswith("platform-") and "." not in name


def is_drop(pm_type: str, counter: str) -> bool:
    return counter not in _NO_DROPS and (pm_type, counter) != ("FlowMonitor", "full")


def _tally(platform: str, pm: str, pm_type: str, counted: Mapping[str, int]) -> Tally:
    drops = {name: count for name, count in counted.items() if is_drop(pm_type, name)}
    others = {name: count for name, count in counted.items() if name not in drops}
    passed = others.pop("passed", 0) + others.get("forwarded", 0) + others.get("returned", 0)
    return Tally(platform, pm, pm_type, passed, drops, others)


def of_share(
    platform: str, types: Mapping[str, str], counters: Iterable[tuple[str, int]]
) -> list[Tally]:
    """Those of its PMs that run, and then the share. `types` has each PM's."""
    grouped: dict[str, dict[str, int]] = {}
    for name, count in counters:
        pm, _, counter = name.rpartition(".")
        if not is_of_platform(name):
            grouped.setdefault(pm, {})[counter] = count
    return [
        _tally(platform, pm, types.get(pm, ""), grouped[pm]) for pm in (*types, "") if pm in grouped
    ]


def of_service(service: ServiceInfo) -> list[Tally]:
    """In the order of the route. A platform that did not answer has none."""
    fpros = service.fpr.fpros if service.fpr else ()
    types = {each.platform.name: {pm.name: pm.type for pm in each.pms} for each in fpros}
    tallies = []
    for share in service.shares:
        counted = ((each.name, each.value) for each in share.counters)
        tallies += of_share(share.platform, types.get(share.platform, {}), counted)
    return tallies
