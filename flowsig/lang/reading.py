"""Reads the files that commands name, and tells their kinds apart."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from flowsig.lang.errors import CommandError, Place
from flowsig.nslp.messages import MAX_REQUEST_BYTES
from flowsig.text import NotText, decoded

MAX_FILE_BYTES = 64 << 20
STANDARD_INPUT = "<stdin>"


def read_text(path: Path | None) -> str:
    """Reads a file, or standard input for None, with `\\n` for every line end."""
    name = STANDARD_INPUT if path is None else str(path)
    try:
        with open(sys.stdin.fileno() if path is None else path, "rb", closefd=bool(path)) as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise CommandError(f"cannot read {name}: it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return decoded(data)
    except NotText as error:
        raise CommandError(str(error), Place(name, error.line)) from None


def is_service_file(name: str, text: str) -> bool:
    """Recognises a service file by its name, or by a first line that is TOML."""
    first = re.search(r"(?m)^[^\S\n]*+([^#\n].*)", text)
    is_toml = first and re.match(r"\[|[\w.-]+\s*=", first[1])
    return name.lower().endswith(".toml") or bool(is_toml)


def describes_providers(text: str) -> bool:
    """Returns whether the text is a topology for flowlab, which is TOML too, valid or not."""
    own_keys = r"\[\s*provider\s*[].]|provider\s*[.=]|(client|server|peerings)\s*="
    has_service = re.search(r"(?im)^[ \t]*service\s*=", text)
    return not has_service and bool(re.search(rf"(?m)^[ \t]*({own_keys})", text))


def read_configuration(path: Path) -> str:
    """Reads a PM's configuration. An empty file is refused, as a failed download leaves one."""
    if not (text := read_text(path).rstrip()):
        raise CommandError(f"{path} is empty; for a PM that needs no configuration, name no file")
    check_size(f"{path} has", [text])
    return text


def check_size(subject: str, texts: Iterable[str], place: Place | None = None) -> None:
    """Refuses texts too large for a request, before many seconds are spent on parsing them."""
    if (size := sum(len(each.encode(errors="replace")) for each in texts)) > MAX_REQUEST_BYTES:
        raise CommandError(
            f"{subject} {size} bytes; a request's limit is {MAX_REQUEST_BYTES}", place
        )
