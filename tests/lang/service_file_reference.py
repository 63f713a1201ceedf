"""The keys of docs/service-files.md, and its JSON Schema.

`python -m tests.lang.service_file_reference` prints the one, and with `schema` the other.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator

from flowsig.fpr.describe.toml import inline
from flowsig.lang.service_file import keys, shapes
from flowsig.lang.service_file.shapes import Either, Key, Labelled, Many, Named, Shape, Table


def json_schema() -> str:
    tables: dict[str, shapes.Json] = {}
    shapes.schema(keys.FILE, tables)
    file = tables.pop(keys.FILE.title)
    file["properties"]["version"]["const"] = keys.VERSION
    whole = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Flowsig service file",
        **file,
        "anyOf": [{"required": ["platform"]}, {"required": ["source", "destination"]}],
        "definitions": tables,
    }
    return json.dumps(whole, indent=1)


def markdown() -> str:
    tables = {each.title: each for each in _tables(keys.FILE)}
    return "\n\n".join(map(_section, tables.values()))


def _tables(shape: Shape) -> Iterator[Table]:
    match shape:
        case Either(one, other):
            yield from (*_tables(one), *_tables(other))
        case Many(of) | Named(of) | Labelled(of):
            yield from _tables(of)
        case Table():
            yield shape
            for key in shape.keys.values():
                yield from _tables(key.shape)


def _section(table: Table) -> str:
    title = "At the top" if table is keys.FILE else f"The {table.title} table"
    rows = (f"| `{name}` | {_takes(key)} | {key.about} |" for name, key in table.keys.items())
    return "\n".join([f"### {title}", "", "| Key | Takes | Meaning |", "|---|---|---|", *rows])


def _takes(key: Key) -> str:
    takes = shapes.noun(key.shape)
    if table := next(_tables(key.shape), None):
        takes = re.sub("tables?", rf"[\g<0>](#the-{table.title}-table)", takes)
    if key.default is not None:
        return f"{takes}; by default `{inline(key.default)}`"
    return takes + "; required" * key.is_required


if __name__ == "__main__":
    print(json_schema() if sys.argv[1:] == ["schema"] else markdown())
