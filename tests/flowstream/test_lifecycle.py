"""Refusals, updates, restarts, a changing host, and what is left afterwards."""

import contextlib
import errno
import itertools
import json
import os
import threading
import time

import msgspec
import pytest
from scapy.layers.inet import UDP

from flowsig.bpf.maps import Map
from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind, Direction, Interface
from flowsig.runtime.errors import StartError
from flowstream.maps import pins
from tests.flowstream.rig import Rig, in_a_row, wait_until, wall, with_fpro, with_interface

MIRROR = ("mirror", "Mirror", "udp port 7")
HOOKS = pytest.mark.parametrize("hook", ["auto", "tc"])


def chain_programs(node):
    """The ids of those that it has loaded, as bpftool sees them."""
    loaded = json.loads(node.run("bpftool -j prog show"))
    state = json.loads(node.run(f"bpftool -j map show pinned {node.pin_dir}/v2/fs_state"))["id"]
    return [p["id"] for p in loaded if p.get("name") == "fs_chain" and state in p["map_ids"]]


def faults(node):
    return [each.cause for each in node.do(api.Health()).faults]


@contextlib.contextmanager
def steady_traffic(rig):
    """Numbered datagrams go to the server and back, one after the other: any loss stops them."""
    assert rig.echoes(7)
    client, server = rig.udp_pair(7)
    stop, outcome = threading.Event(), []

    def exchange():
        for number in range(10**7):
            client.send(number.to_bytes(4))
            server.sendto(*server.recvfrom(4))
            if client.recv(4) != number.to_bytes(4) or stop.is_set():
                break
        outcome.append(stop.is_set() and number > 10)

    thread = threading.Thread(target=exchange)
    thread.start()
    try:
        yield
        time.sleep(0.02)
    finally:
        stop.set()
        thread.join()
        client.close()
        server.close()
    assert outcome == [True]


REFUSED = {
    "there is no NIC 'eth7'": lambda rig: with_interface(rig.design(), 0, 0, nic="eth7"),
    "the address 10.9.9.9 is not on eth0: eth0 has 10.0.0.2": lambda rig: with_interface(
        rig.design(), 0, 0, address="10.9.9.9"
    ),
    "the address 10.1.0.1 is not on eth0: it is on eth1": lambda rig: with_interface(
        rig.design(), 0, 0, address="10.1.0.1"
    ),
    "peer 10.1.0.2 leaves by eth1, not eth0": lambda rig: with_interface(
        rig.design(), 0, 1, nic="eth0", address="10.0.0.2"
    ),
    "no route from 10.1.0.1 to the tunnel's peer 10.9.9.9": lambda rig: with_interface(
        rig.design(), 1, 0, address="10.9.9.9"
    ),
    "lo is not an Ethernet device": lambda rig: with_interface(
        rig.design(), 0, 0, nic="lo", address="127.0.0.1"
    ),
    "a WIRE needs eth0 among wire-nics": lambda rig: rig.design(wire=True),
    "'a-out' is a WIRE, but the service is routed": lambda rig: with_interface(
        rig.design(), 0, 1, config="WIRE"
    ),
    "PM 'x': unknown PM type 'Firewal'; did you mean 'Firewall'": lambda rig: rig.design(
        [("x", "Firewal", "")]
    ),
    "PM 'wall': rule 1": lambda rig: rig.design([wall("tcp prot 80")]),
    "a wire changes no frame": lambda rig: rig.design(
        wire=True, actions=[Action("r", ActionKind.REDIRECT, "a-in", address="10.3.0.2")]
    ),
    "at most 128 PMs": lambda rig: rig.design([wall("", f"w{n}") for n in range(129)]),
    "at most 15 Mirrors": lambda rig: rig.design([(f"m{n}", "Mirror", "") for n in range(16)]),
    "more than 256 prefix lengths": lambda rig: rig.design(
        only="tcp and src port 1-65535 and dst port 1-65535 or udp and src net 10.0.0.0/8"
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause_and_leaves_nothing(three, cause):
    assert cause in three.refusal(REFUSED[cause](three))
    assert three.head.do(api.List()).shares == ()
    assert three.head.leftovers() == []


def test_the_longest_row_of_mirrors_still_answers_an_expired_ttl(one):
    generation = one.set_up([(f"m{n}", "Mirror", "") for n in range(15)])
    assert "Time to live exceeded" in one.client.run("ping -c1 -W1 -t1 10.1.0.2", check=False)
    assert one.head.counters(generation)["m14.copied"] == 1


def test_each_of_the_most_pms_counts_for_itself(one):
    generation = one.set_up([wall(f"udp dst port {1000 + n}", f"w{n}") for n in range(128)])
    assert one.echoes(7)
    assert one.blocks(1100)
    counters = one.head.counters(generation)
    assert [counters[f"w{n}.passed"] for n in range(128)] == [3] * 100 + [2] * 28
    assert [n for n in range(128) if counters[f"w{n}.dropped"]] == [100]


def test_a_thousand_rules_load(one):
    rules = ",".join(f"deny udp dst port {2000 + n} and dst net 10.1.0.0/24" for n in range(1000))
    one.set_up([wall(f"{rules}, allow all")])
    assert one.blocks(2999)
    assert one.echoes(3000)


def test_a_tunnel_id_in_use_has_a_code(three):
    first = three.prepare(three.design(only="tcp"))
    second = msgspec.structs.replace(three.design(only="udp"), tunnel_ids=first.tunnel_ids)
    assert three.head.ask(api.Prepare(share_of(second, 0))).code == "tunnel-id-taken"
    three.activate(first)
    assert "fs_tunnels" in three.head.leftovers()


def test_a_pm_that_is_not_required_is_bypassed_with_a_note(one):
    generation = one.design([("odd", "Transcoder", "", False), wall("udp port 9")])
    (note,) = one.head.do(api.Prepare(share_of(generation, 0), activate=True)).notes
    assert note.startswith("PM 'odd' is not required, and is bypassed: unknown PM type")
    assert one.blocks(9)
    assert one.echoes(7)


def test_requests_may_be_repeated(one):
    generation = one.design([MIRROR])
    for _ in range(2):
        one.activate(one.prepare(generation))
    assert one.head.do(api.List()).shares == (
        api.Held(generation.key, generation.stamp, True, b"record"),
    )
    changed = msgspec.structs.replace(one.design(), stamp=generation.stamp)
    assert "has the stamp" in one.refusal(changed)
    for _ in range(2):
        one.remove(generation)
    assert "no share of" in one.head.ask(api.Activate(generation.key, generation.stamp)).cause


def test_replies_go_back_by_the_ingress_whose_filter_they_mirror(one):
    generation = one.design([wall("", "first")], only="udp dst port 7")
    fpro = generation.fpr.fpros[0]
    second = Interface("a-in2", "eth0", Direction.INGRESS, fpro.interfaces[0].address)
    pms, connections = in_a_row(second, [wall("", "second")], fpro.interfaces[1])
    only = Action("only2", ActionKind.FILTER, "a-in2", pattern="udp dst port 8")
    generation = with_fpro(
        generation,
        0,
        interfaces=(*fpro.interfaces, second),
        pms=fpro.pms + pms,
        connections=fpro.connections + connections,
        actions=(*fpro.actions, only),
    )
    one.activate(one.prepare(generation))
    assert all(one.echoes(port) for port in (7, 8, 8))
    counters = one.head.counters(generation)
    assert (counters["first.passed"], counters["second.passed"]) == (2, 4)


def test_updates_lose_no_packet_and_unchanged_pms_keep_their_state(three):
    old = three.set_up([MIRROR, wall("udp port 100")])
    with steady_traffic(three):
        for step, only in zip(range(12), itertools.cycle(("udp", "udp dst port 1-9", None))):
            new = three.set_up([MIRROR, wall(f"udp port {101 + step}")], only=only)
            time.sleep(0.005)
            three.remove(old)
            old = new
    counters = three.head.counters(new)
    assert counters["mirror.copied"] == counters["forwarded"] + counters["returned"]
    assert counters["wall.passed"] < counters["mirror.copied"]
    assert [each.active for each in three.head.do(api.List()).shares] == [True]


def test_equal_chains_share_a_program_and_a_few_unused_ones_are_kept(monkeypatch):
    monkeypatch.setattr(pins, "MAX_KEPT_PROGRAMS", 2)
    with Rig(1) as rig:
        pms = [wall("tcp")]
        services = [rig.set_up(pms, only=f"udp dst port {n}", service=f"{n}") for n in (7, 8)]
        (program,) = chain_programs(rig.head)
        rig.remove(services[0])
        assert rig.echoes(8)
        rig.remove(services[1])
        assert rig.blocks(8)
        rig.set_up(pms, only="udp dst port 7")
        assert rig.echoes(7) and chain_programs(rig.head) == [program]
        for port in range(4):
            rig.remove(rig.set_up([wall(f"tcp port {port}")], only="tcp", service="brief"))
        # The one in use is no longer among those that are kept, and must stay all the same.
        wait_until(lambda: len(chain_programs(rig.head)) == 3)
        assert rig.echoes(7)
        rig.head.stop()
        wait_until(lambda: chain_programs(rig.head) == [program])
        rig.head.start()


@HOOKS
def test_a_restart_adopts_everything_and_loses_no_packet(hook):
    with Rig(2, hook=hook) as rig:
        wide = rig.set_up([wall("all")], service="wide")
        old = rig.set_up([wall("all")], only="udp")
        new = rig.set_up([MIRROR], only="udp")
        shut = rig.prepare(rig.design(only="udp dst port 7", service="shut"))
        listed, programs = rig.head.do(api.List()), chain_programs(rig.head)
        with steady_traffic(rig):
            for node in rig.platforms:
                node.stop()
                node.start()
        assert rig.head.do(api.List()).shares == listed.shares
        assert rig.head.do(api.List()).instance != listed.instance
        wait_until(lambda: not set(programs) & set(chain_programs(rig.head)))
        counted = [rig.head.counters(each)["forwarded"] for each in (wide, shut, new)]
        assert counted[:2] == [0, 0]
        assert rig.head.counters(new)["mirror.copied"] == 2 * counted[2]
        assert "overlaps" in rig.refusal(rig.design(only="udp", service="rival"))
        rig.remove(old)
        rig.activate(shut)
        assert rig.echoes(7)
        assert rig.head.counters(shut)["forwarded"] == 1


def test_death_at_any_write_is_mended_by_the_next_start(monkeypatch):
    def update(rig, old, new):
        rig.activate(rig.prepare(new))
        rig.remove(old)

    def die_after(writes, *arguments):
        def counting(method):
            def counted(*given):
                if next(steps) == writes:
                    os._exit(1)
                return method(*given)

            return counted

        steps = itertools.count()
        for name in ("__setitem__", "discard"):
            monkeypatch.setattr(Map, name, counting(getattr(Map, name)))
        try:
            update(*arguments)
        finally:
            os._exit(0)

    with Rig(1) as rig:
        for writes in range(0, 200, 3):
            old = rig.set_up([MIRROR, wall("udp port 9")], only="ip4 udp")
            new = rig.design([MIRROR, wall("udp port 8")], only="ip4 udp dst port 1-15")
            if not (child := os.fork()):
                die_after(writes, rig, old, new)
            finished = os.waitpid(child, 0)[1] == 0
            assert rig.echoes(7)
            rig.head.stop()
            rig.head.start()
            assert rig.echoes(7)
            update(rig, old, new)
            assert rig.echoes(9)
            rig.clear()
            if finished:
                break
        assert finished
        assert writes > 20


def test_an_update_that_finds_no_memory_leaves_the_old_generation_running(one, monkeypatch):
    old, write, writes = one.set_up(only="udp"), Map.__setitem__, itertools.count()

    def failing(table, key, value):
        if table.spec.name == "fs_entries" and next(writes) == 3:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        write(table, key, value)

    monkeypatch.setattr(Map, "__setitem__", failing)
    reply = one.head.ask(api.Prepare(share_of(one.design([wall("all")]), 0), activate=True))
    assert reply.cause == "the kernel refused: Cannot allocate memory"
    assert [(each.stamp, each.active) for each in one.head.do(api.List()).shares] == [
        (old.stamp, True)
    ]
    assert one.echoes(7, 4)
    assert one.echoes(7, 6)


def test_pins_are_for_one_daemon_which_takes_over_from_any_layout():
    with Rig(1) as rig:
        with pytest.raises(StartError, match="another flowstream is running"):
            rig.head.start()
        rig.head.stop()
        (rig.head.pin_dir / "v999").mkdir()
        rig.head.start()
        assert [each.name for each in rig.head.pin_dir.glob("v*")] == ["v2"]


@HOOKS
def test_a_nic_that_is_made_again_is_attached_again(hook):
    with Rig(2, hook=hook) as rig:
        rig.set_up()
        assert faults(rig.head) == []
        rig.client.run("ip link set eth1 down")
        wait_until(lambda: faults(rig.head) == ["eth0 has no carrier"])
        for link in (0, 1):
            rig.nodes[link].run("ip link delete eth1")
            assert faults(rig.head) == [f"eth{link} is gone"]
            rig.plug(link)
            wait_until(lambda: faults(rig.head) == faults(rig.tail) == [])
            assert rig.echoes(7)
        rig.tail.run("ip link delete flowsig0")
        assert faults(rig.tail) == []
        assert rig.echoes(7)
        rig.head.run("ip route add 10.1.0.2 dev eth0")
        assert faults(rig.head) == [
            "the route to the tunnel's peer 10.1.0.2 leaves by eth0, not eth1"
        ]


def test_a_taken_port_names_the_device_that_has_it():
    with Rig(2, start=False) as rig:
        rig.head.run("ip link add theirs up type vxlan id 5 dstport 4789")
        rig.head.start()
        rig.tail.start()
        assert "UDP port 4789, for VXLAN, is taken by the device theirs" in rig.refusal(
            rig.design()
        )
        rig.head.run("ip link delete theirs")
        rig.set_up()
        assert rig.echoes(7)


@HOOKS
def test_other_filters_see_the_rest_and_outlive_a_flush(hook):
    with Rig(1, hook=hook) as rig:
        head = rig.head
        head.run(
            "ip link add copy up type veth peer name sink && ip link set sink up"
            " && tc qdisc add dev eth0 clsact"
            " && tc filter add dev eth0 ingress pref 5 protocol ip u32 match ip protocol 17 0xff"
            " action mirred egress mirror dev copy"
        )
        before = [head.run(f"tc {what} show dev eth1") for what in ("qdisc", "filter")]
        theirs, sink = head.run("tc filter show dev eth0 ingress"), head.tap("sink")
        generation = rig.set_up(only="udp dst port 7")
        assert head.do(api.Inspect(generation.key, generation.stamp)).hook.startswith("tc")
        assert rig.echoes(7)
        assert rig.blocks(8)
        assert [
            each[UDP].dport for each in sink.heard(lambda frame: frame.type == 0x0800, least=1)
        ] == [8]
        head.do(api.Flush())
        assert head.run("tc filter show dev eth0 ingress") == theirs
        assert [head.run(f"tc {what} show dev eth1") for what in ("qdisc", "filter")] == before
        assert "flowsig" not in head.run("ip link; bpftool net")
        assert (list(head.pin_dir.glob("v*")), head.do(api.List()).shares) == ([], ())
        assert rig.blocks(7)
        rig.set_up()
        assert rig.echoes(7)


def test_without_tcx_a_filter_that_runs_first_is_told_of():
    with Rig(1, hook="tc") as rig:
        rig.head.run("tc qdisc add dev eth0 ingress")
        rig.head.run("tc filter add dev eth0 ingress pref 1 u32 match ip protocol 6 0xff")
        (note,) = rig.head.do(api.Prepare(share_of(rig.design(), 0), activate=True)).notes
        assert "on eth0, other tc filters run first" in note
        assert rig.echoes(7)
