"""Chains of rules, as netfilter has them. Every format is read into these."""

from enum import StrEnum

from msgspec import Struct, field

from flowsig.lang.importing.conditions import Condition


class Action(StrEnum):
    ACCEPT = "allow"
    DROP = "deny"
    REJECT = "reject"
    RETURN = "return"
    JUMP = "jump"
    GOTO = "goto"
    LOG = "log"
    SNAT = "snat"
    """Without a target it is a masquerade."""
    DNAT = "dnat"
    UNSUPPORTED = "unsupported"
    """The target is the cause."""


class Rule(Struct, frozen=True):
    line: int
    condition: Condition
    action: Action
    target: str = ""


class Chain(Struct):
    """One with a `hook` is entered by the kernel, and the others by jumps from its `table`."""

    table: str
    name: str
    line: int
    family: int = 0
    hook: str = ""
    priority: int = 0
    is_nat: bool = False
    policy: Action = Action.ACCEPT
    rules: list[Rule] = field(default_factory=list)


class Ruleset(Struct):
    chains: dict[tuple[str, str], Chain] = field(default_factory=dict)
    sets: dict[str, list[str]] = field(default_factory=dict)
    """The members of each set of addresses or ports."""
    problems: dict[int, str] = field(default_factory=dict)
    """Why a line cannot be carried over, by its number."""
    remarks: dict[str, None] = field(default_factory=dict)
    """Where the service differs from the rule set though each line is carried over."""

    def chain(self, table: str, name: str, line: int, family: int) -> Chain:
        return self.chains.setdefault((table, name), Chain(table, name, line, family))

    def refuse(self, line: int, cause: object) -> None:
        self.problems.setdefault(line, str(cause))

    def remark(self, text: str) -> None:
        self.remarks[text] = None
