"""Finds out whether the platforms would take a generation, for `svcmgrd plan`.

Each platform judges it by the code that judges a Prepare, but records and loads nothing. So a dry
run needs no Abort, and no crash or lost message can leave anything of it behind.
"""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, field

from flowsig.fpr.batches import IDLE_SECONDS, Batches
from flowsig.fpr.standby import fpro_of, seen_by
from flowsig.middleboxes import cost
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Fpr, Generation, Platform, ServiceKey
from flowsig.nslp.nni import DryRun, Inspect, Inspection
from flowsig.nslp.uni import Remark
from signald.protocol import prepare
from signald.protocol.context import Context
from signald.protocol.core.events import Judged
from signald.protocol.policy import Policy, misnamed, validation_error
from signald.protocol.rpc import RpcClient
from signald.protocol.shares.reconciler import is_quickly_cut, own_share

_COMPILING_PAUSE = 0.05
_TOO_OLD = "it was not asked, since its release has no dry runs"
_NO_PLUGIN = "its host was not asked, since its platform plugin has no dry runs"


class _Batch(Struct):
    """What the dry runs of one batch would have made of this platform."""

    policy: Policy | None = None
    passed: set[ServiceKey] = field(default_factory=set)
    routes: dict[ServiceKey, Fpr] = field(default_factory=dict)
    """Those that this platform would head."""


class DryRuns:
    """Asks the platforms of a route as their head, and answers as one of them."""

    def __init__(self, ctx: Context, rpc: RpcClient) -> None:
        self._ctx, self._rpc, self._batches = ctx, rpc, Batches(_Batch)
        self._is_sweeping = False

    def routes(self, key: ServiceKey, by_admin: bool, batch: int) -> dict[ServiceKey, Fpr]:
        """Returns the routes that have passed here, at their head, in this batch."""
        return self._batch(key, by_admin, batch).routes

    def ask(self, run: DryRun, done: Callable[[Judged], None]) -> None:
        """Asks all platforms at once. `done` hears of the first on the route that would refuse."""
        ctx, generation = self._ctx, run.generation
        answers: dict[str, Inspection | str] = {}
        is_over = False

        def take(name: str, answer: Inspection | str) -> None:
            nonlocal is_over
            answers[name] = answer
            if not is_over and (result := _judged(run, answers)):
                is_over = True
                if not result.cause:
                    routes = self.routes(generation.key, generation.by_admin, run.batch)
                    routes[generation.key] = ctx.reconciler.sets.filled(fpr)
                done(result)

        fpr, question = generation.fpr, Inspect(0, generation.key, 0, dry_run=run)
        for each in generation.platforms:
            if each.name == ctx.me.name:
                self.answer(ctx.me, question, partial(take, each.name))
            else:
                wait = run.timeout_ms / 1000
                self._rpc.ask(each, question, Inspection, wait, partial(take, each.name))

    def answer(
        self, sender: Platform, question: Inspect, done: Callable[[Inspection], None]
    ) -> None:
        """Judges this platform's share: first by the policy, and then by the controller."""
        ctx, run = self._ctx, question.dry_run
        assert run is not None
        generation, can = run.generation, ctx.reconciler.can
        deadline = ctx.env.now() + 0.9 * min(run.timeout_ms / 1000, prepare.MAX_WAIT)
        # A tenant must not learn from the answer what other tenants' services are called.
        tenant = generation.key.tenant
        without = tuple(e for e in run.without if generation.by_admin or e.tenant == tenant)

        def end(cause: str, notes: tuple[str, ...] = ()) -> None:
            ctx.env.call_later(
                0, partial(done, Inspection(question.id, cause, abilities=can, notes=notes))
            )

        def ask(share: api.Share) -> None:
            if cause := ctx.reconciler.unprotected(share):
                end(cause)
                return
            premises = tuple(each for each in run.premises if each.platform == ctx.me.name)
            may_defer = not cost.is_quick(share.fpro.pms)
            request = api.DryRun(ctx.policy.confine(share), premises, may_defer, run.batch, without)
            ctx.env.ask_platform(request, partial(take, share))

        def take(share: api.Share, reply: api.Reply) -> None:
            if reply.code == "compiling" and ctx.env.now() < deadline:
                ctx.env.call_later(_COMPILING_PAUSE, partial(ask, share))
            else:
                end(reply.refusal, reply.notes)

        if cause := self._objection(sender, generation, run.batch, without):
            end(cause)
        elif not can.has_dry_runs:
            end("", (_NO_PLUGIN,))
        elif is_quickly_cut(generation):
            ask(own_share(generation, ctx.me.name))
        else:
            ctx.env.compute(tenant, partial(own_share, generation, ctx.me.name), ask)

    def _objection(
        self, sender: Platform, generation: Generation, number: int, without: tuple[ServiceKey, ...]
    ) -> str:
        ctx, me = self._ctx, self._ctx.me.name
        if cause := misnamed(generation.key) or validation_error(generation, me):
            return cause
        if sender.name != generation.coordinator:
            return f"{sender.name} is not the head"
        batch = self._batch(generation.key, generation.by_admin, number)
        policy = batch.policy = batch.policy or ctx.policy.copy()
        for key in set(without) - batch.passed:
            policy.count(key, None)
        cause = policy.objection(seen_by(generation, me), generation.position(me) or 0)
        if not cause:
            batch.passed.add(generation.key)
            policy.count(generation.key, len(fpro_of(generation.fpr, me).pms), generation.fpr.sets)
        return cause or ctx.reconciler.platform_error

    def _batch(self, key: ServiceKey, by_admin: bool, number: int) -> _Batch:
        batch = self._batches.get("" if by_admin else key.tenant, number, self._ctx.env.now())
        if not self._is_sweeping:
            self._sweep()
        return batch

    def _sweep(self) -> None:
        self._batches.sweep(self._ctx.env.now())
        self._is_sweeping = bool(self._batches)
        if self._is_sweeping:
            self._ctx.env.call_later(IDLE_SECONDS / 4, self._sweep)


def _judged(run: DryRun, answers: dict[str, Inspection | str]) -> Judged | None:
    """Returns the result, or None while a platform ahead of any that refuses has yet to answer."""
    remarks: list[Remark] = []
    for name in (each.name for each in run.generation.platforms):
        answer = answers.get(name)
        if answer is None:
            return None
        if isinstance(answer, str):
            cause = answer
        elif answer.abilities is None:
            cause = prepare.untested(run.generation, run.premises, name)
            remarks.append(Remark(name, _TOO_OLD))
        else:
            cause = answer.cause
            remarks += (Remark(name, each) for each in answer.notes)
        if cause:
            return Judged((), cause, name)
    return Judged(tuple(remarks))
