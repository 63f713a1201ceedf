"""Values that routes and intents have in common, read as the commands read them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from flowsig.fpr.sets import check_name, named
from flowsig.lang.arguments import ARGUMENTS
from flowsig.lang.commands import checks
from flowsig.lang.commands.sets import from_file
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.reading import check_size, read_configuration
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.service_file.shapes import Key
from flowsig.nslp.model import Expected, NamedSet
from flowsig.pattern import lists
from flowsig.pattern.members import SetError
from flowsig.text import quoted, suggestion

_LINE = re.compile(r"(?<=: )line ([1-9]\d*)(?:(?:, column \d+)?: | (?=\())")


class Configuration(NamedTuple):
    """A PM's configuration text."""

    text: str
    lines: list[Place]
    """The place of each of its lines. For a file of its own, only that of the first."""


def argument(model: DataModel, label: str, node: TomlValue, word: str | None = None) -> Any:
    """Reads a value, or its part `word`, as commands read the argument `label` of a usage line."""
    model.place = node.place
    with node.locating_errors() as value:
        return ARGUMENTS[label].read(model, str(value).strip() if word is None else word)


def name(model: DataModel, node: TomlValue) -> str:
    return str(argument(model, "NAME", node, node.value))


def refuse(table: TomlValue, keys: Iterable[tuple[str, Key]], why: str) -> None:
    """Raises CommandError if the table sets one of these keys to other than its default."""
    for key, declared in keys:
        if table.get(key) != declared.default:
            raise table.value[key].error(f"{key} {why}")


def pm_type(model: DataModel, node: TomlValue, *, is_required: bool = True) -> str:
    found: str = argument(model, "TYPE", node)
    if is_required and model.catalogue and found not in (types := model.catalogue.types):
        hint = suggestion(found, types) or f"; there are {', '.join(types)}"
        raise node.error(f"unknown PM type {quoted(found)}{hint}")
    return found


def configuration(model: DataModel, pm: TomlValue) -> Configuration:
    given = [key for key in pm.value if key in ("config", "rules", "file")]
    if len(given) > 1:
        raise pm.value[given[1]].error(f"give {given[0]} or {given[1]}, not both")
    if given == ["file"]:
        path = argument(model, "FILE", pm.value["file"])
        with pm.value["file"].locating_errors():
            text = read_configuration(path)
        return Configuration(text, [Place(str(path), 1)])
    pieces = pm.each(given[0]) if given else []
    lines = [
        each.place._replace(line=each.text_lines[min(at, len(each.text_lines) - 1)])
        if each.text_lines
        else each.place
        for each in pieces
        for at in range(str(each.value).count("\n") + 1)
    ]
    return Configuration("\n".join(str(e.value) for e in pieces).rstrip(), lines or [pm.place])


def configurations(model: DataModel, file: TomlValue) -> dict[str, Configuration]:
    """Returns the configurations of all PMs in the file, by name."""
    found = {name: configuration(model, table) for name, table in file.get("pm", {}).items()}
    texts = (each.text for each in found.values())
    check_size("the PMs' configurations have", texts, file.place)
    return found


def sets(model: DataModel, file: TomlValue) -> tuple[NamedSet, ...]:
    return tuple(_set(model, name, node) for name, node in file.get("set", {}).items())


def _set(model: DataModel, name: str, node: TomlValue) -> NamedSet:
    with node.locating_errors() as value:
        check_name(name)
        if isinstance(value, dict):
            if "file" not in value:
                return NamedSet(name, is_kept=True)
            return from_file(name, argument(model, "FILE", value["file"]))
    items = value if isinstance(value, list) else [node]
    try:
        if isinstance(value, str):
            return named(name, lists.read_list(value))
        return named(name, lists.of_entries([str(each.value) for each in items]))
    except SetError as error:
        wrong = items[error.line - 1] if 0 < error.line <= len(items) else node
        raise wrong.error(f"set {quoted(name)}: {error}") from None


def expectations(model: DataModel, file: TomlValue) -> dict[Expected, Place]:
    found = {}
    for table in file.each("expect"):
        for demand in table.value:
            for node in table.each(demand):
                with node.locating_errors() as text:
                    each = checks.expected(model, demand, text.strip())
                assert each is not None
                found[each] = node.place
    return found


def timeout_ms(model: DataModel, file: TomlValue, usual: int) -> int:
    given = file.value.get("timeout")
    return int(argument(model, "TIMEOUT-SECONDS", given)) if given else usual


@contextmanager
def locating_errors_in(config: Configuration) -> Iterator[None]:
    """Rewrites an error's line number within a PM's configuration to that line in the file."""
    try:
        yield
    except CommandError as error:
        found = _LINE.search(error.cause)
        index, first = int(found[1]) - 1 if found else 0, config.lines[0]
        place = config.lines[index : index + 1] or [first._replace(line=first.line + index)]
        raise CommandError(
            _LINE.sub(lambda at: "" if ":" in at[0] else "rule ", error.cause, 1), place[0]
        ) from None
