"""How long a PM takes to compile and load, and what a thousand of them take."""

import contextlib
import re
import statistics
import time
from pathlib import Path

from bench import common, scale
from bench.boxes import testbed
from bench.boxes.rules import BLOCKED_SOURCE, Rules
from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.compiler.ebpf import partition, tc
from flowsig.middleboxes.firewall import Firewall
from flowsig.nslp.model import Direction, Interface, Pm
from flowsig.pm.conntrack import tables as conntrack
from flowsig.pm.standalone import context
from flowsig.pm.tables import KernelTables

_PORTS = (Interface("a", "in", Direction.INGRESS), Interface("z", "out", Direction.EGRESS))


def _compile_and_load(module, shared):
    """The seconds of each step. Nothing is reused but the maps that a platform has."""
    with contextlib.ExitStack() as stack:
        marks = [time.perf_counter()]
        (part,) = partition.cut(context.StandaloneContext(module).whole)
        rows = module.rows()
        marks.append(time.perf_counter())
        maps = {
            each.name: stack.enter_context(contextlib.closing(Map.create(tc.map_spec(each))))
            for each in module.tables
        }
        tables = KernelTables(lambda table: maps[table.name], time.monotonic_ns)
        for table, content in rows.items():
            tables.fill(table, content)
        descriptors = {each.spec.name: each.descriptor for each in (*shared, *maps.values())}
        code = part.code
        stack.enter_context(Program.load("bench", code.link(descriptors), code.callbacks))
        marks.append(time.perf_counter())
    return marks[1] - marks[0], marks[2] - marks[1]


def load_times(count, is_stateful, rounds=15):
    """Medians, in milliseconds. Each round has other rules."""
    samples = []
    with contextlib.ExitStack() as stack:
        made = (Map.create(tc.map_spec(each)) for each in (context.STATE, *conntrack.ALL))
        shared = [stack.enter_context(contextlib.closing(each)) for each in made]
        for seed in range(rounds):
            pm = Pm("wall", "Firewall", _PORTS, Rules(count, 100 + seed).config(is_stateful))
            started = time.perf_counter()
            module = Firewall(pm)
            parsing = time.perf_counter() - started
            compiling, loading = _compile_and_load(module, shared)
            samples.append((parsing, compiling, loading, compiling + loading))
    names = ("parse_ms", "compile_ms", "load_ms", "compile_and_load_ms")
    medians = (round(1000 * statistics.median(each), 2) for each in zip(*samples, strict=True))
    return {"rules": count, "stateful": is_stateful, **dict(zip(names, medians, strict=True))}


def _kernel_kib():
    """Of the whole machine, as no process is charged for a pinned map."""
    text = Path("/proc/meminfo").read_text()
    names = ("SUnreclaim", "VmallocUsed", "Percpu")
    return sum(int(re.search(rf"{name}:\s*(\d+)", text)[1]) for name in names)


def many_pms(count, is_stateful, is_quiet):
    """Each is a firewall with ten rules that no other has, in a service of its own."""

    def request(number):
        pms = [("Firewall", Rules(10, 1000 + number).config(is_stateful))]
        fpr = scale.for_one_server(testbed.route(pms), number)
        return common.setup(fpr, f"s{number}")

    with testbed.Testbed() as bed:

        def memory():
            time.sleep(1)
            kernel = {"kernel": _kernel_kib()} if is_quiet else {}
            return scale.resident_kib(bed.lab, testbed.PLATFORM) | kernel

        requests = [request(number) for number in range(count + 1)]
        bed.operator.send(requests[0])
        before = memory()
        seconds = bed.operator.send(*requests[1:], in_flight=16)
        after = memory()
        for number in range(1, count + 1):
            good = testbed.datagram(destination=scale.address_of(number))
            bad = testbed.datagram(BLOCKED_SOURCE, scale.address_of(number))
            bed.exchange(good, [bad], bed.mac)
    return {
        "pms": count,
        "stateful": is_stateful,
        "seconds": round(seconds, 1),
        "kib_each": {name: round((after[name] - before[name]) / count, 1) for name in after},
    }
