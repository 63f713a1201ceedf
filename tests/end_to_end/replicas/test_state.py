"""Connections outlive the replica that carried them, and do not without replication."""

import contextlib
import select
import socket
import threading
import time

import pytest
from msgspec.structs import replace
from scapy.layers.inet import IP, TCP, UDP

from flowlab import kernel
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind, Standby
from flowsig.pm import leases
from flowsig.runtime import settings
from flowsig.runtime.security import tls
from flowstream.flowstream_exec import ask
from flowstream.replication import messages as m
from tests.end_to_end.domain import LONG, PLATFORMS, Domain, route, setup
from tests.end_to_end.probes import connects, eventually, listen
from tests.lab import CLIENT, SERVER, flowlab
from tests.middleboxes.subscriber import Subscriber

PORT, POOLED, VIRTUAL = 8000, "203.0.113.7", "198.19.0.99"
WALL = ("Firewall", f"STATEFUL, allow tcp dst port {PORT}, allow udp")
IDS = ("IDS", 'drop bad "evil"')
NAT = ("NAT", POOLED)
REWRITER = f"""
    nat :: IPRewriter(pattern {POOLED} 1024-65535 - - 0 1, drop);
    FromDevice(in) -> Classifier(12/0800) -> MarkIPHeader(14) -> [0] nat [0] -> ToDevice(out);
    FromDevice(out) -> Classifier(12/0800) -> MarkIPHeader(14) -> [1] nat [1] -> ToDevice(in);
"""
CASES = {
    "chain": ([WALL, IDS, NAT], SERVER),
    "firewall": ([WALL], SERVER),
    "nat": ([NAT], SERVER),
    "balancer": ([("LoadBalancer", f"{VIRTUAL}, BACKENDS {SERVER}")], VIRTUAL),
    "redirect": ([], VIRTUAL),
    "rewriter": ([("Click", REWRITER)], SERVER),
}
TCP_REPAIR = 19
"""A socket in this mode closes in silence."""
MUTE = "chain deaf { type filter hook input priority 0; ip protocol tcp drop; };"
OPTIONS = (f"--set=flowstream.claim-addresses={POOLED}/32 {VIRTUAL}/32",)
OPTIONS += ("--set=flowstream.wire-nics=eth0 eth1",)


def redundant(pms, spare_pms=None, redirects=False, is_active=False):
    placed = {"core": pms, "spare": pms if spare_pms is None else spare_pms}
    fpr = route(pms=placed, admits="")
    core = fpr.fpros[1]
    spare = replace(route(names=("edge", "spare", "dc"), pms=placed).fpros[1], actions=())
    if redirects:
        core, spare = (
            replace(each, actions=(*each.actions, _redirect(each.platform.name)))
            for each in (core, spare)
        )
    fpros = (fpr.fpros[0], core, fpr.fpros[2])
    return replace(fpr, fpros=fpros, standbys=(Standby("core", spare, is_active),))


def _redirect(platform):
    return Action(f"{platform}.to", ActionKind.REDIRECT, f"{platform}.in", address=SERVER)


@contextlib.contextmanager
def domain(*options):
    with Domain(*OPTIONS, *options, platforms=tuple(PLATFORMS)) as lab:
        lab.call("server", kernel.ip, [f"route add {POOLED} dev eth0"])
        yield lab


@pytest.fixture(scope="module")
def shared():
    with domain() as lab:
        yield lab


@pytest.fixture(scope="module")
def unreplicated():
    with domain("--set=flowstream.replication=no") as lab:
        yield lab


@contextlib.contextmanager
def cleared(lab):
    yield lab
    flowlab("mend", lab.name)
    lab.clear()


@pytest.fixture
def lab(shared):
    with cleared(shared):
        yield shared


@pytest.fixture
def without(unreplicated):
    with cleared(unreplicated):
        yield unreplicated


def await_carrying(lab, name):
    other = "spare" if name == "core" else "core"

    def is_so():
        roles = {each.platform: each.role for each in lab.shown().shares}
        return (roles[name], roles[other]) == ("carrying", "standby")

    eventually(is_so, LONG)


def await_step(lab, name="spare"):
    eventually(lambda: (lag := lab.share(name).lag_ms) is not None and lag < 50, LONG)


def start(lab, fpr, is_replicated=True):
    lab.do(setup(fpr=fpr))
    await_carrying(lab, "core")
    # Until it has heard of all, a replica is not sure of its role.
    await_step(lab) if is_replicated else time.sleep(0.7)
    time.sleep(0.2)


def cut(lab, name, *nics):
    flowlab("cut", lab.name, name, *nics)
    await_carrying(lab, "spare" if name == "core" else "core")


def read(lab, pm, handler):
    return use_handler(lab, api.ReadHandler, pm, handler)


def use_handler(lab, kind, pm, handler):
    """Asks the replica that the PM is named after."""
    path = lab.run_dir(pm.partition(".")[0]) / "flowstream.sock"
    held = api.decode_reply(ask(path, api.encode(api.List()))).shares[-1]
    reply = api.decode_reply(ask(path, api.encode(kind(held.key, held.stamp, pm, handler))))
    assert reply.ok, reply.cause
    return reply.text


class Connections(contextlib.ExitStack):
    """TCP connections, each as its client's end and its server's."""

    def __init__(self, lab, address, count):
        super().__init__()
        self._lab, self._address, self.pairs = lab, address, []
        self._listener = self.enter_context(listen(lab, SERVER, PORT))
        try:
            self.open(count)
        except OSError:
            self.close()
            raise

    def open(self, count):
        for near in self._lab.call("client", lambda: [socket.socket() for _ in range(count)]):
            self.enter_context(near).settimeout(LONG)
            near.connect((self._address, PORT))
            self.pairs.append((near, self.enter_context(self._listener.accept()[0])))

    def alive(self, seconds=LONG, data=b"x" * 1000, first=None):
        """Counts those that carry data both ways. The server begins, so no PM can adopt them."""
        poller, waiting, count = select.poll(), {}, 0
        for near, far in self.pairs[:first]:
            with contextlib.suppress(OSError):
                far.sendall(data)
                for end in (near, far):
                    poller.register(end, select.POLLIN)
                    waiting[end.fileno()] = end, end is near
        deadline = time.monotonic() + seconds
        while waiting and time.monotonic() < deadline:
            for descriptor, _ in poller.poll(50):
                end, is_client = waiting.pop(descriptor)
                poller.unregister(descriptor)
                with contextlib.suppress(OSError):
                    if end.recv(len(data)) == data:
                        end.sendall(data) if is_client else None
                        count += not is_client
        return count

    @contextlib.contextmanager
    def busy(self):
        """Keeps all in use."""
        ends, shortfalls = threading.Event(), []

        def work():
            while not ends.wait(0.02):
                count = len(self.pairs)
                shortfalls.append(count - self.alive(first=count))

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            ends.set()
            thread.join()
        assert shortfalls and not any(shortfalls)


def _long(*names):
    return [pytest.param(each, marks=pytest.mark.long) for each in names]


def test_busy_connections_live_through_a_failure_the_return_and_the_next_failure(lab):
    start(lab, redundant(CASES["chain"][0]))
    with Connections(lab, SERVER, 200) as flows:
        with flows.busy():
            cut(lab, "core")
        flows.open(20)
        # Enough for the windows that core remembers to be far behind.
        assert all(flows.alive() == 220 for _ in range(5))
        assert int(read(lab, "spare.pm1", "resumed")) == 400
        with flows.busy():
            flowlab("mend", lab.name)
            await_carrying(lab, "core")
            await_step(lab)
            cut(lab, "spare")
        assert flows.alive() == 220
        outside = [far.getpeername() for _, far in flows.pairs]
    assert len(set(outside)) == 220
    lanes = leases.lanes_of("core", frozenset({"spare"}))
    are_cores = [(port - 1024) % leases.LANES in lanes for _, port in outside]
    assert are_cores == [True] * 200 + [False] * 20
    assert not connects(lab, SERVER, PORT + 1, 0.2)


@pytest.mark.parametrize("case", ["balancer", "redirect", *_long("firewall", "nat", "rewriter")])
def test_idle_connections_are_taken_over_and_taken_back(lab, case):
    pms, address = CASES[case]
    start(lab, redundant(pms, redirects=case == "redirect"))
    with Connections(lab, address, 20) as flows:
        time.sleep(0.05)
        cut(lab, "core", "eth1")
        assert flows.alive() == 20
        flows.open(20)
        assert all(flows.alive() == 40 for _ in range(100))
        flowlab("mend", lab.name)
        await_carrying(lab, "core")
        assert flows.alive() == 40


def test_a_handshake_whose_last_segment_was_lost_ends_after_a_takeover(lab):
    start(lab, redundant([WALL, IDS, NAT]))
    with listen(lab, SERVER, PORT) as listener, contextlib.ExitStack() as deafness:
        chain = MUTE.replace("drop", "tcp flags == ack drop")
        lab.exec("server", "nft", f"table ip mute {{ {chain} }}")
        deafness.callback(lab.exec, "server", "nft", "delete table ip mute")
        near = lab.socket("client", timeout=LONG)
        near.connect((SERVER, PORT))
        eventually(lambda: " answered " in read(lab, "spare.pm0", "connections"), LONG)
        cut(lab, "core", "eth1")
        deafness.close()
        # Only the server's repeated SYN-ACK can bring the connection about.
        listener.settimeout(LONG)
        with listener.accept()[0] as far:
            far.send(b"!")
            assert near.recv(1) == b"!"


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_they_break_without_replication(without, case):
    pms, address = CASES[case]
    start(without, redundant(pms, redirects=case == "redirect"), is_replicated=False)
    with Connections(without, address, 20) as flows:
        assert flows.alive() == 20
        cut(without, "core", "eth1")
        assert flows.alive(1) == 0
        flows.pairs.clear()
        flows.open(1)
        assert flows.alive() == 1


@pytest.mark.long
def test_a_blocked_stream_stays_blocked(lab):
    start(lab, redundant([IDS]))
    with Connections(lab, SERVER, 2) as flows:
        (bad, victim), _ = flows.pairs
        bad.sendall(b"ev")
        assert victim.recv(9) == b"ev"
        # The rest is harmless by itself, and TCP goes on repeating it.
        bad.sendall(b"il")
        eventually(lambda: read(lab, "core.pm0", "hits") != "0 bad")
        cut(lab, "core", "eth1")
        eventually(
            lambda: lab.counted("spare")["spare.pm0.blocked"],
            LONG,
        )
        assert not select.select([victim], [], [], 0)[0]
        del flows.pairs[0]
        assert flows.alive() == 1


@pytest.mark.long
def test_a_stray_syn_does_not_unblock_a_stream_that_was_taken_over(lab):
    start(lab, redundant([IDS]))
    with Connections(lab, SERVER, 1) as flows:
        ((bad, _),) = flows.pairs
        header = IP(src=CLIENT, dst=SERVER) / TCP(sport=bad.getsockname()[1], dport=PORT)
        bad.sendall(b"evil")
        eventually(lambda: read(lab, "core.pm0", "hits") != "0 bad")
        bad.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        bad.close()
        lab.exec("client", "nft", f"table ip mute {{ {MUTE} }}")
        flows.callback(lab.exec, "client", "nft", "delete table ip mute")
        cut(lab, "core", "eth1")
        raw = lab.socket("client", kind=socket.SOCK_RAW, protocol=socket.IPPROTO_RAW)
        for flags, header[TCP].seq, data in (("S", 2**30, b""), ("A", 2**30 + 1, b"more")):
            header[TCP].flags = flags
            raw.sendto(bytes(header / data), (SERVER, 0))
        eventually(lambda: lab.counted("spare")["spare.pm0.blocked"] == 1)


@pytest.mark.long
def test_restarts_of_the_daemons_lose_no_flow(lab):
    start(lab, redundant([WALL, NAT]))
    with Connections(lab, SERVER, 10) as flows:
        for name in ("core", "spare"):
            lab.sigmgr(name, "stop")
            flows.open(10)
            lab.sigmgr(name, "start")
        await_carrying(lab, "core")
        await_step(lab)
        eventually(lambda: len(read(lab, "spare.pm0", "connections").splitlines()) == 30, LONG)
        cut(lab, "core")
        assert flows.alive() == 30


@pytest.mark.long
def test_a_rebooted_replica_gets_all_flows_before_it_takes_the_traffic_back(lab):
    start(lab, redundant([WALL, NAT]))
    with Connections(lab, SERVER, 50) as flows:
        time.sleep(0.05)
        cut(lab, "core")
        lab.reboot("core")
        flowlab("mend", lab.name)
        await_carrying(lab, "core")
        assert flows.alive() == 50


@pytest.mark.long
def test_a_replica_that_is_out_of_step_is_not_failed_back_to_and_drops_what_has_ended(lab):
    start(lab, redundant([WALL]))
    with Connections(lab, SERVER, 10) as flows:
        time.sleep(0.05)
        cut(lab, "core")
        use_handler(lab, api.WriteHandler, "spare.pm0", "flush")
        flows.pairs.clear()
        flows.open(3)
        flowlab("mend", lab.name)
        flowlab("cut", lab.name, "core", "ctl0")
        eventually(lambda: "not replicated from core" in lab.share("spare").cause, LONG)
        time.sleep(2)
        assert lab.share("spare").role == "carrying"
        assert flows.alive() == 3
        flowlab("mend", lab.name)
        await_carrying(lab, "core")
        assert len(read(lab, "core.pm0", "connections").splitlines()) == 3
        assert flows.alive() == 3
        eventually(lambda: lab.shown().state == "active", LONG)


@pytest.mark.long
def test_flows_opened_while_the_daemon_is_stopped_are_caught_up_with(lab):
    """They are more than there is room for notices."""
    start(lab, redundant([("FlowCache", "CAPACITY 100000")]))
    sender = lab.socket("client", kind=socket.SOCK_DGRAM)
    with lab.frozen("core", "flowstream"):
        for port in range(1, 40_001):
            sender.sendto(b"", (SERVER, port))
    count = int(read(lab, "core.pm0", "count"))
    assert count > 35_000
    eventually(lambda: int(read(lab, "spare.pm0", "count")) >= count, LONG)


@pytest.mark.long
def test_active_replicas_hold_each_others_flows(lab):
    lab.do(setup(fpr=redundant([WALL, IDS], is_active=True)))
    eventually(lambda: all(each.role == "carrying" for each in lab.shown().shares), LONG)
    with Connections(lab, SERVER, 10) as flows:
        for name in ("core", "spare"):
            await_step(lab, "core"), await_step(lab, "spare")
            cut(lab, name, "eth1")
            assert all(flows.alive() == 10 for _ in range(200))
            flowlab("mend", lab.name)
            eventually(lambda: all(each.role == "carrying" for each in lab.shown().shares), LONG)
            assert all(flows.alive() == 10 for _ in range(200))


@pytest.mark.long
def test_flows_that_stood_before_the_replica_was_added_are_copied(lab):
    fpr = redundant([WALL, NAT])
    lab.do(setup(fpr=replace(fpr, standbys=())))
    with Connections(lab, SERVER, 20) as flows:
        start(lab, fpr)
        cut(lab, "core")
        assert flows.alive() == 20


@pytest.mark.long
def test_tables_of_another_form_degrade_the_service(lab):
    lab.do(setup(fpr=redundant([NAT], [("NAT", f"{POOLED}, PORTS 2000-3000")])))
    eventually(lambda: "'spare.pm0' cannot take the flows of core" in lab.shown().cause, LONG)


@pytest.mark.long
def test_the_doctor_finds_a_firewall_that_shuts_the_sibling_out(lab):
    start(lab, redundant([WALL]))
    rule = "chain c { type filter hook input priority 0; tcp dport 3780 drop; };"
    lab.exec("core", "nft", f"table ip shut {{ {rule} }}")
    try:
        report = lab.sigmgr("core", "doctor", check=False)
    finally:
        lab.exec("core", "nft", "delete table ip shut")
    assert report.returncode and "3780" in report.stdout
    assert "TCP 3780" in lab.sigmgr("spare", "doctor", check=False).stdout


def test_only_a_sibling_is_given_flows(lab):
    start(lab, redundant([WALL]))
    key = lab.shown().key

    def copied(node, claimed):
        own = tls.Credentials(settings.read(lab.folder(node) / "sigmgr.conf"), platform=True)
        plain = lab.socket(node, timeout=LONG)
        plain.connect((PLATFORMS["core"].address, settings.FlowstreamSection().replication_port))
        with own.client_context.wrap_socket(plain) as link, link.makefile("rb") as answers:
            link.sendall(m.encode(m.Hello(m.VERSION, claimed)) + m.encode(m.Copy(key, False)))
            with contextlib.suppress(OSError):
                if size := int.from_bytes(answers.read(4)):
                    return m.decode(answers.read(size))
        return None

    with Connections(lab, SERVER, 1):
        time.sleep(0.3)
        assert isinstance(copied("spare", "spare"), m.Rows)
        assert copied("dc", "dc") == m.Done(False)
        assert copied("dc", "spare") is None


def _subscriber_is_served_after_a_failure(lab, is_replicated):
    far_end = lab.nodes["server"]["nics"]["eth0"]["mac"]
    fpr = redundant([("BRAS", f"ADDRESS 10.77.0.129, POOL 10.77.0.128/25, GATEWAY {far_end}")])
    edge, core, dc = fpr.fpros
    edge, dc = (
        replace(
            each,
            interfaces=tuple(
                replace(e, config="WIRE") if e.name == name else e for e in each.interfaces
            ),
        )
        for each, name in ((edge, "edge.in"), (dc, "dc.out"))
    )
    start(lab, replace(fpr, fpros=(edge, core, dc)), is_replicated)
    line = lab.socket("client", socket.AF_PACKET, socket.SOCK_RAW, timeout=LONG)
    line.bind(("eth0", 3))

    def heard(count):
        frames = []
        while len(frames) < count:
            frame, (_, protocol, kind, *_) = line.recvfrom(2000)
            frames += [frame] * (protocol in (0x8863, 0x8864) and kind != socket.PACKET_OUTGOING)
        return frames

    alice = Subscriber(lambda frame, count: line.send(frame) and heard(count)).connect()
    time.sleep(0.05)
    cut(lab, "core", "eth1")
    datagram = IP(src=alice.address, dst=SERVER) / UDP(sport=9, dport=PORT) / b"hello"
    with listen(lab, SERVER, PORT, socket.SOCK_DGRAM) as far:
        line.send(bytes(alice.frame(0x21, datagram)))
        return bool(select.select([far], [], [], LONG if is_replicated else 1)[0])


@pytest.mark.long
def test_a_subscribers_session_is_taken_over(lab):
    assert _subscriber_is_served_after_a_failure(lab, is_replicated=True)
    assert len(read(lab, "spare.pm0", "sessions").splitlines()) == 1


@pytest.mark.long
def test_a_subscribers_session_ends_without_replication(without):
    assert not _subscriber_is_served_after_a_failure(without, is_replicated=False)
