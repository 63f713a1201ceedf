"""Says what state a service is in, and inspects its shares on the platforms that carry them."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from flowsig.fpr import protection, standby
from flowsig.middleboxes.bras import passwords
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Fpr, Generation, Platform, PublicKey
from flowsig.nslp.nni import Abilities, Inspect, Inspection, Record
from flowsig.nslp.uni import CANNOT_ENCRYPT, Counter, ReplicaRole, ServiceInfo, ShareInfo, State
from signald.protocol.core.environment import Environment
from signald.protocol.core.persistence import Persistence
from signald.protocol.core.state import Service
from signald.protocol.peers import Peers
from signald.protocol.rpc import RpcClient
from signald.protocol.shares.reconciler import Reconciler

MAX_SHOW = 2.0
DIFFERS = "its copy of the service differs from the head's; apply the service again from its file"
ABSENT = "it does not have the service, since it was out of reach"
UNVERIFIED = "its record comes from a backup; run `sigmgr recover`"


def cannot_seal(platform: str) -> str:
    """Tells the operator what to do about a platform that keeps tunnels open."""
    return f"{platform} cannot seal them; upgrade it, or its platform plugin"


def shown_route(fpr: Fpr) -> Fpr:
    """Returns a route as replies have it: without passwords and secrets."""
    return protection.hidden(passwords.hidden(fpr))


class Status(Struct):
    """Works out whether a service is active or degraded, and collects its shares' counters."""

    _env: Environment
    _me: Platform
    _peers: Peers
    _rpc: RpcClient
    _reconciler: Reconciler
    _persistence: Persistence

    @property
    def platform_error(self) -> str:
        """What is wrong with this platform as a whole: its controller, or else its disk."""
        return self._reconciler.platform_error or self._persistence.error

    def abilities_of(self, name: str) -> Abilities | None:
        """Returns how a platform can protect tunnels, or None if it has not told."""
        if name == self._me.name:
            return self._reconciler.abilities
        peer = self._peers.known.get(name)
        return peer.abilities if peer else None

    def unable_to_seal(self, fpr: Fpr) -> str:
        """Names the first platform of a route that is known to be unable to seal, or returns ""."""
        for fpro in fpr.fpros:
            abilities = self.abilities_of(fpro.platform.name)
            if abilities is not None and not abilities.seals:
                return fpro.platform.name
        return ""

    def _why_open(self, service: Service, generation: Generation) -> str:
        if generation.secrets:
            return ""
        if name := self.unable_to_seal(generation.fpr):
            return cannot_seal(name)
        if error := service.at_head.refresh_error:
            return f"it could not be sealed: {error}"
        return service.at_head.shortfall or "its head seals it once the whole route can be"

    def degraded_cause(self, service: Service) -> str:
        """Returns why a committed service is degraded, as far as this platform can see, or ""."""
        current = service.record.current
        if current is None:
            return ""
        causes = (self._cause_at(service, each.name) for each in current.platforms)
        error = service.at_head.refresh_error
        why = f"{ABSENT}, and it cannot be given it: {error}" if error else ABSENT
        absent = (self._peers.error(name) or f"{name}: {why}" for name in _absent(current))
        return "; ".join(filter(None, (*causes, *absent)))

    def _cause_at(self, service: Service, name: str) -> str:
        if name == self._me.name:
            own = service.share.fault or self.platform_error
            if not own and (error := service.at_head.rollback_error):
                own = f"its last change was not confirmed, and cannot go back yet: {error}"
            cause = UNVERIFIED if service.record.unverified else own
        elif error := self._peers.error(name):
            return error
        else:
            agrees = service.at_head.agreement.get(name, True)
            cause = service.at_head.faults.get(name, "" if agrees else DIFFERS)
        return f"{name}: {cause}" if cause else ""

    def summary(self, service: Service) -> ServiceInfo | None:
        """Returns a service's entry in a listing, or None if it is only a tombstone."""
        record = service.record
        pending = tuple(each.name for each in record.pending)
        generation = _shown_generation(record)
        if generation is None:
            return ServiceInfo(record.key, State.DELETING, pending=pending) if pending else None
        cause = self.degraded_cause(service)
        state = State.DEGRADED if cause else State.ACTIVE if record.current else State.PREPARED
        route, heir = generation.fpr.platforms, record.head if record.term else None
        number = generation.number
        return ServiceInfo(
            record.key,
            state,
            number,
            cause,
            route,
            pending,
            coordinator=heir,
            unconfirmed=generation.unconfirmed,
        )

    def show(
        self, service: Service, info: ServiceInfo, wait: float, done: Callable[[ServiceInfo], None]
    ) -> None:
        """Adds the route and the shares to a summary. Only the head asks the other platforms."""
        record = service.record
        generation = _shown_generation(record)
        if generation is None:
            done(info)
            return
        asked = generation.platforms if record.coordinator == self._me.name else (self._me,)
        shares: dict[str, ShareInfo] = {}
        wireguards: dict[str, str] = {}
        carrying: list[str] = []
        idle: dict[str, ReplicaRole] = {}

        def take(name: str, result: Inspection | str) -> None:
            found = Inspection(0, result) if isinstance(result, str) else result
            cause = self._cause_at(service, name) or (found.cause and f"{name}: {found.cause}")
            healthy = State.ACTIVE if record.current else State.PREPARED
            state = State.DEGRADED if cause else healthy
            shares[name] = ShareInfo(
                name, state, cause, found.hook, found.counters, lag_ms=found.lag_ms
            )
            idle[name] = ReplicaRole.DRAINED if found.is_drained else ReplicaRole.STANDBY
            wireguards[name] = found.text
            carrying.extend(found.carrying if name == self._me.name else ())
            if len(shares) == len(asked):
                ordered = tuple(shares[each.name] for each in asked)
                if generation.stages:
                    roles = idle | dict.fromkeys(carrying, ReplicaRole.CARRYING)
                    ordered = _with_roles(ordered, roles, _absent(generation))
                fpr, why_open = shown_route(generation.fpr), self._why_open(service, generation)
                tunnels = tuple(protection.described(fpr, why_open, wireguards))
                whole = replace(
                    info, fpr=fpr, shares=ordered, proved=generation.proved, tunnels=tunnels
                )
                if not info.cause and (causes := [each.cause for each in ordered if each.cause]):
                    whole = replace(whole, state=State.DEGRADED, cause="; ".join(causes))
                done(whole)

        question = Inspect(0, generation.key, generation.stamp)
        for platform in asked:
            self.inspect(platform, question, min(wait, MAX_SHOW), partial(take, platform.name))

    def inspect(
        self,
        platform: Platform,
        question: Inspect,
        wait: float,
        done: Callable[[Inspection | str], None],
    ) -> None:
        """Asks a platform about a share. `done` gets the answer, or the cause why none came."""
        if platform.name == self._me.name:
            self.answer(question, done)
        else:
            self._rpc.ask(platform, question, Inspection, wait, done)

    def answer(self, question: Inspect, done: Callable[[Inspection], None]) -> None:
        """Answers a question about a share on this platform, by asking the controller."""
        if not question.stamp:
            self._tell_keys(question, partial(self._add_mtus, question, done))
            return

        def answered(reply: api.Reply) -> None:
            counters = tuple(Counter(name, value % 2**63) for name, value in reply.counters.items())
            cause = reply.refusal
            output = reply.pcap, reply.position % 2**63, reply.text
            found = Inspection(
                question.id, cause, reply.hook, counters, *output, is_drained=reply.is_drained
            )
            lag_ms = reply.lag_ms and reply.lag_ms % 2**32
            done(replace(found, carrying=reply.carrying, lag_ms=lag_ms, is_broken=reply.is_broken))

        self._env.ask_platform(_platform_request(question), answered)

    def _tell_keys(self, question: Inspect, done: Callable[[Inspection], None]) -> None:
        """Answers with this platform's abilities, and with its current key for each address."""
        can = self._reconciler.can

        def answered(reply: api.Reply) -> None:
            cause = reply.refusal
            keys = (PublicKey(self._me.name, e.address, e.key, e.port % 2**16) for e in reply.keys)
            done(Inspection(question.id, cause, abilities=can, keys=tuple(keys)))

        if question.addresses and can.encrypts:
            self._env.ask_platform(api.Keys(question.addresses), answered)
        else:
            cause = self._reconciler.platform_error or CANNOT_ENCRYPT * bool(question.addresses)
            self._env.call_later(0, partial(answered, api.Reply(not cause, cause=cause)))

    def _add_mtus(
        self, question: Inspect, done: Callable[[Inspection], None], answer: Inspection
    ) -> None:
        def answered(reply: api.Reply) -> None:
            done(replace(answer, mtus=tuple(each % 2**32 for each in reply.mtus)))

        if question.outlets and self._reconciler.can.seals and not answer.cause:
            self._env.ask_platform(api.Measure(question.outlets), answered)
        else:
            done(answer)


def _absent(generation: Generation) -> list[str]:
    """Names the replicas that were out of reach when the generation was made."""
    stages = standby.stages_of(generation.fpr) if generation.stages else ()
    return [name for each in stages for name in each.platforms if generation.position(name) is None]


def _with_roles(
    shares: tuple[ShareInfo, ...], roles: dict[str, ReplicaRole], absent: list[str]
) -> tuple[ShareInfo, ...]:
    return (
        *(replace(each, role=roles[each.platform]) for each in shares),
        *(ShareInfo(name, State.DEGRADED, ABSENT, role=ReplicaRole.ABSENT) for name in absent),
    )


def _shown_generation(record: Record) -> Generation | None:
    """Returns the generation in force, or else the newest that is prepared."""
    return record.current or (record.generations[-1] if record.generations else None)


def _platform_request(question: Inspect) -> api.AnyRequest:
    key, stamp, pm = question.key, question.stamp, question.pm
    if question.observer:
        return api.Observe(key, stamp, question.observer, question.pattern)
    if not pm:
        return api.Inspect(key, stamp)
    if not question.handler:
        return api.Capture(key, stamp, pm, question.since)
    if question.value is None:
        return api.ReadHandler(key, stamp, pm, question.handler)
    return api.WriteHandler(key, stamp, pm, question.handler, question.value)
