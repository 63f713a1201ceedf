"""Gives up root, and afterwards gets the few files that need it from the supervisor.

So a key can stay readable by root alone and still be renewed while the daemon runs.
"""

import errno
import os
import pwd
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from flowsig.runtime.errors import StartError

DEFAULT_USER = "flowsig"
FALLBACK_ID = 65530
"""The uid and gid if the default user is missing. Debian reserves it, so nothing else has it."""

_FLAGS = {
    b"r": os.O_RDONLY | os.O_CLOEXEC,
    b"a": os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC,
}
_LOG_MODE = 0o640
_PR_SET_NO_NEW_PRIVS = 38

_supervisor: socket.socket | None = None


def ids_of(user: str) -> tuple[int, int]:
    """Returns a user's uid and gid. Raises StartError if there is no such user."""
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        if user == DEFAULT_USER:
            return FALLBACK_ID, FALLBACK_ID
        raise StartError(f"[sigmgr] user: there is no user {user!r}") from None
    return entry.pw_uid, entry.pw_gid


def chown_to_user(path: Path, user: str) -> None:
    """Gives a socket to the daemons' user, so that it can be used after `drop`."""
    if os.geteuid() == 0:
        os.chown(path, *ids_of(user))


def set_no_new_privs(user: str) -> None:
    """Keeps programs started later from gaining privileges.

    The flag is per thread, so call this before any thread starts.
    """
    import ctypes

    if ids_of(user)[0] != 0:
        ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop(user: str, supervisor_fd: int | None = None) -> None:
    """Changes from root to `user`.

    `supervisor_fd` is a socket whose other end runs `serve_files`.
    """
    global _supervisor
    uid, gid = ids_of(user)
    if os.geteuid() != 0 or uid == 0:
        return
    folders = {each: os.open(each, os.O_PATH) for each in sys.path if os.path.isdir(each)}
    if supervisor_fd is not None:
        _supervisor = socket.socket(fileno=supervisor_fd)
        _supervisor.set_inheritable(False)
        _supervisor.settimeout(1)
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)
    _keep_imports_working(folders)


def _keep_imports_working(folders: dict[str, int]) -> None:
    """Reaches folders that only root can enter by descriptor, so that lazy imports still work."""
    closed = sorted(
        (each for each in folders if not os.access(each, os.X_OK)), key=len, reverse=True
    )

    def reachable(path: str) -> str:
        for folder in closed:
            if f"{path}/".startswith(f"{folder}/"):
                return f"/proc/self/fd/{folders[folder]}{path[len(folder) :]}"
        return path

    packages = (
        vars(each).get("__path__")
        for each in list(sys.modules.values())
        if hasattr(each, "__dict__")
    )
    for search_path in (sys.path, *packages):
        if isinstance(search_path, list):
            search_path[:] = map(reachable, search_path)


def _open(path: Path, mode: bytes) -> int:
    """Opens a file, or has the supervisor open it if this process may not."""
    try:
        return os.open(path, _FLAGS[mode], _LOG_MODE)
    except PermissionError as refusal:
        if _supervisor is None:
            raise
        request = mode + os.fsencode(path)
        try:
            _supervisor.send(request)
            while True:
                answer, descriptors, _, _ = socket.recv_fds(_supervisor, 8192, 1)
                # Anything else is the late answer to a request that timed out.
                if answer[1:] == request or not answer:
                    break
                for each in descriptors:
                    os.close(each)
        except OSError:
            raise refusal from None
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            return descriptors[0]
        number = answer[0] if answer else errno.EACCES
        raise OSError(number, os.strerror(number), str(path)) from None


def read(path: Path) -> bytes:
    """Returns a file's contents, through the supervisor if need be."""
    with open(_open(path, b"r"), "rb") as file:
        return file.read()


def open_log(path: Path) -> int:
    """Returns a descriptor for appending to a file, through the supervisor if need be."""
    return _open(path, b"a")


def stat(path: Path) -> os.stat_result:
    """Returns a file's status, through the supervisor if need be."""
    try:
        return os.stat(path)
    except PermissionError:
        with open(_open(path, b"r"), "rb") as file:
            return os.fstat(file.fileno())


def serve_files(channel: socket.socket, is_allowed: Callable[[Path, bool], bool]) -> None:
    """Runs in the supervisor, and opens files for one unprivileged daemon until that ends.

    `is_allowed` gets the path, and whether it is for writing.
    """
    with channel:
        try:
            while request := channel.recv(4096):
                mode, path = request[:1], Path(os.fsdecode(request[1:]))
                try:
                    if mode not in _FLAGS or not is_allowed(path, mode == b"a"):
                        raise PermissionError(errno.EACCES, "")
                    descriptor = os.open(path, _FLAGS[mode], _LOG_MODE)
                except OSError as error:
                    channel.send(bytes([error.errno or errno.EIO]) + request)
                    continue
                try:
                    socket.send_fds(channel, [b"\0" + request], [descriptor])
                finally:
                    os.close(descriptor)
        except OSError:
            return
