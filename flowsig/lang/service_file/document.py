"""TOML with line numbers: `tomllib` gives the values, and a second pass says where each stands."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from flowsig.fpr.validate import InvalidFpr
from flowsig.lang.errors import CommandError, Place
from flowsig.text import CURLY_QUOTES

_STRING = r"""(?s:"{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5})|"(?:\\.|[^"\\\n])*"|'[^'\n]*'"""
_TOKEN = re.compile(rf"#.*|{_STRING}|[][{{}},=.\n]|[^][{{}},=.\s#]+")
_HINTS = (
    (f"[{''.join(CURLY_QUOTES)}]", 'this line has a curly quote; type a straight one (")'),
    ("[\u00a0\u202f]", "this line has a no-break space; type a plain one"),
    (r"=\s*\d+,\d", "write a dot, not a comma"),
    (r"\{[^}]*$", "a { table } must end on its line; give a longer one a [heading]"),
    (r"""=\s*(?!true\b|false\b)(?:[A-Za-z]|\d+[.:]\w*[.:])""", "put text in quotes"),
    (r"^\s*[\w-]+\s*:", "write KEY = VALUE"),
)

_Path = tuple[str | int, ...]


class TomlValue(NamedTuple):
    """A value in a TOML file, with its line."""

    value: Any
    """A table is a dict of TomlValues, and an array is a list of them."""
    place: Place
    text_lines: range = range(0)
    """The lines that a multi-line string's text is on."""

    def error(self, cause: str) -> CommandError:
        return CommandError(cause, self.place)

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the plain value of a table's key."""
        return self.value[key].value if key in self.value else default

    def each(self, key: str) -> list[TomlValue]:
        """Returns the values of a key that takes one value or a list."""
        if key not in self.value:
            return []
        node = self.value[key]
        return node.value if isinstance(node.value, list) else [node]

    @contextmanager
    def locating_errors(self) -> Iterator[Any]:
        """Yields the plain value, and adds this line to an error in the block that has no place."""
        try:
            yield self.value
        except InvalidFpr as error:
            raise self.error(str(error)) from None
        except CommandError as error:
            error.place = error.place or self.place
            raise


def parse(text: str, file: str) -> TomlValue:
    try:
        values = tomllib.loads(text)
        return _node(values, (), Place(file, 1), _Locator(text))
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(str(error), text, file) from None
    except (RecursionError, ValueError):
        raise CommandError("a value is too deeply nested or too long", Place(file, 1)) from None


def _syntax_error(message: str, text: str, file: str) -> CommandError:
    lines = text.rstrip().split("\n")
    cause, _, where = message.rpartition(" (at ")
    found = re.match(r"line (\d+)", where)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    if cause.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return CommandError("this key or name is given twice", Place(file, number))
    bare = re.sub(f"{_STRING}|#.*", '""', lines[number - 1])
    hint = next((f"; {hint}" for sign, hint in _HINTS if re.search(sign, bare)), "")
    return CommandError(f"not TOML: {cause[:1].lower()}{cause[1:]}{hint}", Place(file, number))


def _node(value: Any, path: _Path, around: Place, locator: _Locator) -> TomlValue:
    place = Place(around.file, locator.lines.get(path, around.line))
    if isinstance(value, dict):
        value = {key: _node(each, (*path, key), place, locator) for key, each in value.items()}
    elif isinstance(value, list):
        value = [_node(each, (*path, at), place, locator) for at, each in enumerate(value)]
    return TomlValue(value, place, locator.text_lines.get(path, range(0)))


class _Locator:
    """Finds the line of each key and array item, in text that is known to be valid TOML."""

    def __init__(self, text: str) -> None:
        self.lines: dict[_Path, int] = {}
        self.text_lines: dict[_Path, range] = {}
        self._tokens = (each[0] for each in _TOKEN.finditer(text) if each[0][0] != "#")
        self._token, self._line = next(self._tokens, ""), 1
        self._last_of_array: dict[_Path, int] = {}
        table: _Path = ()
        while self._token:
            if self._token == "[":
                table = self._heading()
            elif self._token != "\n":
                self._pair(table)
            else:
                self._advance()

    def _advance(self) -> str:
        passed, self._token = self._token, next(self._tokens, "")
        self._line += passed.count("\n")
        return passed

    def _key(self, path: _Path) -> _Path:
        while True:
            word = self._advance()
            path = (*path, tomllib.loads(f"k = {word}")["k"] if word[0] in "\"'" else word)
            self.lines.setdefault(path, self._line)
            if self._advance() != ".":
                return path
            if path in self._last_of_array:
                path = (*path, self._last_of_array[path])

    def _heading(self) -> _Path:
        self._advance()
        if self._token != "[":
            return self._key(())
        self._advance()
        path = self._key(())
        self._advance()
        index = self._last_of_array[path] = self._last_of_array.get(path, -1) + 1
        self.lines[(*path, index)] = self._line
        return (*path, index)

    def _pair(self, table: _Path) -> None:
        self._value(self._key(table))

    def _value(self, path: _Path) -> None:
        self.lines.setdefault(path, self._line)
        first, opening = self._line, self._advance()
        if opening in "[{":
            index = 0
            while self._token not in "]}":
                if self._token in ",\n":
                    self._advance()
                elif opening == "{":
                    self._pair(path)
                else:
                    self._value((*path, index))
                    index += 1
            self._advance()
        elif "\n" in opening:
            self.text_lines[path] = range(first + (opening[3] == "\n"), self._line + 1)
        else:
            while self._token not in ("", ",", "]", "}", "\n"):  # the rest of a number or a date
                self._advance()
