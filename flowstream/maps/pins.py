"""The pinned maps, and the shared programs that use them."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from flowsig.bpf import syscall
from flowsig.bpf.asm import Code
from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Hook, Program
from flowsig.compiler.ebpf import tc, xdp
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import Table
from flowsig.runtime.errors import StartError
from flowstream.host.hooks import DISPATCHER
from flowstream.host.netlink import u32
from flowstream.host.network import Link
from flowstream.host.xdp import DISPATCHER as XDP_DISPATCHER
from flowstream.maps import upgrade
from flowstream.maps.conntrack import ConntrackMaps
from flowstream.programs import ingress, layout
from flowstream.programs import xdp as xdp_programs
from flowstream.programs.enums import Stage
from flowstream.programs.shared import AT_START, STAGES

MAX_KEPT_PROGRAMS = 32
_MOUNT_SOURCE = "flowsig-pins"


class InUse(StartError):
    """Another flowstream has the pins."""


class PinFolder:
    """The folder of all pins. It is mounted if need be, and locked for as long as it is open."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        # /sys/fs/bpf is an empty folder of sysfs until someone mounts on it.
        standard = Path("/sys/fs/bpf")
        if path.is_relative_to(standard) and not syscall.is_on_bpffs(standard):
            syscall.mount_bpffs(standard, "bpf")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not syscall.is_on_bpffs(path):
            syscall.mount_bpffs(path, _MOUNT_SOURCE)
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise InUse(f"another flowstream is running, with its pins in {path}") from None
        self.own_tables = path / "tables"
        """The folder of the PMs' tables, which outlast a change of layout."""
        self.current = path / f"v{layout.LAYOUT_VERSION}"

    def layouts(self) -> list[Path]:
        return [each for each in self.path.iterdir() if re.fullmatch(r"v[0-9]+", each.name)]

    def other_layouts(self) -> list[Path]:
        return [each for each in self.layouts() if each != self.current]

    def open(self, table: Table) -> Map:
        """Opens the table's pin, inherits it from another layout, or else creates it."""
        noted = upgrade.noted_form(self.current, table)
        if noted is None:
            upgrade.note_form(self.current, table)
        upgrade.inherit(table, self.current, self.other_layouts())
        try:
            if noted not in (None, upgrade.form(table)):
                raise ValueError(f"{self.current / table.name} has other fields than it should")
            return Map.pinned(tc.map_spec(table), self.current / table.name)
        except ValueError as error:
            raise StartError(f"{error}; `sigmgr stop --flush` removes it") from None

    def drop_other_layouts(self) -> None:
        for folder in self.other_layouts():
            shutil.rmtree(folder)

    def empty(self) -> None:
        shutil.rmtree(self.own_tables, ignore_errors=True)
        for folder in self.layouts():
            shutil.rmtree(folder)

    def close(self) -> None:
        """Unlocks the folder. If nothing is pinned, it also unmounts what Flowsig mounted there."""
        unused = not self.layouts()
        os.close(self._lock)
        mounts = [line.split()[:2] for line in Path("/proc/self/mounts").read_text().splitlines()]
        if unused and [_MOUNT_SOURCE, str(self.path).replace(" ", r"\040")] in mounts:
            syscall.unmount(self.path)


class Pins:
    """Opens the maps or makes them, and puts this version's code in place of what ran on them."""

    def __init__(self, folder: PinFolder, uses_xdp: bool, connections: int = 0) -> None:
        self.conntrack = ConntrackMaps(folder.own_tables, connections)
        self._maps = {table.name: folder.open(table) for table in layout.ALL}
        self._descriptors = {name: each.descriptor for name, each in self._maps.items()}
        self._uses_xdp = uses_xdp
        self._stages: set[Stage] = set()
        self._kept: dict[tuple[Code, Hook], Program] = {}
        """The programs that `load_kept` was last asked for, the latest at the end."""
        self.need(AT_START)
        self._dispatchers: dict[Callable[[], Builder], Program] = {}
        self.nic_dispatcher = self.dispatcher(ingress.from_nic)
        self.tunnel_dispatcher = self.dispatcher(ingress.from_tunnel_device)
        self.xdp_dispatcher = self._start_xdp() if uses_xdp else None

    def _start_xdp(self) -> Program:
        self.need((Stage.FROM_COPY, Stage.PARSE))
        code = xdp.generate(xdp_programs.dispatcher().statements)
        return self.load(XDP_DISPATCHER, code, kind=Hook.XDP)

    def __getitem__(self, table: Table) -> Map:
        return self._maps[table.name]

    def dispatcher(self, write: Callable[[], Builder]) -> Program:
        """Returns a program for a device's ingress, which is loaded when it is first asked for."""
        if write not in self._dispatchers:
            self._dispatchers[write] = self.load(DISPATCHER, tc.generate(write().statements))
        return self._dispatchers[write]

    def dispatcher_for(self, link: Link) -> Program:
        return self.dispatcher(ingress.from_bare_nic) if link.is_bare else self.nic_dispatcher

    def need(self, stages: Iterable[Stage]) -> None:
        """Loads those of the shared programs that this process has not loaded yet."""
        for stage in set(stages) - self._stages:
            self.put(stage)
            self._stages.add(stage)

    def put(self, stage: Stage, write: Callable[[bool], Builder] | None = None) -> None:
        """Loads a shared program, or what `write` makes in its place. That is told if for XDP."""
        name = f"fs_{stage.name.lower()}"
        code = tc.generate((write(False) if write else STAGES[stage]()).statements)
        with self.load(name, code) as program:
            if self._uses_xdp and stage in xdp_programs.STAGES:
                b = write(True) if write else xdp_programs.STAGES[stage]()
                with self.load(name, xdp.generate(b.statements), kind=Hook.XDP) as twin:
                    self[layout.XDP_PROGRAMS][u32(stage)] = u32(twin.descriptor)
            self[layout.PROGRAMS][u32(stage)] = u32(program.descriptor)

    def close(self) -> None:
        for program in (*self._dispatchers.values(), *self._kept.values()):
            program.close()
        if self.xdp_dispatcher is not None:
            self.xdp_dispatcher.close()
        self.conntrack.close()
        for each in self._maps.values():
            each.close()

    def load(
        self, name: str, code: Code, own: Mapping[str, int] | None = None, kind: Hook = Hook.TC
    ) -> Program:
        """Links and loads a program. `own` has the descriptors of the PMs' own tables."""
        descriptors = {**self._descriptors, **self.conntrack.of(code), **(own or {})}
        if kind is Hook.XDP:
            descriptors[layout.PROGRAMS.name] = descriptors[layout.XDP_PROGRAMS.name]
        return Program.load(name, code.link(descriptors), code.callbacks, kind)

    def load_kept(self, name: str, code: Code, kind: Hook) -> Program:
        """Like `load`, for code that uses only the shared maps. The caller must not close it.

        The verifier takes longer than all else in a set-up. So the latest programs stay loaded,
        used or not, until this process ends.
        """
        program = self._kept.pop((code, kind), None) or self.load(name, code, kind=kind)
        self._kept[code, kind] = program
        if len(self._kept) > MAX_KEPT_PROGRAMS:
            self._kept.pop(next(iter(self._kept))).close()
        return program
