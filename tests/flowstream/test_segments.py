"""A Click element does to a joined (GSO) packet what it does to its segments, sent one by one."""

import socket
import threading

import pytest
from scapy.layers.inet import IP

from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from tests.flowstream.rig import Rig, wait_until
from tests.pm.engines import pm_of

_UDP_SEGMENT = 103
SEGMENTS = [bytes([number]) * size for number, size in enumerate([1000] * 5 + [300])]
BARE = "Strip(14) -> CheckIPHeader -> {} -> EtherEncap(0x0800, 2:0:0:0:0:1, 2:0:0:0:1:2)"
SORTED = "e :: {}; e [1] -> Discard; e"
ELEMENTS = {
    "Counter": 6,
    "Truncate(1042)": 6,
    "Truncate(500) -> Pad(1042)": 6,
    "Pad(600)": 6,
    "CheckLength(1042)": 6,
    "CheckLength(500)": 1,
    "StoreData(50, abc)": 6,
    "Classifier(42/02)": 1,
    "Classifier(16/0404)": 5,
    "IPFilter(allow ip len < 500)": 1,
    "IPFilter(deny udp[8] == 3, allow all)": 5,
    SORTED.format("RoundRobinSwitch"): 3,
    SORTED.format("HashSwitch(42, 1)"): 3,
    "RatedSplitter(1, BURST_SIZE 4)": 4,
    "BandwidthRatedSplitter(10Bps, BURST_BYTES 2500)": 3,
    "Queue -> Shaper(200) -> Unqueue": 6,
    "Queue(3) -> DelayUnqueue(0.3)": 4,
    BARE.format("IPFragmenter(600, HONOR_DF false)"): 11,
    BARE.format("UDPIPEncap(10.0.0.1, 1, 10.1.0.2, 2, CHECKSUM false)"): 6,
    BARE.format("IPEncap(4, 10.0.0.1, 10.1.0.2) -> StripIPHeader -> MarkIPHeader"): 6,
}
"""Each with the number of frames that it lets through."""


@pytest.fixture(scope="module")
def standing():
    with Rig(1, wire_nics=("eth0", "eth1")) as rig:
        # So the server's tap sees segments, whatever the platform sends.
        rig.head.run("ethtool -K eth1 tx off")
        rig.client.run("ip neighbour add 10.0.0.2 lladdr 02:00:00:00:00:02 dev eth1")
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


def set_up(rig, elements, **options):
    config = (
        f"FromDevice(pm-ingress) -> seen :: Counter -> {elements}"
        " -> left :: Counter -> ToDevice(pm-egress)"
    )
    return rig.set_up([("pm", "Click", config)], **options)


def read(rig, generation, handler):
    request = api.ReadHandler(generation.key, generation.stamp, "pm", handler)
    return int(rig.head.do(request).text)


def _run(rig, elements, joined, expected):
    """The length and the end of each frame that arrives, and the counts on either side."""
    generation = set_up(rig, elements, wire=True, only="udp")
    tap, client = rig.server.tap("eth0"), rig.client.socket()
    client.connect((rig.server_address(), 7))
    if joined:
        client.setsockopt(socket.SOL_UDP, _UDP_SEGMENT, 1000)
    for each in [b"".join(SEGMENTS)] if joined else SEGMENTS:
        client.send(each)
    frames = []

    def has_all():
        frames.extend(tap.heard(lambda frame: IP in frame))
        return len(frames) >= max(read(rig, generation, "left.count"), expected)

    wait_until(has_all, 20)
    names = (f"{each}.{what}" for each in ("seen", "left") for what in ("count", "byte_count"))
    counts = [read(rig, generation, name) for name in names]
    rig.clear()
    return sorted((len(each.original), each.original[-5:]) for each in frames), counts


@pytest.mark.parametrize(
    "elements",
    [
        "c :: Classifier(12/0800, 12/0806 20/0001); c [1] -> Discard; c",
        "Strip(14) -> CheckIPHeader -> IPFilter(allow tcp opt syn, allow port 9) -> Unstrip(14)",
    ],
)
def test_what_all_segments_share_takes_no_worker(elements):
    config = f"FromDevice(eth0) -> {elements} -> ToDevice(eth1)"
    assert not catalogue.configure(pm_of("Click", config)).uses_worker


@pytest.mark.parametrize(("elements", "arriving"), ELEMENTS.items())
def test_an_element_sees_segments(rig, elements, arriving):
    apart, together = (_run(rig, elements, joined, arriving) for joined in (False, True))
    assert together == apart and len(apart[0]) == arriving


@pytest.mark.parametrize(
    "elements", ["Truncate(1514)", "CheckLength(1514)", "RandomSample(0.9999)"]
)
def test_bulk_tcp_crosses(rig, elements):
    set_up(rig, elements)
    text = bytes(range(256)) * 4000
    listener, client = (each.socket(kind=socket.SOCK_STREAM) for each in (rig.server, rig.client))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((rig.server_address(), 80))
    listener.listen()
    client.connect(listener.getsockname())
    client.settimeout(20)
    sender = threading.Thread(target=client.sendall, args=(text,))
    sender.start()
    with listener.accept()[0] as server, server.makefile("rb") as stream:
        server.settimeout(20)
        assert stream.read(len(text)) == text
    sender.join()
