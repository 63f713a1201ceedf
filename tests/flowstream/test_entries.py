"""Generated filters against a plain reading of the overlap rule, with packets in the kernel."""

import random
from ipaddress import ip_address

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowsig.pattern import contains, overlaps, parse_filter

NETS = {
    4: ("198.18.0.0/15", "198.18.0.0/24", "198.18.0.64/26", "198.18.0.65/32", "198.19.0.0/16"),
    6: ("2001:db8::/32", "2001:db8::/64", "2001:db8::/65", "2001:db8::41/128", "2001:db8:1::/63"),
}
HOSTS = {
    4: ("198.18.0.65", "198.18.0.66", "198.18.0.1", "198.19.0.1", "203.0.113.1"),
    6: ("2001:db8::41", "2001:db8::1", "2001:db8::8000:0:0:1", "2001:db8:1:1::1", "fd00:99::1"),
}
PORTS = (1, 79, 80, 81, 1000, 1023, 1024, 65535)


def any_filter(chance):
    def alternative():
        family, (low, high) = chance.choice((4, 6)), sorted(chance.choices(PORTS, k=2))
        terms = [
            f"src net {chance.choice(NETS[family])}",
            f"dst net {chance.choice(NETS[family])}",
            chance.choice(("tcp", "udp")),
            f"dst port {low}-{high}",
            f"src port {low}",
        ]
        return " and ".join(chance.sample(terms, chance.randint(1, 4)))

    return " or ".join(alternative() for _ in range(chance.choice((1, 1, 2))))


def may_stand_together(one, other):
    return not overlaps(one, other) or contains(one, other) != contains(other, one)


def test_the_narrowest_of_the_admitted_filters_takes_each_packet(one):
    chance, standing, outcomes = random.Random(3), {}, []
    client = one.client.tap("eth1")

    def taken():
        return {key: one.head.counters(key)["forwarded"] for key in standing}

    for number in range(400):
        text = any_filter(chance)
        generation, boxes = one.design(only=text, service=str(number)), parse_filter(text)
        reply = one.head.ask(api.Prepare(share_of(generation, 0), activate=True))
        assert reply.ok == all(may_stand_together(boxes, each) for each in standing.values()), text
        if reply.ok:
            standing[generation] = boxes
        if standing and chance.random() < 0.15:
            one.remove(gone := chance.choice(list(standing)))
            del standing[gone]

        family, protocol = chance.choice((4, 6)), chance.choice((6, 17))
        ends, ports = chance.choices(HOSTS[family], k=2), chance.choices(PORTS, k=2)
        point = (*(int(ip_address(each)) for each in ends), protocol, *ports)
        matching = [
            key
            for key, filter_ in standing.items()
            for box in filter_
            if box.family == family
            and all(low <= x <= high for (low, high), x in zip(box.spans, point, strict=True))
        ]
        expected = taken()
        for key in set(matching):
            expected[key] += all(contains(standing[each], standing[key]) for each in matching)
        ip = (IP if family == 4 else IPv6)(src=ends[0], dst=ends[1])
        transport = (TCP if protocol == 6 else UDP)(sport=ports[0], dport=ports[1])
        client.send(one.forward_frame() / ip / transport)
        assert taken() == expected
        outcomes.append(min(len(set(matching)), 2))
    assert min(outcomes.count(each) for each in (0, 1, 2)) >= 5
