"""The bpf(2) system call, and the pins and file system that maps and programs have in common."""

import ctypes
import errno
import os
import platform
import re
import struct
from enum import IntEnum
from pathlib import Path

# Programs are little-endian and read packets unaligned, and pointers are passed as 64 bits.
_NUMBER = {"x86_64": 321, "aarch64": 280}.get(platform.machine())
_FILE_SYSTEM_MAGIC = 0xCAFE4A11

_libc = ctypes.CDLL(None, use_errno=True)
_syscall = _libc.syscall
_syscall.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_long]
_syscall.restype = ctypes.c_long

Buffer = ctypes.Array[ctypes.c_char]


class Command(IntEnum):
    MAP_CREATE = 0
    MAP_LOOKUP_ELEM = 1
    MAP_UPDATE_ELEM = 2
    MAP_DELETE_ELEM = 3
    MAP_GET_NEXT_KEY = 4
    PROG_LOAD = 5
    OBJ_PIN = 6
    OBJ_GET = 7
    PROG_ATTACH = 8
    PROG_DETACH = 9
    PROG_TEST_RUN = 10
    PROG_GET_FD_BY_ID = 13
    MAP_GET_FD_BY_ID = 14
    OBJ_GET_INFO_BY_FD = 15
    PROG_QUERY = 16
    BTF_LOAD = 18
    MAP_LOOKUP_BATCH = 24
    MAP_LOOKUP_AND_DELETE_BATCH = 25
    MAP_UPDATE_BATCH = 26
    LINK_CREATE = 28


def buffer(content: bytes | int) -> Buffer:
    return ctypes.create_string_buffer(content)


def bpf(command: Command, attributes: bytes | Buffer) -> int:
    """Makes the system call. A command that answers in its attributes needs them in a Buffer."""
    if _NUMBER is None:
        raise OSError(errno.ENOSYS, f"bpf(2) is not supported on {platform.machine()}")
    result: int = _syscall(_NUMBER, command, attributes, len(attributes))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"bpf({command.name}): {os.strerror(number)}")
    return result


def object_name(name: str) -> bytes:
    """Makes a name that the kernel accepts: at most 15 letters, digits, dots and underscores."""
    return re.sub(rb"[^\w.]", b"_", name.encode())[:15]


def pin(descriptor: int, path: Path) -> None:
    """Gives a map or program a path in a BPF file system, so that it outlives the process."""
    text = buffer(bytes(path))
    bpf(Command.OBJ_PIN, struct.pack("QI", ctypes.addressof(text), descriptor))


def open_pinned(path: Path) -> int:
    """Returns a new descriptor of the object that is pinned at `path`."""
    text = buffer(bytes(path))
    return bpf(Command.OBJ_GET, struct.pack("Q", ctypes.addressof(text)))


def information(descriptor: int, size: int) -> bytes:
    """Returns the first `size` bytes of the object's bpf_map_info or bpf_prog_info."""
    answer = buffer(size)
    attributes = struct.pack("IIQ", descriptor, size, ctypes.addressof(answer))
    bpf(Command.OBJ_GET_INFO_BY_FD, buffer(attributes))
    return answer.raw


def capacity_of_pinned(path: Path) -> int:
    """Returns how many rows the map that is pinned at `path` can hold."""
    descriptor = open_pinned(path)
    try:
        return int(struct.unpack("5I", information(descriptor, 20))[4])
    finally:
        os.close(descriptor)


def is_on_bpffs(path: Path) -> bool:
    """Whether the path lies on a BPF file system."""
    answer = buffer(256)
    found = _libc.statfs(bytes(path), answer) == 0
    return found and struct.unpack_from("I", answer) == (_FILE_SYSTEM_MAGIC,)


def mount_bpffs(path: Path, source: str) -> None:
    """Mounts a new BPF file system that only root can enter."""
    if _libc.mount(source.encode(), bytes(path), b"bpf", 0, b"mode=700") != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot mount a bpf file system on {path}: {os.strerror(number)}")


def unmount(path: Path) -> None:
    """Detaches the file system at `path`, even if it is still in use."""
    detach = 2
    if _libc.umount2(bytes(path), detach) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot unmount {path}: {os.strerror(number)}")
