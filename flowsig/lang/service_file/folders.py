"""Reads a folder of service files into the step that plans or applies them all."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from flowsig.lang.datamodel import Catalogue
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.reading import read_text
from flowsig.lang.service_file import manifest, reading
from flowsig.lang.service_file.manifest import FILE_NAME, Manifest
from flowsig.lang.steps import Send, Wanted, WantedFolder
from flowsig.nslp import broker_api, uni

MAX_FILES = 10_000
_MAX_ENTRIES = 200_000


def wanted(folder: Path, catalogue: Catalogue | None, *, prunes: bool) -> WantedFolder:
    """Reads every service file in a folder and below it. Raises CommandError at the first mistake.

    No file is passed over in silence, since `--prune` would then delete its service.
    """
    found = manifest.nearest(folder)
    name, is_whole = found.name if found else "", bool(found and found.path.parent == folder)
    if prunes and not (found and name):
        raise CommandError(
            f'--prune needs the folder\'s name: put name = "…" in {folder / FILE_NAME}'
        )
    if prunes and found and not is_whole:
        raise CommandError(f"{folder} is only a part of {name}; --prune takes {found.path.parent}")
    files = sorted(_files(folder, found))
    if not files:
        hint = "; to delete its last service, use `delete SERVICE`" * prunes
        raise CommandError(f"{folder} has no service file (*.toml){hint}")
    services: dict[str, Wanted] = {}
    places: dict[tuple[str, ...], Path] = {}
    for path in files:
        text = read_text(path)
        try:
            step = reading.wanted(text, str(path), catalogue, folder=name)
        except CommandError as error:
            if not re.search(r"(?im)^\s*service\s*=", text):
                is_manifest = path.name.lower() == FILE_NAME
                remedy = f"call it {FILE_NAME}" if is_manifest else f"`ignore` it in {FILE_NAME}"
                error.add_note(f"If it is no service file, {remedy}.")
            raise
        if (other := places.setdefault(_identity(step), path)) != path:
            raise CommandError(f"{other} has the same service", Place(str(path), 1))
        if found and found.heads:
            _check_head(step, found, path)
        services[str(path)] = step
    heads = found.heads if found else ()
    return WantedFolder(str(folder), name, heads, services, prunes=prunes)


def _files(folder: Path, found: Manifest | None) -> Iterator[Path]:
    def fail(error: OSError) -> NoReturn:
        raise CommandError(f"cannot read {error.filename}: {error.strerror}")

    def is_part(path: Path) -> bool:
        return found.covers(path) if found else not path.name.startswith(".")

    seen, count, entries = {folder.resolve()}, 0, 0
    for top, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        inner = [Path(top, each) for each in sorted(folders)]
        folders.clear()
        for each in filter(is_part, inner):
            # One with a manifest of its own is another folder.
            if each.resolve() not in seen and not manifest.of(each):
                seen.add(each.resolve())
                folders.append(each.name)
        paths = (Path(top, each) for each in names if each.lower().endswith(".toml"))
        own = [each for each in paths if is_part(each) and not (found and each == found.path)]
        count, entries = count + len(own), entries + len(inner) + len(names)
        if count > MAX_FILES or entries > _MAX_ENTRIES:
            raise CommandError(
                f"{folder} has over {MAX_FILES:,} service files, or {_MAX_ENTRIES:,} of any kind"
            )
        yield from own


def _identity(step: Wanted) -> tuple[str, ...]:
    request = step.step.request
    if isinstance(request, broker_api.Send):
        return request.intent.service, request.intent.tenant
    assert isinstance(request, uni.SetupRequest)
    return request.service, request.tenant, request.flow, request.fpr.fpros[0].platform.name


def _check_head(step: Wanted, found: Manifest, path: Path) -> None:
    """Refuses a head that is not listed, since `--prune` would not look there later."""
    send = step.step
    if not (isinstance(send, Send) and isinstance(send.request, uni.SetupRequest) and send.target):
        return
    address, port = send.target
    replicas = ((each.address, port) for each in send.request.fpr.heads[1:])
    if not {send.target, *replicas} & set(found.heads):
        cause = f"its head, {address} port {port}, is not among the heads in {found.path}"
        raise CommandError(cause, step.origins.get(("service", ""), Place(str(path), 1)))
