"""Puts the values of `$name`, `${name}`, `${name-default}` and `${name[index]}` into arguments."""

import re
from collections.abc import Mapping

from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

MAX_LENGTH = 2**24

_VARIABLE = r"\$(?:(\w+)|\{(\w+)(?:\[([^\]]{0,99})\])?(?:-([^}]{0,999}))?\})"
_OUTSIDE_QUOTES = re.compile(rf"{_VARIABLE}|{a.COMMENT}|'[^']*'|\"(?:[^\"\\]|\\.)*\"", re.S | re.A)
_INSIDE_QUOTES = re.compile(rf"{_VARIABLE}|\\.", re.S | re.A)


def expand(text: str, values: Mapping[str, str]) -> str:
    """Expands the text. Unknown variables, and all in single quotes, stay as they are."""
    size = len(text)

    def replaced(found: re.Match[str]) -> str:
        nonlocal size
        if found[0][0] == '"':
            return _INSIDE_QUOTES.sub(replaced, found[0])
        value = values.get(found[1] or found[2] or "", found[4])
        if value is None:
            return found[0]
        if found[3] is not None:
            index = a.integer()(expand(found[3], values))
            value = "".join(a.words(value)[index : index + 1])
        if (size := size + len(value)) > MAX_LENGTH:
            raise PmError(f"its variables make the arguments longer than {MAX_LENGTH} characters")
        if found.re is _INSIDE_QUOTES:
            return re.sub(r'["\\]', r"\\\g<0>", a.string(value))
        return value

    return _OUTSIDE_QUOTES.sub(replaced, text) if "$" in text else text
