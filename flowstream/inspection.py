"""Reads a running share's counters, captures and handlers for the operator, and writes handlers."""

import msgspec

from flowsig.nslp import platform_api as api
from flowsig.pipeline.errors import Refusal
from flowsig.pm import handlers
from flowsig.text import quoted, suggestion
from flowstream.dataplane import DataPlane
from flowstream.maps import counters
from flowstream.programs import layout
from flowstream.shares.share import InstalledShare

MAX_TEXT_LENGTH = 4 << 20


def hook(plane: DataPlane, share: InstalledShare) -> str:
    is_in_xdp = share.runs_in_xdp and not hindrances_to_xdp(plane, share)
    return "xdp" if is_in_xdp else plane.hooks.name


def hindrances_to_xdp(plane: DataPlane, share: InstalledShare) -> list[str]:
    """Lists what in the host keeps a share out of XDP, although its chain could run there."""
    causes = []
    for interface, endpoint in zip(share.plan.interfaces, share.endpoints, strict=True):
        if share.runs_in_xdp:
            asks_routes = interface.is_tunnel or not (share.is_wire or interface.next_hops)
            causes.append(plane.nics.xdp.hindrance(interface.nic, asks_routes))
        if share.runs_in_xdp and endpoint.peer is not None:
            causes.append(plane.nics.need_of_device(endpoint))
            causes.append(plane.nics.xdp.without_ip6 * (endpoint.peer.version == 6))
    return list(dict.fromkeys(filter(None, causes)))


def counters_of(plane: DataPlane, share: InstalledShare) -> dict[str, int]:
    found = counters.counters(plane.pins, share.service_slot, layout.SERVICE_COUNTERS)
    found |= counters.rare_counters(plane.pins, share.service_slot)
    for module, slot in zip(share.plan.modules, share.pm_slots, strict=True):
        counted = counters.counters(plane.pins, slot, module.counters)
        found |= {f"{module.pm.name}.{name}": count for name, count in counted.items()}
    ownerless = counters.counters(plane.pins, layout.PLATFORM_SLOT, layout.PLATFORM_COUNTERS)
    return found | {f"platform-{name}": count for name, count in ownerless.items()}


def capture(plane: DataPlane, share: InstalledShare, request: api.Capture) -> api.Reply:
    position = _position(share, request.pm)
    module = share.plan.modules[position]
    if not module.captures:
        raise Refusal(f"PM {quoted(request.pm)} is a {module.pm.type}, not a Mirror")
    pcap, end = counters.pcap(plane.pins, share.pm_slots[position], request.since)
    return api.Reply(True, pcap=pcap, position=end)


def observe(plane: DataPlane, request: api.Observe) -> api.Reply:
    shares = plane.shares.by_key[request.key].values()
    entries = plane.shares.observers.look(shares, request.observer, request.pattern)
    return api.Reply(True, text=msgspec.json.Encoder().encode_lines(entries).decode())


def use_handler(
    plane: DataPlane, share: InstalledShare, request: api.ReadHandler | api.WriteHandler
) -> api.Reply:
    position = _position(share, request.pm)
    module = share.plan.modules[position]
    with plane.shares.chains.tables_of(share, position) as own:
        if isinstance(request, api.WriteHandler):
            handlers.act(module, request.handler, own, request.value)
            plane.shares.replicator.start_over(share.key)
            return api.Reply(True)
        counted = counters.counters(plane.pins, share.pm_slots[position], module.counters)
        text = handlers.read(module, request.handler, own, counted)
    if len(text) > MAX_TEXT_LENGTH:
        kept = text[:MAX_TEXT_LENGTH].rpartition("\n")[0]
        text = f"{kept}\n... and {len(text) - len(kept)} characters more"
    return api.Reply(True, text=text)


def _position(share: InstalledShare, name: str) -> int:
    running = {each.pm.name: at for at, each in enumerate(share.plan.modules) if each.counters}
    if name not in running:
        raise Refusal(f"no PM {quoted(name)} runs here{suggestion(name, running)}")
    return running[name]
