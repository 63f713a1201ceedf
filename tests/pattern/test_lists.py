"""Sets: lists as they are published, and changes to them."""

import random

import pytest

from flowsig.fpr import sets
from flowsig.lang.commands.sets import from_file
from flowsig.lang.errors import CommandError
from flowsig.pattern import PatternError, lists, parse, parse_filter, parse_rules
from flowsig.pattern.members import MAX_ENTRIES, Members, SetError
from flowsig.pattern.tree import Member

PUBLISHED = """\
# A netset
;  Last-Modified: today, at 10 - 11
192.0.2.0/25 ; SBL1
192.0.2.128/25
198.51.100.7
198.51.100.10-198.51.100.20
203.0.113.9/255.255.255.0
255.255.255.0/24
2001:db8::/32 ; SBL2
fd00::1-fd00::a
"""
ENTRIES = [
    "192.0.2.0/24",
    "198.51.100.7",
    "198.51.100.10-198.51.100.20",
    "203.0.113.0/24",
    "255.255.255.0/24",
    "2001:db8::/32",
    "fd00::1-fd00::a",
]


@pytest.mark.parametrize(
    "saved",
    [
        PUBLISHED.encode(),
        PUBLISHED.replace("\n", "\r\n").encode("utf-8-sig"),
        PUBLISHED.replace("\n", "\r").encode(),
        PUBLISHED.upper().encode("utf-16"),
        PUBLISHED.replace(" ", "\t").replace("\n", " \n\n\t").encode(),
        PUBLISHED.replace("-", " \u2013 ").rstrip().encode(),
        PUBLISHED.replace("\n", ",\n").encode(),
    ],
)
def test_a_list_reads_alike_however_it_is_saved(saved, tmp_path):
    (path := tmp_path / "list").write_bytes(saved)
    assert list(sets.entries_of(from_file("bad", path))) == ENTRIES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "list: it is empty"),
        ("# a\n\n10.0.0.1\n10.0.0.256", "list:4: '10.0.0.256' is no address"),
        ("<html>", "list:1: '<html>' is no address"),
        ("10.0.0.9-10.0.0.1", "is no address"),
        ("10.0.0.1-::1", "is no address"),
        ("10.0.0.0/33", "is no address"),
        ("10.0.0.0/", "is no address"),
        ("010.0.0.1", "is no address"),
        ("10.0.0.0/255.0.255.0", "is no address"),
        ("65536", "is no address"),
        ("10.0.0.1\n80", "list:2: '80' is a port among addresses"),
        ("80\n::1", "list:2: '::1' is an address among ports"),
        ("80\n10.0.0.1", "list:2: '10.0.0.1' is an address among ports"),
        pytest.param("x\n" * (MAX_ENTRIES + 1), "a set's limit is 1,500,000", id="long"),
    ],
)
def test_a_wrong_list_is_refused_with_its_line(text, cause, tmp_path):
    (path := tmp_path / "list").write_text(text)
    with pytest.raises(CommandError, match=cause):
        from_file("bad", path)


def test_ports_take_names_and_ranges():
    members = lists.read_list("SSH, 23, 8000-8080, 65535, ftp-data")
    assert list(lists.entries(members)) == ["20", "22-23", "8000-8080", "65535"]


def test_changes_agree_with_a_plain_set():
    chance, plain = random.Random(1), set(range(0, 65536, 64))
    made, digests = sets.named("p", lists.of_entries([*map(str, plain)])), set()
    for step in range(700):
        low = chance.choice([0, 65535, *(chance.randrange(65536) for _ in range(20))])
        high, adds = min(low + chance.choice([0, 0, 1, 200]), 65535), chance.random() < 0.6
        made = sets.edited(made, lists.read_list(f"{low}-{high}"), adds)
        (plain.update if adds else plain.difference_update)(range(low, high + 1))
        digests.add(made.digest)
        sets.check_sets((made,))
        if step % 100 == 99:
            wanted = lists.of_entries([*map(str, plain)])
            assert (sets.members_of(made), made.size) == (wanted, wanted.size)
    assert 1 < len(digests) < 10, "changes are folded into the large part, but seldom"


def test_contents_from_outside_are_checked():
    with pytest.raises(SetError, match="not sorted"):
        Members(ports=b"\0\2\0\1").check()
    with pytest.raises(SetError, match="wrong length"):
        Members.decode(lists.read_list("80").encode() + b"x")
    with pytest.raises(SetError, match="it holds ports"):
        sets.edited(sets.named("p", lists.read_list("80")), lists.read_list("::1"), True)


def test_a_name_keeps_its_case():
    (rule,) = parse_rules("DENY DST @Bad-v4.x_1").rules
    assert rule.pattern.field == Member("Bad-v4.x_1", False, False)
    assert parse("tcp dst port 80 or @web") == parse("tcp dst port 80 or tcp dst port @web")
    assert parse("src @a or @b") == parse("src net @a or src host @b")


@pytest.mark.parametrize("text", ["ttl @a", "dst port > @a", "dst @", "ether src @a", "dst @a/24"])
def test_a_set_stands_only_for_addresses_and_ports(text):
    with pytest.raises(PatternError, match="@"):
        parse(text)


def test_a_filter_takes_no_set():
    with pytest.raises(PatternError, match="no set"):
        parse_filter("dst @bad")
