"""Each puts a middlebox on a testbed's platform for the length of a `with` block."""

import contextlib
import os
import socket
import struct
import subprocess
import tempfile
import time
from dataclasses import dataclass

from msgspec.structs import replace

from bench import common
from bench.boxes import by_hand, testbed
from bench.boxes.testbed import FOREIGN_MAC
from flowsig.bpf import generating
from flowsig.bpf.asm import R1, R2, Assembler, Helper
from flowsig.bpf.programs import Hook, Program
from flowsig.nslp.uni import ReadRequest, ShowRequest

_FLOWTABLE = "flowtable f { hook ingress priority 0; devices = { eth0, eth1 }; }"
_OFFLOADING = "chain o {\ntype filter hook forward priority 0\nmeta l4proto udp flow add @f\n}"
_CLICK_START = 60


@dataclass
class Running:
    to_mac: bytes
    hook: str
    read_counter: object = None


@contextlib.contextmanager
def bare(bed, hook):
    asm = Assembler()
    asm.constant(R1, bed.call(socket.if_nametoindex, "eth1"))
    asm.constant(R2, 0)
    asm.call(Helper.REDIRECT)
    asm.exit()
    with Program.load("bare", asm.assemble().instructions, kind=hook) as program:
        yield from _attached(bed, program, hook, FOREIGN_MAC)


@contextlib.contextmanager
def in_c(bed, case, hook):
    egress, macs = bed.call(socket.if_nametoindex, "eth1"), bed.ports[1].mac + FOREIGN_MAC
    with by_hand.loaded(case.c, hook, testbed.OWN_ADDRESS, egress, macs) as program:
        yield from _attached(bed, program, hook, bed.mac)


def _attached(bed, program, hook, to_mac):
    link = bed.call(generating.link, program, bed.call(socket.if_nametoindex, "eth0"), hook)
    try:
        yield Running(to_mac, "xdp" if hook is Hook.XDP else "tcx")
    finally:
        os.close(link)


@contextlib.contextmanager
def flowsig(bed, case):
    fpr = replace(testbed.route(case.pms, case.is_wire), sets=case.sets)

    def ask(request):
        reply = bed.lab.call("operator", bed.operator.client.send, request)
        assert reply.ok, reply
        return reply

    def read_counter(pm, name):
        text = ask(ReadRequest(service="bench", pm=pm, handler="counters")).text
        return int(dict(map(str.split, text.splitlines()))[name])

    bed.operator.send(common.setup(fpr))
    try:
        (share,) = ask(ShowRequest(service="bench")).services[0].shares
        yield Running(FOREIGN_MAC if case.is_wire else bed.mac, share.hook, read_counter)
    finally:
        bed.operator.send(common.deletion(fpr))


def _nft(bed, text, check=True):
    options = {"input": text + "\n", "text": True, "capture_output": True}
    done = bed.call(subprocess.run, ["nft", "-f", "-"], **options)
    if check and done.returncode:
        raise SystemExit(f"nft failed: {done.stderr[:1000]}")
    return not done.returncode


def _flush_conntrack():
    """Cases send the same flows, and conntrack translates none that it knows from another case."""
    netfilter, delete_connections, request_and_acknowledge = 12, 0x102, 5
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netfilter) as link:
        link.send(struct.pack("IHHII4x", 20, delete_connections, request_and_acknowledge, 0, 0))
        if error := -struct.unpack_from("i", link.recv(4096), 16)[0]:
            raise OSError(error, os.strerror(error))


def has_flowtable(bed):
    found = _nft(bed, f"table ip t {{\n{_FLOWTABLE}\n}}", check=False)
    _nft(bed, "flush ruleset")
    return found


@contextlib.contextmanager
def nftables(bed, case):
    text, with_flowtable = case.nft, has_flowtable(bed)
    for word, meaning in (
        ("FLOWTABLE", _FLOWTABLE),
        ("OFFLOADING", _OFFLOADING),
        ("OFFLOAD", "flow add @f"),
    ):
        text = text.replace(word, meaning if with_flowtable else "")
    bed.ip(*(f"route add {each}" for each in case.routes))
    _nft(bed, text)
    try:
        yield Running(bed.mac, "flowtable" if with_flowtable and text else "forward")
    finally:
        _nft(bed, "flush ruleset")
        bed.call(_flush_conntrack)
        bed.ip(*(f"route delete {each}" for each in case.routes))


@contextlib.contextmanager
def nftables_ingress(bed, case):
    _nft(bed, case.nft_ingress)
    try:
        yield Running(bed.mac, "ingress")
    finally:
        _nft(bed, "flush ruleset")


@contextlib.contextmanager
def click(bed, case, path):
    """The frames are for another MAC address, so that the kernel drops its own copy early."""
    encapsulation = f"EtherEncap(0x0800, 2:0:0:0:0:1, {bed.ports[1].mac.hex(':')})"
    steps = ["FromDevice(eth0, PROMISC true, BURST 32)"]
    if not case.is_wire:
        steps += ["Strip(14)", "CheckIPHeader", case.click, "DecIPTTL", encapsulation]
    steps += ["Queue(4096)", "ToDevice(eth1, BURST 32)"]
    with tempfile.TemporaryDirectory() as folder:
        ready = os.path.join(folder, "ready")
        with open(os.path.join(folder, "bench.click"), "w") as file:
            print(" -> ".join(steps), f';\nScript(print >{ready} "up");', file=file)
        # It outranks the generator, whose core it shares, and so loses nothing.
        command = ["chrt", "--fifo", "1", path, file.name]
        with bed.call(subprocess.Popen, command, stderr=subprocess.PIPE) as process:
            try:
                deadline = time.monotonic() + _CLICK_START
                while not os.path.exists(ready):
                    if process.poll() is not None or time.monotonic() > deadline:
                        process.kill()
                        raise SystemExit(f"Click did not start: {process.stderr.read()[:1000]}")
                    time.sleep(0.02)
                yield Running(FOREIGN_MAC, "packet socket")
            finally:
                process.kill()
