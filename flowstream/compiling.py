"""Compiles costly shares outside the event loop, so that other requests are answered meanwhile.

A Prepare that may be deferred is answered with `compiling` until its code is in the caches. It
changes nothing until it is sent again, so a sender that gives up leaves nothing behind.
"""

import contextlib
import time
from collections.abc import Hashable
from concurrent import futures
from dataclasses import dataclass

import msgspec

from flowsig.bpf.asm import BudgetError
from flowsig.bpf.programs import Hook
from flowsig.compiler.ebpf import xdp
from flowsig.nslp import platform_api as api
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.plan import Plan, plan_of
from flowsig.runtime.background import Background
from flowstream.controller import Controller
from flowstream.shares import flow_state, loader

_FIRST_WAIT = 0.01
"""The seconds for which a request waits. Most shares are ready by then, and are sent only once."""
_FORGOTTEN_AFTER = 5.0


@dataclass(slots=True)
class _Job:
    future: futures.Future[Plan]
    asked_at: float


class Compiler:
    """Stands in front of the Controller, and compiles a Prepare's chain in a thread first."""

    def __init__(self, controller: Controller, xdp_nics: tuple[str, ...]) -> None:
        self._controller, self._xdp_nics = controller, set(xdp_nics)
        self._background = Background()
        self._jobs: dict[Hashable, _Job] = {}

    def answer(self, message: bytes) -> bytes:
        self._forget_abandoned()
        try:
            request = api.decode_request(message)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return self._controller.answer(message)
        if isinstance(request, api.Prepare | api.DryRun) and request.may_defer:
            return api.encode(self._prepare(request))
        return api.encode(self._controller.handle(request))

    def _prepare(self, request: api.Prepare | api.DryRun) -> api.Reply:
        share = request.share
        # Without the stamp, so that a request that ran out of time can be sent again.
        key = (share.key.tenant, share.fpro, share.admitted, share.wire, share.borrowed)
        if (job := self._jobs.get(key)) is None:
            future = self._background.submit(share.key.tenant, lambda: self._compile(share))
            job = self._jobs[key] = _Job(future, 0)
            futures.wait([future], _FIRST_WAIT * self._is_alone(job))
        job.asked_at = time.monotonic()
        if not job.future.done():
            return api.Reply(False, request.id, "its PMs are being compiled", "compiling")
        del self._jobs[key]
        # No cache keeps a failure, so the controller would take as long again to find it.
        if isinstance(error := job.future.exception(), Refusal | ValueError):
            return api.Reply(False, request.id, str(error))
        return self._controller.handle(request)

    def _is_alone(self, job: _Job) -> bool:
        """Whether no other job runs. The loop must not wait for each of a flood of requests."""
        return all(each is job or each.future.done() for each in self._jobs.values())

    def _compile(self, share: api.Share) -> Plan:
        plan = plan_of(share.fpro, () if share.is_head else share.admitted, share.wire)
        if (plane := self._controller.plane) and plane.shares.replicator.is_on:
            plan = flow_state.with_notices(plan, share)
        loader.compiled(plan.chain, Hook.TC)
        if all(interface.nic in self._xdp_nics for interface in plan.interfaces):
            with contextlib.suppress(xdp.Unsupported, BudgetError):
                loader.compiled(plan.chain, Hook.XDP)
        return plan

    def _forget_abandoned(self) -> None:
        for key, job in list(self._jobs.items()):
            is_abandoned = job.asked_at + _FORGOTTEN_AFTER < time.monotonic()
            if is_abandoned and (job.future.cancel() or job.future.done()):
                del self._jobs[key]
