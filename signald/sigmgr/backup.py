"""`sigmgr backup`, `restore`, `recover`, `promote` and `forget`."""

import contextlib
import ipaddress
import os
import socket
import sqlite3
from pathlib import Path

from flowsig.nslp import messages, uni
from flowsig.nslp.model import Platform
from flowsig.runtime.errors import StartError
from flowsig.runtime.logs import printable
from flowsig.runtime.process import pidfile
from flowsig.runtime.settings import Settings
from flowsig.runtime.sqlite_files import put_aside
from signald.adapters import store

TIMEOUT_SECONDS = 120


def _copy(source: Path, target: Path, platform: str) -> int:
    """Writes a checked copy of a store to `target`, and returns the number of its services."""
    if not source.is_file():
        raise StartError(f"there is no store at {source}")
    os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    read_only = f"{source.absolute().as_uri()}?mode=ro"
    try:
        with (
            contextlib.closing(sqlite3.connect(read_only, uri=True)) as old,
            contextlib.closing(sqlite3.connect(target, isolation_level=None)) as new,
        ):
            old.backup(new)
            new.execute("PRAGMA journal_mode = DELETE")
            contents = store.read(new, source, platform)
            if contents is None:
                raise store.Damaged("it is empty")
            # Whoever opens the copy, by whatever way it got there, begins a new epoch.
            new.execute("UPDATE store SET is_copy = 1")
    except BaseException as error:
        target.unlink()
        if isinstance(error, sqlite3.Error | store.Damaged):
            raise StartError(f"cannot copy the store {source}: {error}") from None
        raise
    return sum(bool(record.generations) for record in contents.records)


def backup(settings: Settings, target: Path) -> int:
    if target.exists():
        raise StartError(f"{target} exists; name a new file")
    draft = target.with_name(f".{target.name}.part")
    count = _copy(settings.sigmgr.state_dir / store.FILE_NAME, draft, settings.platform_id)
    draft.replace(target)
    print(f"wrote {target}; services: {count}")
    return 0


def restore(settings: Settings, source: Path) -> int:
    run_dir = settings.sigmgr.run_dir
    if pidfile.take_lock(run_dir) is None or pidfile.living(run_dir):
        raise StartError("run `sigmgr stop` first; services go on forwarding meanwhile")
    settings.sigmgr.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = settings.sigmgr.state_dir / store.FILE_NAME
    draft = path.with_suffix(".part")
    count = _copy(source, draft, settings.platform_id)
    had_store = path.exists()
    aside = put_aside(path, "replaced")
    draft.replace(path)
    print(f"restored {source}; services: {count}")
    if had_store:
        print(f"the store that was here is kept as {aside}")
    print("now run `sigmgr start` and `sigmgr recover`")
    return 0


def recover(settings: Settings, hints: list[str]) -> int:
    platforms = tuple(platform_of(hint, settings.signald.sigmgr_api_port) for hint in hints)
    timeout_ms = 1000 * TIMEOUT_SECONDS
    return _ask(
        settings, uni.RecoverRequest(id="recover", timeout_ms=timeout_ms, platforms=platforms)
    )


def promote(settings: Settings, platform: str) -> int:
    timeout_ms = 1000 * TIMEOUT_SECONDS
    return _ask(
        settings, uni.PromoteRequest(id="promote", timeout_ms=timeout_ms, platform=platform)
    )


def forget(settings: Settings, platform: str, *, as_head: bool) -> int:
    return _ask(settings, uni.ForgetRequest(id="forget", platform=platform, as_head=as_head))


def platform_of(hint: str, usual_port: int) -> Platform:
    """Parses NAME@ADDRESS or NAME@ADDRESS#PORT."""
    name, *where = hint.rsplit("@", 1)
    address, _, port = "".join(where).partition("#")
    try:
        number = int(port or usual_port)
        if not (name and 0 < number < 65536):
            raise ValueError
        return Platform(name, str(ipaddress.ip_address(address)), number)
    except ValueError:
        raise StartError(f"{hint!r} is not NAME@ADDRESS or NAME@ADDRESS#PORT") from None


def _ask(settings: Settings, request: uni.Request) -> int:
    """Sends a request to the local signald, and prints the remarks of its reply."""
    from flowsig.client.protocol import ReplyReader

    replies = ReplyReader()
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(TIMEOUT_SECONDS)
        try:
            link.connect(str(settings.admin_socket))
        except (FileNotFoundError, ConnectionRefusedError):
            raise StartError("signald is not running; run `sigmgr start` first") from None
        link.sendall(messages.encode(request))
        while data := link.recv(1 << 16):
            for reply in replies.feed(data):
                if reply.id == request.id:
                    for remark in reply.remarks:
                        print(printable(f"{remark.platform}: {remark.text}"))
                    if not reply.ok:
                        raise StartError(printable(reply.cause))
                    return 0
    raise StartError("signald ended before it answered")
