import asyncio
import base64
import logging
import re
from itertools import product
from random import Random

import pytest
from msgspec.structs import replace

from flowsig.nslp.broker import WantedPm
from flowsig.nslp.model import ActionKind
from svcbrokerd.domain import Infeasible
from svcbrokerd.providers import mpc
from svcbrokerd.providers.discovery import MAX_PATHS, paths_in
from svcbrokerd.providers.messages import Reach
from tests.end_to_end.probes import EXAMPLES
from tests.svcbrokerd.providers.rig import (
    CHAIN,
    NAMES,
    heavy,
    in_a_loop,
    intent,
    leaves,
    leftovers,
    placed,
    row,
    traced,
)

POLICY = EXAMPLES.parent / "plugins/policy_prices.py"


async def refusal(providers, wanted):
    with pytest.raises(Infeasible) as caught:
        await providers.plan(wanted)
    return caught.value


def test_paths_come_shortest_first_over_borders_that_both_sides_name():
    reaches = {
        "a": Reach(None, ("b", "c", "d")),
        "b": Reach(8, ("a", "c")),
        "c": Reach(24, ("a", "b", "d")),
        "d": Reach(None, ("c",)),
    }
    assert paths_in(reaches, "a") == [("a", "c"), ("a", "b", "c")]
    assert paths_in(reaches | {"c": Reach(24, ())}, "a") == []
    names = tuple(map(str, range(40)))
    mesh = {name: Reach(0 if name == "39" else None, names) for name in names}
    assert len(paths_in(mesh, "0")) == MAX_PATHS


@in_a_loop
async def test_midas_gives_the_chain_to_the_least_utilised(tmp_path):
    random = Random(1)
    async with row(
        tmp_path, [0] * 5, peers={each: {"max_comparisons": 15} for each in NAMES}
    ) as brokers:
        cases = [[random.randrange(95) for _ in NAMES] for _ in range(12)]
        for loads in [*cases, [7] * 5, [9, 1, 0, 0, 1], [94, 94, 94, 94, 93]]:
            for broker, load in zip(brokers.values(), loads, strict=True):
                broker.site.loads = [load / 100] * 3
                broker.register()
            plan = await brokers["alpha"].providers.plan(intent(CHAIN[:2], method="midas"))
            winner = NAMES[loads.index(min(loads))]
            assert placed(plan) == {each: [] for each in NAMES} | {winner: ["firewall", "ids"]}
            assert "by MPC among 5 providers" in " ".join(plan.reasons)
        assert not await leftovers(*brokers.values())


@in_a_loop
async def test_two_candidates_are_compared_only_with_a_third_party(tmp_path):
    async with row(tmp_path, (0.5, 0, 0.2), shortcut=True) as brokers:
        plan = await brokers["alpha"].providers.plan(intent())
        assert placed(plan) == {"alpha": [], "gamma": ["firewall", "ids", "nat"]}
        assert "gamma is the least utilised, by MPC among 3" in " ".join(plan.reasons)
        await brokers["beta"].stop()
        plan = await brokers["alpha"].providers.plan(intent())
        assert "utilisation is not compared: it takes a third provider" in " ".join(plan.reasons)


@in_a_loop
async def test_midas_checks_feasibility_first_and_splits_what_no_one_can_run(tmp_path):
    async with row(tmp_path, (0.3, 0.5, 0.35)) as brokers:
        brokers["beta"].site.loads = [0, 0.45, 0.45]
        brokers["beta"].register()
        alpha = brokers["alpha"].providers
        plan = await alpha.plan(intent(heavy(1, 0.9), method="midas"))
        assert "only beta can run pm0" in plan.reasons
        plan = await alpha.plan(intent(heavy(6), method="midas"))
        assert [len(part.pms) for part in plan.parts] == [3, 1, 2]
        error = await refusal(alpha, intent(heavy(8), method="midas"))
        assert (error.constraint, str(error)) == (
            "capacity",
            "gamma refuses pm4, pm5, pm6, pm7: capacity",
        )


@in_a_loop
async def test_pms_near_an_end_stay_in_its_provider(tmp_path):
    first = WantedPm("first", "Firewall", "udp", near="source")
    async with row(tmp_path, (0.5, 0.1, 0.5), own={"beta": {"cycle_price": 0}}) as brokers:
        alpha = brokers["alpha"].providers
        for method in ("midas", "distnse"):
            plan = await alpha.plan(intent((first, *CHAIN), method=method))
            assert list(placed(plan).values()) == [["first"], ["firewall", "ids"], ["nat"]]
        assert (await refusal(alpha, intent((CHAIN[2], first)))).constraint == "proximity"
        assert (await refusal(alpha, intent(destination="192.0.2.0/24"))).constraint == "end-point"


@in_a_loop
async def test_distnse_leaves_the_path_when_that_is_cheaper(tmp_path):
    own = {"beta": {"cycle_price": 0.1}}
    async with row(tmp_path, shortcut=True, own=own) as brokers:
        alpha = brokers["alpha"].providers
        plan = await alpha.plan(intent(heavy(2, 0.3), method="distnse"))
        assert placed(plan) == {"alpha": [], "beta": ["pm0", "pm1"], "gamma": []}
        assert [part.price for part in plan.parts] == pytest.approx([0.02, 0.2, 0.02])
        assert list(placed(await alpha.plan(intent((), method="distnse")))) == ["alpha", "gamma"]
        # The detour takes 7 ms, and the short cut 5.
        plan = await alpha.plan(intent(heavy(2, 0.3), method="distnse", most_delay=6))
        assert list(placed(plan)) == ["alpha", "gamma"]
        assert (await refusal(alpha, intent(most_delay=4.5))).constraint == "delay"
        plan = await alpha.plan(intent(heavy(8)))
        assert plan.reasons[0].startswith("MIDAS finds no plan: gamma refuses")
        assert len(plan.parts[1].pms) == 3


@in_a_loop
async def test_distnse_finds_the_cheapest_split_of_a_short_chain(tmp_path):
    prices = dict(zip(NAMES, (3.0, 1.0, 2.0), strict=False))
    own = {name: {"cycle_price": each, "bandwidth_price": 0} for name, each in prices.items()}
    async with row(tmp_path, (0, 0.3, 0), size=1, own=own) as brokers:
        random = Random(2)
        for _ in range(15):
            shares = [random.choice((0.15, 0.32, 0.41)) for _ in range(4)]
            chain = [
                WantedPm(f"pm{at}", "IDS", cycles=round(share * 2.4e6))
                for at, share in enumerate(shares)
            ]
            costs = [
                sum(3 * share * prices[NAMES[at]] for share, at in zip(shares, where, strict=True))
                for where in product(range(3), repeat=4)
                if list(where) == sorted(where)
                and all(
                    sum(share for share, at in zip(shares, where, strict=True) if at == own) < free
                    for own, free in enumerate((0.999, 0.699, 0.999))
                )
            ]
            plan = await brokers["alpha"].providers.plan(intent(tuple(chain), method="distnse"))
            assert sum(part.price for part in plan.parts) == pytest.approx(min(costs))


@in_a_loop
async def test_a_policy_plugin_prices_and_declines(tmp_path):
    broken = tmp_path / "broken"
    broken.write_text("#!/bin/sh\necho '{\"prices\": [-1]}'\n")
    broken.chmod(0o755)
    own = {"beta": {"cycle_price": 0, "plugin_policy": POLICY}, "alpha": {"cycle_price": 100}}
    own["gamma"] = own["alpha"]
    async with row(tmp_path / "one", own=own) as brokers:
        alpha, beta = brokers["alpha"].providers, brokers["beta"]
        plan = await alpha.set_up(intent(method="distnse"), "1")
        assert plan.parts[1].pms == ("firewall", "ids")
        assert plan.parts[1].price == pytest.approx(0.02 * 1.2 + 0.05)
        beta.site.loads = [0.92] * 3
        beta.register()
        assert placed(await alpha.plan(intent(method="distnse")))["beta"] == []
    async with row(tmp_path / "two", own={"beta": {"plugin_policy": broken}}) as brokers:
        assert (await refusal(brokers["alpha"].providers, intent())).constraint == "policy"


@in_a_loop
async def test_a_delay_bound_is_shared_out_and_later_providers_expect_rewritten_traffic(tmp_path):
    nat = WantedPm("nat", "NAT", "192.0.2.9", near="source")
    ours = {"prefixes": ("198.18.0.0/24", "192.0.2.9/32")}
    async with row(tmp_path, peers={"beta": ours, "gamma": ours}) as brokers:
        await brokers["alpha"].providers.set_up(intent((nat,), most_delay=10), "1")
        bookings = [(await each.domain.all()).popitem()[1] for each in brokers.values()]
        assert [each.layout.segment.most_delay for each in bookings] == [4, 4, 2]
        assert [each.tenant for each in bookings] == ["acme", "provider-alpha", "provider-alpha"]
        (fpr,) = brokers["gamma"].heads.running.values()
        patterns = [each.pattern for each in fpr.fpros[0].actions_of(ActionKind.FILTER)]
        assert any("192.0.2.9" in each for each in patterns)


@in_a_loop
async def test_no_message_has_an_inner_address_a_platform_or_a_load(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    loads = (0.3712, 0.1357, 0.7391)
    async with row(tmp_path, loads, own={each: {"inter_as_trace": True} for each in NAMES}) as all_:
        alpha = all_["alpha"].providers
        for method in ("midas", "distnse"):
            await alpha.set_up(intent(method=method), method)
            await alpha.remove(method)
            await refusal(alpha, intent(heavy(12), method=method))
    assert "Mcycles/s" in caplog.text, "a refusal's text stays in the provider's own log"
    messages = traced(caplog.text)
    assert {"compare", "shares", "bids", "reserved", "build"} <= {m["op"] for _, m in messages}
    secrets = {figure for each in loads for figure in (each, each * 3e9, round(100 * each), 3e9)}
    for _, message in messages:
        if message["op"] == "shares":
            data = base64.b64decode(message.pop("shares"))
            shares = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)]
            assert len(set(shares)) == len(shares) and min(shares) > 1 << 20
        assert not secrets & set(leaves(message))
        assert not re.search(r"\b10\.\d+\.\d+\.|_box|Mcycles|acme|shop", str(message))
        if "attack" in str(message):
            assert message["op"] == "reserve", "only the winner gets the rules"


@in_a_loop
async def test_the_asker_opens_nothing_but_the_winner():
    async def opened(levels, parties):
        queues = {pair: asyncio.Queue() for pair in product(range(parties), repeat=2)}

        def party(own):
            async def exchange(_, dealt):
                for other, shares in enumerate(dealt):
                    queues[own, other].put_nowait(shares)
                return [await queues[other, own].get() for other in range(parties)]

            level = levels[own] if own < len(levels) else None
            return mpc._masked_ranks(level, len(levels), parties, exchange)

        return mpc._recombine(await asyncio.gather(*map(party, range(parties))))

    for levels, parties in (((100, 0), 3), ((0, 100, 50), 4), ((100, 100, 99, 99), 9)):
        one, other = await opened(levels, parties), await opened(levels, parties)
        winner = levels.index(min(levels))
        assert one.pop(winner) == other.pop(winner) == 0
        assert len({0, *one, *other}) == 2 * len(levels) - 1


@in_a_loop
async def test_an_end_point_may_be_a_lone_address(tmp_path):
    async with row(tmp_path) as brokers:
        alpha = brokers["alpha"]
        peers = alpha.settings.peers
        peers["gamma"] = replace(peers["gamma"], prefixes=("198.19.0.2",))
        lone = replace(intent(), source="198.18.0.2", destination="198.19.0.2")
        assert (await alpha.providers.plan(lone)).parts[-1].provider == "gamma"
