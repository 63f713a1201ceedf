"""Gives each PM that tracks connections, and each service with a redirect, a conntrack zone.

A zone is named by its service and PM, so updates and restarts find it again. Packets need no daemon
to fill it or to evict from it. This module only frees memory, and reports a full zone.
"""

import contextlib
import hashlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec

from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import index_key
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Pm, ServiceKey
from flowsig.pipeline.errors import Refusal
from flowsig.pm.conntrack import maintenance, records, zones
from flowsig.pm.conntrack import tables as t
from flowsig.pm.module import Module
from flowsig.text import quoted
from flowstream.maps.conntrack import ConntrackMaps
from flowstream.maps.pm_tables import owner_of
from flowstream.programs.enums import DispatchFlag
from flowstream.shares.share import InstalledShare

FULL_SECONDS = 10
"""A service is degraded for so long after one of its tables was last found full."""

_FULL_KEPT_SECONDS = 120
"""A row of FULL is kept for so long, because a LoadBalancer looks this far back."""
_SECONDS_BETWEEN_ROUNDS = 5
_FOR_EVER = 2**32
_REDIRECTS = Pm("", "")
_NO_FRAME = bytes(64)


class _User(NamedTuple):
    slot: int
    owner: int
    capacity: int
    module: Module | None
    """It is None for the service's redirects."""


class Zones:
    """Creates the zones, sets their capacities, and sweeps them."""

    def __init__(
        self,
        maps: ConntrackMaps,
        tenant_memory: int,
        had_no_state: Callable[[InstalledShare], Iterable[str]],
    ) -> None:
        """`had_no_state` names the PMs of a share that the release before ran without state."""
        self._maps, self._had_no_state = maps, had_no_state
        self._of_a_tenants_share = (tenant_memory << 20) // zones.BYTES_A_CONNECTION
        self._maintenance: tuple[Program, Map] | None = None
        found = self._read() if maps.has(t.ZONES) else {}
        self._by_owner = {row["owner"]: number for number, row in sorted(found.items())}
        self._holders: dict[int, set[InstalledShare]] = {number: set() for number in found}
        """The shares that use each zone. A zone that none holds is emptied and removed."""
        self._held: dict[InstalledShare, list[int]] = {}
        self._numbers = itertools.count(max(found, default=0) + 1)
        self._sweeps: deque[tuple[int, int, int]] = deque()
        """The pending sweeps. Each is a zone, its first slot to sweep, and the number of slots."""
        self._round_at = 0

    def close(self) -> None:
        for each in self._maintenance or ():
            each.close()
        self._maintenance = None

    def inherit(self, share: InstalledShare, earlier: InstalledShare | None) -> None:
        """Lets each PM adopt the connections that it passed without state in the earlier share."""
        if earlier is None:
            return
        before = {(each.pm.name, each.pm.type): each for each in earlier.plan.modules}
        configs = {}
        for module in _tracking(share):
            name, old = module.pm.name, before.get((module.pm.name, module.pm.type))
            if old is not None and old.connections is None:
                self._by_owner.pop(_owner(share.key, module.pm), None)
                configs[name] = old.pm.config
            elif old is not None and name in earlier.adopted:
                configs[name] = earlier.adopted[name]
        self._adopt(share, configs)

    def resume(self, share: InstalledShare, adopted: Mapping[str, str]) -> None:
        """Like `inherit`, for a share that was found in the kernel."""
        configs, fresh = {}, set(self._had_no_state(share))
        for module in _tracking(share):
            name, zone = module.pm.name, self._by_owner.get(_owner(share.key, module.pm))
            if self._row(zone)["adopts_since"] if zone else name in fresh or name in adopted:
                configs[name] = adopted.get(name, module.pm.config)
        self._adopt(share, configs)

    def take(self, share: InstalledShare) -> None:
        users = list(_users(share))
        most = self._maps.capacity // 2
        if users and DispatchFlag.MAY_REACH_HOST not in share.flags:
            most = max(min(most, self._of_a_tenants_share // len(users)), 1)
        for slot, owner, capacity, module in users:
            if owner not in self._by_owner:
                adopts = module is not None and module.pm.name in share.adopted
                self._by_owner[owner] = self._make(owner, share.key.tenant, adopts)
            zone = self._by_owner[owner]
            self._holders[zone].add(share)
            self._held.setdefault(share, []).append(zone)
            self._maps[t.SETTINGS][index_key(slot)] = t.SETTING.pack(
                zone=zone,
                edition=share.number,
                capacity=min(capacity or zones.default_capacity(self._maps.capacity), most),
                adopts_since=self._row(zone)["adopts_since"],
            )
            if capacity > most and module:
                name = quoted(module.pm.name)
                share.notes += (f"PM {name} has room for {most} connections on this platform",)

    def release(self, share: InstalledShare) -> None:
        for zone in self._held.pop(share, ()):
            self._holders[zone].discard(share)
            if not self._holders[zone]:
                row = self._row(zone)
                if self._by_owner.get(row["owner"]) == zone:
                    del self._by_owner[row["owner"]]
                # So that a restart does not hand its connections to a later PM of that name.
                self._maps[t.ZONES][index_key(zone)] = t.ZONE.pack(**row | {"owner": 0})
                self._sweeps.appendleft((zone, 0, row["used"]))
                self._sweep_some()

    def forget_slot(self, slot: int) -> None:
        if self._maps.has(t.FULL):
            self._maps[t.FULL].discard(index_key(slot))

    def admit(self, slot: int, snapshot: records.Snapshot, has_replies: bool) -> None:
        """Adds those of the connections that the zone does not have."""
        if snapshot.version != records.VERSION:
            raise Refusal(f"connections of version {snapshot.version} cannot be read")
        setting, now = self._maps[t.SETTINGS].get(index_key(slot)) or b"", _now()
        zone = t.SETTING.unpack(setting)["zone"]
        for connection in snapshot.connections:
            key, entry = records.packed(connection, zone, now)
            if self._maps[t.CONNECTIONS].get(key) is None:
                self._run(maintenance.adding(key, entry, has_replies, setting, now))

    def sweep(self) -> None:
        """Frees some connections that are over. Called often, it goes round all the zones."""
        if self._holders and not self._sweeps and _now() >= self._round_at:
            self._round_at = _now() + _SECONDS_BETWEEN_ROUNDS
            self._sweeps.extend(
                (zone, 0, row["used"])
                for zone, row in self._read().items()
                if row["rows"] or not self._holders[zone]
            )
        self._sweep_some()

    def faults(self, shares: Iterable[InstalledShare]) -> dict[InstalledShare, str]:
        """Returns the shares that have lately found a table full, each with the cause."""
        full, now = set(), _now()
        table = self._maps[t.FULL] if self._maps.has(t.FULL) else None
        for key, noted in table.items() if table else ():
            age = now - int.from_bytes(noted, "little")
            if age <= FULL_SECONDS:
                full.add(int.from_bytes(key, "little"))
            elif age > _FULL_KEPT_SECONDS:
                self._maps[t.FULL].discard(key)
        causes = {}
        for share in shares if full else ():
            if share.service_slot in full:
                causes[share] = "the table of its redirected flows is full"
            for module, slot in zip(share.plan.modules, share.pm_slots, strict=True):
                if slot in full:
                    causes[share] = f"the table of PM {quoted(module.pm.name)} is full"
        return causes

    def _adopt(self, share: InstalledShare, configs: Mapping[str, str]) -> None:
        if not configs:
            return
        steps = list(share.plan.chain.steps)
        for at, step in enumerate(steps):
            module, zone = step.module, self._by_owner.get(_owner(share.key, step.module.pm))
            age = _now() - self._row(zone)["adopts_since"] if zone else 0
            if module.pm.name in configs and age < module.adoption_seconds:
                config = share.adopted[module.pm.name] = configs[module.pm.name]
                earlier = catalogue.configure(msgspec.structs.replace(module.pm, config=config))
                heir = module.adopting(earlier)
                steps[at] = replace(step, module=heir, code_key=(step.code_key, heir.code_key))
        chain = share.plan.chain._replace(steps=tuple(steps))
        share.plan = replace(share.plan, chain=chain, modules=tuple(chain.modules))

    def _make(self, owner: int, tenant: str, adopts: bool) -> int:
        account = _digest(tenant.encode(errors="backslashreplace"))
        accounts = self._maps[t.ACCOUNTS]
        for number, limit in ((t.PLATFORM, self._maps.capacity), (account, 0)):
            if accounts.get(key := zones.account_key(number)) is None:
                accounts[key] = t.ACCOUNT.pack(limit=limit)
        zone = next(self._numbers)
        row = t.ZONE.pack(owner=owner, tenant=account, adopts_since=max(_now(), 1) * adopts)
        self._maps[t.ZONES][index_key(zone)] = row
        self._holders[zone] = set()
        return zone

    def _sweep_some(self) -> None:
        left = maintenance.MAX_SWEPT
        while self._sweeps and left > 0:
            zone, first, count = self._sweeps.popleft()
            if zone not in self._holders:
                continue
            swept, is_held = min(count, left), bool(self._holders[zone])
            if swept:
                until = _now() if is_held else _FOR_EVER
                self._run(maintenance.sweeping(zone, first, swept, until))
            left -= swept
            if swept < count:
                self._sweeps.appendleft((zone, first + swept, count - swept))
            elif not is_held and not (row := self._row(zone))["rows"]:
                self._maps[t.ZONES].discard(index_key(zone))
                del self._holders[zone]
                if self._by_owner.get(row["owner"]) == zone:
                    del self._by_owner[row["owner"]]

    def _run(self, order: bytes) -> None:
        if self._maintenance is None:
            with contextlib.ExitStack() as on_failure:
                orders = Map.create(tc.map_spec(maintenance.ORDER))
                on_failure.callback(orders.close)
                code = tc.generate(maintenance.program().statements)
                descriptors = {maintenance.ORDER.name: orders.descriptor} | self._maps.of(code)
                linked = code.link(descriptors)
                self._maintenance = Program.load("fs_ct_maintain", linked, code.callbacks), orders
                on_failure.pop_all()
        program, orders = self._maintenance
        orders[index_key(0)] = order
        program.run(_NO_FRAME)

    def _row(self, zone: int) -> dict[str, int]:
        return t.ZONE.unpack(self._maps[t.ZONES].get(index_key(zone)) or b"")

    def _read(self) -> dict[int, dict[str, int]]:
        rows = self._maps[t.ZONES].items()
        return {int.from_bytes(key, "little"): t.ZONE.unpack(row) for key, row in rows}


def _tracking(share: InstalledShare) -> Iterator[Module]:
    return (each for each in share.plan.modules if each.connections is not None)


def _users(share: InstalledShare) -> Iterator[_User]:
    if share.plan.chain.redirecting:
        yield _User(share.service_slot, _owner(share.key, None), 0, None)
    for module, slot in zip(share.plan.modules, share.pm_slots, strict=True):
        if module.connections is not None:
            yield _User(slot, _owner(share.key, module.pm), module.connections, module)


def _owner(key: ServiceKey, pm: Pm | None) -> int:
    return _digest(msgspec.json.encode(owner_of(key, pm or _REDIRECTS)))


def _digest(data: bytes) -> int:
    """Hashes the bytes to a number that is never 0."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") | 1


def _now() -> int:
    return int(time.monotonic())
