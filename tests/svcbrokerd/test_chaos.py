"""Seeded mishaps among three providers. Once it is quiet, books, platforms and packets agree.

FLOWSIG_SEEDS="1 2 3" runs other seeds.
"""

import contextlib
import os
import random
import time
from collections import Counter

import pytest

from flowsig.nslp import broker_api as api
from tests.lab import SERVER
from tests.svcbrokerd.internet import (
    ALLOWED,
    LONG,
    NEAR,
    PLATFORMS,
    PROVIDER_OF,
    intent,
    internet,
    source_of,
)

NUMBERS = range(1, 9)
PORTS = (69, 70, 71)
"""Each intent blocks one of these."""
LINKS = (("a2", "net2"), ("a3", "net1"), ("a3", "net2"), ("b1", "net1"), ("c2", "net1"))
BORDERS = (("a3", "net3"), ("a4", "net3"), ("c1", "net2"), ("c2", "net2"))


class Chaos:
    def __init__(self, lab, seed):
        self.lab, self.random = lab, random.Random(seed)
        self.possible = {number: {None} for number in NUMBERS}
        """The intents that each service may have by the broker's replies; None if it is gone."""
        self.ever = {number: {None} for number in NUMBERS}
        self.is_head_whole = True
        """Whether alpha's head has had all services since the last time that it was quiet."""

    def run(self, count):
        """Each kind of step comes as often as it stands here, in a random order."""
        kinds = 5 * [self.send] + 2 * [self.edit_by_hand, self.change_offer, self.switch]
        kinds += [self.delete, self.drain, self.lose_books, self.replace_disk]
        for step in self.random.sample(kinds * (count // len(kinds) + 1), count):
            print(time.strftime("%T"), step.__name__, step())

    def _ask(self, request, number, outcome):
        reply = self.lab.ask(request)
        self.ever[number].add(outcome)
        if reply.ok:
            self.possible[number] = {outcome}
        elif reply.outcome == "unknown":
            self.possible[number].add(outcome)
        return number, outcome and (outcome.destination, outcome.chain), reply.outcome, reply.cause

    def send(self, number=None):
        choice = self.random.choice
        number = number or choice(NUMBERS)
        wanted = intent(
            number,
            SERVER if (number % 2 == 0) != (self.random.random() < 0.1) else NEAR,
            choice(PORTS),
            choice(("", "source", "destination")),
            bandwidth=choice((10, 20)),
            cycles=500_000,
        )
        return self._ask(api.Send(wanted), number, wanted)

    def delete(self):
        number = self.random.choice(NUMBERS)
        return self._ask(api.Delete(f"s{number}", "acme"), number, None)

    def _living(self):
        return sorted(PROVIDER_OF.keys() - self.lab.dead)

    def edit_by_hand(self):
        lab, place, deletes = self.lab, self.random.random(), self.random.random() < 0.4
        keys = [
            each.key
            for name in self._living()
            for each in lab.shares(name)
            if each.key.head == name
        ]
        if not keys:
            return None
        key = keys[int(place * len(keys))]
        if deletes:
            self.is_head_whole &= key.head != "a1"
            return key, lab.delete_by_hand(key.head, key).outcome
        return key, lab.write_by_hand(key.head, key, f"udp dst port {ALLOWED}").outcome

    def change_offer(self):
        choice = self.random.choice
        link, border, any_one = choice(LINKS), choice(BORDERS), choice(sorted(PROVIDER_OF))
        platform, keys = choice(
            (
                (link[0], {(f"nic {link[1]}", "neighbours"): ""}),
                (border[0], {(f"nic {border[1]}", "providers"): ""}),
                (any_one, {("broker", "capacity"): "1.5e9"}),
            )
        )
        self.lab.offer(platform, keys)
        return platform, keys

    def drain(self):
        platform = self.random.choice(sorted(PROVIDER_OF))
        return platform, self.lab.ask(api.Drain(platform), PROVIDER_OF[platform]).outcome

    def switch(self):
        platform = self.random.choice(sorted(PROVIDER_OF))
        if self.lab.dead and self.random.random() < 0.5:
            self.lab.switch_on(platform := min(self.lab.dead))
            return platform, "on"
        if platform not in self.lab.dead:
            self.is_head_whole &= platform != "a1"
            self.lab.switch_off(platform)
        return platform, "off"

    def replace_disk(self):
        platform = self.random.choice(("a1", *sorted(PROVIDER_OF)))
        self.is_head_whole &= platform != "a1"
        self.lab.replace_disk(platform)
        return platform

    def lose_books(self):
        provider = self.random.choice(("alpha", *PLATFORMS))
        self.lab.lose_books(provider)
        self.lab.books(provider)
        if provider == "alpha" and (not self.is_head_whole or self.lab.dead):
            # Nobody may know the last word any more. A dead platform may keep an earlier one.
            self.possible = {number: set(each) for number, each in self.ever.items()}
        return provider

    def check(self, *, is_mended):
        lab = self.lab
        books = {provider: lab.books(provider) for provider in PLATFORMS}
        services = {each.service: each for each in books["alpha"].services if each.intent}
        assert len(services) == len(books["alpha"].services), books["alpha"].services
        probes = [
            (source_of(number), destination, port)
            for number in NUMBERS
            for destination in (NEAR, SERVER)
            for port in (ALLOWED, *PORTS)
        ]
        answered = lab.answered(probes, wait=0.5)
        for number in NUMBERS:
            service = services.get(f"s{number}")
            wanted = service and service.intent
            assert wanted in self.possible[number], (service, self.possible[number])
            passed = {each[1:] for each in answered if each[0] == source_of(number)}
            if service is None:
                assert not passed, number
                continue
            blocked = int(wanted.chain[0].config.split()[-1])
            meant = {(wanted.destination, each) for each in (ALLOWED, *PORTS) if each != blocked}
            if service.state == "degraded":
                assert service.cause and passed <= meant, (service, passed)
                assert not is_mended or "send its intent again" in service.cause, service
            else:
                assert (service.state, passed) == ("active", meant), service
        for provider, shown in books.items():
            self._check_domain(provider, shown, services.values())

    def _check_domain(self, provider, books, services):
        """Nothing is booked or running that no intent owns."""
        owning = [
            each
            for each in services
            if each.plan and provider in (p.provider for p in each.plan.parts)
        ]
        parts = [each for each in books.services if each.plan]
        assert len(parts) <= len(owning), (provider, parts, owning)
        assert len(parts) >= sum(each.state == "active" for each in owning), (
            provider,
            parts,
            owning,
        )
        routes = {each.service: [at.platform for at in each.plan.parts[0].route] for each in parts}
        used = {name for route in routes.values() for name in route}
        assert all(bool(each.booked) == (each.name in used) for each in books.platforms), books
        if provider == "alpha":
            # A border is booked like a link.
            links = {
                each.service: len(routes[each.service]) - (len(each.plan.parts) == 1)
                for each in parts
            }
            megabits = sum(each.intent.bandwidth * links[each.service] for each in parts)
            assert sum(each.booked for each in books.links) == pytest.approx(megabits), books
        is_sound = {each.service: each.state == "active" for each in parts}
        for name in set(PLATFORMS[provider]) - self.lab.dead:
            running = Counter(each.key.service for each in self.lab.shares(name))
            meant = Counter(service for service, route in routes.items() if name in route)
            assert not running - meant, (name, running, parts)
            assert not any(is_sound[each] for each in meant - running), (name, running, parts)

    def await_agreement(self, *, is_mended):
        deadline = time.monotonic() + LONG
        while time.monotonic() < deadline:
            with contextlib.suppress(AssertionError):
                self.check(is_mended=is_mended)
                break
        else:
            self.check(is_mended=is_mended)
        print([(each.service, each.state, each.cause) for each in self.lab.books().services])


def play(seeds, brokers, steps):
    with internet(brokers=brokers) as lab:
        for seed in map(int, os.environ.get("FLOWSIG_SEEDS", "").split() or seeds):
            print("seed", seed)
            chaos = Chaos(lab, seed)
            for number in NUMBERS[:6]:
                assert chaos.send(number)[2] == "done"
            chaos.run(steps)
            chaos.await_agreement(is_mended=False)
            lab.mend()
            chaos.await_agreement(is_mended=True)
            lab.restore()


def test_on_sqlite():
    play([1], 1, 15)


@pytest.mark.long
@pytest.mark.parametrize("brokers", [1, 3], ids=["sqlite", "etcd"])
def test_at_length(brokers):
    play(range(2, 6), brokers, 30)
