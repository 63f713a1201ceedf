"""The middleboxes in c/: their settings, and how clang builds and libbpf loads them."""

import contextlib
import ctypes
import ctypes.util
import functools
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from ipaddress import IPv4Address
from pathlib import Path

from flowsig.bpf.programs import Hook, Program

_SOURCES = Path(__file__).with_name("c")
_MULTIPLIER = 0x9E3779B97F4A7C15
_TIMEOUT_TICKS = 300_000
"""Five minutes or more, at any rate of the kernel's tick."""


def is_possible():
    has_libbpf = ctypes.util.find_library("bpf") and Path("/usr/include/bpf").is_dir()
    return bool(shutil.which("clang") and has_libbpf)


def firewall(rules):
    """Takes `Rules.tuples`, and hashes each rule by the longer of its two prefixes."""
    bits = (16 * len(rules)).bit_length()
    buckets, groups, rows, loads = [len(rules)] * (1 << bits), {}, ["{ 0 }"], Counter()
    for number, (source, destination, protocol, low, high, allows) in reversed([*enumerate(rules)]):
        by_source = source.prefixlen > destination.prefixlen
        groups[int(source.netmask) * by_source, int(destination.netmask) * (not by_source)] = None
        key = int(source[0]) << 32 if by_source else int(destination[0])
        home = key * _MULTIPLIER % 2**64 >> 64 - bits
        ends = (int(each) for net in (source, destination) for each in (net[0], net.netmask))
        rows.append(_braced([*ends, low, high, buckets[home], protocol, int(allows)]))
        buckets[home] = number
        loads[home] += 1
    return "firewall", {
        "RULES": _listed(reversed(rows)),
        "GROUPS": _listed(map(_braced, groups)),
        "BUCKET_BITS": bits,
        "BUCKETS": _listed(buckets),
        "LONGEST_BUCKET": max(loads.values()),
    }


def nat(address):
    return "nat", {"ADDRESS": _number(address)}


def balancer(address, backends):
    return "balancer", {"ADDRESS": _number(address), "BACKENDS": _listed(map(_number, backends))}


def _number(address):
    return f"{int(IPv4Address(address))}u"


def _listed(items):
    return ", ".join(map(str, items))


def _braced(items):
    return f"{{ {_listed(items)} }}"


@functools.cache
def _built(name, settings, hook):
    headers = f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings.h").write_text(settings)
        command = ["clang", "-O2", "-g", "-Wall", "-target", "bpf", "-I", folder, "-I", headers]
        command += [f"-DIN_{hook.name}", "-c", _SOURCES / f"{name}.c", "-o", "-"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


@contextlib.contextmanager
def loaded(box, hook: Hook, own_address, egress, macs):
    """Yields the Program of what `firewall`, `nat` or `balancer` returned, with empty tables."""
    name, settings = box
    settings = settings | {
        "OWN_ADDRESS": _number(own_address),
        "EGRESS": egress,
        "NEXT_HOP_MACS": _listed(macs),
        "MULTIPLIER": f"{_MULTIPLIER}ull",
        "TIMEOUT_TICKS": _TIMEOUT_TICKS,
    }
    code = _built(name, "".join(f"#define {k} {v}\n" for k, v in settings.items()), hook)
    libbpf = ctypes.CDLL(ctypes.util.find_library("bpf"))
    libbpf.bpf_object__open_mem.restype = ctypes.c_void_p
    libbpf.bpf_object__next_program.restype = ctypes.c_void_p
    opened = ctypes.c_void_p(libbpf.bpf_object__open_mem(code, ctypes.c_size_t(len(code)), None))
    try:
        if not opened or libbpf.bpf_object__load(opened):
            raise SystemExit(f"libbpf could not load {name}.c")
        program = ctypes.c_void_p(libbpf.bpf_object__next_program(opened, None))
        yield Program(libbpf.bpf_program__fd(program))
    finally:
        libbpf.bpf_object__close(opened)
