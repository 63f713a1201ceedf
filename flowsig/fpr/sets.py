"""A route's named sets.

A set is a large part and a few changes to it. A generation has the changes, and only the digest of
the large part, which travels and is stored by itself. So adding an entry costs the same in any set.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from msgspec.structs import replace

from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp.model import Fpr, NamedSet
from flowsig.pattern import lists
from flowsig.pattern.members import MAX_ENTRIES, Members, SetError
from flowsig.pattern.parser import SET_NAME, without_comments
from flowsig.pattern.tree import PatternError
from flowsig.text import quoted, suggestion

MAX_SETS = 256
MAX_CHANGE_WORDS = 512
"""The room for the changes, in words of 64 bits. More are folded into a new large part."""

_ONLY_PATTERNS = ("Firewall", "Mirror", "PolicyEnforcer")
_NAMED = re.compile(rf"(?<![\w.])@({SET_NAME.pattern})")


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _fits(changes: Members) -> bool:
    ipv4, ipv6, ports = map(len, changes.parts)
    # Each part starts at a multiple of four words.
    return ipv4 + 2 * ipv6 + ports + 6 <= MAX_CHANGE_WORDS


def named(name: str, members: Members) -> NamedSet:
    """Makes a set that holds exactly these members. Raises SetError."""
    if members.size > MAX_ENTRIES:
        raise SetError(f"{members.size:,} entries are too many; a set's limit is {MAX_ENTRIES:,}")
    if members.ports and (members.ipv4 or members.ipv6):
        raise SetError("a set holds addresses or ports, not both")
    made, encoded = NamedSet(name, members.size, bool(members.ports)), members.encode()
    if _fits(members):
        return replace(made, changes=encoded)
    return replace(made, digest=digest_of(encoded), content=encoded)


def edited(old: NamedSet, entries: Members, adds: bool) -> NamedSet:
    """Adds or removes entries. The set must have its content. Raises SetError."""
    if old.size and any(entries) and old.has_ports != bool(entries.ports):
        raise SetError(f"it holds {'ports' if old.has_ports else 'addresses'}")
    base = _decoded(old.content)
    changes = base.edited(Members.decode(old.changes), entries, adds)
    if not (old.digest and _fits(changes)):
        return named(old.name, base.toggled(changes) if old.digest else changes)
    return measured(replace(old, changes=changes.encode()))


def measured(stated: NamedSet) -> NamedSet:
    """Works out a set's size and kind from its contents. Raises SetError."""
    base, changes = _decoded(stated.content), Members.decode(stated.changes)
    counts = [one.count_toggled(few) for one, few in zip(base.parts, changes.parts, strict=True)]
    if counts[-1] and any(counts[:-1]):
        raise SetError("a set holds addresses or ports, not both")
    if (size := sum((each + 1) // 2 for each in counts)) > MAX_ENTRIES:
        raise SetError(f"{size:,} entries are too many; a set's limit is {MAX_ENTRIES:,}")
    return replace(stated, size=size, has_ports=bool(counts[-1]))


_decoded = lru_cache(2)(Members.decode)


@lru_cache(8)
def members_of(one: NamedSet) -> Members:
    """Returns all that a set holds. Raises SetError if it lacks its content."""
    if one.digest and not one.content:
        raise SetError(f"the contents of the set {quoted(one.name)} are not at hand")
    changes = Members.decode(one.changes)
    return Members.decode(one.content).toggled(changes) if one.digest else changes


def entries_of(one: NamedSet) -> Iterator[str]:
    return lists.entries(members_of(one))


def filled(sets: Iterable[NamedSet], contents: Mapping[str, bytes]) -> tuple[NamedSet, ...]:
    """Returns the sets with those of their large parts that are among `contents`."""
    return tuple(replace(e, content=contents.get(e.digest, e.content)) for e in sets)


def emptied(sets: Iterable[NamedSet]) -> tuple[NamedSet, ...]:
    """Returns the sets without their large parts, as messages and records have them."""
    return tuple(replace(each, content=b"") for each in sets)


def misuse(sets: Iterable[NamedSet], name: str, as_ports: bool | None = None) -> str:
    """Says why a pattern cannot name this set, or returns ""."""
    known = {each.name: each for each in sets}
    if name not in known:
        return f"there is no set {quoted(name)}{suggestion(name, known)}"
    if known[name].size and as_ports not in (None, known[name].has_ports):
        if as_ports:
            return f"the set {quoted(name)} holds addresses, but is used for ports"
        return f"the set {quoted(name)} holds ports, but is used for addresses"
    return ""


def check_name(name: str) -> None:
    if not SET_NAME.fullmatch(name):
        raise InvalidFpr(
            f"a set's name is up to 255 letters, digits, '_', '-' and '.', unlike {quoted(name)}"
        )


def check_sets(sets: tuple[NamedSet, ...]) -> None:
    """Checks all that a platform relies on. Raises InvalidFpr."""
    if len(sets) > MAX_SETS:
        raise InvalidFpr(f"{len(sets)} sets are too many; the limit is {MAX_SETS}")
    if len({each.name for each in sets}) < len(sets):
        raise InvalidFpr("two sets have the same name")
    for each in sets:
        check_name(each.name)
        try:
            changes = Members.decode(each.changes)
            if not _fits(changes) or not re.fullmatch("([0-9a-f]{64})?", each.digest):
                raise SetError("it is malformed")
            changes.check()
        except SetError as error:
            raise InvalidFpr(f"the set {quoted(each.name)}: {error}") from None


def check_uses(fpr: Fpr) -> None:
    """Finds a mistyped name early. A platform, which compiles the PMs, finds every misuse."""
    for place, text in _texts(fpr):
        try:
            names = _NAMED.findall(without_comments(text)) if "@" in text else []
        except PatternError:
            continue
        for name in dict.fromkeys(names):
            if cause := misuse(fpr.sets, name):
                raise InvalidFpr(f"{place}: {cause}")


def _texts(fpr: Fpr) -> Iterator[tuple[str, str]]:
    for fpro in fpr.all_fpros:
        for pm in fpro.pms:
            if pm.type in _ONLY_PATTERNS and "@" in pm.config:
                yield f"PM {quoted(pm.name)}", pm.config
        for action in fpro.actions:
            if "@" in action.pattern:
                yield f"action {quoted(action.name)}", action.pattern
    yield from ((f"the expectation {quoted(str(e))}", e.pattern) for e in fpr.expectations)
