"""Finds the loss-free rate for one packet size and number of flows, and latency around it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flowbench.tester import Tester, Trial
from flowbench.traffic import Traffic

_KEPT_PACE = 0.95
"""A trial that reached less than this share of its rate was held back by the generator."""
_WARM_UP_RATE = 50_000
_SAMPLE = 10_000


class Rate(NamedTuple):
    amount: float
    is_share: bool = False
    """If true, `amount` is a share of the loss-free rate. Otherwise it is packets a second."""


class Plan(NamedTuple):
    seconds: float = 1.0
    """The length of one trial."""
    loss: float = 0.0
    """The share that a trial may lose and still pass."""
    steps: int = 8
    """The number of steps in the binary search."""
    rates: Sequence[Rate] = ()

    @property
    def trials(self) -> int:
        return 1 + self.steps + len(self.rates)


def measure(
    tester: Tester, traffic: Traffic, plan: Plan, advance: Callable[[int], object]
) -> dict[str, Any]:
    """Runs the trials for one kind of traffic. `advance` counts those that are done or skipped."""

    def run(rate: float) -> Trial:
        trial = tester.trial(traffic, max(round(rate * plan.seconds), 1), rate)
        advance(1)
        return trial

    # A device sets its state up at a flow's first packet, which is not what is measured here.
    tester.trial(traffic, traffic.flows, _WARM_UP_RATE)
    fastest = tester.trial(traffic, _SAMPLE)
    for _ in range(2):
        fastest = tester.trial(traffic, max(round(fastest.rate * plan.seconds / 2), _SAMPLE))
    advance(1)
    best, is_device = fastest.rate, False
    if fastest.loss <= plan.loss:
        advance(plan.steps)
    else:
        best, low, high, failed = 0.0, 0.0, fastest.rate, fastest
        # What arrived at full speed is mostly close, and may be far below half of it.
        rate = max(min(1.1 * fastest.received / fastest.seconds, high / 2), 1 / plan.seconds)
        for _ in range(plan.steps):
            trial = run(rate)
            if trial.loss <= plan.loss:
                best, low = max(best, trial.rate), rate
            else:
                high, failed = rate, trial
            rate = max(min((low + high) / 2, 2 * rate), 1 / plan.seconds)
        is_device = failed.unsent < failed.sent - failed.received and best >= _KEPT_PACE * low
    loads = []
    for amount, is_share in plan.rates:
        rate = amount * best if is_share else amount
        if rate * plan.seconds < 1:
            advance(1)
            continue
        trial = run(rate)
        loads.append(
            {
                "asked_pps": round(rate),
                "sent_pps": round(trial.rate),
                "loss": trial.loss,
                "generator_kept_up": trial.rate >= _KEPT_PACE * rate and not trial.unsent,
                "latency_us": trial.delays,
            }
        )
    return {
        "size": traffic.size,
        "flows": traffic.flows,
        "generator_pps": round(fastest.rate),
        "loss_free_pps": round(best),
        "loss_free_mbps": round(best * traffic.size * 8 / 10**6, 1),
        "limit": "device" if is_device else "generator",
        "loads": loads,
    }
