"""No outside port serves two subscribers, and the check of that can fail."""

from collections import Counter
from contextlib import closing

import pytest

from flowsig.compiler.ir.types import index_key
from flowsig.pm import leases
from flowsig.pm.arguments import SECOND
from flowsig.pm.leases import Lease
from flowstream.maps.pins import PinFolder
from tests.flowstream.replication import port_schedules
from tests.flowstream.replication.simulation import Kernel


@pytest.fixture(scope="module")
def run():
    with port_schedules.runner() as made:
        yield made


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_no_port_serves_two_subscribers(run, seeds):
    reached = sum((run(seed).reached for seed in seeds), Counter())
    cases = {"no port", "reused", "reused in a partition", "carried on", "members changed"}
    assert reached.keys() >= cases, "the schedules must reach every case"


def test_a_port_that_its_subscriber_takes_back_still_waits_for_an_absent_sibling(tmp_path):
    def ports(addresses, second):
        nat.clock = second * SECOND
        sent = (nat.push(port_schedules.udp((each, 7), (9, 9))) for each in addresses)
        return {output.frame[34:36] for outputs in sent for output in outputs}

    with closing(PinFolder(tmp_path)) as pins, Kernel(pins.path / "a", "UDP_TIMEOUT 4") as nat:
        lease = Lease("a", "b", 1000)
        nat.tables.put(leases.LEASE, index_key(0), lease.row())
        shared = ports([1], 1000)
        lease.miss("b")
        nat.tables.put(leases.LEASE, index_key(0), lease.row())
        assert ports([1], 1010) == shared
        others = ports(range(2, 40), 1200)
        assert others and others.isdisjoint(shared)


def test_a_seed_repeats_exactly(run):
    assert run(1).reached == run(1).reached


def all_lanes(me, siblings):
    return frozenset(range(leases.LANES))


def keeps_lanes(self, siblings, now, meet=Lease.meet):
    lanes = self.lanes
    meet(self, siblings, now)
    self.lanes = self._wanted = self.lanes | lanes


def one_mark(self, away):
    self._away, self._absence = frozenset(away), 1


@pytest.mark.parametrize(
    ("fault", "first"),
    [
        ((leases, "lanes_of", all_lanes), 2),
        ((Lease, "_released", lambda *_: leases._FOR_EVER), 1),
        pytest.param((Lease, "meet", keeps_lanes), 79, marks=pytest.mark.long),
        pytest.param((Lease, "miss", one_mark), 16, marks=pytest.mark.long),
    ],
    ids=["no lanes", "waits for no sibling", "gives no lane up", "takes every mapping for apart"],
)
def test_a_fault_put_in_on_purpose_is_caught(run, monkeypatch, fault, first):
    monkeypatch.setattr(*fault)
    with pytest.raises(AssertionError, match="serves two subscribers"):
        for seed in range(first, first + 200):
            run(seed)
