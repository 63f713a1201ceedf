"""`sigmgr doctor`, with each thing that it checks really broken."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from flowsig.runtime import settings
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Role
from signald.sigmgr.doctor import firewall, local, mtu, neighbours
from signald.sigmgr.doctor.findings import HostFacts
from tests.lab import Lab

EXAMPLE = Path(__file__).parents[2] / "examples/three-platforms.toml"
EDGE, CORE, DC = "192.0.2.11", "192.0.2.12", "192.0.2.13"
CHECKS = {
    "kernel",
    "privileges",
    "ports",
    "certificates",
    "clock",
    "neighbours",
    "mtu",
    "firewall",
    "wireguard",
    "xdp",
}
# A seccomp filter under which bpf(2) is missing, as on a kernel that was built without it.
WITHOUT_BPF = """
import ctypes, os, struct, sys
number = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
steps = (0x20, 0, 0, 0, 0x15, 0, 1, number, 6, 0, 0, 0x50000 | 38, 6, 0, 0, 0x7FFF0000)
code = ctypes.create_string_buffer(struct.pack("HBBI" * 4, *steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="module")
def lab():
    with Lab(EXAMPLE) as made:
        made.exec("operator", "svcmgrd", "apply", EXAMPLE)
        yield made


def sh(lab, node, script):
    options = {"shell": True, "check": True, "capture_output": True, "text": True}
    return lab.call(node, subprocess.run, script, **options).stdout


def doctor(lab, node, *arguments, under=()):
    done = lab.exec(node, *under, "sigmgr", "doctor", "--json", *arguments, check=False)
    report = json.loads(done.stdout)
    assert (
        done.returncode == (not report["ok"]) and {f["check"] for f in report["findings"]} == CHECKS
    )
    assert all(f["remedy"] for f in report["findings"] if f["status"] in ("failed", "warning"))
    return "\n".join(f"{f['status']} {f['check']}: {f['text']}" for f in report["findings"])


def test_a_sound_platform_is_left_as_it_was(lab):
    look = f"ip -o link; ip rule; nft list ruleset; ls -R {lab.folder('core')}"
    before = sh(lab, "core", look)
    said = lab.exec("core", "sigmgr", "doctor").stdout
    assert sh(lab, "core", look) == before
    assert {line.split()[1] for line in said.splitlines() if line[:2] == "ok"} >= CHECKS - {"clock"}
    assert f"platform edge at {EDGE} answers, with a good certificate" in said
    assert "the way to 10.10.2.2 carries 1500 bytes" in said
    assert re.search("xdp +it would work on .*wan0.*, if named in xdp-nics", said)


def test_a_host_that_is_not_fit_to_start(lab, tmp_path):
    config = tmp_path / "sigmgr.conf"
    config.write_text(
        f"[change-nslp]\nplatform-id = new\n[signald]\nauthority = pki/authority.pem\n"
        f"service-api-addr = 192.0.2.99\nsigmgr-api-addr = {CORE}\n[flowstream]\nxdp-nics = eth9\n"
        "vxlan-port = 50002\n[sigmgr]\nrun-dir = run\nstate-dir = state\nuser = no-such-user\n"
    )
    under = ("setpriv", "--bounding-set=-net_raw", sys.executable, "-c", WITHOUT_BPF)
    said = doctor(lab, "core", "-c", config, f"dc@{DC}#9", under=under)
    for expected in (
        "refuses Flowsig's eBPF programs: bpf(",
        "failed privileges: this process lacks CAP_NET_RAW",
        "there is no user 'no-such-user'",
        "failed ports: 192.0.2.99 is not an address of this host",
        f"failed ports: another program has UDP port 50002 of {CORE}",
        "failed ports: UDP port 50002, for VXLAN, is taken",
        "names the NIC eth9, which is missing",
        "failed certificates: there is no",
        f"warning neighbours: platform dc at {DC} is there, but refuses TCP port 9",
    ):
        assert expected in said
    assert list(tmp_path.iterdir()) == [config]


def test_a_broken_network(lab):
    chain = "nft 'add table ip t; add chain ip t in { type filter hook input priority 0; }; "
    sh(lab, "dc", chain + "add rule ip t in udp dport 50002 drop'")
    sh(lab, "core", chain + "add rule ip t in ip saddr 10.10.1.1 udp dport 4789 drop'")
    try:
        said = doctor(lab, "core", f"other@{EDGE}", f"edge@{EDGE}#50001")
    finally:
        for node in ("dc", "core"):
            sh(lab, node, "nft flush ruleset")
    assert f"failed neighbours: platform dc at {DC} answers on TCP, but not on UDP" in said
    assert "its certificate is that of platform edge, not of a platform other" in said
    assert "of nft's chain ip t in drops UDP port 4789 from 10.10.1.1" in said


def test_a_link_that_loses_large_packets(lab, monkeypatch):
    monkeypatch.setattr(mtu, "_TIMEOUT", 0.05)
    sh(lab, "dc", "ip link set wan0 mtu 1300")
    try:
        found = lab.call("core", mtu.of_path, "10.10.2.1", "10.10.2.2")
        assert found.status == "failed"
        assert (
            1300 <= int(found.text.split("carries ")[1].split()[0]) <= 1304
        )  # room for a VLAN tag
        assert lab.call("dc", mtu.of_path, "10.10.2.2", "10.10.2.1").status == "warning"
    finally:
        sh(lab, "dc", "ip link set wan0 mtu 1500")
    assert lab.call("core", mtu.of_path, "", "::1").text.startswith("the way to ::1 carries 655")


def test_certificates_and_the_clock(lab, tmp_path, monkeypatch):
    (tmp_path / "conf").write_text(
        "[change-nslp]\nplatform-id = core\n[signald]\nauthority = authority.pem\n"
    )
    own = settings.read(tmp_path / "conf")
    authority = pki.Authority(lab.folder("operator") / "pki")

    def found(check, days=100, issuer=authority):
        issuer.issue(Role.PLATFORM, "core", tmp_path / "platform.pem", days)
        (finding,) = check(HostFacts(own, None, {}))
        return f"{finding.status}: {finding.text}"

    assert found(local.certificates).startswith("ok")
    assert found(local.certificates, days=3).startswith("warning")
    assert "has expired" in found(local.certificates, days=-1)
    assert not found(local.clock).startswith("failed")
    assert found(local.certificates, issuer=pki.Authority.create(tmp_path / "x")).startswith(
        "failed"
    )
    stranger = neighbours.tls.Credentials(own, platform=True)
    peer = neighbours.Platform("dc", DC, 50002)
    refused = lab.call("core", neighbours.reach, own, stranger, Role.PLATFORM, peer)
    assert "it refused our certificate" in refused.text
    # The machine's clock is not a test's to set, so the authority's runs a day ahead.
    monkeypatch.setattr(pki, "_BACKDATE", timedelta(days=-1))
    assert "this host's certificate was made after" in found(local.clock)


def nft(rules, policy="drop", more=""):
    chain = f"chain input {{ type filter hook input priority 0; policy {policy}; {rules}; }}"
    return "nft " + shlex.quote(f"table inet t {{ {more} {chain}; }}")


@pytest.mark.parametrize(
    "script",
    [
        nft("iif lo accept; ct state established,related accept"),
        nft("ct state vmap { established : accept }; udp dport { 1, 7000-7010 } accept"),
        nft("tcp dport 7001 accept; ip6 saddr ::/0 accept"),
        nft("ip saddr 192.0.2.0/24 jump c", more="chain c { udp dport 7001 accept; };"),
        nft("goto c; accept", more="chain c { udp dport != 7001 accept; };"),
        nft("udp dport @s drop", "accept", "set s { type inet_service; elements = { 7001 }; };"),
        nft('iifname "wan*" drop; meta l4proto tcp reject', "accept"),
        "iptables-nft -A INPUT -p udp -m multiport --dports 5,7000:7005 -j REJECT",
        "iptables-nft -P INPUT DROP; iptables-nft -A INPUT -m conntrack --ctstate NEW -j ACCEPT",
        "iptables-nft -N c; iptables-nft -A INPUT -j c; iptables-nft -A c ! -s 10.0.0.0/8 -j DROP",
    ],
)
def test_the_firewall_is_read_as_the_kernel_reads_it(lab, script):
    def arrives():
        with (
            lab.socket("dc", kind=socket.SOCK_DGRAM, timeout=0.1) as listener,
            lab.socket("core", kind=socket.SOCK_DGRAM) as sender,
            contextlib.suppress(TimeoutError),
        ):
            listener.bind((DC, 7001))
            sender.sendto(b"x", (DC, 7001))
            return listener.recv(1) == b"x"
        return False

    sh(lab, "dc", script)
    try:
        packet = firewall.Packet("udp", 7001, 4, DC, CORE, "ctl0")
        found = firewall.judge(lab.call("dc", firewall.read_rules), packet)
        assert (found.status if found else "ok") == ("ok" if arrives() else "failed")
        if found:
            sh(lab, "dc", found.remedy)
            assert arrives()
    finally:
        sh(lab, "dc", "nft flush ruleset")
