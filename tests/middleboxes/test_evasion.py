"""What a `drop` rule matches does not arrive, whatever else the sender puts on the wire.

The receiver is Linux's own TCP. The sender is a script, which repeats all that it has to say.
"""

import contextlib
import itertools
import socket
import threading

import pytest
from scapy.layers.inet import IP, TCP, fragment
from scapy.layers.l2 import Ether

from tests.flowstream.rig import Rig, address
from tests.middleboxes.frames import ports, tcp, udp, updated
from tests.pm.engines import both

IDS = ("IDS", 'drop a "SSH-2"')
GUARDS = [IDS, ("L7Classifier", "ssh drop"), ("SignatureMatcher", "drop any any ssh")]
_ports = itertools.count(2000)


@pytest.fixture(scope="module")
def standing():
    with Rig(1) as rig:
        yield rig


@pytest.fixture
def rig(standing):
    standing.tap = standing.client.tap("eth1")
    yield standing
    standing.clear()


class Talk:
    """A connection to a real socket, from an address that the client's kernel does not have."""

    def __init__(self, rig, buffer=None):
        self._rig, self._tap, self._port = rig, rig.tap, next(_ports)
        listener = rig.server.socket(kind=socket.SOCK_STREAM)
        if buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        listener.bind((rig.server_address(), self._port))
        listener.listen()
        self._ack, self.answers = 0, []
        self.send(at=-1, flags="S")
        while not self.hear():
            assert next(_ports) < 60_000, "the server does not answer"
            self.send(at=-1, flags="S")
        self._ack = self.answers[0].seq + 1
        self.send()
        self.receiver = rig.sockets.enter_context(listener.accept()[0])

    def segment(self, text=b"", at=0, flags="A", ip=None, ack=0, **fields):
        packet = IP(src=address(0, 9), dst=self._rig.server_address(), **ip or {})
        numbers = {"seq": (1000 + at) % 2**32, "ack": (self._ack + ack) % 2**32}
        return packet / TCP(sport=9, dport=self._port, flags=flags, **numbers, **fields) / text

    def send(self, *arguments, **fields):
        self.put(self.segment(*arguments, **fields))

    def put(self, *packets, times=1):
        self._tap.send(*[bytes(self._rig.forward_frame() / each) for each in packets] * times)

    def hear(self):
        heard = self._tap.heard(lambda frame: TCP in frame and frame[TCP].sport == self._port)
        self.answers += [each[TCP] for each in heard]
        return heard

    def received(self):
        self.receiver.settimeout(0.02)
        text = b""
        with contextlib.suppress(TimeoutError):
            while piece := self.receiver.recv(1 << 16):
                text += piece
        return text


def guard(rig, pm):
    rig.head.run(f"ip neighbour replace {address(0, 9)} lladdr 02:00:00:00:00:01 dev eth0")
    return rig.set_up([("pm", *pm)])


@pytest.mark.parametrize("pm", GUARDS, ids=lambda pm: pm[0])
def test_no_order_of_segments_hides_a_match(rig, pm):
    guard(rig, pm)
    for word in (b"SSH-2", b"SSX-2"):
        text = word + b".0-" + b"x" * 300
        spans = [(0, 2), (2, 200), (200, len(text))]
        for order in itertools.permutations(spans):
            talk = Talk(rig)
            segments = {span: talk.segment(text[slice(*span)], span[0]) for span in spans}
            talk.put(*map(segments.get, order), times=12)
            talk.put(*segments.values())
            assert talk.received() == (b"SS" if word == b"SSH-2" else text), order


def test_a_word_across_two_of_three_segments_that_come_last_first(rig):
    guard(rig, IDS)
    talk, text = Talk(rig), b"x" * 198 + b"SSH-2" + b"x" * 97
    for start in (200, 100, 0, 100, 200):
        talk.send(text[start : start + 100], start)
    assert talk.received() == text[:200]


def _in_fragments(talk):
    talk.put(*fragment(talk.segment(b"X" * 30, 2, chksum=1), 24))


DECOYS = {
    "checksum": lambda talk: talk.send(b"XXXXXX", 2, chksum=1),
    "ip-checksum": lambda talk: talk.send(b"XXXXXX", 2, ip={"chksum": 1}),
    "fragments": _in_fragments,
    "ahead": lambda talk: talk.send(b"X", 1 << 20),
    "far-ahead": lambda talk: talk.send(b"X", 1 << 30),
    "far-behind": lambda talk: talk.send(b"X", -(1 << 30)),
    "syn": lambda talk: talk.send(at=5000, flags="S"),
    "syn-and-data": lambda talk: [talk.send(at=1, flags="S"), talk.send(b"X" * 9, -1, "S")],
    "syn-ack": lambda talk: talk.send(at=1, flags="SA"),
    "reset": lambda talk: talk.send(b"XXXXXXX", 1, "R"),
    "no-ack": lambda talk: talk.send(b"XXXXXX", 2, "P"),
    "ack-ahead": lambda talk: talk.send(b"XXXXXX", 2, ack=1000),
    "ack-behind": lambda talk: talk.send(b"XXXXXX", 2, ack=-(1 << 29)),
}


@pytest.mark.parametrize("pm", GUARDS, ids=lambda pm: pm[0])
def test_no_segment_that_the_receiver_ignores_hides_a_match(rig, pm):
    guard(rig, pm)
    arrived = {}
    for name, decoy in DECOYS.items():
        for rest in (b"H-2.0-", b"X-2.0-"):
            talk = Talk(rig)
            talk.send(b"SS")
            decoy(talk)
            talk.send(rest, 2)
            arrived.setdefault(name, []).append(talk.received())
    assert arrived == {name: [b"SS", b"SSX-2.0-"] for name in DECOYS}


@pytest.mark.parametrize("decoy", [b"X", b"XXX"])
def test_nor_does_one_beyond_a_closed_window(rig, decoy):
    guard(rig, ("IDS", f"{IDS[1]}, DIRECTION forward"))
    talk, sent = Talk(rig, buffer=2000), 0
    for _ in range(100):
        last = talk.answers[-1]
        room = last.ack - 1000 + last.window - sent
        if not last.window:
            break
        if room > 0:
            talk.send((b"." * 1000 + b"SS")[-min(room, 1000) :], sent)
            sent += min(room, 1000)
        talk.hear()
    assert not last.window
    talk.send(decoy, sent)
    before = talk.received()
    talk.send(b"H-2", sent)
    assert len(before) == sent and before.endswith(b"SS") and talk.received() == b""


def test_a_checksum_that_looks_unfinished_is_no_excuse():
    with both("IDS", IDS[1]) as box:
        right = Ether(tcp(b"xx", 5))
        pseudo = (0xC612 + 0xC613 + 2 + 2 + socket.IPPROTO_TCP + 22) % 0xFFFF
        right[TCP].chksum = pseudo
        assert not box.push(bytes(right)) and box.counters["invalid"] == 1
        assert box.push(tcp(b"xxx", 5, source="fd00:18::2", destination="fd00:19::2"))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("cut", [100, 200])
def test_a_stream_that_was_joined_midway_is_searched_in_any_order(order, cut):
    text = b"x" * (cut - 2) + b"SSH-2" + b"x" * (297 - cut)
    with both("IDS", IDS[1]) as box:
        for at in order:
            box.push(tcp(text[100 * at :][:100], 100 * at + 1))
        assert box.counters["dropped"] == 1


def test_new_rules_free_no_blocked_stream_and_keep_the_others_in_order():
    with both("IDS", IDS[1]) as box:
        for port in (1, 2):
            box.push(tcp(seq=0, flags="S", ours=port))
            assert box.push(tcp(b"SS", 1, ours=port))
        assert not box.push(tcp(b"H-2", 3, ours=1))
        with updated(box, "add", 'drop b "other"') as later:
            assert not later.push(tcp(b"H-2", 3, ours=1))
            assert not later.push(tcp(b"er", 6, ours=2)) and later.push(tcp(b"oth", 3, ours=2))
            assert not later.push(tcp(b"er", 6, ours=2)) and later.counters["dropped"] == 1


def test_a_path_that_shows_one_direction_may_use_its_ports_again():
    with both("IDS", IDS[1]) as box:
        for first in (5000, 9000, 1 << 31):
            assert ports(box, tcp(seq=first, flags="S")) == ports(box, tcp(b"SS", first + 1)) == [1]
            box.push(tcp(seq=first + 2, flags="S"))
            assert not box.push(tcp(b"H-2", first + 3))
        assert ports(box, udp(b"SSH")) == [1]


@pytest.mark.parametrize(
    ("family", "offloads"),
    [
        (4, "on"),
        (6, "off"),
        pytest.param(4, "off", marks=pytest.mark.long),
        pytest.param(6, "on", marks=pytest.mark.long),
    ],
)
def test_honest_connections_carry_everything_both_ways(family, offloads):
    text = bytes(range(256)) * 8000
    with Rig(1) as rig:
        for node, nic in ((rig.client, "eth1"), (rig.server, "eth0")):
            node.run(f"ethtool -K {nic} tx {offloads}")
        generation = rig.set_up([(f"pm{at}", *pm) for at, pm in enumerate(GUARDS)])
        listener = rig.server.socket(family, socket.SOCK_STREAM)
        listener.bind((rig.server_address(family), 80))
        listener.listen()
        # The second connection has the ports of the first, which the server has closed.
        for _ in range(2):
            with rig.client.socket(family, socket.SOCK_STREAM) as client:
                client.settimeout(30)
                client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                client.bind((rig.client_address(family), 4000))
                client.connect(listener.getsockname()[:2])
                echo = threading.Thread(target=_echo, args=(listener.accept()[0], len(text)))
                sender = threading.Thread(target=client.sendall, args=(text,))
                echo.start()
                sender.start()
                with client.makefile("rb") as answers:
                    assert answers.read() == text
                echo.join()
                sender.join()
        assert rig.head.counters(generation)["pm0.dropped"] == 0


def _echo(connection, size):
    with connection:
        connection.settimeout(30)
        while size and (piece := connection.recv(1 << 16)):
            connection.sendall(piece)
            size -= len(piece)


def _flood(rig):
    """Many times as many flows as the PM's table holds, with the kernel's spare rows."""
    rig.head.run(f"ip neighbour replace {address(1, 99)} lladdr 02:00:00:00:09:09 dev eth1")
    frame = rig.forward_frame() / IP(src=address(0, 8), dst=address(1, 99)) / TCP() / b"x"
    syn = bytearray(bytes(frame))
    for port in range(1, 1500):
        # The two ports add up to the same, so the checksum stays right.
        syn[34:38] = (20 + port).to_bytes(2) + ((80 - port) % 0xFFFF).to_bytes(2)
        rig.tap.send(syn)


@pytest.mark.parametrize("pm", GUARDS, ids=lambda pm: pm[0])
def test_a_flood_hides_no_match_and_frees_no_stream(rig, pm):
    guard(rig, (pm[0], f"{pm[1]}, CAPACITY 64"))
    split, blocked, early, stray, honest = talks = [Talk(rig) for _ in range(5)]
    for talk in (split, blocked, stray, honest):
        talk.send(b"SS")
    blocked.send(b"H-2.0-", 2)
    early.send(b"H-2.0-", 2)
    _flood(rig)
    stray.send(at=5000, flags="S")
    stray.send(b"XXXXXX", 2, ack=1000)
    for talk in (split, blocked, early, stray):
        talk.send(b"H-2.0-", 2)
    honest.send(b"X-2.0-", 2)
    _flood(rig)
    early.send(b"SS")
    assert [each.received() for each in talks] == [b"SS"] * 4 + [b"SSX-2.0-"]


@pytest.mark.parametrize(
    "pm",
    [
        ("L7Classifier", "ssh, DEFAULT drop"),
        ("SignatureMatcher", "allow any any ssh, DEFAULT drop"),
    ],
    ids=lambda pm: pm[0],
)
def test_an_idle_connection_keeps_its_protocol_through_a_flood(rig, pm):
    guard(rig, (pm[0], f"{pm[1]}, CAPACITY 64, PACKETS 1"))
    talk = Talk(rig)
    talk.send(b"SSH-2.0-")
    _flood(rig)
    talk.send(b"more", 8)
    assert talk.received() == b"SSH-2.0-more"


def test_a_protocol_is_found_though_it_comes_a_byte_at_a_time(rig):
    guard(rig, ("SignatureMatcher", "drop any any bittorrent"))
    talk, text = Talk(rig), b"\x13BitTorrent protocol and more"
    talk.put(*(talk.segment(bytes([byte]), at) for at, byte in enumerate(text)))
    assert talk.received() == text[:19]
