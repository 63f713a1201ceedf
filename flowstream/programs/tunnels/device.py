"""Sends and receives a tunnel's packets through the kernel's VXLAN device.

The host's IP stack then does what a program cannot: IPsec, outer fragments, and checksums for the
segments of a joined packet.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler.ebpf import resize
from flowsig.compiler.ir.statements import Label, Pointer
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import CONTEXT, HAS_OUTER_TAG, OUTER_TAG, Place, any_of
from flowsig.pipeline.routing import SEAL_TAGS
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.layout import Encapsulation
from flowstream.programs.tunnels import frames

_TUNNEL_IS_IP6 = 1


def send(b: StageBuilder, interface: Place, tos: Place, failed: Label) -> None:
    """Seals the frame, and ends the program with it on its way to the device."""
    _seal(b, interface, failed)
    key = b.variable(layout.TUNNEL_KEY, interface.tunnel)
    b.fill(key, id=b.state.tunnel_id, tos=tos)
    arguments = (Pointer(key), layout.TUNNEL_KEY.size, interface.outer_family // 6 * _TUNNEL_IS_IP6)
    b.goto(failed, b.call(Helper.SKB_SET_TUNNEL_KEY, CONTEXT, *arguments) != 0)
    device = b.lookup(layout.NICS, layout.TUNNEL_DEVICE, failed)
    b.finish(b.call(Helper.REDIRECT, device.ifindex, 0))


def _seal(b: StageBuilder, interface: Place, failed: Label) -> None:
    secret = b.state.secret
    with b.when(secret != 0) as sealed:
        with b.when(interface.keeps_addresses == 0):
            _write_addresses(b, secret, failed)
            b.goto(sealed)
        for tag in reversed(range(SEAL_TAGS)):
            arguments = (resize.on_the_wire(frames.TAG_TYPE), frames.part_of(secret, tag))
            b.goto(failed, b.call(Helper.SKB_VLAN_PUSH, CONTEXT, *arguments) != 0)


def _write_addresses(b: StageBuilder, secret: Place | int, failed: Label) -> None:
    addresses = b.variable(frames.ADDRESSES)
    frames.seal_addresses(b, addresses, secret)
    b.write(addresses, 0, failed, balanced=True)


def receive(b: StageBuilder, not_tunnelled: Label) -> None:
    """Checks a packet that the device has unpacked, and puts its tunnel into the state."""
    with b.block():
        key, family = b.record(layout.TUNNEL_KEY), b.variable(U64, 4)
        arguments = (CONTEXT, Pointer(key), layout.TUNNEL_KEY.size)
        with b.when(b.call(Helper.SKB_GET_TUNNEL_KEY, *arguments, 0) != 0):
            b.set(family, 6)
            is_absent = b.call(Helper.SKB_GET_TUNNEL_KEY, *arguments, _TUNNEL_IS_IP6) != 0
            b.goto(not_tunnelled, is_absent)
        with b.failing_as("unknown-tunnel") as unknown:
            tunnel = b.lookup(layout.TUNNELS, key.id, unknown)
            ends = ((key.remote, tunnel.key.remote), (key.local, tunnel.key.local))
            differs = any_of(seen[word] != named[word] for seen, named in ends for word in range(4))
            is_encrypted = tunnel.encapsulation == Encapsulation.CARRIER
            with b.when(differs | (tunnel.outer_family != family) | is_encrypted):
                b.drop_as("wrong-peer")
            with b.when(tunnel.secret != 0), b.failing_as("wrong-secret") as forged:
                _unseal(b, tunnel.secret, forged)
            b.fill(b.state, dispatch=tunnel.dispatch, tunnel_id=key.id, is_congested=0)


def _unseal(b: StageBuilder, secret: Place, forged: Label) -> None:
    with b.block() as unsealed:
        with b.when(frames.addresses_hold(b.read(frames.ADDRESSES, 0, forged), secret)):
            _write_addresses(b, 0, forged)
            b.goto(unsealed)
        found = b.variable(U64, 0)
        for _ in range(SEAL_TAGS):
            b.goto(forged, HAS_OUTER_TAG == 0)
            b.set(found, found << 16 | OUTER_TAG)
            b.goto(forged, b.call(Helper.SKB_VLAN_POP, CONTEXT) != 0)
        b.goto(forged, found != secret)
