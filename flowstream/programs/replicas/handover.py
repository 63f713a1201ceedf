"""Hands a packet that a router has sent to one active replica of an end to its flow's owner.

The replicas' outer interfaces are on one link. So the frame only gets the owner's Ethernet address,
and needs neither a tunnel nor room for one. Its source tells the owner that it has been handed on.

A forward packet goes by the hash, and so does a reply. But behind a NAT no hash finds the owner,
and during a change the replicas' hashes differ. Then a reply visits the replicas in a fixed order,
until it meets the one by which its flow has left. The last serves it from replicated state.
"""

from collections.abc import Callable

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import Place, any_of
from flowsig.pipeline import routing
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Spreading
from flowstream.programs.replicas import steering

_RECENT_NS = 2 * 10**9
"""During a change no older record counts, as a NAT's port may have gone to another replica."""
_OVERLAP_NS = 10**9
"""The replicas do not end a change at one instant, and flows that are under way outlast its end."""


def program(enter: Callable[[StageBuilder, Place, bool], None]) -> Builder:
    """`enter` starts the chain for a packet that stays here."""
    b = StageBuilder()
    dispatch = b.state.dispatch
    with b.block() as stays:
        key = b.record(layout.INTERFACE_KEY, share=dispatch.share, interface=dispatch.interface)
        interface = b.lookup(layout.INTERFACES, key, stays)
        target = b.variable(U64, 0)
        _find_owner(b, interface, target, stays)
        b.goto(stays, target == 0)
        nic = b.lookup(layout.NICS, interface.nic, stays)
        with b.failing_as("unsent") as failed:
            # Replicas that do not know of each other yet could pass it round for ever.
            packet = b.packet
            routing.route(
                b, packet.flow, packet.network_at, lambda: b.goto(stays), lambda _: None, failed
            )
            macs = b.variable(layout.MACS)
            b.set(macs.view(layout.MAC), target.view(layout.MAC))
            b.set(macs.view(layout.MAC, layout.MAC.size), nic.mac)
            b.write(macs, 0, failed, balanced=True)
        b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))
    enter(b, dispatch.interface, True)
    return b.end()


def _find_owner(b: StageBuilder, interface: Place, target: Place, stays: Label) -> None:
    """Sets `target` to the Ethernet address of the replica that is to have the packet next."""
    with b.block() as found:
        siblings, sender = b.lookup(layout.SIBLINGS, interface.siblings, stays), b.variable(U64, 0)
        b.set(sender.view(layout.MAC), b.read(layout.MAC, h.ETHERTYPE_AT // 2, stays))
        is_handed = any_of(siblings.known[at] == sender for at in range(layout.MEMBERS.count))
        with b.when(interface.is_egress != 0) as by_hash:
            now = b.now(coarse=True)
            since = b.variable(U64, now - _RECENT_NS)
            with b.when(siblings.settled <= now):
                is_visiting = is_handed & (siblings.settled + _OVERLAP_NS > now)
                b.goto(by_hash, (interface.spreading != Spreading.BY_EXIT) & ~is_visiting)
                # An older record may be of a flow that has moved away.
                b.set(since, siblings.settled - _OVERLAP_NS)
            steering.find_exit(b, since, stays)
            b.set(target, siblings.first)
            with b.when(is_handed):
                b.set(target, siblings.onward[0])
                with b.when(target == sender):
                    b.set(target, siblings.onward[1])
            b.goto(found)
        b.goto(stays, is_handed)
        b.set(target, siblings.reached[steering.choose_sibling(b, interface, siblings.choice)])
