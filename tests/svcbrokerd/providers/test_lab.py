"""Runs the demo, which checks itself, and reads all that crosses between its providers."""

import base64
import importlib
import re
import socket
from ipaddress import ip_address
from itertools import permutations
from pathlib import Path

import pytest

from tests.end_to_end.probes import EXAMPLES
from tests.lab import _call
from tests.svcbrokerd.providers.rig import leaves, traced

_SO_RCVBUFFORCE, _EVERY_PROTOCOL = 33, 3


def tap(namespace):
    kind = socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL)
    made = _call(namespace, socket.socket, *kind)
    made.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 25)
    made.setblocking(False)
    return made


def frames(tapped):
    with tapped:
        try:
            while True:
                yield tapped.recv(1 << 17)
        except BlockingIOError:
            return


@pytest.mark.long
def test_the_demo_shows_no_provider_the_inside_of_another(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    demo = importlib.import_module("demo_providers")
    assert len(demo.REQUEST) <= 5
    # In the clear, the borders show all that the other provider can see.
    clear = (f"{a}-broker:peer {b}.encrypt=no" for a, b in permutations(demo.PLATFORMS, 2))
    with demo.lab("svcbrokerd.inter-as-trace=true", *clear):
        nodes = demo.nodes()
        between = ("exchange", "router1", "router2", "router3")
        taps = {name: tap(nodes[name]["namespace"]) for name in between}
        demo.show_all()
        seen = {name: list(frames(each)) for name, each in taps.items()}
        folders = (Path(nodes[f"{each}-broker"]["folder"]) for each in demo.PLATFORMS)
        log = "".join((each / "log/svcbrokerd.log").read_text() for each in folders)

    messages = [body for _, body in traced(log)]
    kinds = "locate reach ask bids compare shares reserve reserved build confirm release done"
    assert {each["op"] for each in messages} >= set(kinds.split())
    assert {each["entry"]["secret"] for each in messages if each["op"] == "build"} == {"hidden"}
    platforms = [name for each in demo.PLATFORMS.values() for name in each]
    figures = [demo.CAPACITY, *demo.LOADS.values()]
    for own in demo.PLATFORMS.values():
        loads = [demo.LOADS.get(each, 0) for each in own]
        figures += [sum(loads), sum(loads) / 3 / demo.CAPACITY]
    for message in messages:
        if message["op"] == "shares":
            data = base64.b64decode(message.pop("shares"))
            assert all(any(data[at + 3 : at + 8]) for at in range(0, len(data), 8))
        for leaf in leaves(message):
            if isinstance(leaf, str):
                assert not re.search(rf"\b(10(\.\d+){{3}}|{'|'.join(platforms)}|net\d)\b", leaf)
            elif leaf:
                assert all(abs(leaf / each - 1) > 0.01 for each in figures if each), message

    inner = {
        ip_address(address).packed
        for node in nodes.values()
        for nic in node["nics"].values()
        for address in nic["addresses"]
        if address.startswith("10.")
    }
    for router in between[1:]:
        assert any(b"last from" in frame for frame in seen[router])
        assert not [frame for frame in seen[router] for each in inner if each in frame]
    assert sum(map(len, seen["exchange"])) > sum(map(len, map(str, messages)))
    for frame in seen["exchange"]:
        # Beyond the headers it is ciphertext, in which any four bytes may turn up.
        assert not any(each in frame[:34] for each in inner) and b'"version"' not in frame
