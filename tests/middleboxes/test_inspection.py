"""IDS, L7Classifier and SignatureMatcher."""

import itertools
import random

import pytest
from scapy.layers.inet import ICMP

from flowsig.middleboxes import catalogue
from flowsig.pm.standalone.runner import Standalone
from tests.middleboxes.frames import FORKED, SECOND, frame, ports, refusal, tcp, udp, updated
from tests.pm.engines import both, pm_of

RULES = 'drop worm "evil[0-9]+!"\nalert shell "(?i)cmd\\.exe"\nalert first "^GET /a,#"'
SIX = {"source": "fd00:18::2", "destination": "fd00:19::2"}


def hits(box):
    return {line.split()[-1]: int(line.split()[0]) for line in box.read("hits").splitlines()}


def test_a_signature_is_found_at_every_offset_of_a_datagram():
    with both("IDS", RULES) as box:
        for before in (*range(0, 70, 3), 32, 34, 127, 1400):
            for after in (0, 1, 2, 3)[: 1 + 3 * (before < 9)]:
                assert not box.push(udp(b"x" * before + b"evil42!" + b"y" * after))
            assert ports(box, udp(b"x" * before + b"evil42")) == [1]
        assert not box.push(udp(b"evil1!", back=True, **SIX), 1)
        assert not box.push(frame(ICMP(), b"evil1!"))
        # Neither the next datagram nor a frame's padding continues a match.
        assert ports(box, udp(b"!")) == ports(box, udp(b"evil4") + b"!") == [1]


def test_alerts_pass_and_are_counted_and_captured():
    with both("IDS", RULES) as box:
        sent = udp(b"GET /a,# CMD.exe" + b"-" * 100 + b"cmd.exe cmdxexe GET /a,#")
        assert ports(box, sent) == ports(box, udp(b"nothing")) == [1]
        assert hits(box) == {"worm": 0, "shell": 2, "first": 1}
        assert box.captured == [sent] and box.counters["alerted"] == 1
        box.act("reset", "")
        assert set(hits(box).values()) == {0}


def test_a_signature_is_found_however_a_stream_is_cut():
    roll, text = random.Random(1), b"harmless evil123! tail"
    with both("IDS", RULES) as box:
        for port in range(12):
            seq = 2**32 - port
            box.push(tcp(seq=seq - 1, flags="S", ours=port))
            cuts = [0, *sorted(roll.sample(range(1, len(text)), port + 1)), len(text)]
            for start, end in itertools.pairwise(cuts):
                # Every other one sends some bytes again.
                start = max(start - port % 2 * 2, 0)
                passed = bool(box.push(tcp(text[start:end], seq + start, ours=port)))
                assert passed == (end <= text.index(b"!"))
        assert hits(box)["worm"] == box.counters["dropped"] == 12
        assert ports(box, tcp(b"the other way", ours=0, back=True), 1) == [0]
        box.push(tcp(seq=7, flags="S", ours=0))
        box.push(tcp(seq=0, ack=8, flags="SA", ours=0, back=True), 1)
        assert ports(box, tcp(b"a new connection", 8, ack=1, ours=0)) == [1]


def test_a_segment_that_comes_early_may_be_made_to_wait():
    with both("IDS", f"{RULES}, REORDERED drop") as box:
        box.push(tcp(seq=99, flags="S"))
        assert not box.push(tcp(b"l1!", 103))
        assert ports(box, tcp(b"evi", 100)) == [1]
        box.push(tcp(seq=99, flags="S"))
        assert ports(box, tcp(b"evi", 100)) == [1]
        assert not box.push(tcp(b"l1!", 103))
        assert (box.counters["reordered"], box.counters["dropped"]) == (1, 1)
        # Of a stream that was joined midway, the gap may have passed already.
        assert ports(box, tcp(b"a", 5, ours=2)) == ports(box, tcp(b"ev", 500, ours=2)) == [1]
        assert not box.push(tcp(b"evil1!", 5, ours=2))
        assert ports(box, tcp(b"GET /a,#", 5, ours=3)) == [1] and hits(box)["first"] == 0


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_signature_is_found_across_a_gap(order):
    pieces = ((b"- ev", 100), (b"il1", 104), (b"2! -", 107))
    with both("IDS", f"{RULES}, REORDERED pass") as box:
        box.push(tcp(seq=99, flags="S"))
        passed = [bool(box.push(tcp(*pieces[at]))) for at in order]
        assert passed == [True, True, False]
        box.push(tcp(seq=99, flags="S", ours=2))
        assert box.push(tcp(b"l1!" + bytes(1000), 103, ours=2))
        assert box.push(tcp(bytes(1000), 1106, ours=2)) and not box.push(tcp(b"evi", 100, ours=2))


def test_one_late_segment_and_one_sent_again_change_no_verdict():
    roll = random.Random(5)
    with both("IDS", f"{RULES}, REORDERED pass") as box:
        for port in range(40):
            before, after = (bytes(roll.choices(b"evil1 ", k=roll.randint(0, 90))) for _ in "ba")
            text = before + (b"evil123!" if port % 2 else b"evil 23!") + after
            cuts = [0, *sorted(roll.sample(range(1, len(text)), 7)), len(text)]
            spans, late, again = (
                list(itertools.pairwise(cuts)),
                roll.randrange(8),
                roll.randrange(8),
            )
            spans.insert(roll.randint(late, 7), spans.pop(late))
            spans.insert(roll.randint(again + 1, 8), spans[again])
            box.push(tcp(seq=-51, flags="S", ours=port))
            passed = [box.push(tcp(text[start:end], start - 50, ours=port)) for start, end in spans]
            assert all(passed) != port % 2


def test_an_ids_that_only_alerts_drops_nothing_and_may_be_confined():
    with both("IDS", 'ONLY dst port 80, DIRECTION return, alert a "abc"') as box:
        box.push(tcp(seq=0, flags="SA", back=True), 1)
        for payload, seq in ((b"ab", 50), (b"c", 52)):
            assert ports(box, tcp(payload, seq, back=True), 1) == [0]
        box.push(udp(b"abc"))
        box.push(udp(b"abc", theirs=81, back=True), 1)
        assert hits(box) == {"a": 1}


def test_the_whole_of_a_64_kib_packet_is_searched():
    with Standalone(catalogue.configure(pm_of("IDS", RULES)), "interp") as box:
        assert not box.push(tcp(b"x" * 65_000 + b"evil1!"))


def test_400_rules_load_and_are_told_apart():
    roll = random.Random(2)
    words = ["".join(roll.choices("abcdefghijklmnop", k=12)) for _ in range(400)]
    with both("IDS", "\n".join(f'alert r{at} "{word}"' for at, word in enumerate(words))) as box:
        box.push(udp(f"..{words[7]}{words[399]}".encode()))
        assert {name for name, count in hits(box).items() if count} == {"r7", "r399"}


def protocols(box):
    return [line.split()[-1] for line in box.read("flows").splitlines()]


def test_protocols_are_told_by_either_direction_and_across_segments():
    query = b"\x12\x34\x01\x00\x00\x01" + bytes(6) + b"\x01a\x00\x00\x01\x00\x01"
    with both("L7Classifier", "PACKETS 3") as box:
        box.push(tcp(seq=9, flags="S", ours=1))
        for payload, seq in ((b"GET /ind", 10), (b"GET /ind", 10), (b"ex HTTP/1.1\r\n", 18)):
            box.push(tcp(payload, seq, ours=1))
        box.push(tcp(b"SSH-2.0-x", ours=2, back=True), 1)
        box.push(tcp(b"\x16\x03\x01\x02\x00\x01", ours=3))
        for seq in range(3):
            box.push(tcp(b"?", seq, ours=4))
        box.push(tcp(flags="S", ours=5))
        box.push(udp(query))
        assert protocols(box) == ["http", "ssh", "tls", "unknown", "pending", "dns"]
        assert ports(box, tcp(b"anything", 31, ours=1)) == [1] and hits(box)["http"] == 2
        box.push(tcp(seq=77, flags="S", ours=1))
        box.clock = 121 * SECOND
        box.push(udp(b"\xc0\0\0\0\1"))
        assert protocols(box)[::5] == ["pending", "quic"]


def test_a_protocol_leads_to_an_output_and_outlasts_a_change_of_rules():
    with both("L7Classifier", 'ssh drop, mine "^hello" 1, BYTES 8', FORKED) as box:
        assert ports(box, udp(b"HELLO")) == ports(box, udp(b"more")) == [2]
        assert ports(box, udp(b"answer", back=True), 2) == [0]
        assert ports(box, tcp(b"SSH-2.0")) == ports(box, tcp(back=True), 1) == []
        assert ports(box, udp(b"12345678hello", ours=2)) == [1]
        with updated(box, "rules", "http, tls, ssh 1") as later:
            assert ports(later, tcp(b"later", 7)) == [2]
            assert ports(later, udp(b"more")) == [1]


def test_signatures_match_ends_and_protocols_in_order():
    config = (
        'PROTOCOL mine "^hi", DEFAULT drop, drop 198.18.0.9 any, allow 198.18/16 198.19.0.2 http\n'
        "allow any fd00:19::/64 mine, PACKETS 2"
    )
    with both("SignatureMatcher", config) as box:
        assert ports(box, tcp(flags="S")) == ports(box, tcp(b"GET / HTTP/1.1", 1)) == [1]
        assert ports(box, tcp(b"fine", back=True), 1) == [0]
        assert not box.push(tcp(flags="S", source="198.18.0.9"))
        assert not box.push(tcp(flags="S", destination="198.19.0.3"))
        assert [ports(box, udp(b"other")) for _ in range(3)] == [[1], [], []]
        assert [ports(box, udp(b"hi", **SIX)) for _ in range(3)] == [[1]] * 3
        assert not box.push(udp(b"hi", ours=2)) and not box.push(frame(ICMP()))
        assert [line.split()[0] for line in box.read("hits").splitlines()] == list("1435")
        with updated(box, "rules", "drop any any http, allow any any") as later:
            assert not later.push(tcp(b"more", 15)) and later.push(udp(b"other"))
    with both("SignatureMatcher", "drop any any ssh", FORKED) as box:
        assert (ports(box, tcp(flags="S")), ports(box, tcp(b"SSH-2.0", 1))) == ([1], [2])


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("IDS", "drop a evil", "rule 1 ('drop a evil'): expected a regular expression in straight"),
        ("IDS", 'drop a "x", alert a "y"', "2 rules are called 'a'"),
        ("IDS", 'alert a "x"\nblock b "y"', "rule 2"),
        ("IDS", 'DIRECTON both, alert a "x"', "DIRECTION"),
        ("IDS", 'ONLY tcp prot 80, alert a "x"', "prot"),
        ("IDS", 'alert tcp any any -> $HOME [80,81] (msg:"a"; sid:1;)', "as an External PM"),
        ("L7Classifier", "htp", "http"),
        ("L7Classifier", "http 1", "there is no output 1"),
        ("L7Classifier", 'unknown "x"', "may be called unknown"),
        ("SignatureMatcher", "drop any any gopher", "has no expression"),
        ("SignatureMatcher", "drop 10/8 fd00::/8", "IPv4 and the other IPv6"),
    ],
)
def test_a_bad_configuration_is_refused(kind, config, cause):
    assert cause in refusal(kind, config)
