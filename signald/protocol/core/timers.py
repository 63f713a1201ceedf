"""Gives each service one timer, which is set for the earliest of its deadlines and retries."""

from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Repair, Tick
from signald.protocol.core.state import NEVER, Phase, Service
from signald.protocol.core.table import ServiceTable

FIRST_RETRY = 0.5
"""Seconds until a request that the controller or DNS has refused is made again."""
FIRST_REPEAT = 2.0
"""Seconds until a message is repeated. GIST loses one only with its connection, so this is long."""
MAX_RETRY = 8.0


class Timers:
    """Posts `Tick` at a service's deadlines, and `Repair`, with backoff, while it is unsettled."""

    def __init__(self, env: Environment, table: ServiceTable) -> None:
        self._env, self._table = env, table

    def schedule(self, service: Service, is_unsettled: bool) -> None:
        """Sets the timer. One that is set too early is left alone, since a Tick does no harm."""
        state, at_head, now = service.timers, service.at_head, self._env.now()
        if not is_unsettled:
            state.reset_backoff()
        elif state.retry_at == NEVER:
            first = FIRST_RETRY if service.share.refusals else FIRST_REPEAT
            state.retry_delay = min(2 * state.retry_delay or first, MAX_RETRY)
            state.retry_at = now + state.retry_delay

        due = state.retry_at
        if service.phase is not Phase.WRITING:
            due = min(due, at_head.job_deadline, *(when for when, _ in at_head.drains))
            if service.attempt is not None:
                due = min(due, service.attempt.deadline, service.attempt.resend_at)
        if due < state.timer_at or (due == NEVER and state.timer is not None):
            if state.timer is not None:
                state.timer.cancel()
            state.timer, state.timer_at = None, due
            if due < NEVER:
                delay = max(due - now, 0) + 0.001
                state.timer = self._env.call_later(delay, lambda: self._wake(service))

    def _wake(self, service: Service) -> None:
        state, disk = service.timers, service.disk
        state.timer, state.timer_at = None, NEVER
        if self._env.now() >= state.retry_at:
            state.retry_at = NEVER
            service.share.refusals.clear()
            disk.urgent = disk.saved is not service.record and disk.saving is None
            self._table.post(service, Repair())
        self._table.post(service, Tick())
