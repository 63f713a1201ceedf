"""Hands the flow state of a PM that moves to the replicator.

To the replicator each such PM is a service of its own, whose path never changes. The source takes
itself for the only one with traffic. The target takes both for such, so it merges the source's
flows into its own, and drops none of them whenever the traffic comes.
"""

from dataclasses import replace

import msgspec

from flowsig.nslp.model import ServiceKey
from flowsig.nslp.platform_api import Transfer
from flowstream.replicas.paths import State, Topology
from flowstream.replication.holdings import Holding
from flowstream.replication.replicator import Replicator
from flowstream.shares.share import InstalledShare


def _key(share: InstalledShare, transfer: Transfer) -> ServiceKey:
    return msgspec.structs.replace(share.key, flow=f"{share.key.flow}\0{transfer.id}")


def take(replicator: Replicator, share: InstalledShare, whole: Holding) -> None:
    """Starts the share's transfers. `whole` is all its flow state."""
    for each in share.transfers:
        key, me, stage = _key(share, each), each.me.platform, (each.me, *each.peers)
        stores = {
            origin: (msgspec.structs.replace(name, service=key, ordinal=0), store)
            for origin, (name, store) in whole.stores.items()
            if (name.pm, name.type) == (each.pm, each.type)
        }
        topology = Topology([stage], me)
        topology.states[me] = State(flags=0)
        topology.path = ((me,) if each.is_source else tuple(e.platform for e in stage),)
        leases = {pin: pm for pin, pm in whole.leases.items() if pm == each.pm}
        # The topologies of routes have even numbers.
        part = replace(whole, key=key, topology=2 * each.id + 1, stores=stores, leases=leases)
        replicator.take(share.number, replace(part, me=each.me, siblings=each.peers), topology)


def release(replicator: Replicator, share: InstalledShare) -> None:
    for each in share.transfers:
        replicator.release(_key(share, each), share.number)
    if not all(each.is_source for each in share.transfers):
        # Flows that came by a transfer have left no notices for the siblings.
        replicator.start_over(share.key)


def awaited(replicator: Replicator, share: InstalledShare) -> str:
    """Says whose flows have yet to come, or returns ""."""
    for each in _arriving(replicator, share):
        standing = replicator.standing(_key(share, each))
        if standing.in_step_for != share.stamp:
            why = standing.fault or "they may need a longer timeout"
            return f"the flows of {each.pm} have not come from {each.peers[0].platform}: {why}"
    return ""


def faults(replicator: Replicator, share: InstalledShare) -> list[str]:
    """Names the flows that have come, and could not be taken."""
    found = (replicator.standing(_key(share, each)).fault for each in _arriving(replicator, share))
    return [f"connections end: {each}" for each in found if each]


def _arriving(replicator: Replicator, share: InstalledShare) -> list[Transfer]:
    is_on = replicator.is_on and share.plan.chain.is_replicated
    return [each for each in share.transfers if is_on and not each.is_source]
