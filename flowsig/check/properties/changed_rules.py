"""Which packets an update can affect, if it changes only the rules of firewalls.

Comparing two long lists for all packets is costly, and most packets meet no rule that differs.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from flowsig.check.analysis import Analysis
from flowsig.check.explore import Explorer
from flowsig.check.model.network import Box, Edge, Network
from flowsig.check.packets.templates import PLAIN, Template
from flowsig.compiler.ir.statements import FirstMatch
from flowsig.nslp.model import Fpr
from flowsig.pm.classify.tuple_space import Entry, RuleIndex
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.terms import ones

Changed = dict[RuleIndex, list[Entry]]
"""For the lists of both versions, the entries that the other version lacks."""


def changed_entries(before: Network, after: Network) -> Changed | None:
    """Returns None if anything but the entries of firewalls' lists differs, or their order."""
    if not before.routes or [*map(_bare, before.routes)] != [*map(_bare, after.routes)]:
        return None
    found: Changed = {}
    for old, new in zip(before.boxes, after.boxes, strict=True):
        if old.kind != "PM" or old.module.pm == new.module.pm:
            continue
        if old.module.code_key != new.module.code_key:
            return None
        for pair in zip(_indexes(old), _indexes(new), strict=True):
            was, now = ([(e[0], e[1] & ones(32)) for e in each.entries] for each in pair)
            both = set(was) & set(now)
            is_in_order = [e for e in was if e in both] == [e for e in now if e in both]
            if not is_in_order or (pair[0].unmatched ^ pair[1].unmatched) & ones(32):
                return None
            for index, keys in zip(pair, (was, now), strict=True):
                own = zip(index.entries, keys, strict=True)
                found.setdefault(index, []).extend(e for e, key in own if key not in both)
    return found


def affected(
    analysis: Analysis, changed: Changed, old: Edge, new: Edge
) -> Iterator[tuple[Template, Truth]]:
    """Yields the packets that may match a changed entry, as they are when they get to its list."""
    lists = analysis.machine.lists
    for template in map(analysis.template, PLAIN):
        with lists.blurred() as searches:
            for edge in (old, new):
                Explorer(analysis.machine).explore(edge, template.packets, template.guard)
        yield (
            template,
            analysis.bdd.union(
                search.matching(entry)
                for search in searches
                for entry in search.within(analysis.bdd.true, changed.get(search.index, ()))
            ),
        )


def _bare(route: tuple[Fpr, object]) -> object:
    fpr, limits = route
    fpros = (
        replace(
            e, pms=tuple(replace(pm, config="") if pm.type == "Firewall" else pm for pm in e.pms)
        )
        for e in fpr.fpros
    )
    return tuple(fpros), fpr.sets, limits


def _indexes(box: Box) -> list[RuleIndex]:
    found = (each.index for each in box.code.statements if isinstance(each, FirstMatch))
    return [each for each in found if isinstance(each, RuleIndex)]
