"""The names under which release 2b4f961 pinned its tables. An upgrade must find each again.

The literals were computed with that release. If a test here fails after a field was renamed, give
the field's earlier name to `Layout.stored_as`, and leave the literal alone.
"""

from dataclasses import replace
from ipaddress import ip_address

import pytest

from flowsig.middleboxes import catalogue
from flowsig.pattern import Span
from flowsig.pipeline import antispoof
from flowstream.host.network import Endpoint
from flowstream.maps import upgrade
from flowstream.maps.interfaces import InterfaceRow
from flowstream.maps.pm_tables import name_for
from flowstream.programs import layout
from tests.pm.engines import pm_of

REWRITER = (
    "FromDevice(eth0) -> Strip(14) -> CheckIPHeader -> IPPrint "
    "-> r :: IPRewriter(pattern 192.0.2.1 - - - 0 0) -> Unstrip(14) -> ToDevice(eth1)"
)
PM_PINS = {
    ("NAT", "ADDRESS 192.0.2.1"): {
        "slots_9f868941": "97fbd6379f7fae89473e40bef77346ef",
        "secret": "c5e87de51c4a4a77d7bb90ed743f27b5",
    },
    ("NAT", "ADDRESS 192.0.2.0/30 198.51.100.7, PORTS 2000-2999, PORT_LIMIT 10"): {
        "slots_8296201b": "a3ea4bb617a1ff91238005858b022607",
        "secret": "c5e87de51c4a4a77d7bb90ed743f27b5",
        "accounts": "338bd45982984a9b29eee8b1221b71b0",
    },
    ("BRAS", "ADDRESS 10.0.0.1, POOL 10.0.0.0/29, GATEWAY 02:00:00:00:bb:01"): {
        "sessions": "16b000a618ee27ed924629f80e105a1a",
        "peers": "935653207bc5bba8a0e671d4516529a3",
        "leases": "af8d5bcfd56393451706da113e58fe30",
        "up": "9a04c36e7ccdfd9d2adda4f6239bf45f",
        "down": "897f9404834346efca97f28b251e5039",
        "ended": "cc2fb7e144bc9af87bdba2f8130bcc95",
        "cursor": "8cfa41431024dcf602c4c11d08ff00ac",
        "gateway": "59c7c928e0de3b8c65d6da886cb34d7f",
        "sweep": "df49025a155ed36f16a55dda2dea308c",
    },
    ("FlowMonitor", "COLLECTOR 192.0.2.9"): {
        "flows": "45ec63815f0528bc06dcb05224f413a2",
        "secret": "dc3a75926f5278776574ee2e6656cf02",
        "exported": "4df861d5ea77a11114cc47c1acec9f1f",
        "chore": "f6ffb63b5f563db9a039e49e282a1251",
        "opened": "cfeb1f4e5be5018e055800d6ff482ea1",
    },
    ("L7Classifier", ""): {
        "flows": "c20d47b33bf56f48abc18e7ef271f414",
        "dfa": "475e4fc7cde34f23963c2e80a553b4c8",
        "hits": "f83c143722b9af2db81dfe6e1beb2733",
    },
    ("External", "eth2, eth3"): {
        "is_down": "2418da5ec0822f5de2a9591554df27c8",
    },
    ("Bridge", ""): {
        "stations": "5e846deec9f6934599b7e72a781b250a",
    },
    ("Click", REWRITER): {
        "m7299e20a": "b102d950c29aec81244e30453f4c7b98",
        "s7299e20a": "839cfbf3d932fbbb227971c961144313",
        "states": "cdf53ad680929e85d33eb99301f9b4ed",
        "counts": "c1d120f9ff68f9eedc0903e665b9665a",
        "log": "fb54e925f1076d7c274a046915caecf6",
    },
}
INHERITED_FORMS = {
    "fs_locals": "f576d72cbd9a1642",
    "fs_claims": "adb5f5f0650d6843",
    "fs_guarded": "d249ffe5abb5b087",
    "fs_rare": "254c6e3c270e2025",
    "fs_failed": "97ded1d963381526",
    "fs_pms": "1d3e601f9381a09e",
    "fs_captures": "ac94c7ae89bd8548",
    "fs_chunks": "d9acd80531ff6f12",
    "fs_probes": "7d9d90290e064198",
}


@pytest.mark.parametrize(("kind", "config"), PM_PINS, ids=[kind for kind, _ in PM_PINS])
def test_a_pm_finds_the_tables_that_the_release_pinned(kind, config):
    module = catalogue.configure(pm_of(kind, config))
    owner = ("head", "tenant", "service", "flow", "pm", kind)
    tables = (getattr(each, "dense", each) for each in (*module.persistent_tables, *module.tables))
    assert PM_PINS[kind, config].items() <= {t.name: name_for(t, owner) for t in tables}.items()


def test_the_platform_inherits_the_tables_that_the_release_pinned():
    assert INHERITED_FORMS.items() <= {t.name: upgrade.form(t) for t in layout.ALL}.items()
    # Its counters are copied, as their array had another size.
    assert upgrade.form(replace(layout.COUNTERS, capacity=2**16)) == "7922f1ea519c6b2a"


def test_the_keys_of_shared_rows_stay_the_same_within_a_layout():
    """These are of layout 2. An upgrade from another layout fills their tables anew."""
    local, peer, hop = map(ip_address, ("192.0.2.1", "192.0.2.2", "2001:db8::1"))
    row = InterfaceRow(
        Endpoint("eth0", local, peer), local.packed, True, False, (hop,), 7, False, False
    )
    assert row.key.hex() == "facdb40f47f0c0f3"
    found = antispoof._set_of(("198.51.100.0/24",), ((local, Span(2000, 2999)),))
    assert found.number == 0xCE1DAC55E94064E3
