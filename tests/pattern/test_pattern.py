"""Each kind of pattern, with the packets that it must and must not match written out."""

import operator
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsig.pattern import (
    And,
    Box,
    Bytes,
    Const,
    Field,
    Not,
    Or,
    PatternError,
    Span,
    contains,
    overlaps,
    parse,
    parse_filter,
    parse_rules,
    swapped,
)

COMPARE = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def packet(proto=6, src="10.0.0.1", dst="10.9.0.2", sport=40000, dport=80, flags=0, **fields):
    family = ip_address(src).version
    transport = sport.to_bytes(2) + dport.to_bytes(2) + bytes(9) + bytes([flags, 2, 0])
    return {
        "FAMILY": family,
        "PROTOCOL": proto,
        f"SRC{family}": int(ip_address(src)),
        f"DST{family}": int(ip_address(dst)),
        "SRC_PORT": sport,
        "DST_PORT": dport,
        "TOS": 0,
        "TTL": 64,
        "LENGTH": 60,
        "FRAGMENT": 0,
        "SRC_ETHER": 0x020000000001,
        "DST_ETHER": 0x020000000002,
        "network": bytes([0x45 if family == 4 else 0x60, 0, 0, 60, 1, 2]),
        "transport": transport,
    } | fields


def six(**fields):
    return packet(**{"src": "fd00::1", "dst": "fd09::2"} | fields)


def icmp(kind, code=0, make=packet, proto=1):
    return make(proto=proto, transport=bytes([kind, code]))


def matches(pattern, fields):
    match pattern:
        case And(terms):
            return all(matches(each, fields) for each in terms)
        case Or(terms):
            return any(matches(each, fields) for each in terms)
        case Not(term):
            return not matches(term, fields)
        case Const(value):
            return value
    field = pattern.field
    if isinstance(field, Bytes):
        data = fields[field.header][field.offset : field.offset + field.length]
        if len(data) < field.length:
            return False
        value = int.from_bytes(data)
    else:
        value = fields[field.name]  # an address without its family's guard fails here
    return COMPARE[pattern.operator](value & pattern.mask, pattern.value)


CASES = [
    ("tcp", [packet(), six()], [packet(17)]),
    ("ip proto 47", [packet(47)], [packet()]),
    ("ip proto udp", [packet(17), six(proto=17)], [packet()]),
    ("ip proto != tcp", [packet(17)], [packet()]),
    ("ip proto 1 or 17", [packet(1), packet(17)], [packet()]),
    ("tcpudp", [packet(), packet(17)], [packet(1)]),
    ("http port 8080", [packet(dport=8080), six(sport=8080)], [packet(17, dport=8080), packet()]),
    ("http dst port 8080", [packet(dport=8080)], [packet(sport=8080)]),
    ("http", [packet()], [packet(dport=8080)]),
    ("port http", [packet(), packet(17)], [packet(132)]),
    ("sctp port 80", [packet(132)], [packet()]),
    ("src port 80 or 81", [packet(sport=80), packet(17, sport=81)], [packet(dport=81)]),
    ("dst udp port 53 or ntp", [packet(17, dport=123)], [packet(dport=123), packet(17, sport=123)]),
    ("udp or www", [packet(17, dport=1), packet()], [packet(dport=1)]),
    ("src and dst port 7", [packet(sport=7, dport=7)], [packet(sport=7)]),
    ("src or dst port 7", [packet(sport=7), packet(dport=7)], [packet()]),
    ("port != 80", [packet(dport=81)], [packet(), packet(sport=80, dport=1), packet(1, dport=1)]),
    ("not port 80", [packet(dport=81), packet(1)], [packet()]),
    ("dst port > 1023", [packet(dport=1024)], [packet(dport=1023)]),
    ("dst port>=1023", [packet(dport=1023)], [packet(dport=1022)]),
    ("port < 1024", [packet(dport=1023)], [packet(dport=1024)]),
    ("dst port <= 80", [packet()], [packet(dport=81)]),
    ("port 10-20", [packet(dport=10), packet(sport=20)], [packet(sport=9, dport=21)]),
    ("port != 10-20", [packet(sport=9, dport=21)], [packet(dport=10), packet(sport=20)]),
    ("src tcp port & 10 == 8", [packet(sport=13)], [packet(sport=10)]),
    ("10.0.0.1", [packet(), packet(src="1.1.1.1", dst="10.0.0.1")], [six()]),
    ("src host 10.0.0.7 or 10.9.0.2", [packet(src="10.9.0.2")], [packet()]),
    ("src host != 10.0.0.1", [packet(src="10.0.0.2"), six()], [packet()]),
    ("src not 10.0.0.1", [packet(src="10.0.0.2")], [packet()]),
    ("dest net 10.9.0.77/16", [packet()], [packet(dst="10.8.0.2")]),
    ("dst 10.9/16", [packet()], [packet(dst="10.8.0.2")]),
    ("dst net 10.9.0.0 mask 255.255.0.0", [packet()], [packet(dst="10.8.0.2")]),
    ("dst 10.9.0.0/255.255.0.0", [packet()], [packet(dst="10.8.0.2")]),
    ("src host & 0.0.0.255 == 0.0.0.1", [packet(src="9.9.9.1")], [packet(src="10.0.0.2")]),
    ("0.0.0.0/0", [packet()], [six()]),
    ("src FD00::/16", [six()], [six(src="fd01::1"), packet()]),
    ("udp dst host fd09::2", [six(proto=17)], [six(), six(proto=17, dst="fd09::3")]),
    ("ip6", [six()], [packet()]),
    ("ip4 tcp port 80", [packet()], [six()]),
    ("ip vers 6", [six()], [packet()]),
    ("ip hl 5", [packet()], [packet(network=b"\x46"), six(network=b"\x65")]),
    ("ip id 0x102", [packet()], [six()]),
    ("ip len > 59", [packet()], [packet(LENGTH=59)]),
    ("ip tos 4", [packet(TOS=4)], [packet()]),
    ("ip dscp 46", [packet(TOS=0xB9), six(TOS=0xB8)], [packet(TOS=46)]),
    ("ip dscp > 46", [packet(TOS=0xBC)], [packet(TOS=0xBB)]),
    ("ip ect", [packet(TOS=1), packet(TOS=2)], [packet(TOS=4)]),
    ("ip ce", [packet(TOS=3)], [packet(TOS=2)]),
    ("ip ttl < 2 or 64", [packet(TTL=1), packet()], [packet(TTL=2)]),
    ("ip frag", [packet(FRAGMENT=1)], [packet()]),
    ("unfrag", [packet()], [packet(FRAGMENT=1)]),
    ("tcp opt syn", [packet(flags=18)], [packet(flags=16), packet(17, flags=2)]),
    ("10.0.0.0/24 and fin ack", [packet(flags=17)], [packet(flags=1)]),
    ("syn && !ack", [packet(flags=2)], [packet(flags=18)]),
    ("tcp win 512", [packet()], [packet(17)]),
    ("icmp type echo", [icmp(8)], [icmp(0), icmp(8, make=six, proto=58)]),
    ("icmp echo or echo-reply", [icmp(8), icmp(0)], [icmp(3)]),
    ("icmp type != 4", [icmp(8)], [icmp(4), packet()]),
    ("icmp type 3 and icmp code 4", [icmp(3, 4)], [icmp(3, 1)]),
    ("icmp6 type toobig or echo", [icmp(128, 0, six, 58), icmp(2, 0, six, 58)], [icmp(8)]),
    ("ip[4:2] 258", [packet()], [six()]),
    ("ip[4,5] = 258", [packet()], [six()]),
    ("ip6[0] & 0xf0 == 0x60", [six()], [packet(network=b"\x60")]),
    ("tcp[13] & 2 != 0", [packet(flags=2)], [packet(), packet(17, flags=2)]),
    ("transp[2:2] 80", [packet(), packet(99)], [packet(dport=81)]),
    ("src ether host 02:00:00:00:00:01", [packet()], [packet(SRC_ETHER=5)]),
    ("dst 02-00-00-00-00-02", [packet()], [packet(DST_ETHER=5)]),
    ("tcp ? dst port 80 : udp", [packet(), packet(17, dport=1)], [packet(dport=1), packet(1)]),
    ("udp or tcp and dst port 1", [packet(17), packet(dport=1)], [packet()]),
    ("(udp || tcp) dst port 1", [packet(dport=1)], [packet(17)]),
    ("not (tcp or udp)", [packet(1)], [packet()]),
    ("udp # or tcp", [packet(17)], [packet()]),
    ("-", [packet(), six()], []),
    ("true and not false", [packet()], []),
    ("TCP\tPort 80 ", [packet()], [packet(17)]),
]


@pytest.mark.parametrize(("text", "inside", "outside"), CASES, ids=[case[0] for case in CASES])
def test_meaning(text, inside, outside):
    pattern = parse(text)
    assert [matches(pattern, each) for each in inside] == [True] * len(inside)
    assert [matches(pattern, each) for each in outside] == [False] * len(outside)
    assert swapped(swapped(pattern)) == pattern


def test_swapped_describes_the_reply():
    assert swapped(parse("src 10.0.0.0/8 and not dst tcp port 80 or dst fd00::1")) == parse(
        "dst 10.0.0.0/8 and not src tcp port 80 or src fd00::1"
    )
    assert parse("ttl 3").field is Field.TTL


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("tcp prot 80", "unknown word 'prot'; did you mean 'proto'"),
        ("tcp port", "a value is missing after 'port'"),
        ("tcp port 65536", "at most 65535"),
        ("port 080", "leading zero"),
        ("port 20-10", "backwards"),
        ("tcp 80", "as in 'port 80'"),
        ("icmp port 1", "have ports"),
        ("echo", "ambiguous"),
        ("tcp not port 22", "ambiguous"),
        ("tcp udp", "join them with 'or'"),
        ("host 10.0.0.256", "'10.0.0.256' is not an IPv4 address"),
        ("net 10.0.0.0/33", "/32"),
        ("net 10.0.0.0", "prefix length"),
        ("ip6 host 10.0.0.1", "does not go with"),
        ("host > 10.0.0.1", "cannot be compared"),
        ("src ttl 3", "needs an address or a port"),
        ("(tcp", "')' is missing"),
        ("tcp)", "unexpected ')'"),
        ("tcp and", "missing after 'and'"),
        ("tcp ? udp", "needs a ':'"),
        ("ip[0:5] 1", "1 to 4 bytes"),
        ("\u201ctcp\u201d", "curly quote"),
        ("(" * 5000 + "tcp" + ")" * 5000, "nested more than 32"),
        ("(" * 30 + "tcp" + " ? udp : icmp)" * 30, "more than 1000 tests"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_cause(text, cause):
    with pytest.raises(PatternError) as error:
        parse(text)
    assert cause in str(error.value)


WORDS = sorted({word for case in CASES for word in case[0].split()} | set("()[],\n"))


@given(st.one_of(st.text(), st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join)))
def test_any_text_gives_a_pattern_or_a_clean_error(text):
    for read in (parse_rules, parse_filter):
        try:
            read(text)
        except PatternError as error:
            assert str(error).isprintable()


def listed(text):
    rules = parse_rules(text)
    return [str(rule) for rule in rules.rules], rules.allow_by_default


def test_bare_patterns_block_and_the_rest_passes():
    assert listed("http port 8080, udp port 1") == (
        ["deny http port 8080", "deny udp port 1"],
        True,
    )
    assert listed(" # nothing\n") == ([], True)


def test_rules_with_verdicts_drop_the_rest():
    text = """
        // web, with a comma
        ALLOW dst 10.0.0.0/8
            && tcp port 80,   # the same rule
        drop ip[0,1] 5 /* two
        lines */
        allow (udp
               port 53)
        allow
            icmp
        deny
    """
    assert listed(text) == (
        [
            "allow dst 10.0.0.0/8 && tcp port 80",
            "deny ip[0,1] 5",
            "allow (udp port 53)",
            "allow icmp",
            "deny all",
        ],
        False,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("allow tcp, udp", "rule 2 ('udp'): start every rule"),
        (
            "allow tcp\n\nalow udp",
            "line 3 ('alow udp'): unknown word 'alow'; did you mean 'allow'?",
        ),
        ("accept tcp", "did you mean 'allow'?"),
        ("deny host 10,0.0.1", "check '10,0.0.1'"),
        ("allow tcp /* deny", "has no '*/'"),
    ],
)
def test_rule_errors(text, cause):
    with pytest.raises(PatternError) as error:
        parse_rules(text)
    assert cause in str(error.value)


def test_ten_thousand_rules():
    text = "\n".join(f"deny src 10.{n >> 8}.{n & 255}.0/24 tcp port {n}" for n in range(10_000))
    rules = parse_rules(text).rules
    assert len(rules) == 10_000
    assert rules[-1].pattern == parse("src 10.39.15.0/24 and tcp port 9999")


def test_filter_boxes():
    (box,) = parse_filter("src 10.0.0.0/8 and tcp dst port 80-89")
    anywhere = Box.everything(4).source
    assert box == Box(4, Span(10 << 24, (11 << 24) - 1), anywhere, (6, 6), (0, 65535), (80, 89))
    assert box.source.prefix_length(32) == 8
    assert (box.swapped(),) == parse_filter("dst 10.0.0.0/8 and tcp src port 80-89")
    assert parse_filter("all") == (Box.everything(4), Box.everything(6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("not tcp", "cannot exclude"),
        ("ttl 3", "not ttl fields"),
        ("syn", "not other fields"),
        ("src host & 0.0.0.255 == 0.0.0.1", "this mask"),
        ("ip proto > 6", "one by one"),
        (" and ".join(["tcp"] * 3000), "too long"),
        ("tcp and udp", "matches no packet"),
        (" or ".join(f"port {n}" for n in range(100)), "more than 256 alternatives"),
    ],
    ids=lambda value: value[:30],
)
def test_what_a_filter_cannot_express(text, cause):
    with pytest.raises(PatternError, match=cause):
        parse_filter(text)


@pytest.mark.parametrize(
    ("one", "other", "overlap", "inside"),
    [
        ("tcp", "udp", False, False),
        ("10.0.0.0/8", "fd00::/8", False, False),
        ("dst 10.0.0.0/8", "dst 10.1.0.0/16 tcp", True, True),
        ("dst 10.0.0.0/8", "tcp", True, False),
        ("dst 10.0.0.0/9 or 10.128.0.0/9", "dst 10.0.0.0/8", True, True),
        ("dst port 1-10 or 11-20", "tcp dst port 5-15", True, True),
        ("dst port 1-10 or 12-20", "tcp dst port 5-15", True, False),
        ("dst port < 80", "dst port >= 80", False, False),
    ],
)
def test_overlap_and_containment(one, other, overlap, inside):
    assert overlaps(parse_filter(one), parse_filter(other)) is overlap
    assert contains(parse_filter(one), parse_filter(other)) is inside


FILTERS = st.recursive(
    st.sampled_from(
        ["tcp", "udp", "ip6", "port 80", "src port != 80", "dst port 79-81", "src 10.0.0.0/24"]
    ),
    lambda inner: st.tuples(inner, st.sampled_from(["and", "or"]), inner).map(
        lambda parts: f"({' '.join(parts)})"
    ),
    max_leaves=4,
)
PORTS = st.integers(78, 82)


@given(FILTERS, st.sampled_from([packet, six]), st.sampled_from([1, 6, 17]), PORTS, PORTS)
def test_boxes_match_what_the_pattern_does(text, make, proto, sport, dport):
    text += " or gre"  # never empty
    fields = make(proto=proto, sport=sport, dport=dport)
    family = fields["FAMILY"]
    values = (fields[f"SRC{family}"], fields[f"DST{family}"], proto, sport, dport)
    point = Box(family, *(Span(value, value) for value in values))
    assert overlaps([point], parse_filter(text)) == matches(parse(text), fields)
