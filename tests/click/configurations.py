"""Runs Click configurations on both engines, and finds Click's source for those who have it."""

import contextlib
import os
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import ARP, Ether

from clickc import running
from flowsig.pm.standalone.runner import HOST
from tests.pm.engines import both_of

NEAR, FAR = "02:00:00:00:00:01", "02:00:00:00:00:02"
ETHER = Ether(src=NEAR, dst=FAR)
MS, SECOND = 10**6, 10**9


def click_source():
    if "FLOWSIG_CLICK_SOURCE" not in os.environ:
        pytest.skip("FLOWSIG_CLICK_SOURCE does not name a copy of github.com/kohler/click")
    return Path(os.environ["FLOWSIG_CLICK_SOURCE"])


class Running:
    def __init__(self, module, box):
        self.module, self.box = module, box
        self._names = [each.nic for each in module.pm.ports]

    def push(self, frame, device=None):
        """What leaves at once, each as (device, frame)."""
        return self._named(self.box.push(bytes(frame), self._names.index(device) if device else 0))

    def wait(self, time):
        return self._named(self.box.advance(self.box.clock + time))

    def one(self, frame, device=None, to=None):
        ((left_by, found),) = self.push(frame, device)
        assert to in (None, left_by)
        return found

    def ways(self, frame, device=None):
        return [name for name, _ in self.push(frame, device)]

    def _named(self, outputs):
        return [
            ("host" if port == HOST else self._names[port], Ether(frame))
            for port, frame, _ in outputs
        ]


@contextlib.contextmanager
def click(text):
    module = running.module_of(text)
    with both_of(module) as box:
        yield Running(module, box)


def through(elements):
    return click(f"FromDevice(a) -> {elements} -> ToDevice(b)")


def udp(source="10.0.0.1", destination="10.0.1.1", sport=1000, dport=2000, data=b"hello", **ip):
    return ETHER / IP(src=source, dst=destination, **ip) / UDP(sport=sport, dport=dport) / data


def tcp(source="10.0.0.1", destination="10.0.1.1", sport=1000, dport=80, data=b"", **fields):
    return ETHER / IP(src=source, dst=destination) / TCP(sport=sport, dport=dport, **fields) / data


def echo(source="10.0.0.1", destination="10.0.1.1", **fields):
    return ETHER / IP(src=source, dst=destination) / ICMP(**fields) / b"ping"


def arp(operation, sender, target, hardware=NEAR):
    message = ARP(op=operation, psrc=sender, pdst=target, hwsrc=hardware, hwdst=FAR)
    return Ether(src=hardware, dst="ff:ff:ff:ff:ff:ff" if operation == 1 else FAR) / message


def ends(frame):
    return frame[IP].src, frame.sport, frame[IP].dst, frame.dport


def has_right_checksums(frame):
    again = Ether(bytes(frame))
    layer = again
    while layer:
        for name in {"chksum", "cksum"} & set(layer.fields):
            # Scapy cannot work out those of a quote.
            if "rror" not in type(layer).__name__:
                delattr(layer, name)
        layer = layer.payload
    return bytes(again) == bytes(frame)
