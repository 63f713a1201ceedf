"""The configurations in Click's conf/, unchanged, do what their comments say."""

import subprocess

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPerror, IPOption_RR, defragment
from scapy.layers.l2 import ARP

from clickc import running
from tests.click.configurations import (
    ETHER,
    MS,
    NEAR,
    SECOND,
    arp,
    click,
    click_source,
    echo,
    ends,
    has_right_checksums,
    tcp,
    udp,
)

OUTSIDE = "198.51.100.9"


def conf(name):
    return click((click_source() / f"conf/{name}.click").read_text())


def test_the_router_that_make_ip_conf_prints():
    script = click_source() / "conf/make-ip-conf.pl"
    text = subprocess.run(["perl", script], capture_output=True, text=True, check=True).stdout
    near, far, gateway = "18.26.4.10", "1.0.0.2", "02:00:00:00:00:99"
    with click(text) as router:
        reply = router.one(arp(1, near, "18.26.4.92"), "eth0", to="eth0")
        assert (reply.op, reply.hwsrc, reply.pdst) == (2, "00:00:c0:3b:71:ef", near)

        assert router.one(udp(near, far), "eth0", to="eth1")[ARP].pdst == far
        assert router.ways(arp(2, far, "1.0.0.1", gateway), "eth1") == ["host"]
        ((device, sent),) = router.wait(10 * MS)
        assert (device, sent.dst, sent.src, sent.ttl) == ("eth1", gateway, "00:00:c0:ca:68:ef", 63)
        assert has_right_checksums(sent)
        assert router.one(udp(far, OUTSIDE), "eth1", to="eth0")[ARP].pdst == "18.26.4.1"
        assert router.ways(udp(near, "18.26.4.92"), "eth0") == ["host"]
        assert router.push(udp(near, far, chksum=1), "eth0") == []
        assert router.push(udp("18.26.4.255", far), "eth0") == []

        for each in (near, "18.26.4.11"):
            router.push(arp(2, each, "18.26.4.92"), "eth0")
        large = bytes(range(250)) * 8
        for packet, error in (
            (udp(near, far, ttl=1), (11, 0)),
            (udp(near, far, data=large, flags="DF"), (3, 4)),
            (udp(near, far, options=[IPOption_RR(pointer=2)]), (12, 0)),
        ):
            answer = router.one(packet, "eth0", to="eth0")
            assert (answer[ICMP].type, answer[ICMP].code) == error
            assert (answer[IP].src, answer[IP].dst, answer[IPerror].dst) == (
                "18.26.4.92",
                near,
                far,
            )
            assert has_right_checksums(answer)
        (_, sent), (_, redirect) = router.push(udp(near, "18.26.4.11"), "eth0")
        assert (sent[IP].dst, redirect[ICMP].type, redirect[ICMP].gw) == (
            "18.26.4.11",
            5,
            "18.26.4.11",
        )
        pieces = [each[IP] for _, each in router.push(udp(near, far, data=large), "eth0")]
        assert [len(each) for each in pieces] == [1500, 548]
        assert bytes(defragment(pieces)[0][UDP].payload) == large
        recording = udp(near, far, options=[IPOption_RR(routers=["0.0.0.0"])])
        assert router.one(recording, "eth0")[IP].options[0].routers == ["1.0.0.1"]


def test_fake_iprouter():
    with conf("fake-iprouter") as router:
        list(running.run(router.module, router.box, running.made(router.module, 0, 20), print))
        counts = {
            name: router.box.read(f"{router.module.router.elements[name].targets[0][0].name}.count")
            for name in ("out0", "out1")
        }
        assert counts == {"out0": "20", "out1": "0"}


def test_mazu_nat():
    inside, own, server = "10.0.0.5", "209.6.198.213", "10.0.0.10"
    with conf("mazu-nat") as nat:
        assert nat.one(arp(1, inside, "10.0.0.1"), "intern", "intern").hwsrc == "00:50:ba:85:84:a9"
        for each in (inside, server):
            assert nat.ways(arp(2, each, "10.0.0.1"), "intern") == ["host"]
        for packet in (tcp, udp):
            sent = nat.one(packet(inside, OUTSIDE, 1000, 99), "intern", to="extern")
            assert (sent[IP].src, sent.dst) == (own, "02:00:0a:11:22:1f")
            assert sent.sport >= 50000
            back = nat.one(packet(OUTSIDE, own, 99, sent.sport), "extern", to="intern")
            assert (ends(back), back.dst) == ((OUTSIDE, 99, inside, 1000), NEAR)
            assert has_right_checksums(sent)
            assert has_right_checksums(back)
        for port in (22, 80, 443):
            sent = nat.one(tcp(OUTSIDE, own, 1000, port), "extern", to="intern")
            assert (sent[IP].src, sent[IP].dst, sent.dport) == ("10.0.0.1", server, port)
            back = nat.one(tcp(server, "10.0.0.1", port, sent.sport), "intern", to="extern")
            assert ends(back) == (own, port, OUTSIDE, 1000)
        assert nat.ways(tcp(OUTSIDE, own, 1000, 25), "extern") == ["host"]
        assert nat.push(echo(inside, OUTSIDE), "intern") == []
        assert len(nat.box.captured) > 20

        control = nat.one(tcp(inside, OUTSIDE, 2000, 21, seq=99), "intern")
        command = b"PORT 10,0,0,5,7,209\r\n"
        sent = nat.one(tcp(inside, OUTSIDE, 2000, 21, command, seq=100), "intern")
        *address, high, low = map(int, sent.load.removeprefix(b"PORT ").split(b","))
        assert address == [209, 6, 198, 213]
        assert has_right_checksums(sent)
        data = nat.one(tcp(OUTSIDE, own, 20, high * 256 + low), "extern", to="intern")
        assert ends(data) == (OUTSIDE, 20, inside, 2001)
        answer = tcp(OUTSIDE, own, 21, control.sport, ack=100 + len(sent.load))
        assert nat.one(answer, "extern")[TCP].ack == 100 + len(command)


def test_thomer_nat():
    inside, own = "192.168.1.7", "66.58.65.90"
    with conf("thomer-nat") as nat:
        nat.push(arp(2, inside, "192.168.1.1"))
        sent = nat.one(udp(inside, OUTSIDE), to="eth0")
        assert (sent[IP].src, sent.dst) == (own, "00:20:6f:14:54:c2")
        assert ends(nat.one(udp(OUTSIDE, own, 2000, sent.sport))) == (OUTSIDE, 2000, inside, 1000)
        error = nat.one(
            ETHER / IP(src="203.0.113.1", dst=own) / ICMP(type=11) / sent[IP], to="eth0"
        )
        assert bytes(error[ICMP].payload) == bytes(udp(inside, OUTSIDE)[IP])
        assert error[IP].dst == inside
        assert has_right_checksums(error)
        request = nat.one(echo(inside, OUTSIDE, id=77))
        reply = nat.one(echo(OUTSIDE, own, type=0, id=request[ICMP].id))
        assert (request[IP].src, reply[IP].dst, reply[ICMP].id) == (own, inside, 77)
        for port, ways in ((22, ["host"]), (23, []), (5000, ["host"])):
            assert nat.ways(tcp(OUTSIDE, own, 1000, port)) == ways


def test_sampler():
    with conf("sampler") as sampler:
        # It passes all. As Click's RatedSplitter works today, it samples what exceeds the rate.
        assert [sampler.ways(udp(), "eth2") for _ in range(410)] == [["eth1"]] * 410
        assert len(sampler.box.captured) == 10
        assert sampler.ways(udp(), "eth1") == ["eth2"]


def test_udpcount():
    with conf("udpcount") as counter:
        assert [counter.ways(udp(dport=each)) for each in (1234, 1234, 9)] == [[], [], ["host"]]
        assert counter.box.read("ctr.count") == "2"
        assert counter.one(arp(1, "1.0.0.2", "1.0.0.1")).hwsrc == "00:00:c0:8a:67:ef"


def test_dnsproxy():
    with conf("dnsproxy") as proxy:
        query = proxy.one(udp("1.0.0.1", "1.0.0.2", 4000, 53), to="tun0")
        assert ends(query) == ("1.1.1.1", 4000, "1.0.0.1", 53)
        answer = proxy.one(udp("1.0.0.1", "1.1.1.1", 53, 4000), to="tun0")
        assert ends(answer) == ("1.0.0.2", 53, "1.0.0.1", 4000)
        assert has_right_checksums(answer)


@pytest.mark.parametrize(("into", "out"), [("eth1", "eth2"), ("eth2", "eth1")])
def test_delay(into, out):
    frame = udp(data=bytes(1024 - 42))
    with conf("delay") as link:
        assert [link.push(frame, into) for _ in range(12)] == [[]] * 12
        outputs = link.box.advance(20 * SECOND)
        assert [each.time for each in outputs] == [
            10 * SECOND + at * SECOND // 128 for at in range(9)
        ]
        assert {link.module.pm.ports[each.port].nic for each in outputs} == {out}


def test_localdelay():
    with conf("localdelay") as link:
        assert link.one(arp(1, "198.18.2.50", "198.18.2.51"), "fake0", "host").op == 2
        assert link.push(arp(2, "198.18.2.51", "198.18.2.50"), "eth1") == []
        link.wait(SECOND)
        for into, out in (("fake0", "eth1"), ("eth1", "host")):
            assert link.push(udp("198.18.2.50", "198.18.2.51"), into) + link.wait(40 * MS) == []
            ((device, frame),) = link.wait(MS)
            assert (device, frame[UDP].load) == (out, b"hello")
