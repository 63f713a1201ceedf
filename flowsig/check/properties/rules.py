"""Rules that no packet can match."""

from collections.abc import Iterator

from flowsig import pattern
from flowsig.check.analysis import Analysis, sending
from flowsig.check.findings import Check, Finding, Verdict
from flowsig.check.model.network import Box, Edge
from flowsig.check.model.outcomes import Fate
from flowsig.check.packets.matching import Matcher
from flowsig.check.packets.templates import MTU, PLAIN, Template
from flowsig.check.trace import Trace
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Explain, Listing
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import WORK
from flowsig.symbolic.machine import Packets
from flowsig.symbolic.memory import Frame
from flowsig.symbolic.state import Evaluator, State
from flowsig.symbolic.terms import ones

_MAX_SHOWN = 5
"""So many findings are shown with an example packet."""
_CHECKED_KINDS = pattern.parse(
    f"ip len <= {MTU} and not ip frag and "
    "(tcp or udp or icmp type echo or icmp6 type echo or not (icmp or icmp6))"
)


def dead_rules(analysis: Analysis) -> Iterator[Finding]:
    lists = {
        (box, each.listing.owner): each.listing
        for box in analysis.network.boxes
        if box.kind == "PM"
        for each in box.code.statements
        if isinstance(each, Explain) and each.listing.patterns
    }
    unmet = {key: set(range(len(each.patterns))) for key, each in lists.items()}
    reached, is_all_known = _strike_met(analysis, unmet)
    shown, is_any_dead = 0, False
    for (box, owner), numbers in unmet.items():
        listing = lists[box, owner]
        possible, ordinary = _in_any_packet(analysis, listing, numbers)
        for number in sorted(numbers):
            origin = box.origin_of(listing.lines[number])
            holder = f"{owner} in {box.title}" if owner else box.title
            rule = f"rule {number + 1} of {holder} ({listing.texts[number]})"
            if number not in possible:
                verdict, is_any_dead = Verdict.VIOLATED, True
                summary = f"{rule} can never match: earlier rules take all that it would"
            elif listing.is_inbound:
                continue
            elif number in ordinary and (box, owner) in reached and is_all_known:
                verdict = Verdict.NOTE
                summary = f"{rule} matches none of the packets that get there from an ingress"
            else:
                continue
            is_shown = shown < _MAX_SHOWN and not listing.is_inbound
            traces = _example(analysis, box, listing, number) if is_shown else ()
            if verdict is Verdict.VIOLATED and _is_empty(analysis, listing, number):
                summary = f"{rule} can never match: it contradicts itself"
            shown += 1
            yield Finding(Check.RULES, verdict, summary, box.service, origin, traces)
    if lists and not is_any_dead:
        count = sum(len(each.patterns) for each in lists.values())
        yield Finding(
            Check.RULES,
            Verdict.HOLDS,
            f"no rule of {count:,} is hidden by earlier ones of its list",
        )


def _strike_met(
    analysis: Analysis, unmet: dict[tuple[Box, str], set[int]]
) -> tuple[set[tuple[Box, str]], bool]:
    """Removes the rules that some packet meets from `unmet`.

    Returns the rule lists that packets reach, and whether every packet's path is known.
    """
    reached, is_all_known = set(), True
    for edge in analysis.network.ingresses:
        for template in map(analysis.template, PLAIN):
            explored = analysis.explored(edge, template)
            is_all_known &= not explored.of(Fate.UNKNOWN)
            for box, listing, number, before, guard in explored.met:
                if numbers := unmet.get((box, listing.owner)):
                    here = before & guard
                    if here.satisfiable():
                        reached.add((box, listing.owner))
                        numbers -= analysis.machine.explained(number, here, numbers)
    return reached, is_all_known


def _in_any_packet(
    analysis: Analysis, listing: Listing, numbers: set[int]
) -> tuple[set[int], set[int]]:
    """Returns which of these rules any packet can match, and which a packet of a
    checked kind can."""
    possible, ordinary = set[int](), set[int]()
    matcher = Matcher(listing.patterns[: max(numbers) + 1]) if numbers else None
    for family in (4, 6, 0):
        if matcher is None or numbers <= possible:
            break
        packets = _any_packets(analysis, family)
        checked = Matcher([_CHECKED_KINDS]).matches(analysis.machine, packets)
        possible |= matcher.first_matches(analysis.machine, packets, numbers - possible)
        if family and (wanted := possible - ordinary):
            ordinary |= matcher.first_matches(
                analysis.machine, packets._replace(guard=checked), wanted
            )
    return possible, ordinary


def _is_empty(analysis: Analysis, listing: Listing, number: int) -> bool:
    matcher = Matcher([listing.patterns[number]])
    found = (matcher.matches(analysis.machine, _any_packets(analysis, each)) for each in (4, 6, 0))
    return not any(each.satisfiable() for each in found)


def _any_packets(analysis: Analysis, family: int) -> Packets:
    """Returns packets whose fields are all independent, so that fragments and errors are among
    them.
    """
    algebra, flow = analysis.algebra, WORK.packet.flow
    frame = Frame((), "any", 0, algebra.atom("any length", (), 0, ones(16)))
    state = State(analysis.bdd.true, {}, frame, {})
    evaluator = Evaluator(algebra, analysis.machine.memory, None, [])
    if family:
        # The variables of a template, because they stand in a good order.
        known = analysis.template(PLAIN[0]._replace(family=family)).fields
        for end, name in ((flow.source, "src"), (flow.destination, "dst")):
            evaluator.assign(state, end.low, algebra.slice(known[name], 0, 64))
            evaluator.assign(state, end.high, algebra.slice(known[name], 64, 64))
        evaluator.assign(state, flow.family, family)
        evaluator.assign(state, flow.protocol, analysis.template(PLAIN[3]).fields["proto"])
        for name in (
            "tos",
            "ttl",
            "length",
            "is_fragment",
            "network_size",
            "transport_size",
            "network_at",
            "transport_at",
            "end",
        ):
            place = getattr(flow, name)
            most = 1 if name == "is_fragment" else ones(min(8 * place.type_.size, 17))
            evaluator.assign(state, place, algebra.atom(("any", name), (), 0, most))
        for place in (flow.network, flow.transport):
            octets = (
                algebra.atom(("any", place.offset_), (at,), 0, 255)
                for at in range(place.type_.size)
            )
            evaluator.put_octets(state, place, tuple(octets))
        ports = flow.transport.view(h.PORTS)
        evaluator.assign(state, ports.source, known["sport"])
        evaluator.assign(state, ports.destination, known["dport"])
    return Packets(state.guard, frame, state.words)


def _example(analysis: Analysis, box: Box, listing: Listing, number: int) -> tuple[Trace, ...]:
    """Traces a packet that the rule is meant for, if possible one that gets to the rule's box."""
    matcher = Matcher([listing.patterns[number]])
    options: list[tuple[bool, Edge, Template, Truth]] = []
    for edge in analysis.network.ingresses:
        for template in map(analysis.template, PLAIN) if edge.service == box.service else ():
            meant = matcher.matches(
                analysis.machine, template.packets, box.sets
            ) & analysis.all_ordinary(edge, template)
            entered = analysis.explored(edge, template).entered
            there = meant & analysis.bdd.union(where for each, where in entered if each is box)
            if meant.satisfiable():
                options.append(
                    (there.satisfiable(), edge, template, there if there.satisfiable() else meant)
                )
    if not options:
        return ()
    _, edge, template, where = max(options, key=lambda each: each[0])
    return analysis.shown([template], where, sending(edge, bool))
