"""Builds a planned network: each NIC is a veth whose other end is a port of the lab's switch."""

import subprocess
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from flowlab import kernel
from flowlab.record import Lab, LabError, LabNode

_FIRST_PORT_INDEX = 10_000
"""The kernel reports a veth's carrier up to a second late if both ends have one index."""

_SWITCH_SYSCTLS = {
    "ipv6/conf/default/disable_ipv6": 1,
    "bridge/bridge-nf-call-iptables": 0,
    "bridge/bridge-nf-call-ip6tables": 0,
    "bridge/bridge-nf-call-arptables": 0,
}
# A new namespace inherits some of the machine's values, so each is set.
_NIC_SYSCTLS = {
    "ipv4/conf/*/forwarding": 0,
    "ipv4/conf/*/rp_filter": 0,
    "ipv4/conf/*/proxy_arp": 0,
    "ipv4/conf/*/arp_filter": 0,
    "ipv4/conf/*/arp_ignore": 1,
    "ipv4/conf/*/arp_announce": 2,
    "ipv4/conf/*/accept_redirects": 0,
    "ipv6/conf/*/disable_ipv6": 0,
    "ipv6/conf/*/forwarding": 0,
    "ipv6/conf/*/accept_dad": 0,
    "ipv6/conf/*/accept_ra": 0,
    "ipv6/conf/*/accept_redirects": 0,
    "ipv6/conf/*/router_solicitations": 0,
    "ipv6/conf/*/keep_addr_on_down": 1,
}
_FORWARDING = ("ipv4/conf/all/forwarding", "ipv6/conf/all/forwarding")
_BY_PORTS = {f"{each}/fib_multipath_hash_policy": 1 for each in ("ipv4", "ipv6")}
"""A router spreads flows over equal routes by their ports too."""
_NODE_SYSCTLS = {
    key.replace("*", which): value
    for key, value in _NIC_SYSCTLS.items()
    for which in ("all", "default")
}


def build_switch(lab: Lab) -> None:
    kernel.ip([f"netns add {lab.switch}"])
    segments = {nic.segment for node in lab.nodes.values() for nic in node.nics.values()}
    with kernel.inside(lab.switch):
        kernel.set_sysctls(_SWITCH_SYSCTLS)
        kernel.ip(
            f"link add name segment{each} up type bridge mcast_snooping 0 group_fwd_mask 0xfff8"
            for each in sorted(segments)
        )


def build_nodes(lab: Lab, nodes: Sequence[LabNode]) -> None:
    """Creates the nodes' namespaces, which have no NIC yet."""
    kernel.ip(f"netns add {lab.namespace(node)}" for node in nodes)
    for node in nodes:
        with kernel.inside(lab.namespace(node)):
            # Lets a host send from a whole range once `ip route add local` has given it that.
            kernel.set_sysctls(_NODE_SYSCTLS | {"ipv6/ip_nonlocal_bind": int(not node.is_platform)})
            kernel.set_sysctls(dict.fromkeys(_FORWARDING, 1) if node.forwards else {})
            kernel.set_sysctls(_BY_PORTS if node.bgp_sources else {})


def forwarding_of(namespace: str) -> dict[str, int]:
    """Returns a namespace's forwarding sysctls, or an empty dict if it is gone."""
    if not (kernel.NAMESPACES / namespace).exists():
        return {}
    with kernel.inside(namespace):
        return {key: int(Path("/proc/sys/net", key).read_text()) for key in _FORWARDING}


def plug(lab: Lab, nodes: Sequence[LabNode]) -> None:
    """Gives nodes their NICs, addresses and routes."""
    with kernel.inside(lab.switch):
        kernel.ip(
            f"link add name {nic.port} index {_FIRST_PORT_INDEX + nic.number}"
            f" master segment{nic.segment} up type veth"
            f" peer name {name} address {nic.mac} netns {lab.namespace(node)}"
            for node in nodes
            for name, nic in node.nics.items()
        )
    for node in nodes:
        with kernel.inside(lab.namespace(node)):
            for name in node.wire_nics:  # a wire must not speak for itself
                if not any(":" in address for address in node.nics[name].addresses):
                    kernel.set_sysctls({f"ipv6/conf/{name}/disable_ipv6": 1})
            for name in (name for name, nic in node.nics.items() if not nic.addresses):
                kernel.set_sysctls({f"ipv6/conf/{name}/disable_ipv6": 1})
            kernel.ip(setup_commands(node))


def prepare_for_xdp(lab: Lab, node: LabNode, names: Collection[str]) -> None:
    """Sets the switch's ends of veths up, so that XDP gets and sends frames as on a real NIC."""
    with kernel.inside(lab.switch):
        for name in node.nics.keys() & names:
            features = ("tx", "off", "txvlan", "off", "gro", "on")
            command = ["ethtool", "-K", node.nics[name].port, *features]
            try:
                subprocess.run(command, check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise LabError(f"xdp-nics needs ethtool: {error}") from None


def setup_commands(node: LabNode) -> Iterator[str]:
    """Yields the lines for `ip` that give a node its addresses and routes."""
    yield "link set dev lo up"
    for name, nic in node.nics.items():
        for address in nic.addresses:
            # BIRD talks only to a neighbour that one of the NIC's addresses covers.
            peer = f" peer {nic.peers[address]}" if address in nic.peers else ""
            if peer and ":" not in address:  # arp_ignore overlooks an address that has a peer
                yield f"address add {address} dev {name}"
            yield f"address add {address}{peer} dev {name}" + " nodad" * (":" in address)
        yield f"link set dev {name} up"
    routes_to: Counter[str] = Counter()
    for route in node.routes:
        routes_to[route.destination] += 1
        via = f" via {route.gateway}" if route.gateway else ""
        yield (
            f"route add {route.destination}{via} dev {route.nic} src {route.source}"
            f" metric {100 + routes_to[route.destination]}"
        )


def set_cut(lab: Lab, node: LabNode, names: Collection[str], is_cut: bool) -> None:
    """Takes NICs off their links, or puts them back. They keep their carrier all along."""
    if unknown := [each for each in names if each not in node.nics]:
        raise LabError(f"the node has no NIC {unknown[0]!r}; it has {', '.join(node.nics)}")
    nics = [node.nics[each] for each in names or node.nics]
    with kernel.inside(lab.switch):
        kernel.ip(
            f"link set dev {each.port} "
            + ("nomaster" if is_cut else f"master segment{each.segment}")
            for each in nics
        )


def unplug(lab: Lab, nodes: Sequence[LabNode]) -> None:
    """Deletes the nodes' links now. A deleted namespace keeps them while anything holds it."""
    ports = [nic.port for node in nodes for nic in node.nics.values()]
    with kernel.inside(lab.switch):
        # One deletion of a group waits for the kernel once, not once for each link. Ports may
        # be missing: a test may have deleted a NIC.
        grouping = (f"link set dev {port} group 1" for port in ports)
        kernel.ip([*grouping, "link delete group 1"], check=False)
