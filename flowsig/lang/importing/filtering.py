"""Makes a Firewall's rules of the chains that filter.

Those chains judge every packet, and a Firewall only a connection's first. So a connection is
allowed if its first packet, its later ones and its replies would all pass.
"""

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from flowsig.lang.importing import conditions as c
from flowsig.lang.importing.conditions import Condition, Test
from flowsig.lang.importing.nat import Nat
from flowsig.lang.importing.ruleset import Action, Rule, Ruleset
from flowsig.lang.importing.walking import Packets, Walker

HOOKS = ("prerouting", "forward", "postrouting")


class Line(NamedTuple):
    """A rule of the Firewall, with the line that it comes from."""

    verdict: str
    condition: Condition
    number: int = 0


def rules_of(
    ruleset: Ruleset, walker: Walker, nat: Nat, nics: tuple[str, str], is_inbound: bool
) -> list[Line]:
    """Returns the rules for the connections that are opened from one side."""
    lists = {}
    for family in (4, 6):
        if walker.chains(family, "forward") or (family == 4 and nat.arguments):
            own = nat if family == 4 else Nat({})
            lists[family] = list(_of_family(ruleset, walker, own, family, nics, is_inbound))
        else:
            ruleset.remark(f"The file has no rule for forwarding IPv{family}, so that is denied.")
            lists[family] = [Line("deny", True)]
    return _merged(lists[4], lists[6])


def _of_family(
    ruleset: Ruleset, walker: Walker, nat: Nat, family: int, nics: tuple[str, str], is_inbound: bool
) -> Iterator[Line]:
    def lists(stage: str) -> list[list[Rule]]:
        comes_in = is_inbound != (stage == "reply")
        iif, oif = nics[::-1] if comes_in else nics
        is_translated = comes_in and bool(nat.arguments)
        packets = Packets(family, iif, oif, stage, is_inbound and nat.forwarded, is_translated)
        found = (walker.walk(each, packets) for each in walker.chains(family, *HOOKS))
        return [each for each in found if any(rule.action is not Action.ACCEPT for rule in each)]

    if is_inbound and nat.translated is True and nat.forwarded is False:
        yield Line("deny", True)
        return
    # A forward takes any source, so those that it is not for are denied here.
    hidden = is_inbound and c.every(nat.ends, c.negated(nat.forwarded))
    *earlier, last = lists("first") or [[Rule(0, True, Action.ACCEPT)]]
    first = [line for each in earlier for line in _denials(_logged(each))] + _logged(last)
    allowed = c.every(c.negated(hidden), _allowed(first))
    if c.is_possible(c.every(hidden, _allowed(first))):
        yield Line("deny", c.pruned(hidden))
    known = {each.condition for each in _denials(first)}
    # Those that come before any allow keep their own verdicts and logs.
    at = next((at for at, e in enumerate(first) if e.verdict.startswith("allow")), len(first))
    yield from first[:at]
    for each in (*lists("later"), *lists("reply")):
        for line in _denials(_logged(each)):
            if line.condition not in known and c.is_possible(c.every(line.condition, allowed)):
                known.add(line.condition)
                ruleset.remark(
                    f"Line {line.number} stops later packets, so their connections are denied."
                )
                yield line._replace(verdict="deny")
    yield from first[at:]


def _logged(rules: list[Rule]) -> list[Line]:
    """A log is a rule by itself in netfilter, and here a part of the rule that decides."""
    logged: Condition = False
    found = []
    for rule in rules:
        if rule.action is Action.LOG:
            logged = c.some(logged, rule.condition)
        elif logged is not False and not c.is_possible(c.every(rule.condition, c.negated(logged))):
            found.append(Line(f"{rule.action} log", rule.condition, rule.line))
        else:
            if logged is not False and c.is_possible(both := c.every(rule.condition, logged)):
                found.append(Line(f"{rule.action} log", c.pruned(both), rule.line))
            found.append(Line(rule.action, rule.condition, rule.line))
        if rule.action is not Action.LOG and logged is not False:
            logged = c.is_possible(c.every(logged, c.negated(rule.condition))) and logged
    return found


def _denials(lines: list[Line]) -> Iterator[Line]:
    """Yields what a list does not allow, so that other lists can follow it."""
    allowed: list[Condition] = []
    for line in lines:
        if line.verdict.startswith("allow"):
            allowed.append(line.condition)
            continue
        overlapping = (each for each in allowed if c.is_possible(c.every(each, line.condition)))
        rest = c.pruned(c.every(line.condition, *map(c.negated, overlapping)))
        if rest is not False:
            yield line._replace(condition=rest)


def _allowed(lines: list[Line]) -> Condition:
    denied = (each.condition for each in _denials(lines))
    return c.negated(c.some(*denied))


def _merged(ip4: list[Line], ip6: list[Line]) -> list[Line]:
    """Joins the two families' lists. A rule that both have stands once."""

    def guarded(lines: list[Line], family: int) -> Iterator[Line]:
        for line in lines:
            is_own = any(isinstance(each, Test) and each.family for each in c.parts(line.condition))
            yield line._replace(condition=c.every(is_own or Test(f"ip{family}"), line.condition))

    for lines, other, family in ((ip4, ip6, 6), (ip6, ip4, 4)):
        if [each[:2] for each in other] == [("deny", True)]:
            is_open = any(each.verdict != "deny" for each in lines)
            return [Line("deny", Test(f"ip{family}"), other[0].number)] * is_open + lines
    found: list[Line] = []
    rules4, rules6 = ([each[:2] for each in lines] for lines in (ip4, ip6))
    for kind, a, b, x, y in SequenceMatcher(None, rules4, rules6, autojunk=False).get_opcodes():
        found += ip4[a:b] if kind == "equal" else [*guarded(ip4[a:b], 4), *guarded(ip6[x:y], 6)]
    return found
