"""Watches running services: their rates, their events, and how often a rule has matched."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from flowsig.client.connection import Target
from flowsig.client.errors import checked
from flowsig.client.sender import Sender
from flowsig.fpr import counters
from flowsig.fpr.counters import Tally
from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey

MAX_WATCHED = 50
"""Each watched service id costs every platform of its route one request a second."""
LIST_EVERY = 3.0
POLL_EVERY = 0.25


class Rate(NamedTuple):
    """One PM's packet rates between two calls of `Meter.more`."""

    key: ServiceKey
    tally: Tally
    passed: float
    dropped: float
    """This and `passed` are in packets a second."""
    causes: tuple[str, ...]
    """The causes of the drops since the last call, the most frequent first."""


class View(NamedTuple):
    """One screen of `top`: the watched services and their rates."""

    services: tuple[uni.ServiceInfo, ...]
    rates: tuple[Rate, ...]
    left_out: int
    seconds: float
    """The time since the last call. It is 0 for the first, whose rates are 0 too."""


class Meter:
    """Polls counters.

    Each call of `more` returns the rates since the last, or raises RequestError.
    """

    def __init__(self, service: str = "", target: Target | None = None) -> None:
        self._target, self._service = target, service
        self._names, self._left_out, self._listed_at = [service], 0, -LIST_EVERY
        self._before: dict[tuple[ServiceKey, str, str], Tally] = {}
        self._looked_at = 0.0

    def more(self, client: Sender) -> View:
        if not self._service and time.monotonic() - self._listed_at >= LIST_EVERY:
            self._list(client)
        now = time.monotonic()
        requests = [uni.ShowRequest(service=each) for each in self._names]
        replies = client.send_all(requests, MAX_WATCHED, self._target)
        # One that was listed may be gone by now. A reply that names no platform came from none.
        replies = [checked(r) if self._service or not r.platform else r for r in replies]
        services = tuple(each for reply in replies for each in reply.services)
        seconds = now - self._looked_at if self._looked_at else 0.0
        tallies = {
            (service.key, each.platform, each.pm): each
            for service in services
            for each in counters.of_service(service)
        }
        rates = (
            _rate(place[0], each, self._before.get(place, each), seconds)
            for place, each in tallies.items()
        )
        view = View(services, tuple(rates), self._left_out, seconds)
        self._before, self._looked_at = tallies, now
        return view

    def _list(self, client: Sender) -> None:
        listed = checked(client.send(uni.ListRequest(), self._target)).services
        ranked = sorted(listed, key=lambda s: (s.state is uni.State.ACTIVE, s.key.service))
        self._names = list(dict.fromkeys(each.key.service for each in ranked))[:MAX_WATCHED]
        self._left_out = sum(each.key.service not in self._names for each in listed)
        self._listed_at = time.monotonic()


def _rate(key: ServiceKey, now: Tally, before: Tally, seconds: float) -> Rate:
    def growth(count: int, earlier: int) -> float:
        # A PM's counters start again with a new configuration.
        return (count - earlier if count >= earlier else count) / seconds if seconds else 0.0

    drops = {name: growth(count, before.drops.get(name, 0)) for name, count in now.drops.items()}
    causes = sorted(filter(drops.get, drops), key=lambda name: -drops[name])
    return Rate(key, now, growth(now.passed, before.passed), sum(drops.values()), tuple(causes))


class Feed:
    """Polls events. `more` returns the recent ones, oldest first, and after that the new ones.

    Only the first call raises. Later, a platform that is out of reach gives one `missed` event.
    """

    def __init__(self, service: str = "", target: Target | None = None) -> None:
        self._service, self._target = service, target
        self._position, self._was_reached = 0, True

    def more(self, client: Sender) -> tuple[uni.Event, ...]:
        request = uni.EventsRequest(service=self._service, since=self._position)
        reply = client.send(request, self._target)
        was_reached, self._was_reached = self._was_reached, reply.ok
        if reply.ok or not self._position:
            self._position = checked(reply).position
            return reply.events
        missed = uni.Event(time.time_ns() // 1000, uni.EventKind.MISSED, text=reply.cause)
        return (missed,) * was_reached


def events(
    client: Sender, service: str = "", *, follow: bool = False, target: Target | None = None
) -> Iterator[uni.Event]:
    """Yields the recent events and, with `follow`, each new one without end."""
    feed = Feed(service, target)
    yield from feed.more(client)
    while follow:
        time.sleep(POLL_EVERY)
        yield from feed.more(client)


def hits(
    client: Sender, key: ServiceKey, pm: str, rule: str, target: Target | None = None
) -> int | None:
    """Returns how many packets a rule has matched, or None if the PM does not count them."""
    request = uni.ReadRequest(
        service=key.service, tenant=key.tenant, flow=key.flow, pm=pm, handler="hits"
    )
    wanted = rule.removesuffix(" (the default)").split()
    for words in map(str.split, client.send(request, target).text.split("\n")):
        if wanted and words[2:] == wanted and words[0].isdecimal():
            return int(words[0])
    return None
