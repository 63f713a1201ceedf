"""An imported service does to generated connections what the kernel's netfilter does.

FLOWSIG_RULESETS may name a folder of more rule sets, each called NAME@IN-NIC@OUT-NIC.
"""

import os
import random
import re
import tomllib
from ipaddress import ip_network
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoReply, ICMPv6EchoRequest, IPv6

from flowsig.fpr import sets
from flowsig.lang import CommandError
from flowsig.lang.importing import iptables
from flowsig.lang.importing.writing import imported
from flowsig.pattern import lists
from tests.flowstream.rig import Rig, address, mac

OWN = sorted(Path(__file__).with_name("rulesets").iterdir())
OTHERS = sorted(Path(os.environ.get("FLOWSIG_RULESETS", "/nonexistent")).glob("*@*@*"))
OUTSIDE = address(1, 1)
COUNT = 400
_PREFIX = re.compile(r"\d+\.\d+\.\d+\.\d+(?:/\d+)?|\b[0-9a-f]{4}:[0-9a-f:]*:[0-9a-f]*(?:/\d+)?")


class Connection(NamedTuple):
    is_inbound: bool
    protocol: str
    source: str
    destination: str
    source_port: int
    port: int


def generated(text, chance):
    """Returns connections among the addresses and ports in the text, and the inside hosts."""
    inside, outside = {"192.168.77.5", "2001:db8:1::5"}, {"192.0.2.200", "2001:db8:9::6"}
    for word in _PREFIX.findall(text):
        net = ip_network(word, strict=False)
        if net[0].is_multicast or net[0].is_loopback or net[0].is_link_local or not int(net[0]):
            continue
        is_inside = re.match(r"10\.|192\.168|2001:db8:1:|fd", word)
        (inside if is_inside else outside).add(str(net[min(5, net.num_addresses // 3)]))
    inside -= {OUTSIDE, address(0, 1), address(0, 2), address(1, 2)}
    numbers = {int(each) for each in re.findall(r"(?<![\w./\[])\d{2,5}\b(?![.\]])", text)}
    ports = sorted({25, 53, 80, 443, 9999} | {each for each in numbers if 0 < each < 65536})
    found = []
    for number in range(COUNT):
        is_six, is_inbound = chance.random() < 0.2, chance.random() < 0.5
        near, far = (
            chance.choice(sorted(e for e in side if (":" in e) == is_six))
            for side in (inside, outside)
        )
        if is_inbound and not is_six and chance.random() < 0.6:
            near = OUTSIDE
        ends = (far, near) if is_inbound else (near, far)
        protocol = chance.choice(["tcp", "tcp", "tcp", "udp", "udp", "ping"])
        found.append(Connection(is_inbound, protocol, *ends, 20000 + number, chance.choice(ports)))
    return found, inside


def packet(protocol, source, destination, source_port, port, number, step):
    """Its payload, or its window, says whose it is."""
    ip = (IPv6 if ":" in source else IP)(src=source, dst=destination)
    if protocol == "tcp":
        numbers = {"seq": (100, 500, 101)[step], "ack": (0, 101, 501)[step]}
        flags = ("S", "SA", "A")[step]
        return ip / TCP(sport=source_port, dport=port, flags=flags, window=1000 + number, **numbers)
    mark = b"%d" % (1000 + number)
    if protocol == "udp":
        return ip / UDP(sport=source_port, dport=port) / mark
    identifier = port if step == 1 else source_port
    if ":" in source:
        return ip / (ICMPv6EchoReply if step == 1 else ICMPv6EchoRequest)(id=identifier, data=mark)
    return ip / ICMP(type=0 if step == 1 else 8, id=identifier) / mark


def arrived(tap):
    """Returns the addresses and ports of each packet that has come, by its connection's number."""
    found = {}
    for frame in tap.heard(quiet=0.2):
        ip, inner = frame.payload, frame.payload.payload
        if isinstance(inner, TCP) and "R" not in inner.flags:
            found[inner.window - 1000] = ip.src, ip.dst, inner.sport, inner.dport
        elif isinstance(inner, UDP) and bytes(inner.payload).isdigit():
            found[int(bytes(inner.payload)) - 1000] = ip.src, ip.dst, inner.sport, inner.dport
        elif type(inner) in (ICMPv6EchoRequest, ICMPv6EchoReply) or (
            isinstance(inner, ICMP) and inner.type in (0, 8)
        ):
            found[int(bytes(inner)[8:]) - 1000] = ip.src, ip.dst, inner.id, inner.id
    return found


def outcomes(rig, connections):
    """Returns those whose first packet came, and how the server saw each that then worked."""
    taps = rig.client.tap("eth1"), rig.server.tap("eth0")
    frames = rig.forward_frame(), rig.return_frame()
    for tap in taps:
        tap.socket.setsockopt(1, 33, 2**24)  # SO_RCVBUFFORCE

    def send(step, ends):
        for number, each in ends.items():
            side = connections[number].is_inbound != (step == 1)
            taps[side].send(
                frames[side] / packet(connections[number].protocol, *each, number, step)
            )
        heard = [arrived(tap) for tap in taps]
        sides = {n: heard[connections[n].is_inbound == (step == 1)] for n in ends}
        return {n: side[n] for n, side in sides.items() if n in side}

    first = send(0, {n: each[2:] for n, each in enumerate(connections)})
    replies = send(1, {n: (d, s, dport, sport) for n, (s, d, sport, dport) in first.items()})
    own = (n for n, (s, d, *_) in replies.items() if (d, s) == connections[n][2:4])
    worked = send(2, {n: connections[n][2:] for n in own})
    return first.keys(), {
        n: (s, d, connections[n].protocol == "ping" or port)
        for n, (s, d, _, port) in worked.items()
    }


def for_the_rig(path):
    text, (_, *nics) = path.read_text(), path.name.split("@")
    if nics:
        names = dict(zip(nics, ("eth0", "eth1"), strict=True))
        words = "|".join(map(re.escape, {*nics, "eth0", "eth1"}))
        text = re.sub(
            rf"(?<![\w$.-])({words})(?![\w.-])(?! =)", lambda e: names.get(e[0], "other"), text
        )
        text = re.sub(r"(--to-source |snat to )[\d.]+", rf"\g<1>{OUTSIDE}", text)
        text = re.sub(r"\b([io])if\b", r"\1ifname", text)
    return text


@pytest.mark.parametrize("path", OWN + OTHERS, ids=lambda path: path.name)
def test_the_service_agrees_with_netfilter(path, tmp_path):
    text = for_the_rig(path)
    try:
        tables = tomllib.loads(imported(path.name, text, "eth0", "eth1"))
    except CommandError as error:
        if path in OWN:
            raise
        pytest.xfail(" ".join(error.__notes__))
    connections, inside = generated(text, random.Random(1))
    (tmp_path / "rules").write_text(text)
    with Rig(1, start=False) as rig:
        router = rig.head
        for family in (4, 6):
            for link, nic, host in ((0, "eth0", 1), (1, "eth1", 2)):
                router.run(
                    f"ip neigh add {address(link, host, family)} lladdr {mac(link, host)} dev {nic}"
                )
            router.run(f"ip route add default via {address(1, 2, family)}")
        for each in inside:
            router.run(f"ip route add {each} via {address(0, 1, 6 if ':' in each else 4)}")
        router.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        router.run(f"{'iptables-restore <' if iptables.is_it(text) else 'nft -f'} {tmp_path}/rules")
        began, theirs = outcomes(rig, connections)
        router.run(
            "nft flush ruleset && sysctl -w net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0"
        )
        router.start()
        pms = [
            (name, pm["type"], pm.get("config") or "\n".join(pm.get("rules", ())))
            for name, pm in tables["pm"].items()
        ]
        given = (sets.named(e, lists.of_entries(own)) for e, own in tables.get("set", {}).items())
        generation = rig.design(pms)
        fpr = replace(generation.fpr, sets=tuple(given))
        rig.activate(rig.prepare(replace(generation, fpr=fpr, by_admin=True)))
        passed, ours = outcomes(rig, connections)
    said = imported(path.name, text, "eth0", "eth1")

    forwards = tables["pm"].get("nat", {}).get("config", "")

    def is_said_to_differ(n, may_pass):
        each = connections[n]
        is_direct = each.is_inbound and ":" not in each.source and each.destination != OUTSIDE
        if (
            is_direct
            and n in theirs
            and theirs[n][1:] != (each.destination, each.protocol == "ping" or each.port)
        ):
            return "names no address" in said
        if is_direct and "directly" in said and f" {each.destination}" in forwards:
            return re.search(rf"FORWARD {each.protocol} .*\b({each.port}\b|-)", forwards)
        is_hidden = is_direct and "only the NAT's forwards" in said
        return not may_pass and (is_hidden or ("IPv6, so" in said and ":" in each.source))

    differing = {n for n in range(COUNT) if ours.get(n) != theirs.get(n)} | passed - began
    assert [
        (connections[n], ours.get(n), theirs.get(n))
        for n in differing
        if not is_said_to_differ(n, n in passed - began)
    ] == [], said
    assert 0 < len(ours) < COUNT
