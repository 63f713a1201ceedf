"""What people type: its decoding, its usual slips, and how an error message speaks of it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from itertools import islice

CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e")
_CURLY_WORD = re.compile(rf"(?<!\w)[{''.join(CURLY_QUOTES)}]\S{{0,40}}")
_COMMA_IN_NUMBER = re.compile(r"(?<![\d.])[\d.]{0,15}\d,\d[\d.,]{0,15}(?<!,)")

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
# Both bound the work that a hostile message can cause.
_MAX_SHOWN_LENGTH = 60
_MAX_CANDIDATES = 2000


class NotText(ValueError):
    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


def decoded(data: bytes, errors: str = "strict") -> str:
    """With `\\n` for every line end. Raises NotText."""
    try:
        text = data.decode(_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NotText("this is not UTF-8 text; save the file as UTF-8", line) from None
    if "\0" in text:
        raise NotText("this is not a text file", text.count("\n", 0, text.index("\0")) + 1)
    # Files joined with `cat` have marks in the middle too; DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _encoding(data: bytes) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    if len(data) > 1 and data[:2].count(0) == 1:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"


def curly_quote(text: str) -> str:
    """The first word that starts with one, if there is any. An apostrophe inside a word is none."""
    found = None if text.isascii() else _CURLY_WORD.search(text)
    return found[0] if found else ""


def comma_hint(text: str) -> str:
    """The end of an error's message, if a comma in the text may stand for a dot."""
    found = _COMMA_IN_NUMBER.search(text)
    return f"; if {found[0]!r} is one value, write a dot, not a comma" if found else ""


def quoted(word: str) -> str:
    """The word in quotes, shortened, with control characters escaped."""
    return repr(word if len(word) <= _MAX_SHOWN_LENGTH else word[:_MAX_SHOWN_LENGTH] + "...")


def suggestion(word: str, candidates: Iterable[str]) -> str:
    """`; did you mean 'x'?`, or nothing if no candidate is close."""
    import difflib

    if len(word) > _MAX_SHOWN_LENGTH:
        return ""
    by_lower = {each.lower(): each for each in islice(candidates, _MAX_CANDIDATES)}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"; did you mean {quoted(by_lower[close[0]])}?" if close else ""
