"""Packet patterns: Click's IPFilter syntax, for IPv4 and IPv6. See docs/patterns.md.

Start with `tree`, which is what `parser` makes of a text. `boxes` turns a filter into ranges that
can be compared, and `rules` reads a Firewall's list.
"""

from flowsig.pattern.boxes import Box, Span, contains, overlaps, parse_filter
from flowsig.pattern.parser import parse, with_port
from flowsig.pattern.pitfalls import first_pitfall, pitfall
from flowsig.pattern.rules import Rule, RuleList, parse_rules, rule_pitfalls
from flowsig.pattern.tree import (
    And,
    Bytes,
    Compare,
    Const,
    Field,
    Header,
    Not,
    Operator,
    Or,
    Pattern,
    PatternError,
    swapped,
)

__all__ = [
    "And",
    "Box",
    "Bytes",
    "Compare",
    "Const",
    "Field",
    "Header",
    "Not",
    "Operator",
    "Or",
    "Pattern",
    "PatternError",
    "Rule",
    "RuleList",
    "Span",
    "contains",
    "first_pitfall",
    "overlaps",
    "parse",
    "parse_filter",
    "parse_rules",
    "pitfall",
    "rule_pitfalls",
    "swapped",
    "with_port",
]
