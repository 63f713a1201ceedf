"""The types that keys may have.

One declaration checks files, and gives the schema and the manual.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from flowsig.lang.service_file.document import TomlValue
from flowsig.text import quoted, suggestion

Json = dict[str, Any]

_NOUNS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Key(NamedTuple):
    shape: Shape
    about: str
    is_required: bool = False
    default: object = None


class Table(NamedTuple):
    title: str
    keys: Mapping[str, Key]
    aliases: Mapping[str, str] = {}
    """Maps words that people often try to the key to suggest."""


class Many(NamedTuple):
    """A list. With `or_one`, a single value stands for a list of one."""

    of: Shape
    or_one: bool = True


class Named(NamedTuple):
    """Tables by name, or a list of tables that each have a `name`."""

    of: Table


class Labelled(NamedTuple):
    """Values of one shape, under names of the user's choice."""

    of: Shape


class Either(NamedTuple):
    one: Shape
    other: Shape


Shape = type | Table | Many | Named | Labelled | Either


def checked(node: TomlValue, shape: Shape, key: str) -> TomlValue:
    """Checks a value, and returns it with lower-case keys, defaults, and each Named as a dict."""
    if not _fits(node.value, shape):
        raise node.error(f"{key} takes {noun(shape)}, not {_found(node.value)}")
    match shape:
        case Either(one, other):
            return checked(node, one if _fits(node.value, one) else other, key)
        case Many(of) if isinstance(node.value, list):
            return node._replace(value=[checked(each, of, key) for each in node.value])
        case Many(of):
            return checked(node, of, key)
        case Named(of):
            named = _by_name(node, key).items()
            tables = {name: checked(each, of, f"{key} {quoted(name)}") for name, each in named}
            return node._replace(value=tables)
        case Labelled(of):
            pairs = node.value.items()
            return node._replace(value={n: checked(e, of, f"{key} {quoted(n)}") for n, e in pairs})
        case Table():
            return _table(node, shape, key)
    if isinstance(node.value, str) and "\0" in node.value:
        raise node.error(f"{key} holds a NUL character")
    return node


def _fits(value: object, shape: Shape) -> bool:
    match shape:
        case Either(one, other):
            return _fits(value, one) or _fits(value, other)
        case Many(of, or_one):
            return isinstance(value, list) or (or_one and _fits(value, of))
        case Named():
            return isinstance(value, dict | list)
        case Table() | Labelled():
            return isinstance(value, dict)
    return type(value) is shape or (shape is float and type(value) is int)


def _found(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return f"the text {quoted(value)}" if isinstance(value, str) else str(value).lower()[:60]


def _by_name(node: TomlValue, key: str) -> dict[str, TomlValue]:
    if isinstance(node.value, dict):
        for name, each in node.value.items():
            if not isinstance(each.value, dict):
                raise each.error(f"{quoted(name)} stands in no {key}: write [{key}.NAME] above it")
        return node.value
    named: dict[str, TomlValue] = {}
    for each in node.value:
        keys = dict(each.value) if isinstance(each.value, dict) else {}
        spelled = next((word for word in keys if word.lower() == "name"), None)
        if spelled is None:
            raise each.error(f"each [[{key}]] needs a name")
        name = checked(keys.pop(spelled), str, "name").value
        if name in named:
            raise each.error(f"{key} {quoted(name)} is already defined, at {named[name].place}")
        named[name] = each._replace(value=keys)
    return named


def _table(node: TomlValue, table: Table, title: str) -> TomlValue:
    values: dict[str, TomlValue] = {}
    for word, each in node.value.items():
        key = word.lower()
        if key not in table.keys:
            hint = suggestion(table.aliases.get(key, key), table.keys)
            hint = hint or f"; its keys are {', '.join(table.keys)}"
            raise each.error(f"{title} has no key {quoted(word)}{hint}")
        if key in values:
            raise each.error(f"{key} is given twice")
        values[key] = checked(each, table.keys[key].shape, key)
    for key, declared in table.keys.items():
        if key not in values and declared.is_required:
            raise node.error(f"{title} needs {quoted(key)}")
        if key not in values and declared.default is not None:
            values[key] = TomlValue(declared.default, node.place)
    return node._replace(value=values)


def noun(shape: Shape) -> str:
    match shape:
        case Either(one, other):
            return f"{noun(one)} or {noun(other)}"
        case Many(of, or_one):
            return f"{noun(of)}, or a list" if or_one else "a list"
        case Named():
            return "tables by name"
        case Table() | Labelled():
            return "a table"
    return _NOUNS[shape]


def schema(shape: Shape, tables: dict[str, Json]) -> Json:
    """Returns a JSON Schema. Each table is added to `tables`, and referred to there."""
    match shape:
        case Either(one, other):
            return {"anyOf": [schema(one, tables), schema(other, tables)]}
        case Many(of, or_one):
            many = {"type": "array", "items": schema(of, tables)}
            return {"anyOf": [schema(of, tables), many]} if or_one else many
        case Named(of):
            name = Key(str, "Its name.", is_required=True)
            listed = Table(f"named-{of.title}", {"name": name, **of.keys})
            by_name = {"type": "object", "additionalProperties": schema(of, tables)}
            return {"anyOf": [by_name, schema(Many(listed, or_one=False), tables)]}
        case Labelled(of):
            return {"type": "object", "additionalProperties": schema(of, tables)}
        case Table(title, keys):
            tables[title] = {
                "type": "object",
                "properties": {name: _key_schema(key, tables) for name, key in keys.items()},
                "required": [name for name, key in keys.items() if key.is_required],
                "additionalProperties": False,
            }
            return {"$ref": f"#/definitions/{title}"}
    return {"type": _JSON_TYPES[shape]}


def _key_schema(key: Key, tables: dict[str, Json]) -> Json:
    default = {} if key.default is None else {"default": key.default}
    return {"description": key.about, **default, **schema(key.shape, tables)}
