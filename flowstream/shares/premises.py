"""Tests what a request takes for granted of this host."""

from collections.abc import Collection
from functools import lru_cache
from ipaddress import ip_network
from pathlib import Path

from flowsig.nslp.premise import Premise, PremiseKind
from flowsig.pattern import Box, Span, contains
from flowsig.pipeline.errors import Refusal
from flowstream.host.network import IpAddress, Network
from flowstream.shares.share import InstalledShare

# IPv6 goes by the switch for all devices. Linux 6.17 added one for a single device.
_SWITCHES = {
    4: ("ipv4/conf/{}/forwarding",),
    6: ("ipv6/conf/all/forwarding", "ipv6/conf/{}/force_forwarding"),
}


def check(
    premise: Premise, share: InstalledShare, network: Network, protected: Collection[str]
) -> None:
    """Raises Refusal unless the premise holds for this share on this host."""
    families = [each for each in (4, 6) if premise.family in (0, each)]
    nic = premise.nic
    if premise.kind is PremiseKind.TAKES:
        if cause := _missing_traffic(share, network, families):
            raise Refusal(f"{premise.matter}: {cause}")
    elif nic in network.links and nic not in protected:
        for family in families:
            if any(_is_on(each.format(nic)) for each in _SWITCHES[family]):
                raise Refusal(
                    f"{premise.matter}, and this host forwards IPv{family} from {nic}: narrow the "
                    f"pattern to what the service takes, or add {nic} to protect in [flowstream]"
                )


def _is_on(switch: str) -> bool:
    try:
        return Path("/proc/sys/net", switch).read_text().strip() != "0"
    except FileNotFoundError:
        return False


@lru_cache(1024)
def _sent_to(address: IpAddress, bits: int) -> Box:
    prefix = ip_network((address, bits))
    return Box.everything(address.version)._replace(destination=Span.of(prefix))


def _missing_traffic(share: InstalledShare, network: Network, families: list[int]) -> str:
    taken = [
        (is_claimed, box)
        for interface, matches in zip(share.plan.interfaces, share.matches, strict=True)
        if not interface.is_egress
        for is_claimed, match in matches.items()
        for box in match.boxes
        if box.family in families
    ]
    if not taken:
        return f"the service takes no IPv{families[0]}" if len(families) == 1 else ""
    own = [_sent_to(*each) for each in network.own_prefixes]
    if any(is_claimed for is_claimed, _ in taken) or not contains(own, (box for _, box in taken)):
        return ""
    return (
        "the service takes only what is sent to this host's own address, and that goes to the "
        "host; to claim ports of it, use attract-dns or a LoadBalancer"
    )
