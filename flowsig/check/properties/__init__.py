"""The properties that can be checked of a network, a module for each kind.

Start with `check` below, which calls them. `reach` is the simplest.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from flowsig.check.analysis import Analysis
from flowsig.check.findings import Budget, Check, Expectation, Finding, Verdict
from flowsig.check.model.network import Network, Origin
from flowsig.check.properties import expectations as expecting
from flowsig.check.properties import handshake, isolation, reach, rules, update
from flowsig.check.properties.focus import focus
from flowsig.nslp.model import Expected
from flowsig.symbolic.bdd import Undecided
from flowsig.symbolic.sets import FEW_BOUNDS

ALL = tuple(Check)

_AT_EACH_INGRESS = {
    Check.REACH: reach.reach,
    Check.LOOPS: reach.loops,
    Check.FIELDS: reach.fields,
    Check.TCP: handshake.connections,
}


def check(
    network: Network,
    expectations: Sequence[Expectation] = (),
    checks: Collection[Check] = ALL,
    budget: Budget = Budget(),  # noqa: B008
    before: Network | None = None,
) -> list[Finding]:
    """Runs checks on a network. `before` is the one that it would replace.

    Raises ValueError for a faulty expectation.
    """
    analysis = Analysis(network, budget)
    if (near := focus(network, before, expectations)) is None:
        return _findings(analysis, expectations, checks, budget, before)
    analysis.machine.memberships.most_exact, analysis.machine.memberships.focus = FEW_BOUNDS, near
    found = _findings(analysis, expectations, checks, budget, before)
    # Each expectation has one finding, and these come first.
    for at, each in enumerate(expectations if Check.EXPECT in checks else ()):
        if found[at].verdict is Verdict.UNKNOWN:
            if analysis.machine.memberships.most_exact == FEW_BOUNDS:
                analysis = Analysis(network, budget)
                analysis.machine.memberships.focus = near
            (found[at],) = _findings(analysis, [each], {Check.EXPECT}, budget, None)
    return found


def _findings(
    analysis: Analysis,
    expectations: Sequence[Expectation],
    checks: Collection[Check],
    budget: Budget,
    before: Network | None,
) -> list[Finding]:
    network, found = analysis.network, list[Finding]()

    def ask(
        kind: Check,
        about: str,
        question: Callable[[], Iterable[Finding]],
        service: str = "",
        origin: Origin | None = None,
        stated: Expected | None = None,
    ) -> None:
        try:
            if kind in checks:
                found.extend(question())
            return
        except Undecided as error:
            cause = str(error)
        except MemoryError:
            cause = f"it needs more than the budget of {budget.nodes:,} nodes"
        except RecursionError:
            cause = "a field's value has too long a history"
        found.append(
            Finding(kind, Verdict.UNKNOWN, f"{about}: {cause}", service, origin, (), stated)
        )

    for each in expectations:
        question = partial(expecting.judge, analysis, each)
        ask(Check.EXPECT, expecting.title(each), question, each.service, each.origin, each.stated)
    for kind, function in _AT_EACH_INGRESS.items():
        for edge in network.ingresses:
            ask(kind, f"from {edge.title}", partial(function, analysis, edge), edge.service)
    ask(Check.ISOLATION, "tenants", partial(isolation.tenants, analysis))
    ask(Check.RULES, "rules", partial(rules.dead_rules, analysis))
    if before:
        ask(Check.UPDATE, "the update", partial(update.differences, analysis, before))
    return found
