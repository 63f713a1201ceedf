"""Puts a dispatcher on a device's ingress: by tcx (Linux 6.6), or else as a tc filter."""

import contextlib
import errno
import socket
from typing import NamedTuple

from flowsig.bpf import programs
from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.pipeline.errors import Refusal
from flowstream.host import netlink as nl
from flowstream.host import xdp
from flowstream.host.network import Link

DISPATCHER = "flowsig"
"""The name of the programs and of the tc filters, by which a restart finds them again."""

_CLSACT, _CLSACT_HANDLE, _INGRESS, _EGRESS = 0xFFFFFFF1, 0xFFFF0000, 0xFFFFFFF2, 0xFFFFFFF3
_KIND, _OPTIONS = 1, 2
_BPF_FD, _BPF_NAME, _BPF_FLAGS, _DIRECT_ACTION = 6, 7, 8, 1
_ALL_PROTOCOLS = socket.htons(3)
_HANDLE = 0xF105


class _Filter(NamedTuple):
    priority: int
    is_ours: bool
    is_joinable: bool
    """Ours could share its priority. A priority holds filters of one kind and protocol only."""


class Hooks:
    """Attaches, replaces and detaches dispatchers. It records the qdiscs that it had to add."""

    def __init__(self, netlink: nl.Netlink, qdiscs: Map, use_tcx: bool) -> None:
        self._netlink = netlink
        self._qdiscs = qdiscs
        self._has_tcx = programs.has_tcx()
        self._use_tcx = use_tcx and self._has_tcx
        self.name = "tcx" if self._use_tcx else "tc"

    def attach(self, link: Link, program: Program) -> str:
        """Attaches it, replacing any earlier dispatcher with no gap. Returns a warning or ""."""
        if self.replace(link, program):
            return ""
        if self._use_tcx:
            program.attach_first(link.index)
            return ""
        with contextlib.suppress(FileExistsError):
            self._qdisc(nl.NEW_QDISC, link, nl.CREATE | nl.EXCLUSIVE)
            self._qdiscs[nl.u32(link.index)] = b"\1"
        taken = {each.priority for each in self._filters(link) if not each.is_joinable}
        priority = min(set(range(1, len(taken) + 2)) - taken)
        try:
            self._put_filter(link, priority, program, nl.CREATE | nl.EXCLUSIVE)
        except OSError as error:
            raise Refusal(f"cannot add a tc filter to {link.name}: {error.strerror}") from None
        if priority == 1:
            return ""
        return f"on {link.name}, other tc filters run first, and what they accept passes no service"

    def replace(self, link: Link, program: Program) -> bool:
        """Replaces the device's dispatcher with no gap. Returns False if the device has none."""
        if earlier := self._on_tcx(link):
            with earlier:
                program.attach_in_place_of(link.index, earlier)
            return True
        for each in self._filters(link):
            if each.is_ours:
                self._put_filter(link, each.priority, program, nl.REPLACE)
                return True
        return False

    def put_xdp(self, link: Link, program: Program | None) -> str:
        """Attaches the XDP program, or detaches ours. Returns the cause of a failure, or ""."""
        if program is not None:
            return xdp.attach(self._netlink, link, program)
        xdp.detach(self._netlink, link)
        return ""

    def detach(self, link: Link) -> None:
        self.put_xdp(link, None)
        if earlier := self._on_tcx(link):
            with earlier:
                earlier.detach(link.index)
        for each in self._filters(link):
            if each.is_ours:
                self._netlink.ask(nl.DEL_FILTER, _filter_header(link, each.priority))
        made_by_us = self._qdiscs.get(nl.u32(link.index))
        if made_by_us and not self._filters(link) and not self._filters(link, _EGRESS):
            with contextlib.suppress(OSError):
                self._qdisc(nl.DEL_QDISC, link, 0)

    def _on_tcx(self, link: Link) -> Program | None:
        try:
            return programs.attached(link.index, DISPATCHER) if self._has_tcx else None
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return None

    def _qdisc(self, kind: int, link: Link, flags: int) -> None:
        header = nl.TC.pack(0, link.index, _CLSACT_HANDLE, _CLSACT, 0)
        self._netlink.ask(kind, header, nl.attribute(_KIND, b"clsact\0"), flags=flags)

    def _filters(self, link: Link, parent: int = _INGRESS) -> list[_Filter]:
        filters = []
        for message in self._netlink.dump(nl.GET_FILTER, nl.TC.pack(0, link.index, 0, parent, 0)):
            *_, handle, _, info = nl.TC.unpack_from(message)
            found = nl.attributes(message, nl.TC.size)
            joinable = nl.text(found[_KIND]) == "bpf" and info & 0xFFFF == _ALL_PROTOCOLS
            name = nl.text(nl.attributes(found.get(_OPTIONS, b"")).get(_BPF_NAME, b""))
            ours = joinable and (handle, name) == (_HANDLE, DISPATCHER)
            filters.append(_Filter(info >> 16, ours, joinable))
        return filters

    def _put_filter(self, link: Link, priority: int, program: Program, flags: int) -> None:
        options = nl.attribute(
            _OPTIONS,
            nl.attribute(_BPF_FD, nl.u32(program.descriptor)),
            nl.attribute(_BPF_NAME, DISPATCHER.encode(), b"\0"),
            nl.attribute(_BPF_FLAGS, nl.u32(_DIRECT_ACTION)),
        )
        self._netlink.ask(nl.NEW_FILTER, _filter_header(link, priority), options, flags=flags)


def _filter_header(link: Link, priority: int) -> bytes:
    header = nl.TC.pack(0, link.index, _HANDLE, _INGRESS, priority << 16 | _ALL_PROTOCOLS)
    return header + nl.attribute(_KIND, b"bpf\0")
