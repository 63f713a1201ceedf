"""Writes keepalived's configuration and starts it. It speaks VRRP (RFC 5798) for Flowsig.

Each floating address tracks a file that holds its priority, so a failover needs no reload.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from flowstream.ends.speaker import GIVEN_UP, Speaker
from flowstream.host.network import IpAddress

_BASE_PRIORITY, _FAULT = 100, -254
"""keepalived adds a file's number to the first. The second puts the instance out of service."""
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


class TrackFiles(Speaker):
    """Priorities as keepalived's `track_file` reads them. An operator's own may follow these."""

    program = "track"

    def make_folder(self) -> None:
        """keepalived follows a file that comes later, but only in a folder that is there."""
        self._folder.mkdir(parents=True, exist_ok=True)

    def set_priority(self, name: str, priority: int) -> None:
        self._write(name, f"{_FAULT if priority == GIVEN_UP else priority - _BASE_PRIORITY}\n")

    def give_up(self) -> None:
        for each in list(self._folder.glob("*")):
            self.set_priority(each.name, GIVEN_UP)


class Keepalived(TrackFiles):
    program = package = "keepalived"
    processes = ("main", "vrrp")

    def run(self, routers: Collection[Floating]) -> None:
        """Starts, reloads or stops it, as far as need be. Each router must have a priority."""
        if not routers:
            self.stop()
            return
        text = _GLOBALS + "".join(f"{line}\n" for each in routers for line in self._lines(each))
        pids = (f"--pid={self._pid_file()}", f"--vrrp_pid={self._pid_file('vrrp')}")
        self._run(text, ("--vrrp", f"--use-file={self._file}", *pids), lambda: self._pid("vrrp"))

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
