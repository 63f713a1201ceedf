"""Random schedules for the replicas of a NAT, in which no outside port may serve two subscribers.

python -m tests.flowstream.replication.port_schedules FIRST-SEED COUNT
"""

import asyncio
import contextlib
import struct
import tempfile
from collections import Counter
from functools import cache, partial
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from random import Random
from types import SimpleNamespace

from flowsig.middleboxes.nat.states import TENTATIVE
from flowsig.nslp.platform_api import Replica
from flowsig.pm.arguments import SECOND
from flowstream.maps.pins import PinFolder
from flowstream.replicas.links import Group, Links
from flowstream.replicas.paths import Flag, State, Topology
from tests.flowstream.replication import simulation
from tests.flowstream.replication.simulation import FIRST_PORT, OUTSIDE, STEP, Kernel, Network
from tests.signald import schedules

NAMES = "abc"
STAGES = ("ab", "ba", "aB", "abc", "aBc", "aBC", "bc", "cA", "a", "c")
"""A capital is `beside` the first."""
CONFIGS = ("UDP_TIMEOUT 4, HOLD_DOWN 0", "UDP_TIMEOUT 15, HOLD_DOWN 2")
SECONDS = 60
SERVER = int(IPv4Address("192.0.2.1")), 80
SUBSCRIBERS = range(0x0A000001, 0x0A000021)
INSIDE, BACK = 0, 1


def udp(source, destination):
    ip = struct.pack("!BxH4xBB2xII", 0x45, 28, 64, 17, source[0], destination[0])
    return bytes(12) + b"\x08\0" + ip + struct.pack("!HHH2x", source[1], destination[1], 8)


class Generation:
    """A stage, with the path as its neighbours see it and as each replica does."""

    def __init__(self, number, text, absent, began):
        self.number, self.began = number, began
        named = [each for each in text if each.lower() not in absent]
        self.stage = [Replica(e.lower(), e.lower(), e.isupper() or e == named[0]) for e in named]
        self.names = [each.platform for each in self.stage]
        self.views = {}

    def view(self, viewer, reachable, flags):
        if viewer not in self.views:
            ends = [Replica(each, "", True) for each in ("in", "out")]
            self.views[viewer] = Topology([ends[:1], self.stage, ends[1:]], viewer)
        topology = self.views[viewer]
        mask = sum(1 << at for at, each in enumerate(self.names) if each in reachable)
        states = dict.fromkeys(("in", "out"), State(1, mask, mask, flags=0))
        for name in reachable.intersection(self.names):
            states[name] = State(1, flags=flags.get((self.number, name), Flag.BEHIND))
        topology.states |= states
        topology._heard_at = dict.fromkeys(topology.places, float("inf"))
        topology.choose()
        return topology


class PortSchedule(Network):
    def __init__(self, seed, kernels):
        random = Random(seed)
        kernels = kernels(random.choice(CONFIGS))
        for each in kernels.values():
            each.empty(random.getrandbits(60))
            each._run["seed"] = seed
        super().__init__(random, kernels)
        self.cut, self.apart = set(), set()
        """Those whose data links are dead, and those that get traffic and see no sibling."""
        self.informed = set()
        """Those that have been in step."""
        self.generations, self.live, self.numbers = {}, None, count(1)
        self.flags, self.carrying, self.served = {}, [], {}
        self.is_changing, self.reached = False, Counter()

    async def storm(self):
        random = self.random
        await self.change(random.choice(STAGES))
        subscribers = SUBSCRIBERS[: random.choice((8, 16, 32))]
        tasks = [self.probe(), *map(self.subscriber, subscribers)]
        faults = (self.die, self.die, self.cut_data, self.split, self.one_way, self.split_brain)
        faults += (self.stop_daemon, self.change_members, self.change_members)
        for _ in range(random.randint(3, 10)):
            fault, name = random.choice(faults), random.choice(NAMES)
            tasks.append(self.after(random.uniform(2, SECONDS - 10), fault, name))
        tasks = [self.loop.create_task(each) for each in tasks]
        done, _ = await asyncio.wait(tasks, timeout=SECONDS, return_when=asyncio.FIRST_EXCEPTION)
        for each in done:
            each.result()
        assert not self.errors

    async def after(self, seconds, fault, name):
        await asyncio.sleep(seconds)
        await fault(name)

    async def for_a_while(self, *changes):
        """Each change is a set, and what it gains."""
        new = [(held, more - held) for held, more in changes]
        for held, more in new:
            held |= more
        await asyncio.sleep(self.random.choice((0.5, 3, 10, 30)))
        for held, more in new:
            held -= more

    def silence(self, name):
        return self.blocked, {(name, e)[::way] for e in NAMES for way in (1, -1)}

    async def die(self, name):
        await self.for_a_while(self.silence(name), (self.cut, {name}))

    async def cut_data(self, name):
        await self.for_a_while((self.cut, {name}))

    async def split(self, name):
        await self.for_a_while(self.silence(name))

    async def one_way(self, name):
        pair = name, self.random.choice(NAMES.replace(name, ""))
        await self.for_a_while((self.blocked, {pair}))

    async def split_brain(self, name):
        silent = [self.silence(name)] * (self.random.random() < 0.7)
        await self.for_a_while((self.apart, {name}), *silent)

    async def stop_daemon(self, name):
        self.hosts[name].stop()
        await self.for_a_while()
        self.hosts[name].start()

    async def change_members(self, name):
        if not self.is_changing:
            self.is_changing = True
            await self.change(self.random.choice(STAGES))
            self.is_changing = False

    def is_silent(self, name):
        return not self.hosts[name].daemon or self.silence(name)[1] <= self.blocked

    async def change(self, text):
        """An update, as signald makes it. It leaves out who is silent and carries no traffic."""
        old, silent = self.live, set(filter(self.is_silent, NAMES))
        new = Generation(next(self.numbers), text, silent, self.loop.now)
        if silent.intersection(self.carrying) or not new.names:
            return
        self.generations[new.number] = new
        for name in self.random.sample(new.names, len(new.names)):
            if host := self.hosts[name].daemon and self.hosts[name]:
                if not (old and name in old.names):
                    self.drop_all(host)
                elif (old.number, name) in self.flags:
                    self.flags[new.number, name] = self.flags[old.number, name]
                host.take(new.number, new.stage)
            await asyncio.sleep(self.random.uniform(0, STEP))
        is_voted = all(new.number in self.hosts[each].held for each in new.names)
        if not old:
            self.informed.update(new.names)
        if is_voted and (not old or self.random.random() < 0.85):
            self.live = new
            self.reached["members changed"] += bool(old) and {*old.names} != {*new.names}
        await asyncio.sleep(STEP)

    def drop_all(self, host):
        for number in list(host.held):
            host.release(number)
        host.kernel.empty(self.random.getrandbits(60))
        self.informed.discard(host.name)

    async def probe(self):
        """Tells each daemon the path, and has it drop the generations that are over."""
        while True:
            linked = set(NAMES) - self.cut - self.apart
            for name, host in self.hosts.items():
                if not (self.is_changing or self.is_silent(name)):
                    for number in host.held.keys() - {self.live.number}:
                        host.release(number)
                for number in host.held if host.daemon else ():
                    host.call(self.tell_path, host, self.generations[number], linked)
            path = self.hosts["a"].call(self.live.view, "in", linked, self.flags).path[1]
            chosen = (linked & {*path} | self.apart - self.cut) & {*self.live.names}
            self.carrying = sorted(chosen)
            if chosen - self.informed:
                # A stated limit: it serves with empty tables, and its siblings follow it.
                self.reached["empty tables"] += 1
                self.carrying = []
                return
            await asyncio.sleep(STEP)

    def tell_path(self, host, generation, linked):
        name, number = host.name, generation.number
        if name not in self.cut:
            generation.view(name, {name} if name in self.apart else linked, self.flags)
        if topology := generation.views.get(name):
            group = Group(number, STEP, topology)
            group.began = group.grown_at = generation.began - host.booted
            prober = SimpleNamespace(doubts=[host.daemon.doubt])
            self.flags[number, name] = Links._flags(prober, group, topology)
        if host.daemon.standing(simulation.KEY).in_step_for:
            self.informed.add(name)

    async def subscriber(self, address):
        """Makes flows, of which some get no answer and some stand for long."""
        random = self.random
        while True:
            await asyncio.sleep(random.uniform(0, 25))
            is_answered = random.random() < 0.6
            for _ in range(random.choice((1, 1, 3, 12))):
                if sent := self.send(udp((address, 7), SERVER), INSIDE, address):
                    port = int.from_bytes(sent[34:36])
                    self.check(port, address)
                    reply = udp(SERVER, (int(IPv4Address(OUTSIDE)), port))
                    if is_answered and (got := self.send(reply, BACK, random.getrandbits(8))):
                        self.check(port, int.from_bytes(got[30:34]))
                await asyncio.sleep(random.uniform(1, 3))

    def send(self, frame, side, spread):
        if not self.carrying:
            return None
        host = self.sender = self.hosts[self.carrying[spread % len(self.carrying)]]
        host.kernel.clock, self.before = int(host.now() * SECOND), host.kernel.mappings()
        outputs = host.kernel.pass_on(frame, side, self.live.number, self.random.random() < 0.7)
        self.reached["no port"] += not outputs and side == INSIDE
        return outputs[0].frame if outputs else None

    def check(self, port, address):
        """The port has served this subscriber. It must not stand for another, on a replica with
        traffic or on the one where it served last.
        """
        owner, last = self.served.get(port, (address, self.sender))
        self.served[port] = address, self.sender
        self.reached["reused"] += owner != address
        self.reached["reused in a partition"] += owner != address and bool(self.blocked)
        self.reached["carried on"] += owner == address and last is not self.sender
        at = port - FIRST_PORT
        stays = last.name in self.live.names and last.name in self.informed
        for name in {*self.carrying, *[last.name] * stays}:
            host = self.hosts[name]
            slot = (self.before if host is self.sender else host.kernel.mappings())[at]
            # A full NAT may end a mapping of its own that is not assured.
            if host is self.sender and slot["state"] & TENTATIVE:
                continue
            assert slot["address"] == address or slot["expires"] <= host.now(), (
                f"at {self.loop.now:.2f} s, port {port} serves two subscribers: "
                f"{IPv4Address(address)} on {self.sender.name}, "
                f"and {IPv4Address(slot['address'])} on {name}"
            )


@contextlib.contextmanager
def runner():
    """Gives a function that runs the schedule of a seed."""
    with contextlib.ExitStack() as stack:
        place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = stack.enter_context(contextlib.closing(PinFolder(place / "pins")))
        stack.enter_context(simulation.simulated())

        @cache
        def kernels(config):
            paths = {name: folder.path / f"{name}{CONFIGS.index(config)}" for name in NAMES}
            return {name: stack.enter_context(Kernel(at, config)) for name, at in paths.items()}

        yield partial(_run, kernels)


def _run(kernels, seed):
    with contextlib.closing(PortSchedule(seed, kernels)) as schedule:
        schedule.loop.run_until_complete(schedule.storm())
    return schedule


if __name__ == "__main__":
    with runner() as run:
        schedules.main(run)
