"""The clickc command."""

import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from scapy.layers.inet import IP
from scapy.layers.l2 import CookedLinux, CookedLinuxV2
from scapy.utils import rdpcap, wrpcap

from clickc.main import main
from tests.click.configurations import tcp, udp

EXAMPLES = Path(__file__).parents[2] / "examples"
SPLIT = """define($ttl 5ms)
FromDevice(a) -> c :: Counter -> k :: IPClassifier(udp, -) -> Print(u, 4) -> ToDevice(b);
k [1] -> Queue -> DelayShaper($ttl) -> ToHost"""


@pytest.fixture
def clickc(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frames = [udp(), tcp()]
    frames[0].time, frames[1].time = 100, 101
    wrpcap("in.pcap", frames)

    def run(config, command, *arguments):
        Path("x.click").write_bytes(config if isinstance(config, bytes) else config.encode())
        return main([command, "x.click", *arguments]), *capsys.readouterr()

    return run


def read(name):
    return [(float(each.time), bytes(each)) for each in rdpcap(name)]


@pytest.mark.parametrize("engine", ["kernel", "interp"])
def test_run(clickc, engine):
    options = ["--in", "in.pcap", "--out", "out.pcap", "--engine", engine, "--handler", "c.count"]
    told = "u:   47 | 02000000\n2 in, 1 to b, 1 to host\n"
    assert clickc(SPLIT, "run", *options) == (0, "2\n", told)
    assert read("out.pcap") == [(100, bytes(udp())), (101.005, bytes(tcp()))]


def test_devices_have_files_of_their_own(clickc):
    options = ["--in=a=in.pcap", "--out=b=b.pcap", "--out=host=host.pcap", "-Dttl=2"]
    assert clickc(SPLIT, "run", *options)[0] == 0
    assert (read("b.pcap"), read("host.pcap")) == ([(100, bytes(udp()))], [(103, bytes(tcp()))])


@pytest.mark.parametrize("form", ["nsecpcap", "pcapng"])
@pytest.mark.parametrize("link", ["EN10MB", "LINUX_SLL", "LINUX_SLL2"])
def test_what_tcpdump_and_wireshark_save_is_read(clickc, link, form):
    source = bytes.fromhex(udp().src.replace(":", ""))
    header = {"EN10MB": None, "LINUX_SLL": CookedLinux, "LINUX_SLL2": CookedLinuxV2}[link]
    frame = header(src=source, pkttype=1, proto=0x0800) / udp()[IP] if header else udp()
    frame.time = Decimal("1700000000.123456789")
    wrpcap("first.pcap", [frame], nano=True)
    subprocess.run(["editcap", "-F", form, "first.pcap", "saved"], check=True)
    assert clickc(SPLIT, "run", "--in", "saved", "--out", "out.pcap")[0] == 0
    (found,) = rdpcap("out.pcap")
    assert (found.time, bytes(found)[6:]) == (frame.time, bytes(udp())[6:])
    assert found.dst == ("ff:ff:ff:ff:ff:ff" if header else udp().dst)
    Path("saved").write_bytes(Path("saved").read_bytes()[:-9])
    assert "damaged or cut short at packet 1" in clickc(SPLIT, "run", "--in", "saved")[2]


def test_bare_ip_packets_are_read(clickc):
    wrpcap("raw.pcap", [udp()[IP]])
    assert "1 to b" in clickc(SPLIT, "run", "--in", "raw.pcap")[2]


@pytest.mark.parametrize(
    ("arguments", "options", "count"), [("LIMIT 3", [], 3), ("", [], 1000), ("", ["--limit=2"], 2)]
)
def test_sources(clickc, arguments, options, count):
    config = f"RatedSource({arguments}) -> d :: Discard"
    assert clickc(config, "run", "--handler=d.count", *options)[:2] == (0, f"{count}\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(clickc, encoding):
    text = SPLIT.replace("\n", " // \u00e9\r\n").encode(encoding)
    assert clickc(text, "check") == (0, "x.click: 8 elements, 7 connections\n", "")


def test_graph(clickc):
    dot = clickc(SPLIT, "graph")[1]
    assert '"c" [label="c\\nCounter"];' in dot
    assert '"k" -> "Queue@6" [taillabel="1"];' in dot


def test_elements(capsys):
    assert main(["elements", "--json", "Strip"]) == 0
    assert json.loads(capsys.readouterr().out)["elements"][0]["positional"] == ["LENGTH"]
    assert main(["elements"]) == 0
    assert "\nTee                     Sends a copy" in capsys.readouterr().out
    assert main(["elements", "Strp"]) == 2
    assert "did you mean 'Strip'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("Idle\n -> Block(1) -> Idle", ["check"], "x.click:2:5: the element class 'Block' is not"),
        (SPLIT, ["run", "--in=none.pcap"], "clickc: none.pcap: No such file"),
        (SPLIT, ["run", "--in=x.click"], "clickc: x.click is not a pcap or pcapng file"),
        (SPLIT, ["run", "--in=cut.pcap"], "clickc: cut.pcap is damaged or cut short at packet 2"),
        (SPLIT, ["run", "--in=b=in.pcap"], "reads no device 'b'; it reads a"),
        (SPLIT, ["run", "--in=in.pcap", "--out=in.pcap"], "would be overwritten"),
        (SPLIT, ["run", "--handler=c.cuont"], "did you mean 'c.count'"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_bad_input(clickc, config, arguments, message):
    Path("cut.pcap").write_bytes(Path("in.pcap").read_bytes()[:-1])
    status, _, told = clickc(config, *arguments)
    assert status == 2 and message in told


def test_check_refuses_past_the_budgets(clickc, monkeypatch):
    monkeypatch.setattr("flowsig.compiler.ebpf.partition.MAX_PARTS", 1)
    status, _, told = clickc(f"FromDevice(a) {'-> DecIPTTL ' * 150} -> Discard", "check")
    assert status == 2 and "parts, and may have 1" in told


def test_the_command_checks_an_example():
    command = [Path(sys.executable).with_name("clickc"), "check", "-"]
    text = (EXAMPLES / "pms/gateway.click").read_text()
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    assert " elements, " in done.stdout
