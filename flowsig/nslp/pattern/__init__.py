"""Packet patterns: Click's IPFilter syntax, for IPv4 and IPv6. See docs/patterns.md."""

from flowsig.nslp.pattern.boxes import Box, Span, contains, overlaps, parse_filter
from flowsig.nslp.pattern.parser import parse, with_port
from flowsig.nslp.pattern.pitfalls import first_pitfall, pitfall
from flowsig.nslp.pattern.rules import Rule, RuleList, parse_rules, rule_pitfalls
from flowsig.nslp.pattern.tree import (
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
