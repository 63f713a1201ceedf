"""Helpers that several commands share."""

import re
from collections.abc import Iterable

from flowsig.lang.datamodel import DataModel, Kind
from flowsig.lang.errors import CommandError
from flowsig.lang.table import Group
from flowsig.text import quoted


def distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise CommandError(f"{quoted(name)} is named twice")
        seen.add(name)


def declare_deletion(group: Group, name: str, kind: Kind, summary: str) -> None:
    @group(f"{name} {kind.name}", summary)
    def delete(model: DataModel, entry: str) -> None:
        model.delete(kind, entry)


def whole_number(_: DataModel, word: str) -> int:
    if not re.fullmatch("[0-9]{1,12}", word):
        raise CommandError(f"{quoted(word)} is not a whole number")
    return int(word)
