"""Finds a PM's handlers by name, with those that every PM has."""

from collections.abc import Mapping

from flowsig.pm.module import Handler, Module, PmError, Tables
from flowsig.text import quoted, suggestion


def of(module: Module, counters: Mapping[str, int] | None = None) -> dict[str, Handler]:
    def counted(_: Tables) -> str:
        return "\n".join(f"{name} {count}" for name, count in (counters or {}).items())

    def listed(_: Tables) -> str:
        return "\n".join(f"{name} {_access(each)} {each.summary}" for name, each in found.items())

    found = {
        "config": Handler("the configuration", lambda _: module.pm.config, lambda text: text),
        "counters": Handler("packets passed, and dropped by cause", counted),
        "handlers": Handler("this list", listed),
        **module.handlers(),
    }
    return found


def find(module: Module, name: str, counters: Mapping[str, int] | None = None) -> Handler:
    """Returns a PM's handler of that name, or raises PmError with a suggestion."""
    known = of(module, counters)
    if name not in known:
        hint = suggestion(name, known) or "; the handler `handlers` lists them"
        raise PmError(f"this {module.pm.type} has no handler {quoted(name)}{hint}")
    return known[name]


def read(module: Module, name: str, tables: Tables, counters: Mapping[str, int]) -> str:
    """Returns the text of a handler, as `pm-read` shows it."""
    handler = find(module, name, counters)
    if handler.read is None:
        raise PmError(f"the handler {quoted(name)} cannot be read")
    return handler.read(tables)


def act(module: Module, name: str, tables: Tables, text: str) -> None:
    """Carries out a `pm-write` that changes only the PM's state."""
    handler = find(module, name)
    if handler.act is None:
        how = "is written by an update" if handler.edit else "cannot be written"
        raise PmError(f"the handler {quoted(name)} {how}")
    handler.act(tables, text)


def _access(handler: Handler) -> str:
    return "-r"[handler.read is not None] + "-w"[bool(handler.edit or handler.act)]
