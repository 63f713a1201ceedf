"""Random schedules for a service with replicas: deaths, one-way links, split brains, promotions.

python -m tests.signald.replica_schedules FIRST-SEED COUNT
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from flowsig.fpr.standby import stages_of, variants
from flowsig.nslp import codec, nni
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Generation, ServiceKey, rank
from flowsig.nslp.uni import (
    DeleteRequest,
    EventKind,
    HistoryRequest,
    Outcome,
    PromoteRequest,
    RecoverRequest,
    SetupRequest,
    State,
)
from signald.protocol.history import FETCH_AGAIN_AFTER
from tests.signald import schedules
from tests.signald.simulation import REFUSED_RULE

KEY = ServiceKey("a", "t", "1", "f")
NAMES = "abcde"
FAMILIES = (
    ("ae bd c", "ae bD c", "ae db c", "ae b cd", "ae b c", "a b c"),
    ("aed b", "ae bc", "ae bC", "aed bc", "ed b", "ae"),
    ("ae", "aed", "ade", "ad"),
    ("a bd c", "a bD c", "a bDe c", "a bd ce", "a db c"),
)
STORM_SECONDS = 5
SURVEY_AGE = 2.0
"""No request of these schedules takes longer from its survey to its commit, but the head's own."""


@cache
def generation_of(record):
    return codec.decode(Generation, record)


def has_inherited(later, term, decided):
    """Whether a later term has taken a decision over."""
    history = later.history if later else ()
    return any(
        (e.term, e.coordinator * bool(e.term)) == term and decided <= e.decided for e in history
    )


@dataclass
class Asked(schedules.Asked):
    term: tuple = (0, "")
    decided: int = 0
    number: int = 0


class ReplicaSchedule(schedules.Schedule):
    is_framed = False

    def __init__(self, seed):
        self.reached = Counter()
        """How often the cases that matter have come about."""
        self.idle_at, self.terms, self.heard_of = {}, {}, {}
        self.floors = {name: {} for name in NAMES}
        """For each platform, by term, the latest record that a reply has vouched for."""
        self.answered_at = dict.fromkeys(NAMES, -SURVEY_AGE)
        self.called_dead = set()
        """The platforms of which an operator has said so."""
        super().__init__(seed, names=NAMES, replicating=NAMES)
        self.family = self.random.choice((FAMILIES[0], *FAMILIES))
        self.history[KEY] = []

    def record(self, host):
        service = host.node and host.node.services.get(KEY)
        return service.record if service else nni.Record(KEY, self["a"].platform)

    def submit(self, host, stages=None, rule=""):
        fields = {"id": str(self.random.random()), "timeout_ms": 2000, "service": "1"}
        fields |= {
            "tenant": "t",
            "flow": "f",
            "head": self[(stages or host.name)[0]].platform.address,
        }
        if stages is None:
            request = DeleteRequest(**fields | {"head": self["a"].platform.address})
        else:
            request = SetupRequest(**fields, fpr=self.fpr(stages, rule))
        asked = Asked(request, term=rank(self.record(host).term))
        self.history[KEY].append(asked)

        def answered(reply):
            record = self.record(host)
            asked.outcome, asked.decided, asked.number = (
                reply.outcome,
                record.decided,
                record.number,
            )
            self.reached["carries"] += "carries traffic" in reply.cause
            self.reached["could take over"] += "could take over" in reply.cause
            if reply.ok and record.current:
                self.reached["changed after a promotion"] += bool(record.term)
                for name in set(NAMES) - set(reply.pending):
                    self.floors[name][asked.term] = record
                self.check_heads()

        host.request(request, answered)

    # The storm

    def storm(self):
        random = self.random
        self.has_late_replica = self.family is FAMILIES[3] and random.random() < 0.4
        if self.has_late_replica:
            late = random.choice(NAMES)
            self.replicating.remove(late)
            self.later(random.uniform(0, STORM_SECONDS), self.replicating.add, late)
        self.run(0.6)
        self.submit(self["a"], random.choice(self.family[:4]), "port 1")
        self.run(random.choice((0.008, 0.2, 0.2, 0.2)))
        self.network.loss = random.choice((0, 0, 0.2))
        self.mischief = random.choice((0, 0, 0.05, 0.25))
        self.crashes_are_reboots = random.random() < 0.3
        self.kernels_are_whole = not self.crashes_are_reboots
        moments = [random.uniform(0, STORM_SECONDS - 1) for _ in range(4)]

        def moment():
            return random.choice(moments) + random.uniform(0, random.choice((0.01, 0.05, 1)))

        for _ in range(random.randint(3, 9)):
            self.later(moment(), self.some_request)
        faults = (self.kill, self.kill_midway, self.reboot, self.fill_disk, self.stop_controller)
        links = (self.die, self.cut_data, self.one_way, self.split) * 2
        for _ in range(random.randint(1, 5)):
            self.later(moment(), random.choice(faults + links), self[random.choice("aabcdee")])
        for _ in range(random.choice((0, 1, 1, 2, 3))):
            self.later(
                when := moment(), random.choice((self.die, self.split)), self[random.choice("aaae")]
            )
            self.later(when + random.uniform(0, 0.3), self.promote, self[random.choice("eeeda")])
        if random.random() < 0.15:
            victim, backup = self[random.choice("aabe")], []
            self.later(moment(), lambda: backup.append(victim.disk.copy()))
            self.later(moment() + random.choice((0, 0.4)), self.lose_store, victim, backup)
        self.run(STORM_SECONDS + 0.8)

    def some_request(self):
        random = self.random
        running = [each for each in self.hosts.values() if each.node]
        leaders = [each for each in running if self.record(each).coordinator == each.name]
        if not leaders:
            return
        host, stages = random.choice(leaders), random.choice(self.family)
        if random.random() < 0.12:
            self.submit(host)
        elif stages[0] == "a" or (self.record(host).term and self.record(host).live):
            is_refused = random.random() < 0.1
            rule = REFUSED_RULE + random.choice(NAMES) if is_refused else ""
            self.submit(host, stages, rule or f"port {random.randint(1, 5)}")

    def promote(self, host):
        if host.node:
            self.called_dead |= {self.record(e).coordinator for e in self.hosts.values()}
            host.request(PromoteRequest(id="p", timeout_ms=1000), lambda reply: None)

    def pause(self):
        return self.random.choice((0.3, 2, 4, 6))

    def die(self, host):
        self.cut_data(host)
        self.split(host, host.name)

    def cut_data(self, host):
        self.cut.add(host.name)
        self.later(self.pause(), self.cut.discard, host.name)

    def split(self, host, side=None):
        before = set(self.blocked)
        self.isolate(side or {host.name, *self.random.sample(NAMES, self.random.randint(0, 2))})
        self.later(self.pause(), self.blocked.difference_update, self.blocked - before)

    def one_way(self, host):
        others = self.random.sample(NAMES, self.random.choice((1, 5)))
        way = self.random.choice((1, -1))
        pairs = {(host.name, each)[::way] for each in others}
        self.blocked |= pairs
        self.later(self.pause(), self.blocked.difference_update, pairs)

    def lose_store(self, host, backup):
        self.stores_are_whole, self.must_recover = False, host
        host.crash(reboot=self.random.random() < 0.5)
        host.lose_store(backup[0] if backup else None)

    # What must hold all along

    def deliver(self, host, sender, message):
        """No platform obeys a lower term than it has seen."""
        before, sent = self.record(host), len(self.sent)
        if isinstance(message, nni.Inspection) and message.abilities and not message.cause:
            self.answered_at[sender.name] = self.network.now
        super().deliver(host, sender, message)
        if isinstance(message, nni.Prepare | nni.Decision | nni.Abort) and message.key == KEY:
            term = (message.generation if isinstance(message, nni.Prepare) else message).term
            if rank(term) < rank(before.term):
                self.reached["lower term"] += 1
                votes = (e for _, _, e in self.sent[sent:] if isinstance(e, nni.Vote))
                is_ignored = self.record(host) is before and all(each.cause for each in votes)
                assert is_ignored, f"{host.name} obeyed a lower term"

    def written(self, host, records):
        record = records.get(KEY)
        if record is None or not self.stores_are_whole:
            return
        assert rank(record.term) >= self.terms.get(host.name, (0, "")), "a stored term fell"
        self.terms[host.name] = rank(record.term)
        self.heard_of[host.name] = max(record.term, self.heard_of.get(host.name), key=rank)
        if record.coordinator != host.name or record.live in self.committed:
            return
        self.committed.add(record.live)
        if (new := record.current) and len(record.generations) > 1:
            loaded = {each.name for held in record.generations[:-1] for each in held.platforms}
            wanted = {name for each in stages_of(new.fpr) for name in each.platforms}
            left_out = wanted & loaded - {e.name for e in new.platforms} if new.stages else set()
            long_ago = self.network.now - SURVEY_AGE
            alone = {e for e in left_out - self.called_dead if self.answered_at[e] < long_ago}
            is_path = all(alone & {e.name for e in each} for each in record.generations[-2].members)
            assert not is_path, f"{alone} could take over with the old rules"
            for name in left_out:
                self.reached["left out"] += 1
                age = self.network.now - self.idle_at.get(name, self.network.now)
                assert age < SURVEY_AGE, f"{name} carries traffic, and was left out"

    def open_heads(self):
        for host in self.hosts.values() if self.stores_are_whole else ():
            share = host.kernel.shares.get(KEY, {}).get(host.kernel.active.get(KEY))
            if share and share.is_head:
                yield host, share

    def watch(self, request):
        if isinstance(request, api.Prepare | api.Activate | api.Remove):
            self.check_heads()
        for host, share in self.open_heads():
            record = host.disk.records.get(KEY)
            if record and record.coordinator == host.name:
                self.note_path(share)

    def check_heads(self):
        for host, share in self.open_heads():
            self.check_head(host.name, generation_of(share.record))

    def holders(self, stamp):
        return {n for n, e in self.hosts.items() if stamp in e.kernel.shares.get(KEY, ())}

    def note_path(self, share):
        """A replica counts as idle while it is off the path, or the path is broken."""
        carrying = self.carrying(share)
        for name in NAMES:
            if name not in carrying or self.cut & {*carrying} or name not in self.idle_at:
                self.idle_at[name] = self.network.now

    def is_behind(self, name, generation):
        """Whether an acknowledged change follows it, on the same side of any split brain."""
        own, stamp, known = rank(generation.term), generation.stamp, self.heard_of.get(name)
        texts = [text for _, kind, _, text, *_ in self.events if kind is EventKind.DISCARDED]
        for term, vouched in self.floors[name].items():
            # A promotion on the far side of a split may undo it, once an event has said so.
            if any(f"generation {vouched.number}, made at {term[1] or 'a'}," in e for e in texts):
                continue
            if term == own:
                is_older = stamp < vouched.live
            else:
                is_older = stamp != vouched.live and has_inherited(vouched.term, own, stamp)
            if is_older and (term >= rank(known) or has_inherited(known, term, vouched.decided)):
                return True
        return False

    def check_head(self, name, generation):
        if rank(term := self.record(self[name]).term) > rank(self.heard_of.get(name)):
            self.heard_of[name] = term
        stamp, is_plain = generation.stamp, not self.events
        assert stamp in self.committed, "traffic came in before the commit"
        if self.is_behind(name, generation):
            # It may get the traffic at any moment, so the rest of its route must be gone.
            holders = self.holders(stamp)
            is_path = all(holders & {e.name for e in each} for each in generation.members)
            assert not is_path, f"{name} lacks an acknowledged change"
        is_in_use = name == "a" and self.record(self["a"]).generation(stamp)
        if is_in_use and is_plain and self.kernels_are_whole:
            for each in generation.platforms:
                held = self[each.name].kernel.shares.get(KEY, ())
                assert stamp in held, f"{each.name} dropped a generation that is in use"

    # What must hold in the end

    def calm(self):
        self.cut.clear()
        self.blocked.clear()
        # A replica that was left out could not refuse a rule then, and would do so for ever.
        self.refuses = False
        super().calm()
        if self.stores_are_whole:
            self.check_discards()
            self.check_history()

    def ask(self, name, request, tenant=None):
        """The operator does what a recovery advises."""
        reply = super().ask(name, request, tenant)
        advice = (e.text.partition("and promote ")[2] for e in (reply.remarks if reply else ()))
        if heir := next(filter(None, advice), None):
            self.reached["advised"] += 1
            self.isolate(name)
            self.ask(heir, PromoteRequest(id="p"))
            self.blocked.clear()
        return reply

    def leader(self):
        records = (self.record(each) for each in self.hosts.values())
        return self[max(records, key=lambda each: rank(each.term)).coordinator]

    def flaws(self, key):
        leader = self.leader()
        own = self.record(leader)
        if own.unverified and leader.node:
            everyone = tuple(self.route(self.hosts))
            self.ask(leader.name, RecoverRequest(id="r", platforms=everyone))
        stages = stages_of(own.current.fpr) if own.current else ()
        route = [name for each in stages for name in each.platforms]
        ends = {name for each in stages[:1] + stages[-1:] for name in each.platforms}
        for name, host in self.hosts.items():
            held, record = list(host.kernel.shares.get(key, ())), host.disk.records.get(key)
            if held != [own.live] * (name in route):
                yield f"{name} holds {held}, and {leader.name} uses {own.live} on {route}"
            if name in ends and host.kernel.active.get(key) != own.live:
                yield f"{name} is shut"
            if [each.stamp for each in (record.generations if record else ())] != held:
                yield f"the disk of {name} differs from its kernel"
            if held and record and record.term != own.term:
                yield f"{name} is in an earlier term"
            service = host.node and host.node.services.get(key)
            info = service and host.node.status.summary(service)
            if info and (info.state is not State.ACTIVE or info.pending):
                yield f"{name} says {info.state}, {info.cause!r}, pending {info.pending}"
        if self.stores_are_whole and (own.current and own.current.fpr) not in self.allowed(key):
            yield "an acknowledged request does not hold"

    def survives(self, asked):
        """Whether the highest term has taken this request over."""
        term = self.record(self.leader()).term
        return asked.term == rank(term) or has_inherited(term, asked.term, asked.decided)

    def allowed(self, key):
        allowed = [None]
        for each in sorted(self.history[key], key=lambda each: each.term):
            if each.outcome is Outcome.UNKNOWN:
                allowed.append(each.effect)
            elif each.outcome is not Outcome.REFUSED and self.survives(each):
                allowed = [each.effect]
        if self.has_late_replica:
            # Until all can load replicas, the head fails over by an update of its own.
            for _ in range(2):
                allowed += [moved for each in allowed if each for moved in variants(each)]
        return allowed

    def check_history(self):
        """Each replica of the head has every generation, as the coordinator has it."""

        def histories():
            request = HistoryRequest(id="h", service="1")
            replies = (self.ask(each.name, request) for each in own.current.members[0])
            return {
                tuple((e.generation, e.is_deletion, e.note) for e in each.revisions)
                for each in replies
            }

        own = self.record(self.leader())
        if own.current:
            if len(histories()) > 1:
                self.run(3 * FETCH_AGAIN_AFTER)
            found, *others = histories()
            assert not others, "the replicas' histories differ"
            numbers = [number for number, is_deletion, _ in found if not is_deletion]
            # A replica may be promoted before it has fetched what came before its time.
            assert own.term or numbers == list(range(1, own.number + 1)), "the history has a gap"

    def check_discards(self):
        texts = [text for _, kind, _, text, *_ in self.events if kind is EventKind.DISCARDED]
        done = [each for each in self.history[KEY] if each.outcome is Outcome.DONE]
        for each in done:
            # A deletion that its own head has followed with a set-up is part of that change.
            is_last = not any(e.decided > each.decided for e in done if e.term == each.term)
            if (each.effect or is_last) and not self.survives(each):
                self.reached["discarded" if each.effect else "discarded deletion"] += 1
                what = f"generation {each.number}" if each.effect else "the deletion"
                words = f"{what}, made at {each.term[1] or KEY.head},"
                later = self.history[KEY][self.history[KEY].index(each) :]
                if not each.effect and any(
                    e.effect and e.outcome is Outcome.UNKNOWN for e in later
                ):
                    words = words.removeprefix(what)
                assert any(words in text for text in texts), f"no event names {words} discarded"


def run(seed):
    schedule = ReplicaSchedule(seed)
    schedule.storm()
    schedule.calm()
    generation_of.cache_clear()
    return schedule


if __name__ == "__main__":
    schedules.main(run)
