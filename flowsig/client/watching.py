"""Watches running services: their rates, their events, and how often a rule has matched."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from flowsig.client import heads
from flowsig.client.connection import Target
from flowsig.client.errors import Refused, RequestError, checked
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
    failures: Mapping[Target, str] = {}
    """Why each of the heads that are missing has not answered."""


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


class Meters:
    """Works like a Meter, for all services of several heads."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._meters = {each: Meter("", each) for each in targets}

    def more(self, client: Sender) -> View:
        """A head that does not answer is named in the view. Only if none does, it raises."""

        def look(target: Target) -> View | RequestError:
            try:
                return self._meters[target].more(client)
            except RequestError as error:
                return error

        found = dict(zip(self._meters, heads.at_once(look, list(self._meters)), strict=True))
        failures = {at: e.cause for at, e in found.items() if isinstance(e, RequestError)}
        views = {at: each for at, each in found.items() if isinstance(each, View)}
        if not views:
            raise Refused("; ".join(failures.values()))
        replies = {
            at: uni.Reply("", uni.Outcome.DONE, services=e.services) for at, e in views.items()
        }
        best = heads.merged(
            heads.Answer(at, client.platform_at(at), e) for at, e in replies.items()
        )
        rates = (
            each
            for at, view in views.items()
            for each in view.rates
            if best[each.key][1].target == at
        )
        return View(
            tuple(each for each, _ in best.values()),
            tuple(rates),
            sum(each.left_out for each in views.values()),
            max(each.seconds for each in views.values()),
            failures,
        )


class Feed:
    """Polls events. `more` returns the recent ones, oldest first, and after that the new ones.

    Only the first call raises. Later, a platform that is out of reach gives one `missed` event.
    """

    def __init__(self, service: str = "", target: Target | None = None) -> None:
        self._service, self._target = service, target
        self._position, self._was_reached = 0, True

    @property
    def is_started(self) -> bool:
        return bool(self._position)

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
    client: Sender, targets: Sequence[Target], service: str = "", *, follow: bool = False
) -> Iterator[tuple[Target, uni.Event | RequestError]]:
    """Yields the heads' recent events by time and, with `follow`, each new one without end.

    A head that does not answer at the start gives one error.
    """
    feeds, failed = {each: Feed(service, each) for each in targets}, set[Target]()

    def poll(target: Target) -> Sequence[uni.Event | RequestError]:
        try:
            return feeds[target].more(client)
        except RequestError as error:
            is_new = target not in failed
            failed.add(target)
            return [error] * is_new

    while True:
        polled = zip(targets, heads.at_once(poll, targets), strict=True)
        found = [(target, each) for target, some in polled for each in some]
        yield from sorted(found, key=lambda each: getattr(each[1], "time", 0))
        if not follow or not any(each.is_started for each in feeds.values()):
            return
        time.sleep(POLL_EVERY)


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
