from pathlib import Path
from random import Random

import pytest

from bench.boxes.rules import Rules
from flowsig.check.analysis import Analysis
from flowsig.check.findings import Budget, Check, Demand, Expectation, Verdict
from flowsig.check.model.from_click import network_of_configurations
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.packets import build
from flowsig.check.packets.fields import headers_of, values_of
from flowsig.check.packets.templates import ODD, PLAIN, fields_of
from flowsig.check.packets.text import describe
from flowsig.check.packets.witnesses import witnesses
from flowsig.check.properties import check
from flowsig.check.trace import Tracer
from tests.check.routes import design

EXAMPLES = Path(__file__).parents[2] / "examples"
NAT = ("nat", "NAT", "203.0.113.9, PORTS 61000-63000, PORT_LIMIT 50")
BALANCER = ("lb", "LoadBalancer", "203.0.113.10, PORT 80, BACKENDS 198.19.0.2:8080 198.19.0.3")
CHECKED = "FromDevice(eth0) -> CheckIPHeader(14) -> {} -> ToDevice(eth1)"


def wall(rules, name="wall"):
    return name, "Firewall", rules


def chain(*platforms, **options):
    return network_of([Service(design(*platforms, platforms=len(platforms), **options).fpr)])


def row(*texts):
    return network_of_configurations([(f"{at}.click", text) for at, text in enumerate(texts)])


def said(network, kind, **options):
    return [(each.verdict, each.summary) for each in check(network, checks=[kind], **options)]


def judged(network, demand, pattern, **more):
    (found,) = check(network, [Expectation(Demand(demand), pattern, **more)], [Check.EXPECT])
    return found


@pytest.mark.parametrize(
    ("rules", "demand", "pattern", "packet"),
    [
        ("allow tcp dst port 80", "allow", "tcp dst port 80", None),
        ("allow tcp dst port 80", "deny", "not tcp dst port 80", None),
        ("allow tcp dst port 80", "allow", "tcp dst port 80-81", "198.19.0.2:81 syn"),
        ("allow ip ttl 77", "deny", "udp", "ttl 77"),
        ("allow ip4 and ip len > 3000", "deny", "udp", "length 3001"),
        ("allow ip frag", "deny", "udp", "mf"),
        ("allow ip hl > 5", "deny", "tcp dst port 22", "198.19.0.2:22"),
        ("allow sctp dst port 9", "deny", "sctp", "198.19.0.2:9"),
        ("allow udp and udp[9] == 7", "deny", "udp", "udp"),
        ("STATEFUL, allow tcp opt syn", "allow", "tcp dst port 80", None),
        ("STATEFUL, allow ip dscp 46", "deny", "udp and ip dscp 0", "udp"),
    ],
)
def test_an_expectation_holds_or_has_its_packet(rules, demand, pattern, packet):
    found = judged(chain([wall(rules)], []), demand, pattern)
    assert found.verdict is (Verdict.VIOLATED if packet else Verdict.HOLDS), found.summary
    assert not packet or packet in describe(found.traces[-1].frame)


def test_what_a_filter_leaves_is_not_allowed():
    network = chain([], only="dst net 198.19.0.0/25")
    assert judged(network, "allow", "dst net 198.19.0.0/26").verdict is Verdict.HOLDS
    assert "is not taken" in judged(network, "allow", "dst net 198.19.0.0/24").summary


def test_a_pattern_that_no_checked_packet_matches_does_not_hold():
    assert judged(chain([]), "deny", "ip4 and icmp type unreachable").verdict is Verdict.UNKNOWN


def test_a_rule_behind_a_nat_sees_the_new_address():
    network = chain([NAT, wall("deny src net 198.18.0.0/24, allow all")])
    assert judged(network, "deny", "src net 198.18.0.0/24").verdict is Verdict.VIOLATED
    (verdict, summary), _ = said(network, Check.RULES)
    assert verdict is Verdict.NOTE
    assert summary.startswith("rule 1 of PM wall on a (deny src net 198.18.0.0/24) matches none")


@pytest.mark.parametrize(
    "pms",
    [
        [wall("STATEFUL, CONNECTIONS 4096, allow all"), BALANCER, NAT],
        [NAT, wall("STATEFUL, allow tcp opt syn"), ("more", "NAT", "203.0.113.64/30")],
    ],
)
def test_connections_are_proved_through_hashed_state(pms):
    assert [each for each, _ in said(chain(pms, []), Check.TCP)] == [Verdict.HOLDS]


def test_held_packets_do_not_double_the_work_at_each_shaper():
    shapers = [(f"slow{number}", "Shaper", "10Mbps") for number in range(8)]
    found = said(chain([*shapers, NAT]), Check.TCP, budget=Budget(steps=100_000))
    assert [each for each, _ in found] == [Verdict.HOLDS]


def test_a_stateless_rule_for_syns_breaks_tcp():
    ((verdict, summary),) = said(chain([wall("STATEFUL false, allow tcp opt syn")]), Check.TCP)
    assert verdict is Verdict.VIOLATED
    assert summary.endswith("the ACK is dropped by PM wall on a")


def test_checksums_are_followed_through_changes():
    changes = [CHECKED.format(each) for each in ("DecIPTTL", "SetIPDSCP(9)", "DecIPTTL", "Null")]
    assert judged(row(*changes), "allow", "ip4").verdict is Verdict.HOLDS
    careless = row(CHECKED.format("StoreData(15, \\<10>)"), changes[-1])
    assert "malformed" in judged(careless, "allow", "ip4").summary


def test_fields_that_stay_are_told_from_those_that_change():
    network = chain([NAT])
    ((_, summary),) = said(network, Check.FIELDS)
    assert summary.endswith("can change: src, sport, icmp-id, ttl")
    assert judged(network, "keep", "all", fields=("dst", "seq")).verdict is Verdict.HOLDS
    assert judged(network, "keep", "tcp", fields=("sport",)).verdict is Verdict.VIOLATED


def test_reach_names_the_ranges():
    network = chain(
        [wall("STATEFUL false, allow tcp dst port 80 or tcp dst port 8000-8080")],
        only="dst net 10.0.0.0/8",
    )
    ((_, summary),) = said(network, Check.REACH)
    assert summary == "a-in on a reaches a-out on a: IPv4 tcp (dst 10.0.0.0/8; dport 80 8000-8080)"


def test_a_loop_between_elements():
    looping = "FromDevice(eth0) -> MarkIPHeader(14) -> c :: IPClassifier(udp dst port 7, -);"
    (found,) = check(
        row(f"{looping} c[0] -> Counter -> c; c[1] -> ToDevice(eth1)"), (), [Check.LOOPS]
    )
    assert (found.verdict, values_of(found.traces[0].frame)["dport"]) == (Verdict.VIOLATED, 7)


@pytest.mark.parametrize("switch", ["RoundRobinSwitch", "RandomSwitch"])
def test_what_takes_turns_is_not_judged_by_its_first_turn(switch):
    network = row(f"FromDevice(eth0) -> s :: {switch}; s[0] -> ToDevice(eth1); s[1] -> Discard")
    assert judged(network, "allow", "udp").verdict is Verdict.VIOLATED
    assert judged(network, "deny", "udp").verdict is Verdict.VIOLATED


@pytest.mark.parametrize("count", [2, 40, 400])
def test_rules_that_earlier_ones_hide(count):
    halves = ["deny src net 192.0.2.0/25", "deny src net 192.0.2.128/25"]
    hidden, rare = (
        "allow src net 192.0.2.0/24 and tcp",
        ["allow icmp type unreachable", "allow ip frag"],
    )
    rules = [
        halves[0],
        *Rules(count).lines(),
        halves[1],
        hidden,
        *rare,
        "allow src net 192.0.2.0/23",
    ]
    ((verdict, summary),) = said(chain([wall("\n".join(rules))]), Check.RULES)
    assert verdict is Verdict.VIOLATED
    assert summary.startswith(
        f"rule {rules.index(hidden) + 1} of PM wall on a ({hidden}) can never"
    )


def test_a_long_list_is_read_in_its_order():
    rules = [f"{'allow' if port % 3 else 'deny'} tcp dst port <= {port}" for port in range(1, 200)]
    network = chain([wall("\n".join(rules))])
    assert judged(network, "deny", "tcp dst port 99 or tcp dst port > 199").verdict is Verdict.HOLDS
    assert judged(network, "allow", "tcp dst port 100-101").verdict is Verdict.HOLDS
    assert (
        values_of(judged(network, "allow", "tcp dst port 100-103").traces[0].frame)["dport"] == 102
    )


@pytest.mark.parametrize("count", [1, 400])
def test_the_longest_prefix_wins(count):
    holes = [f"8.{number >> 4}.{number & 15}.128/25 drop" for number in range(count)]
    network = chain([("router", "Router", "\n".join(["default", "8.0.0.192/26", *holes]))])
    assert judged(network, "allow", "dst 9.9.9.9 or dst net 8.0.0.192/26").verdict is Verdict.HOLDS
    assert judged(network, "deny", "dst net 8.0.0.128/26").verdict is Verdict.HOLDS
    assert "8.0.0.130" in describe(judged(network, "allow", "dst net 8.0.0.0/24").traces[0].frame)


def test_a_port_at_either_end_is_named():
    old, new = (chain([wall(each)]) for each in ("tcp port 23", "tcp port 23, tcp port 8080"))
    ((_, summary),) = said(new, Check.UPDATE, before=old)
    assert "no longer get through: IPv4 tcp (sport 8080 or dport 8080), IPv6" in summary


def test_an_update_is_told_by_what_it_changes():
    old, new = (chain([wall(f"allow tcp dst port {each}"), NAT]) for each in ("80-81", "81-82"))
    summaries = [each for _, each in said(new, Check.UPDATE, before=old)]
    assert [
        (each.split(": ")[0], each.count("dport 82"), each.count("dport 80")) for each in summaries
    ] == [
        ("from a-in on a, these now get through", 2, 0),
        ("from a-in on a, these no longer get through", 0, 2),
    ]
    same = chain([wall("allow tcp dst port 81, allow tcp dst port 80"), NAT])
    assert [each for each, _ in said(same, Check.UPDATE, before=old)] == [Verdict.HOLDS]


@pytest.mark.parametrize(
    ("theirs", "pms", "leak"),
    [
        ("src net 10.2.0.0/16", [], None),
        ("src net 10.1.2.0/24", [], "both take some packets"),
        ("src net 203.0.113.0/24", [NAT], "of other are taken by service 1 of one"),
    ],
)
def test_tenants(theirs, pms, leak):
    one, other = design(pms, only="src net 10.1.0.0/16"), design([], only=theirs)
    network = network_of([Service(one.fpr, "1", "one"), Service(other.fpr, "2", "other")])
    verdicts, summaries = zip(*said(network, Check.ISOLATION), strict=True)
    assert set(verdicts) == {Verdict.VIOLATED if leak else Verdict.HOLDS}
    assert any((leak or "") in each for each in summaries)


@pytest.mark.parametrize(
    ("budget", "cause"), [(Budget(steps=300), "300 steps"), (Budget(nodes=900), "900 nodes")]
)
def test_past_the_budget_nothing_holds(budget, cause):
    found = check(chain([NAT, wall("allow udp")]), budget=budget)
    assert {each.verdict for each in found} == {Verdict.UNKNOWN}
    assert all(each.summary.endswith(f"more than the budget of {cause}") for each in found)


def read(frame):
    return values_of(frame) | {"proto": headers_of(frame).protocol}


NETWORKS = {
    "catalogue": lambda: chain(
        [wall("STATEFUL, deny udp dst port < 99, allow all"), BALANCER], [NAT]
    ),
    **{
        path.name: lambda path=path: row(path.read_text())
        for path in (EXAMPLES / "pms" / "guard.click", *sorted(EXAMPLES.glob("flowcheck/*.click")))
    },
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_interpreter_does_what_was_predicted_for_each_set(name):
    analysis, chance, compared = Analysis(NETWORKS[name](), Budget()), Random(name), 0
    edge, algebra = analysis.network.ingresses[0], analysis.algebra
    for template in map(analysis.template, (*PLAIN, *chance.sample(ODD[:16], 3))):
        arrivals = [
            each for each in analysis.explored(edge, template).arrivals if each.guard.satisfiable()
        ]
        for aimed in arrivals:
            for (frame,) in witnesses([template], aimed.guard, 2):
                sent = read(frame)
                known = {name: sent[name] for name in template.fields}
                this = algebra.all_equal(template.fields.values(), known.values(), by_chance=True)
                for way in Tracer().send(edge, build.with_checksums(frame)).paths:
                    fitting = []
                    for each in (each for each in arrivals if each.end == way.end):
                        where, seen = (
                            each.guard & this,
                            read(way.frame) if way.end.edge else {},
                        )
                        for field, value in fields_of(analysis.machine, each.packets).items():
                            where &= algebra.equal(value, seen.get(field, value))
                        fitting.append(where.satisfiable())
                    assert any(fitting), f"{describe(frame)} {way.end}"
                    compared += 1
    assert compared >= 16


def test_the_ports_of_every_protocol_are_compared():
    plain = row(CHECKED.format("Null"))
    stored = row(CHECKED.format("IPFilter(allow sctp) -> StoreData(36, \\<0009>)"))
    assert judged(plain, "keep", "sctp", fields=("sport", "dport")).verdict is Verdict.HOLDS
    assert judged(stored, "keep", "sctp", fields=("sport",)).verdict is Verdict.HOLDS
    assert judged(stored, "keep", "sctp", fields=("dport",)).verdict is Verdict.VIOLATED
    before = row(CHECKED.format("IPFilter(allow sctp)"))
    ((_, summary),) = said(stored, Check.UPDATE, before=before)
    assert "these leave with another dport" in summary


def test_a_configuration_that_stands_twice_is_two_boxes():
    cutting = "FromDevice(eth0) -> Truncate(40) -> ToDevice(eth1)"
    assert judged(row(cutting, cutting), "allow", "ip4 and tcp").verdict is Verdict.VIOLATED
    # Only a packet that takes output 0 in the first box, and 1 in the second, gets through.
    turns = """FromDevice(eth0) -> turn :: RoundRobinSwitch; out :: ToDevice(eth1);
        turn[0] -> Classifier(0/02) -> StoreData(0, \\<04>) -> out;
        turn[1] -> Classifier(0/04) -> StoreData(0, \\<06>) -> out"""
    assert judged(row(turns, turns), "deny", "udp").verdict is Verdict.VIOLATED


@pytest.mark.parametrize(("room", "verdict"), [(0, Verdict.VIOLATED), (1, Verdict.HOLDS)])
def test_a_queue_that_is_always_full_is_no_overload(room, verdict):
    network = row(f"FromDevice(eth0) -> Queue({room}) -> Shaper(10) -> ToDevice(eth1)")
    assert judged(network, "allow", "udp").verdict is verdict
