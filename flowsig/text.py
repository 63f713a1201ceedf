"""Decodes users' files, spots common typing mistakes, and quotes input in error messages."""

import re
from collections.abc import Iterable
from itertools import islice

import webencodings  # type: ignore[import-untyped]

CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e")
_CURLY_WORD = re.compile(rf"(?<!\w)[{''.join(CURLY_QUOTES)}]\S{{0,40}}")
_COMMA_IN_NUMBER = re.compile(r"(?<![\d.])[\d.]{0,15}\d,\d[\d.,]{0,15}(?<!,)")

# These two bound the work that a hostile message can cause.
_MAX_SHOWN_LENGTH = 60
_MAX_CANDIDATES = 2000


class NotText(ValueError):
    """A file cannot be decoded. `line` is the number of the first line with the fault."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


def decoded(data: bytes) -> str:
    """Returns a file's text, with `\\n` for every line end. Raises NotText.

    The file is UTF-8, or UTF-16 that starts with a byte-order mark.
    """
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        cause = f"this is not {error.encoding.upper()} text; save the file as UTF-8"
        raise NotText(cause, error.object.count(b"\n", 0, error.start) + 1) from None
    if "\0" in text:
        cause = "this is not a text file, or is UTF-32, or UTF-16 with no byte-order mark"
        raise NotText(f"{cause}; save it as UTF-8", text.count("\n", 0, text.index("\0")) + 1)
    # Files joined with `cat` have marks in the middle too; DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def curly_quote(text: str) -> str:
    """Returns the first word that starts with a curly quote, or "". Apostrophes do not count."""
    found = None if text.isascii() else _CURLY_WORD.search(text)
    return found[0] if found else ""


def comma_hint(text: str) -> str:
    """Returns a hint for an error message if a comma in the text may stand for a dot, or ""."""
    found = _COMMA_IN_NUMBER.search(text)
    return f"; if {found[0]!r} is one value, write a dot, not a comma" if found else ""


def quoted(word: str) -> str:
    """Returns the word in quotes, shortened, with control characters escaped."""
    return repr(word if len(word) <= _MAX_SHOWN_LENGTH else word[:_MAX_SHOWN_LENGTH] + "...")


def suggestion(word: str, candidates: Iterable[str]) -> str:
    """Returns `; did you mean 'x'?` for an error message, or "" if no candidate is close."""
    import difflib

    if len(word) > _MAX_SHOWN_LENGTH:
        return ""
    by_lower = {each.lower(): each for each in islice(candidates, _MAX_CANDIDATES)}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"; did you mean {quoted(by_lower[close[0]])}?" if close else ""


def address_and_port(address: object, port: int) -> str:
    """Writes an IP address with its port, as commands and service files do. Port 0 is left out."""
    text = str(address)
    return (f"[{text}]:{port}" if ":" in text else f"{text}:{port}") if port else text


def split_port(word: str) -> tuple[str, str | None]:
    """Parts `ADDRESS:PORT` or `[ADDRESS]:PORT`, and checks neither. The port may be absent."""
    found = re.fullmatch(r"\[(.*)\](?::(.*))?|([^:]*):([^:]*)", word)
    return (found[1] or found[3] or "", found[2] or found[4]) if found else (word, None)
