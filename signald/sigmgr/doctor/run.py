"""Runs the checks, and prints what they find."""

import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import ip_address

import msgspec

from flowsig.nslp.model import Platform
from flowsig.runtime import terminal
from flowsig.runtime.errors import StartError
from flowsig.runtime.process import pidfile
from flowsig.runtime.security import tls
from flowsig.runtime.security.tls import Role
from flowsig.runtime.settings import Settings
from signald.sigmgr import backup
from signald.sigmgr.doctor import firewall, local, mtu, neighbours, wireguard
from signald.sigmgr.doctor.findings import Finding, HostFacts, Probed, Status
from signald.sigmgr.doctor.firewall import Packet
from signald.sigmgr.doctor.neighbours import Known

_COLOURS = {Status.FAILED: terminal.RED, Status.WARNING: terminal.YELLOW}
_MAX_THREADS = 32


def _probe(settings: Settings) -> Probed:
    command = [sys.executable, "-P", "-m", "flowstream.probe", "-c", str(settings.path)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartError(f"the probe of the kernel ended with status {done.returncode}: {last}")
    return msgspec.json.decode(done.stdout, type=Probed)


def _others(settings: Settings, known: Known) -> Iterator[Finding]:
    """Checks that the other platforms and the brokers answer, and measures the paths' MTU."""
    try:
        own = tls.Credentials.of(settings, platform=True)
    except StartError:
        own = None  # the check of certificates says why
    platforms = sorted(known.platforms, key=lambda each: each.name)
    brokers = [Platform("", each, settings.broker.port) for each in settings.broker.addresses]
    paths = sorted(known.tunnels) or [("", each.address) for each in platforms]
    if not platforms:
        remedy = "name some: `sigmgr doctor NAME@ADDRESS...`"
        yield Finding("neighbours", Status.UNKNOWN, "no service names another platform", remedy)
        yield Finding("mtu", Status.UNKNOWN, "there is no other platform to measure the way to")
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        started = [
            pool.map(partial(neighbours.reach, settings, own, Role.PLATFORM), platforms),
            pool.map(partial(neighbours.reach, settings, own, Role.BROKER), brokers),
            pool.map(lambda ends: mtu.of_path(*ends), paths),
        ]
        for findings in started:
            yield from findings


def _arrivals(host: HostFacts, known: Known) -> Iterator[Packet]:
    """Yields a sample of each kind of packet that the firewall must let in."""

    def packets(protocol: str, port: int, address: str, source: str | None) -> Iterator[Packet]:
        own = ip_address(address)
        version = ip_address(source).version if source else own.version
        if own.is_unspecified:
            yield Packet(protocol, port, version, None, source, None)
        elif not own.is_loopback and version == own.version:
            yield Packet(protocol, port, version, address, source, host.nic_of(address))

    section = host.settings.signald
    yield from packets("tcp", section.service_api_port, section.service_api_addr, None)
    sources: list[str | None] = [*sorted(each.address for each in known.platforms)]
    for source in sources or [None]:
        for protocol in ("tcp", "udp"):
            yield from packets(protocol, section.sigmgr_api_port, section.sigmgr_api_addr, source)
    if host.settings.starts_flowstream:
        anywhere = "::" if ":" in section.sigmgr_api_addr else "0.0.0.0"
        tunnels: list[tuple[str, str | None]] = [*sorted(known.tunnels)]
        for address, peer in tunnels or [(anywhere, None)]:
            yield from packets("udp", host.settings.flowstream.tunnel_port, address, peer)
        port = host.settings.flowstream.replication_port
        for source in sorted(known.siblings) if host.settings.flowstream.replication else ():
            yield from packets("tcp", port, section.sigmgr_api_addr, source)


def _firewall(host: HostFacts, known: Known, listings: dict[str, str]) -> Iterator[Finding]:
    packets = list(_arrivals(host, known))
    if not listings:
        text, remedy = "its rules cannot be read", "install nftables, and run this as root"
        yield Finding("firewall", Status.UNKNOWN, text, remedy)
    elif found := [judge for each in packets if (judge := firewall.judge(listings, each))]:
        yield from found
    else:
        ports = dict.fromkeys(f"{each.l4proto.upper()} {each.dport}" for each in packets)
        yield Finding(
            "firewall", Status.OK, f"it lets in {', '.join(ports) or 'all that is needed'}"
        )


def examine(settings: Settings, hints: list[str]) -> Iterator[Finding]:
    named = [backup.platform_of(each, settings.signald.sigmgr_api_port) for each in hints]
    host = HostFacts(settings, _probe(settings), pidfile.living(settings.sigmgr.run_dir))
    for check in (local.kernel, local.rights, local.ports, local.certificates, local.clock):
        yield from check(host)
    try:
        known = neighbours.stored(settings)
    except StartError as error:
        known = Known(set(), set())
        yield Finding("neighbours", Status.UNKNOWN, str(error), "as root, see signald's log")
    known.platforms.update(each for each in named if each.name != settings.platform_id)
    yield from _others(settings, known)
    listings = firewall.read_rules()
    yield from _firewall(host, known, listings)
    yield wireguard.check(host, listings)
    yield from local.xdp(host)


def run(settings: Settings, hints: list[str], *, as_json: bool) -> int:
    screen, findings = terminal.Terminal(sys.stdout), []
    for each in examine(settings, hints):
        findings.append(each)
        if not as_json:
            line = f"{each.status:<8} {each.check:<13} {each.text}"
            screen.lines(line, colour=_COLOURS.get(each.status, ""))
            if each.remedy:
                screen.lines(f"{'':<22} remedy: {each.remedy}")
    is_ok = all(each.status is not Status.FAILED for each in findings)
    if as_json:
        head = {"version": 1, "platform": settings.platform_id, "ok": is_ok}
        screen.lines(json.dumps(head | {"findings": [each._asdict() for each in findings]}))
    return 0 if is_ok else 1
