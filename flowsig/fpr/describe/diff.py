"""What differs between two descriptions, in the words of the service file."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from flowsig import pattern
from flowsig.fpr.describe.toml import inline
from flowsig.fpr.describe.values import REPLICA_KEYS, Values
from flowsig.fpr.sets import entries_of
from flowsig.nslp.model import NamedSet

Sign = Literal["+", "-", "~", " "]
_CONTEXT = 2
_MAX_LISTED, _MAX_COMPARED = 20, 200_000


class Detail(NamedTuple):
    """One line of a difference."""

    sign: Sign
    """Whether the line is added, removed, changed, or only shown for context."""
    text: str


class Difference(NamedTuple):
    """What is added, removed or changed about one thing in a service."""

    sign: Sign
    kind: str
    """`service`, `platform`, `pm`, `set`, `expect` or `folder`."""
    name: str
    details: tuple[Detail, ...]


def between(old: Values, new: Values) -> list[Difference]:
    """Returns the differences between two descriptions, as `plan` shows them."""
    before, after = _things(old), _things(new)
    if "platform" in old and "platform" in new:
        # The order of the PMs is news only if those that both have are in another one.
        first, then = (each["service", ""].get("chain", []) for each in (before, after))
        if [each for each in first if each in then] == [each for each in then if each in first]:
            for things in (before, after):
                things["service", ""].pop("chain", None)
    found = []
    for kind, name in after | before:
        was, now = before.get((kind, name)), after.get((kind, name))
        if was != now:
            sign: Sign = "+" if was is None else "-" if now is None else "~"
            found.append(Difference(sign, kind, name, tuple(_details(was or {}, now or {}))))
    return found


def of_sets(old: Sequence[NamedSet], new: Sequence[NamedSet]) -> list[Difference]:
    """Compares sets by their members. Where those are not at hand, it gives only the sizes."""
    before, after = ({each.name: each for each in sets} for sets in (old, new))
    found = []
    for name in after | before:
        was, now = before.get(name), after.get(name)
        details = list(_set_edits(was or NamedSet(name), now or NamedSet(name)))
        if now and now.is_kept != bool(was and was.is_kept):
            details.append(
                Detail("~", f"apply {'leaves' if now.is_kept else 'states'} its entries")
            )
        if details or not (was and now):
            sign: Sign = "+" if was is None else "-" if now is None else "~"
            found.append(Difference(sign, "set", name, tuple(details)))
    return found


def _set_edits(was: NamedSet, now: NamedSet) -> Iterator[Detail]:
    if was.identity == now.identity:
        return
    if max(was.size, now.size) > _MAX_COMPARED or any(
        e.digest and not e.content for e in (was, now)
    ):
        yield Detail("~", f"{was.size:,} entries -> {now.size:,} entries")
        return
    old, new = (dict.fromkeys(entries_of(each)) for each in (was, now))
    sides: tuple[tuple[Sign, Values, Values], ...] = ("-", old, new), ("+", new, old)
    for sign, these, others in sides:
        only = [each for each in these if each not in others]
        yield from (Detail(sign, each) for each in only[:_MAX_LISTED])
        if only[_MAX_LISTED:]:
            yield Detail(sign, f"({len(only) - _MAX_LISTED:,} more)")


def _things(values: Values) -> dict[tuple[str, str], Values]:
    if not values:
        return {}
    service = {key: value for key, value in values.items() if not isinstance(value, dict)}
    pms = values.get("pm", {})
    if platforms := values.get("platform"):
        service["route"] = [
            name for name, each in platforms.items() if not each.keys() & REPLICA_KEYS
        ]
        if standbys := [name for name in platforms if name not in service["route"]]:
            service["standbys"] = standbys
        service |= {"chain": list(pms)} if pms else {}
        pms = {name: {"on": service["route"][0], **each} for name, each in pms.items()}
    things = {("service", ""): service}
    things |= {("platform", name): each for name, each in values.get("platform", {}).items()}
    things |= {("pm", name): each for name, each in pms.items()}
    return things | ({("expect", ""): values["expect"]} if "expect" in values else {})


def _details(old: Values, new: Values) -> Iterator[Detail]:
    for key in new | old:
        was, now = old.get(key), new.get(key)
        if was == now:
            continue
        if key == "rules":
            yield from _rule_edits(old, new)
        elif key == "config" and "\n" in f"{was}{now}":
            yield from _edits(*((each or "").splitlines() for each in (was, now)))
        elif key in ("allow", "deny", "connect", "keep"):
            yield from _edits(*([f"{key} {text}" for text in each or ()] for each in (was, now)))
        else:
            yield _detail(key, was, now)


def _detail(key: str, was: Any, now: Any) -> Detail:
    if was is None:
        return Detail("+", f"{key} = {inline(now)}")
    if now is None:
        return Detail("-", f"{key} = {inline(was)}")
    return Detail("~", f"{key} = {inline(was)} -> {inline(now)}")


def _rule_edits(old: Values, new: Values) -> list[Detail]:
    """Compares two firewalls rule by rule, including the default that their rules imply."""

    def lines(pm: Values) -> list[str]:
        if pm.get("type") != "Firewall":
            return []
        try:
            parsed = pattern.parse_rules(pm.get("rules", ""))
        except pattern.PatternError:  # it has options, such as STATEFUL
            pieces = (e.strip() for line in pm["rules"].splitlines() for e in line.split(","))
            return list(filter(None, pieces))
        return parsed.lines()

    return list(_edits(lines(old), lines(new))) or [
        Detail("~", "the same rules in other words; the PM's counters start again")
    ]


def _edits(old: list[str], new: list[str]) -> Iterator[Detail]:
    groups = difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)
    shown = 0
    for group in groups:
        if group[0][1] > shown:
            yield Detail(" ", f"({group[0][1] - shown} unchanged)")
        for tag, start, shown, new_start, new_end in group:
            yield from (Detail(" " if tag == "equal" else "-", each) for each in old[start:shown])
            if tag != "equal":
                yield from (Detail("+", each) for each in new[new_start:new_end])
    if 0 < shown < len(old):
        yield Detail(" ", f"({len(old) - shown} unchanged)")
