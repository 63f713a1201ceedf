import asyncio

import pytest

from flowsig.nslp import uni
from flowsig.nslp.model import ActionKind
from svcbrokerd import providers
from svcbrokerd.domain import Infeasible
from svcbrokerd.intents import Intents
from svcbrokerd.providers import hosting, messages
from svcbrokerd.store.locks import RecordLocks
from tests.svcbrokerd.providers.rig import (
    NAMES,
    heavy,
    in_a_loop,
    intent,
    leftovers,
    row,
    until_clear,
)


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(providers, "SWEEP_SECONDS", 0.1)
    monkeypatch.setattr(hosting, "GRACE", 0)


async def end_leases(broker):
    """As the passing of time would."""
    for key, note in (await broker.peer_store.items(hosting.HELD)).items():
        holding = hosting._decode(note)
        ended = hosting.replace(holding, expires=0)
        await broker.providers.host._note(key.removeprefix(hosting.HELD), ended)


def interrupt(broker, fits, action):
    """Runs `action` in place of the first call to a peer that fits."""
    links = broker.providers.links
    call = links.call

    async def interrupted(peer, request, *rest):
        if fits(peer, request):
            links.call = call
            await action()
        return await call(peer, request, *rest)

    links.call = interrupted


@in_a_loop
async def test_the_first_provider_builds_last_and_the_tunnels_meet(tmp_path):
    async with row(tmp_path) as brokers:
        alpha, beta, gamma = brokers.values()

        async def check():
            return "" if beta.heads.running and gamma.heads.running else "too early"

        alpha.heads.before_setup = check
        plan = await alpha.providers.set_up(intent(), "1")
        assert [bool(part.route) for part in plan.parts] == [True, False, False]
        ends = [
            (action.tunnel_id, nic.address, action.address)
            for broker in brokers.values()
            for fpr in broker.heads.running.values()
            for fpro in fpr.fpros
            for action in fpro.actions_of(ActionKind.TUN_BORDER)
            for nic in fpro.interfaces
            if nic.name == action.interface
        ]
        assert len(ends) == 4 and set(ends) == {(number, far, near) for number, near, far in ends}
        await alpha.stop()
        await alpha.start()
        for attempt in ("1", "1", "unknown"):
            await alpha.domain.release(attempt)
            assert await alpha.providers.remove(attempt) == []
        assert not await leftovers(*brokers.values())


@in_a_loop
async def test_a_refusal_anywhere_leaves_nothing(tmp_path):
    async def refuse():
        return "no room at 10.9.9.9"

    async with row(tmp_path) as brokers:
        for name, broker in brokers.items():
            broker.heads.before_setup = refuse
            with pytest.raises(Infeasible) as caught:
                await brokers["alpha"].providers.set_up(intent(), name)
            assert caught.value.constraint == "platform"
            assert ("10.9.9.9" in str(caught.value)) == (name == "alpha")
            assert not await leftovers(*brokers.values())
            broker.heads.before_setup = None


@pytest.mark.parametrize("step", [messages.Reserve, messages.Build, messages.Confirm])
@in_a_loop
async def test_a_peer_that_dies_midway_leaves_nothing(tmp_path, step):
    async with row(tmp_path) as brokers:
        alpha, beta, gamma = brokers.values()
        interrupt(alpha, lambda to, request: (to, type(request)) == ("gamma", step), gamma.stop)
        with pytest.raises(Infeasible, match="cannot reach the broker of gamma"):
            await alpha.providers.set_up(intent(), "1")
        assert not await leftovers(beta) and not await alpha.domain.all()
        assert await alpha.providers.remove("1") == ["gamma"]
        await gamma.start()
        while await alpha.providers.remove("1"):
            await asyncio.sleep(0.05)
        assert not await leftovers(*brokers.values())


@pytest.mark.parametrize("step", [messages.Build, messages.Confirm])
@in_a_loop
async def test_the_others_let_go_when_the_first_provider_dies_for_good(tmp_path, step):
    async with row(tmp_path) as brokers:
        alpha, beta, gamma = brokers.values()
        has_come = asyncio.Event()

        async def hang():
            has_come.set()
            await asyncio.Future()

        interrupt(alpha, lambda to, request: (to, type(request)) == ("gamma", step), hang)
        attempt = asyncio.create_task(alpha.providers.set_up(intent(), "1"))
        await has_come.wait()
        while not any(each.generation for each in (await beta.domain.all()).values()):
            await asyncio.sleep(0.01)
        attempt.cancel()
        await alpha.stop()
        assert (await leftovers(beta, gamma)).keys() == {"beta", "gamma"}
        await end_leases(beta)
        await end_leases(gamma)
        await until_clear(beta, gamma)


@in_a_loop
async def test_a_whole_service_outlives_its_leases_and_its_broker_until_evicted(tmp_path):
    async with row(tmp_path) as brokers:
        alpha, beta, gamma = brokers.values()
        await alpha.providers.set_up(intent(), "1")
        await alpha.stop()
        for broker in (beta, gamma):
            await end_leases(broker)
            await broker.providers.host.sweep()
            (note,) = (await broker.peer_store.items(hosting.HELD)).values()
            assert broker.heads.running and not hosting._decode(note).witness
        beta.settings.peers["alpha"] = hosting.replace(beta.settings.peers["alpha"], max_services=0)
        await until_clear(beta)


@pytest.mark.parametrize("method", ["midas", "distnse"])
@in_a_loop
async def test_requests_at_once_never_take_the_same_capacity(tmp_path, method):
    async with row(tmp_path, size=1) as brokers:
        alpha, wanted = brokers["alpha"].providers, intent(heavy(1), method=method)
        attempts = (alpha.set_up(wanted, str(number)) for number in range(5))
        results = await asyncio.gather(*attempts, return_exceptions=True)
        plans = [each for each in results if not isinstance(each, Infeasible)]
        hosts = [part.provider for plan in plans for part in plan.parts if part.pms]
        assert sorted(hosts) == sorted(NAMES[:3])
        for broker in brokers.values():
            assert len(broker.heads.running) == len(await broker.domain.all()) == 3
            assert max((await broker.domain.view()).booked.cycles.values()) < 3e9


@pytest.mark.parametrize("refuser", ["alpha", "beta"])
@in_a_loop
async def test_a_border_whose_id_is_in_use_gets_another(tmp_path, refuser):
    async with row(tmp_path) as brokers:
        alpha, causes = brokers["alpha"], ["the tunnel id 7 is in use"]

        async def refuse_once():
            return causes.pop() if causes else ""

        brokers[refuser].heads.before_setup = refuse_once
        brokers[refuser].heads.code = uni.BORDER_ID_TAKEN
        intents = Intents(alpha.store, RecordLocks(alpha.store), alpha.domain, alpha.providers)
        await intents.send(intent())
        assert not causes and [len(each.heads.running) for each in brokers.values()] == [1, 1, 1]


@in_a_loop
async def test_the_same_intent_asks_each_head_once(tmp_path):
    async with row(tmp_path) as brokers:
        alpha, asked = brokers["alpha"], []
        intents = Intents(alpha.store, RecordLocks(alpha.store), alpha.domain, alpha.providers)
        await intents.send(intent())
        for name, broker in brokers.items():

            async def note(name=name):
                asked.append(name)

            broker.heads.before_setup = note
        await intents.send(intent())
        assert sorted(asked) == sorted(brokers)
