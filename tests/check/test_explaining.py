"""A trace names the rule, route or element that decided, with its line."""

import pytest

from flowsig.check.model.from_click import network_of_configurations
from flowsig.check.model.outcomes import Fate
from tests.check.routes import Sender, design

DNS = "udp 9.0.0.1:999 > 8.0.0.1:53"


@pytest.mark.parametrize(
    ("kind", "config", "packet", "line", "text"),
    [
        ("Firewall", "STATEFUL\nallow tcp\nallow udp", DNS, 3, "allow udp"),
        ("PolicyEnforcer", "# a, b\nDEFAULT allow, deny tcp\n\nmark 5  udp", DNS, 4, "mark 5 udp"),
        ("PolicyEnforcer", "deny tcp", DNS, 1, "deny all (the default)"),
        ("Router", "default drop\n8.0.0.0/8\n8.0.0.0/24 drop", DNS, 3, "8.0.0.0/24 drop"),
        ("Router", "default drop\nfd00:19::/64\nfd00::/16", "ip6", 2, "fd00:19::/64"),
        ("TupleFilter", "tcp 8.0.0.1 53\nudp 8.0.0.1 53", DNS, 2, "udp 8.0.0.1 53"),
        ("Lookup", "KEY dport\n80 0\n53 drop", DNS, 3, "53 drop"),
        ("SignatureMatcher", "allow 7.0.0.0/8 any\ndrop any any", DNS, 2, "drop any any"),
        ("L7Classifier", 'a "^a"\nb "^b" drop', f"{DNS} payload 62", 2, "b: drop"),
        ("IDS", 'alert a "a"\ndrop b "b"', f"{DNS} payload 62", 2, 'drop b "b"'),
        ("Mirror", "udp", DNS, 1, "copy udp"),
    ],
)
def test_a_pm_names_its_rule(kind, config, packet, line, text):
    sender = Sender.of(design([("pm", kind, config)]), origins={("config", "pm"): ("f", 1)})
    (decision,) = sender.way("a-in", packet).steps[1].decisions
    assert decision[:3] == ("", text, ("f", line))


ROUTER = """in :: FromDevice(eth0) -> kinds :: Classifier(12/0806,
    /* IPv4, */ 12/0800);
kinds [0] -> [1] arp :: ARPQuerier(10.0.0.1, 02:00:00:00:00:07) -> out :: ToDevice(eth1);
kinds [1] -> Strip(14) -> check :: CheckIPHeader -> wall :: IPFilter(
    deny dst port 22, deny dst port 23,
    deny src 7.0.0.0/8, deny udp port 69,
    allow all)
  -> routes :: RadixIPLookup(0.0.0.0/0 10.0.0.2 0,
    8.0.0.0/8 10.0.0.3 0) -> arp;
"""


def decisions(way):
    return [(each.origin.line, each.owner, each.text) for each in way.steps[0].decisions]


def test_a_click_configuration_names_each_element_and_its_neighbours_answer():
    way = Sender(network_of_configurations([("f", ROUTER)])).way("eth0", DNS)
    assert way.end.fate is Fate.DELIVERED
    assert decisions(way) == [
        (1, "in :: FromDevice", ""),
        (1, "kinds :: Classifier", ""),
        (2, "kinds :: Classifier", "12/0800"),
        (4, "Strip@5 :: Strip", ""),
        (4, "check :: CheckIPHeader", ""),
        (4, "wall :: IPFilter", ""),
        (7, "wall :: IPFilter", "allow all"),
        (8, "routes :: RadixIPLookup", ""),
        (9, "routes :: RadixIPLookup", "8.0.0.0/8 10.0.0.3 0"),
        (3, "arp :: ARPQuerier", ""),
        (3, "out :: ToDevice", ""),
    ]


@pytest.mark.parametrize(("source", "rule"), [("7.0.0.1", "deny src"), ("6.0.0.1", "allow all")])
def test_a_packet_without_ports_names_the_right_rule(source, rule):
    sender = Sender(network_of_configurations([("f", ROUTER)]))
    assert decisions(sender.way("eth0", f"proto 99 {source} > 8.0.0.1"))[6][2].startswith(rule)
