"""Checks a plan against its intent's expectations, before anything is booked."""

from msgspec.structs import replace

from flowsig.check.worker.pool import Case, CheckPool, Ruling, without_answer
from flowsig.middleboxes import catalogue
from flowsig.nslp.broker import Intent, Part, Plan
from flowsig.nslp.model import Expected, Fpr
from flowsig.pattern import pitfall
from svcbrokerd import planning
from svcbrokerd.domain import Infeasible, Segment, Solution, Usage, View

CHECK_SECONDS = 20.0


class Violated(Infeasible):
    """A plan breaks an expectation. `trace` is the path of a packet that shows it."""

    def __init__(self, text: str, trace: tuple[str, ...]) -> None:
        super().__init__("expectation", text)
        self.trace = trace


def check_patterns(intent: Intent, current: Intent | None) -> None:
    """Refuses patterns with pitfalls.

    A head sees the filter only as prefixes and ports, so it cannot.
    """
    is_new = current is None or current.only != intent.only
    if is_new and (cause := pitfall(intent.only)):
        raise Infeasible("filter", f"its filter: {cause}")
    known = (current and current.expectations) or ()
    for each in intent.expectations or ():
        if each not in known and (cause := pitfall(each.pattern)):
            raise Infeasible("expectation", f"its expectation {each.demand}: {cause}")


async def verify(
    check_pool: CheckPool,
    intent: Intent,
    view: View,
    segment: Segment,
    solution: Solution,
    unaffected: tuple[Expected, ...] = (),
) -> tuple[str, ...]:
    """Checks a plan's expectations, or raises Violated. Returns what could not be told."""
    fpr = planning.fpr_of(view, segment, solution, None, None, intent.service)
    return _told(await check_pool.rule(intent.tenant, Case(fpr, None, unaffected), CHECK_SECONDS))


def _told(ruling: Ruling) -> tuple[str, ...]:
    remarks = tuple(": ".join(filter(None, (e.platform, e.text))) for e in ruling.remarks)
    if ruling.refusal:
        raise Violated(ruling.refusal, remarks)
    return remarks


async def verify_across(
    check_pool: CheckPool,
    intent: Intent,
    view: View,
    segment: Segment,
    plan: Plan,
    unaffected: tuple[Expected, ...] = (),
) -> tuple[str, ...]:
    """Checks a chain across providers as if it ran at the head, since others show no routes."""
    if any(catalogue.needs_address(pm) for pm in intent.chain):
        case = Case(Fpr("", expectations=intent.expectations or ()), None, unaffected)
        return _told(without_answer(case, "another provider chooses the NAT's address"))
    head = replace(plan.parts[0].route[0], pms=tuple(pm.name for pm in intent.chain), replicas=())
    solution = Solution(Part(view.provider, route=(head,)), Usage(), intent.chain, "", "", ())
    return await verify(check_pool, intent, view, segment, solution, unaffected)
