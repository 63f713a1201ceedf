"""Switches a device's offloads."""

from __future__ import annotations

import errno
import fcntl
import socket
import struct
from array import array

TX_CHECKSUMS, GRO = 0x17, 0x2C
"""The commands that set these offloads. Segmentation goes off together with the checksums."""

_SIOCETHTOOL = 0x8946
_GET_FLAGS, _SET_FLAGS, _RX_VLAN, _LRO = 0x25, 0x26, 1 << 8, 1 << 15
_GET_DRIVER, _DRIVER_WORDS = 3, 49


def switch(device: str, offload: int, is_on: bool) -> None:
    """Turns one offload of the device on or off."""
    _ask(device, offload, is_on)


def strips_tags(device: str) -> bool:
    return bool(_ask(device, _GET_FLAGS, 0)[1] & _RX_VLAN)


def stop_lro(device: str) -> None:
    """Turns LRO off. Unlike GRO it forgets the segments, so what it joins cannot be sent on."""
    flags = _ask(device, _GET_FLAGS, 0)[1]
    if flags & _LRO:
        _ask(device, _SET_FLAGS, flags & ~_LRO)
        if _ask(device, _GET_FLAGS, 0)[1] & _LRO:
            raise OSError(errno.EOPNOTSUPP, "its driver keeps it on")


def driver(device: str) -> str:
    answer = _ask(device, _GET_DRIVER, *[0] * _DRIVER_WORDS)
    return answer[1:9].tobytes().partition(b"\0")[0].decode(errors="replace")


def _ask(device: str, what: int, *values: int) -> array[int]:
    command = array("I", (what, *values))
    request = struct.pack("16sP16x", device.encode(), command.buffer_info()[0])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, request)
    return command
