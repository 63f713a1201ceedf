"""The middleboxes, each as Flowsig, nftables, Click and C have it, and its effect."""

from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network

from bench.boxes import by_hand, rules
from bench.boxes.rules import BLOCKED_SOURCE, NO_ROUTE, PORT, Rules
from bench.boxes.testbed import NEXT_HOP, POOL, VIRTUAL, datagram
from flowbench.traffic import Traffic
from flowsig.fpr.sets import named
from flowsig.pattern import lists

BACKENDS = [f"198.19.0.{host}" for host in range(2, 6)]
_TRAFFIC = Traffic(64, 1000, IPv4Network("198.18.0.0/22"), IPv4Network("198.19.0.0/22"), PORT)
_TO_VIRTUAL = _TRAFFIC._replace(destinations=IPv4Network(VIRTUAL))
_FORWARD = f"fwd ip to {NEXT_HOP} device eth1"


@dataclass
class Case:
    pms: list
    traffic: Traffic = _TRAFFIC
    is_wire: bool = False
    good: object = field(default_factory=datagram)
    blocked: list = field(default_factory=list)
    has_effect: Callable = lambda packet: True
    counted: list = field(default_factory=list)
    """Effects that show only in Flowsig's counters: (PM, counter, the least that it may be)."""
    nft: str | None = None
    """A table on the kernel's forwarding path."""
    nft_ingress: str | None = None
    """One that sends from the ingress hook, as a flowtable would, to a fixed next hop."""
    routes: list = field(default_factory=list)
    click: str | None = None
    """The elements between the check of the IP header and the lowering of the TTL."""
    c: tuple | None = None
    """A program in c/, with its settings."""
    sets: tuple = ()


def _ingress(lines, sets=""):
    hook = "type filter hook ingress device eth0 priority 0; policy drop"
    return f"table netdev t {{\n{sets}\nchain c {{\n{hook}\n" + "\n".join(lines) + "\n}\n}"


def _forwarding(lines=(), sets="", more=""):
    """FLOWTABLE and OFFLOAD are filled in where the kernel has flowtables."""
    chain = "\n".join(["type filter hook forward priority 0; policy drop", *lines])
    return f"table ip t {{\n{sets}\nFLOWTABLE\nchain c {{\n{chain}\n}}\n{more}\n}}"


def _translating(hook, rule):
    priority = -100 if hook == "prerouting" else 100
    chain = f"chain n {{\ntype nat hook {hook} priority {priority}\n{rule}\n}}"
    return f"table ip t {{\nFLOWTABLE\nOFFLOADING\n{chain}\n}}"


def _wire():
    return Case(
        [("Wire", "")],
        is_wire=True,
        has_effect=lambda packet: packet.ttl == 64,
        nft_ingress=_ingress(["fwd to eth1"]),
        click="",
    )


def _firewall(count):
    made = Rules(count)
    sets, lines = made.nft("OFFLOAD accept")
    return Case(
        [("Firewall", made.config(is_stateful=False))],
        blocked=[datagram(BLOCKED_SOURCE), datagram(port=PORT + 1)],
        nft=_forwarding(lines, sets),
        nft_ingress=_ingress(made.nft(_FORWARD)[1], sets),
        click=f"IPFilter({', '.join(made.lines())})",
        c=by_hand.firewall(made.tuples()),
    )


def _million_prefixes():
    """Each packet is looked up, and is passed whether it is found or not, so that none is lost."""
    prefixes = [*rules.blocklist(999_999), BLOCKED_SOURCE]
    listed = (
        f"set bad {{ type ipv4_addr; flags interval; elements = {{ {', '.join(prefixes)} }}; }}"
    )
    denial = f"ip saddr @bad udp dport {PORT + 1} drop"
    return Case(
        [("Firewall", f"deny src @bad and udp dst port {PORT + 1}, allow all")],
        _TRAFFIC._replace(flows=200_000, sources=IPv4Network("50.0.0.0/14")),
        blocked=[datagram(BLOCKED_SOURCE, port=PORT + 1)],
        nft=_forwarding([denial, "accept"], listed),
        nft_ingress=_ingress([denial, _FORWARD], listed),
        sets=(named("bad", lists.of_entries(prefixes)),),
    )


def _stateful_firewall():
    made = Rules(10)
    sets, lines = made.nft("accept")
    tracking = ["ct state established,related OFFLOAD accept", "ct state invalid drop"]
    return Case(
        [("Firewall", made.config(is_stateful=True))],
        blocked=[datagram(BLOCKED_SOURCE), datagram(port=PORT + 1)],
        counted=[("Firewall", "opened", _TRAFFIC.flows)],
        nft=_forwarding([*tracking, *lines], sets),
    )


def _is_from_pool(packet):
    return IPv4Address(packet.src) in IPv4Network(POOL)


def _nat():
    address = IPv4Network(POOL)[1]
    return Case(
        [("NAT", str(address))],
        has_effect=_is_from_pool,
        nft=_translating("postrouting", f"oif eth1 snat to {address}"),
        click=f"IPRewriter(pattern {address} 1024-65535 - - 0 0)",
        c=by_hand.nat(address),
    )


def _crowded_nat():
    """Flowsig alone: conntrack's limit is the whole machine's, and is not to be changed."""
    traffic = _TRAFFIC._replace(flows=1_000_000)
    counted = [("NAT", "mapped", traffic.flows)]
    return Case([("NAT", POOL)], traffic, has_effect=_is_from_pool, counted=counted)


def _router():
    prefixes = rules.routes()
    return Case(
        [("Router", "\n".join(f"{each} out" for each in prefixes))],
        blocked=[datagram(destination=str(IPv4Network(NO_ROUTE)[1]))],
        has_effect=lambda packet: packet.ttl == 63,
        nft="",
        routes=[*(f"{each} via {NEXT_HOP}" for each in prefixes), f"blackhole {NO_ROUTE}"],
        click=f"RadixIPLookup({', '.join(f'{each} 0' for each in prefixes)})",
    )


def _balancer():
    choices = ", ".join(f"{index} : {each}" for index, each in enumerate(BACKENDS))
    hashed = f"jhash ip saddr . udp sport mod {len(BACKENDS)} map {{ {choices} }}"
    patterns = ", ".join(f"- - {each} - 0 0" for each in BACKENDS)
    return Case(
        [("LoadBalancer", f"ADDRESS {VIRTUAL}, BACKENDS {' '.join(BACKENDS)}")],
        _TO_VIRTUAL,
        good=datagram(destination=VIRTUAL),
        has_effect=lambda packet: packet.dst in BACKENDS,
        nft=_translating("prerouting", f"ip daddr {VIRTUAL} udp dport {PORT} dnat to {hashed}"),
        click=f"balancer :: IPRewriter(turns); turns :: RoundRobinIPMapper({patterns}); balancer",
        c=by_hand.balancer(VIRTUAL, BACKENDS),
    )


def _chain():
    *denials, _ = Rules(10).lines()
    pms = [
        ("Firewall", "\n".join(["STATEFUL false", *denials, "allow udp"])),
        ("TupleFilter", f"DEFAULT 0\nudp {VIRTUAL} 69 drop"),
        ("PolicyEnforcer", "deny udp dst port 161\nmark 10 udp"),
        ("IDS", 'drop attack "attack[0-9]+"'),
        ("Mirror", "udp src port 4000"),
        ("FlowMonitor", ""),
        *_balancer().pms,
        ("Router", "198.19.0.0/22 out\n198.20.0.0/24 drop"),
        *_nat().pms,
    ]
    blocked = [datagram(destination=VIRTUAL, port=port) for port in (69, 161)]
    blocked += [
        datagram(BLOCKED_SOURCE, VIRTUAL),
        datagram(destination=VIRTUAL, payload=b"an attack42 "),
        datagram(destination="198.21.0.1"),
    ]
    return Case(
        pms,
        _TO_VIRTUAL,
        good=datagram(destination=VIRTUAL),
        blocked=blocked,
        has_effect=lambda got: _is_from_pool(got) and got.dst in BACKENDS and got.tos >> 2 == 10,
        counted=[("Mirror", "copied", 1), ("FlowMonitor", "flows", _TRAFFIC.flows)],
    )


CASES = {
    "wire": _wire,
    "firewall-10": lambda: _firewall(10),
    "firewall-4000": lambda: _firewall(4000),
    "stateful": _stateful_firewall,
    "nat": _nat,
    "nat-million": _crowded_nat,
    "router": _router,
    "balancer": _balancer,
    "chain-of-nine": _chain,
    "set-million": _million_prefixes,
}
