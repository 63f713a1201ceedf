"""Reads and edits INI files. A section's class declares its keys, their types and defaults."""

import configparser
import ipaddress
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from flowsig.runtime import privileges
from flowsig.runtime.errors import StartError
from flowsig.text import CURLY_QUOTES, NotText, comma_hint, curly_quote, decoded, suggestion

Section = TypeVar("Section", bound=msgspec.Struct)
Keys = Mapping[tuple[str, str], str]
"""Maps a section and a key to a value."""


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 65536):
        raise ValueError("is not a port (1 to 65535)")
    return int(text)


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise ValueError("is not an IP address") from None


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError("is not a whole number")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not float(text):
        raise ValueError("is not a number above 0, such as 2.5")
    return float(text)


def _flag(text: str) -> bool:
    try:
        return configparser.ConfigParser.BOOLEAN_STATES[text.lower()]
    except KeyError:
        raise ValueError("is neither yes nor no") from None


def words(text: str) -> tuple[str, ...]:
    """Splits a list at blanks and commas."""
    return tuple(text.replace(",", " ").split())


def _addresses(text: str) -> tuple[str, ...]:
    try:
        return tuple(map(_address, words(text)))
    except ValueError:
        raise ValueError("is not a list of IP addresses") from None


def _prefixes(text: str) -> tuple[str, ...]:
    try:
        return tuple(str(ipaddress.ip_network(word)) for word in words(text))
    except ValueError as error:
        raise ValueError(f"is not a list of prefixes: {error}") from None


Prefixes = Annotated[tuple[str, ...], _prefixes]
Port = Annotated[int, _port]
Address = Annotated[str, _address]
Addresses = Annotated[tuple[str, ...], _addresses]

_READERS: dict[object, Callable[[str], object]] = {
    str: str,
    int: _count,
    float: _seconds,
    bool: _flag,
    tuple[str, ...]: words,
}


class IniFile:
    """A parsed INI file. Every mistake in it is a StartError that names the file and the line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = decoded(privileges.read(path))
        except OSError as error:
            raise StartError(f"{path}: {error.strerror}") from None
        except NotText as error:
            raise StartError(f"{path}:{error.line}: {error}") from None
        # Indentation means nothing here, whereas configparser would continue the last value.
        self._lines = [line.strip() for line in text.split("\n")]
        self._parser = configparser.ConfigParser(interpolation=None, default_section="\0")
        try:
            self._parser.read_file(self._lines)
        except configparser.MissingSectionHeaderError as error:
            raise StartError(f"{path}:{error.lineno}: expected a [section] first") from None
        except configparser.ParsingError as error:
            raise StartError(f"{path}:{error.errors[0][0]}: expected KEY = VALUE") from None
        except configparser.DuplicateOptionError as error:
            raise StartError(f"{path}:{error.lineno}: {error.option} is set twice") from None
        except configparser.DuplicateSectionError as error:
            raise StartError(f"{path}:{error.lineno}: [{error.section}] stands twice") from None

    @property
    def sections(self) -> list[str]:
        return self._parser.sections()

    def has(self, section: str, key: str) -> bool:
        return any(
            self._parser.has_option(each, key) for each in self.sections if each.lower() == section
        )

    def error(self, section: str, key: str | None, cause: str) -> StartError:
        """Returns an error that points at a key's line or, with no key, at the section's."""
        inside = False
        for number, line in enumerate(self._lines, 1):
            if line.startswith("["):
                inside = line.startswith(f"[{section}]")
            if inside and (key is None or re.split("[=:]", line)[0].strip().lower() == key):
                return StartError(f"{self.path}:{number}: {cause}")
        return StartError(f"{self.path}: {cause}")

    def read(self, section: str, kind: type[Section]) -> Section:
        """Converts a section to its class. Unknown keys and missing required keys are errors."""
        if curly_quote(section):
            raise self.error(section, None, f"[{section}] has curly quotes; leave them out")
        fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
        values: dict[str, Any] = {}
        given: Mapping[str, str] = self._parser[section]
        for key, raw in given.items():
            field = fields.get(key)
            if field is None:
                cause = f"[{section}] has no key {key!r}{suggestion(key, fields)}"
                raise self.error(section, key, cause)
            try:
                values[field.name] = self._convert(_unquote(raw), field.type)
            except ValueError as error:
                raise self.error(section, key, f"{key}: {raw} {error}{comma_hint(raw)}") from None
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise self.error(section, None, f"[{section}] needs {key}")
        return kind(**values)

    def _convert(self, text: str, kind: Any) -> object:
        if get_origin(kind) is Annotated:
            return get_args(kind)[1](text)
        if get_origin(kind) is Literal:
            if text.lower() not in get_args(kind):
                raise ValueError(f"is not one of {', '.join(get_args(kind))}")
            return text.lower()
        if kind in (Path, Path | None):
            if not text:
                raise ValueError("is an empty path")
            return self.path.absolute().parent / text
        return _READERS[kind](text)


def _unquote(raw: str) -> str:
    if quoted := re.fullmatch(r"""(["'])(.*?)\1\s*([#;].*)?""", raw):
        return quoted[2]
    value = re.split(r"\s[#;]", raw)[0].rstrip()
    if curly_quote(value) or value.endswith(CURLY_QUOTES):
        raise ValueError('has curly quotes; type straight ones (")')
    if raw[:1] in ("'", '"'):
        raise ValueError("does not end with its closing quote")
    return value


def _quote(value: str) -> str:
    mark = "'" if '"' in value else '"'
    if mark in value or not value.isprintable():
        raise StartError(f"{value!r} cannot stand in a configuration file")
    return mark + value + mark


def with_keys(path: Path, keys: Keys, unless_set: Keys, *, replace: bool) -> str | None:
    """Returns a file's text with `keys` set and all else kept, or None if nothing changes.

    The file must be valid or absent. `unless_set` are set only where they have no value yet.
    Without `replace`, a key that has another value is an error.
    """
    before = decoded(path.read_bytes()).splitlines() if path.exists() else []
    lines = before.copy()
    for (section, key), value in {**keys, **unless_set}.items():
        wanted, title = f"{key} = {_quote(value)}", f"[{section}]"
        titles = [at for at, line in enumerate(lines) if line.lstrip().startswith("[")]
        start = next((at for at in titles if lines[at].lstrip().lower().startswith(title)), None)
        if start is None:
            lines += [*[""] * bool(lines), title, wanted]
            continue
        end = next((at for at in titles if at > start), len(lines))
        setting = re.compile(rf"\s*(#?){re.escape(key)}\s*[=:]\s*(.*)", re.I).fullmatch
        found = [
            (match[1], at, match[2]) for at in range(start, end) if (match := setting(lines[at]))
        ]
        if not found:
            last = max(at for at in range(start, end) if lines[at].strip()[:1] not in "#;")
            lines.insert(last + 1, wanted)
            continue
        is_comment, at, raw = min(found)
        if not is_comment and ((section, key) not in keys or _unquote(raw.strip()) == value):
            continue
        if not (is_comment or replace):
            raise StartError(f"{path}: {key} is {raw} already; --force replaces it")
        lines[at] = wanted
    return None if lines == before else "\n".join(lines) + "\n"
