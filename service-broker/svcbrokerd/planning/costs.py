"""What packets cost a platform, as `flowbench cycles` and bench/middleboxes.py measured it."""

from flowsig.middleboxes import catalogue
from flowsig.nslp.broker import WantedPm

FORWARDING = 2000
"""Cycles for a packet on each platform of a route, with or without PMs."""


def packets_a_second(bandwidth: float, packet_size: int) -> float:
    """Converts Mbit/s to packets of the given mean size."""
    return bandwidth * 1e6 / (8 * packet_size)


def cycles_of(pm: WantedPm, bandwidth: float, packet_size: int) -> float:
    """Returns the cycles a second that a PM needs for this traffic."""
    traits = catalogue.traits(pm)
    measured = traits.cycles + traits.cycles_per_byte * packet_size
    return (pm.cycles or measured) * packets_a_second(bandwidth, packet_size)
