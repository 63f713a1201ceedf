"""The file of a backup: a line with its format, a line of JSON for each key, and a checksum."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from flowsig.runtime.errors import StartError

FORMAT = 1

_MAGIC = b"svcbrokerd-backup "


def _last_line(digest: str) -> bytes:
    return f"sha256 {digest}\n".encode()


def write(target: Path, values: Mapping[str, bytes]) -> None:
    """Writes a backup. The file appears whole or not at all, and only its owner can read it."""
    lines = (msgspec.json.encode(pair) + b"\n" for pair in sorted(values.items()))
    content = b"".join([_MAGIC + f"{FORMAT}\n".encode(), *lines])
    try:
        descriptor, draft = tempfile.mkstemp(".part", f".{target.name}.", target.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([content, _last_line(hashlib.sha256(content).hexdigest())])
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, target)
        finally:
            Path(draft).unlink(missing_ok=True)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise StartError(f"cannot write {target}: {error.strerror}") from None


def read(source: Path) -> dict[str, bytes]:
    with source.open("rb") as file:
        first = file.readline(64)
        number = first.removeprefix(_MAGIC).strip()
        if not (first.startswith(_MAGIC) and number.isdigit()):
            raise StartError(f"{source} is not a file that `svcbrokerd backup` wrote")
        if int(number) != FORMAT:
            raise StartError(
                f"{source} is a backup of format {int(number)}; this version knows format {FORMAT}"
            )
        *lines, last = file.readlines() or [b""]
    if not (last.startswith(b"sha256 ") and last.endswith(b"\n")):
        raise StartError(f"{source} is cut short: it does not end with its checksum")
    if last != _last_line(hashlib.sha256(b"".join([first, *lines])).hexdigest()):
        raise StartError(f"{source} is damaged: its checksum is wrong")
    try:
        values = dict(msgspec.json.decode(line, type=tuple[str, bytes]) for line in lines)
    except msgspec.DecodeError as error:
        raise StartError(f"{source} is damaged: {error}") from None
    if "format" not in values:
        raise StartError(f"{source} is damaged: it lacks the store's format")
    return values
