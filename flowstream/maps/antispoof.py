"""Keeps the kernel's anti-spoofing sets: the prefixes from which a tenant may send.

Shares with the same prefixes use the same set.
"""

from collections.abc import Iterable

from flowsig.bpf.maps import Map
from flowsig.pipeline.antispoof import AntispoofSet, guarded_keys
from flowstream.refcount import RefCounter


class AntispoofSets:
    """Writes a set's rows for its first share, and deletes them after its last."""

    def __init__(self, table: Map) -> None:
        self._table, self._refs = table, RefCounter()

    def take(self, antispoof_set: AntispoofSet, holder: int) -> None:
        if self._refs.take(antispoof_set.number, holder):
            for key in antispoof_set.keys:
                self._table[key] = b"\1"

    def release(self, antispoof_set: AntispoofSet, holder: int) -> None:
        if self._refs.release(antispoof_set.number, holder):
            for key in antispoof_set.keys:
                self._table.discard(key)


def guard_ports(table: Map, tunnel_port: int, control_ports: Iterable[int]) -> None:
    """Sets the ports to which no tenant's traffic may be addressed."""
    wanted = guarded_keys(tunnel_port, control_ports)
    for key in wanted:
        table[key] = b"\1"
    for key in set(table) - wanted:
        table.discard(key)
