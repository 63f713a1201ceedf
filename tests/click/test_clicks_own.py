"""The tests of Click's own suite in which supported elements handle packets give its results."""

import pytest

from flowsig.click.router import classes
from tests.click import clicktest
from tests.click.configurations import click_source

CASES = {
    "IPRewriter": "ICMPPingRewriter-01 ICMPPingRewriter-02 IPAddrPairRewriter-01 "
    "IPAddrPairRewriter-02 IPAddrRewriter-02 IPAddrRewriter-03 IPRewriter-01 IPRewriter-03 "
    "IPRewriter-04 IPRewriter-09 IPRewriter-11 IPRewriter-12 IPRewriter-16 RoundRobinIPMapper-01 "
    "TCPRewriter-01 TCPRewriter-02 TCPRewriter-03 TCPRewriter-04 UDPRewriter-01 UDPRewriter-03 "
    "UDPRewriter-04 UDPRewriter-09 UDPRewriter-12 UDPRewriter-13",
    "compound": "compact-01 input-01 variables-01",
    "ethernet": "ARPQuerier-05 ARPQuerier-07 EtherVLANEncap-01 VLANEncap-01 VLANEncap-02",
    "icmp": "ICMPError-sourceroute-01 ICMPRewriter-01 ICMPRewriter-02 ICMPRewriter-03",
    "ip": "IPFilter-01 IPFilter-02 IPFilter-03 IPFragmenter-01 IPFragmenter-02 MarkIPCE-01 "
    "StoreIPAddress-01",
    "standard": "Classifier-02 Pad-01",
    "tcpudp": "UDPIPEncap-01",
}


@pytest.mark.parametrize("name", [f"{k}/{each}" for k, v in CASES.items() for each in v.split()])
def test_the_same_result(name, monkeypatch):
    case = clicktest.Case(click_source() / f"test/{name}.clicktest")
    for kind, stand_in in clicktest.stand_ins(case).items():
        monkeypatch.setitem(classes(), kind, stand_in)
    written = clicktest.run(case)
    assert written.keys() & case.expected.keys()
    if name.startswith("icmp/ICMPRewriter"):
        # These print on both sides of nested Tees, whose copies go on in another order here.
        for lines in (written["stderr"], case.expected["stderr"]):
            lines.sort()
    assert not list(case.differences(written))
