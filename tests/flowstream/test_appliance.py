"""External, with a Linux bridge as the appliance."""

import time

import pytest
from scapy.layers.inet import IP, UDP

from flowlab import kernel
from flowsig.nslp import platform_api as api
from tests.flowstream.rig import Node, Rig, wait_until, wall


@pytest.fixture(scope="module")
def standing():
    with Rig(1, start=False) as rig:
        rig.appliance = box = Node(rig, "box")
        rig.nodes.append(box)
        kernel.ip([f"netns add {box.namespace}"])
        for number in range(3):
            box.run(f"ip link add bridge{number} up type bridge")
            for nic in (f"to{number}", f"from{number}"):
                peer = f"peer name {nic} netns {box.namespace}"
                rig.head.run(f"ip link add {nic} up type veth {peer}")
                box.run(f"ip link set {nic} up master bridge{number}")
                wait_until(lambda nic=nic: "state UP" in rig.head.run(f"ip link show {nic}"))
        rig.head.start(appliance_nics=("to0", "from0", "to1", "from1", "to2", "from2"))
        yield rig


@pytest.fixture
def rig(standing):
    for number in range(3):
        switch(standing, "up", number)
    yield standing
    standing.clear()


def switch(rig, state, number=0):
    rig.appliance.run(f"ip link set bridge{number} {state}")


def external(fail):
    return "box", "External", f"to0, from0, FAIL {fail}, INTERVAL 10ms, MISSES 3"


def faults_once(rig, is_down):
    def has_settled():
        with rig.head.inside():
            time.sleep(max(rig.head.controller.probe(), 0))
        return bool(rig.head.do(api.Health()).faults) == is_down

    wait_until(has_settled, 20)
    return [each.cause for each in rig.head.do(api.Health()).faults]


def test_the_chain_goes_on_behind_the_appliance_both_ways(rig, family):
    first = rig.set_up(
        [wall("udp port 8", "before"), external("closed"), wall("udp port 9", "after")]
    )
    wait_until(lambda: rig.echoes(7, family, patience=0.3), 20)
    tap = rig.appliance.tap("to0")
    assert rig.echoes(7, family, size=4000) and rig.blocks(8, family) and rig.blocks(9, family)
    ports = {getattr(each, "dport", None) for each in tap.heard()}
    assert {7, 9} <= ports and 8 not in ports
    rig.set_up([external("closed")])
    rig.remove(first)
    rig.head.stop()
    assert rig.echoes(9, family)
    rig.head.start()
    assert rig.echoes(8, family)


@pytest.mark.parametrize("fail", ["open", "closed"])
def test_a_dead_appliance_fails_as_chosen_and_is_taken_back(rig, fail):
    generation = rig.set_up([external(fail)])
    switch(rig, "down")
    (cause,) = faults_once(rig, is_down=True)
    assert "no probe comes through the appliance of PM 'box'" in cause
    rig.head.stop()
    rig.head.start()
    assert rig.echoes(7) if fail == "open" else rig.blocks(7)
    counter = {"open": "box.bypassed", "closed": "box.appliance-down"}[fail]
    assert rig.head.counters(generation)[counter] > 0
    switch(rig, "up")
    faults_once(rig, is_down=False)
    before = rig.head.counters(generation)[counter]
    assert rig.echoes(8) and rig.head.counters(generation)[counter] == before


POOL = "box", "External", "TO to0 to1 to2, FROM from0 from1 from2, INTERVAL 10ms, MISSES 3"


def owners(rig):
    """Tells which appliance each client's datagram and its answer pass."""
    clients, far, ways = [f"10.99.0.{n}" for n in range(1, 91)], rig.server_address(), []
    for side, sender, frame in (
        ("to", rig.client.tap("eth1"), rig.forward_frame()),
        ("from", rig.server.tap("eth0"), rig.return_frame()),
    ):
        taps = [rig.appliance.tap(f"{side}{number}") for number in range(3)]
        ends = [(each, far) if side == "to" else (far, each) for each in clients]
        sender.send(*(frame / IP(src=a, dst=z) / UDP(sport=7, dport=7) for a, z in ends))
        found = {}

        def has_all(taps=taps, found=found, field="src" if side == "to" else "dst"):
            for number, tap in enumerate(taps):
                for each in tap.heard(lambda got: UDP in got and got.dport == 7):
                    found[getattr(each[IP], field)] = number
            return len(found) == len(clients)

        wait_until(has_all, 20)
        ways.append(found)
    assert ways[0] == ways[1]
    return ways[0]


def await_causes(rig, *wanted):
    wait_until(lambda: faults_once(rig, is_down=bool(wanted)) == list(wanted), 20)


def test_a_pool_spreads_flows_and_moves_only_those_of_a_dead_appliance(rig):
    generation = rig.set_up([POOL])
    wait_until(lambda: rig.echoes(7, patience=0.3), 20)
    before = owners(rig)
    assert all(list(before.values()).count(number) > 15 for number in range(3))
    switch(rig, "down", 1)
    cause = "no probe comes through the appliance{} of PM 'box'; traffic {}"
    await_causes(rig, cause.format(" behind to1", "goes to the others"))
    rig.head.stop()
    rig.head.start()
    health = api.ReadHandler(generation.key, generation.stamp, "box", "health")
    assert rig.head.do(health).text == "to0 from0 up\nto1 from1 down\nto2 from2 up"
    after = owners(rig)
    assert all(after[each] == was if was != 1 else after[each] != 1 for each, was in before.items())
    switch(rig, "down", 0), switch(rig, "down", 2)
    await_causes(rig, cause.format("s behind to0 and to1 and to2", "is dropped"))
    assert rig.blocks(7) and rig.head.counters(generation)["box.appliance-down"]
    for number in range(3):
        switch(rig, "up", number)
    await_causes(rig)
    assert owners(rig) == before


def test_an_appliance_serves_one_service(rig):
    rig.set_up([external("open")], only="udp")
    other = rig.design([external("open")], only="tcp", service="2")
    assert "the appliance behind from0 serves service 1" in rig.refusal(other)
    wait_until(lambda: rig.echoes(7, patience=0.3), 20)
