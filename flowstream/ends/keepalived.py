"""Writes keepalived's configuration and starts it. It speaks VRRP (RFC 5798) for Flowsig.

Each floating address tracks a file that holds its priority, so a failover needs no reload.
"""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from flowsig.pipeline.errors import Refusal
from flowstream.host import commands
from flowstream.host.network import IpAddress

GIVEN_UP = 0
"""The priority with which a replica drops an address at once, and does not stand for it."""

_BASE_PRIORITY, _FAULT = 100, -254
"""keepalived adds a file's number to the first. The second puts the instance out of service."""
_WAIT_SECONDS, _POLL_SECONDS = 3.0, 0.005
_CAPABILITIES = "CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE CAP_SYS_NICE CAP_KILL"
_GLOBALS = """\
# Flowsig writes this file anew whenever its floating addresses change.
global_defs {
    vrrp_version 3
    vrrp_priority -20
    max_auto_priority -1
    vrrp_garp_master_delay 1
    vrrp_higher_prio_send_advert true
    dynamic_interfaces
}
"""


class Floating(NamedTuple):
    """One virtual router. Its first address has the family of `own`; others may follow."""

    nic: str
    own: IpAddress
    addresses: tuple[IpAddress, ...]
    peers: tuple[IpAddress, ...]
    heartbeat_ms: int

    @property
    def router_id(self) -> int:
        return int(self.addresses[0]) % 255 + 1

    @property
    def name(self) -> str:
        """No two routers of a platform may have the same."""
        return f"{self.nic.encode().hex()}-v{self.own.version}-{self.router_id}"


class Keepalived:
    """The platform's one keepalived, which may have been started by an earlier flowstream."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir.absolute() / "keepalived"
        self._file = self._folder / "keepalived.conf"

    def set_priority(self, name: str, priority: int) -> None:
        """Takes effect at once. It is safe to call beside the other methods."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._folder / f"{name}.draft"
        draft.write_text(f"{_FAULT if priority == GIVEN_UP else priority - _BASE_PRIORITY}\n")
        draft.replace(self._folder / name)

    def knows(self, name: str) -> bool:
        return (self._folder / name).exists()

    def forget(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def run(self, routers: Collection[Floating]) -> None:
        """Starts, reloads or stops it, as far as need be. Each router must have a priority."""
        if not routers:
            self.stop()
            return
        text = _GLOBALS + "".join(f"{line}\n" for each in routers for line in self._lines(each))
        pid = self._pid("main")
        if not (self._file.exists() and self._file.read_text() == text):
            draft = self._file.with_suffix(".draft")
            draft.write_text(text)
            draft.replace(self._file)
            if pid:
                os.kill(pid, signal.SIGHUP)
        if not pid:
            self._start()

    def stop(self) -> None:
        """Ends it. It takes its addresses off the NICs first."""
        for process in ("main", "vrrp"):
            if pid := self._pid(process):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
                self._wait_for(process, to_run=False)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        program = shutil.which("keepalived") or shutil.which("keepalived", path="/usr/sbin")
        if program is None:
            raise Refusal("a floating address needs keepalived; install it")
        files = [self._folder / f"{each}.pid" for each in ("main", "vrrp")]
        for each in files:
            each.unlink(missing_ok=True)
        options = (f"--use-file={self._file}", f"--pid={files[0]}", f"--vrrp_pid={files[1]}")
        properties = (f"CapabilityBoundingSet={_CAPABILITIES}", f"ReadWritePaths={self._folder}")
        command = (program, "--vrrp", *options)
        commands.start_daemon(command, "Flowsig's floating addresses", properties)
        # Until it has its child, the signal for a reload would end it.
        if not self._wait_for("vrrp", to_run=True):
            raise Refusal("keepalived ended at its start; the system's log has the cause")

    def _wait_for(self, process: str, to_run: bool) -> bool:
        deadline = time.monotonic() + _WAIT_SECONDS
        while bool(self._pid(process)) != to_run:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _pid(self, process: str) -> int:
        """Returns 0 unless the process lives, and is this platform's keepalived."""
        with contextlib.suppress(OSError, ValueError):
            pid = int((self._folder / f"{process}.pid").read_text())
            if bytes(self._file) in Path(f"/proc/{pid}/cmdline").read_bytes():
                return pid
        return 0

    def _lines(self, router: Floating) -> Iterator[str]:
        name, (first, *others) = router.name, router.addresses
        yield f"track_file {name} {{"
        yield f'    file "{self._folder / name}"'
        yield "}"
        yield f"vrrp_instance {name} {{"
        yield f"    interface {router.nic}"
        yield f"    virtual_router_id {router.router_id}"
        yield f"    priority {_BASE_PRIORITY}"
        # VRRP counts in hundredths of a second.
        yield f"    advert_int {max(round(router.heartbeat_ms / 10), 1) / 100:g}"
        # Unicast keeps it apart from other routers on the link that have the same id.
        yield f"    unicast_src_ip {router.own}"
        blocks = {
            "unicast_peer": router.peers,
            "virtual_ipaddress": [first],
            "virtual_ipaddress_excluded": others,
            "track_file": [name],
        }
        for title, items in blocks.items():
            if items:
                yield from (f"    {title} {{", *(f"        {each}" for each in items), "    }")
        yield "}"
