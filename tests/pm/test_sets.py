"""The look-up in a set, in the kernel and the interpreter, against a search of its entries."""

import random
from ipaddress import IPv4Address, IPv6Address

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import ARP, Ether

from flowsig.fpr import sets
from flowsig.pattern import lists
from flowsig.pm.module import PmError
from tests.pm.engines import both

PADDING = "".join(f"deny tcp dst port {port}, " for port in range(60000, 60013))


def named(name, text):
    return sets.named(name, lists.read_list(text))


def frame(destination, port=7, source=None):
    header = IPv6(src=source or "fd00::1") if ":" in destination else IP(src=source or "10.0.0.1")
    header.dst = destination
    return bytes(Ether(src="2:0:0:0:0:1", dst="2:0:0:0:0:2") / header / UDP(sport=9, dport=port))


def passes(box, sent, port=0):
    return bool(box.push(sent.ljust(62, b"\0"), port))


@pytest.mark.parametrize(("count", "padding"), [(1, ""), (40, PADDING), (3000, "")])
def test_the_edges_of_entries(count, padding):
    chance, ranges = random.Random(count), []
    for kind, bits in ((IPv4Address, 32), (IPv6Address, 128)):
        # Some lie close together, so that IPv6 addresses differ only in their low halves.
        starts = [chance.getrandbits(chance.choice([bits - 1, 20])) + 2 for _ in range(count)]
        ranges += [(kind(each), kind(each + chance.choice([0, 1, 9]))) for each in starts]
        ranges.append((kind(2**bits - 3), kind(2**bits - 1)))
    made = named("bad", "\n".join(f"{low}-{high}" for low, high in ranges))
    holes = [low for low, _ in chance.sample(ranges, 3)]
    made = sets.edited(made, lists.of_entries([*map(str, holes)]), False)
    assert bool(made.digest) == (count == 3000)
    tried = [IPv4Address(1), IPv6Address(1), *holes]
    for low, high in [*chance.sample(ranges, min(len(ranges), 20)), ranges[count], ranges[-1]]:
        tried += [low - 1, low, high, *([high + 1] if int(high) % 2**32 < 2**32 - 1 else [])]
    with both("Firewall", f"{padding}deny dst @bad, allow all", sets=[made]) as box:
        for each in tried:
            is_in = any(type(each) is type(low) and low <= each <= high for low, high in ranges)
            assert passes(box, frame(str(each))) != (is_in and each not in holes), each


@pytest.mark.parametrize("padding", ["", PADDING])
def test_ports_replies_and_other_frames(padding):
    given = [named("web", "80, 8000-8080"), named("Us", "0.0.0.0/0"), named("none", "")]
    rules = (
        f"{padding}deny dst @none, deny udp dst port @web and src @Us, deny not src @Us, allow all"
    )
    with both("Firewall", rules, sets=given) as box:
        allowed = [
            port for port in (79, 80, 81, 8000, 8080, 8081) if passes(box, frame("1.1.1.1", port))
        ]
        assert allowed == [79, 81, 8081]
        assert passes(box, frame("1.1.1.1", 80), 1), "a reply's source port is looked up"
        assert not passes(box, frame("fd00::2"))
        assert not passes(box, bytes(Ether(src="2:0:0:0:0:1", dst="2:0:0:0:0:2", type=0x88B5)))
        assert passes(
            box,
            bytes(
                Ether(src="2:0:0:0:0:1", dst="2:0:0:0:0:2")
                / ARP(psrc="1.1.1.1", hwsrc="2:0:0:0:0:1")
            ),
        )


def test_other_pms_take_sets():
    given = [named("Bad", "192.0.2.0/24")]
    with both("Mirror", "dst @Bad", sets=given) as box:
        for each in ("192.0.2.1", "192.0.3.1"):
            passes(box, frame(each))
        assert box.counters["copied"] == 1
    with both("PolicyEnforcer", "deny dst @Bad, allow all", sets=given) as box:
        assert [passes(box, frame(each)) for each in ("192.0.2.1", "192.0.3.1")] == [False, True]
    with both("IDS", 'ONLY dst @Bad, drop x "evil"', sets=given) as box:
        sent = (Ether(frame(each)) / b"evil" for each in ("192.0.2.1", "192.0.3.1"))
        for each, is_passed in zip(sent, (False, True), strict=True):
            del each[IP].len, each[IP].chksum, each[UDP].len, each[UDP].chksum
            assert passes(box, bytes(each)) == is_passed


def test_a_missing_set_is_refused():
    with pytest.raises(PmError, match="no set 'bda'; did you mean 'bad'"):
        both("Firewall", "dst @bda", sets=[named("bad", "::1")]).__enter__()


def test_a_stateful_list_with_a_hundred_sets():
    given = [named(f"s{n}", f"192.0.2.{n}") for n in range(100)]
    rules = "".join(f"deny dst @s{n} and udp dst port {n + 1}, " for n in range(100))
    with both("Firewall", f"{rules}allow udp", sets=given) as box:
        sent = ((50, 51), (50, 52), (99, 100), (100, 100))
        assert [passes(box, frame(f"192.0.2.{n}", port)) for n, port in sent] == [False, True] * 2
