"""Boxes made with nftables, and routers that say little."""

import socket
import struct
import time

import pytest

from flowsig.checksum import checksum
from tests.flowtrace.path import HASTY, ROUTERS, SERVER, address, found, passed

both_versions = pytest.mark.parametrize("version", [4, 6])
all_protocols = pytest.mark.parametrize("probe", [(), ("-u",), ("-I",)], ids=["tcp", "udp", "icmp"])
CLAMP = "tcp flags syn tcp option maxseg size set 1200"
MARK = "ip dscp set af21; ip6 dscp set af21"


def whole_path(version=4):
    return [address(node, version) for node in (*ROUTERS, SERVER)]


def values(trace):
    return {each["field"]: (each["old"], each["new"]) for each in trace["findings"]}


def expiry(quote, length=0):
    message = struct.pack("!BBHBBH", 11, 0, 0, 0, length, 0) + quote
    return message[:2] + checksum(message).to_bytes(2) + message[4:]


def short_quote(packet):
    return expiry(packet[:28])


@both_versions
@all_protocols
def test_a_clean_path_changes_ttl_and_checksum_alone(row, version, probe):
    row.listen(SERVER, 80)
    trace = row.trace(*probe, version=version)
    assert passed(trace) == whole_path(version)
    assert (trace["version"], trace["reached"], trace["findings"]) == (1, True, [])
    assert trace["nat_tested_to"] == 4
    changed = {each["field"] for hop in trace["hops"] for each in hop["changes"]}
    assert changed == ({"ip.ttl", "ip.checksum"} if version == 4 else {"ip.ttl"})
    ending = {(): "SYN+ACK", ("-u",): "port unreachable", ("-I",): "echo reply"}[probe]
    assert [hop["kind"] for hop in trace["hops"]] == [*["time exceeded"] * 4, ending]


@both_versions
@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.parametrize(
    ("rule", "kind", "field", "old", "new"),
    [
        (CLAMP, "changed", "tcp.mss", 1460, 1200),
        ("reset tcp option sack-perm", "removed", "tcp.sackp", True, None),
        ("reset tcp option 30", "removed", "tcp.mptcp", "0101", None),
        (MARK, "changed", "ip.dscp", 0, 18),
    ],
)
def test_hop_and_field_are_named(row, version, at, rule, kind, field, old, new):
    row.box(at, forward=rule)
    trace = row.trace(version=version)
    assert found(trace) == {(kind, field, at, at + 1)}
    assert values(trace) == {field: (old, new)}


@both_versions
@all_protocols
@pytest.mark.parametrize("at", [1, 3])
def test_a_nat_is_found_although_it_restores_the_quotes(row, version, probe, at):
    row.nat(at)
    trace = row.trace(*probe, version=version)
    assert passed(trace) == whole_path(version)
    assert found(trace) == {("nat", "ip.src", at, at + 1)}
    assert trace["findings"][0]["inferred_from"]
    assert row.trace("--no-infer", *probe, version=version)["findings"] == []


def test_a_nat_that_cannot_be_seen_is_not_ruled_out(row):
    row.nat(4)
    assert "A NAT after hop 4 would not show" in row.text("-u")
    assert "Hop 4 is the last that quoted the probe" in row.text()
    assert "A NAT would not show" in row.text("--no-infer")


@both_versions
def test_a_port_forwarding(row, version):
    ip, inside = ("ip", address(SERVER)) if version == 4 else ("ip6", f"[{address(SERVER, 6)}]")
    row.box(2, dnat=f"tcp dport 8080 dnat {ip} to {inside}:80")
    row.listen(SERVER, 80)
    status, text, _ = row.run("-n", "-d", 8080, address(2, version))
    assert status == 0 and "a NAT rewrites ip.dst" in text and "proxy" not in text
    assert f"Between hop 1 ({address(1, version)}) and hop 2 " in text


def test_a_nat_that_knows_the_flow_shows_at_its_own_hop(row):
    """Nothing ends the flow, so the NAT's own errors are translated too."""
    row.box(SERVER, input="meta l4proto tcp drop")
    row.nat(3)
    assert found(row.trace("-m", 4, status=1)) == {("nat", "ip.src", 2, 3)}


def test_connection_tracking_alone_is_no_nat(row):
    row.box(2, forward="ct state invalid drop")
    assert row.trace()["findings"] == []


@both_versions
@pytest.mark.parametrize("at", [1, 3, 4])
def test_a_proxy(row, version, at):
    row.listen(SERVER, 80)
    row.listen(at, 3128)
    row.box(at, dnat="tcp dport 80 redirect to 3128")
    assert found(row.trace(version=version)) == {("proxy", "tcp", at - 1, at)}
    assert row.trace("-d", 443, version=version)["findings"] == []


def test_a_firewall_that_resets_or_refuses(row):
    row.box(
        2,
        before="tcp dport 80 reject with tcp reset",
        forward="udp dport 80 reject with icmpx admin-prohibited",
    )
    assert found(row.trace()) == {("firewall", "tcp", 1, 2)}
    assert "did not answer: hop 3 says prohibited" in row.text("-u", status=1)


@both_versions
def test_several_boxes_on_one_path(row, version):
    row.box(1, forward=CLAMP)
    row.nat(2)
    row.box(2, forward="reset tcp option timestamp")
    row.box(3, forward=f"{MARK}; tcp option maxseg size set 1000")
    trace = row.trace(version=version)
    assert found(trace) == {
        ("changed", "tcp.mss", 1, 2),
        ("nat", "ip.src", 2, 3),
        ("removed", "tcp.timestamp", 2, 3),
        ("changed", "ip.dscp", 3, 4),
        ("changed", "tcp.mss", 3, 4),
    }
    assert values(trace)["tcp.mss"] == (1200, 1000)


def test_a_change_that_is_undone(row):
    row.box(1, forward=MARK)
    row.box(3, forward="ip dscp set 0")
    findings = row.trace()["findings"]
    assert [(each["by"], each["old"], each["new"]) for each in findings] == [(2, 0, 18), (4, 18, 0)]


def test_the_answer_betrays_a_change_behind_the_last_router(row):
    row.box(4, forward="tcp flags syn tcp sequence set 7")
    trace = row.trace()
    assert found(trace) == {("changed", "tcp.seq", 4, 5)}
    assert values(trace)["tcp.seq"][1] == 7


@both_versions
def test_a_narrow_link(row, version):
    row.ip(2, "link set far mtu 1300")
    row.undo.callback(row.ip, 2, "link set far mtu 1500")
    row.undo.callback(row.ip, 0, "route flush cache")
    probe = f"ip{{{'flags=2' * (version == 4)}}} / udp / raw('{'x' * 1350}')"
    trace = row.trace("-p", probe, version=version, status=1)
    assert (trace["hops"][-1]["kind"], trace["hops"][-1]["mtu"]) == ("too big", 1300)
    assert trace["hops"][1]["quoted"] == "partial" and trace["findings"] == []


@both_versions
def test_silent_hops_widen_the_bounds(row, version):
    row.box(2, forward=CLAMP)
    row.nat(2)
    row.silence(2)
    row.silence(3)
    trace = row.trace(*HASTY, version=version)
    assert passed(trace) == [address(1, version), None, None, *whole_path(version)[3:]]
    assert found(trace) == {("changed", "tcp.mss", 1, 4), ("nat", "ip.src", 1, 4)}


@all_protocols
def test_a_reply_that_later_ones_overtake(row, probe):
    def slowly(packet):
        time.sleep(0.1)
        return short_quote(packet)

    row.quote_with(2, slowly)
    trace = row.trace(*probe, "--no-infer")
    assert (passed(trace), trace["findings"]) == (whole_path(), [])
    assert trace["hops"][1]["rtt_ms"] >= 100


@both_versions
def test_a_udp_server_that_answers(row, version):
    server = row.socket(SERVER, socket.AF_INET6, socket.SOCK_DGRAM)
    server.bind(("::", 80))
    row.serve(server, lambda: server.sendto(b"hello", server.recvfrom(99)[1]))
    trace = row.trace("-u", version=version)
    assert (passed(trace), trace["findings"]) == (whole_path(version), [])
    assert trace["hops"][-1]["answer"]["payload"] == b"hello".hex()


def test_a_silent_destination(row):
    row.box(SERVER, input="drop")
    text = row.text(*HASTY, "-m", 8, status=1)
    assert "  5  *  up to hop 8\n" in text and "The destination did not answer." in text


def test_a_lost_answer_does_not_lengthen_the_path(row):
    row.box(SERVER, input="numgen inc mod 1000 0 drop")
    assert passed(row.trace(*HASTY)) == whole_path()


@pytest.mark.parametrize("probe", [(), ("-u",)], ids=["tcp", "udp"])
def test_icmp_rate_limits(row, probe):
    """Each node has just spent its burst, and may send one error in 0.2 s."""
    row.box(2, forward=MARK)
    spender = row.socket(0, socket.AF_INET, socket.SOCK_DGRAM)

    def limit(milliseconds):
        for node in (*ROUTERS, SERVER):
            row.sysctl(node, "ipv4/icmp_ratelimit", milliseconds)
            row.sysctl(node, "ipv4/icmp_ratemask", 1 << 11 | 1 << 3)

    def spend():
        for ttl in (*ROUTERS, SERVER) * 8:
            spender.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, ttl)
            spender.sendto(b"", (address(SERVER), 9))

    # So slow that the limit bites however long flowtrace takes to start.
    limit(60_000)
    spend()
    hasty = row.trace(*probe, "--no-infer", "-q", 1, "-t", 0.02, "-m", 4, status=1)
    assert None in passed(hasty)
    limit(200)
    spend()
    trace = row.trace(*probe, "--no-infer", "-t", 0.25)
    assert passed(trace) == whole_path()
    assert found(trace) == {("changed", "ip.dscp", 2, 3)}


def test_the_papers_figure(row):
    """A box changes two fields. The next router's short quote shows only one of them."""
    row.box(1, forward=f"tcp flags syn tcp sequence set 7; {CLAMP}")
    row.quote_with(2, short_quote)
    trace = row.trace("-p", "IP/TCP/mss(9000)")
    assert [hop["quoted"] for hop in trace["hops"]] == ["full", "short", "full", "full", None]
    assert found(trace) == {("changed", "tcp.seq", 1, 2), ("changed", "tcp.mss", 1, 3)}


@all_protocols
def test_short_quotes_alone(row, probe):
    for node in ROUTERS:
        row.quote_with(node, short_quote)
    assert row.trace(*probe)["findings"] == []
    row.box(2, forward=CLAMP)
    row.nat(2)
    assert found(row.trace(*probe)) == {("nat", "ip.src", 2, 3)}
    if not probe:
        assert "No hop quoted the whole probe" in row.text()


@all_protocols
@pytest.mark.parametrize(("length", "kept"), [(32, 128), (0, 128), (32, 28)])
def test_an_extension_is_not_taken_for_the_quote(row, probe, length, kept):
    """RFC 4884 gives the quote's length. Older routers do not."""
    stack = bytes.fromhex("000c0101 003e8001 007d0101")
    extension = b"\x20\0" + checksum(b"\x20\0" + stack).to_bytes(2) + stack
    row.quote_with(2, lambda packet: expiry(packet[:kept].ljust(128, b"\0") + extension, length))
    trace = row.trace(*probe)
    assert (trace["hops"][1]["labels"], trace["findings"]) == ([1000, 2000], [])
    assert trace["hops"][1]["quoted"] == ("full" if kept == 128 else "short")
    long = row.trace("-p", f"udp / raw('{'x' * 200}')")
    assert (long["hops"][1]["labels"], long["findings"]) == ([1000, 2000], [])


def test_a_damaged_quote_is_not_believed(row):
    row.quote_with(2, lambda packet: expiry(packet)[:-1] + b"\x55")
    trace = row.trace()
    assert (trace["hops"][1]["quoted"], trace["findings"]) == ("damaged", [])
