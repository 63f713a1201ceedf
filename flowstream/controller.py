"""Answers the Platform API, and checks each new share against the host and its configuration."""

import errno
import logging
import time
from collections.abc import Collection
from ipaddress import ip_address, ip_network
from pathlib import Path

import msgspec

from flowsig.bpf.maps import possible_cpus
from flowsig.compiler.ir.types import Table
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Outlet, ServiceKey
from flowsig.nslp.platform_api import Reply
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.plan import ShareInterface
from flowsig.pm.classify.sets import most_bytes
from flowsig.runtime.errors import StartError
from flowsig.runtime.privileges import DEFAULT_USER
from flowsig.runtime.settings import FlowstreamSection, SignaldSection
from flowsig.text import quoted
from flowstream import guard, inspection
from flowstream.dataplane import DataPlane, flush
from flowstream.ends.bird import Bird
from flowstream.ends.keepalived import Keepalived, TrackFiles
from flowstream.host import multicast, protection
from flowstream.host.network import Endpoint, Network
from flowstream.host.nftables import NftError
from flowstream.maps import antispoof, counters
from flowstream.maps.nics import OWN_DEVICES
from flowstream.maps.pins import PinFolder
from flowstream.programs import layout
from flowstream.programs.enums import DispatchFlag
from flowstream.replicas.draining import Draining
from flowstream.shares import premises, transfers
from flowstream.shares.claims import ClaimPool
from flowstream.shares.recording.rings import Entry
from flowstream.shares.share import InstalledShare
from flowstream.wireguard import device as wireguard_device
from flowstream.wireguard.keys import Keyring

_CANNOT_CAPTURE = "cannot capture: the platform's memory for captures is full"

log = logging.getLogger(__name__)


class _Envelope(msgspec.Struct):
    id: int = 0
    version: int = api.VERSION


class Controller:
    """Owns the data plane, and turns each request into calls on it. Any failure becomes a Reply."""

    def __init__(
        self,
        settings: FlowstreamSection,
        run_dir: Path,
        signald: SignaldSection | None = None,
        user: str = DEFAULT_USER,
        key_file: Path | None = None,
        drain_file: Path | None = None,
    ) -> None:
        self._settings, self._run_dir, self._user = settings, run_dir, user
        self._signald = signald = signald or SignaldSection()
        self._control_ports = (signald.service_api_port, signald.sigmgr_api_port)
        self._pool = ClaimPool(settings, self._control_ports)
        self._collectors = [ip_network(each) for each in settings.collectors]
        self._folder = PinFolder(settings.pin_dir)
        self.network = Network(settings.tunnel_port)
        self._guard = guard.Guard(self.network, settings.protect)
        self._keyring = Keyring(key_file, settings)
        self._draining = Draining(drain_file)
        self._handshake_deadlines: dict[int, float] = {}
        self._plane: DataPlane | None = self._start()

    @property
    def plane(self) -> DataPlane | None:
        """The data plane. It is None from a flush until the next Prepare."""
        return self._plane

    def _start(self) -> DataPlane:
        settings = self._settings
        protect(self.network, settings.protect)
        plane = DataPlane(
            settings,
            self._folder,
            self.network,
            self._user,
            self._keyring,
            self._run_dir,
            self._signald,
            self._draining,
        )
        antispoof.guard_ports(plane.pins[layout.GUARDED], settings.tunnel_port, self._control_ports)
        return plane

    def answer(self, message: bytes) -> bytes:
        try:
            request = api.decode_request(message)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            return api.encode(_unreadable(message, error))
        return api.encode(self.handle(request))

    def handle(self, request: api.AnyRequest) -> Reply:
        try:
            _check_version(request.version)
            self.follow_host()
            reply = self._dispatch(request)
        except Refusal as error:
            reply = Reply(False, cause=str(error), code=error.code)
        except (ValueError, StartError, NftError) as error:
            reply = Reply(False, cause=str(error))
        except OSError as error:
            full = "the platform is full: " * (error.errno == errno.E2BIG)
            reply = Reply(False, cause=f"{full}the kernel refused: {error.strerror}")
        except Exception as error:
            log.exception("a request failed")
            reply = Reply(False, cause=f"flowstream failed ({error!r}); its log has more")
        return msgspec.structs.replace(reply, id=request.id)

    def follow_host(self) -> None:
        """Brings the maps up to date with the host's links, addresses and rules."""
        if self.network.catch_up() and self._plane is not None:
            self._plane.shares.carriers.follow_host()
            self._plane.nics.follow_host()
            self._plane.shares.follow_routes()
            self._guard.note_change()
            if self._settings.protect:
                protect(self.network, self._settings.protect)

    def follow_shares(self) -> None:
        """Updates the nftables guard. It is called after a reply, which need not wait for it."""
        if self._plane is not None:
            self._guard.follow(self._plane)

    def logged(self) -> list[Entry]:
        """Returns the packet log's entries since the last call."""
        return self._plane.shares.packet_log.collect() if self._plane else []

    def probe(self) -> float | None:
        """Probes the appliances that are due, and returns the seconds until the next is."""
        return self._plane.shares.appliances.probe() if self._plane else None

    def close(self) -> None:
        """Lets go of the kernel's objects. They stay pinned, so services go on forwarding."""
        if self._plane is not None:
            self._guard.settle(self._plane)
            self._plane.close()
        self.network.close()
        self._folder.close()

    def _dispatch(self, request: api.AnyRequest) -> Reply:
        if isinstance(request, api.Flush):
            plane, self._plane = self._plane, None
            if plane is not None:
                self._guard.settle(plane)
                plane.close()
            remove_all(self._folder, self.network, self._run_dir)
            self._guard = guard.Guard(self.network, self._settings.protect)
            return Reply(True)
        if isinstance(request, api.Drain):
            was_drained = self._draining.is_drained
            self._draining.set(request.is_drained)
            return Reply(True, is_drained=was_drained)
        if isinstance(request, api.Measure):
            self.network.forget_old_statuses()
            return Reply(True, mtus=tuple(map(self._mtu, request.outlets)))
        if self._plane is None:
            # After a flush, only a new share brings anything back into the kernel.
            if isinstance(request, api.List | api.Health | api.Remove | api.Guard):
                can = Reply(True, instance="flushed", seals=True, encrypts=True, replicates=True)
                return msgspec.structs.replace(
                    can, moves_flows=self._settings.replication, has_sets=True, has_dry_runs=True
                )
            if not isinstance(request, api.Prepare | api.DryRun | api.Keys):
                raise _absent(request.key, request.stamp)
            self._plane = self._start()
        plane = self._plane
        if isinstance(request, api.Prepare | api.Activate | api.Remove):
            self._guard.note_change()
        match request:
            case api.Prepare():
                return self._prepare(plane, request)
            case api.DryRun():
                draft = self._admitted(plane, request)
                plane.dry_runs.check(draft, request, time.monotonic())
                return Reply(True, notes=draft.notes)
            case api.List():
                return Reply(True, instance=plane.instance, shares=_held(plane))
            case api.Health():
                return self._health(plane)
            case api.Keys():
                return Reply(True, keys=plane.shares.carriers.answer(request))
            case api.Guard():
                self._guard.await_only(request.awaited, plane)
                return Reply(True)
        share = plane.shares.find(request.key, request.stamp)
        if share is None:
            if isinstance(request, api.Remove):
                return Reply(True)
            raise _absent(request.key, request.stamp)
        match request:
            case api.Activate():
                plane.shares.activate(share)
            case api.Remove():
                self._handshake_deadlines.pop(share.number, None)
                plane.shares.remove(share)
            case api.Inspect():
                hook = inspection.hook(plane, share)
                counted = inspection.counters_of(plane, share)
                wireguard = plane.shares.carriers.implementation(share.number)
                lag_ms = plane.shares.replicator.standing(share.key).lag_ms
                carrying = plane.shares.links.carrying(share)
                return Reply(
                    True,
                    hook=hook,
                    counters=counted,
                    text=wireguard,
                    carrying=carrying,
                    lag_ms=lag_ms,
                    is_drained=self._draining.is_drained,
                    is_broken=plane.shares.links.is_broken(share),
                )
            case api.Observe():
                return inspection.observe(plane, request)
            case api.Capture():
                return inspection.capture(plane, share, request)
            case api.ReadHandler() | api.WriteHandler():
                return inspection.use_handler(plane, share, request)
        return Reply(True)

    def _mtu(self, outlet: Outlet) -> int:
        link = self.network.links.get(outlet.nic)
        if link is None or not outlet.peer:
            return link.mtu if link else 0
        ends = Endpoint(outlet.nic, ip_address(outlet.address), ip_address(outlet.peer))
        return min(link.mtu, self.network.status(ends).route_mtu or link.mtu)

    def _prepare(self, plane: DataPlane, request: api.Prepare) -> Reply:
        wanted = request.share
        share = plane.shares.find(wanted.key, wanted.stamp)
        if share is None:
            share = self._admitted(plane, request)
            share.contents = request.contents
            plane.shares.install(share, wanted, request.activate and not request.handshake_seconds)
            if request.handshake_seconds:
                self._handshake_deadlines[share.number] = (
                    time.monotonic() + request.handshake_seconds
                )
        else:
            held = plane.shares.documents.read(share.number).share
            if msgspec.structs.replace(held, record=wanted.record) != wanted:
                raise Refusal(f"another share of {wanted.key} has the stamp {wanted.stamp}")
        if cause := self._awaited_handshake(plane, share):
            return Reply(False, cause=cause, code="compiling")
        if not share.is_active and plane.shares.links.awaits_departure(share):
            return Reply(False, cause="a replica is handing its flows over", code="compiling")
        if request.activate:
            plane.shares.activate(share)
        causes = inspection.hindrances_to_xdp(plane, share)
        notes = (f"it runs in tc, not in XDP: {each}" for each in causes)
        lost = transfers.faults(plane.shares.replicator, share)
        return Reply(True, notes=(*share.notes, *notes, *lost))

    def _admitted(self, plane: DataPlane, request: api.Prepare | api.DryRun) -> InstalledShare:
        """Drafts a new share, and checks it against the host and its configuration."""
        wanted = request.share
        share = plane.shares.draft(wanted)
        self._check_host(plane, share)
        for each in request.premises:
            premises.check(each, share, self.network, self._settings.protect)
        if not wanted.by_admin and wanted.prefixes is not None:
            self._check_memory(share)
        return share

    def _awaited_handshake(self, plane: DataPlane, share: InstalledShare) -> str:
        """Says which handshake or flows a new share waits for. It is refused once time is up."""
        deadline = self._handshake_deadlines.pop(share.number, None)
        if deadline is None:
            return ""
        cause = plane.shares.carriers.awaited(share.number)
        if not (cause := cause or transfers.awaited(plane.shares.replicator, share)):
            return ""
        if time.monotonic() > deadline:
            plane.shares.remove(share)
            raise Refusal(f"{cause}; `sigmgr doctor` looks for what blocks it")
        self._handshake_deadlines[share.number] = deadline
        return cause

    def _health(self, plane: DataPlane) -> Reply:
        return Reply(
            True,
            instance=plane.instance,
            faults=self._faults(plane),
            guards=True,
            seals=True,
            encrypts=True,
            replicates=True,
            has_sets=True,
            has_dry_runs=True,
            moves_flows=plane.shares.replicator.is_on,
            paths=plane.shares.links.paths(),
            links=plane.shares.links.probed(),
            keys=plane.shares.carriers.answer(api.Keys()),
        )

    def _check_host(self, plane: DataPlane, share: InstalledShare) -> None:
        for interface, endpoint in zip(share.plan.interfaces, share.endpoints, strict=True):
            status = self.network.status(endpoint)
            cause = status.missing and "; ".join(filter(None, (status.missing, status.outage)))
            nic, link = interface.nic, self.network.links.get(interface.nic)
            if nic in OWN_DEVICES or wireguard_device.is_ours(link):
                cause = f"{nic} is Flowsig's own device"
            elif link and link.is_bare and (use := _need_of_ethernet(share, interface)):
                cause = f"{nic} is not an Ethernet device, which {use} needs"
            elif interface.comeback is not None:
                if nic not in self._settings.appliance_nics:
                    cause = f"{nic} is not among appliance-nics in [flowstream]"
            elif share.is_wire and endpoint.peer is None and nic not in self._settings.wire_nics:
                cause = cause or f"a WIRE needs {nic} among wire-nics in [flowstream]"
            elif endpoint.peer is not None and plane.nics.tunnel_fault:
                plane.nics.mend_tunnel_device()
                cause = cause or plane.nics.tunnel_fault
            if cause:
                raise Refusal(f"{interface.title}: {cause}")
        plane.shares.health.admit(share)
        for claim in share.claims:
            self._pool.check(claim, DispatchFlag.MAY_REACH_HOST in share.flags)
        for module in share.plan.modules:
            address = module.collector[0] if module.collector else None
            if address and not any(address in each for each in self._collectors):
                name = quoted(module.pm.name)
                raise Refusal(f"PM {name}: {address} is not among collectors in [flowstream]")

    def _check_memory(self, share: InstalledShare) -> None:
        owned = (t for each in share.plan.modules for t in (*each.tables, *each.persistent_tables))
        in_sets = sum(most_bytes(each.size) for each in share.sets)
        needed, allowed = (
            (sum(map(_fullest, owned)) + in_sets) / 2**20,
            self._settings.tenant_memory,
        )
        if needed > allowed:
            raise Refusal(
                f"its PMs' tables could grow to {needed:.0f} MiB; "
                f"tenant-memory in [flowstream] is {allowed}"
            )

    def _faults(self, plane: DataPlane) -> tuple[api.Fault, ...]:
        if plane.nics.tunnel_fault and any(each.peer for each in plane.shares.by_endpoint):
            plane.nics.mend_tunnel_device()
        plane.shares.follow_routes()
        plane.shares.sweep()
        plane.dry_runs.batches.sweep(time.monotonic())
        plane.nics.follow_drivers()
        self._guard.mend()
        causes = plane.slow_path.faults() | plane.shares.appliances.faults()
        causes |= plane.shares.zones.faults(plane.shares)
        for endpoint, shares in plane.shares.by_endpoint.items():
            if cause := self._fault(plane, endpoint):
                causes = dict.fromkeys(shares, cause) | causes
        if (
            silent := plane.shares.links.faults()
            | plane.shares.carriers.faults()
            | plane.shares.ends.faults()
        ):
            causes = {e: silent[e.number] for e in plane.shares if e.number in silent} | causes
        for key, cause in plane.shares.replicator.faults():
            causes = dict.fromkeys(plane.shares.by_key.get(key, {}).values(), cause) | causes
        if failed := counters.failed_captures(plane.pins):
            for share in plane.shares:
                for module, slot in zip(share.plan.modules, share.pm_slots, strict=True):
                    if slot in failed:
                        causes.setdefault(share, f"PM {quoted(module.pm.name)} {_CANNOT_CAPTURE}")
        for share, cause in plane.shares.health.faults().items():
            causes[share] = f"{causes[share]}; {cause}" if share in causes else cause
        return tuple(api.Fault(each.key, each.stamp, cause) for each, cause in causes.items())

    def _fault(self, plane: DataPlane, endpoint: Endpoint) -> str:
        if endpoint.nic not in self.network.links:
            return f"{endpoint.nic} is gone"
        status = self.network.status(endpoint)
        hook = plane.nics.tunnel_fault if endpoint.peer else plane.nics.by_name[endpoint.nic].fault
        passed_over = "" if endpoint.peer else plane.nics.passed_over.get(endpoint.nic, "")
        return status.outage or status.missing or hook or passed_over


def protect(network: Network, nics: Collection[str]) -> None:
    """Keeps the host from forwarding from these NICs, and from the devices on top of them."""
    try:
        uppers = (
            link.name for link, lowers in network.uppers if {each.name for each in lowers} & {*nics}
        )
        protection.protect(network.netlink, {*nics, *uppers})
    except OSError as error:
        # A kernel without routing rules has none to remove.
        if nics:
            raise StartError(f"cannot protect {' '.join(nics)}: {error.strerror}") from None


def remove_all(folder: PinFolder, network: Network, run_dir: Path) -> None:
    """Removes all that Flowsig has put into the kernel."""
    TrackFiles(run_dir).give_up()
    Keepalived(run_dir).stop()
    Bird(run_dir, FlowstreamSection()).stop()
    flush(folder, network)
    for link in network.links.values():
        multicast.listen_for(network.netlink, link, ())
    protect(network, ())
    guard.remove_tables()


def _need_of_ethernet(share: InstalledShare, interface: ShareInterface) -> str:
    """Names the use of an interface that rests on whole frames or on ARP, or returns ""."""
    if interface.comeback is not None:
        return "an appliance"
    if share.is_wire and not interface.is_tunnel:
        return "a WIRE"
    is_replicated = share.end and any(each.nic == interface.nic for each in share.end.outer)
    return "the outer side of a replicated head or tail" if is_replicated else ""


def _fullest(table: Table) -> int:
    """Returns the bytes of a full table, without the kernel's overhead for each row."""
    row = table.key.size + table.value.size * (possible_cpus() if table.is_per_cpu else 1)
    return row * table.capacity


def _check_version(version: int) -> None:
    if version != api.VERSION:
        raise Refusal(f"flowstream speaks version {api.VERSION} of the Platform API, not {version}")


def _unreadable(message: bytes, error: Exception) -> Reply:
    envelope = _Envelope()
    try:
        envelope = msgspec.json.decode(message, type=_Envelope)
        _check_version(envelope.version)
    except Refusal as refusal:
        return Reply(False, envelope.id, str(refusal))
    except (ValueError, RecursionError, msgspec.DecodeError):
        pass
    return Reply(False, envelope.id, f"not a request of the Platform API: {error}")


def _absent(key: ServiceKey, stamp: int) -> Refusal:
    return Refusal(f"no share of {key} has the stamp {stamp}")


def _held(plane: DataPlane) -> tuple[api.Held, ...]:
    record = plane.shares.documents.record
    return tuple(
        api.Held(each.key, each.stamp, each.is_active, record(each.number)) for each in plane.shares
    )
