"""Writes a table that keeps the host from forwarding certain traffic, and loads it with `nft`.

It is the one place where the kernel can match traffic exactly on a NIC that does not exist yet.
"""

import contextlib
import json
import os
import shutil
import struct
import subprocess
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import Any, NamedTuple

from flowsig.pattern import Box, Span
from flowsig.runtime import linux
from flowstream.host import netlink as nl
from flowstream.host.network import SHARING_KINDS, TAP_KINDS

Json = Any

_NETFILTER, _GET_TABLE, _INET, _TABLE_NAME = 12, 10 << 8 | 1, 1, 1
_PRIORITY = -300
"""The chain runs ahead of the host's own rules, which could hand a flow to a flowtable."""
_TIMEOUT_SECONDS = 60
_MAX_RULES = 256
"""The most rules of one kind on one NIC. More would delay the boot, so one wider rule stands in."""


class NftError(Exception):
    """`nft` is missing, or has failed."""


class _Field(NamedTuple):
    expression: Json
    spell: Callable[[int], Json] = int


class _View(NamedTuple):
    """Where a kind of packet shows the five fields of its flow, as far as it does."""

    conditions: list[Json]
    fields: Sequence[_Field | None]


def _match(left: Json, right: Json, operator: str = "==") -> Json:
    return {"match": {"op": operator, "left": left, "right": right}}


def _meta(key: str) -> Json:
    return {"meta": {"key": key}}


def _header(protocol: str, field: str) -> Json:
    return {"payload": {"protocol": protocol, "field": field}}


def _transport(offset: int, size: int) -> _Field:
    bits = {"base": "th", "offset": 8 * offset, "len": 8 * size}
    return _Field({"payload": bits}, hex if size > 4 else int)


def _views(family: int) -> Iterator[_View]:
    """Yields the kinds of packet that a dispatcher takes: see docs/data-plane/rules.md."""
    ip, icmp, address = (
        ("ip", "icmp", IPv4Address) if family == 4 else ("ip6", "icmpv6", IPv6Address)
    )
    is_of_family = _match(_meta("nfproto"), f"ipv{family}")
    source, destination = (
        _Field(_header(ip, each), lambda number: str(address(number)))
        for each in ("saddr", "daddr")
    )
    protocol = _Field(_meta("l4proto"))
    yield _View([is_of_family], (source, destination, protocol, _transport(0, 2), _transport(2, 2)))
    # A later fragment shows no ports.
    offset: Json = {"exthdr": {"name": "frag", "field": "frag-off"}}
    if family == 4:
        offset = {"&": [_header("ip", "frag-off"), 0x1FFF]}
    yield _View(
        [is_of_family, _match(offset, 0, "!=")], (source, destination, protocol, None, None)
    )
    # An ICMP error quotes a packet that went the other way.
    errors, peer, quoted_protocol, ports = [3, 11, 12], _transport(24, 4), _transport(17, 1), 28
    if family == 6:
        errors, ports = [1, 2, 3, 4], 48
        peer, quoted_protocol = _transport(32, 16), _transport(14, 1)
    yield _View(
        [is_of_family, _match(_header(icmp, "type"), {"set": errors})],
        (peer, destination, quoted_protocol, _transport(ports + 2, 2), _transport(ports, 2)),
    )


def _joined(spans: Iterable[Span]) -> list[Span]:
    """Merges the spans that touch, since an nftables set may hold no ranges that overlap."""
    joined: list[Span] = []
    for low, high in sorted(spans):
        if joined and low <= joined[-1].high + 1:
            joined[-1] = Span(joined[-1].low, max(high, joined[-1].high))
        else:
            joined.append(Span(low, high))
    return joined


def _test(field: _Field, spans: Sequence[Span]) -> Json:
    values = [
        field.spell(low) if low == high else {"range": [field.spell(low), field.spell(high)]}
        for low, high in spans
    ]
    return _match(field.expression, values[0] if len(values) == 1 else {"set": values})


def _rules(boxes: Collection[Box], family: int, view: _View) -> Iterator[list[Json]]:
    """Boxes that differ in one field alone make one rule, as those of many services often do."""
    whole = Box.everything(family).spans
    rows = {
        tuple(s if field else w for s, w, field in zip(box.spans, whole, view.fields, strict=True))
        for box in boxes
        if box.family == family
    }
    varied = max(range(len(whole)), key=lambda at: len({row[at] for row in rows}))
    groups: defaultdict[tuple[Span, ...], list[Span]] = defaultdict(list)
    for row in sorted(rows):
        groups[*row[:varied], whole[varied], *row[varied + 1 :]].append(row[varied])
    rules = [
        [_joined(spans) if at == varied else [span] for at, span in enumerate(row)]
        for row, spans in groups.items()
    ]
    if len(rules) > _MAX_RULES:
        rules = [[_joined(spans) for spans in zip(*rows, strict=True)]]
    for choices in rules:
        tests = (
            _test(field, chosen)
            for field, chosen, widest in zip(view.fields, choices, whole, strict=True)
            if field and chosen != [widest]
        )
        yield [*view.conditions, *tests, {"counter": None}, {"drop": None}]


def script(
    name: str,
    dropped: Mapping[str, Collection[Box]],
    protects: bool = False,
    exempt: Collection[int] = (),
) -> bytes:
    """Puts a table in the place of the one of that name, in one step, or removes that.

    `dropped` goes by NIC, and the devices with the `exempt` indexes are left alone. nftables cannot
    tell which NIC a macvlan device is on, so such a device has the rules of all. If the platform
    `protects` a NIC, nothing is forwarded from one.
    """
    table = {"family": "inet", "name": name}
    commands: list[Json] = [{"add": {"table": table}}, {"delete": {"table": table}}]

    def add(kind: str, **members: Json) -> None:
        commands.append({"add": {kind: {"family": "inet", "table": name, **members}}})

    if dropped or protects:
        commands.append({"add": {"table": table}})
        add("chain", name="forward", type="filter", hook="forward", prio=_PRIORITY, policy="accept")
        add("chain", name="stacked")
        if exempt:
            is_exempt = _match(_meta("iif"), {"set": sorted(exempt)})
            add("rule", chain="forward", expr=[is_exempt, {"accept": None}])
        for kind in SHARING_KINDS + TAP_KINDS:
            verdict = {"drop": None} if protects else {"goto": {"target": "stacked"}}
            add("rule", chain="forward", expr=[_match(_meta("iifkind"), kind), verdict])
    for number, (nic, boxes) in enumerate(sorted(dropped.items())):
        chain, jump = f"nic{number}", {"jump": {"target": f"nic{number}"}}
        add("chain", name=chain)
        # A star at the end would stand for any text.
        literal = f"{nic[:-1]}\\*" if nic.endswith("*") else nic
        add("rule", chain="forward", expr=[_match(_meta("iifname"), literal), jump])
        add("rule", chain="stacked", expr=[jump])
        for family in (4, 6):
            for view in _views(family):
                for rule in _rules(boxes, family, view):
                    add("rule", chain=chain, expr=rule)
    return json.dumps({"nftables": commands}).encode()


def exists(name: str) -> bool:
    """Whether the kernel has an `inet` table of that name."""
    try:
        with contextlib.closing(nl.Netlink(protocol=_NETFILTER)) as netlink:
            header = struct.pack("B3x", _INET)
            netlink.ask(_GET_TABLE, header, nl.attribute(_TABLE_NAME, name.encode(), b"\0"))
    except OSError:
        return False
    return True


class Loading:
    """A run of `nft` in the background, since it takes too long to wait for in a set-up."""

    def __init__(self, text: bytes) -> None:
        program = shutil.which("nft", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
        if program is None:
            raise NftError("there is no `nft`; install nftables")
        self._said = open(linux.memfd_create("said"), "w+b")  # noqa: SIM115
        with open(linux.memfd_create("table"), "w+b") as file:
            file.write(text)
            file.seek(0)
            self._process = subprocess.Popen(
                [program, "-j", "-f", "-"], stdin=file, stdout=self._said, stderr=self._said
            )

    @property
    def is_done(self) -> bool:
        return self._process.poll() is not None

    def wait(self) -> None:
        with self._said:
            try:
                self._process.wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
            if status := self._process.wait():
                self._said.seek(0)
                said = self._said.read(500).decode(errors="replace").strip().partition("\n")[0]
                raise NftError(f"nft ended with status {status}: {said}")


def remove(name: str) -> None:
    """Deletes the table, if it exists."""
    if exists(name):
        Loading(script(name, {})).wait()
