"""Sends and receives a tunnel's packets through the kernel's VXLAN device.

The host's IP stack then does what a program cannot: IPsec, outer fragments, and checksums for the
segments of a joined packet.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from flowsig.bpf.asm import Helper
from flowsig.compiler.ebpf import resize
from flowsig.compiler.ir.statements import Label, Pointer
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import CONTEXT, HAS_OUTER_TAG, OUTER_TAG, Place, any_of
from flowsig.pipeline.routing import SEAL_TAGS
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Encapsulation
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
        with b.failing_as("wrong-peer") as wrong, failing_as_unknown(b, key.id) as unknown:
            tunnel = find_tunnel(b, key.id, key.remote, key.local, unknown, wrong)
            is_encrypted = tunnel.encapsulation == Encapsulation.CARRIER
            b.goto(wrong, (tunnel.outer_family != family) | is_encrypted)
            with b.when(tunnel.secret != 0), b.failing_as("wrong-secret") as forged:
                _unseal(b, tunnel.secret, forged)
            b.fill(b.state, dispatch=tunnel.dispatch, tunnel_id=key.id, is_congested=0)


@contextmanager
def failing_as_unknown(b: StageBuilder, number: Place) -> Iterator[Label]:
    """Yields the label for a packet of no known tunnel. A probe that comes early is not counted."""
    with b.failing_as("unknown-tunnel") as counted, b.block() as passed:
        with b.block() as unknown:
            yield unknown
            b.goto(passed)
        b.goto(counted, number != 0)
        b.goto(b.dropped)


def find_tunnel(
    b: StageBuilder, number: Place, remote: Place, local: Place, unknown: Label, wrong_peer: Label
) -> Place:
    """Looks up the row of the tunnel that has this id and these ends."""
    elsewhere = Label()
    tunnel = b.lookup(layout.TUNNELS, number, elsewhere)
    with b.block() as found:
        ends = ((remote, tunnel.key.remote), (local, tunnel.key.local))
        b.goto(found, ~any_of(seen[at] != named[at] for seen, named in ends for at in range(4)))
        b.mark(elsewhere)
        with b.seldom():
            with b.block() as absent:
                key = b.record(layout.ENDS_KEY, remote=remote, local=local, id=number)
                b.look_again(tunnel, layout.MORE_TUNNELS, key, absent)
                b.goto(found)
            b.lookup(layout.TUNNELS, number, unknown)
            b.goto(wrong_peer)
    return tunnel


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
