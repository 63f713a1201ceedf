from random import Random

import pytest
from msgspec.structs import replace

from bench import optimal_placement
from bench.domains import domain_of, prefix, random_domain, random_segment
from bench.placement import spread
from flowsig.fpr.validate import incompleteness, validate
from flowsig.nslp.broker import Adjacency, Attachment, Intent, WantedPm
from flowsig.nslp.model import ActionKind, Fpr
from svcbrokerd import planning
from svcbrokerd.domain import Border, End, Infeasible, Segment, Usage
from svcbrokerd.planning import routes, search
from svcbrokerd.planning.graph import Graph
from svcbrokerd.planning.problem import Problem

# The way by p1 is quick, and the way by p2 is wide. p4 stands alone.
LINKS = {(0, 1): (1, 1000), (1, 3): (1, 1000), (0, 2): (5, 10_000), (2, 3): (5, 10_000)}
VIEW = domain_of(LINKS, [0.9, 0.5, 0.0, 0.9, 0.0])
TRAFFIC = (f"src net {prefix(0)} and dst net {prefix(3)}",)
SEGMENT = Segment(End(prefix(0)), End(prefix(3)), TRAFFIC, (), 100, 1250)
"""10,000 packets a second."""


def pm(name, megacycles=1, kind="Firewall", **more):
    return WantedPm(name, kind, cycles=megacycles * 100, **more)


def placed(view=VIEW, keep=None, **changes):
    solution = planning.solve(view, replace(SEGMENT, **changes), keep)
    return {each.platform: each.pms for each in solution.part.route}


def test_the_objective_and_the_bounds_choose_the_route():
    chain = (pm("wall", 100),)
    assert placed(chain=chain) == {"p0": (), "p2": ("wall",), "p3": ()}
    assert placed(chain=chain, objective="delay") == {"p0": (), "p1": ("wall",), "p3": ()}
    assert "p1" in placed(chain=chain, most_delay=9)
    assert "p2" in placed(objective="delay", bandwidth=1100)


def test_pms_keep_their_order_and_their_ends():
    chain = (pm("first", near="source"), pm("big", 2000), pm("last", near="destination"))
    assert placed(chain=chain) == {"p0": ("first",), "p2": ("big",), "p3": ("last",)}


@pytest.mark.parametrize(
    ("changes", "constraint", "words"),
    [
        ({"exit": End("203.0.113.0/24")}, "end-point", "203.0.113.0/24"),
        ({"exit": End(provider="beta")}, "end-point", "a border to beta"),
        ({"exit": End(prefix(4))}, "path", "no links lead"),
        ({"bandwidth": 20_000}, "bandwidth", "20000 Mbit/s"),
        ({"most_delay": 1.5}, "delay", "takes 2 ms"),
        ({"most_delay": 5, "chain": (pm("ids", 2000),)}, "delay", "a route of 10 ms"),
        ({"chain": (pm("ids", 4000),)}, "capacity", "ids needs 4,000.0 Mcycles/s"),
        ({"chain": (pm("a", 2000), pm("b", 2000))}, "capacity", "in its order"),
        ({"chain": (pm("ids", 2000, near="source"),)}, "proximity", "ids"),
        ({"chain": tuple(pm(each, kind="NAT") for each in "abc")}, "address", "claim-ports"),
    ],
)
def test_no_plan_names_the_constraint(changes, constraint, words):
    with pytest.raises(Infeasible, match=words) as caught:
        placed(**changes)
    assert caught.value.constraint == constraint


def test_a_route_goes_round_the_boxes_that_would_break_an_invariant():
    def with_boxes(**boxes):
        changed = {name: replace(VIEW.platforms[name], **box) for name, box in boxes.items()}
        return VIEW._replace(platforms={**VIEW.platforms, **changed})

    web = (f"{TRAFFIC[0]} and tcp dst port 80",)
    walled = with_boxes(p1={"passes": "tcp dst port 80 or udp"})
    assert "p1" in placed(walled, objective="delay", traffic=web)
    assert "p2" in placed(walled, objective="delay")
    both = with_boxes(p1={"passes": "udp"}, p2={"changes": ("addresses", "ports")})
    assert "p2" in placed(both, keeps=("payload",))
    with pytest.raises(Infeasible, match="the middlebox at p2 changes ports") as caught:
        placed(both, keeps=("ports",))
    assert caught.value.constraint == "invariant"


def test_bookings_add_up_until_the_domain_is_full_and_come_off_again():
    view, segment, taken = VIEW, replace(SEGMENT, chain=(pm("ids", 1000),)), []
    with pytest.raises(Infeasible):
        for _ in range(9):
            taken.append(planning.solve(view, segment).usage)
            view = view._replace(booked=planning.plus(view.booked, taken[-1]))
    assert len(taken) == 3 and planning.utilisation(view) > planning.utilisation(VIEW)
    booked = view.booked
    for each in taken:
        booked = planning.minus(booked, each)
    assert booked == Usage()


def test_a_nat_gets_free_ports_and_keeps_them_when_it_moves():
    segment = replace(SEGMENT, chain=(pm("nat", kind="NAT"),))
    first = planning.solve(VIEW, segment)
    view = VIEW._replace(booked=first.usage)
    second = planning.solve(view, segment)
    assert [each.chain[0].config for each in (first, second)] == [
        "100.64.3.1, PORTS 10000-12047",
        "100.64.3.1, PORTS 12048-14095",
    ]
    assert "src net 100.64.3.1/32" in second.leaving[0]
    drained = {name: each for name, each in VIEW.platforms.items() if name != "p2"}
    moved = planning.solve(VIEW._replace(platforms=drained), segment, second)
    assert moved.chain == second.chain and moved.part.route[1].platform == "p1"


def test_a_segment_to_a_border_becomes_a_whole_fpr():
    border = Attachment("ext", "100.65.0.1", providers=(Adjacency("beta", 3),))
    tail = replace(VIEW.platforms["p3"], attachments=(*VIEW.platforms["p3"].attachments, border))
    view = VIEW._replace(platforms={**VIEW.platforms, "p3": tail})
    segment = replace(
        SEGMENT, exit=End(provider="beta"), chain=(pm("a"), pm("b")), objective="delay"
    )
    solution = planning.solve(view, segment)
    assert (solution.exit_address, solution.part.delay) == ("100.65.0.1", 5)
    fpr = planning.fpr_of(view, segment, solution, None, Border("100.65.0.2", 7), "route")
    validate(fpr)
    assert incompleteness(fpr) is None
    assert fpr.fpros[-1].actions_of(ActionKind.TUN_BORDER)[0].tunnel_id == 7


def test_completion_fills_in_platforms_tunnels_and_connections():
    def bare(name, ingress, egress):
        nics = {each.nic: each for each in VIEW.platforms[name].attachments}
        pms = (pm(f"{name}-wall").as_pm(),)
        return replace(
            routes.fpro_of(VIEW.platforms[name], nics[ingress], nics[egress], pms), connections=()
        )

    whole = planning.complete(
        VIEW, Fpr("route", (bare("p0", "lan0", "to2"), bare("p3", "to2", "lan0")))
    )
    validate(whole)
    assert incompleteness(whole) is None and [each.name for each in whole.platforms] == [
        "p0",
        "p2",
        "p3",
    ]
    with pytest.raises(Infeasible, match="no links lead from to2 of 'p0' to to1 of 'p3'"):
        planning.complete(
            VIEW, Fpr("route", (bare("p0", "lan0", "to2"), bare("p3", "to1", "lan0")))
        )


def test_an_intents_traffic_is_what_its_ends_and_its_filter_have_in_common():
    intent = Intent("s", "t", "10.0.0.0/8", "192.0.2.1", only="tcp dst port 80")
    assert planning.traffic_of(intent) == (
        "src net 10.0.0.0/8 and dst net 192.0.2.1/32 and tcp dst port 80",
    )
    assert len(planning.traffic_of(replace(intent, only=""))) == 1
    for changes in ({"only": "src net 11.0.0.0/8"}, {"destination": "::1"}, {"only": "tpc"}):
        with pytest.raises(Infeasible):
            planning.traffic_of(replace(intent, **changes))


def test_midas_spreads_a_chain_without_changing_its_order():
    assert spread([2, 2, 2], [5, 3, 9]) == (0, 2, 2)
    assert spread([4, 4], [3, 5, 3]) is None


def test_the_search_comes_near_the_optimum_and_breaks_no_constraint():
    random, solved = Random(5), 0
    for _ in range(25):
        problem = Problem.of(Graph(random_domain(random, 7)), random_segment(random, 7, 4))
        least, walk = optimal_placement.least_cost(problem), search.best_walk(problem)
        assert (least is None) == (walk is None)
        if walk is not None:
            solved += 1
            assert problem.allows(walk) and least * 0.9999 <= problem.cost(walk) <= least * 1.05
    assert solved > 12
