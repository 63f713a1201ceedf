"""Checks that this host can encrypt tunnels, and that its firewall lets WireGuard in."""

from ipaddress import ip_address

from signald.sigmgr.doctor import firewall
from signald.sigmgr.doctor.findings import Finding, HostFacts, Status


def check(host: HostFacts, listings: dict[str, str]) -> Finding:
    """What is wrong fails only a host that has keys. Others may never need to encrypt."""
    found = host.probed.wireguard
    if not host.settings.starts_flowstream:
        return Finding("wireguard", Status.OK, "a platform plugin takes flowstream's place")
    fault = Status.FAILED if found.addresses else Status.WARNING
    if found.missing:
        text, remedy = "it cannot encrypt tunnels", f"install {' and '.join(found.missing)}"
        return Finding("wireguard", fault, text, remedy)
    if not found.ports:
        text = "all of wireguard-ports are among claim-ports, so it cannot encrypt tunnels"
        return Finding("wireguard", fault, text, "set other wireguard-ports in [flowstream]")
    if not found.implementation:
        return Finding("wireguard", Status.UNKNOWN, "the kernel was not tried", "run this as root")
    ports = " ".join(f"{low}-{high}" for low, high in host.settings.flowstream.wireguard_ports)
    if not found.addresses:
        text = f"it would encrypt with {found.implementation}, and need UDP {ports} let in"
        return Finding("wireguard", Status.OK, text)
    # A renewal may move a key to any of the ports.
    for address in found.addresses if listings else ():
        version, nic = ip_address(address).version, host.nic_of(address)
        for port in found.ports:
            packet = firewall.Packet("udp", port, version, address, None, nic)
            if finding := firewall.judge(listings, packet):
                return finding._replace(
                    check="wireguard", remedy=f"let UDP {ports} in at {address}"
                )
    if not listings:
        return Finding("wireguard", Status.UNKNOWN, f"it needs UDP {ports}", "see that they get in")
    return Finding(
        "wireguard", Status.OK, f"it uses {found.implementation}, and lets in UDP {ports}"
    )
