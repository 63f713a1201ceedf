"""What a rule says of the packet that opened a connection, going by a later packet of it."""

from functools import lru_cache

from flowsig.pattern.names import TCP
from flowsig.pattern.tree import (
    And,
    Bytes,
    Compare,
    Const,
    Field,
    Header,
    Member,
    Not,
    Operator,
    Or,
    Pattern,
    equals,
)

_IN_BOTH_DIRECTIONS = frozenset(
    {Field.FAMILY, Field.PROTOCOL, Field.SRC_PORT, Field.DST_PORT}
    | {Field.SRC4, Field.DST4, Field.SRC6, Field.DST6}
)
_ICMP_TYPE, _ICMP_CODE, _TCP_FLAGS = (Bytes(Header.TRANSPORT, at, 1) for at in (0, 1, 13))
_FROM_THE_CLIENT = frozenset(
    {*_IN_BOTH_DIRECTIONS, Field.TOS, Field.TTL, Field.SRC_ETHER, Field.DST_ETHER}
    | {_ICMP_TYPE, _ICMP_CODE}
)
_SYN, _SYN_ACK_FIN_RST = 0x02, 0x17
_IS_TCP = equals(Field.PROTOCOL, TCP)


@lru_cache(2**16)
def is_of_flow(pattern: Pattern) -> bool:
    """Whether all packets of a connection match it alike, so that `of_opening` leaves it alone."""
    waiting = [pattern]
    for each in waiting:
        if isinstance(each, Compare):
            if each.field not in _IN_BOTH_DIRECTIONS:
                return False
        elif not isinstance(each, Const):
            waiting += (each.term,) if isinstance(each, Not) else each.terms
    return True


def of_opening(pattern: Pattern, allows: bool, is_return: bool) -> Pattern:
    """The pattern without its tests of fields that change from one packet to the next.

    In doubt, a rule that allows matches and one that denies does not. So a connection ends only if
    it surely could not be opened. A pattern with no such test comes back as it is.
    """
    match pattern:
        case And(terms) | Or(terms):
            made = tuple(of_opening(each, allows, is_return) for each in terms)
            return pattern if made == terms else type(pattern)(made)
        case Not(term):
            inner = of_opening(term, not allows, is_return)
            return pattern if inner is term else Not(inner)
        case Compare(field) if field in (_IN_BOTH_DIRECTIONS if is_return else _FROM_THE_CLIENT):
            return pattern
        case Compare(Member()):
            return pattern
        case Compare(field, mask, Operator.EQ | Operator.NE as operator, value) if (
            field == _TCP_FLAGS and not mask & ~_SYN_ACK_FIN_RST
        ):
            if ((_SYN & mask == value) == (operator is Operator.EQ)) == allows:
                return Const(allows)
            return Not(_IS_TCP) if allows else _IS_TCP
        case Compare():
            return Const(allows)
    return pattern
