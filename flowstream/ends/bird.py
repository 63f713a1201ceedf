"""Writes BIRD's configuration and starts it. It speaks BGP and BFD for Flowsig, and takes no route.

A replica's priority becomes the MED of its routes, so a router has a standby's at hand.
"""

import codecs
import contextlib
import hashlib
import re
import socket
import stat
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv4Network, IPv6Network, ip_address
from pathlib import Path
from typing import NamedTuple

from flowsig.pipeline.errors import Refusal
from flowsig.runtime.settings import FlowstreamSection
from flowstream.ends.speaker import GIVEN_UP, Speaker
from flowstream.host.network import IpAddress
from flowstream.replicas.sessions import MISSES

_MAX_PRIORITY = 255
_ANSWER_SECONDS, _RELOAD_SECONDS = 0.5, 10.0
_PASSWORD = re.compile(rb'[^"\\\x00-\x1f\x7f-\xff]{1,80}')
"""Linux takes 80 bytes, and BIRD's versions differ in how they read the two signs."""
_LAST_LINE = re.compile(rb"^(?!0001)[0-9]{4} .*\n", re.MULTILINE)
"""It ends a reply on BIRD's control socket. The greeting has the code 0001."""


class Announced(NamedTuple):
    """A prefix that routers on this NIC are to send to `own`."""

    nic: str
    own: IpAddress
    prefix: IPv4Network | IPv6Network
    heartbeat_ms: int

    @property
    def name(self) -> str:
        return _name("route", self.nic, self.own, self.prefix)


class Bird(Speaker):
    program, package = "bird", "bird2"

    def __init__(self, run_dir: Path, settings: FlowstreamSection) -> None:
        super().__init__(run_dir)
        self._settings, self._socket = settings, self._folder / "socket"
        self._reloads, self._is_reload_due = ThreadPoolExecutor(1, "bird"), False

    def neighbours(self, nic: str, own: IpAddress) -> dict[IpAddress, int]:
        """Returns the AS of each configured router that this interface can talk to."""
        listed = self._settings.bgp_neighbours if self._settings.bgp_as else ()
        here = {ip_address(address): number for at, address, number in listed if at == nic}
        return {address: each for address, each in here.items() if address.version == own.version}

    def set_priority(self, name: str, priority: int) -> None:
        self._write(name, f"define {name} = {priority};\n")
        self._reload()

    def run(self, routes: Collection[Announced]) -> None:
        """Starts, reloads or stops it, as far as need be. Each route must have a priority."""
        if not routes:
            self.stop()
            return
        options = ("-c", str(self._file), "-s", str(self._socket), "-P", str(self._pid_file()))
        self._run("".join(f"{each}\n" for each in self._lines(routes)), options, self._protocols)

    def unheard(self, routes: Collection[Announced]) -> set[tuple[str, IpAddress]] | None:
        """Returns each NIC and address that has no session, or None if BIRD is busy."""
        lines = self._protocols().splitlines() if routes else []
        if routes and not lines and self._pid():
            return None
        standing = " ".join(each for each in lines if "Established" in each)
        return {
            place
            for place in {(each.nic, each.own) for each in routes}
            if not any(_name("peer", *place, e) in standing for e in self.neighbours(*place))
        }

    def _reload(self) -> None:
        """Asks by the socket, as BIRD loses a signal that comes during a reload. Nothing waits."""
        if not self._is_reload_due:
            self._is_reload_due = True
            self._reloads.submit(self._configure)

    def _configure(self) -> None:
        self._is_reload_due = False
        self._ask("configure", _RELOAD_SECONDS)

    def _protocols(self) -> str:
        return self._ask("show protocols", _ANSWER_SECONDS)

    def _ask(self, command: str, seconds: float) -> str:
        """Returns the whole reply, or "" if none came."""
        reply = b""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as control:
            control.settimeout(seconds)
            control.connect(str(self._socket))
            control.sendall(f"{command}\n".encode())
            while not _LAST_LINE.search(reply) and (more := control.recv(1 << 16)):
                reply += more
        return reply.decode(errors="replace") if _LAST_LINE.search(reply) else ""

    def _lines(self, routes: Collection[Announced]) -> Iterator[str]:
        named = dict(sorted({each.name: each for each in routes}.items()))
        yield "# Flowsig writes this file anew whenever its routes change."
        yield "log syslog all;"
        yield f"router id {_router_id(min(routes, key=lambda e: (e.own.version, e.own)).own)};"
        yield from (f'include "{self._folder / name}";' for name in named)
        yield "protocol device {}"
        yield "protocol bfd {"
        for nic in sorted({each.nic for each in routes}):
            interval = min(each.heartbeat_ms for each in routes if each.nic == nic)
            yield f'    interface "{nic}" {{ interval {interval} ms; multiplier {MISSES}; }};'
        yield "}"
        for version in (4, 6):
            prefixes = sorted({str(e.prefix) for e in routes if e.own.version == version})
            listed = "".join(f" route {each} unreachable;" for each in prefixes)
            yield f"protocol static offered{version} {{ ipv{version};{listed} }}"
        for nic, own in dict.fromkeys((each.nic, each.own) for each in named.values()):
            here = [each for each in named.values() if (each.nic, each.own) == (nic, own)]
            for neighbour, number in self.neighbours(nic, own).items():
                yield from self._session(here, neighbour, number)

    def _session(self, routes: list[Announced], other: IpAddress, number: int) -> Iterator[str]:
        nic, own = routes[0].nic, routes[0].own
        yield f"protocol bgp {_name('peer', nic, own, other)} {{"
        yield f"    local {own} as {self._settings.bgp_as};"
        yield f"    neighbor {other} as {number};"
        if self._settings.bgp_password_file:
            yield f'    password "{_password(self._settings.bgp_password_file)}";'
        yield "    direct; strict bind yes; bfd yes;"
        # A router that kept the routes of a dead host would undo the failover.
        yield "    graceful restart off; long lived graceful restart off;"
        yield "    connect delay time 1; connect retry time 2; error wait time 1, 4;"
        yield f"    ipv{own.version} {{ import none; next hop self; export filter {{"
        for each in routes:
            offer = f"bgp_med = {_MAX_PRIORITY} - {each.name}; accept;"
            yield f"        if net = {each.prefix} && {each.name} != {GIVEN_UP} then {{ {offer} }}"
        yield "        reject;"
        yield "    }; };"
        yield "}"


def _password(file: Path) -> str:
    """Reads the key of TCP's MD5 signatures (RFC 2385). No message quotes it."""
    try:
        status = file.stat()
        is_small = stat.S_ISREG(status.st_mode) and status.st_size < 1000
        text = file.read_bytes().removeprefix(codecs.BOM_UTF8).strip() if is_small else b""
    except OSError as error:
        raise Refusal(f"bgp-password-file {file}: {error.strerror}") from None
    if status.st_mode & stat.S_IROTH:
        raise Refusal(f"bgp-password-file {file}: all users may read it; run `chmod o= {file}`")
    if not _PASSWORD.fullmatch(text):
        raise Refusal(
            f"bgp-password-file {file}: it must hold one line of up to 80 ASCII characters, "
            "with no double quote and no backslash"
        )
    return text.decode()


def _name(kind: str, *parts: object) -> str:
    """BIRD's names are short, and have only letters and digits."""
    return f"{kind}_{hashlib.sha256(' '.join(map(str, parts)).encode()).hexdigest()[:10]}"


def _router_id(own: IpAddress) -> IpAddress:
    return own if own.version == 4 else IPv4Address(hashlib.sha256(own.packed).digest()[:4])
