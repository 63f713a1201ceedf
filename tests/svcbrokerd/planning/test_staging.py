"""Plans with replicas, and what the broker makes of failures, without a lab."""

from itertools import combinations, pairwise, product
from random import Random

import pytest
from msgspec.structs import replace

from flowsig.fpr.validate import incompleteness, validate
from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Adjacency, Attachment, Intent, News, Registration, WantedPm
from flowsig.nslp.model import ActionKind, Platform
from flowsig.nslp.platform_api import ProbedLink
from svcbrokerd import planning
from svcbrokerd.booking.capacity import CapacityLedger
from svcbrokerd.booking.replan import replan
from svcbrokerd.domain import Infeasible, Usage, View
from svcbrokerd.intents import Intents
from svcbrokerd.observing.probes import AVOIDED_SECONDS
from svcbrokerd.observing.registry import Registry
from svcbrokerd.store.locks import RecordLocks
from svcbrokerd.store.records import Booking, Layout, Ledger
from tests.svcbrokerd.providers import rig

SOURCE, DESTINATION = "198.18.0.0/24", "198.19.0.0/24"
WALL, NAT = WantedPm("wall", "Firewall", "udp", cycles=100_000), WantedPm("nat", "NAT")
WANTED = Intent("s", "acme", SOURCE, DESTINATION, (WALL,), bandwidth=100, replicas=2)
NEED = (100_000 + 2000) * 12_500
"""The cycles of a platform that runs WALL."""


def domain(*lans, floats=False, slow=(), narrow=(), **capacities):
    """Each LAN is a word, and each platform a letter. The first LAN has the source behind it,
    and the last the destination.
    """
    platforms = {}
    for name in sorted(set("".join(lans))):
        nics = []
        for number, lan in ((at, each) for at, each in enumerate(lans) if name in each):
            address = f"10.0.{number}.{ord(name) % 254 + 1}"
            if prefix := {0: SOURCE, len(lans) - 1: DESTINATION}.get(number):
                floating = (f"10.0.{number}.1",) * floats
                nics.append(Attachment(f"n{number}", address, (prefix,), floating=floating))
            else:
                figures = 9 if name in slow else 1, 50 if name in narrow else 10_000
                near = tuple(Adjacency(each, *figures) for each in lan if each != name)
                nics.append(Attachment(f"n{number}", address, neighbours=near))
        platform = Platform(name, f"192.0.2.{ord(name) % 254 + 1}", 50002)
        ports = ((10_000 + 100 * (name == "z"), 20_000),)
        capacity = capacities.get(name, 9e9)
        platforms[name] = Registration(platform, tuple(nics), capacity, claim_ports=ports)
    return View("own", platforms, Usage())


PLAIN = "a", "abcd", "bcdy", "y"
FLOATING = "ae", "aebcd", "bcdyz", "yz"


def solved(view, **changes):
    """Plans, and checks that the platforms would take the route."""
    segment = planning.segment_of(replace(WANTED, **changes))
    solution = planning.solve(view, segment)
    fpr = planning.fpr_of(view, segment, solution, None, None, "s")
    validate(fpr)
    assert incompleteness(fpr) is None
    return solution, fpr


def stages(solution):
    return [("".join(e.platform for e in each.stage), *each.pms) for each in solution.part.route]


def test_each_replica_and_each_link_is_booked_for_the_whole_load():
    solution, fpr = solved(domain(*PLAIN, b=1e9), chain=(WALL, NAT))
    assert stages(solution) == [("a",), ("cd", "wall", "nat"), ("y",)]
    assert solution.usage.cycles["c"] == solution.usage.cycles["d"] > NEED
    assert list(solution.usage.bandwidth.values()) == 4 * [100]
    (standby,) = fpr.standbys
    assert standby.fpro.pms == fpr.fpros[1].pms and not standby.is_active
    assert sum("has no replica" in each for each in solution.reasons) == 2


def test_ends_that_share_a_floating_address_all_get_the_service():
    view = domain(*FLOATING, floats=True)
    for replicas, inner in ((1, 1), (2, 2), (3, 3)):
        solution, fpr = solved(view, chain=(NAT,), replicas=replicas)
        assert [len(each.stage) for each in solution.part.route] == [2, inner, 2]
        assert solution.chain[0].config == "10.0.3.1, PORTS 10100-12147"
        floating = [e.address for each in fpr.fpros for e in each.actions_of(ActionKind.FLOATING)]
        assert floating == ["10.0.0.1", "10.0.3.1"]
        assert fpr.standbys[0].fpro.actions_of(ActionKind.FILTER)
    assert stages(solved(domain("ae", "ae", floats=True))[0]) == [("ae", "wall")]
    assert [len(each[0]) for each in stages(solved(domain(*FLOATING))[0])] == [1, 2, 1]


def test_only_stages_between_the_ends_are_active():
    solution, fpr = solved(domain(*FLOATING, floats=True), replica_mode="active")
    assert stages(solution)[1] == ("bc", "wall")
    assert [each.is_active for each in fpr.standbys] == [False, True, False]


@pytest.mark.parametrize(
    ("view", "changes", "constraint", "words"),
    [
        (domain(*PLAIN), {"replicas": 4}, "replicas", "no route with 4 replicas"),
        (domain("a", "ab", "ac", "by", "cy", "y"), {}, "replicas", "one NIC"),
        (domain("a", "ay", "y"), {"chain": ()}, "replicas", "no stage"),
        (domain("ae", "ae", floats=True), {"replica_mode": "active"}, "replicas", "2 active"),
        (domain(*PLAIN, b=1e9, c=1e9), {}, "capacity", "on each replica"),
        (domain(*PLAIN, narrow="bc"), {}, "bandwidth", "every link"),
        (domain(*PLAIN, slow="bc"), {"most_delay": 5}, "delay", "18 ms"),
        (domain(*FLOATING, floats=True, e=1e6), {"replicas": 1}, "capacity", "its ends"),
    ],
)
def test_an_intent_that_cannot_get_its_replicas_names_the_constraint(
    view, changes, constraint, words
):
    with pytest.raises(Infeasible, match=words) as caught:
        solved(view, **changes)
    assert caught.value.constraint == constraint


def test_a_large_switch_has_plans_and_true_refusals():
    lan = "".join(chr(0x100 + each) for each in range(60))
    chain = tuple(replace(WALL, name=f"w{each}", cycles=300_000) for each in range(6))
    solution, _ = solved(domain("a", "a" + lan, lan + "y", "y"), chain=chain, replicas=3)
    assert [len(each.stage) for each in solution.part.route] == [1, 3, 3, 3, 1]
    full = domain("a", "a" + lan, lan + "y", "y", **dict.fromkeys(lan[1:], 1e9))
    for view, constraint in (
        (full, "capacity"),
        (domain("a", "a" + lan, lan[0] + "y", "y"), "replicas"),
    ):
        with pytest.raises(Infeasible) as caught:
            solved(view)
        assert caught.value.constraint == constraint


def test_a_plan_is_found_where_one_exists_and_is_sound():
    """Against all choices of one or two stages between the ends, on random LANs."""
    found = 0
    for seed in range(150):
        random = Random(seed)
        lans = ["".join(random.sample("abcdefy", random.randint(2, 5))) for _ in range(4)]
        view = domain("a", *lans, "y")

        def are_joined(route):
            return all(
                any(set(near + far) <= set(lan) for lan in lans)  # noqa: B023
                for near, far in pairwise(("a", *route, "y"))
            )

        pairs = list(map("".join, combinations("bcdef", 2)))
        routes = [*product(pairs), *(e for e in product(pairs, pairs) if len(set("".join(e))) == 4)]
        try:
            solution, _ = solved(view)
        except Infeasible:
            assert not any(map(are_joined, routes)), seed
            continue
        found += 1
        route = solution.part.route
        assert {len(each.stage) for each in route[1:-1]} == {2}
        for before, after in pairwise(route):
            for near, far in product(before.stage, after.stage):
                assert near.egress == far.ingress, seed
    assert 30 < found < 150


class Running:
    """A booked service, and the registry of a broker."""

    def __init__(self, view, **changes):
        self.registry = Registry(None, 3)
        for each in view.platforms.values():
            self.registry.hear(each, News())
        self.segment = planning.segment_of(replace(WANTED, **changes))
        self.solution, self.now = planning.solve(view, self.segment), 0

    def probes(self, seconds, **links):
        for name, own in links.items():
            news = News(links=tuple(ProbedLink(*each) for each in own))
            self.registry.reports.hear(name, news)
        for self.now in (self.now, self.now + seconds):  # noqa: B020
            self.registry.probes.review(
                self.registry.reports.platforms, self.registry.lost, self.now
            )

    def replan(self, *avoided, mends=False, **changes):
        usage, segment = self.solution.usage, replace(self.segment, **changes)
        booking = Booking("acme", "s", "f", Layout(self.segment, self.solution), usage, None)
        accounts = CapacityLedger("own", None, self.registry)
        self.solution = replan(accounts, Ledger(usage), booking, segment, avoided, mends=mends)
        self.segment = segment
        return [each[0] for each in stages(self.solution)]


def test_a_lost_replica_is_replaced_behind_the_one_that_took_over():
    running = Running(domain(*PLAIN, d=90e9, b=99e9, c=95e9))
    running.registry.lost.add("b")
    assert running.replan(chain=(NAT, WALL)) == ["a", "bc", "y"]
    assert stages(running.solution)[1] == ("bc", "nat", "wall")
    assert running.replan(mends=True) == ["a", "cd", "y"]
    running.registry.lost.add("c")
    assert running.replan(mends=True) == ["a", "d", "y"]
    with pytest.raises(Infeasible, match="no other platform"):
        running.replan(mends=True)
    assert running.replan(chain=(WALL,)) == ["a", "d", "y"]
    running.registry.lost = {"b", "d"}
    assert running.replan() == ["a", "c", "y"]
    running.registry.lost.clear()
    assert running.replan(mends=True) == ["a", "cb", "y"]


def test_no_pm_leaves_the_replica_that_took_over():
    running = Running(domain("a", "abcde", "bcy", "dey", "y", b=99e9, c=99e9))
    running.registry.lost.add("b")
    with pytest.raises(Infeasible, match="no other platform"):
        running.replan(mends=True)


def test_a_drain_and_another_number_keep_the_replicas_that_they_can():
    running = Running(domain(*PLAIN), replicas=1, chain=(NAT,))
    assert running.replan(replicas=2) == ["a", "bc", "y"]
    assert stages(running.solution)[1] == ("bc", "nat")
    assert running.replan("b") == ["a", "cd", "y"]
    assert running.replan(replicas=3) == ["a", "cdb", "y"]
    with pytest.raises(Infeasible, match="3 replicas"):
        running.replan("b")
    assert running.replan(replicas=1) == ["a", "c", "y"]


def test_a_dead_link_is_left_and_then_avoided_for_a_while():
    running = Running(domain(*PLAIN))
    running.probes(9, b=[("n1", "a", False)])
    running.probes(2, a=[("n1", "b", False), ("n1", "c", True)])
    assert not running.registry.probes.dead_links
    running.probes(2)
    assert running.replan(mends=True) == ["a", "cd", "y"]
    running.probes(4, a=[("n1", "c", False), ("n1", "d", True)], b=[], c=[("n1", "a", False)])
    with pytest.raises(Infeasible, match="no other platform"):
        running.replan(mends=True)
    running.probes(AVOIDED_SECONDS)
    assert running.replan(mends=True) == ["a", "db", "y"]


def test_an_end_that_is_cut_off_does_not_take_the_next_stage_with_it():
    running = Running(domain(*FLOATING, floats=True))
    back = [("n1", "e", False)]
    running.probes(4, e=[("n1", "b", False), ("n1", "c", False)], b=back, c=back)
    assert len(running.registry.probes.dead_links) == 4
    with pytest.raises(Infeasible, match="no other platform"):
        running.replan(mends=True)
    running.registry.lost |= {"b", "y"}
    running.probes(4)
    assert running.replan(mends=True) == ["ae", "cd", "yz"]


def test_a_broker_that_would_ignore_replicas_cannot_read_the_request():
    for changes, version in (({}, 3), ({"replicas": 1}, 1), ({"replicas": 1, "encrypt": True}, 2)):
        sent = replace(WANTED, **changes)
        received = api.decode_request(api.encode(api.Send(sent)))
        assert (received.version, received.intent) == (version, sent)
    assert "1 to 8 replicas" in api.validation_error(replace(WANTED, replicas=9))


@rig.in_a_loop
async def test_replicas_across_providers_are_refused(tmp_path):
    async with rig.row(tmp_path) as brokers:
        alpha = brokers["alpha"]
        intents = Intents(alpha.store, RecordLocks(alpha.store), alpha.domain, alpha.providers)
        await intents.send(rig.intent())
        for ask in (intents.plan, intents.send):
            with pytest.raises(Infeasible, match="only within one") as caught:
                await ask(rig.intent(replicas=2))
            assert caught.value.constraint == "replicas"
