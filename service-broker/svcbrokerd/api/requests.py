"""The requests of operators and platforms: who may ask what, and where each goes."""

import asyncio
import logging
from collections import Counter, defaultdict
from ipaddress import ip_network
from typing import assert_never
from weakref import WeakValueDictionary

from msgspec.structs import replace

from flowsig.check.changes import why_unshared
from flowsig.fpr.validate import InvalidFpr, validate
from flowsig.middleboxes import catalogue, cost
from flowsig.middleboxes.bras import passwords
from flowsig.nslp import broker_api as api
from flowsig.nslp import netpaas
from flowsig.nslp.broker import Intent
from flowsig.nslp.model import Folder, Fpr, Fpro, Platform
from flowsig.nslp.uni import Outcome, misnamed_folder
from flowsig.runtime.rate_limit import TokenBucket
from flowsig.runtime.security.tls import Identity, Role
from flowsig.runtime.settings import Settings, TenantSection
from flowsig.text import quoted, suggestion
from svcbrokerd import planning
from svcbrokerd.api import status
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.domain import Infeasible, Undecided
from svcbrokerd.intents import Intents
from svcbrokerd.netpaas import NetPaasService
from svcbrokerd.observing import registry
from svcbrokerd.planning.confining import is_within
from svcbrokerd.reconciling import draining
from svcbrokerd.store import Store, StoreError, StoreRefused, records
from svcbrokerd.verify import Violated

CATCHING_UP_SECONDS = 20.0

log = logging.getLogger(__name__)


class Refusal(Exception):
    pass


def _fault(intent: Intent, current: Intent | None, budget: float) -> str:
    """Says what a head would refuse of the PMs. Like a head, it is strict only with new ones."""
    pms = tuple(each.as_pm() for each in intent.chain if not catalogue.needs_address(each))
    running = []
    # Between other end points it is a new service to the heads.
    if current and (current.source, current.destination) == (intent.source, intent.destination):
        running = [each.as_pm() for each in current.chain]
    in_clear = passwords.in_clear(Fpr("", (Fpro(Platform("", "", 0), pms=pms),)))
    if cause := passwords.surplus(in_clear) or cost.overdraft(pms, running, budget):
        return cause
    judged = {(pm.type, pm.config) for pm in running}
    for pm in pms:
        try:
            catalogue.check(pm)
        except catalogue.PmError as error:
            return f"PM {quoted(pm.name)}: {error}"
        if (pm.type, pm.config) not in judged and (cause := catalogue.refusal(pm)):
            return f"PM {quoted(pm.name)}: {cause}"
    if intent.replicas > 1 and intent.replica_mode == "active":
        at_ends = {each.name for each in intent.chain if each.near}
        for cause in filter(None, (why_unshared(pm) for pm in pms if pm.name not in at_ends)):
            return f"{cause}, so active replicas cannot share its flows; use standbys"
    return ""


def _overreach(limits: TenantSection, intent: Intent) -> str:
    """Says which of a tenant's limits the intent exceeds.

    Heads take the broker for an administrator.
    """
    if not is_within(intent.source, limits.prefixes):
        return f"the source {intent.source}; its prefixes are {' '.join(limits.prefixes) or 'none'}"
    if intent.bandwidth > limits.max_bandwidth:
        return f"more than {limits.max_bandwidth:g} Mbit/s for a service (max-bandwidth)"
    for pm in intent.chain:
        if pm.type not in limits.pm_types:
            return f"the PM type {quoted(pm.type)}; it has {' '.join(limits.pm_types)} (pm-types)"
        if pm.cycles:
            return "a cost of its own for a PM"
        if catalogue.traits(pm).gets_address and pm.config.strip():
            return "a NAT's configuration: the broker gives it an address"
    return ""


class RequestHandler:
    """Checks that a caller may make a request, and carries it out."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        bookings: Bookings,
        services: Intents,
    ) -> None:
        self.settings = settings
        self.answered = Counter[tuple[type[api.Request], Outcome]]()
        self._store, self._bookings, self._services = store, bookings, services
        self._netpaas = NetPaasService()
        self._buckets = defaultdict[tuple[Role, str], TokenBucket](TokenBucket)
        self._tenants: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def answer(self, request: api.Request, caller: Identity | None) -> api.Reply:
        try:
            self._admit(request, caller)
            reply = await self._carry_out(request, caller.tenant if caller else None)
        except (Refusal, StoreRefused) as error:
            reply = api.Reply(Outcome.REFUSED, str(error))
        except Violated as error:
            reply = api.Reply(Outcome.REFUSED, str(error), error.constraint, error.trace)
        except Infeasible as error:
            reply = api.Reply(Outcome.REFUSED, str(error), error.constraint)
        except (StoreError, Undecided) as error:
            reply = api.Reply(Outcome.UNKNOWN, str(error))
        except Exception as error:
            log.exception("a request failed")
            reply = api.Reply(Outcome.REFUSED, f"the broker failed ({error!r}); see its log")
        self.answered[type(request), reply.outcome] += 1
        if isinstance(request, api.Send | api.Delete | api.Drain | api.Undrain):
            named = request.intent if isinstance(request, api.Send) else request
            names = [getattr(named, each, "") for each in ("tenant", "service", "platform")]
            what = " ".join([type(request).__name__.lower(), *map(quoted, filter(None, names))])
            log.info("%s: %s: %s %s", caller or "anyone", what, reply.outcome, reply.cause[:512])
        return reply

    def _admit(self, request: api.Request, caller: Identity | None) -> None:
        if caller is None:
            return
        rate = self.settings.signald.request_rate
        if isinstance(request, api.Register | api.Complete):
            own = request.fpr.platforms if isinstance(request, api.Complete) else ()
            own = (request.registration.platform,) if isinstance(request, api.Register) else own
            if not own or (caller.role, caller.name) != (Role.PLATFORM, own[0].name):
                name = quoted(own[0].name) if own else "a route's head"
                raise Refusal(f"the certificate is that of {caller}, not of platform {name}")
        elif caller.role is Role.PLATFORM:
            raise Refusal(f"the certificate is that of {caller}, not an operator's")
        elif caller.tenant is not None:
            if isinstance(request, api.Drain | api.Undrain):
                raise Refusal("only an administrator may do that")
            named = request.intent if isinstance(request, api.Propose | api.Send) else request
            if (whose := getattr(named, "tenant", caller.name)) != caller.name:
                raise Refusal(f"the certificate is tenant {caller.name}'s, not {quoted(whose)}'s")
            rate = self.settings.tenants.get(caller.name, TenantSection()).request_rate
        if not self._buckets[caller.role, caller.name].take(rate):
            raise Refusal(f"{caller} has sent more than {rate} requests a second (request-rate)")

    async def _carry_out(self, request: api.Request, tenant: str | None) -> api.Reply:
        if not isinstance(request, api.Register):
            await self._bookings.observer.caught_up(CATCHING_UP_SECONDS)
        match request:
            case api.Register(registration, news):
                known = self._bookings.registry.known.get(registration.platform.name)
                if registration != known and (cause := registry.validation_error(registration)):
                    raise Refusal(cause)
                self._bookings.registry.hear(registration, news)
                return api.Reply(Outcome.DONE)
            case api.Complete(fpr):
                try:
                    validate(fpr)
                except InvalidFpr as error:
                    raise Refusal(str(error)) from None
                whole = planning.complete(await self._bookings.view(), fpr)
                return api.Reply(Outcome.DONE, fpr=whole)
            case api.Propose(intent):
                intent = await self._checked(intent, tenant)
                if tenant is not None:
                    await self._check_quota(intent)
                plan, remarks = await self._services.plan(intent)
                return api.Reply(Outcome.DONE, remarks=remarks, plan=plan)
            case api.Send(intent, name):
                if name and (cause := misnamed_folder(name)):
                    raise Refusal(cause)
                folder = None if name is None else Folder(name, tenant or "")
                intent = await self._checked(intent, tenant)
                if tenant is None:
                    return await self._send(intent, folder)
                async with self._tenants.setdefault(tenant, asyncio.Lock()):
                    await self._check_quota(intent)
                    return await self._send(intent, folder)
            case api.Delete(service, whose):
                if not all(0 < len(each) <= api.MAX_NAME_LENGTH for each in (service, whose)):
                    raise Refusal(f"a name has 1 to {api.MAX_NAME_LENGTH} characters")
                existed, left = await self._services.delete(whose, service)
                remarks = (left,) if left else ()
                return api.Reply(Outcome.DONE if existed else Outcome.UNCHANGED, remarks=remarks)
            case api.Show():
                return await status.of(self._bookings, tenant)
            case api.Drain(platform) | api.Undrain(platform):
                return await self._drain(platform, isinstance(request, api.Drain))
            case api.NetPaas(question):
                if cause := netpaas.validation_error(question):
                    raise Refusal(cause)
                if tenant is not None and tenant not in self.settings.tenants:
                    raise Refusal(f"the broker's configuration has no section [tenant {tenant}]")
                answer = await self._netpaas.answer(await self._bookings.view(), question, tenant)
                return api.Reply(Outcome.DONE, netpaas=answer)
        assert_never(request)

    async def _send(self, intent: Intent, folder: Folder | None) -> api.Reply:
        plan, has_changed, remarks = await self._services.send(intent, folder)
        outcome = Outcome.DONE if has_changed else Outcome.UNCHANGED
        return api.Reply(outcome, remarks=remarks, plan=plan)

    async def _checked(self, intent: Intent, tenant: str | None) -> Intent:
        """Checks an intent, and sets the prefixes that its tenant is confined to, whatever it had
        there.
        """
        if cause := api.validation_error(intent):
            raise Refusal(cause)
        prefixes, budget = tuple[str, ...](), cost.ADMIN_SECONDS
        if tenant is not None:
            limits = self.settings.tenants.get(tenant)
            if limits is None:
                raise Refusal(f"the broker's configuration has no section [tenant {tenant}]")
            if cause := _overreach(limits, intent):
                raise Refusal(f"tenant {tenant} may not ask for {cause}")
            prefixes = tuple(str(ip_network(each)) for each in limits.prefixes)
            budget = cost.TENANT_SECONDS
        key = records.services_of(intent.tenant) + intent.service
        record = await records.read(self._store, key, records.Service) or records.Service()
        # Large rule sets take seconds, in which the platforms must still be heard.
        if cause := await asyncio.to_thread(_fault, intent, record.intent, budget):
            raise Refusal(cause)
        return replace(intent, confined_to=prefixes)

    async def _check_quota(self, intent: Intent) -> None:
        tenant = intent.tenant
        limits = self.settings.tenants.get(tenant, TenantSection())
        others = await records.read_all(self._store, records.services_of(tenant), records.Service)
        if others.pop(intent.service, None) is None and len(others) >= limits.max_services:
            raise Refusal(f"tenant {tenant} has its {limits.max_services} services (max-services)")
        intents = (intent, *(each.intent for each in others.values() if each.intent))
        if (pms := sum(len(each.chain) * each.replicas for each in intents)) > limits.max_pms:
            raise Refusal(f"tenant {tenant} would have {pms} PMs; max-pms is {limits.max_pms}")

    async def _drain(self, platform: str, is_drained: bool) -> api.Reply:
        known = self._bookings.registry.known
        if platform not in known:
            raise Refusal(
                f"no platform {quoted(platform)} has registered{suggestion(platform, known)}"
            )
        has_changed = await self._bookings.accounts.mark(platform, is_drained=is_drained)
        if not is_drained:
            remarks = await draining.take_back(self._bookings, platform)
            return api.Reply(Outcome.DONE if has_changed else Outcome.UNCHANGED, remarks=remarks)
        moved, staying = await draining.vacate(self._bookings, platform)
        if staying:
            cause = f"{platform} gets no new service, but has to keep {len(staying)}"
            return api.Reply(Outcome.REFUSED, cause, remarks=(*moved, *staying))
        outcome = Outcome.DONE if has_changed or moved else Outcome.UNCHANGED
        return api.Reply(outcome, remarks=tuple(moved))
