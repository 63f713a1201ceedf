"""Platforms whose releases differ do not take each other's digests for a difference."""

import pytest
from msgspec.structs import replace

from flowsig.nslp import nni
from flowsig.nslp.uni import State
from tests.signald.simulation import Domain
from tests.signald.test_service import listed, setup


def as_first_release(message):
    """It sends no digest of content, and reads none."""
    if isinstance(message, nni.Digest):
        return replace(message, contents=b"")
    if isinstance(message, nni.Report):
        return replace(message, holdings=tuple(replace(e, digest=b"") for e in message.holdings))
    return message


@pytest.mark.parametrize("old", ["", "a", "b", "bc"])
def test_a_settled_route_sends_nothing_but_digests(old):
    domain = Domain()
    for name, host in domain.hosts.items():

        def send(to, message, name=name, send=host.send):
            send(to, as_first_release(message) if {name, to.name} & set(old) else message)

        host.send = send
    assert domain.ask("a", setup(domain)).ok
    domain.run(5)
    domain.sent.clear()
    domain.run(40)
    assert {type(message) for _, _, message in domain.sent} == {nni.Digest}
    assert [(each.state, each.generation) for each in listed(domain)] == [(State.ACTIVE, 1)]
