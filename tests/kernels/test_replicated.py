"""Debian's kernels take the programs that leave notices, and those that copy flow state."""

import marshal

import pytest
from msgspec.structs import replace

from flowsig.fpr.share import share_of
from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from flowsig.pipeline import redirect
from flowsig.pm.conntrack import tables as t
from flowstream.programs.enums import Stage
from flowstream.replication.stores import Store, Stores
from flowstream.shares import flow_state
from tests.flowstream.rig import Rig, with_devices
from tests.kernels import guest
from tests.kernels import test_verifiers as plain
from tests.kernels.recording import recorded

pytestmark = pytest.mark.long

BRAS = ("BRAS", (plain.EXAMPLES / "pms/bras.rules").read_text())
SETTINGS = {"wire_nics": plain.NICS, "xdp_nics": plain.NICS, "claim_addresses": ("0.0.0.0/0",)}
CHAINS = (
    ((plain.WALL, plain.IDS, plain.BALANCER, ("NAT", "10.1.0.77, PORT_LIMIT 9")), False),
    ((plain.CACHE, plain.MATCHER, plain.APPS), False),
    ((plain.GATEWAY,), True),
    ((BRAS,), True),
)


@pytest.fixture(scope="module")
def programs():
    with Rig(1, **SETTINGS) as rig, rig.head.inside():
        shares, pins = rig.head.controller.plane.shares, rig.head.controller.plane.pins
        stores = Stores()
        stores.conntrack = {each.name: pins.conntrack[each].descriptor for each in t.ALL}
        with recorded() as loaded:
            pins.need([Stage.REPLICATED_REDIRECT])
            stores.warm(Store(redirect.REPLICATED))
            for chain, wire in CHAINS:
                pms = [(f"pm{at}", *each) for at, each in enumerate(chain)]
                generation = with_devices(rig.design(pms, wire=wire))
                wanted = share_of(generation, 0, b"", catalogue.rewriter)
                share = shares.draft(wanted)
                stages = ((api.Replica(share.platform, "", True), api.Replica("z", "", False)),)
                share.plan = flow_state.with_notices(share.plan, replace(wanted, stages=stages))
                share.stages = stages
                shares._reserve(share, None)
                shares.zones.take(share)
                shares.chains.load(share)
                holding = flow_state.holding_of(share, pins, shares.chains.tables.folder)
                for _, store in holding.stores.values():
                    stores.warm(store)
                shares.remove(share)
        stores.close()
    ours = ("fs_chain", "fs_import", "fs_export", "fs_replicated_redirect")
    return [each for each in dict.fromkeys(loaded) if each[0] in ours]


@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_every_program_takes_under_half_the_limit(programs, kernel, tmp_path):
    (tmp_path / "programs").write_bytes(marshal.dumps(programs))
    command = (
        f"PYTHONPATH=. python -S tests/kernels/recording.py {tmp_path}/programs {tmp_path}/out"
    )
    status, output = guest.run(kernel, command, tmp_path, counts_time=False)
    assert status == 0, output
    found = zip(programs, marshal.loads((tmp_path / "out").read_bytes()), strict=True)
    steps = [(program[0], each) for program, each in found]
    print(kernel, steps)
    assert len({name for name, _ in steps}) == 4
    assert [e for e in steps if isinstance(e[1], str) or e[1] >= plain.HALF_THE_LIMIT] == []
