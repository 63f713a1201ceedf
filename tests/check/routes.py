"""FPRs of the shape of the rig's, made without its namespaces, and ways to look at traces."""

from types import SimpleNamespace

from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.packets.text import describe, parse_packet
from flowsig.check.trace import Tracer
from tests.flowstream.rig import Rig


def design(*pms, platforms=1, **options):
    nodes = [SimpleNamespace(name=name) for name in "abc"[:platforms]]
    rig = SimpleNamespace(platforms=nodes, head=nodes[0], tail=nodes[-1])
    return Rig.design(rig, *pms, **options)


class Sender:
    def __init__(self, network):
        self.edges, self.tracer = {each.name: each for each in network.edges}, Tracer()

    @classmethod
    def of(cls, generation, **options):
        return cls(network_of([Service(generation.fpr, **options)]))

    def way(self, edge, packet):
        frame = packet if isinstance(packet, bytes) else parse_packet(packet)
        (way,) = self.tracer.send(self.edges[edge], frame).paths
        return way

    def send(self, edge, packet):
        way = self.way(edge, packet)
        return f"{way.end}: {describe(way.frame)}" if way.end.edge else str(way.end)
