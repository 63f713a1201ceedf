"""Reads a share's counters: what each PM passed, and what was dropped for which cause."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from flowsig.nslp.uni import ServiceInfo

_NO_DROPS = {
    *("passed", "forwarded", "returned", "fragmented", "bypassed", "flooded", "held", "control"),
    *("copied", "missed", "alerted", "marked"),
    *("opened", "flows", "uncached", "mapped", "hairpinned"),
}


class Tally(NamedTuple):
    """The counters of one PM. With no `pm`, they are the share's own, from between its PMs."""

    platform: str
    pm: str
    type: str
    passed: int
    drops: dict[str, int]
    """The dropped packets, by cause."""
    others: dict[str, int]

    @property
    def dropped(self) -> int:
        return sum(self.drops.values())


def is_of_platform(name: str) -> bool:
    """Whether a counter is for the whole platform, and not for one share."""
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
    """Groups a share's counters: a tally for each PM that runs, and then the share's own.

    `types` gives each PM's type.
    """
    grouped: dict[str, dict[str, int]] = {}
    for name, count in counters:
        pm, _, counter = name.rpartition(".")
        if not is_of_platform(name):
            grouped.setdefault(pm, {})[counter] = count
    return [
        _tally(platform, pm, types.get(pm, ""), grouped[pm]) for pm in (*types, "") if pm in grouped
    ]


def of_service(service: ServiceInfo) -> list[Tally]:
    """Returns all tallies of a service, in route order. A platform that did not answer has none."""
    fpros = service.fpr.fpros if service.fpr else ()
    types = {each.platform.name: {pm.name: pm.type for pm in each.pms} for each in fpros}
    tallies = []
    for share in service.shares:
        counted = ((each.name, each.value) for each in share.counters)
        tallies += of_share(share.platform, types.get(share.platform, {}), counted)
    return tallies
