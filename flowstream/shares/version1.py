"""Carries connections over from version 1 of the pins, in which each PM had an array of its own."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flowsig.bpf import syscall
from flowsig.bpf.maps import Map
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import U8, U16, U32, U64, Layout, Table, TableKind, Type
from flowsig.pattern.names import TCP
from flowsig.pipeline import redirect
from flowsig.pm.conntrack import flow_key
from flowsig.pm.conntrack.hash_table import Slots
from flowsig.pm.conntrack.records import Connection, Ends, Snapshot, ends_of
from flowsig.pm.conntrack.tcp import State
from flowsig.pm.module import Module
from flowsig.pm.packet.parse import ADDRESS
from flowsig.pm.tables import KernelTables
from flowstream.maps.pins import PinFolder
from flowstream.maps.pm_tables import name_for, owner_of
from flowstream.shares.share import InstalledShare
from flowstream.shares.zones import Zones

_DEFAULT_CAPACITY = 65536
_MIN_SECONDS_LEFT = 60
"""The least lifetime of a connection, since the old code goes on renewing it after it is read."""
_FIREWALL_KEY = Layout(
    client=ADDRESS, server=ADDRESS, client_port=U16, server_port=U16, protocol=U16, family=U16
)
_BALANCER_KEYS = {
    4: Layout(client=U64, client_port=U16, port=U16, protocol=U32),
    6: Layout(client=ADDRESS, client_port=U16, port=U16, protocol=U32),
}
_TARGET = Layout(address=ADDRESS, port=U16)
_COUNTS = Layout(packets=U64, bytes=U64)
_ENDPOINT = Layout(address=ADDRESS, port=U64)
_REDIRECT_KEY = Layout(
    service=U32, is_egress=U8, family=U8, protocol=U8, client=_ENDPOINT, target=_ENDPOINT
)
_REDIRECT_ROW = Layout(origin=_ENDPOINT, used=U64)
_REDIRECTS = Table("fs_flows", TableKind.LRU_HASH, _REDIRECT_KEY, _REDIRECT_ROW, 2**16)

_Row = dict[str, Any]


class _Array(NamedTuple):
    name: str
    slot: Layout
    capacity: int
    read: Callable[[_Row, int], Connection]


def _is_pinned(folder: PinFolder) -> bool:
    return (folder.path / "v1").is_dir()


def _had_array(module: Module) -> bool:
    return module.connections is not None and module.pm.type in _ARRAYS


def without_state(folder: PinFolder, share: InstalledShare) -> Iterator[str]:
    """Yields the names of the PMs that track connections now, but did not in version 1."""
    for module in share.plan.modules if _is_pinned(folder) else ():
        if _had_array(module) and not _pin_of(folder, share, module)[1].exists():
            yield module.pm.name


def carry_over(folder: PinFolder, shares: Iterable[InstalledShare], zones: Zones) -> None:
    """Copies the connections. It may be repeated, for those that the old code has since opened."""
    if not _is_pinned(folder):
        return
    redirected = _redirected(folder.path / "v1" / _REDIRECTS.name)
    for share in shares:
        if share.plan.chain.redirecting:
            found = Snapshot(tuple(redirected.get(share.service_slot, ())))
            zones.admit(share.service_slot, found, has_replies=False)
        for module, slot in zip(share.plan.modules, share.pm_slots, strict=True):
            if _had_array(module):
                found = Snapshot(tuple(_connections(folder, share, module)))
                zones.admit(slot, found, has_replies=module.pm.type == "LoadBalancer")


def _pin_of(folder: PinFolder, share: InstalledShare, module: Module) -> tuple[Slots, Path]:
    array = _ARRAYS[module.pm.type](module)
    slots = Slots(
        array.name, array.slot, 2 * array.capacity, 2 * array.capacity, 1, is_sparse=False
    )
    return slots, folder.own_tables / name_for(slots.tables[0], owner_of(share.key, module.pm))


def _connections(folder: PinFolder, share: InstalledShare, module: Module) -> Iterator[Connection]:
    (slots, path), array = _pin_of(folder, share, module), _ARRAYS[module.pm.type](module)
    if path.exists():
        now = int(time.monotonic())
        with _opened(slots.tables[0], path) as found:
            for _, entry in slots.standing(KernelTables(lambda _: found), now):
                row = array.slot.unpack(entry)
                yield array.read(row, max(row["expires"] - now - 1, _MIN_SECONDS_LEFT))


def _opened(table: Table, path: Path) -> contextlib.closing[Map]:
    return contextlib.closing(Map(tc.map_spec(table), syscall.open_pinned(path)))


def _connection(
    protocol: int, ends: Ends, left: int, is_replied: bool, is_closed: bool, **more: Any
) -> Connection:
    state = State.NONE if protocol != TCP else State.TIME_WAIT if is_closed else State.ESTABLISHED
    return Connection(protocol, ends, left, state.name, is_replied, is_replied, **more)


def _flow_slot(key: Layout, **fields: Type) -> Layout:
    return Layout(key=key, expires=U32, reach=U16, **fields)


def _of_firewall(module: Module) -> _Array:
    answered, both_closed, reset = 1, 6, 8

    def read(row: _Row, left: int) -> Connection:
        key, state = _FIREWALL_KEY.unpack(row["key"]), row["state"]
        # A reset was not checked, so the connection may have gone on after it.
        is_closed = state & both_closed == both_closed and not state & reset
        return _connection(key["protocol"], ends_of(**key), left, bool(state & answered), is_closed)

    slot = Layout(key=_FIREWALL_KEY, expires=U32, state=U8, reach=U16)
    return _Array("connections", slot, module.connections or _DEFAULT_CAPACITY, read)


def _of_balancer(module: Module) -> _Array:
    virtual = module.claims[0].address
    layout, (new, closed) = _BALANCER_KEYS[virtual.version], (0, 2)

    def read(row: _Row, left: int) -> Connection:
        key, target = layout.unpack(row["key"]), _TARGET.unpack(row["target"])
        client = key["client"]
        source = str(
            flow_key.unpacked(client, 6) if virtual.version == 6 else type(virtual)(client)
        )
        ends = Ends(source, key["client_port"], str(virtual), key["port"])
        real = str(flow_key.unpacked(target["address"], virtual.version))
        translated = Ends(source, key["client_port"], real, target["port"] or key["port"])
        # One FIN made it closed, so it may still carry data, but not for long.
        left = _MIN_SECONDS_LEFT if row["state"] == closed else left
        is_replied = row["state"] != new
        return _connection(key["protocol"], ends, left, is_replied, False, translated=translated)

    slot = _flow_slot(layout, state=U8, target=_TARGET)
    return _Array("flows", slot, module.connections or _DEFAULT_CAPACITY, read)


def _of_cache(module: Module) -> _Array:
    def read(row: _Row, left: int) -> Connection:
        key = flow_key.KEY.unpack(row["key"])
        forward, back = (_COUNTS.unpack(row[side]) for side in ("forward", "back"))
        counts = (*forward.values(), *back.values())
        is_closed = bool(row["forward_ended"] and row["return_ended"])
        is_replied = bool(back["packets"])
        return _connection(
            key["protocol"], ends_of(**key), left, is_replied, is_closed, counts=counts
        )

    slot = _flow_slot(
        flow_key.KEY, forward_ended=U8, return_ended=U8, forward=_COUNTS, back=_COUNTS
    )
    return _Array("flows", slot, module.connections or _DEFAULT_CAPACITY, read)


_ARRAYS = {"Firewall": _of_firewall, "LoadBalancer": _of_balancer, "FlowCache": _of_cache}


def _redirected(path: Path) -> dict[int, list[Connection]]:
    """Reads the redirected flows, by service slot. That table had no time-outs and no state."""
    found: dict[int, list[Connection]] = {}
    if not path.exists():
        return found
    with _opened(_REDIRECTS, path) as table:
        for name, row in table.items():
            key = _REDIRECT_KEY.unpack(name)
            packed = (key["client"], key["target"], _REDIRECT_ROW.unpack(row)["origin"])
            client, target, origin = map(_ENDPOINT.unpack, packed)
            # An echo's identifier stands for both of its ports now.
            ports = client["port"], target["port"] or client["port"] * (key["protocol"] in (1, 58))
            ends = ends_of(client["address"], target["address"], *ports, key["family"])
            asked = ends_of(client["address"], origin["address"], 0, origin["port"], key["family"])
            left = redirect.TIMEOUTS.tcp if key["protocol"] == TCP else redirect.TIMEOUTS.udp
            more = {"translated": asked, "is_at_egress": bool(key["is_egress"])}
            # Most are long closed. Those that go on become assured by their next packets.
            connection = _connection(key["protocol"], ends, left, False, False, **more)
            found.setdefault(key["service"], []).append(connection)
    return found
