from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from flowsig.gist import api, events, messages, pieces
from flowsig.gist.association import Certificate
from flowsig.gist.config import NSLP_ID, Config
from flowsig.gist.errors import Fault
from flowsig.gist.messages import MAGIC, Kind, Message
from flowsig.gist.node import GistNode
from tests.gist.simulation import Network


def pair(network, **options):
    return network.add("a", **options), network.add("b", **options)


def datagram_kinds(network):
    sent = (each for each in network.log if isinstance(each, events.SendDatagram))
    return [messages.decode(each.data[4:]).kind for each in sent]


def test_one_handshake_serves_both_directions_and_is_kept_alive():
    network = Network()
    a, b = pair(network)
    a.send(b, b"one")
    network.run(1)
    b.send(a, b"two")
    network.run(1)
    assert datagram_kinds(network) == [Kind.QUERY, Kind.RESPONSE]
    network.run(120)
    assert b.received == [api.RecvMessage(a.peer, b"one")]
    assert a.received == [api.RecvMessage(b.peer, b"two")]
    assert a.notifications == [api.NetworkNotification(b.peer, True, "")]
    refreshes = datagram_kinds(network)[2:]  # their Responses come over the association
    assert set(refreshes) == {Kind.QUERY}
    assert 120 // 22.5 <= len(refreshes) <= 122 // 15


def test_routing_state_that_is_not_refreshed_expires():
    network = Network()
    a, b = pair(network)
    a.send(b, b"")
    network.run(1)
    network.loss = 1
    network.run(28)
    assert a.causes == b.causes == []
    network.run(2)
    assert any("routing state expired" in cause for cause in a.causes + b.causes)


@pytest.mark.parametrize("seed", range(40))
def test_a_simultaneous_open_settles_on_one_association_without_loss(seed):
    network = Network(seed)
    a, b = pair(network)
    sent = [bytes([number]) for number in range(30)]
    for data in sent:
        a.send(b, data)
        b.send(a, data)
        network.run(0.003)
    network.run(1)
    assert a.payloads == b.payloads == sent
    assert a.causes == b.causes == []
    assert len(a.ends) == len(b.ends) == 1


@pytest.mark.parametrize("restarted", "ab")
def test_the_answer_to_a_peer_that_lost_its_state_takes_the_new_association(restarted):
    network = Network()
    a, b = pair(network)
    a.send(b, b"")
    network.run(0.2)
    fresh, other = (a, b) if restarted == "a" else (b, a)
    fresh.restart()
    fresh.send(other, b"question")
    while b"question" not in other.payloads and network.now < 1:
        network.run(0.0001)
    other.send(fresh, b"answer")
    network.run(0.2)
    assert fresh.payloads[-1:] == [b"answer"]


def run_with_faults(seed):
    network = Network(seed, loss=0.3, delay=0.4)
    hosts = [network.add(name) for name in "abc"]
    random, runs = network.random, dict.fromkeys(hosts, 0)
    for number in range(80):
        sender, receiver = random.sample(hosts, 2)
        sender.send(receiver, b"%d %d" % (runs[sender], number))
        if random.random() < 0.05:
            receiver.restart()
            runs[receiver] += 1
        if random.random() < 0.05:
            network.partitioned_until = network.now + random.uniform(0, 6)
        network.run(random.expovariate(4))
    network.loss, network.delay = 0, 0.01
    network.run(15)
    return network, hosts


@pytest.mark.parametrize("seed", range(60))
def test_faults_never_double_or_reorder_and_all_heals_after_them(seed):
    network, hosts = run_with_faults(seed)
    for receiver in hosts:
        streams = {}
        for message in receiver.received:
            run, number = message.data.split()
            streams.setdefault((message.peer, run), []).append(int(number))
        assert all(numbers == sorted(set(numbers)) for numbers in streams.values())
        receiver.received.clear()
        for sender in hosts:
            if sender is not receiver:
                sender.send(receiver, b"healed")
        network.run(1)
        assert receiver.payloads == [b"healed"] * 2
    assert [len(host.ends) for host in hosts] == [2, 2, 2]


def test_a_seed_decides_every_event():
    assert run_with_faults(1)[0].log == run_with_faults(1)[0].log != run_with_faults(2)[0].log


def test_the_queue_is_bounded_and_what_fits_arrives():
    network = Network()
    a, b = pair(network, max_queued_per_peer=2500)
    for number in range(3):
        a.send(b, bytes([number]) * 1000)
    network.run(1)
    assert b.payloads == [b"\0" * 1000, b"\1" * 1000]
    assert [(each.up, each.cause) for each in a.notifications] == [
        (False, "too many messages wait for the handshake"),
        (True, ""),
    ]


@pytest.mark.parametrize(
    ("options", "size", "cause"),
    [
        ({"max_peers": 0}, 1, "it already has 0 peers"),
        ({"max_associations_per_name": 0}, 1, "it already has 0 associations from a"),
        ({"max_connections": 0}, 1, "closed"),
        ({"max_half_received": 20_000}, 50_000, "it has no room for more large messages"),
        ({"nslp_id": 1}, 1, "it does not serve NSLP 32704"),
        ({"secure": False}, 1, "it runs with security = none, and this platform needs TLS"),
    ],
)
def test_a_responder_refuses_at_once(options, size, cause):
    network = Network()
    a, b = network.add("a"), network.add("b", **options)
    a.send(b, bytes(size))
    network.run(0.2)
    assert (a.causes, b.payloads) == ([cause], [])


def test_without_tls_the_claimed_name_must_match():
    network = Network()
    a, b = pair(network, secure=False)
    b.peer = replace(b.peer, name="c")
    a.send(b, b"")
    network.run(0.2)
    assert (a.causes, b.payloads) == (["the platform there calls itself b"], [])


class ByHand:
    """Two nodes, with the test carrying each message."""

    def __init__(self):
        self.a = GistNode(Config("a", 1), Random(1), lambda _: "192.0.2.1")
        self.b = GistNode(Config("b", 2), Random(2), lambda _: "192.0.2.2")
        self.a.send(0, api.Peer("b", "192.0.2.2", 2), b"payload")
        self.query = self.a.take_events()[0].data
        self.b.datagram_received(0, self.query, "192.0.2.1", 1)
        self.response = self.b.take_events()[0].data

    def connect(self):
        self.a.datagram_received(0, self.response, "192.0.2.2", 2)
        assert self.a.take_events() == [events.Connect(1, "192.0.2.2", 2)]
        self.a.connected(0, 1, Certificate("b", "platform b"))
        return [messages.decode(each.data) for each in self.a.take_events()]

    def present(self, *sent, now=0, platform="a"):
        connection = self.b.accept(now, "192.0.2.1")
        self.b.connected(now, connection, Certificate(platform, "someone"))
        self.b.data_received(now, connection, b"".join(map(messages.encode, sent)))
        return self.b.take_events()


def delivered(happened):
    return [each.data for each in happened if isinstance(each, api.RecvMessage)]


def refusal(happened):
    assert delivered(happened) == []
    assert any(isinstance(each, events.Close) for each in happened)
    last = [each for each in happened if isinstance(each, events.Write)][-1]
    error = messages.decode(last.data).error
    return Fault((error.error_class, error.code, error.subcode))


def test_a_confirm_counts_once():
    nodes = ByHand()
    confirm, data = nodes.connect()
    assert delivered(nodes.present(confirm, data)) == [b"payload"]
    assert refusal(nodes.present(confirm, data)) is Fault.INVALID_COOKIE


@pytest.mark.parametrize(
    ("changes", "how", "fault"),
    [
        ({"responder_cookie": bytes(24)}, {}, Fault.INVALID_COOKIE),
        ({"session": bytes(16)}, {}, Fault.INVALID_COOKIE),
        ({}, {"now": 31}, Fault.INVALID_COOKIE),
        ({}, {"platform": "c"}, Fault.VALUE_NOT_SUPPORTED),
        ({"proposal": ((1,),)}, {}, Fault.VALUE_NOT_SUPPORTED),
        ({"configuration": None}, {}, Fault.MISSING_OBJECT),
        ({"hops": 0}, {}, Fault.HOP_LIMIT_EXCEEDED),
        ({"nslp_id": 1}, {}, Fault.UNKNOWN_NSLP),
        ({"kind": Kind.DATA, "data": b""}, {}, Fault.NO_ROUTING_STATE),
    ],
)
def test_a_wrong_confirm_ends_the_connection(changes, how, fault):
    nodes = ByHand()
    confirm, data = nodes.connect()
    assert refusal(nodes.present(replace(confirm, **changes), data, **how)) is fault


def test_only_a_platform_may_confirm():
    nodes = ByHand()
    assert nodes.present(*nodes.connect(), platform=None) == [
        events.Close(1, "it showed the certificate of someone, not a platform's")
    ]


def test_data_of_another_session_or_in_a_datagram_is_refused():
    nodes = ByHand()
    confirm, data = nodes.connect()
    nodes.b.datagram_received(0, MAGIC + messages.encode(data), "192.0.2.1", 1)
    (answer,) = nodes.b.take_events()
    assert messages.decode(answer.data[4:]).error.code == Fault.INCORRECT_ENCAPSULATION.value[1]
    happened = nodes.present(confirm, replace(data, session=bytes(16)))
    assert refusal(happened) is Fault.INCORRECTLY_DELIVERED_MESSAGE


def test_a_payload_that_was_overtaken_is_dropped():
    nodes = ByHand()
    confirm, data = nodes.connect()
    numbered = [
        replace(data, data=next(pieces.split(pieces.Payload(7, number, bytes([number])))))
        for number in (2, 1, 2, 3)
    ]
    assert delivered(nodes.present(confirm, *numbered)) == [b"\2", b"\3"]


def test_a_response_needs_the_querys_cookie():
    nodes = ByHand()
    forged = replace(messages.decode(nodes.response[4:]), query_cookie=bytes(16))
    nodes.a.datagram_received(0, MAGIC + messages.encode(forged), "192.0.2.2", 2)
    assert nodes.a.take_events() == []


def test_queries_leave_no_state_and_are_answered_at_a_limited_rate():
    nodes = ByHand()
    for source in ["192.0.2.9"] * 500 + ["192.0.2.1"]:
        nodes.b.datagram_received(5, nodes.query, source, 1)
    answered = [each.address for each in nodes.b.take_events()]
    assert answered == ["192.0.2.9"] * 200 + ["192.0.2.1"]
    assert nodes.b.deadline == float("inf")


def test_an_error_is_never_answered():
    nodes = ByHand()
    broken = messages.encode(Message(Kind.ERROR, NSLP_ID))
    nodes.b.datagram_received(0, MAGIC + broken, "192.0.2.1", 1)
    assert nodes.b.take_events() == []


def test_a_node_that_was_itself_held_up_gives_its_peers_time():
    nodes = ByHand()
    nodes.present(*nodes.connect())
    nodes.b.tick(10)
    assert not any(isinstance(each, events.Close) for each in nodes.b.take_events())


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_messages_raise_nothing_and_get_well_formed_answers(damage):
    def damaged(raw):
        raw = bytearray(raw)
        for place, value in damage:
            raw[place % len(raw)] = value
        return bytes(raw)

    nodes = ByHand()
    confirm, data = nodes.connect()
    nodes.present(confirm)
    nodes.b.datagram_received(0, damaged(nodes.query), "192.0.2.1", 1)
    nodes.b.data_received(0, 1, damaged(messages.encode(data)))
    second = nodes.b.accept(0, "192.0.2.1")
    nodes.b.connected(0, second, Certificate("a", "platform a"))
    nodes.b.data_received(0, second, damaged(messages.encode(confirm)))
    asking = ByHand().a
    asking.datagram_received(0, damaged(nodes.response), "192.0.2.2", 2)
    asking.connected(0, 1, Certificate("b", "platform b"))
    for event in nodes.b.take_events() + asking.take_events():
        if isinstance(event, events.Write | events.SendDatagram):
            assert messages.decode(event.data.removeprefix(MAGIC))
