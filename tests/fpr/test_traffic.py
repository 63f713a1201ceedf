"""The patterns that tell later platforms of a redirect mean what they should."""

from ipaddress import ip_address

import pytest

from flowsig.fpr import traffic
from flowsig.nslp.model import Action, ActionKind, Fpro, Platform
from flowsig.pattern import Span, parse_filter


@pytest.mark.parametrize("target", ["192.0.2.9", "2001:db8::9", "::ffff:192.0.2.9"])
@pytest.mark.parametrize(
    "text",
    [
        "all",
        "ip6",
        "icmp",
        "proto 0",
        "proto 47 and src net 0.0.0.0/1",
        "src port 0-9 and dst port > 1023",
        "udplite dst port 0 or dccp src port 65535 or sctp",
        "src net 2001:db8::/33 and dst host ::1",
    ],
)
def test_a_redirect_changes_the_destination_of_its_family_alone(text, target):
    action = Action("turn", ActionKind.REDIRECT, "in", address=target)
    fpro = Fpro(Platform("p", "192.0.2.1", 1), actions=(action,))
    address = ip_address(target)
    there = Span(int(address), int(address))
    assert set(traffic.boxes_of(traffic.redirected(fpro, "in", (text,)))) == {
        box._replace(destination=there) if box.family == address.version else box
        for box in parse_filter(text)
    }
