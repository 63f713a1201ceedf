"""Random schedules of requests and faults, and what must hold during and after each.

python -m tests.signald.schedules FIRST-SEED COUNT
"""

import gc
import logging
import sys
from dataclasses import dataclass
from functools import cache, lru_cache

from flowsig.fpr import standby
from flowsig.fpr.validate.route import incompleteness, validate, validate_at
from flowsig.nslp import codec
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Generation, ServiceKey
from flowsig.nslp.uni import DeleteRequest, Outcome, RecoverRequest, SetupRequest, State
from signald.protocol.policy import validation_error
from tests.routes import chain
from tests.signald.simulation import REFUSED_RULE, Domain

ROUTES = {"a": ("abc", "adc", "ac", "abdc", "abd", "a"), "c": ("cba", "cda", "cb")}
STORM_SECONDS = 1.5
MAX_CALM = 120

route_with = cache(chain)


@cache
def fpr_of(record):
    return codec.decode(Generation, record).fpr


@dataclass
class Asked:
    request: object
    outcome: Outcome = Outcome.UNKNOWN

    @property
    def effect(self):
        return getattr(self.request, "fpr", None)


class Schedule(Domain):
    def __init__(self, seed, options=dict, **more):
        self.history, self.deleted_at, self.committed = {}, {}, set()
        self.kernels_are_whole = self.stores_are_whole = True
        self.must_recover = None
        super().__init__(seed, options=options, **more)
        self.random = self.network.random

    def submit(self, head, service, route=None, rule=""):
        host = self[head]
        if host.node is None:
            return
        key = ServiceKey(head, "t", service, "f")
        fields = {"id": str(self.random.random()), "timeout_ms": 2000, "service": service}
        fields |= {"tenant": "t", "flow": "f", "head": host.platform.address}
        if route is None:
            request = DeleteRequest(**fields)
        else:
            request = SetupRequest(**fields, fpr=route_with(tuple(self.route(route)), rule))
        asked = Asked(request)
        self.history.setdefault(key, []).append(asked)
        host.request(request, lambda reply: setattr(asked, "outcome", reply.outcome))

    # The storm

    def storm(self):
        random = self.random
        self.network.loss = random.choice((0, 0, 0.2))
        self.mischief = random.choice((0, 0.05, 0.25))
        self.crashes_are_reboots = random.random() < 0.3
        self.kernels_are_whole = not self.crashes_are_reboots
        if random.random() < 0.25:
            for name in random.sample("bcd", random.randint(1, 2)):
                self[name].is_outdated = True
        moments = [random.uniform(0, STORM_SECONDS) for _ in range(4)]

        def moment():
            """Close to one another, so that faults meet requests."""
            return random.choice(moments) + random.uniform(0, random.choice((0.01, 0.05, 0.4)))

        for _ in range(random.randint(3, 9)):
            self.later(moment(), self.some_request)
        faults = (self.kill, self.kill_midway, self.reboot, self.partition, self.fill_disk)
        for _ in range(random.randint(0, 4)):
            fault = random.choice((*faults, self.stop_controller, self.replay))
            self.later(moment(), fault, self[random.choice("aabcd")])
        if random.random() < 0.3:
            victim, backup = self[random.choice("aabc")], []
            self.later(moment(), lambda: backup.append(victim.disk.copy()))
            self.later(moment() + random.choice((0, 0.4)), self.lose_store, victim, backup)
        self.run(STORM_SECONDS + 0.8)

    def some_request(self):
        random = self.random
        head = random.choice("aaac")
        service = random.choice("112") if head == "a" else "1"
        if random.random() < 0.25:
            self.submit(head, service)
            return
        route = random.choice(ROUTES[head])
        is_refused = random.random() < 0.15
        rule = REFUSED_RULE + random.choice(route) if is_refused else f"port {random.randint(1, 5)}"
        self.submit(head, service, route, rule)

    def kill(self, host):
        host.crash(down_for=self.random.choice((0.01, 0.5)))

    def kill_midway(self, host):
        host.crash_at = host.steps + self.random.randint(1, 12)

    def reboot(self, host):
        self.kernels_are_whole = False
        host.crash(reboot=True, down_for=self.random.choice((0.01, 0.5)))

    def partition(self, host):
        self.network.partitioned_until = self.network.now + self.random.choice((0.1, 1, 4))

    def fill_disk(self, host):
        host.disk_is_full = True
        self.later(self.random.choice((0.02, 0.5)), setattr, host, "disk_is_full", False)

    def stop_controller(self, host):
        if host.controller > 0:
            self.later(self.random.choice((0.01, 0.7)), self.start_controller, host)
            host.controller = -host.controller - 1000

    def start_controller(self, host):
        host.controller = abs(host.controller)

    def replay(self, host):
        """A request that was carried out comes again, long after."""
        done = [
            (key, each)
            for key, asked in self.history.items()
            for each in asked
            if each.outcome is Outcome.DONE
        ]
        if done and self.stores_are_whole:
            key, each = self.random.choice(done)
            if self[key.head].node is not None:
                self[key.head].request(each.request, lambda reply: None)

    def lose_store(self, host, backup):
        self.stores_are_whole, self.must_recover = False, host
        for key, asked in self.history.items():
            if key.head == host.name:
                self.forgive(host, key, asked)
        host.crash(reboot=self.random.random() < 0.5)
        host.lose_store(backup[0] if backup else None)

    def forgive(self, host, key, asked):
        """What the head alone knew went with its store, and binds no one."""
        record = host.disk.records.get(key)
        others = (each.disk.records.get(key) for each in self.hosts.values() if each is not host)
        is_known_elsewhere = record and any(
            each and each.decided == record.decided and (each.current or not each.live)
            for each in others
        )
        for each in reversed(asked):
            if each.outcome is Outcome.DONE and is_known_elsewhere:
                break
            each.outcome = Outcome.UNKNOWN

    # What must hold all along

    def written(self, host, records):
        for key, record in records.items():
            if key.head == host.name and record is not None:
                self.committed.add(record.live)
                if not record.live:
                    self.deleted_at[key] = record.decided

    def watch(self, request):
        if not self.stores_are_whole or isinstance(request, api.Health | api.List):
            return
        key = request.share.key if isinstance(request, api.Prepare) else request.key
        for host in self.hosts.values():
            stamp = host.kernel.active.get(key)
            if stamp is None:
                continue
            share = host.kernel.shares[key][stamp]
            assert stamp in self.committed or not share.is_head, "traffic came in before the commit"
            is_in_use = stamp in self.committed and stamp > self.deleted_at.get(key, 0)
            if is_in_use and share.is_head and self.kernels_are_whole:
                for platform in fpr_of(share.record).platforms:
                    held = self[platform.name].kernel.shares.get(key, ())
                    assert stamp in held, f"{platform.name} dropped a generation that is in use"

    # What must hold in the end

    def calm(self):
        self.network.loss = self.mischief = 0
        for host in self.hosts.values():
            host.crash_at = None
        self.run(max(self.network.partitioned_until - self.network.now, 0) + 1.3)
        while self.must_recover is not None:
            everyone = tuple(self.route(self.hosts))
            reply = self.ask(self.must_recover.name, RecoverRequest(id="r", platforms=everyone))
            if reply and reply.ok:
                break
            assert self.network.now < MAX_CALM, f"recover fails: {reply}"
            self.run(1)
        self.settle()

    def settle(self):
        # A message that was held up may still stir things briefly, so the peace must last.
        quiet_checks = 0
        while quiet_checks < 4:
            flaws = [flaw for key in self.history for flaw in self.flaws(key)]
            quiet_checks = 0 if flaws else quiet_checks + 1
            assert self.network.now < MAX_CALM, f"it never settles: {flaws}"
            self.run(0.5)

    def flaws(self, key):
        head = self[key.head]
        stamp = head.kernel.active.get(key)
        fpr = stamp and fpr_of(head.kernel.shares[key][stamp].record)
        route = [each.name for each in fpr.platforms] if fpr else []
        for name, host in self.hosts.items():
            held = list(host.kernel.shares.get(key, ()))
            if held != ([stamp] if name in route else []):
                yield f"{key}: {name} holds {held}, and the head uses {stamp} on {route}"
            if route[-1:] == [name] and host.kernel.active.get(key) != stamp:
                yield f"{key}: the tail is shut"
            record, service = host.disk.records.get(key), host.node.services.get(key)
            if [each.stamp for each in (record.generations if record else ())] != held:
                yield f"{key}: the disk of {name} differs from its kernel"
            info = service and host.node.status.summary(service)
            if info and (info.state is not State.ACTIVE or info.pending):
                yield f"{key}: {name} says {info}"
        if fpr not in self.allowed(key):
            yield f"{key}: an acknowledged request does not hold"

    def allowed(self, key):
        allowed = [None]
        for each in self.history[key]:
            if each.outcome is Outcome.UNKNOWN:
                allowed.append(each.effect)
            elif each.outcome is not Outcome.REFUSED:
                allowed = [each.effect]
        return allowed


def run(seed, options=dict):
    schedule = Schedule(seed, options)
    schedule.storm()
    schedule.calm()
    fpr_of.cache_clear()
    return schedule


def speed_up():
    """Has signald remember what pure functions have returned, since the same routes recur."""
    gc.freeze()
    gc.set_threshold(50_000)
    pure = (standby.switched, validate, validate_at, incompleteness, validation_error)
    for function in pure:
        remembering = lru_cache(8192)(function)
        for name, module in list(sys.modules.items()):
            is_own = name.startswith(("flowsig.", "signald."))
            if is_own and getattr(module, function.__name__, None) is function:
                setattr(module, function.__name__, remembering)


def main(run):
    logging.disable()
    speed_up()
    first, count = map(int, sys.argv[1:])
    failures = 0
    for seed in range(first, first + count):
        try:
            run(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r}"[:400], flush=True)
    print(f"{count - failures} passed, {failures} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(run)
