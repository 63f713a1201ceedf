"""A Firewall's configuration: a list of rules."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from flowsig.pattern.parser import cached, parse_uncached, without_comments
from flowsig.pattern.pitfalls import first_pitfall, is_only_arp
from flowsig.pattern.tree import Const, Pattern, PatternError
from flowsig.text import quoted, suggestion

_VERDICTS = {"allow": True, "deny": False, "drop": False, "reject": False}
_INBOUND, _LOG = "inbound", "log"
_STARTS = (*_VERDICTS, _INBOUND)
_OTHER_FIREWALLS = {"accept": "allow", "permit": "allow", "pass": "allow", "block": "deny"}
_VERDICT = re.compile(r"([a-z]+)(?![\w./:-])", re.IGNORECASE)
_COMMA = re.compile(r",(?![\w ]{1,12}\])")  # not the one in ip[0,3]
_CONTINUES = frozenset({"and", "or", "&&", "||", "?", ":"})
_MAX_KNOWN, _MAX_KNOWN_LENGTH = 2**17, 256
_DOTS_AS_COMMAS = re.compile(r"(?<![\d.])\d{1,3}(?=[\d.]{0,9},\d)(?:[.,]\d{1,3}){3}")


class Rule(Struct, frozen=True):
    allow: bool
    pattern: Pattern
    text: str
    """The pattern as typed, on one line."""
    line: int = 1
    rejects: bool = False
    """The sender of a denied packet is told."""
    logs: bool = False
    is_inbound: bool = False
    """It judges the connections that are opened from the egress's side."""

    @property
    def verdict(self) -> str:
        return "allow" if self.allow else "reject" if self.rejects else "deny"

    def __str__(self) -> str:
        return f"{'inbound ' * self.is_inbound}{self.verdict} {'log ' * self.logs}{self.text}"


class RuleList(Struct, frozen=True):
    """A firewall's rules. The first that matches decides, and if none does, `allow_by_default`."""

    rules: tuple[Rule, ...]
    allow_by_default: bool
    inbound: tuple[Rule, ...] = ()
    """A list of its own, whose default is to deny."""

    def lines(self) -> list[str]:
        """The rules in force, each list with its default unless its last rule matches all."""
        rest = "allow all" if self.allow_by_default else "deny all"
        inbound = _lines(self.inbound, "inbound deny all") if self.inbound else []
        return _lines(self.rules, rest) + inbound


class _Parts(NamedTuple):
    first: str
    """The verdict, or else the first word."""
    body: str
    logs: bool = False
    is_inbound: bool = False


_known: dict[str, tuple[_Parts, Pattern]] = {}
"""Rules with a pattern that were read lately. A long list that changes keeps most of its own."""


def _read(source: str) -> tuple[_Parts, Pattern]:
    parts = _parted(source)
    if parts.first not in _VERDICTS and (parts.is_inbound or parts.first == _LOG):
        raise PatternError("a rule is `[inbound] allow|deny|reject [log] PATTERN`")
    if parts.body == "all":
        return parts, Const(True)
    found = parts, parse_uncached(parts.body)
    if len(source) <= _MAX_KNOWN_LENGTH:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[source] = found
    return found


def _lines(rules: tuple[Rule, ...], rest: str) -> list[str]:
    return [*map(str, rules), *[rest] * (not rules or rules[-1].text != "all")]


@cached
def parse_rules(text: str) -> RuleList:
    """Reads a list of rules.

    Bare patterns name what is blocked. After `allow` and `deny` rules, the rest is dropped.
    """
    rules: list[Rule] = []
    has_verdicts = False
    for line, source in _split(text):
        try:
            (first, body, logs, is_inbound), pattern = _known.get(source) or _read(source)
            has_verdict = first in _VERDICTS
            if rules and has_verdict != has_verdicts:
                raise PatternError("start every rule with 'allow' or 'deny', or none of them")
        except PatternError as error:
            place = f"line {line}" if "\n" in text.strip() else f"rule {len(rules) + 1}"
            cause = _cause(error, _parted(source).first, text)
            raise PatternError(f"{place} ({quoted(source)}): {cause}") from None
        has_verdicts = has_verdict
        allows = _VERDICTS.get(first, False)
        rules.append(Rule(allows, pattern, body, line, first == "reject", logs, is_inbound))
    forward = tuple(each for each in rules if not each.is_inbound)
    return RuleList(forward, not has_verdicts, tuple(each for each in rules if each.is_inbound))


def rule_pitfalls(text: str) -> Iterator[str]:
    """The first rule that does not mean what it seems to, if there is one."""
    has_lines = "\n" in text.strip()
    rules = [
        (f"line {line}" if has_lines else f"rule {number}", *_parted(source)[:2])
        for number, (line, source) in enumerate(_split(text), 1)
    ]
    for place, first, body in rules:
        if "arp" in body.lower() and not _VERDICTS.get(first) and is_only_arp(body):
            return iter([f"{place} ({quoted(body)}): ARP always passes a firewall"])
    return first_pitfall((place, body) for place, _, body in rules)


def _parted(source: str) -> _Parts:
    first, rest = _first_word(source)
    if is_inbound := first == _INBOUND:
        first, rest = _first_word(rest)
    if first not in _VERDICTS:
        return _Parts(first, source, is_inbound=is_inbound)
    if logs := rest[:3].lower() == _LOG and _first_word(rest)[0] == _LOG:
        rest = _first_word(rest)[1]
    return _Parts(first, rest or "all", logs, is_inbound)


def _first_word(text: str) -> tuple[str, str]:
    found = _VERDICT.match(text)
    return (found[1].lower(), text[found.end() :].lstrip()) if found else ("", text)


def _cause(error: PatternError, first_word: str, text: str) -> str:
    if str(error).startswith(f"unknown word {quoted(first_word)}"):
        hint = suggestion(_OTHER_FIREWALLS.get(first_word, first_word), _STARTS)
        if hint:
            return f"unknown word {quoted(first_word)}{hint}"
    if typo := _DOTS_AS_COMMAS.search(text):
        return f"{error}; a comma ends a rule, so check {quoted(typo[0])}"
    return str(error)


def _split(text: str) -> Iterator[tuple[int, str]]:
    """Each rule with its first line. A line break inside an unfinished pattern ends nothing."""
    words: list[str] = []
    start = open_parentheses = 0
    lines = [*map(str.strip, without_comments(text).split("\n"))]
    for number, (line, following) in enumerate(pairwise([*lines, ""]), 1):
        # A whole rule goes on only if the next line starts with a word such as `and`.
        is_whole = line in _known and following in _known
        if is_whole and (not words or (open_parentheses <= 0 and _ends(words, line.split()))):
            if words:
                yield start, " ".join(words)
                words, open_parentheses = [], 0
            yield number, line
            continue
        for index, piece in enumerate(_COMMA.split(line)):
            more = piece.split()
            if words and (index or (more and open_parentheses <= 0 and _ends(words, more))):
                yield start, " ".join(words)
                words, open_parentheses = [], 0
            if not words:
                start = number
            words += more
            open_parentheses += piece.count("(") - piece.count(")")
    if words:
        yield start, " ".join(words)


def _ends(words: list[str], more: list[str]) -> bool:
    last, following = words[-1].lower(), more[0].lower()
    return not (
        last in _CONTINUES
        or last in ("not", "!")
        or following in _CONTINUES
        or following.startswith(("&&", "||"))
        # A verdict alone means "all": never assume that of one whose pattern is on the next line.
        or (len(words) <= 3 and (last in _VERDICTS or last == _LOG) and following not in _STARTS)
        or last == _INBOUND
    )
