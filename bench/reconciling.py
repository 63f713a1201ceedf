"""What a broker with many services costs while nothing changes, and how soon it shows trouble.

Run as root: python -m bench.reconciling
"""

import argparse
import configparser
import os
import signal
import time

from bench import brokered, common
from flowlab import kernel
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from tests.end_to_end.probes import eventually, pings, setting
from tests.lab import SERVER

PROVIDERS = """
version = 1
client = "a1"
server = "b2"
peerings = [["a2", "b1", 2]]
[provider.alpha]
platforms = ["a1", "a2"]
brokers = {brokers}
[provider.beta]
platforms = ["b1", "b2"]
brokers = {brokers}
"""
REST = 5
"""Seconds for what a step has left to do."""


def show_idle(lab, label, seconds):
    """Of several brokers, it shows the busiest."""

    def used():
        return lab.cpu_seconds(lab.brokers, "svcbrokerd") + lab.cpu_seconds(["a1"], "signald")

    time.sleep(REST)
    before = used()
    time.sleep(seconds)
    *brokers, head = ((new - old) / seconds for new, old in zip(used(), before, strict=True))
    common.show(label, f"{max(brokers):8.1%} broker {head:8.1%} the head's signald")


def await_active(lab, count):
    def are_active():
        time.sleep(1)
        return [each.state for each in lab.services()] == count * ["active"]

    eventually(are_active, brokered.PATIENCE)
    assert pings(lab, SERVER, 10)


def show_delay(lab, label, cause, trouble, *arguments):
    """From the trouble until the end of the first `broker-show` that gives the cause."""

    def is_shown():
        return any(each.state == "degraded" and cause in each.cause for each in lab.services())

    seconds = common.timed(trouble, *arguments)
    seconds += common.timed(eventually, is_shown, brokered.PATIENCE)
    common.show(label, f"{seconds:8.2f} s")


def reload_with(lab, node, section, key, value):
    file, parser = lab.folder(node) / "sigmgr.conf", configparser.ConfigParser(interpolation=None)
    parser.read(file)
    parser[section][key] = value
    with file.open("w") as opened:
        parser.write(opened)
    # `sigmgr reload` would return some time after the platform has read the file.
    os.kill(lab.processes(node)["signald"], signal.SIGHUP)


def show_troubles(lab, count):
    """All services are on a2, and a3 is drained."""
    common.show("one broker-show", f"{common.timed(lab.services):8.2f} s")

    def is_undone():
        read = uni.ReadRequest(service="s0", pm="wall", handler="config")
        return lab.at_head(read).text.strip() == brokered.WALL.config

    reply = lab.at_head(uni.WriteRequest(service="s0", pm="wall", handler="config", value="icmp"))
    assert reply.outcome == "done", reply
    common.show("a hand edit is undone", f"{common.timed(eventually, is_undone, 60):8.2f} s")
    await_active(lab, count)

    cut = lab, "a2", "broker", "capacity", "1e6"
    show_delay(lab, "a cut offer is shown", "a2", reload_with, *cut)
    reload_with(lab, "a2", "broker", "capacity", "1e11")
    await_active(lab, count)

    old = setting(lab, "a2", "nic net1", "address")
    new = f"{old.rpartition('.')[0]}.99"
    lab.call("a2", kernel.ip, [f"address add {new} dev net1"])
    lab.call("a1", kernel.ip, [f"route add {new} dev net1"])
    renumbered = lab, "a2", "nic net1", "address", new
    show_delay(lab, "a renumbered NIC is shown", "another address", reload_with, *renumbered)
    common.show("  and then all are mended", f"{common.timed(await_active, lab, count):8.2f} s")

    def die_silently():
        # With its cables out, no neighbour sees a connection close.
        for nic in lab.nodes["a2"]["nics"]:
            lab.set_link("a2", nic, up=False)
        lab.kill("a2")

    show_delay(lab, "a dead platform is shown", "a2", die_silently)


def in_one_domain(lab, options, *, is_earlier):
    lab.fill(options.services)
    await_active(lab, options.services)
    show_idle(lab, "active", options.seconds)
    lab.do(api.Drain("a3"))
    assert len(lab.ask(api.Drain("a2")).remarks) == options.services
    show_idle(lab, "unmovable, on a drained platform", options.seconds)
    lab.do(api.Undrain("a2"))
    if is_earlier:
        lab.kill("a2")
    else:
        show_troubles(lab, options.services)
    eventually(lambda: all("moved" in each.cause for each in lab.services()), brokered.PATIENCE)
    show_idle(lab, "unmovable, on a lost platform", options.seconds)


def across_providers(lab, options):
    lab.fill(options.services)
    await_active(lab, options.services)
    show_idle(lab, "active, across two providers", options.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=1000, metavar="N")
    parser.add_argument("--seconds", type=float, default=20, help="for each share of a core")
    brokered.add_stores(parser)
    common.add_earlier(parser)
    options = parser.parse_args()
    common.describe_machine()
    room = "broker.capacity=1e11"
    for store in options.stores:
        numbers = ("", "2", "3")[: brokered.STORES[store][0]]
        quotas = [f"beta-broker{n}:peer alpha.max-services={options.services}" for n in numbers]
        for name, checkout in common.releases(options).items():
            print(f"{name}, {brokered.STORES[store][1]}; services: {options.services}")
            with brokered.lab_of(brokered.DOMAIN, store, checkout, room) as lab:
                in_one_domain(lab, options, is_earlier=bool(checkout))
            with brokered.lab_of(PROVIDERS, store, checkout, room, *quotas) as lab:
                across_providers(lab, options)


if __name__ == "__main__":
    main()
