"""Many services, long routes, and how soon svcmgrd gets going."""

import os
import re
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from ipaddress import ip_address
from pathlib import Path

from msgspec.structs import replace

from bench import common, delay
from flowsig.bpf import programs, syscall
from flowsig.nslp.model import Action, ActionKind, Direction
from flowsig.nslp.uni import ListRequest
from flowstream.host.hooks import DISPATCHER
from tests.end_to_end.probes import eventually, listen
from tests.lab import Lab

FEW = 10
PACKETS = 100_000
PORT = 7000
BURST = 1000
DELAY_MS = 5
_ENABLE_STATS = 32


def address_of(number):
    return str(ip_address("198.19.1.0") + number)


def for_one_server(fpr, number):
    head = fpr.fpros[0]
    ingress = next(each for each in head.interfaces if each.direction is Direction.INGRESS)
    only = Action("only", ActionKind.FILTER, ingress.name, pattern=f"dst host {address_of(number)}")
    return fpr.with_fpro(0, replace(head, actions=(*head.actions, only)))


def setups(fpr, numbers):
    return [common.setup(for_one_server(fpr, number), f"s{number}") for number in numbers]


def setup_times(operator, fpr, spare, rounds):
    samples = []
    for number in range(spare, spare + rounds):
        (request,) = setups(fpr, [number])
        time.sleep(0.1)
        samples.append(operator.send(request))
        operator.send(common.deletion(fpr, request.service))
    return samples


def nanoseconds_a_packet(lab, fpr, count):
    """The kernel's account of the head's programs, with packets spread over `count` services."""
    head = fpr.fpros[0]
    nic = next(each.nic for each in head.interfaces if each.direction is Direction.INGRESS)
    index = lab.call(head.platform.name, socket.if_nametoindex, nic)
    dispatcher = lab.call(head.platform.name, programs.attached, index, DISPATCHER)
    if dispatcher is None:
        raise SystemExit("the cost of a packet can be read only with tcx (Linux 6.6)")

    def spent():
        text = Path(f"/proc/self/fdinfo/{dispatcher.descriptor}").read_text()
        return [int(re.search(rf"{name}:\s*(\d+)", text)[1]) for name in ("run_time_ns", "run_cnt")]

    targets = [(address_of(number * 7919 % count), PORT) for number in range(PACKETS)]
    sender = lab.socket("client", kind=socket.SOCK_DGRAM)
    # The kernel keeps the account for as long as this descriptor is open.
    accounting = syscall.bpf(_ENABLE_STATS, struct.pack("I", 0))
    with dispatcher, listen(lab, "0.0.0.0", PORT, socket.SOCK_DGRAM) as receiver:
        before = spent()
        for target in targets:
            sender.sendto(b"x" * 18, target)
        after = spent()
        os.close(accounting)
        assert receiver.recv(100)
    return (after[0] - before[0]) / (after[1] - before[1])


def resident_kib(lab, node):
    status = {name: Path(f"/proc/{pid}/status").read_text() for name, pid in lab.pids(node).items()}
    return {name: int(re.search(r"VmRSS:\s*(\d+)", text)[1]) for name, text in status.items()}


def kernel_kib(lab, node):
    descriptors = Path(f"/proc/{lab.pids(node)['flowstream']}/fdinfo").iterdir()
    found = (re.search(r"memlock:\s*(\d+)", each.read_text()) for each in descriptors)
    return sum(int(each[1]) for each in found if each) // 1024


def carries(lab, number):
    with (
        listen(lab, "0.0.0.0", PORT, socket.SOCK_DGRAM) as receiver,
        lab.socket("client", kind=socket.SOCK_DGRAM) as sender,
    ):
        receiver.settimeout(0.02)
        sender.sendto(b"x", (address_of(number), PORT))
        try:
            return bool(receiver.recv(10))
        except TimeoutError:
            return False


def many_services(options):
    fpr, many = common.route_of(options.file), options.services
    head = fpr.fpros[0].platform.name
    with Lab(options.file) as lab:
        lab.own("server", "198.19.0.0/16")
        operator = common.Operator(lab, fpr)
        times, costs, memory = {}, {}, {}
        operator.send(*setups(fpr, range(FEW)))
        for count in (FEW, many):
            if count == many:
                seconds = operator.send(*setups(fpr, range(FEW, many)), in_flight=64)
            time.sleep(2)
            times[count] = setup_times(operator, fpr, many, options.rounds)
            for busy in [*{FEW, count}] * 5:
                costs.setdefault((count, busy), []).append(nanoseconds_a_packet(lab, fpr, busy))
            memory[count] = resident_kib(lab, head) | {"kernel maps": kernel_kib(lab, head)}

        print(f"{many} services, each with a filter of its own")
        for (count, busy), found in sorted(costs.items()):
            cost, least = statistics.median(found), statistics.median(costs[FEW, FEW])
            figure = f"{cost:8.0f} ns ({min(found):.0f} to {max(found):.0f}) {cost / least:6.2f}x"
            common.show(f"a packet at the head: {count} stand, {busy} busy", figure)

        def reboot():
            lab.reboot(*(each.name for each in fpr.platforms))
            eventually(lambda: carries(lab, many - 1), 120)

        restoring = common.timed(reboot)
        operator.client.close()

        def all_active():
            listed = lab.call("operator", operator.client.send, ListRequest()).services
            return [each.state for each in listed] == ["active"] * many

        eventually(all_active, 120)
        assert all(carries(lab, number) for number in range(0, many, many // 50))

    common.show("set-ups a second, 64 in flight", f"{(many - FEW) / seconds:8.0f}")
    for count in (FEW, many):
        common.show_times(f"one more, with {count} standing", times[count])
    ratio = statistics.median(times[many]) / statistics.median(times[FEW])
    common.show(f"set-up time, {many} against {FEW}", f"{ratio:8.2f}x")
    for name, total in memory[many].items():
        each = (total - memory[FEW][name]) / (many - FEW)
        common.show(f"memory a service at the head: {name}", f"{each:8.1f} KiB")
    common.show("from a reboot of all until all carry traffic", f"{restoring:8.1f} s")


def chain_file(length):
    lines, names = [], [f"p{index}" for index in range(length)]
    for index, name in enumerate(names):
        lines += [
            f"platform-add {name} 192.0.2.{index + 1} 50002",
            f"interface-add external {name}in eth0 FromNetFront ingress 10.10.{index}.2",
            f"interface-add external {name}out eth1 ToNetFront egress 10.10.{index + 1}.1",
            f"interface-add internal {name}a in virtual ingress 1",
            f"interface-add internal {name}b out virtual egress 2",
            f"pm-add {name}wall builtin Firewall True none {name}a {name}b",
            f"pm-config-string {name}wall tcp port 23",
            f"pm-connect external {name}c1 {name}in {name}a",
            f"pm-connect internal {name}c2 {name}a {name}b {name}wall",
            f"pm-connect external {name}c3 {name}b {name}out",
            f"platform-config-interface {name} {name}in {name}out",
            f"platform-config-pm {name} {name}wall",
            f"platform-config-connection {name} {name}c1 {name}c2 {name}c3",
        ]
    lines += ["fpr-create long", f"fpr-build long {' '.join(names)}"]
    for index in range(1, length):
        near, far = names[index - 1], names[index]
        lines += [
            f"action-tun-downstream {near}down {far}up {near}out {far}in",
            f"action-tun-upstream {far}up {near}down {far}in {near}out",
            f"fpr-add-actions long {near} {near}down",
            f"fpr-add-actions long {far} {far}up",
        ]
    return "\n".join(lines)


def cpu_seconds(pids):
    files = (each for pid in pids for each in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(each.read_text().split()[0]) for each in files) / 1e9


def daemons_of(lab):
    return [pid for node in lab.show()["nodes"].values() for pid in node.get("pids", {}).values()]


def setup_rate(options):
    fpr, rates, costs = common.route_of(options.file), [], []
    with Lab(options.file) as lab:
        lab.own("server", "198.19.0.0/16")
        operator, pids = common.Operator(lab, fpr), daemons_of(lab)
        operator.send(*setups(fpr, range(FEW)))
        for first in range(FEW, 5 * BURST, BURST):
            requests, before = setups(fpr, range(first, first + BURST)), cpu_seconds(pids)
            rates.append(BURST / operator.send(*requests, in_flight=64))
            time.sleep(0.3)
            costs.append(1000 * (cpu_seconds(pids) - before) / BURST)
            assert carries(lab, first + BURST - 1)
    print(f"Five bursts of {BURST} set-ups, 64 in flight, each with a filter of its own")
    for label, each, form in (("a second", rates, ".0f"), ("ms of CPU time for one", costs, ".2f")):
        spread = f"{min(each):{form}} to {max(each):{form}}"
        common.show(label, f"{statistics.median(each):8{form}} ({spread})")


def round_trip(lab, near, far):
    """The seconds that TCP takes to connect from one platform to another."""
    with lab.socket(near.name) as probe:
        return common.timed(probe.connect, (far.address, far.port))


def long_route(options):
    print("Set-up by the route's length, with a firewall on each platform")
    medians = {}
    for length in (3, 20):
        with tempfile.NamedTemporaryFile("w", suffix=".svc") as file:
            print(chain_file(length), file=file, flush=True)
            fpr = common.route_of(file.name)
            with Lab(file.name) as lab:
                operator = common.Operator(lab, fpr)
                operator.send(common.setup(fpr))
                common.check_effect(lab, fpr)
                operator.send(common.deletion(fpr))
                samples = {0: setup_times(operator, fpr, 0, options.rounds)}
                with delay.between_platforms(lab, DELAY_MS / 1000):
                    assert round_trip(lab, *fpr.platforms[-2:]) > 2 * DELAY_MS / 1000
                    samples[DELAY_MS] = setup_times(operator, fpr, 0, options.rounds)
        for delay_ms, each in samples.items():
            common.show_times(f"{length} platforms, {delay_ms} ms apart", each)
            medians[length, delay_ms] = statistics.median(each)
    for delay_ms in (0, DELAY_MS):
        ratio = medians[20, delay_ms] / medians[3, delay_ms]
        common.show(f"20 against 3, {delay_ms} ms apart", f"{ratio:8.2f}x")


def start_of_svcmgrd(options):
    svcmgrd = Path(sys.executable).with_name("svcmgrd")
    commands = {
        "Python alone": [sys.executable, "-c", "pass"],
        "svcmgrd -k, with an empty file": [svcmgrd, "-k", os.devnull],
        "svcmgrd -k, setting the example up": [svcmgrd, "-k", options.file],
    }
    print("A whole run of a command, from its start to its exit")
    with Lab(options.file) as lab:
        environment = os.environ | {"SVCMGRD_CONF": str(lab.folder("operator") / "svcmgrd.conf")}

        def run(command):
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)

        for label, command in commands.items():
            samples = [lab.call("operator", common.timed, run, command) for _ in range(30)]
            common.show_times(label, samples)
