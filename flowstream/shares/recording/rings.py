"""Reads a slot's ring of records, and describes a packet in the words of Suricata's EVE."""

import time
from datetime import UTC, datetime
from typing import Any

from flowsig.compiler import headers as h
from flowsig.pattern.names import ICMP, ICMP6, SCTP, TCP, UDP, WITH_PORTS
from flowsig.pm.conntrack.flow_key import unpacked
from flowsig.pm.packet.parse import FLOW, PACKET
from flowstream.host.netlink import u32
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.shares.share import InstalledShare

Record = dict[str, Any]
Entry = dict[str, Any]
"""One line of JSON."""

_PROTOCOLS = {TCP: "TCP", UDP: "UDP", ICMP: "ICMP", ICMP6: "IPv6-ICMP", SCTP: "SCTP"}
_FLAGS_AT = h.TCP_HEADER.offset("flags")
_FORMAT = 1
"""The version of the entries' fields."""


class Ring:
    """One slot's ring. How far it has been read is pinned too, so a restart repeats nothing."""

    def __init__(self, pins: Pins, slot: int) -> None:
        self._pins, self._slot = pins, slot
        pins[layout.RECORD_COUNTS].start(u32(slot))
        row = pins[layout.RECORDS_READ].get(u32(slot)) or bytes(layout.READ_SO_FAR.size)
        so_far = layout.READ_SO_FAR.unpack(row)
        self.position: int = so_far["position"]
        self._told: int = so_far["left_out"]
        self._lost = self._settled = 0

    def read(self, most: int) -> list[Record]:
        """Takes the oldest records out."""
        table, end, found = self._pins[layout.RECORDS], self._end(), list[Record]()
        self._lost += max(end - layout.RING_RECORDS - self.position, 0)
        self.position = max(self.position, end - layout.RING_RECORDS)
        while self.position < end and len(found) < most:
            row = table.get(key := self._key(self.position))
            record = layout.RECORD.unpack(row) if row else None
            if record and record["number"] == self.position:
                table.discard(key)
                found.append(record)
            elif self.position >= self._settled:
                # Another CPU may be about to write it.
                break
            else:
                self._lost += 1
            self.position += 1
        self._settled = end
        self._save()
        return found

    def left_out(self, by_the_kernel: int) -> int:
        """Returns how many packets have no record since the last call, given the kernel's total."""
        count = max(by_the_kernel - self._told, 0) + self._lost
        self._told, self._lost = by_the_kernel, 0
        self._save()
        return count

    def close(self) -> int:
        """Deletes the ring, and returns how many records were never read."""
        end = self._end()
        self._pins[layout.RECORD_COUNTS].discard(u32(self._slot))
        self._pins[layout.RECORDS_READ].discard(u32(self._slot))
        for number in range(max(end - layout.RING_RECORDS, 0), end):
            self._pins[layout.RECORDS].discard(self._key(number))
        return end - self.position

    def _end(self) -> int:
        return int.from_bytes(
            self._pins[layout.RECORD_COUNTS].get(u32(self._slot)) or b"", "little"
        )

    def _key(self, number: int) -> bytes:
        return layout.CHUNK_KEY.pack(pm=self._slot, index=number % layout.RING_RECORDS)

    def _save(self) -> None:
        row = layout.READ_SO_FAR.pack(position=self.position, left_out=self._told)
        self._pins[layout.RECORDS_READ][u32(self._slot)] = row


def heading(share: InstalledShare, event_type: str, monotonic_ns: int | None = None) -> Entry:
    """Returns the fields that every entry has."""
    age = time.monotonic_ns() - monotonic_ns if monotonic_ns else 0
    when = datetime.fromtimestamp((time.time_ns() - age) / 1e9, UTC)
    key = share.key
    names = {"tenant": key.tenant, "service": key.service, "flow": key.flow}
    stamp = when.strftime("%Y-%m-%dT%H:%M:%S.%f%z")
    return {
        "timestamp": stamp,
        "event_type": event_type,
        "host": share.platform,
        "flowsig": {"version": _FORMAT, **names},
    }


def entry_of(share: InstalledShare, event_type: str, record: Record) -> Entry:
    """Returns the heading and the packet of a record."""
    entry, packet = heading(share, event_type, record["time"]), PACKET.unpack(record["packet"])
    flow, interfaces = FLOW.unpack(packet["flow"]), share.plan.interfaces
    if record["interface"] < len(interfaces):
        entry["in_iface"] = interfaces[record["interface"]].nic
    if not flow["family"]:
        return entry
    protocol, header = flow["protocol"], flow["transport"]
    entry |= ends_of(flow, flow["source"], flow["destination"], header)
    entry |= {"proto": _PROTOCOLS.get(protocol, str(protocol)), "length": packet["length"]}
    if flow["network_at"] != packet["network_at"] and packet["is_icmp_error"]:
        entry["icmp_error"] = True
    elif protocol in (ICMP, ICMP6):
        entry |= {"icmp_type": header[0], "icmp_code": header[1]}
    elif protocol == TCP:
        entry["tcp"] = {"tcp_flags": f"{header[_FLAGS_AT]:02x}"}
    return entry


def ends_of(flow: dict[str, Any], source: bytes, destination: bytes, ports: bytes) -> Entry:
    """Returns the addresses, and the ports if the flow's protocol has any."""
    ends: Entry = {}
    for name, address, port in (("src", source, ports[:2]), ("dest", destination, ports[2:4])):
        ends[f"{name}_ip"] = str(unpacked(address, flow["family"]))
        if flow["protocol"] in WITH_PORTS:
            ends[f"{name}_port"] = int.from_bytes(port)
    return ends
