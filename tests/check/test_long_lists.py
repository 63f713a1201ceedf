"""Long lists of rules, of which a proof reads only those that bear on it."""

import random

import pytest

from bench.checking import command_file
from flowsig import pattern
from flowsig.check import run
from flowsig.check.findings import Budget, Check, Demand, Expectation, Verdict
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import Network
from flowsig.lang.offline import survey
from flowsig.pattern import rules
from flowsig.symbolic.first_match import RuleLists


@pytest.fixture
def service(tmp_path):
    def make(lines, *ahead):
        (listed := tmp_path / "wall.rules").write_text("\n".join(lines))
        (file := tmp_path / "wall.svc").write_text(command_file([*ahead, ("Firewall", listed)]))
        return Service(survey(file).fprs[0])

    return make


def some_pattern(chance, count):
    """Few values, so that rules overlap."""
    port, net = chance.randrange(20, 28), chance.randrange(8)
    parts = [
        f"src net 11.0.{net}.0/{chance.choice([22, 24, 24])}",
        f"dst host 12.0.0.{chance.randrange(8)}",
        chance.choice([f"tcp dst port {port}", f"udp dst port {port}-{port + 2}"]),
        chance.choice([f"src port {port}", "ip ttl > 99", f"not dst host 12.0.0.{net}"]),
    ]
    return " and ".join(chance.sample(parts, count))


def some_list(chance, count=300):
    verdicts = chance.choice(
        [["allow", "deny"], ["allow", *20 * ["deny"]], ["deny", *20 * ["allow"]]]
    )
    lines = [f"{chance.choice(verdicts)} {some_pattern(chance, 3)}" for _ in range(count)]
    return [*lines, f"{chance.choice(verdicts)} tcp", chance.choice(["allow all", "deny all"])]


def hosts(count):
    return [f"deny src host 11.0.{at >> 8}.{at & 255}" for at in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_leaving_rules_out_changes_no_verdict(service, monkeypatch, seed):
    chance = random.Random(seed)
    network = network_of([service(some_list(chance))])
    texts = [some_pattern(chance, chance.choice([2, 3, 4])) for _ in range(6)]
    texts.append(f"({texts[0]}) or ({texts[1]})")
    asked = [Expectation(each, text) for text in texts for each in (Demand.ALLOW, Demand.DENY)]

    def verdicts():
        return [each.verdict for each in run.ask(network, asked, {Check.EXPECT}, Budget())]

    quick = verdicts()
    monkeypatch.setattr(Network, "has_long_list", False)
    monkeypatch.setattr(RuleLists, "_deciding", lambda _, search, entries, guard: entries)
    assert quick == verdicts() and set(quick) == {Verdict.HOLDS, Verdict.VIOLATED}


def test_a_proof_costs_less_than_reading_each_rule_for_each_kind_of_packet(service):
    network = network_of([service([*hosts(5000), "deny tcp dst port 23", "allow all"])])
    asked = [
        Expectation(Demand.DENY, "tcp dst port 23"),
        Expectation(Demand.DENY, "src host 11.0.7.7"),
        Expectation(Demand.DENY, "src net 11.0.19.0/24"),
        Expectation(Demand.KEEP, "all", fields=("src",)),
        Expectation(Demand.KEEP, "all", fields=("ttl",)),
    ]
    found = run.ask(network, asked, {Check.EXPECT}, Budget(steps=150_000))
    assert [each.verdict for each in found] == ["holds", "holds", "violated", "holds", "violated"]


def test_the_state_that_another_packet_of_the_flow_leaves_still_counts(service):
    network = network_of([service([*hosts(300), "allow tcp syn"])])
    (found,) = run.ask(
        network, [Expectation(Demand.DENY, "tcp and not syn")], {Check.EXPECT}, Budget()
    )
    assert found.verdict is not Verdict.HOLDS


ADD_DSCP = "Click", "FromDevice(in) -> CheckIPHeader(14) -> SetIPDSCP(4) -> ToDevice(out)"


@pytest.mark.parametrize(
    ("edit", "ahead"),
    [
        (lambda lines: ["deny src host 9.9.9.9", *lines], []),
        (lambda lines: [*lines[:99], "deny udp dst port 7", *lines[100:]], []),
        (lambda lines: [lines[1], lines[0], *lines[2:]], []),
        (lambda lines: ["deny ip dscp 4 and tcp dst port 7", *lines], [ADD_DSCP]),
        (lambda lines: ["deny src host 100.64.0.1", *lines], [("NAT", "ADDRESS 100.64.0.1")]),
    ],
)
def test_an_update_reads_the_same_from_the_changed_rules_alone(service, monkeypatch, edit, ahead):
    lines = ["allow dst host 12.0.0.1", "deny ip ttl 77 and tcp", *hosts(300), "allow all"]
    before, after = network_of([service(lines, *ahead)]), service(edit(lines), *ahead)

    def changes():
        found = run.examine([after], {Check.UPDATE}, before=before)
        return [(e.verdict, e.summary.partition(": ")[0], bool(e.traces)) for e in found]

    quick = changes()
    monkeypatch.setattr(Network, "has_long_list", False)
    assert quick == changes() and quick[0][0] is Verdict.NOTE


def test_rules_that_were_read_before_are_still_joined_to_what_follows_them(monkeypatch):
    known = ["deny tcp", "allow udp", "port 80", "deny src host 1.2.3.4"]
    others = [
        "and port 22",
        "deny",
        "deny (",
        ")",
        "",
        "allow tcp or",
        "inbound",
        "not",
        "deny all",
    ]
    chance = random.Random(0)
    texts = ["\n".join(chance.choices(3 * known + others, k=5)) for _ in range(500)]
    monkeypatch.setattr(rules, "_known", {})
    cold = [list(rules._split(each)) for each in texts]
    for each in known:
        pattern.parse_rules.__wrapped__(each)
    assert len(rules._known) == len(known)
    assert [list(rules._split(each)) for each in texts] == cold
