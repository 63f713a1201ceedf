"""Makes a NAT's configuration of the chains that translate addresses."""

import re
from typing import NamedTuple

from flowsig.lang.importing import conditions as c
from flowsig.lang.importing.conditions import Condition, Fact, Some, Test, Unsupported
from flowsig.lang.importing.ruleset import Action, Rule, Ruleset
from flowsig.lang.importing.walking import Packets, Walker
from flowsig.text import quoted

_TARGET = re.compile(r"(\d+\.\d+\.\d+\.\d+)(?::(\d+(?:-\d+)?))?")
_LOCAL = Fact("local")


class Nat(NamedTuple):
    arguments: dict[str, int]
    """Those of the PM, each with its line. There are none if nothing is translated."""
    translated: Condition = False
    """The packets from inside that get an outside address."""
    forwarded: Condition = False
    """The connections from outside that lead inside, as they are once they are translated."""
    ends: Condition = False
    """Where the forwards lead, whoever may use them."""


def nat_of(ruleset: Ruleset, walker: Walker, inside: str, outside: str) -> Nat:
    def translating(hook: str, family: int, iif: str, oif: str) -> list[Rule]:
        """Returns the rules that translate, each without what an earlier one has decided."""
        found: list[Rule] = []
        for chain in walker.chains(family, hook, is_nat=True):
            left: list[Condition] = []
            for rule in walker.walk(chain, Packets(family, iif, oif)):
                done = (each.condition for each in found if each.target != rule.target)
                earlier = (e for e in (*done, *left) if c.is_possible(c.every(e, rule.condition)))
                own = c.pruned(c.every(rule.condition, *map(c.negated, earlier)))
                if rule.action in (Action.SNAT, Action.DNAT):
                    found += [Rule(rule.line, own, rule.action, rule.target)] * (own is not False)
                elif rule.action is Action.ACCEPT:
                    left.append(rule.condition)
                elif rule.action is not Action.LOG:
                    ruleset.refuse(
                        rule.line, "a chain that translates addresses cannot also filter"
                    )
        return found

    for hook in ("prerouting", "postrouting"):
        for nics in ((inside, outside), (outside, inside)):
            for rule in translating(hook, 6, *nics):
                if walker.chains(6, "forward") or not walker.chains(4, hook, is_nat=True):
                    ruleset.refuse(rule.line, "IPv6 cannot be translated")
    builder = _Builder(ruleset)
    forwards = translating("prerouting", 4, outside, inside)
    for rules, add in (
        (translating("postrouting", 4, inside, outside), builder.source),
        (forwards, builder.destination),
    ):
        for rule in rules:
            try:
                add(rule)
            except Unsupported as error:
                ruleset.refuse(rule.line, error)
    for rule in translating("prerouting", 4, inside, outside):
        is_hairpin = any(each.target == rule.target for each in forwards)
        if not is_hairpin or not any(map(_names_the_host, c.parts(rule.condition))):
            ruleset.refuse(rule.line, "it also leads away connections from inside to other hosts")
    for rule in translating("postrouting", 4, outside, inside):
        if rule.condition is True and forwards:
            ruleset.remark(f"Line {rule.line}: servers inside see their clients' own addresses.")
    return builder.nat()


def _host(condition: Condition, side: str) -> str:
    """Returns the one address that the condition asks for on that side, if that is what it does."""
    is_host = (
        isinstance(condition, Test) and condition.side == side and _TARGET.fullmatch(condition.text)
    )
    return condition.text if isinstance(condition, Test) and is_host else ""


def _names_the_host(condition: Condition) -> bool:
    return condition == _LOCAL or bool(_host(condition, "dst"))


def _choices(condition: Condition, side: str, form: str) -> list[str]:
    """Returns what the form finds in each alternative, or nothing unless it fits them all."""
    terms = condition.terms if isinstance(condition, Some) else [condition]
    found = [isinstance(e, Test) and e.side == side and re.fullmatch(form, e.text) for e in terms]
    return [each[1] for each in found if each] if all(found) else []


class _Builder:
    def __init__(self, ruleset: Ruleset) -> None:
        self._ruleset = ruleset
        self._sources: list[Rule] = []
        self._lines: dict[str, int] = {}
        self._ends: dict[tuple[Condition, Condition], Condition] = {}
        """The ports to which forwards lead, by their host and protocol and by who may use them."""

    def source(self, rule: Rule) -> None:
        if rule.target and (":" in rule.target or not _TARGET.fullmatch(rule.target)):
            raise Unsupported(f"only one outside address is supported, not {quoted(rule.target)}")
        if _LOCAL in c.atoms(rule.condition):
            rule = Rule(
                rule.line,
                c.mapped(rule.condition, lambda e: e != _LOCAL and e),
                rule.action,
                rule.target,
            )
        self._sources.append(rule)

    def destination(self, rule: Rule) -> None:
        if not (target := _TARGET.fullmatch(rule.target)):
            raise Unsupported(f"it must lead to one IPv4 address, not {quoted(rule.target)}")
        protocols: list[str] = []
        ports: list[str] = []
        outside, others = "", []
        for part in c.parts(rule.condition):
            if not protocols and (protocols := _choices(part, "", "(tcp|udp)")):
                continue
            if not ports and (ports := _choices(part, "dst", r"port ([\d-]+)")):
                continue
            if _names_the_host(part):
                outside = _host(part, "dst") or outside
            elif all(isinstance(e, Test) and e.side == "src" for e in c.atoms(part)):
                others.append(part)
            else:
                raise Unsupported(
                    "a forward may go by protocol, port and source, and overlap no other"
                )
        if outside and not (protocols or ports or others or target[2]):
            self._static(outside, target[1], rule.line)
            return
        if not (protocols and ports):
            raise Unsupported("a forward needs TCP or UDP and its ports, or an address of its own")
        if not any(map(_names_the_host, c.parts(rule.condition))):
            self._ruleset.remark("A forward that names no address takes only the NAT's own.")
        for protocol in protocols:
            for each in ports:
                inner = target[2] or each
                if inner != each and "-" in inner:
                    raise Unsupported(
                        "a range of ports can be forwarded only to the same, or to one"
                    )
                to = target[1] if inner == each else rule.target
                self._lines[f"FORWARD {protocol} {outside and f'{outside}:'}{each} {to}"] = (
                    rule.line
                )
                host = c.every(Test(target[1], "dst", 4), Test(protocol))
                self._admit(host, Test(f"port {inner}", "dst"), c.every(*others))

    def _admit(self, host: Condition, port: Condition, sources: Condition) -> None:
        for (to, by), ports in self._ends.items():
            if to == host and by != sources and c.is_possible(c.every(host, ports, port)):
                raise Unsupported("another forward leads to the same port, for other sources")
        self._ends[host, sources] = c.some(self._ends.get((host, sources), False), port)

    def _static(self, outside: str, inside: str, line: int) -> None:
        own = Test(inside, "src", 4)
        twin = next((e for e in self._sources if (e.condition, e.target) == (own, outside)), None)
        if twin is None:
            raise Unsupported("all ports can be forwarded only with a like rule for what goes out")
        self._sources.remove(twin)
        self._sources = [
            Rule(
                e.line, c.mapped(e.condition, lambda atom: atom != own and atom), e.action, e.target
            )
            for e in self._sources
        ]
        self._lines[f"STATIC {outside} {inside}"] = line
        self._admit(Test(inside, "dst", 4), True, True)

    def nat(self) -> Nat:
        if not self._sources and not self._lines:
            return Nat({})
        for rule in self._sources:
            if rule.target != self._sources[0].target:
                self._ruleset.refuse(rule.line, "one NAT cannot choose among outside addresses")
        arguments = {
            f"ADDRESS {each.target}": each.line for each in self._sources[:1] if each.target
        }
        translated = c.some(*(each.condition for each in self._sources))
        if translated is not True:
            line = self._sources[0].line if self._sources else min(self._lines.values())
            arguments[f"ONLY {c.written(translated)}"] = line
        arguments |= self._lines
        forwarded = (c.every(host, ports, by) for (host, by), ports in self._ends.items())
        ends = (c.every(host, ports) for (host, _), ports in self._ends.items())
        arguments = arguments or {"": self._sources[0].line}
        return Nat(arguments, translated, c.some(*forwarded), c.some(*ends))
