"""A seeded network for GIST nodes: datagrams get lost, doubled and reordered; streams are slow."""

import heapq
import itertools
from random import Random

from flowsig.gist import api, events
from flowsig.gist.association import Certificate
from flowsig.gist.config import Config
from flowsig.gist.node import GistNode
from flowsig.gist.pieces import Payload

PORT = 50002


class Host:
    def __init__(self, network, name, address, options):
        self.network = network
        self.peer = api.Peer(name, address, PORT)
        self.config = Config(name, PORT, **options)
        self.received = []
        self.notifications = []
        self.restart()

    def restart(self):
        """As after a power cut: no peer is told."""
        random = Random(self.network.random.random())
        self.node = GistNode(self.config, random, lambda _: self.peer.address)
        self.ends = {}

    def send(self, other, data):
        self.node.send(self.network.now, other.peer, data)
        self.network.act(self)

    @property
    def payloads(self):
        return [each.data for each in self.received]

    @property
    def causes(self):
        return [each.cause for each in self.notifications if not each.up]


class End:
    """One end of a TCP connection."""

    def __init__(self, host, connection):
        self.host, self.connection = host, connection
        self.other = None
        self.busy_until = 0.0

    @property
    def open(self):
        return self.host.ends.get(self.connection) is self


class Network:
    def __init__(self, seed=0, loss=0.0, delay=0.01):
        self.random = Random(seed)
        self.loss, self.delay = loss, delay
        self.now = 0.0
        self.partitioned_until = 0.0
        self.hosts = {}
        self.log = []
        self._agenda, self._wake_at = [], 0.0
        self._order = itertools.count()

    def add(self, name, **options):
        address = f"192.0.2.{len(self.hosts) + 1}"
        self.hosts[address] = Host(self, name, address, options)
        return self.hosts[address]

    def run(self, seconds):
        end, agenda, hosts = self.now + seconds, self._agenda, self.hosts.values()
        while True:
            self._wake_at = min([end, *(host.node.deadline for host in hosts)])
            while agenda and agenda[0][0] <= self._wake_at:
                self.now, _, step, arguments = heapq.heappop(agenda)
                step(*arguments)
            waking = min(hosts, key=lambda host: host.node.deadline)
            if waking.node.deadline <= self._wake_at:
                self.now = waking.node.deadline
                waking.node.tick(self.now)
                self.act(waking)
            elif self._wake_at == end:
                self.now = end
                return

    def act(self, host):
        if host.node.deadline < self._wake_at:
            self._wake_at = host.node.deadline
        for event in host.node.take_events():
            self.log.append(event)
            match event:
                case api.RecvMessage():
                    host.received.append(event)
                case api.NetworkNotification():
                    host.notifications.append(event)
                case events.SendDatagram() if self.now >= self.partitioned_until:
                    for _ in range(1 + (self.random.random() < self.loss)):
                        if self.random.random() >= self.loss:
                            self._at(self._arrival(), self._datagram, host, event)
                case events.Connect():
                    end = host.ends[event.connection] = End(host, event.connection)
                    self._at(self._arrival(), self._connect, end, self.hosts[event.address])
                case events.Write(connection, data):
                    cut = self.random.randrange(len(data))
                    for part in (data[:cut], data[cut:]):
                        self._in_order(host.ends[connection], self._data, part)
                case events.Close():
                    self._in_order(host.ends.pop(event.connection), self._reset)

    def send_unframed(self, host, peer, data):
        """Sends on a standing association as `send` does, less the bytes. False if none stands."""
        links = host.node._links
        link = links._links.get(peer)
        if not (link and link.ready):
            return False
        association = link.associations[0]
        association.sent_at, links._sent = self.now, links._sent + 1
        payload = Payload(link.stream, links._sent, data)
        self._in_order(host.ends[association.connection], self._unframed, payload)
        return True

    def _unframed(self, end, payload):
        if not end.open:
            self._in_order(end, self._reset)
            return
        node = end.host.node
        association = node._associations[end.connection]
        association.heard_at = self.now
        node._links.heard(association.peer)
        node._links.deliver(association.peer, payload)
        self.act(end.host)

    def _arrival(self):
        return max(self.now, self.partitioned_until) + self.delay * self.random.random()

    def _at(self, when, step, *arguments):
        heapq.heappush(self._agenda, (when, next(self._order), step, arguments))

    def _in_order(self, sender, step, *arguments):
        if sender.other is not None:
            sender.busy_until = max(sender.busy_until, self._arrival())
            self._at(sender.busy_until, step, sender.other, *arguments)

    def _datagram(self, sender, event):
        if host := self.hosts.get(event.address):
            host.node.datagram_received(self.now, event.data, sender.peer.address, PORT)
            self.act(host)

    def _connect(self, near, host):
        if near.open:
            far = End(host, host.node.accept(self.now, near.host.peer.address))
            host.ends[far.connection] = far
            near.other, far.other = far, near
            self._in_order(far, self._connected)
            self._connected(far)

    def _connected(self, end):
        if end.open:
            name = end.other.host.peer.name
            end.host.node.connected(self.now, end.connection, Certificate(name, f"platform {name}"))
            self.act(end.host)

    def _data(self, end, data):
        if end.open:
            end.host.node.data_received(self.now, end.connection, data)
            self.act(end.host)
        else:
            self._in_order(end, self._reset)

    def _reset(self, end):
        if end.open:
            end.host.node.closed(self.now, end.connection, "closed")
            self.act(end.host)
