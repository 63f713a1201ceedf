"""Reads a rule set of any of the formats, and prints the tables of a service file."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from flowsig.fpr.describe.toml import as_key, inline
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.importing import cisco, iptables, nftables
from flowsig.lang.importing import conditions as c
from flowsig.lang.importing.filtering import Line, rules_of
from flowsig.lang.importing.nat import nat_of
from flowsig.lang.importing.ruleset import Action, Ruleset
from flowsig.lang.importing.walking import Walker
from flowsig.text import quoted, suggestion

MAX_RULES = 5000


def imported(name: str, text: str, inside: str, outside: str) -> str:
    """Returns the `[set]` and `[pm]` tables. Raises CommandError with each line that has none."""
    ruleset = _read(text, name, inside)
    walker, nics = Walker(ruleset), (inside, outside)
    nat = nat_of(ruleset, walker, inside, outside)
    outbound, inbound = (rules_of(ruleset, walker, nat, nics, each) for each in (False, True))
    if ruleset.problems:
        raise _refusal(ruleset.problems, text.split("\n"), name)
    if walker.nics and not any(
        fnmatchcase(n.lower(), e.lower()) for n in nics for e in walker.nics
    ):
        known = ", ".join(sorted(walker.nics))
        hint = suggestion(outside, walker.nics) or f"; it names {known}"
        if not walker.nics <= {"lo"}:
            raise CommandError(f"{name} names neither {inside} nor {outside}{hint}")
    ruleset.remark(
        "Replies and ICMP errors of allowed connections pass, and invalid packets do not."
    )
    if nat.arguments:
        ruleset.remark("The NAT translates only TCP, UDP and pings, and drops other protocols.")
    if nat.translated is True:
        ruleset.remark("From outside, only the NAT's forwards are reached.")
    elif nat.forwarded is not False:
        ruleset.remark("Where a forward leads, its rules also judge who comes there directly.")
    if any("log" in each.verdict for each in (*outbound, *inbound)):
        ruleset.remark(
            "Logs have Flowsig's own form and rate, and show a connection's first packet."
        )
    rules = [*_rules(outbound, ""), *_rules(inbound, "inbound ")]
    lines = [
        f"# What the rule set does between {inline(inside)} and {inline(outside)}.",
        "# Its rules for the host itself, and for other NICs, stay with the host.",
        *(f"# {each}" for each in ruleset.remarks),
    ]
    used = set(re.findall(r"@([^\s)]+)", " ".join([*(each for each, _ in rules), *nat.arguments])))
    if used:
        lines += [
            "",
            "[set]",
            *(f"{as_key(each)} = {inline(ruleset.sets[each])}" for each in sorted(used)),
        ]
    lines += ["", "[pm.wall]", 'type = "Firewall"', *_list("rules", rules)]
    if nat.arguments:
        lines += ["", "[pm.nat]", 'type = "NAT"']
        if "" not in nat.arguments:
            lines += [
                "config = '''",
                *(f"{e}  # line {n}" for e, n in nat.arguments.items()),
                "'''",
            ]
    return "\n".join(lines)


def _read(text: str, name: str, inside: str) -> Ruleset:
    ruleset = Ruleset()
    if iptables.is_it(text):
        iptables.read(text, ruleset)
    elif nftables.is_it(text):
        nftables.read(text, ruleset)
    elif cisco.is_it(text):
        cisco.read(text, ruleset, inside)
    else:
        raise CommandError(
            "expected what iptables-save or `nft list ruleset` prints, or a Cisco access list",
            Place(name, 1),
        )
    rules = [rule for each in ruleset.chains.values() for rule in each.rules]
    if (count := sum(each.action is not Action.LOG for each in rules)) > MAX_RULES:
        raise CommandError(f"{name} has {count} rules; the limit is {MAX_RULES}. Use sets")
    return ruleset


def _rules(lines: list[Line], start: str) -> Iterator[tuple[str, int]]:
    for line in lines:
        if (condition := c.pruned(line.condition)) is not False:
            yield f"{start}{line.verdict} {c.written(condition)}", line.number
        if condition is True:
            return


def _list(key: str, items: list[tuple[str, int]]) -> list[str]:
    lines = (f"  {inline(text)},{f'  # line {line}' * bool(line)}" for text, line in items)
    return [f"{key} = [", *lines, "]"]


def _refusal(problems: dict[int, str], lines: list[str], name: str) -> CommandError:
    count = f"{len(problems)} lines" if len(problems) > 1 else "a line"
    error = CommandError(f"{count} cannot be carried over, so nothing was imported")
    for number, cause in sorted(problems.items()):
        error.add_note(f"{name}:{number}: {cause}: {quoted(lines[number - 1].strip())}")
    return error
