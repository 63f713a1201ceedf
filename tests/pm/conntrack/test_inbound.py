"""A Firewall's inbound rules, and the words `reject` and `log`."""

import pytest

from flowsig.middleboxes import catalogue
from flowsig.pattern import parse_rules
from flowsig.pm.module import PmError
from tests.middleboxes.frames import reconfigured
from tests.pm.conntrack.exchanges import BACK, CLIENT, HANDSHAKE, ONWARD, SERVER, passes
from tests.pm.engines import both, pm_of

CALL = tuple(each._replace(back=not each.back) for each in HANDSHAKE)
REQUEST, ANSWER = ONWARD._replace(back=True), BACK._replace(back=False)
WEB = {"port": 8080, "server_port": 40000}
OPEN = f"allow all, inbound allow tcp dst port 8080 and dst {CLIENT}"
FILLER = "".join(f"inbound deny udp dst port {port}, " for port in range(100, 120))


@pytest.mark.parametrize("filler", ["", FILLER], ids=["short", "long"])
def test_only_what_an_inbound_rule_allows_opens_from_outside(filler):
    rules = f"deny tcp, {filler}inbound deny src 198.19.0.9, inbound allow tcp dst port 8080"
    with both("Firewall", rules) as box:
        assert passes(box, *CALL, REQUEST, ANSWER, **WEB)
        assert not passes(box, CALL[0], port=22)
        assert not passes(box, CALL[0], server="198.19.0.9", **WEB)
        assert not passes(box, HANDSHAKE[0], **WEB), "a SYN is no reply"
        assert not passes(box, REQUEST._replace(seq=10**6), **WEB), "it is out of the window"
        assert box.read("connections").split()[1:4] == [
            f"{SERVER}:40000",
            f"{CLIENT}:8080",
            "answered",
        ]
        hits = [line.split(None, 2)[::2] for line in box.read("hits").splitlines()]
        assert hits[:2] + hits[-3:] == [
            ["1", "deny tcp"],
            ["0", "deny all"],
            ["1", "inbound deny src 198.19.0.9"],
            ["1", "inbound allow tcp dst port 8080"],
            ["1", "inbound deny all"],
        ]
        assert (box.counters["unsolicited"], box.counters["dropped"]) == (1, 2)


@pytest.mark.parametrize(
    ("later", "stays"),
    [
        ("deny all, inbound allow tcp dst port 8080 and syn", True),
        ("allow all, inbound allow tcp dst port 443", False),
        ("STATEFUL, allow all", False),
    ],
)
@pytest.mark.parametrize("order", [(REQUEST, ANSWER), (ANSWER, REQUEST)])
def test_new_rules_apply_to_standing_inbound_connections(later, stays, order):
    with both("Firewall", OPEN) as box:
        assert passes(box, *CALL, **WEB)
        with reconfigured(box, later) as changed:
            assert [passes(changed, each, **WEB) for each in order * 2] == [stays] * 4
            assert stays or passes(changed, *HANDSHAKE, BACK), "outbound ones still open"


@pytest.mark.parametrize("rule", ["reject", "reject log", "deny log"])
def test_a_syn_from_outside_does_not_get_round_a_stateless_rule(rule):
    with both("Firewall", f"{rule} tcp dst port 8080, allow log all") as box:
        assert not passes(box, CALL[0], **WEB) and not passes(box, HANDSHAKE[0], server_port=8080)
        assert passes(box, *HANDSHAKE, BACK)
        assert box.counters["rejected" if "reject" in rule else "dropped"] == 2


def test_the_words_of_a_rule():
    text = "Inbound ALLOW log\n  udp\nreject LOG tcp\ndeny log\ninbound reject\nallow"
    assert parse_rules(text).lines() == [
        "reject log tcp",
        "deny log all",
        "allow all",
        "inbound allow log udp",
        "inbound reject all",
    ]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("inbound tcp port 80", r"\[inbound\] allow\|deny\|reject \[log\] PATTERN"),
        ("log tcp port 80", r"\[inbound\] allow"),
        ("inbond allow tcp", "did you mean .inbound"),
        ("STATEFUL false, inbound allow tcp", "need state"),
    ],
)
def test_a_wrong_rule_is_named(config, cause):
    with pytest.raises(PmError, match=cause):
        catalogue.configure(pm_of("Firewall", config))
