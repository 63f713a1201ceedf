"""Installs shares in the kernel, switches between them, and takes them out again."""

import itertools
import struct
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, TypeVar

from flowsig.bpf.programs import Hook
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.platform_api import Share
from flowstream.ends.roles import Ends
from flowstream.host.netlink import u32
from flowstream.host.network import Endpoint, Network
from flowstream.maps import counters, interfaces
from flowstream.maps.antispoof import AntispoofSets
from flowstream.maps.array_cache import CachedMap
from flowstream.maps.classifier import Classifier
from flowstream.maps.nics import Nics, check_use
from flowstream.maps.pins import Pins
from flowstream.maps.sweeping import Sweeper
from flowstream.programs import layout
from flowstream.programs.enums import Exit, Stage
from flowstream.refcount import RefCounter
from flowstream.replicas.draining import Draining
from flowstream.replicas.links import Links
from flowstream.replication.replicator import Replicator
from flowstream.shares import flow_state, host_ports, sets, transfers
from flowstream.shares.appliances import Appliances
from flowstream.shares.claims import Claims
from flowstream.shares.health.monitor import Monitor
from flowstream.shares.id_pool import IdPool
from flowstream.shares.loader import ChainLoader, compiled
from flowstream.shares.recording.observers import Observers
from flowstream.shares.recording.packet_log import PacketLog
from flowstream.shares.saved import Document, Documents
from flowstream.shares.share import InstalledShare, blaming, check_tunnel_ids, draft_of
from flowstream.shares.slow_path import SlowPath
from flowstream.shares.zones import Zones
from flowstream.wireguard.carriers import Carriers

_Outer = TypeVar("_Outer")
_Inner = TypeVar("_Inner")


class Shares:
    """All installed shares. At the start it adopts those that an earlier process saved."""

    def __init__(
        self,
        network: Network,
        pins: Pins,
        nics: Nics,
        chains: ChainLoader,
        slow_path: SlowPath,
        zones: Zones,
        carriers: Carriers,
        ends: Ends,
        replicator: Replicator,
        draining: Draining,
        guarded_ports: Collection[int],
    ) -> None:
        self.zones, self.carriers = zones, carriers
        self._network, self._pins, self._nics = network, pins, nics
        self.chains, self._slow_path = chains, slow_path
        self.appliances = Appliances(pins, nics, chains)
        self.documents = Documents(pins[layout.DOCUMENTS])
        self.by_key: dict[ServiceKey, dict[int, InstalledShare]] = {}
        self.by_endpoint: dict[Endpoint, dict[InstalledShare, None]] = {}
        self._by_tunnel: dict[int, dict[InstalledShare, None]] = {}
        self._classifier = Classifier(pins)
        self.packet_log, self.observers = PacketLog(pins, chains), Observers(pins)
        in_array = layout.COUNTERS.capacity - 1
        self._slots = IdPool("services and PMs", range(1, layout.MAX_SLOTS), in_array)
        self._tenants = IdPool("tenants", range(1, layout.TENANTS.capacity))
        self._sweeper = Sweeper(pins)
        self._claims, self._host_ports = Claims(), host_ports.HostPorts(pins)
        cached = CachedMap(pins[layout.INTERFACES], pins[layout.INTERFACE_CACHE])
        self._interfaces = interfaces.SharedInterfaces(cached)
        self._antispoof = AntispoofSets(pins[layout.ANTISPOOF])
        self._paths: dict[Endpoint, interfaces.Path] = {}
        self.links, self.ends = Links(pins), ends
        self.links.doubts.append(self.ends.doubt)
        self.links.followers.append(self.ends.follow)
        self.health = Monitor(pins, network, chains, self.links, guarded_ports)
        self.replicator = replicator
        self.links.doubts += replicator.doubt, draining.doubt, self.health.doubt
        self._echoes, self._echo_rows = RefCounter(), dict[bytes, bytes]()
        found = self.documents.recover()
        self._numbers = itertools.count(max((number for number, _ in found), default=0) + 1)
        self._openings = itertools.count(max((opened for _, opened in found), default=0) + 1)
        self._adopt(found)
        carriers.finish_adopting()
        self.ends.finish_adopting()

    def __iter__(self) -> Iterator[InstalledShare]:
        return (each for stamps in self.by_key.values() for each in stamps.values())

    def find(self, key: ServiceKey, stamp: int) -> InstalledShare | None:
        return self.by_key.get(key, {}).get(stamp)

    def draft(self, share: Share, number: int | None = None) -> InstalledShare:
        """Works out what the share needs, without reserving or writing anything."""
        is_adopted = number is not None
        number = number or next(self._numbers) % 2**32 or 1
        draft = draft_of(share, number, partial(self._nics.is_whole, is_adopted=is_adopted))
        draft.sets = share.sets
        if self.replicator.is_on:
            draft.plan = flow_state.with_notices(draft.plan, share)
        elif not is_adopted:
            flow_state.check_unreplicated(draft)
        return draft

    def install(self, draft: InstalledShare, share: Share, activate: bool) -> None:
        """Reserves, saves and writes the share. If any step fails, all of it is undone."""
        check_tunnel_ids(draft, lambda number: self._by_tunnel.get(number, ()))
        try:
            earlier = max(self.by_key.get(draft.key, {}).values(), key=_precedence, default=None)
            self.zones.inherit(draft, earlier)
            self._reserve(draft, None)
            slots = (draft.program, draft.service_slot, draft.pm_slots)
            self.documents.write(draft.number, Document(share, *slots, draft.adopted))
            if share.by_admin:
                host_ports.reserve(draft.claims)
            self._write(draft, earlier)
            for name in {claim.nic for claim in (*draft.claims, *draft.hairpins)}:
                self._nics.follow_claims(name)
            names = {name for _, row in draft.rows() for name in row.endpoint.devices}
            nics = [self._nics.by_name[name] for name in names]
            warnings = (self._nics.write_if_new(nic) for nic in nics)
            draft.notes += tuple(filter(None, warnings))
            self._classifier.commit()
            if activate:
                self.activate(draft)
        except BaseException:
            self.remove(draft)
            raise

    def check(self, draft: InstalledShare, without: Collection[ServiceKey]) -> None:
        """Refuses what `install` would, if the services in `without` were gone. It takes nothing.

        Only the kernel itself is not asked, so this cannot tell that it is out of memory.
        """

        def users(number: int) -> list[InstalledShare]:
            found = self._by_tunnel.get(number, ()) if number in draft.borders else ()
            return [each for each in found if each.key not in without]

        check_tunnel_ids(draft, users)
        sets.choose(draft, compiled(draft.plan.chain, Hook.TC).sets)
        for tunnel in (each for each in draft.encrypted if each.is_border):
            self.carriers.check(draft.key, tunnel)
        for claim in draft.claims:
            self._claims.check(claim, draft.key, without)
        gone = {e.number for key in without for e in self.by_key.get(key, {}).values()}
        for position, interface in enumerate(draft.plan.interfaces):
            nic = self._nics.by_name.get(interface.nic)
            with blaming(interface):
                if nic and not nic.users <= gone:
                    check_use(nic.name, nic.listening, draft.listening(position)[1])
                # No NIC has the number 0, so there only the limits count.
                for entry in draft.entries_at(position, nic.number if nic else 0):
                    self._classifier.check(entry, without)
        self.appliances.check(draft, without)

    def activate(self, share: InstalledShare) -> None:
        """Switches the service's traffic to this generation, with no gap."""
        if share.is_active:
            return
        earlier = [each for each in self.by_key[share.key].values() if each.is_active]
        self.documents.set_opened(share.number, next(self._openings))
        self._open(share.key, share)
        try:
            self._classifier.commit()
        except OSError:
            self._open(share.key, next(iter(earlier), None))
            self._classifier.commit()
            self.documents.set_opened(share.number, 0)
            raise
        for each in earlier:
            self.documents.set_opened(each.number, 0)

    def remove(self, share: InstalledShare) -> None:
        """Takes the share out of the kernel, even if it was installed only in part."""
        pins, holder = self._pins, share.number
        for entry in share.entries:
            self._classifier.release(entry)
        share.entries.clear()
        self._classifier.commit()
        self.health.release(share)
        self.appliances.release(share)
        self._host_ports.release(holder)
        self.packet_log.release(share)
        self.observers.release(share)
        for claim in (*share.claims, *share.hairpins):
            self._claims.release(claim, holder)
            self._nics.unclaim(claim.nic, claim.address, holder)
        self.ends.release(holder)
        self.links.release(share)
        transfers.release(self.replicator, share)
        self.replicator.release(share.key, holder)
        for link in share.links:
            self._interfaces.release(link.for_probes, holder)
            if self._echoes.release(ends := interfaces.ends_key(link.row.endpoint, 0), holder):
                self._echo_rows.pop(ends, None)
                pins[layout.MORE_TUNNELS].discard(ends)
            if not link.step:
                self._leave(link.row.endpoint, share)
        for position, row in share.rows():
            number, endpoint = share.tunnel_ids[position], row.endpoint
            if number is not None and row.rank:
                pins[layout.MORE_TUNNELS].discard(interfaces.ends_key(endpoint, number))
            elif number is not None and share in self._by_tunnel.get(number, ()):
                _drop(self._by_tunnel, number, share)
                if share.is_active or number not in self._by_tunnel:
                    pins[layout.TUNNELS].discard(u32(number))
            pins[layout.INTERFACES].discard(share.interface_key(position, row.rank))
            self._interfaces.release(row, holder)
            for device in endpoint.devices:
                self._nics.release(device, holder)
            self._leave(endpoint, share)
        self.carriers.release(holder)
        pins[layout.PMS].discard(u32(holder))
        for row_key, _ in share.redirect_rows():
            pins[layout.REDIRECTS].discard(row_key)
        for antispoof_set in share.antispoof_sets:
            self._antispoof.release(antispoof_set, holder)
        self._slow_path.release(share)
        self.chains.release(share)
        self.zones.release(share)
        for key in share.pm_keys():
            if (slot := self._slots.release(key, holder)) is not None:
                counters.end_capture(pins, slot)
                self.zones.forget_slot(slot)
                counters.end_counters(pins, slot)
        _drop(self.by_key, share.key, share.stamp)
        if (tenant := self._tenants.release(share.key.tenant, holder)) is not None:
            self._sweeper.forget_tenant(tenant)
        if (slot := self._slots.release(share.key, holder)) is not None:
            if not self.by_key:
                self._sweeper.forget_the_rest()
            if counters.counters(pins, slot, layout.SERVICE_COUNTERS)["fragmented"]:
                self._sweeper.forget(slot)
            counters.end_counters(pins, slot)
            pins[layout.RARE].discard(u32(slot))
            self.observers.forget(slot)
            self.zones.forget_slot(slot)
        self.documents.delete(holder)

    def sweep(self) -> None:
        self._classifier.stop_learning()
        self._sweeper.sweep(self._slots)
        self._slow_path.queues.sweep(self._slots)
        self._classifier.sweep()
        self.zones.sweep()
        self._host_ports.follow()
        self.observers.sweep()

    def follow_routes(self) -> None:
        """Gives tunnels the MTU and the encapsulation that their routes call for now."""
        self._network.forget_old_statuses()
        earlier = self._paths
        self._paths = {each: self._nics.path(each) for each in self.by_endpoint}
        for endpoint, path in self._paths.items():
            if path != earlier.get(endpoint):
                for share in self.by_endpoint[endpoint]:
                    self._write_interfaces(share)

    def _adopt(self, found: list[tuple[int, int]]) -> None:
        adopted = []
        for number, opened in found:
            document = self.documents.read(number)
            share = self.draft(document.share, number)
            self.zones.resume(share, document.adopted)
            self._reserve(share, document)
            self._write(share, None)
            for entry in share.entries:
                self._classifier.shut(entry)
            adopted.append((opened, number, share))
        opened_once = [share for opened, _, share in sorted(adopted) if opened]
        for share in opened_once:
            self._open(share.key, share)
        self._classifier.commit()
        for share in opened_once:
            if not share.is_active:
                self.documents.set_opened(share.number, 0)

    def _reserve(self, share: InstalledShare, adopted: Document | None) -> None:
        """Takes the numbers, claims, NICs and matches that the share needs, or raises Refusal."""
        holder, plan = share.number, share.plan
        self.by_key.setdefault(share.key, {})[share.stamp] = share
        self.chains.reserve(share, adopted.program if adopted else None)
        earlier = (adopted.service_slot, *adopted.pm_slots) if adopted else itertools.repeat(None)
        service_slot, *pm_slots = (
            self._slots.take(key, holder, slot)
            for key, slot in zip((share.key, *share.pm_keys()), earlier, strict=False)
        )
        share.service_slot, share.pm_slots = service_slot, tuple(pm_slots)
        share.tenant_number = self._tenants.take(share.key.tenant, holder)
        self.carriers.take(holder, share.key, share.encrypted, is_new=not adopted)
        for claim in share.claims:
            if not adopted:
                self._claims.check(claim, share.key)
            self._claims.take(claim, share.key, holder)
        for position, interface in enumerate(plan.interfaces):
            self.by_endpoint.setdefault(share.endpoints[position], {})[share] = None
            if (number := share.tunnel_ids[position]) is not None:
                self._by_tunnel.setdefault(number, {})[share] = None
            with blaming(interface):
                nic = self._nics.take(interface.nic, holder, *share.listening(position))
                if number is not None:
                    self._nics.take_for_tunnel(share.endpoints[position], holder)
                dispatch = share.dispatch(position) if share.matches[position] else b""
                for entry in share.entries_at(position, nic.number, dispatch):
                    if not adopted:
                        self._classifier.check(entry)
                    self._classifier.reserve(entry)
                    share.entries.append(entry)
        for endpoint in (
            each.row.endpoint for each in share.links if each.row.rank or not each.step
        ):
            self.by_endpoint.setdefault(endpoint, {})[share] = None
            self._nics.take_for_tunnel(endpoint, holder)
        for claim in share.claims:
            self._nics.claim(claim.nic, claim.address, holder, claim.ports is None)
        for claim in share.hairpins:
            self._nics.claim(claim.nic, claim.address, holder, is_whole=False)
        self.appliances.reserve(share)
        self.ends.take(holder, share.key, share.end)

    def _write(self, share: InstalledShare, earlier: InstalledShare | None) -> None:
        """Loads the chain and writes the share's rows. Its matches stay shut until `activate`."""
        pins, plan = self._pins, share.plan
        for slot in (share.service_slot, *share.pm_slots):
            counters.start_counters(pins, slot)
        self.zones.take(share)
        self.chains.load(share)
        self._host_ports.take(share.number, plan)
        self.packet_log.take(share)
        self._slow_path.take(share)
        for module, slot in zip(plan.modules, share.pm_slots, strict=True):
            if module.captures:
                pins[layout.CAPTURES].start(u32(slot))
        if len(share.pm_slots) > layout.INLINE_PMS:
            slots = struct.pack(f"{len(share.pm_slots)}I", *share.pm_slots)
            pins[layout.PMS][u32(share.number)] = slots.ljust(layout.PMS.value.size, b"\0")
        for claim in (*share.claims, *share.hairpins):
            self._nics.write_claim(claim.nic, claim.address)
        for antispoof_set in share.antispoof_sets:
            self._antispoof.take(antispoof_set, share.number)
        if share.antispoof_sets or plan.chain.redirecting or plan.chain.guards:
            pins[layout.RARE].start(u32(share.service_slot))
        for key, row in share.redirect_rows():
            pins[layout.REDIRECTS][key] = row
        if plan.chain.is_replicated:
            holding = flow_state.holding_of(share, pins, self.chains.tables.folder)
            self.replicator.take(share.number, holding)
            transfers.take(self.replicator, share, holding)
        else:
            self.replicator.take_silent(share.key, share.number)
        self._write_interfaces(share)
        self.links.take(share, earlier)
        self.health.take(share, earlier)
        self.appliances.write(share)

    def _write_interfaces(self, share: InstalledShare) -> None:
        pins, tunnels = self._pins, []
        for position, wanted in share.rows():
            row = self._write_shared(wanted, share.number)
            if (number := share.tunnel_ids[position]) is not None:
                row = interfaces.with_tunnel(row, number, share.secrets[position])
                dispatch = share.dispatch(position, wanted.rank)
                tunnels.append((number, wanted, interfaces.tunnel_row(row, dispatch)))
            pins[layout.INTERFACES][share.interface_key(position, wanted.rank)] = row
        for number, wanted, row in tunnels:
            if wanted.rank:
                pins[layout.MORE_TUNNELS][interfaces.ends_key(wanted.endpoint, number)] = row
            elif share.is_active or number not in share.borders:
                pins[layout.TUNNELS][u32(number)] = row
        for link in share.links:
            self._write_echo(link.for_probes, share.number)

    def _write_shared(self, wanted: interfaces.InterfaceRow, holder: int) -> bytes:
        if wanted.endpoint not in self._paths:
            self._paths[wanted.endpoint] = self._nics.path(wanted.endpoint)
        return self._interfaces.write(wanted, holder, self._paths[wanted.endpoint])

    def _leave(self, endpoint: Endpoint, share: InstalledShare) -> None:
        _drop(self.by_endpoint, endpoint, share)
        if endpoint not in self.by_endpoint:
            self._paths.pop(endpoint, None)

    def _write_echo(self, wanted: interfaces.InterfaceRow, holder: int) -> None:
        """Has the kernel answer the probes that come by this link."""
        key = interfaces.ends_key(wanted.endpoint, 0)
        self._echoes.take(key, holder)
        row = self._write_shared(wanted, holder)
        if self._echo_rows.get(key) != row:
            way_back = layout.INTERFACE_KEY.unpack(wanted.key)
            dispatch = layout.DISPATCH.pack(**way_back, program=Stage.ECHO, exit=Exit.NONE)
            self._pins[layout.MORE_TUNNELS][key] = interfaces.tunnel_row(row, dispatch)
            self._echo_rows[key] = row

    def _open(self, key: ServiceKey, wanted: InstalledShare | None) -> None:
        """Makes that generation the service's only active one."""
        crossed = {number for share in self.by_key[key].values() for number in share.borders}
        for share in self.by_key[key].values():
            if share.is_active != (share is wanted):
                share.is_active = share is wanted
                for entry in share.entries:
                    (self._classifier.open if share.is_active else self._classifier.shut)(entry)
        if wanted is not None:
            self.appliances.write(wanted)
            if wanted.borders:
                self._write_interfaces(wanted)
        for number in crossed - (wanted.borders if wanted else frozenset()):
            self._pins[layout.TUNNELS].discard(u32(number))


def _precedence(share: InstalledShare) -> tuple[bool, int]:
    return share.is_active, share.stamp


def _drop(index: dict[_Outer, dict[_Inner, Any]], outer: _Outer, inner: _Inner) -> None:
    members = index.get(outer, {})
    members.pop(inner, None)
    if not members:
        index.pop(outer, None)
