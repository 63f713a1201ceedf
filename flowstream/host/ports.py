"""Keeps a NAT's ports of the host's own address apart from the ports of the host's sockets."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from flowsig.pattern import Span
from flowsig.pattern.names import TCP, UDP
from flowsig.pipeline.errors import Refusal

_SETTINGS, _SOCKETS = Path("/proc/sys/net/ipv4"), Path("/proc/thread-self/net")
_LISTS = {"tcp": TCP, "tcp6": TCP, "udp": UDP, "udp6": UDP}


def in_use() -> set[tuple[int, int]]:
    """Returns the protocol and the local port of each of the host's sockets."""
    found = set()
    for name, protocol in _LISTS.items():
        with contextlib.suppress(FileNotFoundError):  # The host has no IPv6.
            for line in (_SOCKETS / name).read_bytes().splitlines()[1:]:
                found.add((protocol, int(line.split(None, 2)[1][-4:], 16)))
    return found


def reserve(spans: Iterable[Span], *, is_dry_run: bool = False) -> None:
    """Keeps the kernel from drawing these ports for a socket, if it otherwise could."""
    first, last = map(int, (_SETTINGS / "ip_local_port_range").read_text().split())
    wanted = {port for low, high in spans for port in range(max(low, first), min(high, last) + 1)}
    if not wanted:
        return
    setting = _SETTINGS / "ip_local_reserved_ports"
    reserved = {port for each in setting.read_text().split(",") for port in _ports(each)}
    if wanted <= reserved:
        return
    if 2 * sum(first <= each <= last for each in wanted | reserved) > last - first:
        raise Refusal(
            f"the host would be left with under half of its ip_local_port_range, {first}-{last}; "
            "narrow that, or the ports that the service takes"
        )
    if is_dry_run:
        return
    try:
        setting.write_text(",".join(_ranges(sorted(wanted | reserved))))
    except OSError as error:
        missing = ",".join(_ranges(sorted(wanted)))
        raise Refusal(f"cannot add {missing} to {setting} ({error.strerror}); add it") from None


def _ports(text: str) -> range:
    ends = text.strip().split("-")
    return range(int(ends[0]), int(ends[-1]) + 1) if ends[0] else range(0)


def _ranges(ports: list[int]) -> Iterator[str]:
    start = 0
    for at, port in enumerate(ports):
        if ports[at + 1 : at + 2] != [port + 1]:
            yield f"{ports[start]}-{port}"
            start = at + 1
