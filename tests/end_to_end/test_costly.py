"""One tenant's costly request holds up no other tenant, and no daemon."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from flowsig.middleboxes import cost
from flowsig.nslp import uni
from flowsig.nslp.model import Pm
from tests.end_to_end.domain import Domain, deletion, route, setup, tenant_options

ROUNDS = 5


def _ids(number):
    return "IDS", f'alert r{number} "{"(.?){1000}" * 4}x{number}", alert b "a.{{20}}b"'


def _click(number, elements=800):
    steps = " -> ".join(f"StoreData(60, {number}.{each})" for each in range(elements))
    return "Click", f"FromDevice(in) -> {steps} -> ToDevice(out)"


def _optional(pms):
    fpr = route(1, pms={"core": pms})
    core = fpr.fpros[1]
    return fpr.with_fpro(1, replace(core, pms=tuple(replace(e, required=False) for e in core.pms)))


@pytest.fixture(scope="module")
def shared():
    tenants = (
        option
        for name, prefix in (("costly", "198.18.1.1/32"), ("modest", "198.18.1.2/32"))
        for option in tenant_options(name, prefixes=prefix)
    )
    with Domain(*tenants) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def beside_a_modest_tenant(lab, fpr):
    """The reply, after the other tenant has been served again and again while it was awaited."""
    own = setup(2, route(2), "modest"), deletion(2, "modest")
    for each in own:
        lab.do(each, tenant="modest")
    with ThreadPoolExecutor(1) as pool, lab.client(tenant="modest") as client:
        request = setup(1, fpr, "costly", timeout_ms=300_000)
        reply, rounds = pool.submit(lab.ask, request, tenant="costly"), 0
        while not reply.done() and rounds < ROUNDS:
            for each in own:
                assert lab.call("operator", client.send_all, [each])[0].ok
            rounds += not reply.done()
        assert rounds == ROUNDS
        return reply.result()


@pytest.mark.parametrize(
    "pms",
    [
        pytest.param([_ids(each) for each in range(120)], id="IDS"),
        pytest.param([_click(each) for each in range(120)], id="Click", marks=pytest.mark.long),
    ],
)
def test_a_request_beyond_the_budget_is_refused(lab, pms):
    reply = beside_a_modest_tenant(lab, _optional(pms))
    assert reply.outcome is uni.Outcome.REFUSED and "the budget of a request" in reply.cause


@pytest.mark.parametrize("pms", [[_ids(0), _ids(1)], [_click(0)]], ids=["IDS", "Click"])
def test_one_within_it_is_compiled_while_others_are_served(lab, pms):
    reply = beside_a_modest_tenant(lab, _optional(pms))
    assert reply.ok, reply.cause
    assert len(reply.remarks) == 2 * (pms[0][0] == "IDS"), "those are bypassed, with the cause"
    lab.await_services([1])


def test_the_budget_is_for_what_a_request_changes():
    pms = [Pm(f"p{each}", "IDS", config=f'alert a "x{each}"') for each in range(3)]
    assert "after 1 of 3 new ones" in cost.overdraft(pms, (), 0)
    assert cost.overdraft(pms, [replace(each, name="moved") for each in pms[1:]], 0) == ""
