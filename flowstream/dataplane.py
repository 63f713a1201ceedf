"""Everything that Flowsig has in the kernel, from its start to its flush."""

import contextlib
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.compiler.ebpf import tc
from flowsig.pipeline.errors import Refusal
from flowsig.runtime.errors import StartError
from flowsig.runtime.settings import FlowstreamSection, SignaldSection
from flowstream.ends.roles import Ends
from flowstream.host import queue_device, segmenter, tunnel_device
from flowstream.host.hooks import Hooks
from flowstream.host.network import PROMISCUOUS, Link, Network
from flowstream.maps import counters, upgrade
from flowstream.maps.nics import Nics, pinned_nics
from flowstream.maps.pins import PinFolder, Pins
from flowstream.maps.pm_tables import PmTables
from flowstream.programs import layout
from flowstream.replicas.draining import Draining
from flowstream.replication.replicator import Replicator
from flowstream.shares import version1
from flowstream.shares.appliances import Appliances
from flowstream.shares.dry_run import DryRuns
from flowstream.shares.installer import Shares
from flowstream.shares.loader import ChainLoader
from flowstream.shares.slow_path import SlowPath
from flowstream.shares.zones import Zones
from flowstream.wireguard import device as wireguard_device
from flowstream.wireguard.carriers import Carriers
from flowstream.wireguard.keys import Keyring

_GRACE_SECONDS = 0.1


class DataPlane:
    """Adopts what is pinned, upgrades it if it is of another layout, or else starts afresh."""

    def __init__(
        self,
        settings: FlowstreamSection,
        folder: PinFolder,
        network: Network,
        user: str,
        keyring: Keyring,
        run_dir: Path,
        signald: SignaldSection,
        draining: Draining,
    ) -> None:
        self._signald, self._draining = signald, draining
        self.instance = secrets.token_hex(8)
        self._user, self._keyring, self._run_dir = user, keyring, run_dir
        self.slow_path: SlowPath
        self.pins = Pins(folder, bool(settings.xdp_nics), settings.connections)
        qdiscs, use_tcx = self.pins[layout.QDISCS], settings.hook != "tc"
        hooks = Hooks(network.netlink, qdiscs, use_tcx)
        if not folder.other_layouts():
            self._adopt(settings, folder, network, hooks)
        else:
            # The other layout's code goes on forwarding until this one's tables are whole.
            self._adopt(settings, folder, network, _NoHooks(network.netlink, qdiscs, use_tcx))
            self.slow_path.close()
            self.shares.health.close()
            self.shares.links.close()
            self.shares.replicator.close()
            with contextlib.closing(self.shares.zones) as zones:
                carry = partial(version1.carry_over, folder, list(self.shares), zones)
                # The second time is quick, so few connections are opened between it and the switch.
                carry()
                carry()
                self._adopt(settings, folder, network, hooks, on_switch=carry)
                # A program array empties with its last pin, and a packet may be on its way in.
                time.sleep(_GRACE_SECONDS)
                carry()
            self._carry_counters(folder)
            folder.drop_other_layouts()
        self.shares.chains.tables.drop_unused()

    def close(self) -> None:
        """Closes the descriptors. The objects stay pinned, so services go on forwarding."""
        self.slow_path.close()
        self.shares.health.close()
        self.shares.links.close()
        self.shares.ends.close()
        self.shares.replicator.close()
        self.shares.appliances.close()
        self.shares.observers.close()
        self.shares.zones.close()
        self.pins.close()

    def _carry_counters(self, folder: PinFolder) -> None:
        """Copies the counters of layout 1, whose one large array no later layout inherits."""
        whole = replace(layout.COUNTERS, capacity=layout.MAX_SLOTS)
        for other in folder.other_layouts():
            path = other / whole.name
            if upgrade.noted_form(other, whole) == upgrade.form(whole) and path.exists():
                slots = (n for each in self.shares for n in (each.service_slot, *each.pm_slots))
                with contextlib.closing(Map.pinned(tc.map_spec(whole), path)) as earlier:
                    counters.carry_counters(self.pins, earlier, {layout.PLATFORM_SLOT, *slots})

    def _adopt(
        self,
        settings: FlowstreamSection,
        folder: PinFolder,
        network: Network,
        hooks: Hooks,
        on_switch: Callable[[], None] = lambda: None,
    ) -> None:
        self.hooks = hooks
        self.nics = Nics(network, self.pins, hooks, settings)
        on_switch()
        chains = ChainLoader(self.pins, PmTables(folder.own_tables), settings.xdp_nics)
        self.slow_path = SlowPath(network, self.pins, hooks, chains, self._user)
        had_no_state = partial(version1.without_state, folder)
        zones = Zones(self.pins.conntrack, settings.tenant_memory, had_no_state)
        carriers = Carriers(network, self._keyring)
        port, is_on = settings.replication_port, settings.replication
        replicator = Replicator(self.pins, self._signald, port, is_on)
        ends = Ends(network, self.nics, self._run_dir, settings)
        try:
            self.shares = Shares(
                network,
                self.pins,
                self.nics,
                chains,
                self.slow_path,
                zones,
                carriers,
                ends,
                replicator,
                self._draining,
                (
                    settings.tunnel_port,
                    self._signald.service_api_port,
                    self._signald.sigmgr_api_port,
                ),
            )
            self.dry_runs = DryRuns(self.shares, partial(Appliances, self.pins, self.nics, chains))
        except (Refusal, ValueError) as error:
            raise StartError(
                f"cannot adopt the services that are pinned in {folder.path}: {error}; "
                "they go on forwarding until `sigmgr stop --flush`"
            ) from None
        self.nics.follow_host()


class _NoHooks(Hooks):
    """Attaches nothing, so that an upgrade can fill its tables while the old code forwards."""

    def attach(self, link: Link, program: Program) -> str:
        return ""

    def replace(self, link: Link, program: Program) -> bool:
        return False

    def put_xdp(self, link: Link, program: Program | None) -> str:
        return ""


def flush(folder: PinFolder, network: Network) -> None:
    """Removes the hooks, Flowsig's devices and the pins, even those that cannot be adopted."""
    network.read()
    qdiscs, nics = folder.open(layout.QDISCS), folder.open(layout.NICS)
    try:
        tunnel_device.remove(network)
        wireguard_device.remove_all(network)
        segmenter.remove(network)
        queue_device.remove(network)
        hooks = Hooks(network.netlink, qdiscs, use_tcx=True)
        for link in network.links.values():
            hooks.detach(link)
        for nic in pinned_nics(nics):
            if nic.made_promiscuous and nic.name in network.links:
                network.set_flag(network.links[nic.name], PROMISCUOUS, False)
    finally:
        qdiscs.close()
        nics.close()
    folder.empty()
