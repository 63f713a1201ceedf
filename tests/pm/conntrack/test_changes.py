"""A change of any keyword keeps a PM's standing connections, or `plan` says that they end."""

import pytest

from flowsig.check import changes
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Action, ActionKind, Fpr, Fpro, Platform
from tests.middleboxes.frames import reconfigured
from tests.pm.conntrack.exchanges import BACK, HANDSHAKE, ONWARD, send
from tests.pm.engines import both, pm_of

OUTSIDE = "203.0.113.1"
BASES = {
    "NAT": f"{OUTSIDE}, PORTS 1000-1000",
    "FlowCache": "",
    "FlowMonitor": "",
    "L7Classifier": "",
    "SignatureMatcher": "",
}
VALUES = {
    "ADDRESS": "203.0.113.2",
    "PORTS": "1000-1001",
    "FULL": "pass",
    "COLLECTOR": "127.0.0.1",
    "DEFAULT": None,
    "FORWARD": "tcp 80 10.0.0.9",
    "STATIC": "203.0.113.9 10.0.0.9",
    "ONLY": None,
    "LOG": "true",
    "PROTOCOL": 'game "^GAME"',
}
"""Every other keyword takes a number."""


def _changes():
    for kind in BASES:
        keywords = catalogue.kind(kind).keywords
        for name in f"{keywords.positional} {keywords.names}".split():
            if value := VALUES.get(name, "50"):
                yield pytest.param(kind, f"{name} {value}", id=f"{kind} {name}")


def route(*pms, actions=(), platform="a"):
    return Fpr("route", (Fpro(Platform(platform, "192.0.2.1", 1), pms=pms, actions=actions),))


@pytest.mark.parametrize(("kind", "setting"), list(_changes()))
def test_every_keyword(kind, setting):
    """Those of the Firewall and the LoadBalancer are in their own files."""
    config, client = f"{BASES[kind]}, {setting}", {"client": OUTSIDE} if kind == "NAT" else {}
    told = list(changes.losses(route(pm_of(kind, config)), route(pm_of(kind, BASES[kind]))))
    handler = "mappings" if kind == "NAT" else "flows"
    with both(kind, BASES[kind]) as box:
        assert all(send(box, each, **client if each.back else {}) for each in HANDSHAKE)
        known = box.read(handler)
        with reconfigured(box, config) as later:
            assert known and (later.read(handler) == known) == (not told)
            assert told or (send(later, BACK, **client) and send(later, ONWARD))


def test_a_pm_or_a_redirect_that_goes_is_told_of():
    wall, plain = pm_of("Firewall", "allow tcp"), pm_of("Firewall", "udp port 9")
    redirect = Action("to", ActionKind.REDIRECT, "in", address="10.0.0.9")
    for old, new, count in (
        (route(wall), route(wall), 0),
        (route(plain), route(plain, platform="b"), 0),
        (route(wall), route(wall, platform="b"), 0),
        (route(wall), route(platform="b"), 1),
        (route(actions=(redirect,)), route(actions=(redirect,)), 0),
        (route(actions=(redirect,)), route(), 1),
    ):
        assert len(list(changes.losses(new, old))) == count
