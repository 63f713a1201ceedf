"""Whether any packet can match a pattern. In doubt the answer is yes."""

from collections.abc import Mapping

from flowsig.pattern.tree import And, AnyField, Compare, Const, Not, Operator, Or, Pattern

_MAX_STEPS = 2000
_OPPOSITE = {
    one: other
    for pair in (
        (Operator.EQ, Operator.NE),
        (Operator.LT, Operator.GE),
        (Operator.GT, Operator.LE),
    )
    for one, other in (pair, pair[::-1])
}

_Goal = tuple[Pattern, bool]
"""A pattern, and whether it is to match."""
_Goals = tuple[_Goal, "_Goals"] | None
_Tests = Mapping[AnyField, tuple[tuple[Compare, bool], ...]]


def is_satisfiable(pattern: Pattern) -> bool:
    """Whether any packet can match. It searches the alternatives depth first."""
    branches: list[tuple[_Goals, _Tests]] = [(((pattern, True), None), {})]
    steps = 0
    while branches:
        goals, tests = branches.pop()
        if goals is None or steps > _MAX_STEPS:
            return True
        steps += 1
        (goal, is_wanted), rest = goals
        if isinstance(goal, Not):
            branches.append((((goal.term, not is_wanted), rest), tests))
        elif isinstance(goal, Const):
            branches += [(rest, tests)] * (goal.value == is_wanted)
        elif isinstance(goal, Compare):
            own = (*tests.get(goal.field, ()), (goal, is_wanted))
            steps += len(own) // 8
            if _have_a_value(own):
                branches.append((rest, {**tests, goal.field: own}))
        elif isinstance(goal, And if is_wanted else Or):
            for term in reversed(goal.terms):
                rest = (term, is_wanted), rest
            branches.append((rest, tests))
        else:
            branches += ((((term, is_wanted), rest), tests) for term in reversed(goal.terms))
    return False


def _have_a_value(tests: tuple[tuple[Compare, bool], ...]) -> bool:
    """Whether some value of a field passes these tests.

    A packet without the field fails them all.
    """
    if not any(is_wanted for _, is_wanted in tests):
        return True
    known = bits = 0
    bounds: dict[int, tuple[int, int]] = {}
    excluded: set[tuple[int, int]] = set()
    for test, is_wanted in tests:
        mask, value = test.mask, test.value
        operator = test.operator if is_wanted else _OPPOSITE[test.operator]
        low, high = bounds.get(mask, (0, mask))
        if operator is Operator.NE:
            excluded.add((mask, value))
        elif operator is Operator.EQ:
            if (bits ^ value) & known & mask:
                return False
            known, bits = known | mask, bits | value
        elif operator in (Operator.LT, Operator.LE):
            high = min(high, value - (operator is Operator.LT))
        else:
            low = max(low, value + (operator is Operator.GT))
        bounds[mask] = low, high
    for mask, (low, high) in bounds.items():
        if known & mask == mask:
            low, high = max(low, bits & mask), min(high, bits & mask)
        if sum(each == mask and low <= value <= high for each, value in excluded) > high - low:
            return False
    return True
