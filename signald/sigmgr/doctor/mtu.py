"""Measures the largest packet that gets to a peer and back, with ICMP echoes."""

import errno
import os
import select
import socket
import struct
import time

from flowsig.checksum import checksum
from flowsig.runtime.server import family_of
from signald.sigmgr.doctor.findings import Finding, Status

_TIMEOUT = 0.25
_SMALL = 128
_MIN_IPV6_MTU = 1280
_NEVER_FRAGMENT = 3  # IP_PMTUDISC_PROBE
# For IPv4 and IPv6: the socket level, and the numbers of IP_MTU_DISCOVER and IP_MTU.
_OPTIONS = {False: (socket.IPPROTO_IP, 10, 14), True: (socket.IPPROTO_IPV6, 23, 24)}


def _echoes(link: socket.socket, size: int) -> bool:
    is_six = link.family == socket.AF_INET6
    kind, reply, header = (128, 129, 40) if is_six else (8, 0, 20)
    for _ in range(2):
        mark = os.urandom(4)
        # The rest is zeros, which add nothing to the sum. For IPv6 the kernel sums.
        total = checksum(mark, kind << 8)
        deadline = time.monotonic() + _TIMEOUT
        try:
            link.send(struct.pack("!BxH4s", kind, total, mark).ljust(size - header, b"\0"))
            while (left := deadline - time.monotonic()) > 0 and select.select([link], [], [], left)[
                0
            ]:
                packet = link.recv(128)
                icmp = packet if is_six else packet[4 * (packet[0] & 15) :]
                if icmp[:1] == bytes([reply]) and icmp[4:8] == mark:
                    return True
        except OSError as error:
            if error.errno in (errno.EMSGSIZE, errno.ENOBUFS):
                return False
            raise
    return False


def _measure(source: str, peer: str) -> tuple[int, int]:
    """Returns the route's MTU, and the largest size that gets through, or 0 if none does."""
    is_six = ":" in peer
    level, discovery, route_mtu = _OPTIONS[is_six]
    protocol = socket.IPPROTO_ICMPV6 if is_six else socket.IPPROTO_ICMP
    with socket.socket(family_of(peer), socket.SOCK_RAW, protocol) as link:
        link.setsockopt(level, discovery, _NEVER_FRAGMENT)
        link.bind((source, 0))
        link.connect((peer, 0))
        claimed = min(link.getsockopt(level, route_mtu), 0xFFFF)
        if not _echoes(link, _SMALL):
            return claimed, 0
        if _echoes(link, claimed):
            return claimed, claimed
        passes, fails = _SMALL, claimed
        while fails - passes > 1:
            middle = (passes + fails) // 2
            passes, fails = (middle, fails) if _echoes(link, middle) else (passes, middle)
        return claimed, passes


def of_path(source: str, peer: str) -> Finding:
    way = f"the way to {peer}"
    try:
        claimed, size = _measure(source, peer)
    except OSError as error:
        return Finding("mtu", Status.UNKNOWN, f"cannot measure {way}: {error.strerror}")
    if not size:
        text = f"{peer} answers no ping; the route to it claims {claimed} bytes"
        return Finding("mtu", Status.UNKNOWN, text, "let ICMP echoes in there")
    if size < claimed:
        text = f"{way} carries {size} bytes, but the route claims {claimed}"
        remedy = f"give all links between one MTU, or set `mtu {size}` on the route, at both ends"
        return Finding("mtu", Status.FAILED, text, remedy)
    overhead = 70 if ":" in peer else 50
    text = f"{way} carries {size} bytes, which leaves {size - overhead} in a tunnel"
    if size - overhead < _MIN_IPV6_MTU:
        remedy = f"IPv6 needs {_MIN_IPV6_MTU}: raise the MTU to {_MIN_IPV6_MTU + overhead} or more"
        return Finding("mtu", Status.WARNING, text, remedy)
    return Finding("mtu", Status.OK, text)
