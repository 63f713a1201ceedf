"""flowbench against real devices: a namespace that forwards, or drops by a rule."""

import json
import os
import socket
import subprocess
from ipaddress import IPv4Network
from itertools import pairwise

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from flowbench import method, programs
from flowbench import tester as testing
from flowbench.main import main
from flowbench.ports import Port
from flowbench.traffic import Traffic
from flowlab import kernel
from flowsig.bpf.maps import Map, MapSpec, MapType
from flowsig.bpf.programs import Hook
from tests.end_to_end.probes import eventually

OURS, DEVICE = (f"flowbench{os.getpid()}-{name}" for name in ("tester", "device"))
SEND, RECEIVE = f"{OURS}/send", f"{OURS}/receive"
MIXED = Traffic(101, 70, IPv4Network("198.18.0.0/29"), IPv4Network("198.19.0.0/30"))


def nft(text):
    with kernel.inside(DEVICE):
        subprocess.run(["nft", "-f", "-"], input=f"flush ruleset\n{text}\n", text=True, check=True)


@pytest.fixture(scope="module")
def cables():
    kernel.ip(f"netns add {each}" for each in (OURS, DEVICE))
    try:
        with kernel.inside(OURS):
            for ours, theirs in (("send", "left"), ("receive", "right")):
                kernel.ip([f"link add name {ours} up type veth peer name {theirs} netns {DEVICE}"])
        with kernel.inside(DEVICE):
            kernel.ip(f"link set dev {each} up" for each in ("left", "right"))

        def is_up():
            shown = subprocess.check_output(["ip", "-n", OURS, "link"], text=True)
            return shown.count("state UP") == 2

        eventually(is_up)
        yield
    finally:
        kernel.delete_namespaces([OURS, DEVICE])


@pytest.fixture
def device(cables):
    def make(rule=""):
        hook = "type filter hook ingress device left priority 0"
        nft(f"table netdev t {{\nchain c {{\n{hook}\n{rule}\nfwd to right\n}}\n}}")

    make()
    return make


def sound(frame):
    fresh = Ether(frame)
    del fresh[IP].chksum, fresh[UDP].chksum
    return bytes(fresh) == frame


def flow_of(frame):
    return frame[26:38]


@pytest.mark.parametrize("rate", [None, 20_000], ids=["at once", "paced"])
def test_every_flow_is_sent_with_sound_checksums(device, rate):
    with kernel.inside(DEVICE):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    with tap, testing.Tester(Port(SEND), Port(RECEIVE)) as tester:
        tap.bind(("left", 3))
        tap.settimeout(10)
        trial = tester.trial(MIXED, 75, rate)
        frames = []
        while len(frames) < 75:
            frames += [each for each in [tap.recv(200)] if each[12:14] == b"\x08\x00"]
    assert (trial.sent, trial.received) == (75, 75)
    assert all(len(each) == 97 and sound(each) for each in frames)
    assert {flow_of(each) for each in frames} == {flow_of(MIXED.frame(n)) for n in range(70)}
    assert len({flow_of(each) for each in frames}) == 70 and sound(MIXED.frame(69))
    if rate:
        assert trial.rate <= rate * 1.01
        assert 0 < trial.delays["min"] <= trial.delays["p50"] <= trial.delays["max"]


def test_the_xdp_program_makes_the_same_frames():
    """In ordinary test runs: a kernel may refuse live ones."""
    state = Map.create(MapSpec("state", MapType.ARRAY, 4, programs.SENDER.size, 1))
    with programs.sender(Hook.XDP, state, 1, MIXED, 0, 8, None) as program:
        made = [program.run(bytes(97)) for _ in range(9)]
    state.close()
    redirect, drop = 4, 1
    assert made == [*((redirect, MIXED.frame(n)) for n in range(8)), (drop, bytes(97))]


@pytest.mark.parametrize("hook", Hook)
def test_loss_is_counted(device, hook):
    device("ip saddr 198.18.0.1 drop")
    with testing.Tester(Port(SEND), Port(RECEIVE), hook) as tester:
        trial = tester.trial(MIXED._replace(flows=6), 60)
    assert (trial.sent, trial.received, trial.unsent) == (60, 50, 0)


def test_delays_keep_their_precision():
    delays = [programs.delay_of(bucket) for bucket in range(896)]
    assert delays[:64] == list(range(64)) and 2**31 < delays[-1] < 2**32
    assert all(1 < b / a < 1.04 for a, b in pairwise(delays[64:]))


class Bottleneck:
    """A model of a device and a generator, as no real one has an exact limit."""

    def __init__(self, device_pps, generator_pps=1_000_000, in_driver=False):
        self.limits, self.in_driver = (device_pps, generator_pps), in_driver

    def trial(self, traffic, count, rate=None):
        rate = min(rate or self.limits[1], self.limits[1])
        received = min(count, int(count * self.limits[0] / rate))
        unsent = (count - received) * self.in_driver
        return testing.Trial(count, received, unsent, count / rate, {})


@pytest.mark.parametrize(
    ("model", "rate", "limit"),
    [
        (Bottleneck(700_000), 700_000, "device"),
        (Bottleneck(3000), 3000, "device"),
        (Bottleneck(2_000_000), 1_000_000, "generator"),
        (Bottleneck(300_000, in_driver=True), 300_000, "generator"),
    ],
)
def test_the_search_finds_the_limit_and_says_whose_it_is(model, rate, limit):
    plan, done = method.Plan(rates=[method.Rate(0.5, True), method.Rate(5_000_000)]), []
    found = method.measure(model, Traffic(), plan, done.append)
    assert 0.97 * rate <= found["loss_free_pps"] <= rate
    assert found["limit"] == limit
    assert [each["generator_kept_up"] for each in found["loads"]] == [True, False]
    assert sum(done) == plan.trials


def test_a_run_gives_json_and_a_plot(device, capsys, tmp_path):
    device("meta length > 500 numgen inc mod 2 0 drop")
    plot = tmp_path / "plot.svg"
    options = ["--sizes=64,1000", "--flows=3", "--seconds=0.02", "--steps=1", "--rates=1k"]
    options.append("--generator=tc")
    assert main(["run", SEND, RECEIVE, *options, "--json", f"--plot={plot}"]) == 0
    small, large = json.loads(capsys.readouterr().out)["results"]
    assert small["loss_free_pps"] > 0 and small["loads"][0]["latency_us"]["p50"] > 0
    assert (large["limit"], large["loads"][0]["loss"]) == ("device", 0.5)
    assert "Loss-free rate" in plot.read_text()
    assert main(["run", SEND, RECEIVE, *options, "--sizes=64"]) == 0
    assert "0.000%" in capsys.readouterr().out


def test_a_dead_device_is_named(device, capsys):
    device("drop")
    assert main(["run", SEND, RECEIVE, "--generator=tc"]) == 1
    assert f"nothing gets from {SEND} to {RECEIVE}" in capsys.readouterr().err


def test_cycles(capsys):
    options = ["--sizes=64", "--rounds=100", "--json"]
    assert main(["cycles", "Firewall", "--config", "udp port 9", *options]) == 0
    run = json.loads(capsys.readouterr().out)
    assert run["clock_ghz"] > 0 and run["results"][0]["passed"] is False


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", f"{OURS}/none", RECEIVE], "no interface"),
        (["run", f"{OURS}-none/send", RECEIVE], "no network namespace"),
        (["run", f"{OURS}/lo", RECEIVE], "is down"),
        (["run", SEND, RECEIVE, "--sizes=9000"], "at most 1518 bytes"),
        (["run", SEND, RECEIVE, "--sources=198.18.0.1", "--flows=1m"], "room for 64512 flows"),
        (["run", SEND, RECEIVE, "--plot=x.doc"], ".png"),
        (["cycles", "Firewal"], "Firewall"),
        (["cycles", "NAT"], "needs an ADDRESS"),
    ],
)
def test_bad_input(cables, capsys, words, cause):
    assert main(words) == 2
    assert cause in capsys.readouterr().err
