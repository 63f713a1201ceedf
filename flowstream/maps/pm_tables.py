"""The PMs' own tables. Each is pinned under a name that follows from what it is for.

So an update or a restart finds a table again without a record of it, and no descriptor stays open.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from flowsig.bpf import syscall
from flowsig.bpf.maps import Map
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import Table
from flowsig.nslp.model import Pm, ServiceKey
from flowsig.pm.conntrack.hash_table import Sparse
from flowsig.pm.module import Rows
from flowsig.pm.tables import KernelTables
from flowstream.maps import upgrade
from flowstream.maps.conntrack import PIN_PREFIX
from flowstream.refcount import RefCounter


def name_for(table: Table, *purpose: str | int | bytes | tuple[str, ...]) -> str:
    """The name of the table's pin. It hashes only built-in values, which no rename can change."""
    text = repr((table.name, upgrade.form(table), purpose))
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def owner_of(key: ServiceKey, pm: Pm) -> tuple[str, ...]:
    """Returns what must stay the same for a PM to keep its persistent tables."""
    return key.head, key.tenant, key.service, key.flow, pm.name, pm.type


class PmTables:
    """Opens the pins, and removes each when the last share that uses it is gone."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._refs = folder, RefCounter()

    def name_for_persistent(self, table: Table, owner: tuple[str, ...]) -> str:
        """Names the pin. If an earlier release pinned the table in dense form, that is kept."""
        if isinstance(table, Sparse) and (self.folder / name_for(table.dense, owner)).exists():
            table = table.dense
        return name_for(table, owner)

    def take(self, name: str, holder: int) -> None:
        self._refs.take(name, holder)

    def release(self, name: str, holder: int) -> None:
        if self._refs.release(name, holder):
            (self.folder / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def opened(self, name: str, table: Table, rows: Rows | None = None) -> Iterator[Map]:
        """Opens the table, or creates it. A new one is pinned only once it has its rows."""
        spec, path = tc.map_spec(table), self.folder / name
        try:
            found, is_new = Map(spec, syscall.open_pinned(path)), False
        except FileNotFoundError:
            found, is_new = Map.create(spec), True
        with contextlib.closing(found):
            if is_new:
                if rows is not None:
                    KernelTables(lambda _: found).fill(table, rows)
                self.folder.mkdir(exist_ok=True)
                syscall.pin(found.descriptor, path)
            yield found

    def drop_unused(self) -> None:
        for path in self.folder.glob("*"):
            if not self._refs.count(path.name) and not path.name.startswith(PIN_PREFIX):
                path.unlink()
