"""Reads what `nft list ruleset` prints, and files for `nft -f`."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from flowsig.lang.importing import conditions as c
from flowsig.lang.importing.conditions import Condition, Fact, Flags, Test, Unknown, Unsupported
from flowsig.lang.importing.ruleset import Action, Chain, Rule, Ruleset
from flowsig.text import quoted

_TOKEN = re.compile(
    r"""
    "[^"\n]*" | \#.* | \\?\n | [!=<>]=?
    | [^\s{};,\#"()|&!=<>]+? (?= :\s | [\s{};,\#"()|&!=<>] | $)  # a word; a map's colon ends it
    | \S
    """,
    re.VERBOSE,
)
_FAMILIES = {"ip": 4, "ip6": 6, "inet": 0, "netdev": 0, "bridge": -1, "arp": -1}
_PRIORITIES = {"raw": -300, "mangle": -150, "dstnat": -100, "filter": 0, "srcnat": 100}
_VERDICTS = {"accept": Action.ACCEPT, "drop": Action.DROP, "return": Action.RETURN}
_SIDES = {"saddr": "src", "daddr": "dst", "sport": "src", "dport": "dst"}
_DECLARATION = re.compile(
    r"(table|chain|set|map|flowtable|counter|quota|ct helper|ct timeout)( [\w./-]+){1,3}"
)
_FILLED = re.compile(r"\b(?:add|update)\s[^@\n]*@([\w./-]+)")
"""Finds the sets to which packets add."""
_TAKE_A_VALUE = frozenset(
    {"packets", "bytes", "name", "prefix", "level", "flags", "group", "rate", "burst", "snaplen"}
)
_MAX_WORDS = 10**7
_LIST_IT = "import what `nft list ruleset` prints"

_Block = Chain | tuple[str, str] | str | None
"""What a `{` has opened: a chain, a set by its table and name, a table, or something else."""


class _Statement(NamedTuple):
    line: int
    words: list[str]
    """It ends in `{` if it opens a block, and is `}` alone if it closes one."""


def is_it(text: str) -> bool:
    return bool(re.search(r"(?m)^\s*(add )?table\s+\w", text))


def _is_declaration(words: list[str]) -> bool:
    # A rule may start with `counter` too.
    is_rule = words[:1] == ["counter"] and len(words) > 2
    return len(words) < 6 and not is_rule and bool(_DECLARATION.fullmatch(" ".join(words)))


def _statements(text: str) -> Iterator[_Statement]:
    line = start = 1
    words: list[str] = []
    depth = 0
    for token in (*_TOKEN.findall(text), "\n"):
        start = start if words else line
        line += token.endswith("\n")
        head = words[words[:1] == ["add"] :]
        if token == "{" and not depth and _is_declaration(head):
            yield _Statement(start, [*head, "{"])
            words = []
        elif token in ("\n", ";", "}") and not depth:
            yield from (_Statement(start, each) for each in (head, ["}"] * (token == "}")) if each)
            words = []
        elif not token.startswith("#") and not token.endswith("\n"):
            depth += (token == "{") - (token == "}")
            words.append(token)


class _Reader:
    def __init__(self, ruleset: Ruleset) -> None:
        self._ruleset = ruleset
        self._defined: dict[str, list[str]] = {}
        self._size = 0
        self.members: dict[tuple[str, str], list[str] | None] = {}
        """The words of each set's members, by table and name. Those that packets fill have None."""
        self.bodies: list[tuple[Chain, _Statement]] = []
        self._blocks: list[_Block] = []

    def read(self, statement: _Statement) -> None:
        if statement.words == ["}"] and self._blocks:
            self._blocks.pop()
            return
        opened: _Block = None
        try:
            words = self._expanded(statement.words)
            block = self._blocks[-1] if self._blocks else ""
            if isinstance(block, Chain):
                self._in_chain(block, _Statement(statement.line, words))
            elif isinstance(block, tuple):
                self._in_set(block, words)
            elif block is not None:
                opened = self._declare(block, words, statement.line)
        finally:
            if statement.words[-1] == "{":
                self._blocks.append(opened)

    def _expanded(self, words: list[str]) -> list[str]:
        found: list[str] = []
        for word in words:
            if word.startswith("$") and word[1:] not in self._defined:
                raise Unsupported(f"{quoted(word)} is not defined")
            found += self._defined[word[1:]] if word.startswith("$") else [word]
            self._size += len(self._defined.get(word[1:], ()))
            if self._size > _MAX_WORDS:
                raise Unsupported("its variables expand to too much")
        return found

    def _declare(self, table: str, words: list[str], line: int) -> _Block:
        kind, *rest = words
        if kind in ("define", "redefine") and rest[1:2] == ["="]:
            self._defined[rest[0]] = rest[2:]
            return None
        if kind == "comment" or (table and kind == "flags" and rest != ["dormant"]):
            return None
        if kind in ("flush", "delete", "destroy"):
            # Files start so, to be loaded again and again. It matters only once there are chains.
            chains = self._ruleset.chains.values()
            if any("ruleset" in rest or each.table.split()[1] in rest for each in chains):
                raise Unsupported(f"it undoes earlier lines: {_LIST_IT}")
            return None
        if not table and rest:
            family = rest.pop(0) if rest[0] in _FAMILIES and rest[1:] else "ip"
            table = f"{family} {rest.pop(0)}"
        if kind == "table" and rest in ([], ["{"]):
            return table
        if kind in ("chain", "rule") and rest:
            chain = self._ruleset.chain(table, rest[0], line, _FAMILIES[table.split()[0]])
            if kind == "rule":
                self._in_chain(chain, _Statement(line, rest[1:]))
            return chain
        if kind in ("set", "element") and rest:
            self.members.setdefault((table, rest[0]), [])
            if kind == "element":
                self._in_set((table, rest[0]), ["elements", "=", *rest[1:]])
            return table, rest[0]
        if kind in ("map", "flowtable", "counter", "quota", "ct"):
            return None
        if kind == "include":
            raise Unsupported(f"files are not included: {_LIST_IT}")
        raise Unsupported(f"a statement that starts with {quoted(kind)} is not supported")

    def _in_set(self, key: tuple[str, str], words: list[str]) -> None:
        if {"dynamic", "timeout", ".", "except"} & set(words):
            self.members[key] = None
        elif words[:2] == ["elements", "="] and (members := self.members[key]) is not None:
            members += _members(words[2:])

    def _in_chain(self, chain: Chain, statement: _Statement) -> None:
        match statement.words:
            case ["type", kind, "hook", hook, *rest] if "priority" in rest:
                at = rest.index("priority")
                found = re.fullmatch(r"([a-z]*)([-+]?\d{1,10})?", "".join(rest[at + 1 :]))
                if not found:
                    raise Unsupported("its priority cannot be read")
                chain.priority = _PRIORITIES.get(found[1], 0) + int(found[2] or 0)
                chain.hook, chain.is_nat = hook, kind == "nat"
                if chain.family < 0 or hook in ("ingress", "egress"):
                    chain.hook = "prerouting"
                    cause = "chains of bridges, of ARP and of devices are not supported"
                    chain.rules.append(Rule(statement.line, True, Action.UNSUPPORTED, cause))
            case ["policy", "accept" | "drop" as policy]:
                chain.policy, chain.line = _VERDICTS[policy], statement.line
            case _:
                self.bodies.append((chain, statement))


def read(text: str, ruleset: Ruleset) -> None:
    reader = _Reader(ruleset)
    for statement in _statements(text):
        try:
            reader.read(statement)
        except Unsupported as error:
            ruleset.refuse(statement.line, error)
    if (tokens := _TOKEN.findall(text)).count("{") > tokens.count("}"):
        ruleset.refuse(text.rstrip().count("\n") + 1, "a '{' is never closed")
    filled = set(_FILLED.findall(text))
    reader.members |= {key: None for key in reader.members if key[1] in filled}
    # A set may be declared after the rules that use it.
    for chain, statement in reader.bodies:
        chain.rules += _RuleReader(chain, statement, reader.members, ruleset).rules()


def _members(words: list[str]) -> list[str]:
    """Returns the members of a set, or of sets within it. Each is its words with spaces between."""
    joined = " ".join("," if each in "{}" else each.strip('"') for each in words)
    return [re.sub(r" - ", "-", each.strip()) for each in joined.split(",") if each.strip()]


class _RuleReader:
    def __init__(
        self,
        chain: Chain,
        statement: _Statement,
        members: dict[tuple[str, str], list[str] | None],
        ruleset: Ruleset,
    ) -> None:
        self._chain, self._line, self._words = chain, statement.line, statement.words[::-1]
        self._members, self._ruleset = members, ruleset
        self._tests: list[Condition] = []
        self._found: list[Rule] = []

    def rules(self) -> list[Rule]:
        try:
            while self._words:
                self._statement(self._take())
        except Unsupported as error:
            self._add(Action.UNSUPPORTED, str(error))
        return self._found

    def _add(self, action: Action, target: str = "", also: Condition = True) -> None:
        self._found.append(Rule(self._line, c.every(*self._tests, also), action, target))

    def _take(self) -> str:
        if not self._words:
            raise Unsupported("the rule ends too early")
        return self._words.pop()

    def _accept(self, *words: str) -> str:
        return self._words.pop() if self._words and self._words[-1] in words else ""

    def _statement(self, word: str) -> None:
        if word in _VERDICTS:
            self._add(_VERDICTS[word])
        elif word in ("jump", "goto"):
            self._add(Action(word), self._take())
        elif word == "reject":
            self._add(Action.REJECT)
            self._words = []
        elif word in ("log", "counter", "limit"):
            while option := self._accept(*_TAKE_A_VALUE, "over"):
                if "over" in (option, self._take()):
                    raise Unsupported("a limit of rates is not supported")
                self._accept(
                    *["packets"] * (option == "burst"),
                    *["options", "sequence"] * (option == "flags"),
                )
            if word == "log":
                self._add(Action.LOG)
            self._tests += [Fact("limit")] * (word == "limit")
        elif word in ("masquerade", "snat", "dnat"):
            self._accept("ip", "ip6")
            if self._accept("addr"):
                self._accept(".")
                self._accept("port")
            self._accept("to")
            if word == "dnat" and self._words[-3:-1] == ["map", "dport"]:
                self._forward_by_map()
                return
            is_bare = word == "masquerade" and not "".join(self._words[-1:]).startswith(":")
            target = "" if is_bare else self._take()
            self._add(Action.DNAT if word == "dnat" else Action.SNAT, target)
            while self._accept("random", "fully-random", "persistent", ","):
                pass
        elif word == "comment" or (word == "flow" and self._accept("add", "offload")):
            self._take()
        elif word not in ("meta", "continue"):
            self._match(word)

    def _forward_by_map(self) -> None:
        """Reads `tcp dport map { 80 : 192.0.2.1 . 8080, ... }`."""
        layer, _, _ = (self._take() for _ in range(3))
        self._tests += [c.protocol(layer)] if layer != "th" else []
        for member in self._values():
            key, _, target = member.partition(" : ")
            port = c.port("dst", Test(layer), c.ports(key))
            self._add(Action.DNAT, target.replace(" . ", ":"), port)

    def _match(self, word: str) -> None:
        is_one_word = word in ("iif", "oif", "iifname", "oifname", "l4proto", "nfproto")
        name = word if is_one_word else f"{word} {self._take()}"
        family = {"ip": 4, "icmp": 4, "ip6": 6, "icmpv6": 6}.get(word, 0)
        self._tests += [Test(f"ip{family}", "", family)] * bool(family)
        if word in ("tcp", "udp", "sctp", "dccp", "icmp", "icmpv6"):
            self._tests.append(c.protocol(word))
        if name == "tcp flags":
            self._tests.append(self._flags())
            return
        if name == "fib daddr" and self._accept("type") and self._accept("local"):
            self._tests.append(Fact("local"))
            return
        read = self._reader(name, family)
        if self._accept("vmap"):
            for member in self._values():
                key, _, verdict = member.rpartition(" : ")
                action, _, target = verdict.partition(" ")
                if action not in (*_VERDICTS, "jump", "goto", "continue"):
                    raise Unsupported(f"{quoted(member)} has no verdict")
                if action != "continue":
                    self._add(_VERDICTS.get(action) or Action(action), target, read(key))
            return
        operator = self._accept("!=", "==", "<", "<=", ">", ">=")
        if operator[:1] in ("<", ">") and name.endswith("port"):
            bound = c.number(self._take(), 65535)
            self._tests.append(c.port(_SIDES[name[-5:]], self._tests[-1], f"{operator} {bound}"))
            return
        if operator[:1] in ("<", ">"):
            raise Unsupported(f"{quoted(name)} cannot be compared with {operator}")
        try:
            found = self._named(name, family) or c.some(*map(read, self._values()))
        except Unsupported as error:
            found = Unknown(str(error))
        self._tests.append(c.negated(found, operator == "!="))

    def _reader(self, name: str, family: int) -> Callable[[str], Condition]:
        match name.split():
            case ["iif" | "oif" | "iifname" | "oifname"]:
                return lambda word: Fact(name[:3], (word,))
            case ["ct", "state" | "status"]:
                return lambda word: Fact("state", (word.lower(),))
            case ["ip" | "ip6", "saddr" | "daddr" as field]:
                return lambda word: c.address(_SIDES[field], word)
            case ["tcp" | "udp" | "sctp" | "dccp" | "th" as layer, "sport" | "dport" as field]:
                return lambda word: c.port(_SIDES[field], Test(layer), c.ports(word))
            case ["l4proto"] | ["ip", "protocol"] | ["ip6", "nexthdr"]:
                return c.protocol
            case ["nfproto"]:
                return lambda word: c.address(
                    "", {"ipv4": "0.0.0.0/0", "ipv6": "::/0"}.get(word, word)
                )
            case ["icmp" | "icmpv6", "type"]:
                return lambda word: c.icmp_type(family, word)
        raise Unsupported(f"{quoted(name)} is not supported")

    def _named(self, name: str, family: int) -> Condition:
        """Takes a named set of addresses or ports, which stays a set."""
        word, field = "".join(self._words[-1:]), name[-5:]
        if not word.startswith("@") or field not in _SIDES:
            return False
        members, label = self._values(), word[1:]
        if family:
            members = [prefix for each in members for prefix in c.prefixes(each)]
        else:
            members = [c.ports(each) for each in members]
        while self._ruleset.sets.setdefault(label, members) != members:
            label += "-2"
        if family:
            return Test(f"@{label}", _SIDES[field], family)
        return c.port(_SIDES[field], Test(name.split()[0]), f"@{label}")

    def _values(self) -> list[str]:
        words, depth = [self._take()], 0
        if words[0].startswith("@"):
            if (members := self._members.get((self._chain.table, words[0][1:]))) is None:
                raise Unsupported(f"{words[0]} is not a plain set with fixed members")
            return members
        depth = words[0] == "{"
        while depth or words[-1] in (",", "-") or self._words[-1:] in ([","], ["-"]):
            words.append(self._take())
            depth += (words[-1] == "{") - (words[-1] == "}")
        if self._words[-1:] == ["."]:
            raise Unsupported("concatenations are not supported")
        return _members(words)

    def _flags(self) -> Condition:
        def bits() -> int:
            words = [self._take()]
            while words[-1] in "(|," or self._words[-1:] in (["|"], [","], [")"]):
                words.append(self._take())
            return c.flag_bits(each for each in words if each not in "(|,)")

        mask = bits() if self._accept("&") else None
        operator = self._accept("!=", "==", "!")
        value = bits()
        if self._accept("/"):
            mask = bits()
        if mask is None and operator in ("", "!"):
            return c.negated(Flags(value, 0), not operator)
        return c.negated(Flags(255 if mask is None else mask, value), operator == "!=")
