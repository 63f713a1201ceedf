"""Providers in a row, in one process, and what the tests look for in them."""

import asyncio
import functools
import json
import re
import time
from itertools import combinations, pairwise

import uvloop

from bench.federation import DESTINATION, SOURCE, Federation, Site
from flowsig.nslp.broker import Intent, WantedPm
from svcbrokerd.domain import Usage
from svcbrokerd.providers.rationing import COMPARED

NAMES = ("alpha", "beta", "gamma", "delta", "omega")
CHAIN = (
    WantedPm("firewall", "Firewall", "udp dst port 69"),
    WantedPm("ids", "IDS", 'drop probe "attack"'),
    WantedPm("nat", "NAT"),
)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        uvloop.run(asyncio.wait_for(test(*arguments, **fixtures), 90))

    return run


def row(folder, loads=(0, 0, 0), *, size=3, shortcut=False, own=None, peers=None):
    """Each has `size` platforms, all linked. With `shortcut` the first borders on the last too."""
    sites = [Site(name, at + 1, size) for at, name in enumerate(NAMES[: len(loads)])]
    for site, load in zip(sites, loads, strict=True):
        site.loads = [load] * size
        for pair in combinations(range(size), 2):
            site.link(*pair)
    for site, following in pairwise(sites):
        site.border(size - 1, following, 0)
    if shortcut:
        sites[0].border(size - 1, sites[-1], 0, delay=3)
    sites[0].attach(0, "198.18.0.0/24")
    sites[-1].attach(size - 1, "198.19.0.0/24")
    return Federation(folder, sites, own, peers)


def intent(chain=CHAIN, **fields):
    return Intent("shop", "acme", SOURCE, fields.pop("destination", DESTINATION), chain, **fields)


def heavy(count, share=0.6):
    """PMs that each take this share of a platform, at the default 1250 packets a second."""
    cycles = int(share * 3e9 / 1250)
    return tuple(WantedPm(f"pm{at}", "Firewall", "udp", cycles=cycles) for at in range(count))


def placed(plan):
    return {part.provider: list(part.pms) for part in plan.parts}


async def leftovers(*brokers):
    found = {}
    for broker in brokers:
        booked = (await broker.domain.view()).booked
        peer_store = [
            each for each in await broker.peer_store.items("") if not each.startswith(COMPARED)
        ]
        bookings = await broker.domain.all()
        if left := [*peer_store, *bookings, *broker.heads.running, *[booked] * (booked != Usage())]:
            found[broker.site.name] = left
    return found


async def until_clear(*brokers):
    deadline = time.monotonic() + 30
    while left := await leftovers(*brokers):
        assert time.monotonic() < deadline, left
        await asyncio.sleep(0.05)


def traced(log):
    """The messages that `inter-as-trace` has written, each with its receiver."""
    lines = re.findall(r' to (\w+): (\{"version".*)$', log, re.MULTILINE)
    return [(receiver, json.loads(text)["body"]) for receiver, text in lines]


def leaves(value):
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value
