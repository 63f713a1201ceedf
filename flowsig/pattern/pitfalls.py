"""Patterns that can be read, but do not mean what they seem to.

A request may not bring one. One that is stored keeps its meaning, so the parser takes them all.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from flowsig.pattern.parser import Parser, parse
from flowsig.pattern.satisfying import is_satisfiable
from flowsig.pattern.tree import (
    And,
    Compare,
    Const,
    Field,
    Not,
    Or,
    Pattern,
    PatternError,
    all_of,
    any_of,
    negated,
)
from flowsig.text import quoted

_NUMBER = re.compile(r"\b[0-9a-f]{1,4}(?=:)|(?<=:)[0-9a-f]{1,4}\b|\b\d+", re.I)
_BY_VALUE = re.compile(r"proto|vers|less|greater|[<>=&\[]", re.I)
"""Finds the tests whose number alone decides whether they can match."""
_MAX_READING = 300
_MAX_FORM, _MAX_FORMS, _MAX_SEEN = 512, 1024, 2**17

_seen: set[str] = set()
"""Texts without pitfalls. A long list that changes keeps most of its rules."""
_harmless: set[str] = set()
"""Caches texts without pitfalls, with their numbers blanked, since most rules differ only in those.
"""


class _Factor(NamedTuple):
    pattern: Pattern
    text: str
    is_bare: bool
    """It is a value alone, with only a space between it and a test of the same kind."""


_Term = list[_Factor]


def pitfall(text: str) -> str:
    """What is wrong with the pattern, or nothing. `parse` reports one that cannot be read."""
    if text in _seen:
        return ""
    cause = "" if (form := _NUMBER.sub("0", text)) in _harmless else _pitfall(text, form)
    if not cause and len(text) <= _MAX_FORM:
        if len(_seen) >= _MAX_SEEN:
            _seen.clear()
        _seen.add(text)
    return cause


def _pitfall(text: str, form: str) -> str:
    reader = _Reader.of(text)
    is_plain = reader.is_plain and len(form) <= _MAX_FORM and not _BY_VALUE.search(text)
    if is_plain and not reader.pitfall:
        if len(_harmless) >= _MAX_FORMS:
            _harmless.clear()
        _harmless.add(form)
    return reader.pitfall


def first_pitfall(rules: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yields the first pitfall, if there is one.

    Each rule is given as its place and its pattern.
    """
    for place, text in rules:
        if cause := pitfall(text):
            yield f"{place} ({quoted(text)}): {cause}"
            return


def is_only_arp(text: str) -> bool:
    """Whether the pattern can be read, and matches ARP and nothing else."""
    try:
        found = parse(text)
    except PatternError:
        return False
    return is_satisfiable(found) and not is_satisfiable(And((found, negated(parse("arp")))))


class _Reader(Parser):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.pitfall = ""
        self.is_plain = True
        """Whether the pattern would be harmless with any other addresses and ports too."""
        self._levels: list[list[_Term]] = []

    @classmethod
    def of(cls, text: str) -> _Reader:
        try:
            reader = cls(text)
            reader.whole()
        except PatternError:
            reader = cls("")
            reader.is_plain = False
        return reader

    def _pattern(self, depth: int) -> Pattern:
        self._levels.append([])
        found = super()._pattern(depth)
        terms = self._levels.pop()
        causes = (*map(self._self_contradiction, terms), self._two_readings(terms))
        self.pitfall = self.pitfall or next(filter(None, causes), "")
        return found

    def _term(self, depth: int) -> Pattern:
        self._levels[-1].append([])
        return super()._term(depth)

    def _factor(self, depth: int) -> Pattern:
        start, kind, term = self.at, self.previous.kind, self._levels[-1][-1]
        found = super()._factor(depth)
        is_value = self.at == start + 1 and self.previous.value is not None
        is_bare = is_value and self.words[start - 1] != "and" and kind == self.previous.kind
        is_bare &= bool(term) and kind != "opt" and not isinstance(found, Const)
        term.append(_Factor(found, _spelled(self.words[start : self.at]), is_bare))
        return found

    def _self_contradiction(self, term: _Term) -> str:
        patterns = [each.pattern for each in term]
        if len(term) > 1:
            fields = [field for each in patterns for field in _fields(each)]
            self.is_plain &= len(fields) == len(set(fields))
        bare = next((each.text for each in term if each.is_bare), "")
        if Const(False) not in patterns and not is_satisfiable(all_of(patterns)):
            hint = f"; for either value, write 'or {bare}'" * bool(bare)
            return f"no packet can match {quoted(_joined(term))}: it contradicts itself{hint}"
        if bare:
            return f"a space means 'and': write 'or {bare}', or 'and {bare}' if both must match"
        return ""

    def _two_readings(self, terms: list[_Term]) -> str:
        """Shows both readings of a mix of `and` and `or`.

        Here `and` binds tighter, whereas tcpdump takes them in turn from the left.
        """
        for at, (_, *rest) in enumerate(terms):
            if not (at and rest):
                continue
            self.is_plain = False
            earlier = any_of(all_of(each.pattern for each in term) for term in terms[:at])
            if is_satisfiable(And((earlier, negated(all_of(each.pattern for each in rest))))):
                return (
                    "'and' after 'or' has two readings: "
                    f"write {_shown(_and_first(terms))} or {_shown(_from_the_left(terms))}"
                )
        return ""


def _fields(pattern: Pattern) -> set[object]:
    """Returns the fields that a pattern tests, except the family and the protocol."""
    match pattern:
        case And(terms) | Or(terms):
            return {field for each in terms for field in _fields(each)}
        case Not(term):
            return _fields(term)
        case Compare(field) if field not in (Field.FAMILY, Field.PROTOCOL):
            return {field}
    return set()


def _spelled(words: Sequence[str]) -> str:
    return re.sub(r"(?<=[(\[]) | (?=[)\[\]])", "", " ".join(words))


def _joined(term: _Term) -> str:
    return " and ".join(each.text for each in term)


def _and_first(terms: list[_Term]) -> str:
    return " or ".join(f"({_joined(each)})" if each[1:] else each[0].text for each in terms)


def _from_the_left(terms: list[_Term]) -> str:
    text, is_open = _joined(terms[0]), len(terms[0]) > 1
    for first, *rest in terms[1:]:
        text = f"({text}) or {first.text}" if is_open else f"{text} or {first.text}"
        text, is_open = f"({text}) and {_joined(rest)}" if rest else text, bool(rest)
    return text


def _shown(reading: str) -> str:
    return repr(reading) if len(reading) <= _MAX_READING else quoted(reading)
