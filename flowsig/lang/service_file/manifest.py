"""Reads `flowsig.toml`, which names a folder of service files and its heads."""

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from flowsig.lang.datamodel import DataModel
from flowsig.lang.reading import read_text
from flowsig.lang.service_file import document, keys, shapes, values
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.steps import Target
from flowsig.nslp.uni import API_PORT, misnamed_folder

FILE_NAME = "flowsig.toml"


class Manifest(NamedTuple):
    """What a `flowsig.toml` says."""

    path: Path
    name: str
    heads: tuple[Target, ...]
    ignored: tuple[str, ...]

    def covers(self, path: Path) -> bool:
        """Whether a file or a subfolder is part of the folder."""
        parts = _absolute(path).relative_to(_absolute(self.path.parent)).parts
        paths = ["/".join(parts[: end + 1]) for end in range(len(parts))]
        is_ignored = any(fnmatchcase(each, rule) for each in paths for rule in self.ignored)
        return not (is_ignored or any(each.startswith(".") for each in parts))


def of(folder: Path) -> Manifest | None:
    """Returns the folder's own manifest, if it has one. A service file may have that name too."""
    path = folder / FILE_NAME
    if not os.path.lexists(path):
        return None
    file = document.parse(read_text(path), str(path))
    return None if "service" in map(str.lower, file.value) else _checked(path, file)


def nearest(folder: Path) -> Manifest | None:
    """Returns the manifest of this folder or of one above it, within the same git checkout."""
    if own := of(folder):
        return own
    start = _absolute(folder)
    for inner, outer in zip((start, *start.parents), start.parents, strict=False):
        if (inner / ".git").exists():
            break
        if found := of(outer):
            return found if found.covers(start) else None
    return None


def name_for(file: Path) -> str:
    """Returns the name of the folder that a service file is part of, or ""."""
    folder = _absolute(file.parent)
    found = nearest(folder)
    return found.name if found and found.covers(folder / file.name) else ""


def _absolute(path: Path) -> Path:
    """It follows no link, since a linked subfolder belongs to the folder that has the link."""
    return Path(os.path.abspath(path))


def _checked(path: Path, file: TomlValue) -> Manifest:
    keys.check_version(file)
    file, model = shapes.checked(file, keys.MANIFEST, FILE_NAME), DataModel()
    name = file.get("name", "")
    if "name" in file.value and (cause := misnamed_folder(name)):
        raise file.value["name"].error(cause)
    heads = (values.argument(model, "ADDRESS[:PORT]", each) for each in file.each("heads"))
    targets = dict.fromkeys((address, port or API_PORT) for address, port in heads)
    ignored = tuple(
        each.value.strip().removeprefix("./").strip("/") for each in file.each("ignore")
    )
    return Manifest(path, name, tuple(targets), ignored)
