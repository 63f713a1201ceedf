"""Works out what flow state a share has, for its program and for the replicator."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from flowsig.compiler.ir.types import index_key
from flowsig.fpr.moves import REDIRECTS
from flowsig.nslp.model import Pm
from flowsig.nslp.platform_api import Replica, Share
from flowsig.pipeline import notices, redirect
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.plan import Plan
from flowsig.pm.conntrack import tables as t
from flowsig.pm.leases import LEASE
from flowsig.pm.replication import Replicated, replicated
from flowsig.text import quoted
from flowstream.maps.pins import Pins
from flowstream.programs.chain import alias
from flowstream.replication.holdings import Holding
from flowstream.replication.messages import Name
from flowstream.replication.stores import Store, form
from flowstream.shares.share import InstalledShare


def stage_of(stages: Sequence[Sequence[Replica]], platform: str) -> Sequence[Replica]:
    return next((stage for stage in stages if platform in (e.platform for e in stage)), ())


def with_notices(plan: Plan, share: Share) -> Plan:
    """Has the chain leave notices, if it has flow state, and siblings or a PM that moves."""
    is_needed = len(stage_of(share.stages, share.fpro.platform.name)) > 1 or share.transfers
    if not (is_needed and (plan.chain.redirecting or any(map(replicated, plan.modules)))):
        return plan
    return replace(plan, chain=plan.chain._replace(is_replicated=True))


def check_unreplicated(share: InstalledShare) -> None:
    """Refuses a share whose active replicas would give out the same ports."""
    if sum(each.is_active for each in stage_of(share.stages, share.platform)) > 1:
        for module in (each for each in share.plan.modules if LEASE in each.local_tables):
            raise Refusal(
                f"PM {quoted(module.pm.name)} can have active replicas only with "
                "`replication = yes` in [flowstream]"
            )


def holding_of(share: InstalledShare, pins: Pins, folder: Path) -> Holding:
    stores = {}
    for position, pm, ordinal, slot, states in _owners(share):
        for number, state in enumerate(states):
            if state.is_conntrack:
                store = Store(state, setting=pins.conntrack[t.SETTINGS].get(index_key(slot)) or b"")
            else:
                store = Store(state, folder / share.own_tables[alias(position, state.table)])
            name = Name(share.key, pm.name, pm.type, ordinal, state.table.name, form(state))
            origin = notices.ORIGIN.pack(share=share.number, position=position, table=number)
            stores[origin] = name, store
    stage = stage_of(share.stages, share.platform) or [share.transfers[0].me]
    me = next(each for each in stage if each.platform == share.platform)
    siblings = tuple(each for each in stage if each is not me)
    leases = {
        folder / pin: share.plan.modules[at].pm.name
        for at in share.plan.chain.order
        if (pin := share.own_tables.get(alias(at, LEASE)))
    }
    return Holding(share.key, share.stamp, share.topology, me, siblings, stores, leases)


def _owners(share: InstalledShare) -> Iterator[tuple[int, Pm, int, int, tuple[Replicated, ...]]]:
    if share.plan.chain.redirecting:
        yield notices.REDIRECTS, REDIRECTS, 0, share.service_slot, (redirect.REPLICATED,)
    seen = Counter[str]()
    for position in share.plan.chain.order:
        module = share.plan.modules[position]
        pm = module.pm
        yield position, pm, seen[pm.type], share.pm_slots[position], replicated(module)
        seen[pm.type] += 1
