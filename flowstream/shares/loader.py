"""Compiles and loads each share's program, with its PMs' tables. Equal chains share a program."""

import contextlib
import functools
import hashlib
import zlib
from array import array
from collections.abc import Collection, Iterator
from typing import NamedTuple

from flowsig.bpf.asm import BudgetError, Code
from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Hook
from flowsig.compiler.ebpf import partition, tc, xdp
from flowsig.compiler.ir.types import Table
from flowsig.pipeline.graph import Chain
from flowsig.pm.conntrack import tables as conntrack
from flowsig.pm.module import Module, Rows
from flowsig.pm.tables import KernelTables
from flowsig.text import quoted
from flowstream.host.netlink import u32
from flowstream.maps import counters
from flowstream.maps.pins import Pins
from flowstream.maps.pm_tables import PmTables, name_for, owner_of
from flowstream.programs import chain, layout, shared
from flowstream.programs.enums import Stage
from flowstream.programs.inline_table import inline_table_of, own_tables
from flowstream.shares import sets
from flowstream.shares.id_pool import IdPool
from flowstream.shares.share import InstalledShare

_PROGRAMS = {Hook.TC: layout.PROGRAMS, Hook.XDP: layout.XDP_PROGRAMS}
_GENERATORS = {Hook.TC: tc.generate, Hook.XDP: xdp.generate}


class Compiled(NamedTuple):
    parts: tuple[Code, ...]
    tables: frozenset[str]
    sets: frozenset[tuple[str, bool]]


@functools.lru_cache(128)
def compiled(wanted: Chain, hook: Hook) -> Compiled:
    """Compiles a chain for that hook, in as many parts as it needs. The result is cached."""
    whole = chain.program(wanted, in_xdp=hook is Hook.XDP)
    if hook is Hook.XDP:
        xdp.check_headroom(whole.body)
    codes = tuple(each.code for each in partition.cut(whole, _GENERATORS[hook]))
    tables = frozenset(name for code in codes for _, name in code.maps)
    return Compiled(codes, tables, frozenset(whole.sets))


@functools.lru_cache(8)
def _rows(module: Module) -> dict[Table, Rows]:
    return dict(module.rows())


class _WithInlineTable(KernelTables):
    """The tables of a PM whose only table lies in its row of COUNTERS; see `inline_table`."""

    _AT = layout.COUNTER_ROW.offset("inline")

    def __init__(self, pins: Pins, slot: int, inline: Table) -> None:
        super().__init__(pins.conntrack.__getitem__, slot=slot)
        self._pins, self._inline = pins, inline

    def items(self, table: Table) -> list[tuple[bytes, bytes]]:
        if table != self._inline:
            return super().items(table)
        return [(u32(0), self._row()[self._AT :][: table.value.size])]

    def get(self, table: Table, key: bytes) -> bytes | None:
        is_inline = table == self._inline
        return dict(self.items(table)).get(key) if is_inline else super().get(table, key)

    def put(self, table: Table, key: bytes, value: bytes) -> None:
        if table == self._inline:
            counters.set_counters(self._pins, self.slot, self._row()[: self._AT] + value)
        else:
            super().put(table, key, value)

    def _row(self) -> bytes:
        return array("Q", counters.counter_row(self._pins, self.slot)).tobytes()


class ChainLoader:
    """Gives each distinct chain an index in PROGRAMS, and loads it for its first share."""

    def __init__(self, pins: Pins, pinned: PmTables, xdp_nics: Collection[str]) -> None:
        self._xdp_nics = set(xdp_nics)
        self._pins, self.tables = pins, pinned
        places = range(layout.FIRST_CHAIN, layout.PROGRAMS.capacity)
        self._programs = IdPool("different chains", places)

    def reserve(self, share: InstalledShare, adopted: int | None) -> None:
        names = share.own_tables
        if self._xdp_nics & {interface.nic for interface in share.plan.interfaces}:
            hindrance = self._hindrance_to_xdp(share)
            share.runs_in_xdp = not hindrance
            share.notes += (f"it runs in tc, not in XDP: {hindrance}",) * bool(hindrance)
        for position, module in enumerate(share.plan.modules):
            if own_tables(module):
                names |= _names(self.tables, share, position, module)
        names |= sets.choose(share, compiled(share.plan.chain, Hook.TC).sets)
        for hook in _hooks(share):
            made = compiled(share.plan.chain, hook)
            if partition.PARTS.name in made.tables:
                code = hashlib.sha256(b"".join(each.instructions for each in made.parts)).digest()
                version = layout.LAYOUT_VERSION
                names[hook.name] = name_for(partition.PARTS, version, code, *names.values())
        for name in names.values():
            self.tables.take(name, share.number)
        # A frozenset keeps its hash, and that of a chain takes long to compute.
        share.program_key = frozenset([(share.plan.chain, share.runs_in_xdp, *names.values())])
        share.program = self._programs.take(share.program_key, share.number, adopted)

    def load(self, share: InstalledShare) -> None:
        sets.write(self.tables, share)
        if self._programs.is_alone(share.program_key):
            self._load(share)
        if share.hands_over:
            self._pins.need([Stage.HAND_OVER])
        for position, module in enumerate(share.plan.modules):
            if module.persistent_tables:
                with self.tables_of(share, position) as own:
                    module.carry_over(own)

    def _load(self, share: InstalledShare) -> None:
        code = {hook: compiled(share.plan.chain, hook) for hook in _hooks(share)}
        makes_copies = layout.RESUME_RECORDS.name in code[Hook.TC].tables
        redirects = bool(share.plan.chain.redirecting)
        self._pins.need(shared.needed_by(share.plan.modules, makes_copies, redirects))
        if share.plan.chain.swaps:
            self._pins.need([Stage.PARSE])
        if redirects and share.plan.chain.is_replicated:
            self._pins.need([Stage.REPLICATED_REDIRECT])
        with contextlib.ExitStack() as stack:
            maps = self._open_all(share, stack)
            for hook, made in code.items():
                if name := share.own_tables.get(hook.name):
                    parts = self.tables.opened(name, partition.PARTS)
                    maps[partition.PARTS.name] = stack.enter_context(parts)
                self._load_parts(share, hook, made, maps)
        if self._xdp_nics and not share.runs_in_xdp:
            self._pins[layout.XDP_PROGRAMS].discard(u32(share.program))

    def _load_parts(
        self, share: InstalledShare, hook: Hook, made: Compiled, maps: dict[str, Map]
    ) -> None:
        if not maps:
            program = self._pins.load_kept("fs_chain", made.parts[0], hook)
            self._pins[_PROGRAMS[hook]][u32(share.program)] = u32(program.descriptor)
            return
        descriptors = {name: each.descriptor for name, each in maps.items()}
        for index, code in reversed(list(enumerate(made.parts))):
            with self._pins.load("fs_chain", code, descriptors, hook) as program:
                if hook.name in share.own_tables:
                    maps[partition.PARTS.name][u32(index)] = u32(program.descriptor)
                if index == 0:
                    self._pins[_PROGRAMS[hook]][u32(share.program)] = u32(program.descriptor)

    def _hindrance_to_xdp(self, share: InstalledShare) -> str:
        plan = share.plan
        if any(endpoint.carrier for endpoint in share.endpoints):
            return "it has an encrypted tunnel here"
        if share.hands_over:
            return "this end has active replicas"
        for module in plan.modules:
            if module.rates or module.appliance:
                return f"PM {quoted(module.pm.name)} needs tc"
        if others := {interface.nic for interface in plan.interfaces} - self._xdp_nics:
            return f"{min(others)} is not among xdp-nics"
        try:
            compiled(plan.chain, Hook.XDP)
        except (xdp.Unsupported, BudgetError) as error:
            return str(error)
        return ""

    def release(self, share: InstalledShare) -> None:
        if (program := self._programs.release(share.program_key, share.number)) is not None:
            for hook in _hooks(share):
                self._pins[_PROGRAMS[hook]].discard(u32(program))
        sets.erase(self.tables, share)
        for name in share.own_tables.values():
            self.tables.release(name, share.number)

    @contextlib.contextmanager
    def tables_of(self, share: InstalledShare, position: int) -> Iterator[KernelTables]:
        slot = share.pm_slots[position]
        if inline := inline_table_of(share.plan.modules[position]):
            yield _WithInlineTable(self._pins, slot, inline)
            return
        with contextlib.ExitStack() as stack:

            @functools.cache
            def open_map(table: Table) -> Map:
                if table in conntrack.ALL:
                    return self._pins.conntrack[table]
                return stack.enter_context(self.opened(share, position, table))

            yield KernelTables(open_map, slot=slot)

    def opened(
        self, share: InstalledShare, position: int, table: Table, rows: Rows | None = None
    ) -> contextlib.AbstractContextManager[Map]:
        return self.tables.opened(share.own_tables[chain.alias(position, table)], table, rows)

    def _open_all(self, share: InstalledShare, stack: contextlib.ExitStack) -> dict[str, Map]:
        maps = stack.enter_context(sets.opened(self.tables, share)) if share.sets else {}
        for position, module in enumerate(share.plan.modules):
            for table in own_tables(module):
                opened = self.opened(share, position, table, _rows(module).get(table))
                maps[chain.alias(position, table)] = stack.enter_context(opened)
        return maps


def _hooks(share: InstalledShare) -> tuple[Hook, ...]:
    return (Hook.TC, Hook.XDP) if share.runs_in_xdp else (Hook.TC,)


def _names(
    pinned: PmTables, share: InstalledShare, position: int, module: Module
) -> dict[str, str]:
    pm, owner = module.pm, owner_of(share.key, module.pm)
    # Another version may lay the same configuration out in other rows.
    sums = [zlib.crc32(each) for rows in _rows(module).values() for each in rows]
    version = hashlib.sha256(repr((pm.config, sums)).encode(errors="backslashreplace")).digest()
    names = {each: pinned.name_for_persistent(each, owner) for each in module.persistent_tables}
    names |= {each: name_for(each, owner, version) for each in module.tables}
    return {chain.alias(position, table): name for table, name in names.items()}
