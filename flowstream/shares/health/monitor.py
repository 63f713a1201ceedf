"""Runs the health checks of all shares, and writes each verdict where packets read it.

The verdicts are in pinned tables, so they stand while the daemon is down.
"""

import contextlib
import logging
import resource
import threading
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from flowsig.fpr import health
from flowsig.fpr.health import Verdict
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.platform_api import Check
from flowsig.pipeline.errors import Refusal
from flowsig.text import quoted
from flowstream.host.netlink import number, u32
from flowstream.host.network import IpAddress, Network
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.replicas.links import Group, Links
from flowstream.replicas.paths import Flag
from flowstream.shares.health.askers import Port
from flowstream.shares.health.relay import Relay
from flowstream.shares.health.targets import TICK, Target, Way, is_hosts, objection
from flowstream.shares.loader import ChainLoader
from flowstream.shares.share import InstalledShare

CHECKS_A_TENANT = 1024
_RELAYS_A_TICK = 100
_IS_HOSTS = "is the host's own, or is reached by way of it"
_BY_ANY_EGRESS = (Verdict.UP, Verdict.UNKNOWN, Verdict.DOWN)
_BY_ALL_REPLICAS = (Verdict.DOWN, Verdict.UP, Verdict.UNCHECKED)
"""Of several verdicts on one back end, the first of these counts."""

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Watch:
    """The checks of one share."""

    share: InstalledShare
    uplinks: dict[int, Target] = field(default_factory=dict)
    back_ends: dict[Check, list[Target]] = field(default_factory=dict)
    """At the tail: a target for each egress."""
    relay: Relay | None = None
    down: set[int] = field(default_factory=set)
    """The positions of the uplinks that are down."""
    verdicts: dict[Check, Verdict] = field(default_factory=dict)
    heard: list[bytes] = field(default_factory=list)

    def targets(self) -> set[Target]:
        return {*self.uplinks.values(), *(e for some in self.back_ends.values() for e in some)}


def _uplinks(share: InstalledShare) -> dict[int, Way]:
    interfaces = enumerate(share.plan.interfaces)
    return {at: Way.by(e, Check("icmp", e.check)) for at, e in interfaces if e.check}


class Monitor:
    """Its public methods are for the daemon's main thread. The checks run in another."""

    def __init__(
        self,
        pins: Pins,
        network: Network,
        chains: ChainLoader,
        links: Links,
        guarded: Collection[int],
    ) -> None:
        self._pins, self._network, self._chains, self._links = pins, network, chains, links
        self._guarded = guarded
        self._watches: dict[int, _Watch] = {}
        self._relaying: deque[_Watch] = deque()
        self._targets: dict[Way, Target] = {}
        self._by_token: dict[int, Target] = {}
        self._ports: dict[tuple[str, int], Port] = {}
        self._cut_off: frozenset[int] = frozenset()
        """The numbers of the shares whose uplinks are all down."""
        self._own = network.own_prefixes
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def admit(self, share: InstalledShare) -> None:
        """Raises Refusal if a new share's uplink may not be checked."""
        for position, way in _uplinks(share).items():
            cause = objection(way.check, share.prefixes, ())
            if cause := cause or _IS_HOSTS * is_hosts(way, self._network.own_prefixes):
                title = share.plan.interfaces[position].title
                raise Refusal(f"{title}: its check's address {way.check.address} {cause}")

    def take(self, share: InstalledShare, earlier: InstalledShare | None) -> None:
        """Starts a share's checks. Until they have a verdict, the last one stands."""
        uplinks = _uplinks(share)
        if not (uplinks or share.checks or any(each.checks for each in share.plan.modules)):
            return
        with self._changed:
            watch = self._watches[share.number] = _Watch(share)
            watch.uplinks = {at: self._target(way, share) for at, way in uplinks.items()}
            self._recall(watch, self._watches.get(earlier.number) if earlier else None)
            if share.checks:
                watch.relay = Relay(self._pins, self._links.sender, share)
                if share.is_tail:
                    self._take_back_ends(watch)
                elif watch.relay.has_peers:
                    self._relaying.append(watch)
            own = (each for module in share.plan.modules for each in module.checks)
            is_relayed = share.is_tail or watch in self._relaying
            if unchecked := set(own) - set(share.checks if is_relayed else ()):
                watch.verdicts |= dict.fromkeys(unchecked, Verdict.UNCHECKED)
                cause = "cannot be reached from the tail's egress as it is, or not by this release"
                share.notes += _notes({cause: sorted(unchecked)})
            self._publish(watch, is_new=True)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="health", daemon=True)
                self._thread.start()
            self._changed.notify()

    def release(self, share: InstalledShare) -> None:
        if share.number not in self._watches:
            return
        with self._changed:
            watch = self._watches.pop(share.number)
            for target in watch.targets():
                target.holders.discard(share.number)
                if not target.holders:
                    target.close()
                    del self._targets[target.way], self._by_token[target.token]
            if watch in self._relaying:
                self._relaying.remove(watch)
            self._cut_off -= {share.number}
            if watch.relay:
                watch.relay.close()
            self._pins[layout.UPLINKS].discard(u32(share.number))

    def faults(self) -> dict[InstalledShare, str]:
        """Names what is down, for each share that has such a thing."""
        with self._changed:
            found = {each.share: health.fault(_down(each)) for each in self._watches.values()}
        return {share: cause for share, cause in found.items() if cause}

    def doubt(self, group: Group) -> Flag:
        """A replica without a live uplink gives way. The probes' thread calls this."""
        has_siblings = group.topology and group.topology.siblings
        return Flag.CUT_OFF if has_siblings and self._cut_off & group.holders.keys() else Flag(0)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._thread:
            self._thread.join()
        for each in self._targets.values():
            each.close()
        for port in self._ports.values():
            port.close()

    def _target(self, way: Way, share: InstalledShare) -> Target:
        if way not in self._targets:
            target = Target(way)
            while target.token in self._by_token:
                target = Target(way)
            target.forbid(is_hosts(way, self._network.own_prefixes))
            self._targets[way] = self._by_token[target.token] = target
        self._targets[way].holders.add(share.number)
        return self._targets[way]

    def _recall(self, watch: _Watch, earlier: _Watch | None) -> None:
        """Reads the verdicts of an earlier process, and takes those of the earlier generation."""
        share = watch.share
        bits = number(self._pins[layout.UPLINKS].get(u32(share.number)) or b"")
        watch.down = {at for rank, at in enumerate(watch.uplinks) if bits >> rank & 1}
        for position, module in enumerate(share.plan.modules):
            if module.checks:
                with self._chains.tables_of(share, position) as tables:
                    watch.verdicts |= module.verdicts(tables)
        if earlier:
            watch.verdicts |= {
                e: earlier.verdicts[e] for e in earlier.verdicts.keys() & share.checks
            }

    def _take_back_ends(self, watch: _Watch) -> None:
        share, refused = watch.share, dict[str, list[Check]]()
        egresses = [e for e in share.plan.interfaces if e.is_egress and not e.is_tunnel]
        room = CHECKS_A_TENANT - self._used_beside(share.key)
        for check in share.checks:
            ways = [Way.by(each, check) for each in egresses]
            cause = objection(check, share.prefixes, self._guarded)
            if not cause and share.prefixes is not None and (room := room - len(ways)) < 0:
                cause = f"is beyond the {CHECKS_A_TENANT} checks that a tenant may have here"
            targets = watch.back_ends[check] = [self._target(e, share) for e in ways if not cause]
            if all(each.verdict is Verdict.UNCHECKED for each in targets):
                refused.setdefault(cause or _IS_HOSTS, []).append(check)
        share.notes += _notes(refused)

    def _used_beside(self, key: ServiceKey) -> int:
        used = Counter[ServiceKey]()
        for watch in self._watches.values():
            if (other := watch.share.key).tenant == key.tenant and other != key:
                used[other] = max(used[other], len(watch.targets()))
        return used.total()

    def _run(self) -> None:
        # Each HTTP request under way takes a descriptor.
        with contextlib.suppress(ValueError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with self._changed:
            while not self._is_closed:
                try:
                    self._tick()
                except Exception:
                    log.exception("the health checks failed")
                    self._changed.wait_for(lambda: self._is_closed, 1)
                self._changed.wait_for(lambda: self._is_closed, TICK)
                if not self._ports:
                    self._changed.wait_for(lambda: self._is_closed or self._watches)

    def _tick(self) -> None:
        before = [each.verdict for each in self._targets.values()]
        if self._own != (own := self._network.own_prefixes):
            self._own = own
            for each in self._targets.values():
                each.forbid(is_hosts(each.way, own))
        self._follow_nics()
        for port in self._ports.values():
            for target in filter(None, map(self._by_token.get, port.answers())):
                target.hear(port, self._source(target))
        changed: set[int] = set()
        for target, verdict in zip(self._targets.values(), before, strict=True):
            place = target.way.nic, target.address.version
            target.tick(self._ports.get(place), self._source(target))
            if target.verdict is not verdict:
                changed |= target.holders
        for _ in range(min(len(self._relaying), _RELAYS_A_TICK)):
            self._relaying.rotate()
            watch = self._relaying[0]
            assert watch.relay
            watch.relay.ask()
            if (heard := watch.relay.heard(self._links.carrying(watch.share))) != watch.heard:
                watch.heard = heard
                changed.add(watch.share.number)
        for holder in changed:
            self._publish(self._watches[holder])

    def _follow_nics(self) -> None:
        links = self._network.links
        places = {(each.way.nic, each.address.version) for each in self._targets.values()}
        wanted: dict[tuple[str, int], int] = {
            place: links[place[0]].index for place in places if place[0] in links
        }
        for place in [e for e, port in self._ports.items() if wanted.get(e) != port.index]:
            self._ports.pop(place).close()
        for place in wanted.keys() - self._ports.keys():
            with contextlib.suppress(OSError):
                self._ports[place] = Port(*place)

    def _source(self, target: Target) -> IpAddress | None:
        own, version = target.way.own, target.address.version
        if own.version == version and int(own):
            return own
        link = self._network.links.get(target.way.nic)
        return self._network.error_source(link, version) if link else None

    def _publish(self, watch: _Watch, is_new: bool = False) -> None:
        share, verdicts = watch.share, dict(watch.verdicts)
        for position, target in watch.uplinks.items():
            if target.verdict:
                (watch.down.add if target.verdict is Verdict.DOWN else watch.down.discard)(position)
        if watch.uplinks:
            bits = sum(1 << rank for rank, at in enumerate(watch.uplinks) if at in watch.down)
            self._pins[layout.UPLINKS][u32(share.number)] = u32(bits)
            if (len(watch.down) == len(watch.uplinks)) != (share.number in self._cut_off):
                self._cut_off ^= {share.number}
        for at, check in enumerate(share.checks):
            if share.is_tail:
                own = {each.verdict for each in watch.back_ends[check]}
                verdict = next((e for e in _BY_ANY_EGRESS if e in own), Verdict.UNCHECKED)
            else:
                told = {each[at] for each in watch.heard}
                verdict = next((e for e in _BY_ALL_REPLICAS if e in told), Verdict.UNKNOWN)
            if verdict:
                verdicts[check] = verdict
        if watch.relay:
            watch.relay.tell(bytes(verdicts.get(each, Verdict.UNKNOWN) for each in share.checks))
        if is_new or verdicts != watch.verdicts:
            for position, module in enumerate(share.plan.modules):
                if module.checks:
                    with self._chains.tables_of(share, position) as tables:
                        module.set_verdicts(tables, verdicts)
            watch.verdicts = verdicts


def _down(watch: _Watch) -> Iterator[str]:
    plan = watch.share.plan
    for each in (plan.interfaces[at] for at in sorted(watch.down)):
        yield f"uplink {quoted(each.name)} ({each.nic})"
    for module in plan.modules:
        for check in module.checks:
            if watch.verdicts.get(check) is Verdict.DOWN:
                yield f"back end {health.name(check)} of PM {quoted(module.pm.name)}"


def _notes(unchecked: dict[str, list[Check]]) -> tuple[str, ...]:
    return tuple(
        f"the back end {health.name(first)} {cause}, so it gets flows without a health check"
        + f"; so do {len(others)} more" * bool(others)
        for cause, (first, *others) in unchecked.items()
    )
