"""What the replicator is given of a share whose PM moves."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

from flowsig.nslp.platform_api import Replica, Transfer
from flowstream.replication.holdings import Holding
from flowstream.shares import transfers
from tests.flowstream.replication.simulation import KEY


def test_a_nat_that_stays_shares_no_ports_with_the_target_of_another():
    me, target = Replica("a", "192.0.2.1", True), Replica("b", "192.0.2.2", True)
    whole = Holding(KEY, 1, 0, me, (), {}, {Path("one"): "moves", Path("two"): "stays"})
    transfer, replicator = Transfer(1, "moves", "NAT", True, me, (target,)), Mock()
    transfers.take(replicator, SimpleNamespace(key=KEY, number=1, transfers=[transfer]), whole)
    part = replicator.take.call_args.args[1]
    assert (part.siblings, list(part.leases)) == ((target,), [Path("one")])
