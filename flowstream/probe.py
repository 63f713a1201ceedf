"""For `sigmgr doctor`: prints this host's NICs, and what came of trying the kernel, as JSON.

The trials are made in namespaces that end with this process, so they leave nothing behind.
"""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from flowsig.bpf import programs, syscall
from flowsig.nslp.platform_api import Awaited
from flowsig.pipeline.errors import Refusal
from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.process import daemon
from flowsig.runtime.settings import FlowstreamSection
from flowstream import guard
from flowstream.host import protection, tunnel_device, xdp
from flowstream.host.hooks import Hooks
from flowstream.host.network import Network
from flowstream.host.nftables import NftError
from flowstream.maps.pins import PinFolder, Pins
from flowstream.programs import layout
from flowstream.wireguard import device as wireguard_device
from flowstream.wireguard.keys import Keyring

_NEW_NETWORK_AND_MOUNTS = 0x40000000 | 0x20000
_ALL_PRIVATE = 0x4000 | 0x40000


def _isolate() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_NETWORK_AND_MOUNTS) or libc.mount(None, b"/", None, _ALL_PRIVATE, None):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _trials(section: FlowstreamSection, forwards: bool) -> Iterator[str]:
    """Tries the kernel's features. It yields each name first, so a failure can be named."""
    yield "namespaces"
    _isolate()
    yield "bpffs"
    scratch = Path(tempfile.gettempdir())
    syscall.mount_bpffs(scratch, "probe")
    yield "ebpf"
    pins = Pins(PinFolder(scratch), bool(section.xdp_nics))
    yield "tunnel"
    network = Network()
    link = tunnel_device.make(network, section.tunnel_port)
    yield "tcx" if section.hook != "tc" and programs.has_tcx() else "tc"
    hooks = Hooks(network.netlink, pins[layout.QDISCS], section.hook != "tc")
    hooks.attach(link, pins.tunnel_dispatcher)
    yield "packet-sockets"
    socket.socket(socket.AF_PACKET, socket.SOCK_RAW).close()
    if section.protect:
        yield "rules"
        protection.protect(network.netlink, section.protect)
    if forwards:
        yield "nftables"
        guard.guard_stored([Awaited("lo", ("udp port 7",), is_return=False)])


def _wireguard(own: settings.Settings, *, is_isolated: bool) -> dict[str, object]:
    """Says which WireGuard the host would use or what it lacks, and where its keys listen."""
    keyring, kind = Keyring(own.key_file, own.flowstream), ""
    if is_isolated:
        with contextlib.suppress(OSError, Refusal), contextlib.closing(Network()) as network:
            kind = "wireguard" if wireguard_device.make_in_kernel(network, "probe") else "tun"
    needed = {"wg": "wireguard-tools"} | ({"wireguard-go": "wireguard-go"} if kind == "tun" else {})
    return {
        "implementation": wireguard_device.IMPLEMENTATIONS.get(kind, ""),
        "missing": [package for program, package in needed.items() if not shutil.which(program)],
        "addresses": sorted({each.address for each in keyring}),
        "ports": keyring.ports,
    }


def main() -> None:
    own = settings.for_platform(daemon.parser("probe").parse_args().config)
    section, obstacle = own.flowstream, ""
    with contextlib.closing(Network()) as network:
        nics = {
            name: {
                "addresses": [str(each) for each in link.addresses],
                "flags": link.flags,
                "without_xdp": xdp.obstacle(link),
            }
            for name, link in network.links.items()
        }
        forwards = guard.host_forwards(network)
        try:
            tunnel_device.check(network, section.tunnel_port)
        except Refusal as error:
            obstacle = str(error)
    tried: dict[str, str] = {}
    feature = ""
    try:
        for feature in _trials(section, forwards):
            tried[feature] = ""
    except (OSError, ValueError, Refusal, StartError, NftError) as error:
        tried[feature] = getattr(error, "strerror", None) or str(error)
    wireguard = _wireguard(own, is_isolated=not tried["namespaces"])
    print(json.dumps({"nics": nics, "tunnel": obstacle, "kernel": tried, "wireguard": wireguard}))


if __name__ == "__main__":
    main()
