"""Random sets of services on one host that forwards: the kernel bears out `why` and `flowcheck`."""

import itertools
from collections import Counter
from ipaddress import ip_address
from random import Random

import pytest
from msgspec.structs import replace

from flowsig.check import run, why
from flowsig.check.findings import Check, Verdict
from flowsig.check.model.from_fpr import Service
from flowsig.check.packets import build
from flowsig.check.packets.fields import values_of
from flowsig.check.packets.samples import matches
from flowsig.check.packets.text import describe, parse_packet
from flowsig.fpr.counters import is_of_platform
from flowsig.fpr.share import share_of
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Action, ActionKind, Demand, Direction, Expected
from flowsig.nslp.platform_api import Prepare
from flowsig.pattern import parse
from tests.check.kernel import data_plane
from tests.flowstream.rig import address, in_a_row, with_fpro

LAN, WAN = "eth0", "eth1"
TAPS = {LAN: "a-in", WAN: "a-out"}
FAR = {LAN: WAN, WAN: LAN}
NETS = {LAN: ("198.18.0.0/24", "fd00:18::/64"), WAN: ("198.19.0.0/24", "fd00:19::/64")}
HOSTS = {
    LAN: {4: ("198.18.0.2", "198.18.0.80"), 6: ("fd00:18::2",)},
    WAN: {4: ("198.19.0.2", "198.19.0.80"), 6: ("fd00:19::2",)},
}
VIRTUAL = {LAN: "203.0.113.10", WAN: "203.0.113.11"}
PORTS = (23, 80, 8080)
CLAIMABLE = 0xCB0071
"""The first three bytes of the addresses that PMs claim."""
OWN = {int(ip_address(address(*end, family))) for end in ((0, 2), (1, 1)) for family in (4, 6)}
"""The host sends ICMP errors of its own from these."""
PACKETS = 40


class Host:
    """The services that the platform has admitted, of those that the seed has drawn."""

    def __init__(self, plane, seed):
        self.plane, self.random, self.standing = plane, Random(seed), {}
        self._ports = itertools.count(20000)
        for number in range(10):
            generation = self._design(f"s{number}", is_wide=number == seed % 3)
            share = share_of(generation, 0, rewriters=catalogue.rewriter)
            if len(self.standing) < 4 and plane.rig.head.ask(Prepare(share, activate=True)).ok:
                self.standing[generation.key.service] = generation
        self.services = [Service(each.fpr, name, "t") for name, each in self.standing.items()]

    def __str__(self):
        fpros = {name: each.fpr.fpros[0] for name, each in self.standing.items()}
        return "\n".join(
            f"{name} from {each.interfaces[0].nic}: {[pm.config for pm in each.pms]} "
            f"{[a.pattern or a.address for a in each.actions if a.kind != 'forward']}"
            for name, each in fpros.items()
        )

    def _flows(self, side):
        choice = self.random.choice
        ends = choice(
            (f"src net {choice(NETS[side])}", f"dst host {HOSTS[FAR[side]][4][1]}", "ip4")
        )
        kind = choice(("tcp", "udp", f"tcp dst port {choice(PORTS)}", f"dst port {choice(PORTS)}"))
        return choice((ends, kind, f"{kind} and {ends}"))

    def _design(self, name, is_wide):
        random, side = self.random, self.random.choice((LAN, WAN))
        only, pms, server = None if is_wide else self._flows(side), [], HOSTS[FAR[side]][4][1]
        rules = [f"{random.choice(('allow', 'deny'))} {self._flows(side)}" for _ in range(2)]
        state = f"STATEFUL {random.choice(('true', 'false'))}"
        pms.append(
            ("wall", "Firewall", "\n".join([state, *rules, *["allow all"] * random.randint(0, 1)]))
        )
        actions, kind = [], random.choice(("", "", "", "balancer", "redirect", "nat"))
        if kind == "balancer":
            only = only and f"tcp dst port 80 and dst host {VIRTUAL[side]}"
            pool = f"BACKENDS {server}:8080, POOL {NETS[FAR[side]][0]}, CAPACITY 1024"
            pms[random.randint(0, 1) :] = [
                ("lb", "LoadBalancer", f"{VIRTUAL[side]}, PORT 80, {pool}")
            ]
        elif kind == "redirect":
            # With a new port too, flows from one port would collide, and a check sees only one.
            actions.append(Action("to", ActionKind.REDIRECT, "a-in", address=server))
        elif kind == "nat":
            pms.append(("nat", "NAT", f"203.0.113.{100 + int(name[1:])}, PORTS 61000-63000"))
        link, host = (1, 2) if side == LAN else (0, 1)
        actions += (
            Action(f"hop{family}", ActionKind.FORWARD, "a-out", address=address(link, host, family))
            for family in (4, 6)
        )
        generation = self.plane.rig.design(only=only, service=name, actions=actions)
        ingress, egress = generation.fpr.fpros[0].interfaces[:: 1 if side == LAN else -1]
        ingress = replace(ingress, name="a-in", direction=Direction.INGRESS)
        egress = replace(egress, name="a-out", direction=Direction.EGRESS)
        modules, connections = in_a_row(ingress, pms, egress)
        changes = {"interfaces": (ingress, egress), "pms": modules, "connections": connections}
        generation = with_fpro(generation, 0, **changes)
        # The rules themselves make expectations that often hold, unless another service intrudes.
        stated = (Expected(Demand(each.split()[0]), each.split(None, 1)[1]) for each in rules)
        return replace(generation, fpr=replace(generation.fpr, expectations=tuple(stated)))

    def packet(self, side):
        """The first of a new flow. Some look like replies, by their source port."""
        choice, new = self.random.choice, next(self._ports)
        family = choice((4, 4, 4, 6))
        source, target = choice(HOSTS[side][family]), choice(HOSTS[FAR[side]][family])
        if family == 4 and self.random.random() < 0.15:
            target = VIRTUAL[side]
        ports = choice(((new, choice(PORTS)),) * 3 + ((choice(PORTS), new),))
        ends = f"[{source}]:{ports[0]} > [{target}]:{ports[1]}"
        ping = f"icmp {source} > {target} icmp-id {new}"
        return choice((f"tcp {ends} syn", f"tcp {ends} syn", f"udp {ends}", f"udp {ends}", ping))

    def send(self, side, frame):
        """The services that counted it, and what came out on each NIC."""
        before = self._counts()
        heard = self.plane.send(TAPS[side], frame, 0)
        takers = {name for name, counts in self._counts().items() if counts != before[name]}
        nics = {tap: nic for nic, tap in TAPS.items()}
        return takers, [
            (nics[tap], each) for tap, each in heard if values_of(each)["src"] not in OWN
        ]

    def _counts(self):
        def own(generation):
            counted = self.plane.rig.head.counters(generation)
            return [count for name, count in counted.items() if not is_of_platform(name)]

        return {name: own(each) for name, each in self.standing.items()}

    def remove(self):
        for each in self.standing.values():
            self.plane.rig.remove(each)


def flow(frame):
    """But for the port or identifier that a NAT draws."""
    values = values_of(frame)
    is_translated = values["src"] >> 8 == CLAIMABLE and values["src"] & 0xFF >= 100
    names = ("src", "dst", "proto", "dport", "ttl", *("sport",) * (not is_translated))
    return [values.get(name) for name in names]


def check_why(host, tally):
    for _ in range(PACKETS):
        asked, side = host.random.choice(host.services), host.random.choice((LAN, WAN))
        (interface,) = (each.name for each in asked.fpr.fpros[0].interfaces if each.nic == side)
        beside, text = [each for each in host.services if each is not asked], host.packet(side)
        (answer,) = why.explain(asked.fpr, text, interface, beside, "t")
        frame, told = parse_packet(text), f"{asked.name}, {side}: {text}: {answer.summary}\n{host}"
        assert answer.outcome is not why.Outcome.UNKNOWN, told
        tally[answer.outcome] += 1
        tally["by another"] += bool(answer.taken_by)
        for trace in answer.traces:
            takers, heard = host.send(trace.edge.nic, frame)
            (way,) = trace.paths
            if not trace.is_taken:
                # The host forwards it, unless a PM has claimed its address.
                is_claimable = values_of(frame)["dst"] >> 8 == CLAIMABLE
                assert not takers and len(heard) in ((0, 1) if is_claimable else (1,)), told
                assert not (heard and way.end.cause), told
                tally["forwarded"] += len(heard)
                break
            assert takers == {trace.edge.service or asked.name}, told
            wanted = [(way.end.edge.nic, flow(way.frame))] if way.end.edge else []
            assert [(nic, flow(each)) for nic, each in heard] == wanted, told
            frame = heard and build.answer(heard[0][1])


def check_flowcheck(host, tally):
    findings = run.examine(host.services, {Check.EXPECT})
    for finding in (each for each in findings if each.verdict is Verdict.VIOLATED):
        told = f"{finding.service}: {finding.summary}\n{host}"
        for trace in finding.traces:
            takers, heard = host.send(trace.edge.nic, trace.frame)
            assert (trace.edge.service in takers) == trace.is_taken, told
            assert not trace.is_taken or len(heard) == len(trace.delivered()), told
        tally["violated"] += 1
    for finding in (each for each in findings if each.verdict is Verdict.HOLDS):
        (edge,), wanted = finding.scope, parse(finding.stated.pattern)
        told = f"{finding.service}: {finding.summary}\n{host}"
        for trace in finding.untaken:
            assert finding.service not in host.send(edge.nic, trace.frame)[0], told
        packets = (parse_packet(host.packet(edge.nic)) for _ in range(PACKETS))
        for frame in (each for each in packets if matches(wanted, each)):
            takers, heard = host.send(edge.nic, frame)
            is_within = matches(parse(edge.takes or "all"), frame)
            is_claimed = values_of(frame)["dst"] >> 8 == CLAIMABLE
            if finding.stated.demand is Demand.ALLOW:
                assert is_claimed or (takers and heard), f"{describe(frame)}: {told}"
            elif heard and not (is_claimed and takers - {finding.service}):
                assert finding.untaken and not is_within, f"{describe(frame)}: {told}"
            tally[f"{finding.stated.demand} held"] += 1


@pytest.fixture(scope="module")
def plane():
    with data_plane(1) as plane:
        head = plane.rig.head
        head.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        head.run("sysctl -w net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0")
        for net, family in zip(NETS[WAN], (4, 6), strict=True):
            head.run(f"ip route add {net} via {address(1, 2, family)}")
            head.run(f"ip route add default via {address(1, 2, family)} metric 2000")
        yield plane


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 80), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_the_kernel_contradicts_no_answer(plane, seeds):
    tally = Counter()
    for seed in seeds:
        # Each question is about flows that are new, so each gets the services afresh.
        for check in (check_why, check_flowcheck):
            host = Host(plane, seed)
            try:
                check(host, tally)
            finally:
                host.remove()
    print(dict(tally))
    kinds = ("gets-through", "dropped", "forwarded", "by another", "violated", "deny held")
    assert all(tally[each] >= 5 for each in (*kinds, "allow held")), tally
