"""NetPaaS's answers, on domains whose best answers are known."""

import asyncio
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from bench.domains import domain_of, prefix, random_domain
from bench.optimal_allocation import least_cost
from flowsig.nslp.netpaas import Allocate, Discover, Rank, Site
from svcbrokerd.domain import Infeasible, Usage
from svcbrokerd.netpaas import NetPaasService, NetworkMap, allocate, discover, rank
from svcbrokerd.netpaas.allocation import problem_of
from svcbrokerd.netpaas.search import Problem, Search

# p3 -9- p0 -1- p1 -1- p2, p0 -4- p4 -4- p5; p6 is cut off. They have 0, 1, 3, 3, 0, 2, 1 GHz free.
LINKS = {(0, 1): 1, (1, 2): 1, (0, 3): 9, (0, 4): 4, (4, 5): 4}
VIEW = domain_of({ends: (ms, 1000) for ends, ms in LINKS.items()}, [1, 0.6, 0, 0, 1, 0.3, 0.6])
BUSY = VIEW._replace(booked=Usage(bandwidth={"p0/to1|p1/to0": 810, "p0/to3|p3/to0": 100}))
P0, P1, P2, P3, P4, P5, P6 = map(prefix, range(7))


def placed(answer):
    return {site.platform: site.servers for site in answer.sites}


@pytest.mark.parametrize(
    ("goal", "order"), [("delay", (P2, P5, P3)), ("hops", (P3, P2, P5)), ("load", (P5, P3, P2))]
)
def test_ranking_follows_the_goal_and_puts_those_out_of_reach_last(goal, order):
    servers = ("192.0.2.1", P3, P6, P5, "::1", P2)
    answer = rank(NetworkMap(BUSY), Rank("198.18.0.7", servers, goal))
    assert answer.ranking == (*order, "192.0.2.1", P6, "::1")


def test_the_longest_prefix_counts_and_may_be_behind_two_platforms():
    platforms = dict(VIEW.platforms)
    for name in ("p3", "p5"):
        lan, *others = platforms[name].attachments
        lan = replace(lan, prefixes=("198.18.0.128/25", "2001:db8::/32"))
        platforms[name] = replace(platforms[name], attachments=(lan, *others))
    network_map = NetworkMap(VIEW._replace(platforms=platforms))
    assert [network_map.find(e) for e in ("198.18.0.129", "2001:db8::1", P0)] == [
        (3, 5),
        (3, 5),
        (0,),
    ]
    assert rank(network_map, Rank("2001:db8::1", (P0, P4))).ranking == (P4, P0)
    assert network_map.path((0,), (3, 5)).delay == 8


def test_discovery_counts_what_is_booked():
    network_map = NetworkMap(VIEW._replace(booked=Usage(cycles={"p2": 1.5e9})))
    assert placed(discover(network_map, Discover(2e9))) == {"p3": 1, "p5": 1}
    sites = discover(network_map, Discover(1e9, (P0, P4))).sites
    assert [(e.platform, e.servers, e.users, e.delay) for e in sites] == [
        ("p1", 1, (P0,), 1),
        ("p2", 1, (), 2),
        ("p5", 2, (P4,), 4),
        ("p3", 3, (), 9),
    ]


def test_allocation_splits_demand_and_adds_no_useless_server():
    network_map, demands = NetworkMap(VIEW), ((P1, 1500.0), (P3, 400.0))
    answer = allocate(network_map, Allocate(demands, servers=9))
    sent = [(e.platform, e.servers, e.bandwidth) for e in answer.sites]
    assert sent == [("p1", 1, 1000), ("p2", 1, 500), ("p3", 1, 400)]
    assert (answer.mean_delay, answer.worst_link) == (500 / 1900, 0.5)
    assert placed(allocate(network_map, Allocate(demands))) == {"p1": 1, "p2": 1}
    assert placed(allocate(network_map, Allocate(demands, locations=1))) == {"p2": 2}
    assert placed(allocate(network_map, Allocate(demands, ((P1, 1500.0),)))) == {"p3": 1}
    assert placed(allocate(network_map, Allocate(demands, ((P1, 1900.0),)))) == {}


def test_allocation_by_load_avoids_the_full_link():
    question = Allocate(((P0, 100.0),))
    assert placed(allocate(NetworkMap(BUSY), question)) == {"p1": 1}
    assert placed(allocate(NetworkMap(BUSY), replace(question, goal="load"))) == {"p5": 1}


@pytest.mark.parametrize(
    ("ask", "question", "constraint"),
    [
        (rank, Rank("192.0.2.1", (P0,)), "end-point"),
        (discover, Discover(4e9), "capacity"),
        (discover, Discover(2e9, (P6,)), "path"),
        (allocate, Allocate(((P0, 1.0),), (("192.0.2.1", 1.0),)), "end-point"),
        (allocate, Allocate(((P0, 2001.0),), servers=2), "servers"),
        (allocate, Allocate(((P0, 10_001.0),)), "capacity"),
        (allocate, Allocate(((P0, 3001.0),), locations=1), "locations"),
        (allocate, Allocate(((P6, 1001.0),)), "path"),
        (lambda *both: allocate(*both, seconds=-1), Allocate(((P0, 1.0),)), "time"),
    ],
)
def test_no_answer_names_the_constraint(ask, question, constraint):
    with pytest.raises(Infeasible) as caught:
        ask(NetworkMap(VIEW), question)
    assert caught.value.constraint == constraint


def test_a_search_that_is_cut_short_still_meets_the_demand(monkeypatch):
    def out_of_time(*_):
        raise TimeoutError

    monkeypatch.setattr(Search, "_move", out_of_time)
    answer = allocate(NetworkMap(VIEW), Allocate(((P0, 2500.0),)))
    assert answer.is_cut_short and sum(site.bandwidth for site in answer.sites) == 2500


def test_a_tenant_cannot_tell_close_loads_apart_and_gets_no_figure():
    def answers(cycles, bandwidth, for_tenant):
        booked = Usage({"p2": cycles}, {"p0/to1|p1/to0": bandwidth, "p0/to3|p3/to0": 150})
        network_map = NetworkMap(VIEW._replace(booked=booked), for_tenant=for_tenant)
        return (
            rank(network_map, Rank(P0, (P3, P2), "load")),
            discover(network_map, Discover(1.0, (P0,))),
            allocate(network_map, Allocate(((P2, 3000.0),), cycles=0.95e9)),
        )

    one, other = (1e7, 110), (2.4e8, 190)
    assert all(a != b for a, b in zip(answers(*one, False), answers(*other, False), strict=True))
    assert answers(*one, True) == answers(*other, True)
    for answer in msgspec.to_builtins(answers(*one, True)):
        assert answer.keys() <= {"ranking", "sites"}
        assert all(e.keys() <= {"platform", "servers", "users"} for e in answer.get("sites", ()))


def test_the_adviser_follows_the_view_and_lets_a_tenant_queue_once():
    async def run():
        adviser, question = NetPaasService(), Rank(P0, (P2, P5), "load")
        assert (await adviser.answer(VIEW, question, None)).ranking == (P2, P5)
        assert (await adviser.answer(BUSY, question, None)).ranking == (P5, P2)
        asked = (adviser.answer(VIEW, Discover(3e9), each) for each in ("cdn", "cdn", "other"))
        first, second, third = await asyncio.gather(*asked, return_exceptions=True)
        assert first.sites == third.sites == (Site("p2", 1), Site("p3", 1))
        assert second.constraint == "busy"
        assert await adviser.answer(VIEW, Discover(3e9), "cdn") == first

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(25))
def test_users_are_split_over_the_chosen_servers_as_well_as_can_be(seed):
    random = Random(seed)
    demands = [random.randint(1, 9) for _ in range(6)]
    distances = [[random.randint(0, 20) for _ in demands] for _ in range(7)]
    slots = [4, *(random.randint(0, 3) for _ in range(4))]
    problem = Problem(demands, distances, slots, [3, 5], 12, 4, random.randint(1, 4))
    search = Search(problem)
    assert search.run() and not search.assignment.unserved()
    assert len(search.placed) <= problem.locations and search.placed.total() <= problem.servers
    assert all(count <= slots[at] for at, count in search.placed.items())
    chosen = problem._replace(slots=[search.placed[at] for at in range(5)])
    assert search.assignment.cost() == pytest.approx(least_cost(chosen))


@pytest.mark.parametrize("seed", range(6))
def test_local_search_is_near_the_optimum(seed):
    random = Random(seed)
    network_map = NetworkMap(random_domain(random, 12))
    demands = tuple((prefix(at), random.uniform(10, 500)) for at in range(12))
    problem = problem_of(network_map, Allocate(demands, servers=5))
    search = Search(problem)
    search.run()
    assert 0.9999 <= search.assignment.cost() / least_cost(problem) <= 1.05
