"""Says in a line which packets a set holds, by the values that their main fields have."""

from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address, IPv6Address, summarize_address_range
from itertools import islice

from flowsig.check.analysis import Analysis
from flowsig.check.model.network import Edge
from flowsig.check.packets.templates import Template
from flowsig.symbolic.bdd import Bdd, Truth
from flowsig.symbolic.terms import Term, ones

_SHOWN = ("proto", "src", "dst", "sport", "dport")
_MAX_RANGES = 4


def described(
    analysis: Analysis,
    edge: Edge,
    sets: Mapping[Template, Truth],
    among: Mapping[Template, Truth] | None = None,
) -> str:
    """Describes a set of packets, counting only those `among`.

    The word `some` says that not all packets within the ranges are in the set.
    """
    groups: dict[tuple[int, str, str], list[str]] = {}
    for template, where in sets.items():
        possible = template.guard & among[template] if among else template.guard
        wanted = possible & analysis.all_ordinary(edge, template)
        wanted &= ~analysis.excused(analysis.explored(edge, template))
        if analysis.focus:
            taken = analysis.explorer.explore(edge, template.packets, template.guard, most_hops=1)
            wanted &= ~analysis.for_platforms(taken)
        wanted = wanted if (where & wanted).satisfiable() else possible
        words, is_exact = _limits(analysis, template, where & wanted, wanted)
        text = "; ".join(words)
        if not is_exact:
            # What is outside may have the simpler form, as for `port 80`, which is either end's.
            words, is_exact = _limits(analysis, template, wanted & ~where, wanted, negated=True)
            text = " or ".join(words) if is_exact else text
        key = (template.form.family, "" if is_exact else "some ", text and f" ({text})")
        groups.setdefault(key, []).append(template.form.name)
    return ", ".join(
        f"{some}IPv{family}{'' if len(names) == 4 else ' ' + '/'.join(names)}{limits}"
        for (family, some, limits), names in groups.items()
    )


def _limits(
    analysis: Analysis, template: Template, where: Truth, wanted: Truth, negated: bool = False
) -> tuple[list[str], bool]:
    """Returns the values that each field has in the set, or has not, and whether that is exact."""
    words, covered = [], wanted
    for name in _SHOWN:
        field = template.fields.get(name)
        if isinstance(field, Term) and covered != where:
            bits = analysis.algebra.bits(field, 0, field.high.bit_length())
            others = analysis.bdd.all_but(bits)
            inside, possible = where.exists(others), wanted.exists(others)
            shown = possible & ~inside if negated else inside
            if inside != possible and (text := _values(analysis.bdd, bits, shown, possible)):
                words.append(f"{name} {text}")
                covered &= inside
    return words, covered == where


def _values(bdd: Bdd, bits: list[Truth], inside: Truth, possible: Truth) -> str:
    options = []
    for prefix, values in (("", inside), ("not ", possible & ~inside)):
        ranges = list(islice(_ranges(bdd, bits, values, possible), _MAX_RANGES + 1))
        if len(ranges) <= _MAX_RANGES:
            options.append(prefix + " ".join(_shown(*each, len(bits)) for each in ranges))
    return min(options, key=len, default="")


def _ranges(
    bdd: Bdd, bits: list[Truth], values: Truth, possible: Truth
) -> Iterator[tuple[int, int]]:
    """Yields a field's values as ranges. Values that are not possible do not break a range."""
    others = possible & ~values
    while values.satisfiable():
        low = _extreme(values, bits, False)
        others &= ~bdd.at_most(bits, low)
        stop = _extreme(others, bits, False) if others.satisfiable() else ones(len(bits))
        yield low, _extreme(values & bdd.at_most(bits, stop), bits, True)
        values &= ~bdd.at_most(bits, stop)


def _extreme(values: Truth, bits: list[Truth], highest: bool) -> int:
    number = 0
    for bit in reversed(bits):
        narrower = values & (bit if highest else ~bit)
        number = number << 1 | (narrower.satisfiable() == highest)
        values = narrower if narrower.satisfiable() else values
    return number


def _shown(low: int, high: int, width: int) -> str:
    if width < 32:
        return str(low) if low == high else f"{low}-{high}"
    kind = IPv4Address if width == 32 else IPv6Address
    first, *more = islice(summarize_address_range(kind(low), kind(high)), 2)
    return str(kind(low)) if low == high else f"{kind(low)}-{kind(high)}" if more else str(first)
