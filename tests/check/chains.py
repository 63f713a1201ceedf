"""Random services, expectations and packets, all from the same few addresses and ports."""

import itertools
from ipaddress import ip_address
from pathlib import Path
from random import Random

from flowsig.check.findings import Demand, Expectation
from flowsig.check.packets.samples import sample
from flowsig.check.packets.text import parse_packet
from flowsig.nslp.model import Action, ActionKind, Direction, Interface
from flowsig.pattern import parse
from tests.check.routes import design
from tests.flowstream.rig import address, with_fpro

EXAMPLES = Path(__file__).parents[2] / "examples/flowcheck"
CLAIMABLE, VIRTUAL = "203.0.113.0/24", "203.0.113.10"
SIDE_LINK = 9

_CLIENTS = {4: ("198.18.0.2", "198.18.7.9", "100.64.0.5"), 6: ("fd00:18::2", "fd00:77::1")}
_SERVERS = {4: ("198.19.0.2", "198.19.0.3", "8.8.8.8", VIRTUAL), 6: ("fd00:19::2", "fd00:19::3")}
_PORTS = (22, 53, 80, 443, 8080)
_TUNNELS_PORT = 4789
_SOURCES = ("src net 198.18.0.0/16", "src host 198.18.0.2", "src net fd00:18::/64", "ip4", "ip6")
_TARGETS = ("dst net 198.19.0.0/24", "dst host 198.19.0.2", "dst host 8.8.8.8", "dst fd00:19::2")
_ODDITIES = ("icmp", "tcp opt syn", "tcp opt ack", "ip dscp 46", "ip ttl > 62", "ip len > 60")


class Chain:
    """`by_chance` has the fields that its PMs fill with what they draw."""

    def __init__(self, seed, platforms):
        self.random = random = Random(seed)
        self.by_chance, self._numbers = set(), itertools.count(1)
        self._is_balanced = False
        self.pms = [[self._pm() for _ in range(random.randint(0, 3))] for _ in range(platforms)]
        self.filter = self.flows() if random.random() < 0.3 else None
        self.actions = list(self._actions("abc"[:platforms]))
        tail = "abc"[platforms - 1]
        links = {f"{tail}-out": platforms}
        if any(each.kind is ActionKind.REROUTE for each in self.actions):
            links[f"{tail}-side"] = SIDE_LINK
        hops = [
            Action(f"{name}{family}", ActionKind.FORWARD, name, address=address(link, 2, family))
            for name, link in links.items()
            for family in (4, 6)
        ]
        actions = self.actions + hops
        generation = design(*self.pms, platforms=platforms, only=self.filter, actions=actions)
        if len(links) > 1:
            side = Interface(f"{tail}-side", "eth2", Direction.EGRESS, address(SIDE_LINK, 1))
            interfaces = (*generation.fpr.fpros[-1].interfaces, side)
            generation = with_fpro(generation, platforms - 1, interfaces=interfaces)
        self.generation = generation
        self.prefixes = ("198.18.0.0/16", "fd00:18::/64") if random.random() < 0.2 else None
        self.origins = {("config", name): (name, 1) for each in self.pms for name, *_ in each}

    def __str__(self):
        return "\n".join(map(str, (self.filter, self.prefixes, *self.pms, *self.actions)))

    def flows(self):
        """A pattern that a filter can hold."""
        choice = self.random.choice
        ports = choice((f"dst port {choice(_PORTS)}", "dst port 50-500"))
        service = choice(("tcp", "udp", f"tcp {ports}", f"tcp {ports}", f"udp {ports}"))
        ends = choice((*_SOURCES, *_TARGETS))
        return choice((service, service, ends, f"{service} and {ends}"))

    def pattern(self):
        one, other = self.flows(), self.random.choice((self.flows(), *_ODDITIES))
        return self.random.choice((one, one, other, f"({one}) and not ({other})"))

    def expectations(self):
        for demand in (*Demand, Demand.DENY, Demand.ALLOW):
            fields = self.random.sample(("src", "dst", "sport", "dport", "dscp", "seq", "id"), 2)
            text = f"({self.pattern()}) and ({self.filter or 'all'})"
            if sample(parse(text + " and tcp opt syn" * (demand is Demand.CONNECT))):
                yield Expectation(demand, text, fields=tuple(fields) * (demand is Demand.KEEP))

    def packet(self):
        """The first of a new flow."""
        choice, number = self.random.choice, 20000 + next(self._numbers)
        family = choice((4, 4, 6))
        client, server = choice(_CLIENTS[family]), choice(_SERVERS[family])
        rest = f"ttl {choice((64, 64, 65, 40))} dscp {choice((0, 0, 46))}"
        rest += choice(("", "", f" payload {'61' * 30}"))
        ends = f"[{client}]:{number} > [{server}]:{choice((*_PORTS * 3, _TUNNELS_PORT))} {rest}"
        syn = f"tcp {ends} syn seq {self.random.getrandbits(32)}{choice(('', ' mss 1460'))}"
        ping = f"icmp {client} > {server} icmp-id {number} {rest}"
        # Without ports, only its address makes it a flow of its own.
        odd = choice((f"tcp {ends} ack", f"gre {ip_address(client) + number} > {server} length 60"))
        return parse_packet(choice((syn, syn, syn, f"udp {ends}", f"udp {ends}", ping, odd)))

    def _rules(self, *verdicts, most=4):
        count = self.random.randint(1, most)
        return [f"{self.random.choice(verdicts)} {self.pattern()}" for _ in range(count)]

    def _pm(self):
        choice, number = self.random.choice, next(self._numbers)
        kinds = [self._firewall] * 4 + [self._nat, self._balancer, self._click, self._click]
        kind, config = choice([*kinds, self._other])(number)
        for nic, port in (("eth0", "ingress"), ("eth1", "egress")):
            config = config.replace(f"({nic})", f'("pm{number}-{port}")')
        return f"pm{number}", kind, config

    def _firewall(self, _):
        rules = self._rules("allow", "allow", "deny", most=self.random.choice((2, 4, 20)))
        state = ["STATEFUL", "CONNECTIONS 4096"] * (self.random.random() < 0.5)
        return "Firewall", "\n".join([*state, *rules, *["allow all"] * self.random.randint(0, 1)])

    def _nat(self, number):
        self.by_chance |= {"sport", "icmp-id"}
        return "NAT", f"203.0.113.{100 + number}, PORTS 61000-63000"

    def _balancer(self, number):
        # After a NAT, the back end would be a matter of chance too.
        if self.by_chance or self._is_balanced:
            return self._firewall(number)
        self._is_balanced = True
        return "LoadBalancer", f"{VIRTUAL}, CAPACITY 1024, " + self.random.choice(
            ("PORT 80, BACKENDS 198.19.0.2:8080 198.19.0.3", "BACKENDS 198.19.0.2 198.19.0.3")
        )

    def _other(self, _):
        choice = self.random.choice
        policy = self._rules("allow", "deny", "mark 46", "mark 0")
        routes = ["default", f"{choice(('198.19.0.2/31', '8.0.0.0/8', 'fd00:19::3/128'))} drop"]
        return choice(
            (
                ("PolicyEnforcer", "\n".join(["DEFAULT allow", *policy])),
                ("Router", "\n".join(routes)),
                ("Lookup", f"KEY dport\n{choice(_PORTS)} drop\nDEFAULT 0"),
                ("Mirror", self.pattern()),
            )
        )

    def _click(self, _):
        name = self.random.choice(("firewall", "randomizer", "one-way-randomizer", "", "", ""))
        if name:
            self.by_chance |= {"seq"} if "randomizer" in name else set()
            return "Click", (EXAMPLES / f"{name}.click").read_text()
        rules = ",\n".join([*self._rules("allow", "deny"), "allow all"])
        elements = self.random.choice(
            (
                f"MarkIPHeader(14) -> IPFilter({rules})",
                "Strip(14) -> CheckIPHeader -> SetIPDSCP(46) -> DecIPTTL -> Unstrip(14)",
                "Classifier(12/0800) -> MarkIPHeader(14) -> StoreIPAddress(198.19.0.3, dst)",
            )
        )
        return "Click", f"FromDevice(eth0) -> {elements} -> ToDevice(eth1)"

    def _actions(self, platforms):
        random, last = self.random, f"{platforms[-1]}-out"
        if random.random() < 0.3:
            interface = f"{random.choice(platforms)}-{random.choice(('in', 'out'))}"
            target, port = random.choice(("198.19.0.3", "fd00:19::3")), random.choice((0, 8080))
            yield Action("redirect", ActionKind.REDIRECT, interface, address=target, port=port)
        if random.random() < 0.25:
            side, pattern = f"{platforms[-1]}-side", self.flows()
            yield Action("turn", ActionKind.REROUTE, last, other_interface=side, pattern=pattern)
