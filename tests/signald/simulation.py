"""Platforms with the real protocol and the real GIST, on a simulated network, disk and kernel."""

from functools import cache, lru_cache
from types import SimpleNamespace

from msgspec.structs import replace

from flowsig.gist import api as gist
from flowsig.nslp import messages, nni
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Platform
from signald.protocol.node import SignallingNode
from signald.protocol.policy import Policy
from signald.service import ServiceMachine
from signald.uni import requests
from tests.gist.simulation import Network
from tests.routes import staged

REFUSED_RULE = "refused by "
MAX_MESSAGES = 20_000
"""Far more than any sound run sends. A faulty protocol may multiply them without end."""


encoded, decoded = lru_cache(512)(messages.encode), lru_cache(512)(messages.decode)
platform_of = cache(lambda peer: Platform(peer.name, peer.address, peer.port))
peer_of = cache(lambda to: gist.Peer(to.name, to.address, to.port))
route_through = lru_cache(4096)(staged)


class Crash(BaseException):
    """Ends a daemon in the middle of whatever it does."""


class Timer:
    cancelled = False

    def cancel(self):
        self.cancelled = True

    def fire(self, function):
        if not self.cancelled:
            function()


class Disk:
    def __init__(self, epoch, records=(), outcomes=()):
        self.epoch, self.records, self.outcomes = epoch, dict(records), list(outcomes)
        self.history = {}
        """By key, generation and whether it is a deletion."""

    def copy(self):
        return Disk(self.epoch, self.records, self.outcomes)


class Kernel:
    """A platform that holds shares and moves no packets."""

    def __init__(self, name, domain):
        self.name, self.domain = name, domain
        self.shares, self.active, self.faults = {}, {}, ()
        self.seals = True
        self._awaited_until = {}

    def apply(self, request, instance):
        match request:
            case api.Prepare(share, activate):
                if self.domain.refuses and share.fpro.pms[0].config == REFUSED_RULE + self.name:
                    return api.Reply(False, cause="not here")
                self.shares.setdefault(share.key, {})[share.stamp] = share
                if request.handshake_seconds and (waiting := self._await_flows(request)):
                    return waiting
                if activate:
                    self.active[share.key] = share.stamp
            case api.Activate(key, stamp):
                if stamp not in self.shares.get(key, ()):
                    return api.Reply(False, cause="no such share")
                self.active[key] = stamp
            case api.Remove(key, stamp):
                self.shares.get(key, {}).pop(stamp, None)
                if self.active.get(key) == stamp:
                    del self.active[key]
            case api.List():
                held = tuple(
                    api.Held(key, stamp, self.active.get(key) == stamp, share.record)
                    for key, shares in self.shares.items()
                    for stamp, share in shares.items()
                )
                return api.Reply(True, instance=instance, shares=held)
            case api.Inspect(key, stamp) if stamp in self.shares.get(key, ()):
                path = self.view(self.shares[key][stamp])
                is_broken = bool(self.domain.cut & {self.name, *path})
                return api.Reply(True, carrying=path, is_broken=is_broken)
            case api.Health() if self.name in self.domain.replicating:
                shares = (each for held in self.shares.values() for each in held.values())
                paths = {each.topology: self.view(each) for each in shares if each.stages}
                abilities = {"seals": self.seals, "replicates": True, "moves_flows": True}
                return api.Reply(
                    True, instance=instance, faults=self.faults, paths=paths, **abilities
                )
        return api.Reply(True, instance=instance, faults=self.faults, seals=self.seals)

    def _await_flows(self, request):
        share, domain, now = request.share, self.domain, self.domain.network.now
        deadline = self._awaited_until.setdefault(share.stamp, now + request.handshake_seconds)
        for each in (each for each in share.transfers if not each.is_source):
            if not all(domain.offers(e.platform, self.name, each.id) for e in each.peers):
                if now > deadline:
                    self.apply(api.Remove(share.key, share.stamp), "")
                code = "compiling" * (now <= deadline)
                return api.Reply(False, cause="the flows have not come", code=code)
            domain.copied.add((self.name, share.stamp))
        return None

    def view(self, share):
        """With its data links cut, it hears of no failover."""
        if self.name in self.domain.cut:
            return tuple(each[0].platform for each in share.stages)
        return self.domain.carrying(share)


class Host:
    """One platform, and the Environment of its signald."""

    def __init__(self, domain, name):
        self.domain, self.random, self.name = domain, domain.network.random, name
        self.gist = domain.network.add(name)
        self.gist.received = self.gist.notifications = SimpleNamespace(append=self._from_gist)
        self.platform = Platform(name, self.gist.peer.address, self.gist.peer.port)
        self.disk, self.kernel = Disk(self.new_epoch()), Kernel(name, domain)
        self.node, self.life, self.steps, self.crash_at = None, 0, 0, None
        self.disk_is_full, self.controller = False, 1
        self.clock_offset = 0
        self.is_outdated = False
        """It prepares and votes as 2b4f961 does."""
        self.notified = []
        self._platform_free = self._disk_free = 0.0

    def new_epoch(self):
        return self.random.getrandbits(40) + 1

    def start(self):
        if self.node is None:
            self._batch = None
            options = {"machine": ServiceMachine(), "policy": Policy()} | self.domain.options()
            self.node = SignallingNode(self, self.platform, self.disk.epoch, **options)
            self.node.on_event = lambda *event: self.domain.events.append((self.name, *event))
            self.run(
                self.life, self.node.start, list(self.disk.records.values()), self.disk.outcomes
            )

    def crash(self, *, reboot=False, down_for=0.05):
        self.node, self.life = None, self.life + 1
        if reboot:
            self.kernel = Kernel(self.name, self.domain)
            self.controller += 1
            self.gist.restart()
        self.domain.later(down_for, self.start)

    def run(self, life, function, *arguments):
        if life == self.life and self.node is not None:
            try:
                function(*arguments)
            except Crash:
                self.crash(reboot=self.domain.crashes_are_reboots)

    def _soon(self, delay, function, *arguments):
        network = self.domain.network
        network._at(network.now + delay, self.run, self.life, function, *arguments)

    def _step(self):
        self.steps += 1
        if self.steps == self.crash_at:
            raise Crash

    def request(self, request, respond, tenant=None):
        self.run(self.life, requests.serve, self.node, request, tenant, respond)

    def _from_gist(self, event):
        if self.node is not None:
            sender = platform_of(event.peer)
            if isinstance(event, gist.RecvMessage):
                self._soon(0, self._receive, sender, decoded(event.data))
            elif not event.up:
                self._soon(0, self.node.dispatcher.lose, sender, event.cause)

    def _receive(self, sender, message):
        if self.is_outdated and isinstance(message, nni.Prepare):
            generation, position = message.generation, message.generation.fpr.position
            message = nni.Prepare(generation, message.timeout_ms)
            if position(sender.name) != position(self.name) - 1:
                refusal = nni.Objection.REFUSED, self.name, "not the platform before this one"
                self.send(sender, nni.Vote(generation.key, generation.stamp, *refusal))
                return
        self.domain.deliver(self, sender, message)

    def _to_gist(self, peer, data):
        network = self.domain.network
        if self.domain.is_framed or not network.send_unframed(self.gist, peer, data):
            self.gist.node.send(network.now, peer, data)
            network.act(self.gist)

    # Environment

    def now(self):
        return self.domain.network.now

    def microseconds(self):
        return 10**12 + int(self.now() * 1e6) + self.clock_offset

    def random_bits(self, count):
        return self.random.getrandbits(count)

    def call_later(self, delay, function):
        timer = Timer()
        self._soon(delay, timer.fire, function)
        return timer

    def compute(self, tenant, work, done):
        self._soon(0, done, work())

    def send(self, to, message):
        self._step()
        if self.is_outdated and isinstance(message, nni.Vote):
            message = replace(message, is_current=False, outdated="")
        if self.is_outdated and isinstance(message, nni.Digest):
            message = replace(message, abilities=None)
        self.domain.sent.append((self.name, to.name, message))
        assert len(self.domain.sent) < MAX_MESSAGES, "it never settles: its messages multiply"
        if (self.name, to.name) in self.domain.blocked:
            return
        peer, data = peer_of(to), encoded(message)
        # Beyond what GIST's streams allow: the protocol must not lean on their order.
        chance, roll = self.domain.mischief, self.random.random
        if roll() < chance:
            self.domain.later(roll() * self.random.choice((0.02, 2)), self._to_gist, peer, data)
        if roll() < chance:
            return
        if self.domain.is_framed:
            self.domain.later(0, self._to_gist, peer, data)
        else:
            self._to_gist(peer, data)

    def ask_platform(self, request, done):
        if not isinstance(request, api.Health):
            self._step()

        def answer(life):
            if self.controller < 0:
                reply = api.Reply(False, cause="flowstream is not running")
            else:
                reply = kernel.apply(request, str(self.controller))
                self.domain.watch(request)
            self.run(life, done, reply)

        kernel = self.kernel
        self._platform_free = max(self._platform_free, self.now()) + self.random.uniform(0, 0.003)
        self.domain.later(self._platform_free - self.now(), answer, self.life)

    def write(self, record, done, *, urgent):
        self._step()
        batch = self._open_batch(urgent)
        batch.records[record.key] = record
        batch.callbacks.append(done)

    def remember(self, tenant, reply):
        self._open_batch(False).outcomes.append((tenant, reply))

    def erase(self, key):
        self._open_batch(False).records[key] = None

    def archive(self, key, revision):
        self._open_batch(False).history[key, revision.generation, revision.is_deletion] = revision

    def read_history(self, key, done):
        rows = self.disk.history | (self._batch.history if self._batch else {})
        found = [each for (owner, *_), each in rows.items() if owner == key]
        self._soon(0.001, done, sorted(found, key=lambda e: (e.generation, e.is_deletion)))

    def _open_batch(self, urgent):
        is_new = self._batch is None
        if is_new:
            self._batch = SimpleNamespace(records={}, outcomes=[], history={}, callbacks=[])
        if is_new or urgent:
            self._soon(self.random.uniform(0, 0.003) if urgent else 0.05, self._commit, self._batch)
        return self._batch

    def _commit(self, batch):
        if batch is not self._batch:
            return
        self._batch = None
        if not self.disk_is_full:
            self.disk.records |= batch.records
            self.disk.records = {key: each for key, each in self.disk.records.items() if each}
            self.disk.outcomes += batch.outcomes
            self.disk.history |= batch.history
            self.domain.written(self, batch.records)
        self._step()
        for done in batch.callbacks:
            done("the disk is full" if self.disk_is_full else "")

    def update_dns(self, add, remove, done):
        zone = self.domain.zone
        if zone is not None:
            zone -= {(each.hostname, each.address) for each in remove}
            zone |= {(each.hostname, each.address) for each in add}
        self._soon(0.001, done, "DNS is down" if zone is None else "")

    def run_notify_plugin(self, notify, generation, done):
        self.notified.append(notify)
        self._soon(0, done, f"{self.name} got {notify.text}", "")

    def complete_route(self, key, fpr, missing, done):
        self._soon(0, done, self.domain.complete(fpr, missing))

    # Faults

    def lose_store(self, backup=None):
        """Wiped, or restored as `sigmgr restore` does it."""
        records = {
            key: replace(each, unverified=each.coordinator == self.name)
            for key, each in (backup.records if backup else {}).items()
        }
        self.disk = Disk(self.new_epoch(), records, backup.outcomes if backup else ())


class Domain:
    is_framed = True
    """Whether GIST also makes bytes of what it sends on a standing association."""

    def __init__(self, seed=0, names="abcd", options=dict, replicating=""):
        self.replicating = set(replicating)
        """The platforms whose controllers can run replicas."""
        self.refuses = True
        """Whether controllers heed REFUSED_RULE."""
        self.cut = set()
        """Those whose data links are dead."""
        self.blocked = set()
        """Pairs of a sender and a receiver between which all signalling is lost."""
        self.copied = set()
        """Each platform that has got the flows of a move, with the stamp of its share."""
        self.network = Network(seed, delay=0.002)
        self.network.log = SimpleNamespace(append=lambda event: None)
        self.options = options
        self.mischief, self.crashes_are_reboots = 0.0, False
        self.sent, self.events, self.zone = [], [], set()
        self.hosts = {name: Host(self, name) for name in names}
        for host in self.hosts.values():
            host.start()
        self.run(0.02)

    def __getitem__(self, name):
        return self.hosts[name]

    def route(self, names):
        return [self.hosts[name].platform for name in names]

    def fpr(self, stages, rule="udp port 9"):
        """The route for a text such as "ae bD c": a word a stage, and a capital for `beside`."""
        platforms = tuple(tuple(self.route(each)) for each in stages.lower().split())
        return route_through(platforms, rule, "".join(filter(str.isupper, stages)).lower())

    def carrying(self, share):
        """The path that probes would find. A stage with no live replica keeps its first."""
        path = []
        for stage in share.stages:
            live = [each for each in stage if self._answers_probes(each.platform, share)]
            path += [each for each in live if each.is_active] or live[:1] or stage[:1]
        return tuple(each.platform for each in path)

    def _answers_probes(self, name, share):
        if name not in self.cut:
            for each in self.hosts[name].kernel.shares.get(share.key, {}).values():
                if each.topology == share.topology:
                    return True
        return False

    def has_channel(self, one, other):
        """Whether flow state can pass between two platforms."""
        is_blocked = (one, other) in self.blocked or (other, one) in self.blocked
        return not is_blocked and self[one].controller > 0 < self[other].controller

    def offers(self, source, target, move):
        shares = (each for held in self[source].kernel.shares.values() for each in held.values())
        transfers = (e for each in shares for e in each.transfers if e.id == move and e.is_source)
        is_meant = any(peer.platform == target for each in transfers for peer in each.peers)
        return is_meant and self.has_channel(source, target)

    def isolate(self, names):
        """Parts these platforms' signalling from the others'."""
        pairs = {(one, other) for one in names for other in self.hosts if other not in names}
        self.blocked |= pairs | {each[::-1] for each in pairs}

    def later(self, delay, function, *arguments):
        self.network._at(self.network.now + delay, function, *arguments)

    def run(self, seconds):
        self.network.run(seconds)

    def ask(self, name, request, tenant=None):
        """Runs until the reply comes."""
        replies = []
        self.hosts[name].request(request, replies.append, tenant)
        deadline = self.network.now + request.timeout_ms / 1000
        while not replies and self.network.now < deadline:
            self.run(0.0005)
        return replies[0] if replies else None

    def deliver(self, host, sender, message):
        host.node.dispatcher.receive(sender, message)

    def watch(self, request):
        """Called after each change to a kernel."""

    def written(self, host, records):
        """Called after each write to a disk."""

    def complete(self, fpr, missing):
        return f"{missing}, and there is no helper"
