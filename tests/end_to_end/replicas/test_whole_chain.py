"""With a standby at every stage, any host or link may fail under busy connections."""

import time

import pytest

from tests.end_to_end.probes import connects, eventually, svcmgrd
from tests.end_to_end.replicas.test_ends import CHAIN, CLAIMED, PAIR, PATIENCE, Redundant
from tests.end_to_end.replicas.test_state import PORT, Connections
from tests.lab import SERVER

pytestmark = pytest.mark.long

PMS = f"""
[pm.wall]
on = "{{}}"
type = "Firewall"
rules = ["allow tcp dst port {PORT}"]
[pm.ids]
on = "{{}}"
type = "IDS"
config = 'drop bad "evil"'
[pm.nat]
on = "{{}}"
type = "NAT"
config = "{CLAIMED}, PORTS 20000-29999"
"""
ROUTES = {
    "chain": CHAIN.partition("[pm.")[0] + PMS.format("edge", "core", "dc"),
    "pair": PAIR.partition("[pm.")[0] + PMS.format("left", "left", "left"),
}
STAGES = {
    "chain": [("edge", "edge2", "wan0"), ("core", "core2", "wan1"), ("dc", "dc2", "lan0")],
    "pair": [("left", "right", "wan0")],
}


def await_rest(lab, *carrying):
    """Until the service is whole, and all standbys are in step."""

    def is_so():
        (reply,) = svcmgrd(lab, "service-show", "office")
        (service,) = reply["services"]
        shares = {each["platform"]: each for each in service["shares"]}
        return service["state"] == "active" and all(
            each["role"] == "carrying" if name in carrying else each.get("lag_ms", 999) < 100
            for name, each in shares.items()
        )

    eventually(is_so, 2 * PATIENCE)


@pytest.mark.parametrize(("name", "encrypt"), [("pair", False), ("chain", False), ("chain", True)])
def test_no_connection_breaks(tmp_path, name, encrypt):
    text, stages = "encrypt = true\n" * encrypt + ROUTES[name], STAGES[name]
    claims = (f"claim-addresses={CLAIMED}", "claim-ports=20000-29999")
    with Redundant(tmp_path, text, *(f"--set=flowstream.{each}" for each in claims)) as lab:
        lab.apply()
        firsts = [each[0] for each in stages]
        await_rest(lab, *firsts)
        with Connections(lab, SERVER, 500) as flows:

            def fail(*what, mended=None):
                with flows.busy():
                    if mended:
                        lab.mend(mended)
                        await_rest(lab, *firsts)
                    flows.open(5)
                    time.sleep(0.05)
                    lab.cut(*what)
                    time.sleep(0.5)
                flows.open(5)
                assert flows.alive() == len(flows.pairs)
                assert not connects(lab, SERVER, PORT + 1, 0.1)

            for first, second, nic in stages:
                fail(first)
                fail(first, nic, mended=first)
                fail(second, mended=first)
                lab.mend(second)
                await_rest(lab, *firsts)
            assert len({far.getpeername() for _, far in flows.pairs}) == len(flows.pairs)
