"""Works out what the host's nftables and iptables do to a first packet from outside.

A packet sent from here would come in by `lo`, and so prove nothing. The rules are read instead,
and where a match is beyond this reader, both of its outcomes are followed.
"""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

from signald.sigmgr.doctor.findings import Finding, Status

_ACCEPT, _DROP, _RETURN = "accept", "drop", "return"
_VERDICTS = {"accept": _ACCEPT, "drop": _DROP, "reject": _DROP, "return": _RETURN}
_IPTABLES_FIELDS = {"-p": "l4proto", "-i": "iifname", "-s": "saddr", "-d": "daddr"}
_IPTABLES_FIELDS |= {"--dport": "dport", "--dports": "dport", "--dst-type": "type"}
_IPTABLES_FIELDS |= {"--ctstate": "state", "--state": "state"}
_PROTOCOLS = {6: "tcp", 17: "udp", "6": "tcp", "17": "udp"}
_MAX_DEPTH = 32


class Packet(NamedTuple):
    """The first packet of a connection. A field that is None may have any value."""

    l4proto: str
    dport: int
    version: int
    daddr: str | None
    saddr: str | None
    iifname: str | None


class _Rule(NamedTuple):
    matches: bool | None
    verdict: str
    """One of _VERDICTS' values, "jump" or "goto"."""
    target: str
    label: str


class _Table(NamedTuple):
    """A table of the firewall, with each rule already matched against one packet."""

    chains: dict[str, list[_Rule]]
    policies: dict[str, tuple[str, str]]
    """For each base chain that the packet enters: its policy, and the command that opens it."""


def _any(answers: Iterable[bool | None]) -> bool | None:
    found = set(answers)
    return True if True in found else None if None in found else False


def _not(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _all(answers: Iterable[bool | None]) -> bool | None:
    return _not(_any(map(_not, answers)))


def _is(packet: Packet, field: str, wanted: Any) -> bool | None:
    """Returns whether a field has a value in nft's JSON form, or None if that cannot be told."""
    if isinstance(wanted, list):
        return _any(_is(packet, field, each) for each in wanted)
    if isinstance(wanted, dict) and "set" in wanted:
        return _is(packet, field, wanted["set"])
    if isinstance(wanted, dict) and "elem" in wanted:
        return _is(packet, field, wanted["elem"]["val"])
    fixed = {"state": "new", "type": "local", "nfproto": f"ipv{packet.version}"}
    own = (packet._asdict() | fixed).get(field)
    if own is None:
        return False if (field, wanted) == ("iifname", "lo") else None
    match wanted:
        case {"range": [int(low), int(high)]} if field == "dport":
            return low <= packet.dport <= high
        case {"prefix": {"addr": address, "len": length}}:
            return ip_address(own) in ip_network(f"{address}/{length}", strict=False)
        case dict():
            return None
        case str() if wanted.startswith("@"):
            return None
        case str() if field == "iifname":
            return own.startswith(wanted[:-1]) if wanted[-1:] in ("*", "+") else own == wanted
        case str() if field in ("saddr", "daddr"):
            return ip_address(own) in ip_network(wanted, strict=False)
    return str(own) == str(_PROTOCOLS.get(wanted, wanted) if field == "l4proto" else wanted).lower()


def _nft_match(packet: Packet, left: Any, op: str, right: Any) -> bool | None:
    field = ""
    match left:
        case {"payload": {"protocol": protocol, "field": name}}:
            network = "ip" if packet.version == 4 else "ip6"
            if protocol not in (network, packet.l4proto, "th", "ether", "vlan"):
                return False
            if protocol not in ("ether", "vlan"):
                field = {"protocol": "l4proto", "nexthdr": "l4proto"}.get(name) or name
        case {"meta": {"key": key}} | {"ct": {"key": "state" as key}}:
            field = "iifname" if key == "iif" else key
        case {"fib": {"result": "type", "flags": ["daddr"]}}:
            field = "type"
    if op not in ("==", "in", "!=") or field == "version":
        return None
    found = _is(packet, field, right)
    return _not(found) if op == "!=" else found


def _nft_rules(packet: Packet, rule: Any, sets: dict[str, Any]) -> Iterator[_Rule]:
    label = f"rule {rule['handle']} of nft's chain {rule['family']} {rule['table']} {rule['chain']}"
    tests: list[bool | None] = []

    def resolved(value: Any) -> Any:
        return sets.get(value, value) if isinstance(value, str) else value

    def ending(statement: Any, *more: bool | None) -> Iterator[_Rule]:
        ((kind, detail),) = statement.items()
        if kind in _VERDICTS or kind in ("jump", "goto"):
            target = "" if kind in _VERDICTS else detail["target"]
            yield _Rule(_all([*tests, *more]), _VERDICTS.get(kind, kind), target, label)

    for statement in rule["expr"]:
        match statement:
            case {"match": {"left": left, "op": op, "right": right}}:
                tests.append(_nft_match(packet, left, op, resolved(right)))
            case {"vmap": {"key": key, "data": data}} if isinstance(resolved(data), dict):
                for value, verdict in resolved(data)["set"]:
                    yield from ending(verdict, _nft_match(packet, key, "==", value))
            case {"limit": _} | {"quota": _} | {"xt": _} | {"meter": _} | {"ct count": _}:
                tests.append(None)
            case dict():
                yield from ending(statement)


def _nft_tables(packet: Packet, listing: str, *, has_iptables: bool) -> Iterator[_Table]:
    objects = [next(iter(each.items())) for each in json.loads(listing)["nftables"]]
    families = ("inet", "ip" if packet.version == 4 else "ip6")
    for table in (each for kind, each in objects if kind == "table"):
        key = table["family"], table["name"]
        if key[0] not in families or "dormant" in table.get("flags", ()):
            continue
        own = [
            (kind, each) for kind, each in objects if (each.get("family"), each.get("table")) == key
        ]
        # nft shows iptables' matches only by name.
        if has_iptables and any("xt" in part for _, each in own for part in each.get("expr", ())):
            continue
        sets = {
            f"@{each['name']}": {"set": each.get("elem", [])}
            for kind, each in own
            if kind in ("set", "map")
        }
        found = _Table({}, {})
        for kind, each in own:
            if kind == "rule":
                found.chains.setdefault(each["chain"], []).extend(_nft_rules(packet, each, sets))
            elif kind == "chain" and each.get("hook") in ("prerouting", "input"):
                words = (*key, each["name"], packet.l4proto, "dport", str(packet.dport), "accept")
                found.policies[each["name"]] = (
                    each["policy"],
                    f"nft insert rule {shlex.join(words)}",
                )
        yield found


def _iptables_rule(packet: Packet, words: list[str], label: str) -> _Rule:
    tests: list[bool | None] = []
    for at, word in enumerate(words):
        value = "".join(words[at + 1 : at + 2])
        if word in ("-j", "-g"):
            verdict = _VERDICTS.get(value.lower()) if value.isupper() else None
            return _Rule(_all(tests), verdict or ("jump" if word == "-j" else "goto"), value, label)
        if word.startswith("-") and word not in ("-m", "--comment"):
            field = _IPTABLES_FIELDS.get(word, "")
            wanted: list[Any] = list(value.split(","))
            if field == "dport":
                ends = (each.split(":") for each in wanted)
                wanted = [{"range": [int(each[0]), int(each[-1])]} for each in ends]
            found = _is(packet, field, wanted)
            tests.append(_not(found) if at and words[at - 1] == "!" else found)
    return _Rule(False, _RETURN, "", label)


def _iptables_tables(packet: Packet, program: str, listing: str) -> Iterator[_Table]:
    for part in listing.split("\n*")[1:]:
        name, *lines = part.splitlines()
        found = _Table({}, {})
        for line in lines:
            if line.startswith((":INPUT ", ":PREROUTING ")):
                chain, policy, *_ = line[1:].split()
                port = f"-p {packet.l4proto} --dport {packet.dport}"
                remedy = f"{program} -t {name} -I {chain} {port} -j ACCEPT"
                found.policies[chain] = policy.lower(), remedy
            elif line.startswith("-A "):
                _, chain, *words = shlex.split(line)
                rule = _iptables_rule(packet, words, f"{program}'s rule `{line}`")
                found.chains.setdefault(chain, []).append(rule)
        yield found


def _outcomes(table: _Table, chain: str, depth: int = 0) -> dict[str, str]:
    """Returns each verdict that the chain may come to, with a rule that gives it."""
    found: dict[str, str] = {}
    for rule in table.chains.get(chain, ()) if depth < _MAX_DEPTH else ():
        if rule.matches is False:
            continue
        is_call = rule.verdict in ("jump", "goto")
        ends = _outcomes(table, rule.target, depth + 1) if is_call else {rule.verdict: rule.label}
        comes_back = rule.verdict == "jump" and ends.pop(_RETURN, None) is not None
        found = ends | found
        if rule.matches and not comes_back:
            return found
    return {_RETURN: ""} | found


def read_rules() -> dict[str, str]:
    """Returns the listing of each tool that is there and may be used, by the tool's name."""
    search = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    commands = {"nft": ["nft", "--json", "list", "ruleset"]}
    for usual in ("iptables", "ip6tables"):
        kinds = [f"{usual}-{each}" for each in ("nft", "legacy")]
        for name in [each for each in kinds if shutil.which(each, path=search)] or [usual]:
            commands[name] = [f"{name}-save"]
    listings = {}
    for name, (program, *arguments) in commands.items():
        if path := shutil.which(program, path=search):
            done = subprocess.run([path, *arguments], capture_output=True, timeout=60)
            if done.returncode == 0:
                listings[name] = done.stdout.decode(errors="replace")
    return listings


def judge(listings: dict[str, str], packet: Packet) -> Finding | None:
    """Returns a finding if the packet is or may be dropped, and None if it gets in."""
    usual = "iptables" if packet.version == 4 else "ip6tables"
    tables = [
        table
        for name, listing in listings.items()
        if name.startswith(usual)
        for table in _iptables_tables(packet, name, f"\n{listing}")
    ]
    if "nft" in listings:
        tables += _nft_tables(packet, listings["nft"], has_iptables=bool(tables))
    what = f"{packet.l4proto.upper()} port {packet.dport}"
    what += f" from {packet.saddr}" if packet.saddr else ""
    doubt = None
    for table in tables:
        for chain, (policy, remedy) in table.policies.items():
            ends = _outcomes(table, chain)
            if ends.pop(_RETURN, None) is not None:
                ends.setdefault(policy, f"the policy of the chain {chain}")
            if set(ends) == {_DROP}:
                return Finding("firewall", Status.FAILED, f"{ends[_DROP]} drops {what}", remedy)
            if _DROP in ends:
                text = f"{what} gets in only if it matches {ends[_ACCEPT]}"
                if "policy" in ends[_ACCEPT].split()[:2]:
                    text = f"{what} is dropped if it matches {ends[_DROP]}"
                remedy = "try it from another platform: `sigmgr doctor NAME@ADDRESS`"
                doubt = Finding("firewall", Status.UNKNOWN, text, remedy)
    return doubt
