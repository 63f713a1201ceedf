"""The BRAS repeats a request that gets no answer (RFC 1661, 4.6)."""

from scapy.layers import ppp
from scapy.layers.l2 import Ether

from tests.flowstream.rig import Rig, wait_until
from tests.middleboxes.frames import SECOND, periodic
from tests.middleboxes.subscriber import Subscriber
from tests.middleboxes.test_bras import CONFIG, subscriber
from tests.pm.engines import both


def test_a_subscriber_whose_answers_are_lost_still_connects():
    with Rig(1, wire_nics=("eth0", "eth1")) as rig:
        generation = rig.set_up([("bras", "BRAS", CONFIG)], wire=True)
        tap, frames = rig.client.tap("eth1"), []

        def heard(count):
            def has_enough():
                frames.extend(tap.heard(lambda frame: frame.type in (0x8863, 0x8864)))
                return len(frames) >= count

            wait_until(has_enough, 20)
            return [frames.pop(0).original for _ in range(count)]

        class Unlucky(Subscriber):
            def _acknowledge(self, protocol, request):
                (again,) = heard(1)
                assert again == request.original
                super()._acknowledge(protocol, request)

        client = Unlucky(lambda frame, count: tap.send(frame) or heard(count)).connect()
        assert client.address == "10.0.0.2"
        assert rig.head.counters(generation)["bras.control"] >= 7


def test_it_asks_every_three_seconds_until_it_is_answered_or_gives_up():
    with both("BRAS", CONFIG) as box:
        silent, done = subscriber(box, 1), subscriber(box, 2).connect()
        silent.discover()
        asked = []
        for second in range(1, 40):
            box.clock = second * SECOND
            periodic(box)
            one, other = (list(twin.module.overdue(twin.tables)) for twin in box.twins)
            assert one == other
            for port, frame in one:
                request = Ether(frame)
                assert (port, request.dst, request[ppp.PPP_LCP_Configure].code) == (
                    0,
                    silent.mac,
                    1,
                )
                asked.append(second)
        assert asked == list(range(3, 31, 3))
        assert [line.split()[1] for line in box.read("sessions").splitlines()] == [done.mac]
