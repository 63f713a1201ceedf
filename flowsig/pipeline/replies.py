"""A reply match that lies inside another service's match takes only the answers to its own flows.

Else it would take that service's traffic, and lead it round that service's PMs.
"""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import U8, U16, Layout
from flowsig.compiler.ir.values import Operand, Place
from flowsig.nslp.platform_api import MIXED_ORIGIN, Share
from flowsig.pipeline.plan import Plan
from flowsig.pm.packet.parse import ADDRESS
from flowsig.pm.packet.rewrite import Side, port_of

FLOW_KEY = Layout(
    client=ADDRESS,
    server=ADDRESS,
    client_port=U16,
    server_port=U16,
    nic=U16,
    family=U8,
    protocol=U8,
)


def flow_key(b: Builder, flow: Place, nic: Operand, is_return: bool) -> Place:
    """Makes the key by which a flow that left by a NIC is recorded, and its replies found."""
    client: Side = "destination" if is_return else "source"
    server: Side = "source" if is_return else "destination"
    key = b.record(FLOW_KEY, nic=nic, family=flow.family, protocol=flow.protocol)
    b.fill(key, client=getattr(flow, client), client_port=port_of(b, flow, client))
    b.fill(key, server=getattr(flow, server), server_port=port_of(b, flow, server))
    return key


Origin = tuple[str, str] | None
"""The head and its NIC, if a share's reply match is just the mirror of what it takes there."""


def origin_of(share: Share, plan: Plan) -> Origin:
    """Returns a share's origin. The NIC is empty if the share does not say which it is."""
    nics = {
        interface.nic
        for interface in plan.interfaces
        if not interface.is_egress and not interface.comeback
    }
    if share.origin == MIXED_ORIGIN or plan.rewrites or plan.chain.redirecting:
        return None
    if plan.chain.reroutes or plan.chain.uplinks or len(nics) > 1:
        return None
    return share.key.head, nics.pop() if share.is_head else share.origin


def are_mirrored(one: Origin, other: Origin) -> bool:
    """Whether two services' replies are told apart by the filters that tell their traffic apart."""
    if one is None or other is None or one[0] != other[0]:
        return False
    return one[1] == other[1] or not (one[1] and other[1])
