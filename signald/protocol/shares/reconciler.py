"""Keeps the platform in step with the records: loads, activates and removes shares."""

import logging
from collections.abc import Callable
from functools import cache, partial

from msgspec.structs import replace

from flowsig.fpr.share import share_of
from flowsig.fpr.standby import seen_by
from flowsig.middleboxes import catalogue, cost
from flowsig.nslp import codec
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Generation, ServiceKey, rank
from flowsig.nslp.nni import Abilities
from flowsig.nslp.uni import CANNOT_ENCRYPT
from signald.protocol.core import events
from signald.protocol.core.environment import Environment
from signald.protocol.core.local import LocalPlatform
from signald.protocol.core.state import DNS_REFUSAL, Phase, Service, participants
from signald.protocol.core.table import ServiceTable
from signald.protocol.policy import Policy, validation_error
from signald.protocol.shares.dns import DnsPublisher
from signald.protocol.shares.guard import ForwardingGuard
from signald.protocol.shares.sets import SetContents

HEALTH_INTERVAL = 0.5
HEALTH_INTERVAL_WHILE_DOWN = 0.05
_POLL_FRACTION = 0.15
"""A controller that is compiling is asked again after this fraction of the time taken so far."""
_HANDSHAKE_FRACTION = 0.7
"""The part of a vote's time that handshakes and moves may take. A refusal needs the rest."""

log = logging.getLogger(__name__)


def own_share(generation: Generation, me: str) -> api.Share:
    """Works a share out. The catalogue caches few PMs and no failure, so this has its own cache."""
    record, rewriters = codec.encode(generation), cache(catalogue.rewriter)
    position = generation.position(me)
    assert position is not None
    return share_of(
        seen_by(generation, me), position, record, rewriters, is_plain=catalogue.is_plain
    )


def is_quickly_cut(generation: Generation) -> bool:
    """Whether `own_share` may run in the event loop. It compiles PMs of the whole route."""
    return cost.is_quick([pm for fpro in generation.fpr.all_fpros for pm in fpro.pms])


class Reconciler:
    """Asks the platform controller for what the records need, and follows its health."""

    def __init__(
        self,
        env: Environment,
        local: LocalPlatform,
        table: ServiceTable,
        policy: Policy,
        sets: SetContents,
    ) -> None:
        self.sets = sets
        self._env, self._local, self._table, self._policy = env, local, table, policy
        self._me = local.me.name
        self._instance: str | None = None
        self._was_connected = False
        self._dns = DnsPublisher(env, self._me, table)
        self.guard = ForwardingGuard(env, self._me, table)
        self._unhealthy: list[ServiceKey] = []
        self.platform_error = "its platform controller has not answered yet"
        """Why nothing can be asked of the controller, or ""."""
        self.abilities: Abilities | None = None
        """What the controller has last said that it can do."""
        self.links: tuple[api.ProbedLink, ...] = ()
        self.paths: dict[int, tuple[str, ...]] = {}
        """The replicas that carry traffic, by topology, as the controller has last said."""

    @property
    def can(self) -> Abilities:
        return self.abilities or Abilities()

    def converge(self, service: Service) -> None:
        """Starts the next request that the service needs, if any.

        It loads, then activates, then removes, so that the traffic has no gap.
        """
        if service.share.asking or self.platform_error:
            return
        wanted = self._wanted(service)
        entry = self._entry(service, wanted)
        loaded, refusals, key = service.share.loaded, service.share.refusals, service.key
        for generation in wanted:
            if not loaded.get(generation.stamp) and generation.stamp not in refusals:
                self._prepare(service, generation, activate=generation.stamp == entry)
                return
        if entry != service.share.active and loaded.get(entry) and entry not in refusals:
            self._ask(service, api.Activate(key, entry))
            return
        stamps = [each.stamp for each in wanted]
        for stamp in loaded:
            if stamp not in stamps and -stamp not in refusals:
                loaded[stamp] = False
                refusals.pop(stamp, None)
                self._ask(service, api.Remove(key, stamp))
                return
        self._dns.converge(service)

    def in_step(self, service: Service) -> bool:
        """Returns whether the platform and DNS hold what the record says."""
        return not (service.share.asking or self.platform_error or service.share.refusals)

    def fault(self, service: Service) -> str:
        """Returns why the service's live share does not work here, or ""."""
        share, live = service.share, service.record.live
        if refusal := share.refusals.get(live) or share.refusals.get(DNS_REFUSAL):
            return refusal[0]
        # While a share that failed is tried again, the fault that was reported stands.
        return share.fault if share.asking and live else share.health_error

    def _wanted(self, service: Service) -> tuple[Generation, ...]:
        """Returns the generations that should be loaded. A record from a backup adds none."""
        record, attempt = service.record, service.attempt
        wanted = record.generations
        if record.unverified:
            wanted = tuple(each for each in wanted if service.share.loaded.get(each.stamp))
        if attempt is not None and service.phase in (Phase.PREPARING, Phase.WRITING):
            wanted += (attempt.generation,)
        return wanted

    def _entry(self, service: Service, wanted: tuple[Generation, ...]) -> int:
        """Returns the stamp of the generation that traffic should be let into, or 0."""
        me, live = self._me, service.record.live
        if service.record.coordinator == me:
            return live
        stamps = [each.stamp for each in wanted]
        as_tail = [each.stamp for each in wanted if 0 != each.position(me) == len(each.members) - 1]
        if live in as_tail:
            # If the kernel is ahead of the store, the kernel is right.
            return max(live, service.share.active) if service.share.active in as_tail else live
        if as_tail:
            # A new tail opens before the commit: the head replies after one round trip.
            return service.share.active if service.share.active in as_tail else as_tail[-1]
        active = service.record.generation(service.share.active)
        if active and active.stamp > service.record.decided and active.position(me) == 0:
            # A replica of the head opens only what is committed, so its store is behind.
            return active.stamp
        return live if live in stamps else 0

    def _prepare(self, service: Service, generation: Generation, *, activate: bool) -> None:
        def fetch(share: api.Share) -> None:
            def fetched(cause: str) -> None:
                self._resume(service, partial(ask, cause=cause), share)

            if self.sets.lacks(generation):
                service.share.asking = True
                self.sets.ensure(generation, fetched)
            else:
                ask(share)

        def ask(share: api.Share, cause: str = "") -> None:
            attempt, me = service.attempt, self._me
            is_first = attempt is not None and attempt.generation.stamp == generation.stamp
            premises = attempt.premises if attempt and is_first else ()
            own = tuple(each for each in premises if each.platform == me)
            may_defer = not cost.is_quick(share.fpro.pms)
            request = api.Prepare(self._policy.confine(share), activate, own, may_defer)
            if attempt and is_first and (generation.keys or share.transfers):
                seconds = _HANDSHAKE_FRACTION * (attempt.deadline - self._env.now())
                request = replace(request, handshake_seconds=max(seconds, 0.001))
            if cause := cause or self.unprotected(share):
                refusal = events.ControllerAnswered(request, api.Reply(False, cause=cause))
                service.share.asking = True
                self._env.call_later(0, partial(self._table.post, service, refusal))
            else:
                self._ask(service, request)

        service.share.loaded[generation.stamp] = False
        work = partial(own_share, generation, self._me)
        if is_quickly_cut(generation):
            fetch(work())
        else:
            service.share.asking = True
            self._env.compute(service.key.tenant, work, partial(self._resume, service, fetch))

    def unprotected(self, share: api.Share) -> str:
        """Says why a share is withheld from a controller that would ignore its protection."""
        if share.stages and not self.can.replicates:
            return "its platform plugin does not say that it can run replicas"
        if share.sets and not self.can.has_sets:
            return "its platform plugin does not say that it has sets"
        for tunnel in share.tunnels:
            if tunnel.encryption and not self.can.encrypts:
                return CANNOT_ENCRYPT
            if tunnel.is_border and tunnel.secret and not self.can.seals:
                return "its platform plugin does not say that it can seal a border"
        return ""

    def _resume(self, service: Service, ask: Callable[[api.Share], None], share: api.Share) -> None:
        """Goes on with a Prepare that has had to wait, if it is still wanted."""
        is_wanted = any(each.stamp == share.stamp for each in self._wanted(service))
        if is_wanted and not self.platform_error:
            ask(share)
        else:
            self._table.post(service, events.LoadCancelled())

    def _ask(self, service: Service, request: api.Prepare | api.Activate | api.Remove) -> None:
        def ask(_: object = None) -> None:
            self._env.ask_platform(request, answered)

        def answered(reply: api.Reply) -> None:
            if reply.code == "compiling" and isinstance(request, api.Prepare):
                service.share.delay = reply.cause
                pause = min((self._env.now() - began) * _POLL_FRACTION, HEALTH_INTERVAL)
                self._env.call_later(pause, partial(self._resume, service, ask, request.share))
            elif reply.code == "needs-sets" and (fuller := self._with_contents(request)):
                self._ask(service, fuller)
            else:
                self._table.post(service, events.ControllerAnswered(request, reply))

        service.share.asking, began = True, self._env.now()
        ask()

    def _with_contents(self, request: api.AnyRequest) -> api.Prepare | None:
        if not isinstance(request, api.Prepare) or request.contents:
            return None
        digests = {each.digest for each in request.share.sets} & self.sets.held.keys()
        contents = {each: self.sets.held[each] for each in digests}
        return replace(request, contents=contents) if contents else None

    def watch(self) -> None:
        """Asks for the controller's health, now and from then on periodically."""
        self._env.ask_platform(api.Health(), self._take_health)

    def _take_health(self, reply: api.Reply) -> None:
        self.links = reply.links
        if reply.ok:
            keys = (each.key for each in reply.keys if not (each.is_retired or each.is_for_borders))
            self.abilities = Abilities(
                reply.seals,
                reply.encrypts,
                tuple(keys),
                reply.replicates,
                reply.moves_flows,
                has_sets=reply.has_sets,
                has_dry_runs=reply.has_dry_runs,
            )
        if reply.ok and reply.instance != self._instance:
            self._env.ask_platform(api.List(), self._take_list)
            return
        if reply.ok:
            self.paths = reply.paths
            self._take_faults(reply.faults)
            self.guard.follow(reply)
        else:
            self._lose(reply.cause)
        delay = HEALTH_INTERVAL if reply.ok else HEALTH_INTERVAL_WHILE_DOWN
        self._env.call_later(delay, self.watch)

    def _lose(self, cause: str) -> None:
        cause = cause or "its platform controller failed"
        if cause != self.platform_error:
            # The daemons start side by side, so at first it is usual to find nobody there.
            log.log(logging.WARNING if self._was_connected else logging.INFO, "%s", cause)
            self._instance, self.platform_error = None, cause
            self._table.post_to(self._table.busy, events.ControllerChanged())

    def _take_faults(self, faults: tuple[api.Fault, ...]) -> None:
        services = self._table.services
        causes = dict.fromkeys(self._unhealthy, "")
        for fault in faults:
            if fault.key in services and services[fault.key].record.live == fault.stamp:
                causes[fault.key] = fault.cause
        self._unhealthy = [key for key, cause in causes.items() if cause]
        for key, cause in causes.items():
            if key in services and services[key].share.health_error != cause:
                self._table.post(services[key], events.HealthChanged(cause))

    def _take_list(self, reply: api.Reply) -> None:
        """Starts afresh from the shares that a new instance of the controller holds."""
        self._env.call_later(HEALTH_INTERVAL_WHILE_DOWN, self.watch)
        if not reply.ok:
            self._lose(reply.cause)
            return
        log.info("the platform holds %d shares", len(reply.shares))
        self._instance, self.platform_error, self._was_connected = reply.instance, "", True
        for service in self._table.services.values():
            service.share.loaded, service.share.active, service.share.refusals = {}, 0, {}
        for held in sorted(reply.shares, key=lambda each: -each.stamp):
            self._adopt(held)
        for service in list(self._table.services.values()):
            self._table.post(
                service, events.Repair() if service.record.pending else events.ControllerChanged()
            )

    def _generation_of(self, held: api.Held) -> Generation | None:
        """Returns the generation that was stored with a share in the kernel, if it is valid."""
        try:
            generation = codec.decode(Generation, held.record)
        except codec.DecodeError:
            return None
        is_same = (generation.key, generation.stamp) == (held.key, held.stamp)
        return generation if is_same and not validation_error(generation, self._me) else None

    def _adopt(self, held: api.Held) -> None:
        """Takes a loaded share into the record, since the store may be wiped, behind or damaged."""
        service = self._table.services.get(held.key)
        generation = service.record.generation(held.stamp) if service else None
        is_same = generation is not None and codec.encode(generation) == held.record
        real = None if is_same else self._generation_of(held)
        if service and generation and real:
            log.error("the stored copy of %s differs from what runs, and is replaced", held.key)
            kept = service.record.generations
            service.change(generations=tuple(real if e is generation else e for e in kept))
        generation = real or generation
        if service is None:
            if generation is None:
                log.warning("the share of %s has no record that fits; it is left alone", held.key)
                return
            service = self._table.service(held.key, generation.fpr.fpros[0].platform)
        service.share.loaded[held.stamp] = True
        if generation and self.sets.lacks(generation):
            self.sets.watch()
        if held.active:
            service.share.active = held.stamp
        if generation is None or service.is_discarded(generation):
            return
        if rank(generation.term) > rank(service.term):
            service.successor = generation.term
        record = service.record
        if service.successor or record.coordinator != self._me:
            if held.stamp == record.live or held.stamp > max(record.keep_from - 1, 0):
                service.hold(generation)
        elif held.active and held.stamp >= record.decided and generation.term == record.term:
            # The head opens its entry only after the commit.
            self._adopt_decision(service, generation)
        elif record.keep_from <= held.stamp < record.live:
            service.hold(generation)

    def _adopt_decision(self, service: Service, generation: Generation) -> None:
        """Records a generation as committed, because the head's own kernel has it active."""
        record = service.record
        if generation.stamp > record.decided:
            service.hold(generation)
            service.change(
                decided=generation.stamp,
                decided_term=record.term,
                live=generation.stamp,
                number=generation.number,
                pending=participants(service.record.generations, self._me),
                asked=b"",
            )
            self._local.pass_stamp(generation.stamp)
        if record.unverified:
            service.change(unverified=False)


def take_answer(_: object, service: Service, event: events.ControllerAnswered) -> None:
    """Notes what the platform holds after a request, or why it has refused."""
    share, request, reply = service.share, event.request, event.reply
    stamp = request.share.stamp if isinstance(request, api.Prepare) else request.stamp
    share.asking = False
    if not reply.ok:
        step = -stamp if isinstance(request, api.Remove) else stamp
        share.refusals[step] = (reply.refusal, reply.code)
    elif isinstance(request, api.Prepare):
        share.loaded[stamp] = True
        if request.activate:
            share.active = stamp
        if service.attempt is not None and service.attempt.generation.stamp == stamp:
            share.notes = reply.notes
    elif isinstance(request, api.Activate):
        share.active = stamp
    else:
        share.loaded.pop(stamp, None)
        if share.active == stamp:
            share.active = 0


def cancel_load(_: object, service: Service, event: events.LoadCancelled) -> None:
    """Frees the service for its next request to the controller."""
    service.share.asking = False


def take_health(_: object, service: Service, event: events.HealthChanged) -> None:
    """Notes why the live share has failed, or that it works again."""
    service.share.health_error = event.cause
