"""Sends generated and mutated messages to the daemons of a Domain, by every way in.

The platform `spare` is the sender on the Internal-NNI: its transportd runs, and this takes the
place of its signald. Each batch waits for an answer, so the sender never runs ahead of the daemons.
"""

import contextlib
import socket
import ssl
import struct
import time
from collections import Counter
from random import Random

from msgspec.structs import replace

from flowsig.gist import api, events
from flowsig.gist import messages as gist
from flowsig.gist.association import Certificate
from flowsig.gist.config import Config
from flowsig.gist.node import GistNode
from flowsig.nslp import messages, nni, uni
from flowsig.nslp.model import Generation, ServiceKey, Standby
from flowsig.runtime import ipc, settings
from flowsig.runtime.security import tls
from tests.end_to_end.domain import (
    LONG,
    PLATFORMS,
    UNI_PORT,
    deletion,
    notify,
    route,
    setup,
    tenant_options,
)
from tests.end_to_end.mutation import changed, garbled
from tests.end_to_end.probes import eventually
from tests.gist.test_messages import LITERALS

TENANT = "fuzzer"
OPTIONS = (
    *tenant_options(TENANT, prefixes="198.18.1.128/25", max_services=20, request_rate=1_000_000),
    "--set=signald.admin-heads=edge",
)
TARGETS = ("edge", "core", "dc")
SENDER = PLATFORMS["spare"]
BATCH = 100
PER_CONNECTION = 4
BATCHES_PER_ROUND = 50
"""Then all is deleted: with the quota used up, no message would get beyond that check."""
WAYS = 4 * ("Service-UNI",) + 3 * ("Internal-NNI",) + 2 * ("GIST datagrams",) + ("GIST streams",)
MAX_TIMEOUT_MS = 300
_LAST_KEY = ServiceKey(SENDER.name, chr(0x10FFFF), "", "")
"""No record comes after it, so the answer stays short."""
_UNENCODABLE = (OverflowError, TypeError, ValueError, struct.error, OSError)


class Fuzzer:
    def __init__(self, lab, seed):
        self._lab, self._random = lab, Random(seed)
        self.sent = dict.fromkeys(WAYS, 0)
        self.outcomes = Counter()
        self._batches = self._stamp = 0
        self._requests = [each for number in (128, 129, 130) for each in _requests(number)]
        self._routes = [route(140, names=("spare", *rest)) for rest in (["core", "dc"], ["dc"])]
        self._gist = [message for _, message in LITERALS]

    def __enter__(self):
        lab = self._lab
        lab.sigmgr(SENDER.name, "stop")
        self._transportd = lab.popen(SENDER.name, "transportd")
        own = settings.for_platform(lab.folder(SENDER.name) / "sigmgr.conf")
        self._platform_tls = tls.Credentials(own, platform=True).client_context
        self._link = eventually(lambda: self._attach(own))
        self._link.send(ipc.token_for(own.transport_socket))
        tenant = settings.for_operator(lab.tenant_folder(TENANT) / "svcmgrd.conf")
        plain = lab.socket("operator", timeout=LONG)
        plain.connect((PLATFORMS["edge"].address, UNI_PORT))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._uni = tls.Credentials(tenant, platform=False).client_context.wrap_socket(plain)
        self._replies = messages.Stream(messages.MAX_REPLY_BYTES)
        self._read_replies(1)
        self._udp = lab.socket("operator", kind=socket.SOCK_DGRAM)
        return self

    def _attach(self, own):
        """Connects in signald's place, once transportd listens."""
        with contextlib.suppress(OSError):
            return ipc.BlockingClient(own.transport_socket)

    def __exit__(self, *_):
        self._uni.close()
        self._link.close()
        self._transportd.terminate()
        self._transportd.wait()

    def clear_up(self):
        for node in TARGETS:
            self._lab.do(uni.ForgetRequest(platform=SENDER.name, as_head=True), at=node)
        for each in self._lab.do(uni.ListRequest(), tenant=TENANT).services:
            self._lab.do(deletion(tenant=TENANT, service=each.key.service, flow=each.key.flow))

    def send(self, count):
        for _ in range(count // BATCH):
            way = WAYS[self._batches % len(WAYS)]
            self._batches += 1
            target = PLATFORMS[self._random.choice(TARGETS)]
            match way:
                case "Service-UNI":
                    self._ask()
                case "Internal-NNI":
                    self._signal(target)
                case "GIST datagrams":
                    self._send_datagrams(target)
                case _:
                    self._lab.call(SENDER.name, self._send_streams, target)
            self.sent[way] += BATCH
            if self._batches % BATCHES_PER_ROUND == 0:
                self.clear_up()

    def _variant(self, message, encode):
        random = self._random
        for _ in range(random.choice((0, 1, 1, 1, 2, 2, 4))):
            other = changed(random, message)
            # The batch would wait for as long as a request says.
            if getattr(other, "timeout_ms", 0) <= MAX_TIMEOUT_MS:
                with contextlib.suppress(*_UNENCODABLE):
                    encode(other)
                    message = other
        return encode(message)

    def _nslp(self, message):
        """The header stays right: a wrong one ends the connection, with all behind it."""
        data = self._variant(message, messages.encode)
        if self._random.random() < 0.5:
            return data
        kind = data[1] if self._random.random() < 0.9 else self._random.randrange(80)
        body = garbled(self._random, data[messages.HEADER.size :])
        return messages.HEADER.pack(messages.VERSION, kind, len(body)) + body

    def _ask(self):
        random = self._random
        chosen = random.choices(self._requests, k=BATCH)
        named = (replace(each, id=random.randbytes(8).hex()) for each in chosen)
        self._uni.sendall(b"".join(map(self._nslp, named)))
        self.outcomes.update(each.outcome.value for each in self._read_replies(BATCH))

    def _read_replies(self, count):
        replies = []
        while len(replies) < count:
            data = self._uni.recv(1 << 16)
            assert data, "signald closed the connection"
            replies += map(messages.decode, self._replies.feed(data))
        return replies

    def _signal(self, target):
        peer = api.Peer(target.name, target.address, target.port)
        self._exchange(peer, [])
        chosen = (each for _ in range(BATCH // 10) for each in self._signals())
        self._exchange(peer, [self._nslp(each) for each in chosen])

    def _exchange(self, peer, payloads):
        for payload in payloads:
            self._link.send(api.encode(api.SendMessage(peer, payload)))
        number = self._random.getrandbits(60)
        harmless = nni.Recall(number, _LAST_KEY)
        question = api.encode(api.SendMessage(peer, messages.encode(harmless)))
        for _ in range(2 * LONG):
            self._link.send(question)
            again_at = time.monotonic() + 0.5
            while time.monotonic() < again_at:
                try:
                    heard = api.decode(self._link.receive(0.5))
                except TimeoutError:
                    break
                if isinstance(heard, api.RecvMessage):
                    whole = messages.Stream(messages.MAX_REPLY_BYTES).feed(heard.data)
                    for answer in map(messages.decode, whole):
                        if isinstance(answer, nni.Recollection) and answer.id == number:
                            return
        raise AssertionError(f"{peer.name} does not answer")

    def _signals(self):
        """Ten messages about one generation, in the name of its head or of another."""
        random = self._random
        self._stamp = stamp = self._stamp + 1
        fpr = random.choice(self._routes)
        key = ServiceKey(SENDER.name, TENANT, f"n{self._batches // 10}", "main")
        if random.random() < 0.2:
            key = ServiceKey("edge", "acme", "s0", "main")
        tunnel_ids = tuple(random.randrange(1, 2**24) for _ in fpr.fpros[1:])
        generation = Generation(key, 1, stamp, 1, fpr, tunnel_ids)
        record = nni.Record(key, SENDER, (generation,), stamp, stamp)
        others = [
            nni.Vote(key, stamp, remarks=(uni.Remark("spare", "fine"),)),
            nni.Abort(key, stamp),
            nni.Decision(key, stamp, stamp, stamp, 1, generation, True),
            nni.Decision(key, stamp, 0, stamp, 1),
            nni.Report(key, stamp, stamp, stamp, (nni.Holding(stamp, 1),), True, True),
            nni.Digest(1, random.randbytes(512)),
            nni.Offer(generation),
            nni.Notify(stamp, key, "spare", MAX_TIMEOUT_MS, text="hello"),
            nni.Notified(stamp),
            nni.Inspect(stamp, key, stamp),
            nni.Inspection(stamp),
            nni.Recall(stamp, key),
            nni.Recollection(stamp, (record,)),
        ]
        return [nni.Prepare(generation, MAX_TIMEOUT_MS), *random.sample(others, 9)]

    def _gist_bytes(self, message):
        data = self._variant(message, gist.encode)
        return garbled(self._random, data) if self._random.random() < 0.5 else data

    def _send_datagrams(self, target):
        for message in self._random.choices(self._gist, k=BATCH):
            self._udp.sendto(gist.MAGIC + self._gist_bytes(message), (target.address, target.port))
        self._exchange(api.Peer(target.name, target.address, target.port), [])

    def _send_streams(self, target):
        """A real handshake; then its own messages and others, changed. Few to a connection,
        since the first that is wrong ends it."""
        for _ in range(BATCH // PER_CONNECTION):
            link, written = self._associate(target)
            with link, contextlib.suppress(ConnectionError, ssl.SSLError):
                if self._random.random() < 0.7:
                    link.sendall(gist.encode(written[0]))
                for message in self._random.choices(3 * written + self._gist, k=PER_CONNECTION):
                    link.sendall(self._gist_bytes(message))

    def _associate(self, target):
        node = GistNode(Config(SENDER.name, SENDER.port), self._random, lambda _: SENDER.address)
        where = (target.address, target.port)
        node.send(0, api.Peer(target.name, *where), messages.encode(nni.Digest(1)))
        (query,) = node.take_events()
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.settimeout(0.05)
            for _ in range(20 * LONG):
                udp.sendto(query.data, where)
                with contextlib.suppress(TimeoutError):
                    node.datagram_received(0, udp.recv(65535), *where)
                    break
        (connect,) = (each for each in node.take_events() if isinstance(each, events.Connect))
        plain = socket.create_connection(where, LONG)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = self._platform_tls.wrap_socket(plain)
        node.connected(0, connect.connection, Certificate(target.name, target.name))
        written = (each.data for each in node.take_events() if isinstance(each, events.Write))
        return link, [gist.decode(each) for each in written]


def _requests(number):
    names = {"tenant": TENANT, "timeout_ms": MAX_TIMEOUT_MS}
    fpr = route(number, pms={"edge": [("Mirror", "udp")], "dc": [("Firewall", "tcp port 23")]})
    spare = replace(route(names=("edge", "spare", "dc")).fpros[1], actions=())
    requests = [
        setup(number, fpr, **names),
        setup(number, replace(route(number), standbys=(Standby("core", spare),)), **names),
        deletion(number, **names, expected=1),
        deletion(number, **names),
        notify(number, tenant=TENANT),
        uni.ListRequest(),
        uni.ShowRequest(service=f"s{number}"),
        uni.CaptureRequest(service=f"s{number}", pm="edge.pm0"),
        uni.RecoverRequest(platforms=(SENDER,)),
        uni.ForgetRequest(platform="core"),
    ]
    return [replace(each, timeout_ms=MAX_TIMEOUT_MS) for each in requests]
