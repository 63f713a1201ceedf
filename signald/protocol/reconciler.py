"""Keeps the platform in step with the records: loads, activates and removes shares."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from flowsig.fpr.share import share_of
from flowsig.middleboxes import catalogue, cost
from flowsig.nslp import codec
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Generation, ServiceKey
from signald.adapters.guard import Guarding
from signald.protocol import participant
from signald.protocol.dns import Names
from signald.protocol.state import DNS_REFUSAL, Phase, Progress, Repair, Service

if TYPE_CHECKING:
    from signald.protocol.node import Node

HEALTH_INTERVAL = 0.5
HEALTH_INTERVAL_WHILE_DOWN = 0.05
_SHARE_OF_WAIT = 0.15
"""A platform that is compiling is asked again after so much of the time that it has taken."""

log = logging.getLogger(__name__)


def _share_of(generation: Generation, position: int) -> api.Share:
    """The catalogue remembers few PMs, and no failure."""
    return share_of(
        generation,
        position,
        codec.encode(generation),
        cache(catalogue.rewriter),
        is_plain=catalogue.is_plain,
    )


class Shares:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._instance: str | None = None
        self._has_met = False
        self._names = Names(node)
        self.guarding = Guarding(node)
        self._ailing: list[ServiceKey] = []
        self.trouble = "its platform controller has not answered yet"
        """Why nothing can be asked of the platform."""

    def converge(self, service: Service) -> None:
        """Takes the next step, if there is one. The order leaves no gap in the traffic."""
        if service.asking or self.trouble:
            return
        wanted = self._wanted(service)
        entry = self._entry(service, wanted)
        loaded, refusals, key = service.loaded, service.refusals, service.key
        for generation in wanted:
            if not loaded.get(generation.stamp) and generation.stamp not in refusals:
                self._prepare(service, generation, activate=generation.stamp == entry)
                return
        if entry != service.active and loaded.get(entry) and entry not in refusals:
            self._ask(service, api.Activate(key, entry), entry, self._activated)
            return
        stamps = [each.stamp for each in wanted]
        for stamp in loaded:
            if stamp not in stamps and -stamp not in refusals:
                loaded[stamp] = False
                refusals.pop(stamp, None)
                self._ask(service, api.Remove(key, stamp), stamp, self._removed)
                return
        self._names.converge(service)

    def in_step(self, service: Service) -> bool:
        return not (service.asking or self.trouble or service.refusals)

    def fault(self, service: Service) -> str:
        refusal = service.refusals.get(service.record.live) or service.refusals.get(DNS_REFUSAL)
        if refusal is not None:
            return refusal[0]
        # While a share that failed is tried again, the last word stands.
        return service.fault if service.asking and service.record.live else service.ailment

    def _wanted(self, service: Service) -> tuple[Generation, ...]:
        record, attempt = service.record, service.attempt
        wanted = record.generations
        if record.unverified:
            wanted = tuple(each for each in wanted if service.loaded.get(each.stamp))
        if attempt is not None and service.phase in (Phase.PREPARING, Phase.WRITING):
            wanted += (attempt.generation,)
        return wanted

    def _entry(self, service: Service, wanted: tuple[Generation, ...]) -> int:
        """The generation whose entries should be open."""
        me, live = self._node.me.name, service.record.live
        if service.key.head == me:
            return live
        stamps = [each.stamp for each in wanted]
        as_tail = [each.stamp for each in wanted if each.fpr.fpros[-1].platform.name == me]
        if live in as_tail:
            # If the kernel is ahead of the store, the kernel is right.
            return max(live, service.active) if service.active in as_tail else live
        if as_tail:
            # A new tail opens before the commit: the head replies after one round trip.
            return service.active if service.active in as_tail else as_tail[-1]
        return live if live in stamps else 0

    def _prepare(self, service: Service, generation: Generation, *, activate: bool) -> None:
        def prepared(service: Service, stamp: int, reply: api.Reply) -> None:
            service.loaded[stamp] = True
            if activate:
                service.active = stamp
            if service.attempt is not None and service.attempt.generation.stamp == stamp:
                service.notes = reply.notes

        def ask(share: api.Share) -> None:
            attempt, me = service.attempt, self._node.me.name
            is_first = attempt is not None and attempt.generation.stamp == generation.stamp
            premises = attempt.premises if attempt and is_first else ()
            own = tuple(each for each in premises if each.platform == me)
            may_defer = not cost.is_quick(share.fpro.pms)
            request = api.Prepare(self._node.policy.confine(share), activate, own, may_defer)
            self._ask(service, request, generation.stamp, prepared)

        position = generation.fpr.position(self._node.me.name)
        assert position is not None
        service.loaded[generation.stamp] = False
        # It compiles the PMs that may rewrite addresses, on all platforms of the route.
        work = partial(_share_of, generation, position)
        if cost.is_quick([pm for fpro in generation.fpr.fpros for pm in fpro.pms]):
            ask(work())
        else:
            service.asking = True
            self._node.world.compute(service.key.tenant, work, partial(self._resume, service, ask))

    def _resume(self, service: Service, ask: Callable[[api.Share], None], share: api.Share) -> None:
        """Goes on with a Prepare that has had to wait, if it is still wanted."""
        if not self.trouble and any(each.stamp == share.stamp for each in self._wanted(service)):
            ask(share)
            return
        service.asking = False
        self.converge(service)
        self._node.post(service, Progress())

    def _activated(self, service: Service, stamp: int, reply: api.Reply) -> None:
        service.active = stamp

    def _removed(self, service: Service, stamp: int, reply: api.Reply) -> None:
        service.loaded.pop(stamp, None)
        if service.active == stamp:
            service.active = 0

    def _ask(
        self,
        service: Service,
        request: api.AnyRequest,
        stamp: int,
        succeeded: Callable[[Service, int, api.Reply], None],
    ) -> None:
        def ask(_: object = None) -> None:
            world.ask_platform(request, answered)

        def answered(reply: api.Reply) -> None:
            if reply.code == "compiling" and isinstance(request, api.Prepare):
                pause = min((world.now() - began) * _SHARE_OF_WAIT, HEALTH_INTERVAL)
                world.call_later(pause, partial(self._resume, service, ask, request.share))
                return
            service.asking = False
            if reply.ok:
                succeeded(service, stamp, reply)
            else:
                step = -stamp if isinstance(request, api.Remove) else stamp
                service.refusals[step] = (reply.cause or "refused, with no cause", reply.code)
            # The next step comes first, or the service would seem to have nothing left to wait for.
            self.converge(service)
            self._node.post(service, Progress())

        world = self._node.world
        service.asking, began = True, world.now()
        ask()

    def watch(self) -> None:
        """Starts asking for the platform's health, for good."""
        self._node.world.ask_platform(api.Health(), self._take_health)

    def _take_health(self, reply: api.Reply) -> None:
        if reply.ok and reply.instance != self._instance:
            self._node.world.ask_platform(api.List(), self._take_list)
            return
        if reply.ok:
            self._take_faults(reply.faults)
            self.guarding.follow(reply)
        else:
            self._lose(reply.cause)
        delay = HEALTH_INTERVAL if reply.ok else HEALTH_INTERVAL_WHILE_DOWN
        self._node.world.call_later(delay, self.watch)

    def _lose(self, cause: str) -> None:
        cause = cause or "its platform controller failed"
        if cause != self.trouble:
            # The daemons start side by side, so at first it is usual to find nobody there.
            log.log(logging.WARNING if self._has_met else logging.INFO, "%s", cause)
            self._instance, self.trouble = None, cause
            self._node.post_to_busy(Progress())

    def _take_faults(self, faults: tuple[api.Fault, ...]) -> None:
        services = self._node.services
        causes = dict.fromkeys(self._ailing, "")
        for fault in faults:
            if fault.key in services and services[fault.key].record.live == fault.stamp:
                causes[fault.key] = fault.cause
        self._ailing = [key for key, cause in causes.items() if cause]
        for key, cause in causes.items():
            if key in services and services[key].ailment != cause:
                services[key].ailment = cause
                self._node.post(services[key], Progress())

    def _take_list(self, reply: api.Reply) -> None:
        node = self._node
        node.world.call_later(HEALTH_INTERVAL_WHILE_DOWN, self.watch)
        if not reply.ok:
            self._lose(reply.cause)
            return
        log.info("the platform holds %d shares", len(reply.shares))
        self._instance, self.trouble, self._has_met = reply.instance, "", True
        for service in node.services.values():
            service.loaded, service.active, service.refusals = {}, 0, {}
        for held in sorted(reply.shares, key=lambda each: -each.stamp):
            self._adopt(held)
        for service in list(node.services.values()):
            node.post(service, Repair() if service.record.pending else Progress())

    def _generation_of(self, held: api.Held) -> Generation | None:
        try:
            generation = codec.decode(Generation, held.record)
        except codec.DecodeError:
            return None
        is_same = (generation.key, generation.stamp) == (held.key, held.stamp)
        return generation if is_same and not self._node.flaw(generation) else None

    def _adopt(self, held: api.Held) -> None:
        """The kernel may know more than the store, which may be wiped or behind."""
        node = self._node
        service = node.services.get(held.key)
        generation = service.record.generation(held.stamp) if service else None
        if generation is None:
            generation = self._generation_of(held)
        elif (
            service
            and codec.encode(generation) != held.record
            and (real := self._generation_of(held))
        ):
            log.error("the stored copy of %s differs from what runs, and is replaced", held.key)
            kept = service.record.generations
            service.change(generations=tuple(real if e is generation else e for e in kept))
            generation = real
        if service is None:
            if generation is None:
                log.warning("the share of %s has no record that fits; it is left alone", held.key)
                return
            service = node.service(held.key, generation.fpr.fpros[0].platform)
        service.loaded[held.stamp] = True
        if held.active:
            service.active = held.stamp
        if generation is None:
            return
        record = service.record
        if held.key.head != node.me.name:
            if held.stamp == record.live or held.stamp > max(record.keep_from - 1, 0):
                participant.hold(service, generation)
        elif held.active and held.stamp >= record.decided:
            # The head opens its entry only after the commit.
            node.recovery.adopt_own(service, generation)
        elif record.keep_from <= held.stamp < record.live:
            participant.hold(service, generation)
