"""The maps of connection tracking. They are large, so each is made when a PM first needs it."""

from dataclasses import replace
from pathlib import Path

from flowsig.bpf import syscall
from flowsig.bpf.asm import Code
from flowsig.bpf.maps import Map
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import Table
from flowsig.pm.conntrack import tables as t
from flowsig.pm.conntrack import zones

PIN_PREFIX = "conntrack"

_BY_NAME = {each.name: each for each in t.ALL}
_ROWS_A_CONNECTION = {t.CONNECTIONS: 2, t.SLOTS: 1}


class ConntrackMaps:
    """Opens the maps, which are pinned among the PMs' tables to outlast a change of layout.

    A release that does not know them removes them, so no later one finds them out of date.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = folder
        self._maps: dict[Table, Map] = {}
        self.capacity = capacity or zones.host_capacity()
        """The most connections. Maps that exist already keep the size that they have."""
        if self._path(t.SLOTS).exists():
            self.capacity = syscall.capacity_of_pinned(self._path(t.SLOTS))
        for table in t.ALL:
            if self._path(table).exists():
                self[table]

    def has(self, table: Table) -> bool:
        return table in self._maps

    def __getitem__(self, table: Table) -> Map:
        if table not in self._maps:
            self._folder.mkdir(exist_ok=True)
            # SLOTS comes first, as its pin says what size the others have.
            if table is t.CONNECTIONS:
                self[t.SLOTS]
            capacity = _ROWS_A_CONNECTION.get(table, 0) * self.capacity or table.capacity
            spec = tc.map_spec(replace(table, capacity=capacity))
            self._maps[table] = Map.pinned(spec, self._path(table))
        return self._maps[table]

    def of(self, code: Code) -> dict[str, int]:
        """Returns the descriptors of those maps that the code uses."""
        return {name: self[_BY_NAME[name]].descriptor for _, name in code.maps if name in _BY_NAME}

    def close(self) -> None:
        while self._maps:
            self._maps.popitem()[1].close()

    def _path(self, table: Table) -> Path:
        return self._folder / f"{PIN_PREFIX}{t.VERSION}-{table.name}"
