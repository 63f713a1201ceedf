"""The checks that need no other host: kernel, privileges, ports, certificates and clock."""

import ctypes
import errno
import os
import shlex
import socket
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from flowsig.runtime import privileges
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import pki, tls
from flowsig.runtime.server import family_of
from flowsig.runtime.settings import Settings
from signald.sigmgr.doctor.findings import Finding, HostFacts, Status

SET_THE_CLOCK = "run `timedatectl set-ntp true`, or chrony, on every host and at the authority"

_FEATURES = {
    "bpffs": ("the BPF file system", "CONFIG_BPF_SYSCALL"),
    "ebpf": ("Flowsig's eBPF programs", "CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_BPF"),
    "tunnel": ("VXLAN", "CONFIG_VXLAN (`modprobe vxlan`)"),
    "tcx": ("the tcx hook", "CONFIG_NET_XGRESS, or set `hook = tc` in [flowstream]"),
    "tc": ("the tc hook", "CONFIG_NET_SCH_INGRESS and CONFIG_NET_CLS_BPF"),
    "packet-sockets": ("packet sockets", "CONFIG_PACKET"),
    "rules": ("routing rules", "CONFIG_IP_MULTIPLE_TABLES"),
    "nftables": ("the rules that guard a forwarding host", "CONFIG_NF_TABLES_INET and `nft`"),
}
# capabilities(7). CAP_SYS_ADMIN takes in CAP_BPF and CAP_PERFMON.
_OF_THE_SUPERVISOR = {"CHOWN": 0, "DAC_OVERRIDE": 1, "KILL": 5, "SETGID": 6, "SETUID": 7}
_OF_FLOWSTREAM = {"NET_ADMIN": 12, "NET_RAW": 13, "SYS_ADMIN": 21}
_LOWER_UP = 0x10000
_CLOCK_UNSYNCHRONISED = 5
_RENEW_WITHIN = timedelta(days=30)


def kernel(host: HostFacts) -> Iterator[Finding]:
    if not host.settings.starts_flowstream:
        yield Finding("kernel", Status.OK, "a platform plugin takes flowstream's place")
        return
    tried = dict(host.probed.kernel)
    if cause := tried.pop("namespaces"):
        text = f"not tried, since no namespace can be made for the trial: {cause}"
        yield Finding("kernel", Status.UNKNOWN, text, "run this as root")
        return
    release = f"Linux {os.uname().release}"
    for feature, cause in tried.items():
        if cause:
            name, needs = _FEATURES[feature]
            remedy = f"use Linux 6.1 or later with {needs}; a container must allow it too"
            yield Finding("kernel", Status.FAILED, f"{release} refuses {name}: {cause}", remedy)
            return
    names = ", ".join(_FEATURES[each][0] for each in tried)
    yield Finding("kernel", Status.OK, f"{release} takes {names}")


def rights(host: HostFacts) -> Iterator[Finding]:
    settings, problems = host.settings, []
    status = Path("/proc/self/status").read_text()
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    needed = _OF_THE_SUPERVISOR | (_OF_FLOWSTREAM if settings.starts_flowstream else {})
    if missing := [f"CAP_{name}" for name, bit in needed.items() if not held >> bit & 1]:
        remedy = "run sigmgr as root; in a container, grant these capabilities"
        problems.append((f"this process lacks {', '.join(missing)}", remedy))
    try:
        privileges.ids_of(settings.sigmgr.user)
    except StartError as error:
        problems.append((str(error), "make the user with `useradd --system`, or name another"))
    sections = (settings.signald, settings.transportd, settings.flowstream, settings.sigmgr)
    written = {settings.sigmgr.run_dir, settings.sigmgr.state_dir, *(each.log for each in sections)}
    for path in sorted(written) if not missing else ():
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
            problems.append((f"cannot write {path}", f"mend {nearest}, or set another path"))
        elif path == settings.sigmgr.state_dir and os.statvfs(nearest).f_bavail == 0:
            problems.append((f"the disk of {path} is full", "make room"))
    for text, remedy in problems:
        yield Finding("privileges", Status.FAILED, text, remedy)
    if not problems:
        yield Finding("privileges", Status.OK, "sigmgr has the capabilities and folders it needs")


class Listener(NamedTuple):
    daemon: str
    key: str
    protocol: str
    address: str
    port: int


def listeners(settings: Settings) -> list[Listener]:
    own, metrics = settings.signald, settings.metrics
    nni = own.sigmgr_api_addr, own.sigmgr_api_port
    measured = ("signald", "transportd", *["flowstream"] * settings.starts_flowstream)
    return [
        Listener("signald", "service-api-port", "tcp", own.service_api_addr, own.service_api_port),
        Listener("transportd", "sigmgr-api-port", "tcp", *nni),
        Listener("transportd", "sigmgr-api-port", "udp", *nni),
        *(
            Listener(each, f"{each}-port", "tcp", metrics.address, getattr(metrics, f"{each}_port"))
            for each in measured
            if metrics.serve
        ),
    ]


def _bind_error(listener: Listener) -> int:
    kind = socket.SOCK_STREAM if listener.protocol == "tcp" else socket.SOCK_DGRAM
    try:
        with socket.socket(family_of(listener.address), kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
            probe.bind((listener.address, listener.port))
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def _port_problems(host: HostFacts) -> Iterator[tuple[Status, str, str]]:
    settings = host.settings
    for each in listeners(settings):
        where = f"{each.protocol.upper()} port {each.port} of {each.address}"
        error, should_run = _bind_error(each), "sigmgr" in host.running
        if error == errno.EADDRNOTAVAIL:
            remedy = f"give it to a NIC, or put another into {settings.path}"
            yield Status.FAILED, f"{each.address} is not an address of this host", remedy
        elif error == errno.EADDRINUSE and each.daemon not in host.running:
            remedy = f"`ss -{each.protocol[0]}lpn sport = :{each.port}` names it; or set {each.key}"
            yield Status.FAILED, f"another program has {where}", remedy
        elif error not in (0, errno.EADDRINUSE):
            yield Status.FAILED, f"cannot bind {where}: {os.strerror(error)}", f"set {each.key}"
        elif not error and should_run:
            remedy = f"run `sigmgr restart`, and see {settings.sigmgr.log}"
            yield (
                Status.FAILED,
                f"sigmgr runs, but {each.daemon} does not listen on {where}",
                remedy,
            )
    if ip_address(settings.signald.sigmgr_api_addr).is_loopback:
        text = "sigmgr-api-addr is on loopback, where no other platform can reach it"
        yield Status.WARNING, text, "put the address of the control interface there"
    if not settings.starts_flowstream:
        return
    if host.probed.tunnel:
        text, _, remedy = host.probed.tunnel.partition("; ")
        yield Status.FAILED, text, remedy or "rename that device"
    own = settings.flowstream
    for name in (*settings.nics, *own.wire_nics, *own.appliance_nics, *own.xdp_nics, *own.protect):
        nic = host.probed.nics.get(name)
        if nic is None:
            remedy = f"this host has {', '.join(host.probed.nics)}"
            yield Status.FAILED, f"{settings.path} names the NIC {name}, which is missing", remedy
        elif not nic.flags & _LOWER_UP:
            yield Status.WARNING, f"{name} is down or has no carrier", "bring it up"
        elif (
            name in settings.nics and (address := settings.nics[name].address) not in nic.addresses
        ):
            yield Status.FAILED, f"{address} is not on {name}", f"correct [nic {name}]"


def xdp(host: HostFacts) -> Iterator[Finding]:
    """Says which of the xdp-nics cannot have XDP, and which other NICs could."""
    listed = host.settings.flowstream.xdp_nics
    nics = {name: nic for name, nic in host.probed.nics.items() if not name.startswith("flowsig")}
    for name in listed:
        if name in nics and (cause := nics[name].without_xdp):
            yield Finding("xdp", Status.WARNING, cause, "mend that, or take it out of xdp-nics")
    able = [name for name, nic in nics.items() if not nic.without_xdp]
    used, unused = ([each for each in able if (each in listed) == kind] for kind in (True, False))
    parts = [f"it is on for {', '.join(used)}"] * bool(used)
    parts += [f"it would work on {', '.join(unused)}, if named in xdp-nics"] * bool(unused)
    yield Finding("xdp", Status.OK, "; ".join(parts) or "no NIC can have it, so all runs in tc")


def ports(host: HostFacts) -> Iterator[Finding]:
    problems = dict.fromkeys(_port_problems(host))
    yield from (Finding("ports", *each) for each in problems)
    if not problems:
        numbers = ", ".join(map(str, sorted({each.port for each in listeners(host.settings)})))
        state = "the daemons listen on" if host.running else "the daemons do not run; free are"
        yield Finding("ports", Status.OK, f"{state} {numbers}")


def _certificate_problems(settings: Settings) -> Iterator[tuple[Status, str, str]]:
    files, name = tls.files_of(settings, platform=True), shlex.quote(settings.platform_id)
    sign = f"where the authority is: sigmgr pki sign platform {name} --via 'ssh USER@HOST'"
    if not files.request.exists():
        sign = f"sigmgr init platform {name} {settings.signald.sigmgr_api_addr}; then, {sign}"
    if settings.signald.key_log:
        yield Status.WARNING, "key-log gives the signalling's secrets away", "take the key out"
    if missing := [each for each in files[:3] if not os.path.exists(each)]:
        yield Status.FAILED, f"there is no {missing[0]}", sign
        return
    if not os.access(files.key, os.R_OK):
        yield Status.UNKNOWN, f"cannot read {files.key}", "run this as root"
        return
    if files.key.stat().st_mode & 0o007:
        remedy = f"chmod 600 {shlex.quote(str(files.key))}"
        yield Status.WARNING, f"{files.key} is open to every user", remedy
    try:
        cause = tls.Credentials(settings, platform=True).validation_error()
        end = pki.read_certificates(files.certificate)[0].not_valid_after_utc
    except StartError as error:
        yield Status.FAILED, str(error), sign
        return
    if cause:
        yield Status.FAILED, cause, SET_THE_CLOCK if "not yet valid" in cause else sign
    elif end < datetime.now(UTC) + _RENEW_WITHIN:
        yield Status.WARNING, f"{files.certificate} ends on {end:%F}", sign
    else:
        yield Status.OK, f"that of platform {settings.platform_id} is good until {end:%F}", ""


def certificates(host: HostFacts) -> Iterator[Finding]:
    if host.settings.signald.security == "none":
        text = "with `security = none`, whoever can connect is an administrator"
        yield Finding("certificates", Status.WARNING, text, "take that line out of [signald]")
    else:
        yield from (Finding("certificates", *each) for each in _certificate_problems(host.settings))


def clock(host: HostFacts) -> Iterator[Finding]:
    """Checks the clock.

    Platforms need the time only for certificates, so no other host is asked.
    """
    now = datetime.now(UTC)
    reads = f"it reads {now:%F %R} UTC"
    try:
        own = pki.read_certificates(tls.files_of(host.settings, platform=True).certificate)
    except StartError:
        own = []
    if own and now < (start := own[0].not_valid_before_utc):
        text = f"{reads}, but this host's certificate was made after {start:%F %R}"
        yield Finding("clock", Status.FAILED, text, SET_THE_CLOCK)
    # With no mode set in its struct timex, adjtimex(2) only reads.
    elif (state := ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))) < 0:
        yield Finding("clock", Status.UNKNOWN, f"{reads}; the kernel will not say if that is right")
    elif state == _CLOCK_UNSYNCHRONISED:
        yield Finding("clock", Status.WARNING, f"{reads}, and is not synchronised", SET_THE_CLOCK)
    else:
        yield Finding("clock", Status.OK, f"{reads}, and is synchronised")
