"""Flowsig's own NAT, in a signalled service."""

import json

import pytest

from flowlab import kernel
from flowsig.nslp.model import Direction
from tests.end_to_end.domain import ROUTE, Domain, address_of, route, setup
from tests.flowtrace.path import PATIENT, found, passed, run
from tests.lab import SERVER

POOLED = "203.0.113.7"


@pytest.fixture(scope="module")
def lab():
    with Domain(f"--set=flowstream.claim-addresses={POOLED}/32") as lab:
        lab.call("server", kernel.ip, [f"route add {POOLED} dev eth0"])
        yield lab


@pytest.mark.parametrize("place", [None, *ROUTE])
def test_the_nat_is_located(lab, place):
    """A platform lowers the TTL after its PMs, so their changes show at its own hop."""
    lab.clear()
    lab.do(setup(0, route(0, pms={place: [("NAT", POOLED)]}, admits="")))
    at = ROUTE.index(place) + 1 if place else None
    nat = {("nat", "ip.src", at - 1, at)} if at else set()
    tunnel = {("changed", "tcp.mss", 1, 2)}
    for probe, expected in (((), nat | tunnel), (("-u",), nat), (("-I",), nat)):
        trace = json.loads(lab.call("client", run, "-nj", *PATIENT, *probe, SERVER)[1])
        assert passed(trace) == [*(address_of(name, Direction.INGRESS) for name in ROUTE), SERVER]
        assert found(trace) == expected
