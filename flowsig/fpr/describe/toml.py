"""Values as TOML spells them on one line."""

import re
from typing import Any

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def inline(value: Any) -> str:
    """Writes a value as TOML, on one line."""
    if value == {}:
        return "{}"
    if isinstance(value, dict):
        return (
            f"{{ {', '.join(f'{as_key(key)} = {inline(each)}' for key, each in value.items())} }}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return f'"{escaped(value)}"' if isinstance(value, str) else str(value).lower()


def as_key(name: str) -> str:
    """Writes a name as a TOML key, with quotes only where it needs them."""
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else inline(name)


def escaped(text: str) -> str:
    """Escapes text for a TOML string, and all that is unprintable too, to be safe on a terminal."""

    def escape(character: str) -> str:
        if character in _ESCAPES or character.isprintable():
            return _ESCAPES.get(character, character)
        code = ord(character)
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return "".join(map(escape, text))
