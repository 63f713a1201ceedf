"""The same firewall and the same routes, as Flowsig, nftables, Click and C have them."""

import random
import socket
from ipaddress import IPv4Network

PORT = 9
BLOCKED_SOURCE = "198.18.200.1"
NO_ROUTE = "198.19.200.0/24"


def _prefix(chance, length):
    # Below 100.0.0.0, so none holds the benchmark's own addresses.
    return IPv4Network((chance.randrange(11 << 24, 100 << 24), length), strict=False)


def blocklist(count, seed=0):
    """Prefixes of /28 to /32 from 11.0.0.0 on, in no order. No two overlap or adjoin."""
    chance = random.Random(seed)
    starts = chance.sample(range(11 << 24, 100 << 24, 32), count)
    return [f"{socket.inet_ntoa(each.to_bytes(4))}/{chance.randint(28, 32)}" for each in starts]


class Rules:
    """All but the last rule deny, and are of four kinds. The traffic matches only the last."""

    def __init__(self, count, seed=0):
        chance, self.count = random.Random(seed), count
        each = [(count - 1 + kind) // 4 for kind in range(4)]

        def service():
            return chance.choice(["tcp", "udp"]), chance.randrange(20, 60000)

        self.hosts = [_prefix(chance, 32)[0] for _ in range(each[3] - 1)] + [BLOCKED_SOURCE]
        self.nets = [(_prefix(chance, 24), *service()) for _ in range(each[2])]
        self.servers = [(_prefix(chance, 32)[0], *service()) for _ in range(each[1])]
        # Of up to 26,000 rules no two overlap, which an nftables interval set would refuse.
        self.ranges = [
            (_prefix(chance, chance.choice([12, 16, 20])), _prefix(chance, 24), 20 + 10 * n % 65500)
            for n in range(each[0])
        ]

    def lines(self):
        """In IPFilter's syntax, which Click and Flowsig share."""
        return [
            *(f"deny src net {a} and dst net {z} and udp and dst port >= {low} and "
              f"dst port <= {low + 9}" for a, z, low in self.ranges),
            *(f"deny dst host {a} and dst {name} port {port}" for a, name, port in self.servers),
            *(f"deny src net {a} and dst {name} port {port}" for a, name, port in self.nets),
            *(f"deny src host {a}" for a in self.hosts),
            f"allow dst udp port {PORT}",
        ]  # fmt: skip

    def tuples(self):
        """Source, destination, protocol or 0, lowest and highest port, and whether it allows."""
        every, net, number = IPv4Network("0.0.0.0/0"), IPv4Network, socket.getprotobyname
        return [
            *((a, z, number("udp"), low, low + 9, False) for a, z, low in self.ranges),
            *((every, net(a), number(name), port, port, False) for a, name, port in self.servers),
            *((a, every, number(name), port, port, False) for a, name, port in self.nets),
            *((net(a), every, 0, 0, 0xFFFF, False) for a in self.hosts),
            (every, every, number("udp"), PORT, PORT, True),
        ]

    def config(self, is_stateful):
        return "\n".join([f"STATEFUL {is_stateful}", *self.lines()])

    def nft(self, accept):
        """The sets, and the chain's rules. Only the ranges need an interval set."""
        service = "inet_proto . inet_service"
        sets = {
            "hosts": ("ipv4_addr", map(str, self.hosts)),
            "nets": (f"ipv4_addr . {service}", (f"{a[0]} . {n} . {p}" for a, n, p in self.nets)),
            "servers": (f"ipv4_addr . {service}", (f"{a} . {n} . {p}" for a, n, p in self.servers)),
            "ranges": (
                "ipv4_addr . ipv4_addr . inet_service; flags interval",
                (f"{a} . {z} . {low}-{low + 9}" for a, z, low in self.ranges),
            ),
        }
        declared = "\n".join(
            f"set {name} {{ type {kind}; elements = {{ {', '.join(items)} }}; }}"
            for name, (kind, items) in sets.items()
        )
        return declared, [
            "ip saddr . ip daddr . udp dport @ranges drop",
            "ip daddr . meta l4proto . th dport @servers drop",
            "ip saddr & 255.255.255.0 . meta l4proto . th dport @nets drop",
            "ip saddr @hosts drop",
            f"udp dport {PORT} counter {accept}",
        ]


def routes(count=10_000):
    """With the traffic's destinations. NO_ROUTE is not among them."""
    chance = random.Random(0)
    found = {_prefix(chance, chance.choice([16, 20, 22, 24, 24, 24])) for _ in range(count - 4)}
    return sorted(found | set(IPv4Network("198.19.0.0/22").subnets(2)))
