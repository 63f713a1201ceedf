"""What providers agree on for their borders."""

import pytest
from msgspec.structs import replace

from flowsig.fpr import protection
from svcbrokerd.domain import Infeasible
from tests.svcbrokerd.providers.rig import in_a_loop, intent, row, until_clear

CLEAR = {"encrypt": False}


def ends(brokers):
    """Both ends of each border, along the path."""
    routes = (fpr for each in brokers.values() for fpr in each.heads.running.values())
    found = [border for fpr in routes for _, border in protection.borders(fpr)]
    return list(zip(found[::2], found[1::2], strict=True))


@pytest.mark.parametrize(
    ("peers", "must_encrypt", "encrypted"),
    [
        ({}, False, [True, True]),
        ({"beta": CLEAR}, False, [True, True]),
        ({"alpha": CLEAR, "beta": CLEAR}, False, [False, True]),
        ({"alpha": CLEAR, "beta": CLEAR, "gamma": CLEAR}, True, [True, True]),
    ],
)
@in_a_loop
async def test_a_border_is_encrypted_unless_both_sides_say_otherwise(
    tmp_path, peers, must_encrypt, encrypted
):
    async with row(tmp_path, peers=peers) as brokers:
        await brokers["alpha"].providers.set_up(intent(encrypt=must_encrypt), "1")
        borders = ends(brokers)
        assert [bool(near.own_key) for near, _ in borders] == encrypted
        for near, far in borders:
            assert (near.secret, near.own_key, near.peer_key) == (
                far.secret,
                far.peer_key,
                far.own_key,
            )
        assert len({near.secret for near, _ in borders} - {""}) == 2
        routes = [fpr for each in brokers.values() for fpr in each.heads.running.values()]
        assert [each.encrypt for each in routes] == [must_encrypt] * 3


@in_a_loop
async def test_only_a_stored_service_crosses_a_broker_of_the_first_release(tmp_path):
    async with row(tmp_path) as brokers:
        alpha, host = brokers["alpha"].providers, brokers["gamma"].providers.host
        reserve = host.reserve

        async def without_terms(*arguments):
            return replace(await reserve(*arguments), entry_terms=None)

        host.reserve = without_terms
        for wanted, is_stored in ((intent(), False), (intent(encrypt=True), True)):
            with pytest.raises(Infeasible, match=r"gamma cannot encrypt .* must be upgraded"):
                await alpha.set_up(wanted, "1", is_stored)
            await until_clear(*brokers.values())
        await alpha.set_up(intent(), "2", is_stored=True)
        found = [(bool(near.own_key), bool(far.secret)) for near, far in ends(brokers)]
        assert found == [(True, True), (False, False)]
