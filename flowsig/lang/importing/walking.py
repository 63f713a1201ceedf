"""Follows chains for one kind of packet, and flattens them into one list."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from flowsig.lang.importing import conditions as c
from flowsig.lang.importing.conditions import Atom, Condition, Fact, Flags, Test, Unknown
from flowsig.lang.importing.ruleset import Action, Chain, Rule, Ruleset
from flowsig.text import quoted

MAX_DEPTH, MAX_STEPS = 16, 100_000

_STATES = frozenset({"new", "established", "related", "invalid", "untracked", "dnat"})
_LATER_FLAGS = (0x10, 0x18, 0x11)
"""What a connection cannot do without: an ACK, data and a FIN. The server also sends a SYN-ACK."""
_ECHOES = {"icmp": ("8", "0"), "icmp6": ("128", "129")}


class Packets(NamedTuple):
    """A kind of packet: the first of a connection, a later one of its client, or a reply."""

    family: int
    iif: str
    oif: str
    stage: str = "first"
    forwarded: Condition = False
    """Which of them a port forward has led here."""
    is_translated: bool = False
    """A NAT changes their destination after the prerouting hook."""


class Walker:
    def __init__(self, ruleset: Ruleset) -> None:
        self._ruleset = ruleset
        self._steps = 0
        self.nics: set[str] = set()
        """The NICs that any test of a forwarded packet has named."""

    def chains(self, family: int, *hooks: str, is_nat: bool = False) -> list[Chain]:
        found = (
            each
            for each in self._ruleset.chains.values()
            if each.hook in hooks and each.family in (family, 0, -1) and each.is_nat == is_nat
        )
        return sorted(found, key=lambda each: (hooks.index(each.hook), each.priority))

    def walk(self, chain: Chain, packets: Packets) -> list[Rule]:
        """Returns the rules that these packets can meet. The last that is no log matches all."""
        found: list[Rule] = []
        for rule in self._walk(chain, chain, packets, True, 0):
            found.append(rule)
            if rule.condition is True and rule.action is not Action.LOG:
                return found
        return [*found, Rule(chain.line, True, chain.policy)]

    def _walk(
        self, base: Chain, chain: Chain, packets: Packets, guard: Condition, depth: int
    ) -> Iterator[Rule]:
        for rule in chain.rules:
            self._steps += 1
            if self._steps > MAX_STEPS or depth > MAX_DEPTH:
                self._ruleset.refuse(rule.line, "the chains jump in a circle, or are too many")
                return
            if rule.action is Action.LOG and packets.stage != "first":
                continue
            own = c.mapped(rule.condition, partial(self._known, base, packets, rule.action))
            if (condition := c.every(guard, own)) is False or not c.is_possible(condition):
                continue
            jumps = rule.action in (Action.JUMP, Action.GOTO)
            target = self._ruleset.chains.get((chain.table, rule.target)) if jumps else None
            causes = [each.cause for each in c.atoms(own) if isinstance(each, Unknown)]
            if jumps and target is None:
                causes = [f"the target {quoted(rule.target)} is not supported"]
            if causes or rule.action is Action.UNSUPPORTED:
                self._ruleset.refuse(rule.line, [*causes, rule.target][0])
                continue
            if target is not None:
                yield from self._walk(base, target, packets, condition, depth + 1)
            elif rule.action is not Action.RETURN:
                yield Rule(rule.line, condition, rule.action, rule.target)
            if rule.action in (Action.RETURN, Action.GOTO):
                guard = c.every(guard, c.negated(own))
            elif own is True and rule.action not in (Action.JUMP, Action.LOG):
                return

    def _known(self, base: Chain, packets: Packets, action: Action, atom: Atom) -> Condition:
        """Puts in what is known of these packets."""
        match atom:
            case Fact("iif" | "oif" as way, nics):
                self.nics.update(nics)
                nic = packets.iif if way == "iif" else packets.oif * (base.hook != "prerouting")
                return any(fnmatchcase(nic.lower(), each.lower()) for each in nics) and bool(nic)
            case Fact("state", states):
                if unknown := set(states) - _STATES:
                    return Unknown(f"the state {quoted(min(unknown))} is not supported")
                state = "new" if packets.stage == "first" else "established"
                return state in states or ("dnat" in states and packets.forwarded)
            case Fact("limit"):
                return action is Action.LOG or Unknown("a limit of rates is not supported")
            case Fact("local"):
                return base.is_nat and atom
            case Test(text, side, family):
                if family not in (0, packets.family) or text in ("ip4", "ip6"):
                    return family == packets.family
                if side == "dst" and packets.is_translated and base.hook == "prerouting":
                    return Unknown("it tests a destination that the NAT has yet to change")
                return atom if packets.stage == "first" else _later(atom, packets)
            case Flags(mask, value) if packets.stage != "first":
                flags = (*_LATER_FLAGS, *[0x12] * (packets.stage == "reply"))
                if len(matches := {each & mask == value for each in flags}) > 1:
                    return Unknown("it tells apart the packets of one connection")
                return matches.pop() and Test("tcp")
            case Flags(mask, value) if value & ~mask:
                return False
        return atom


def _later(test: Test, packets: Packets) -> Condition:
    """Says what a test of a later packet asks of the connection's first."""
    if packets.stage != "reply":
        return test
    if found := re.fullmatch(r"(icmp6?) type (\d+)", test.text):
        request, reply = _ECHOES[found[1]]
        return found[2] == reply and Test(f"{found[1]} type {request}", "", test.family)
    if test.text.startswith("ether"):
        return Unknown("it tests the Ethernet address of a reply")
    return c.swapped(test)
