"""Reads Cisco IOS access lists, alone or within a router's whole configuration."""

import re
from ipaddress import IPv4Address

from flowsig.lang.importing import conditions as c
from flowsig.lang.importing.conditions import Condition, Fact, Flags, Test, Unknown, Unsupported
from flowsig.lang.importing.ruleset import Action, Chain, Rule, Ruleset
from flowsig.text import quoted

_TABLE = "cisco"
_FILTERS = re.compile(
    r"^(ip (nat|inspect)|zone-pair|object-group|permit|deny)\b|access-(list|group)|[\0-\x1f]"
)
"""Finds the other lines of a configuration that may decide what passes."""
_ACK_OR_RST = 0x14
_PORTS = {"isakmp": "500", "non500-isakmp": "4500", "syslog": "514", "snmptrap": "162"}
_ICMP = {"packet-too-big": "3/4", "port-unreachable": "3/3", "host-unreachable": "3/1"}


def is_it(text: str) -> bool:
    return bool(re.search(r"(?im)^\s*((ip(v6)? )?access-list\s|(\d+\s+)?(permit|deny)\s)", text))


def read(text: str, ruleset: Ruleset, inside: str) -> None:
    """Without an `access-group`, the one list judges what comes in by the NIC `inside`."""
    lists: dict[str, Chain] = {}
    numbers: dict[int, int] = {}
    bound: list[tuple[int, str, Fact]] = []
    name, nic, family = "", "", 4

    def chain(line: int) -> Chain:
        return lists.setdefault(name, ruleset.chain(_TABLE, name, line, family))

    # A whole configuration has much else, and there a list's lines stand under its name.
    is_whole = bool(re.search(r"(?im)^\s*(interface|hostname)\s", text))
    is_in_list = False
    for line, source in enumerate(text.split("\n"), 1):
        words = source.partition("!")[0].lower().split()
        is_in_list &= source[:1].isspace() or not source or words[:1] in (["permit"], ["deny"])
        if is_numbered := words[:1] == ["access-list"] and len(words) > 2:
            name, family, words = words[1], 4, words[2:]
        if words and re.fullmatch("[0-9]{1,10}", words[0]):
            numbers[line] = int(words.pop(0))
        is_of_list = is_numbered or is_in_list or not is_whole
        match words:
            case ["ip", "access-list", "standard" | "extended", name] | [
                "ipv6",
                "access-list",
                name,
            ]:
                family, is_in_list = 4 if words[0] == "ip" else 6, True
                chain(line)
            case ["permit" | "deny", *_] if is_of_list:
                chain(line).rules += _rules(words, line, family)
            case ["interface", *rest]:
                nic, is_in_list = "".join(rest), False
            case ["ip", "access-group", used, "in" | "out" as way] | [
                "ipv6",
                "traffic-filter",
                used,
                "in" | "out" as way,
            ]:
                bound.append((line, used, Fact("iif" if way == "in" else "oif", (nic,))))
            case [] | ["remark" | "end" | "exit", *_]:
                pass
            case ["no", *_, removed] if not is_in_list and removed not in lists:
                pass
            case _ if is_of_list or _FILTERS.search(" ".join(words)):
                ruleset.refuse(line, "it is no line of a plain access list")
    for each in lists.values():
        if all(rule.line in numbers for rule in each.rules):
            each.rules.sort(key=lambda rule: numbers[rule.line])
    if not bound:
        if len({each.family for each in lists.values()}) < len(lists):
            ruleset.refuse(
                [*lists.values()][-1].line, "no `ip access-group` says where each list applies"
            )
        bound = [(each.line, each.name, Fact("iif", (inside,))) for each in lists.values()]
    for line, used, where in bound:
        if used not in lists:
            ruleset.refuse(line, f"there is no list {quoted(used)}")
            continue
        entry = ruleset.chain(_TABLE, f"{line} {used}", line, lists[used].family)
        entry.hook, entry.priority = "forward", where.what == "oif"
        entry.rules += [Rule(line, where, Action.JUMP, used), Rule(line, where, Action.DROP)]


def _rules(words: list[str], line: int, family: int) -> list[Rule]:
    verdict, *rest = words
    is_logged = rest[-1:] in (["log"], ["log-input"])
    try:
        condition = _condition(rest[: len(rest) - is_logged][::-1], family)
    except Unsupported as error:
        condition = Unknown(str(error))
    except IndexError:
        condition = Unknown("the rule ends too early")
    action = Action.ACCEPT if verdict == "permit" else Action.DROP
    return [Rule(line, condition, Action.LOG)] * is_logged + [Rule(line, condition, action)]


def _condition(words: list[str], family: int) -> Condition:
    """Takes the words from the end of the list."""
    if words[-1] in ("any", "host") or "." in words[-1]:
        tests = [_address(words, "src")]
    else:
        name = words.pop()
        name = "icmp6" if (name, family) == ("icmp", 6) else name
        tests = [name in ("ip", "ipv6") or c.protocol(name)]
        for side in ("src", "dst"):
            tests += [_address(words, side), _ports(words, side, tests[0])]
        if words == ["established"] and name == "tcp":
            tests.append(c.negated(Flags(_ACK_OR_RST, 0)))
            words = []
        elif words and name.startswith("icmp"):
            kind, words = "/".join(words[::-1]), []
            tests.append(c.icmp_type(family, _ICMP.get(kind, kind) if family == 4 else kind))
    if words:
        raise Unsupported(f"{quoted(words[-1])} is not supported")
    return c.every(*tests)


def _address(words: list[str], side: str) -> Condition:
    if (word := words.pop()) == "any":
        return True
    if word == "host" or ":" in word or not words or "." not in words[-1]:
        return c.address(side, words.pop() if word == "host" else word)
    try:
        address, mask = int(IPv4Address(word)), ~int(IPv4Address(words.pop())) & 0xFFFFFFFF
    except ValueError as error:
        raise Unsupported(f"an address and its wildcard cannot be read: {error}") from None
    if (free := mask ^ 0xFFFFFFFF) & (free + 1):
        return Test(f"{IPv4Address(address & mask)} mask {IPv4Address(mask)}", side, 4)
    return c.address(side, f"{word}/{mask.bit_count()}")


def _ports(words: list[str], side: str, protocol: Condition) -> Condition:
    def take() -> str:
        word = words.pop()
        return c.ports(_PORTS.get(word, word))

    if not words or words[-1] not in ("eq", "neq", "lt", "gt", "range"):
        return True
    operator, first = words.pop(), take()
    if operator == "range":
        return c.port(side, protocol, c.ports(f"{first}-{take()}"))
    if operator in ("lt", "gt"):
        return c.port(side, protocol, f"{'<' if operator == 'lt' else '>'} {first}")
    found = [first]
    while words and not re.fullmatch(r"any|host|established|.*[.:].*", words[-1]):
        found.append(take())
    return c.negated(c.some(*(c.port(side, protocol, each) for each in found)), operator == "neq")
