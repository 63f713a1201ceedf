import pytest
from msgspec.structs import replace

from flowsig.check.worker.pool import CheckPool
from flowsig.nslp.model import Demand, Expected
from svcbrokerd.planning import segment_of
from svcbrokerd.verify import Violated, verify_across
from tests.svcbrokerd.providers.rig import CHAIN, heavy, in_a_loop, intent, placed, row


@in_a_loop
async def test_the_whole_chain_is_checked_and_no_provider_is_told(tmp_path):
    chain = (*(replace(each, config="sctp") for each in heavy(3)), CHAIN[0])
    check_pool = CheckPool()
    async with row(tmp_path, size=2) as brokers:
        alpha = brokers["alpha"]

        async def verify(denied, chain=chain, **marks):
            asked = intent(chain, expectations=(Expected(Demand.DENY, denied, **marks),))
            plan, view = await alpha.providers.plan(asked), await alpha.domain.view()
            assert "firewall" not in placed(plan)["alpha"] or chain is CHAIN
            return await verify_across(check_pool, asked, view, segment_of(asked), plan)

        assert await verify("udp dst port 69") == ()
        with pytest.raises(Violated, match=r":70$"):
            await verify("udp dst port 70")
        with pytest.raises(Violated, match="cannot be proved"):
            await verify("udp", CHAIN)
        assert "cannot tell" in (await verify("udp", CHAIN, best_effort=True))[0]

        stated = intent(chain, expectations=(Expected(Demand.DENY, "sctp"),))
        await alpha.providers.set_up(stated, "1")
        bookings = [each for one in brokers.values() for each in (await one.domain.all()).values()]
        assert [each.layout.fpr.expectations for each in bookings] == [()] * 3
    check_pool.close()
