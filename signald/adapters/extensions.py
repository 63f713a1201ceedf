"""Loads a user's subclass that the configuration names."""

import importlib
import runpy
from pathlib import Path
from typing import TypeVar

from flowsig.runtime.errors import StartError

Base = TypeVar("Base")


def subclass(base: type[Base], named: str, key: str, folder: Path) -> type[Base]:
    """Returns the class that MODULE:CLASS or FILE.py:CLASS names, or `base` if nothing is named."""
    if not named:
        return base
    source, _, name = named.rpartition(":")
    if not source:
        raise StartError(f"{key}: {named!r} is neither MODULE:CLASS nor FILE.py:CLASS")
    try:
        if source.endswith(".py"):
            found = runpy.run_path(str(folder / source)).get(name)
        else:
            found = getattr(importlib.import_module(source), name, None)
    except Exception as error:
        raise StartError(f"{key}: cannot load {source}: {error!r}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise StartError(f"{key}: {source} has no subclass of {base.__name__} called {name}")
    return found
