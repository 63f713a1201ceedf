"""The grammar of a pattern.

pattern     = alternative ["?" pattern ":" pattern]
alternative = term {("or" | "||") term}
term        = factor {["and" | "&&"] factor}
factor      = ("not" | "!") factor | "(" pattern ")" | "true" | "false" | test | tcpdump's
test        = {qualifier} ["[" offset "]"] ["&" mask] [operator] [value]

The tests that only tcpdump has are in `frames` and `relations`.
"""

import re
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import TypeVar

from flowsig.pattern import frames, literals, names, relations
from flowsig.pattern.literals import Address
from flowsig.pattern.primitive import BOTH, EITHER, KINDS, NUMERIC, Primitive
from flowsig.pattern.relations import MAX_OFFSET
from flowsig.pattern.tree import (
    Bytes,
    Const,
    Header,
    Operator,
    Pattern,
    PatternError,
    all_of,
    any_of,
    negated,
    size,
)
from flowsig.text import quoted, suggestion

MAX_DEPTH = 32
MAX_CONDITION_TESTS = 1000
"""The limit for all `?:` conditions together. Each is used twice, so nesting doubles the tree."""

_WORD = re.compile(r"\\?([a-zA-Z0-9_./:@-]+|&&|\|\||[<>!=]=|\S)")
"""tcpdump needs a backslash in `proto \\tcp`. Here it means nothing."""
SET_NAME = re.compile(r"[A-Za-z0-9_.-]{1,255}")
_ALL_BUT_NAMES = re.compile(r"(@[A-Za-z0-9_.-]*)|[^@]+")
_SHORT_NET = re.compile(r"\d{1,3}(\.\d{1,3}){0,2}")
_HOST_NAME = re.compile(r"[a-z][\w.-]*")
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?(?:\*/|(\Z))", re.DOTALL)
_OCTAL = re.compile(r"(?<![\w.:/-])0[0-7]{1,12}(?![\w.:/-])")
_SPELLINGS = {"&&": "and", "||": "or", "!": "not", "=": "==", "dest": "dst"}
_SPELLINGS |= {"portrange": "port", "protochain": "proto"}
_END = ""
_ENDS_TERM = frozenset({_END, "or", ")", "?", ":"})
_CONSTANTS = {"true": True, "all": True, "any": True, "-": True, "false": False, "none": False}
_FAMILIES = {"ip": 0, "ip4": 4, "ipv4": 4, "ip6": 6, "ipv6": 6}
_OPERATORS = {operator.value: operator for operator in Operator}
_QUALIFIERS = frozenset({"src", "dst", "ether", *_FAMILIES, *names.PROTOCOLS, *KINDS})
_SYNTAX = frozenset({"and", "not", "(", *_ENDS_TERM, *_CONSTANTS, *_QUALIFIERS, *frames.WORDS})
_MAY_BE_TCPDUMPS = frozenset({"[", "ether", *frames.WORDS})
_VALUE_NAMES = frozenset({*names.PORTS, *names.TCP_FLAGS, *names.ICMP_TYPES, *names.ICMP6_TYPES})
_QUOTES = "\"'\u2018\u2019\u201c\u201d\u201e"

_Parsed = TypeVar("_Parsed")


def cached(function: Callable[[str], _Parsed]) -> Callable[[str], _Parsed]:
    """Keeps many results for short texts and few for long ones, so that memory stays small."""
    short, long = lru_cache(512)(function), lru_cache(4)(function)

    @wraps(function)
    def lookup(text: str) -> _Parsed:
        return short(text) if len(text) <= 512 else long(text)

    return lookup


def without_comments(text: str) -> str:
    """Removes comments, but keeps the line breaks and so the line numbers."""
    has_any = "#" in text or "//" in text or "/*" in text
    return _COMMENT.sub(_blank, text) if has_any else text


def _blank(comment: re.Match[str]) -> str:
    if comment[1] is not None:
        raise PatternError("a comment that starts with '/*' has no '*/'")
    return " " + "\n" * comment[0].count("\n")


def lowered(text: str) -> str:
    """Puts a pattern into lower case, but for the names of its sets."""
    if "@" not in text:
        return text.lower()
    return _ALL_BUT_NAMES.sub(lambda found: found[1] or found[0].lower(), text)


def parse_uncached(text: str) -> Pattern:
    return Parser(text).whole()


parse = cached(parse_uncached)


def parse_as_click(text: str) -> Pattern:
    """Parses with Click's own meaning, where `parse` refuses a pattern or reads it otherwise."""
    return Parser(_OCTAL.sub(lambda found: str(int(found[0], 8)), text), as_click=True).whole()


class Parser:
    def __init__(self, text: str, as_click: bool = False) -> None:
        self.as_click = as_click
        found = _WORD.findall(lowered(without_comments(text)))
        words = [_SPELLINGS.get(word, word) for word in found]
        self.words = [*words, _END, _END, _END]  # room to look ahead
        self.at = 0
        self._is_plain = _MAY_BE_TCPDUMPS.isdisjoint(words)
        self.previous = Primitive()
        self.condition_tests = 0

    def whole(self) -> Pattern:
        if self.words[0] == _END:
            raise PatternError("the pattern is empty; 'all' matches every packet")
        pattern = self._pattern(0)
        if self.words[self.at] != _END:
            raise self._unexpected()
        return pattern

    def _accept(self, word: str) -> bool:
        found = self.words[self.at] == word
        self.at += found
        return found

    def _pattern(self, depth: int) -> Pattern:
        if depth > MAX_DEPTH:
            raise PatternError(f"the pattern is nested more than {MAX_DEPTH} deep")
        terms = [self._term(depth)]
        while self._accept("or"):
            terms.append(self._term(depth))
        first = any_of(terms)
        if not self._accept("?"):
            return first
        self.condition_tests += size(first)
        if self.condition_tests > MAX_CONDITION_TESTS:
            raise PatternError(f"the '?' conditions hold more than {MAX_CONDITION_TESTS} tests")
        then = self._pattern(depth + 1)
        if not self._accept(":"):
            raise PatternError("'?' needs a ':', with a space on each side")
        otherwise = self._pattern(depth + 1)
        return any_of([all_of([first, then]), all_of([negated(first), otherwise])])

    def _term(self, depth: int) -> Pattern:
        factors = [self._factor(depth)]
        while self._accept("and") or self.words[self.at] not in _ENDS_TERM:
            factors.append(self._factor(depth))
        return all_of(factors)

    def _factor(self, depth: int) -> Pattern:
        inverse = False
        while self._accept("not"):
            inverse = not inverse
        word = self.words[self.at]
        if not self._is_plain and (found := self._of_tcpdump()):
            (factor, self.at), self.previous = found, Primitive()
        elif self._accept("("):
            factor = self._pattern(depth + 1)
            if not self._accept(")"):
                raise PatternError("a ')' is missing")
        elif word in _CONSTANTS:
            self.at += 1
            factor = Const(_CONSTANTS[word])
        else:
            factor = self._test()
        return negated(factor) if inverse else factor

    def _of_tcpdump(self) -> tuple[Pattern, int] | None:
        return frames.test_at(self.words, self.at) or relations.relation_at(self.words, self.at)

    def _test(self) -> Pattern:
        start = self.at
        test = Primitive(as_click=self.as_click)
        inverse = self._qualifiers(test)
        is_bare = self.at == start
        if not is_bare and not test.kind and self._accept("["):
            self._offset(test)
        if self._accept("&"):
            test.mask = self._mask()
        test.operator = _OPERATORS.get(self.words[self.at])
        self.at += test.operator is not None
        self._value(test, self.previous if is_bare else Primitive())
        if self.at == start:
            raise self._unexpected()
        if self.words[start : self.at] == ["ip"]:
            test.family = 4
        pattern = test.meaning()
        self.previous = test
        return negated(pattern) if inverse else pattern

    def _qualifiers(self, test: Primitive) -> bool:
        """Reads qualifiers into `test`. Returns whether a `not` among them inverts it."""
        inverse = False
        while True:
            word = self.words[self.at]
            if word == "http" and not test.kind and self._port_follows():
                word = "tcp"
            if word == "not":
                if (test.protocols or test.family) and not self.as_click:
                    raise PatternError(
                        "'not' after a protocol is ambiguous: write 'and not', or use '!='"
                    )
                if test.kind in ("frag", "unfrag", "ce", "ect"):
                    return inverse
                inverse = not inverse
            elif word not in _QUALIFIERS or not self._qualify(test, word):
                return inverse
            self.at += 1

    def _port_follows(self) -> bool:
        first, second = self.words[self.at + 1 : self.at + 3]
        return first == "port" or (first in ("src", "dst") and second in ("port", "and", "or"))

    def _qualify(self, test: Primitive, word: str) -> bool:
        """Adds one qualifier. Returns False if it starts the next test, as in `frag port 53`."""
        if word in ("src", "dst"):
            if test.side:
                raise PatternError(f"'{word}' follows '{test.side}': write '{BOTH}' or '{EITHER}'")
            joint, other = self.words[self.at + 1 : self.at + 3]
            if joint in ("and", "or") and {word, other} == {"src", "dst"}:
                word = BOTH if joint == "and" else EITHER
                self.at += 2
            test.side = word
        elif word in KINDS:
            if test.kind:
                return False
            test.kind = word
        elif word in names.PROTOCOLS:
            if test.protocols not in (None, names.PROTOCOLS[word]):
                raise PatternError(f"'{word}' follows another protocol: join them with 'or'")
            test.protocols = names.PROTOCOLS[word]
        elif word == "ether":
            test.is_ether = True
        elif _FAMILIES[word]:
            if test.family not in (0, _FAMILIES[word]):
                raise PatternError(f"'{word}' follows 'ip{test.family}': join them with 'or'")
            test.family = _FAMILIES[word]
        return True

    def _offset(self, test: Primitive) -> None:
        try:
            end = self.words.index("]", self.at)
        except ValueError:
            raise PatternError("a ']' is missing") from None
        inside = "".join(self.words[self.at : end])
        self.at = end + 1
        first, separator, second = inside.partition("," if "," in inside else ":")
        offset, length = literals.number(first), literals.number(second) if separator else 1
        if offset is None or length is None:
            raise PatternError(f"{quoted(inside)} is not OFFSET or OFFSET:LENGTH")
        if separator == ",":  # the first and the last byte
            length += 1 - offset
        if not 1 <= length <= 4 or offset > MAX_OFFSET:
            raise PatternError(
                f"{quoted(inside)}: the length is 1 to 4 bytes, the offset at most {MAX_OFFSET}"
            )
        test.kind = "[]"
        header = Header.NETWORK if test.protocols is None else Header.TRANSPORT
        test.raw = Bytes(header, offset, length)

    def _mask(self) -> int | Address:
        word = self.words[self.at]
        mask = literals.address(word) or literals.number(word)
        if mask is None:
            raise PatternError(f"'{self.words[self.at - 1]}' needs a mask, not {quoted(word)}")
        self.at += 1
        return mask

    def _value(self, test: Primitive, previous: Primitive) -> None:
        """Reads the value, if one follows. A bare one takes the qualifiers of `previous`."""
        word = self.words[self.at]
        if word in _SYNTAX:
            protocols = names.PROTOCOLS.get(word, ())
            if test.kind == "proto" and test.operator and len(protocols) == 1:
                test.value = protocols[0]
                self.at += 1
            return
        is_net = (test.kind or previous.kind) == "net" and test.mask is None
        if is_net and _SHORT_NET.fullmatch(word) and self.words[self.at + 1] != "mask":
            word = f"{word}/{8 * len(word.split('.'))}"
        if test.kind == "host" and _HOST_NAME.fullmatch(word) and not literals.address(word):
            raise PatternError(f"{quoted(word)} is no address, and names are not looked up")
        if word.startswith("@") and not self.as_click:
            if not SET_NAME.fullmatch(word, 1):
                raise PatternError(f"{quoted(word)} is not '@' and the name of a set")
            test.value = word[1:]
            test.kind = test.kind or ("port" if previous.kind == "port" else "host")
        elif word in _VALUE_NAMES:
            test.value = self._named(test, previous, word)
        elif (number := literals.number(word)) is not None:
            test.value = number
        else:
            test.value = literals.address(word) or literals.number_range(word)
        if test.value is None:
            raise self._unexpected()
        self.at += 1
        if isinstance(test.value, Address):
            if self._accept("mask"):
                test.mask = self._mask()
            test.kind = test.kind or "host"
        elif not test.kind:
            if previous.kind not in NUMERIC and not previous.raw:
                raise PatternError(f"say what {quoted(word)} is, as in {quoted('port ' + word)}")
            test.kind, test.raw = previous.kind, previous.raw
        if test.kind == previous.kind and test.kind not in ("host", "net"):
            test.protocols, test.family = previous.protocols, previous.family
        elif self.as_click and test.kind == "port" and previous.protocols:
            has_ports = names.WITH_PORTS.issuperset(previous.protocols)
            test.protocols = previous.protocols if has_ports else test.protocols
        if test.kind in ("host", "port"):
            test.side = test.side or previous.side

    def _named(self, test: Primitive, previous: Primitive, word: str) -> int:
        protocols = test.protocols or (previous.protocols if previous.kind == "type" else None)
        tables = {
            "port": names.PORTS,
            "opt": names.TCP_FLAGS,
            "type": names.ICMP6_TYPES if protocols == (names.ICMP6,) else names.ICMP_TYPES,
        }
        kinds = [kind for kind in tables if word in tables[kind] and test.kind in ("", kind)]
        if len(kinds) > 1 and test.protocols:
            kinds = ["port" if names.WITH_PORTS.issuperset(test.protocols) else "type"]
        elif previous.kind in kinds:
            kinds = [previous.kind]
        if len(kinds) > 1:
            raise PatternError(f"'{word}' is ambiguous: write 'port {word}' or 'icmp type {word}'")
        if not kinds:
            raise PatternError(f"'{word}' is no value of '{test.kind or 'icmp type'}'")
        test.kind = kinds[0]
        return tables[test.kind][word]

    def _unexpected(self) -> PatternError:
        word = self.words[self.at]
        if word == _END:
            return PatternError(f"a test is missing after {quoted(self.words[self.at - 1])}")
        if word in _QUOTES:
            kind = "quote" if word.isascii() else "curly quote"
            return PatternError(f"a pattern takes no quotes: remove the {kind} {word}")
        if word == ",":
            return PatternError("unexpected ',': join tests with 'or'; an address has dots")
        if word in _SYNTAX or not word[0].isalnum():
            return PatternError(f"unexpected {quoted(word)}")
        known = sorted(each for each in _SYNTAX | _VALUE_NAMES if each[:1].isalpha())
        return PatternError(f"unknown word {quoted(word)}{suggestion(word, known)}")


def with_port(text: str) -> str:
    """Turns a bare number into a pattern for that TCP port, and leaves other text as it is."""
    return f"tcp dst port {text}" if text.isascii() and text.isdecimal() else text
