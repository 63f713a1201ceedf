"""Which tables pass from one layout of the pins to another, be it newer or older."""

import hashlib
import os
from pathlib import Path

from flowsig.bpf import syscall
from flowsig.compiler.ir.types import Array, Layout, Table, Type
from flowstream.programs import layout

IN_EVERY_LAYOUT = (layout.DOCUMENTS, layout.NICS, layout.QDISCS)
"""These tables may never change: all else is made again from them, and a flush reads them."""

# Old and new code run side by side for a moment, and must not call each other. What stands
# for other tables is filled anew.
_NEVER_SHARED = (
    layout.PROGRAMS,
    layout.XDP_PROGRAMS,
    layout.STATE,
    layout.MEMOS,
    layout.INTERFACE_CACHE,
    layout.LISTENER_CACHE,
)
_FORMS = "forms"


def form(table: Table) -> str:
    """Hashes the table's schema. A table whose meaning alone changes needs a new name.

    The text that is hashed must stay as it is, or an upgrade finds no table again.
    """
    text = f"{table.kind.value} {table.capacity} {_spelled(table.key)} {_spelled(table.value)}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _spelled(kind: Type) -> str:
    if isinstance(kind, Layout):
        fields = (
            f"{kind.stored_names.get(name, name)}:{_spelled(each)}"
            for name, (_, each) in kind.fields.items()
            if kind.stored_names.get(name) != ""
        )
        return "{" + " ".join(fields) + "}"
    if isinstance(kind, Array):
        return f"{_spelled(kind.item)}[{kind.count}]"
    return f"{'be' if kind.big_endian else 'u'}{8 * kind.size}"


def noted_form(layout: Path, table: Table) -> str | None:
    """Returns the form that the table has in that layout's folder, if one was recorded."""
    try:
        return os.readlink(layout / _FORMS / table.name)
    except FileNotFoundError:
        return None


def note_form(layout: Path, table: Table) -> None:
    """Records the form as a symbolic link, the only text that a BPF file system can hold."""
    (layout / _FORMS).mkdir(parents=True, exist_ok=True)
    (layout / _FORMS / table.name).symlink_to(form(table))


def inherit(table: Table, heir: Path, others: list[Path]) -> None:
    """Pins another layout's map here too, if it has the same form."""
    if table in _NEVER_SHARED or (heir / table.name).exists():
        return
    for other in others:
        if noted_form(other, table) == form(table) and (other / table.name).exists():
            descriptor = syscall.open_pinned(other / table.name)
            try:
                syscall.pin(descriptor, heir / table.name)
            finally:
                os.close(descriptor)
            return
