import pytest

from tests.flowstream.rig import Rig


@pytest.fixture(scope="module")
def standing_rigs():
    """They end with the file: their threads must not meet another file's simulated clock."""
    rigs = {}
    yield rigs
    for each in rigs.values():
        each.__exit__()


def _standing(rigs, platforms):
    if platforms not in rigs:
        rigs[platforms] = Rig(platforms)
    yield rigs[platforms]
    rigs[platforms].clear()


@pytest.fixture
def three(standing_rigs):
    """Shared: a test that changes the network makes a Rig of its own."""
    yield from _standing(standing_rigs, 3)


@pytest.fixture
def one(standing_rigs):
    yield from _standing(standing_rigs, 1)


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def family(request):
    return request.param
