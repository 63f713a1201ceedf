"""What a peer may ask for. The texts of these refusals go to our own log alone."""

from ipaddress import collapse_addresses, ip_address, ip_network

from msgspec.structs import replace

from flowsig import pattern
from flowsig.fpr import traffic
from flowsig.fpr.actions import MAX_TUNNEL_ID
from flowsig.nslp import broker_api
from flowsig.nslp.broker import Intent, WantedPm
from flowsig.nslp.model import DEFAULT_HEARTBEAT_MS
from flowsig.runtime.settings import PeerSection
from svcbrokerd import planning
from svcbrokerd.domain import Border, Infeasible, Segment, View
from svcbrokerd.planning import confining
from svcbrokerd.planning.confining import Network
from svcbrokerd.providers import addresses
from svcbrokerd.providers.addresses import PeerSources

MAX_ALTERNATIVES = 256
MAX_PREFIXES = 1024


def checked(segment: Segment) -> Segment:
    """Checks a peer's segment, and raises each PM's cost to at least what its type was
    measured at."""
    if segment.entry.prefix or not segment.entry.provider:
        raise Infeasible("end-point", "a peer's traffic must come in at a border")
    if bool(segment.exit.prefix) == bool(segment.exit.provider):
        raise Infeasible("end-point", "a segment ends at either a prefix or a border")
    if segment.replicas != 1:
        raise Infeasible("replicas", "a peer's segment has no replicas")
    prefix = segment.exit.prefix or "::/0"
    figures = segment.bandwidth, segment.packet_size, segment.most_delay
    if validation_error := broker_api.validation_error(
        Intent("-", "-", prefix, prefix, segment.chain, "", *figures)
    ):
        raise Infeasible("message", validation_error)
    try:
        counts = [len(pattern.parse_filter(each)) for each in segment.traffic[:MAX_ALTERNATIVES]]
        confined_to = tuple(str(ip_network(each)) for each in segment.confined_to[:MAX_PREFIXES])
    except ValueError as error:
        raise Infeasible("message", str(error)) from None
    if confined_to != segment.confined_to or "%" in "".join(confined_to):
        raise Infeasible("message", f"it may be confined to {MAX_PREFIXES} plain prefixes at most")
    if not counts or not all(counts) or max(sum(counts), len(segment.traffic)) > MAX_ALTERNATIVES:
        raise Infeasible("message", f"the traffic needs 1 to {MAX_ALTERNATIVES} alternatives")

    def honest(pm: WantedPm) -> WantedPm:
        measured = replace(pm, cycles=0)
        return max(pm, measured, key=lambda each: planning.cycles_of(each, 1, segment.packet_size))

    return replace(
        segment,
        chain=tuple(map(honest, segment.chain)),
        expectations=(),
        confined_to=confined_to,
        heartbeat_ms=DEFAULT_HEARTBEAT_MS,
    )


def readable(peer: PeerSection, whole: Segment) -> Segment:
    """Removes the configurations of types that the peer may not run here, so that we never parse
    them.
    """
    chain = (pm if pm.type in peer.pm_types else replace(pm, config="") for pm in whole.chain)
    return replace(whole, chain=tuple(chain))


def allowed(
    peer: PeerSection, sources: PeerSources, segment: Segment, running: Segment | None = None
) -> Segment:
    """Checks that a peer may have a `checked` segment, and confines that to the peer's sources.

    A part that is `running` may keep the sources that it has.
    """
    if barred := [pm.type for pm in segment.chain if pm.type not in peer.pm_types]:
        raise Infeasible("policy", f"{barred[0]} is not among its pm-types")
    # Our platforms take the replies to this traffic away from whoever else would get them.
    kept = set(addresses.sources_of(running.traffic)) if running else set()
    coming = set(addresses.sources_of(segment.traffic))
    for each in coming - kept:
        if cause := sources.objection(each):
            raise Infeasible("prefixes", cause)
    if prefix := segment.exit.prefix:
        leaving = planning.traffic_after(segment.traffic, segment.chain)
        # A lone address is a prefix too, but a filter wants its length.
        named = pattern.parse_filter(f"dst net {ip_network(prefix)}")
        if not pattern.contains(named, traffic.boxes_of(leaving)):
            raise Infeasible("end-point", f"some of the traffic is not for {prefix}")
    return replace(segment, confined_to=_confinement(sources, segment, coming))


def _confinement(sources: PeerSources, segment: Segment, coming: set[Network]) -> tuple[str, ...]:
    """Returns the prefixes that a part is confined to.

    The peer may narrow them, but not widen them.
    """
    wanted = segment.confined_to or sources.prefixes
    claimed = () if segment.confined_to else confining.claimed_sources(segment.chain)
    found = {each for each in map(ip_network, (*wanted, *claimed)) if not sources.objection(each)}
    found |= {
        each for each in coming if not segment.confined_to or confining.is_within(str(each), wanted)
    }
    if not found:
        raise Infeasible("prefixes", "it asks to be confined to sources that are not its own")
    families = ([each for each in found if each.version == version] for version in (4, 6))
    return tuple(str(each) for family in families for each in collapse_addresses(family))  # type: ignore[type-var]


def allow_border(view: View, neighbour: PeerSection | None, border: Border) -> None:
    """Checks that a tunnel to another provider does not lead back into this domain."""
    try:
        address = ip_address(border.address)
    except ValueError as error:
        raise Infeasible("address", str(error)) from None
    platforms = view.platforms.values()
    ours = {each.platform.address for each in platforms}
    ours |= {nic.address for each in platforms for nic in each.attachments}
    named = neighbour.borders if neighbour else ()
    if named:
        is_fit = any(address in ip_network(each) for each in named)
    else:
        is_fit = not planning.owns(view, str(address)) and address not in map(ip_address, ours)
    is_odd = address.is_loopback or address.is_multicast or address.is_unspecified
    if not is_fit or is_odd or address.is_link_local or "%" in border.address:
        raise Infeasible("address", f"{border.address} will not do as another provider's border")
    if not 0 < border.tunnel_id <= MAX_TUNNEL_ID:
        raise Infeasible("message", f"a tunnel's id is 1 to {MAX_TUNNEL_ID}")
