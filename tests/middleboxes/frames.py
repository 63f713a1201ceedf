"""Frames between a client and a server, and a look at what became of them."""

from msgspec.structs import replace
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from flowsig.middleboxes import catalogue
from flowsig.pm.conntrack import tables as conntrack
from tests.pm.engines import both_of, pm_of

CLIENT, SERVER = "198.18.0.2", "198.19.0.2"
SECOND = 10**9
FORKED = (("eth0", "ingress"), ("eth1", "egress"), ("eth2", "egress"))


def frame(*layers, source=CLIENT, destination=SERVER, back=False, **fields):
    source, destination = (destination, source) if back else (source, destination)
    packet = (IPv6 if ":" in source else IP)(src=source, dst=destination, **fields)
    for layer in layers:
        packet /= layer
    return bytes(Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / packet)


def udp(payload=b"", ours=1000, theirs=80, back=False, **ends):
    sport, dport = (theirs, ours) if back else (ours, theirs)
    return frame(UDP(sport=sport, dport=dport), payload, back=back, **ends)


def tcp(payload=b"", seq=0, flags="A", ours=1000, theirs=80, back=False, ack=0, **ends):
    sport, dport = (theirs, ours) if back else (ours, theirs)
    header = TCP(sport=sport, dport=dport, seq=seq % 2**32, ack=ack, flags=flags)
    return frame(header, payload, back=back, **ends)


def ports(box, data, port=0):
    return [each.port for each in box.push(data, port)]


def one(box, data, port=0):
    (output,) = box.push(data, port)
    return output.frame


def periodic(box):
    """What each engine's chore gives."""
    return [list(twin.module.periodic(twin.tables)) for twin in box.twins]


def updated(box, handler, text):
    """The PM after a write, with the rows of its lasting tables, as a platform makes it."""
    return reconfigured(box, catalogue.edited(box.module.pm, handler, text).config)


def reconfigured(box, config):
    old = box.module
    new = catalogue.configure(replace(old.pm, config=config))
    adopts = old.connections is None and new.connections is not None
    return _Inheriting(new.adopting(old) if adopts else new, box)


class _Inheriting:
    def __init__(self, module, old):
        self._context, self._old = both_of(module), old

    def __enter__(self):
        box = self._context.__enter__()
        box.clock = self._old.clock
        tracks = None not in (box.module.connections, self._old.module.connections)
        tracked = (conntrack.CONNECTIONS, conntrack.SLOTS, conntrack.ZONES, conntrack.ACCOUNTS)
        for table in {*box.module.persistent_tables} & {*self._old.module.persistent_tables} | {
            *tracked * tracks
        }:
            for key, row in self._old.tables.items(table):
                box.tables.put(table, key, row)
        if box.module.connections is not None:
            old, new = (_setting(each) for each in (self._old, box))
            new |= {"edition": old["edition"] + 1, "adopts_since": box.clock // SECOND}
            box.tables.put(conntrack.SETTINGS, bytes(4), conntrack.SETTING.pack(**new))
        for twin in box.twins:
            twin.module.carry_over(twin.tables)
        return box

    def __exit__(self, *error):
        return self._context.__exit__(*error)


def _setting(box):
    return conntrack.SETTING.unpack(box.tables.get(conntrack.SETTINGS, bytes(4)))


def refusal(kind, config, ports=FORKED[:2]):
    try:
        catalogue.check(pm_of(kind, config, ports))
    except catalogue.PmError as error:
        return str(error)
    return None
