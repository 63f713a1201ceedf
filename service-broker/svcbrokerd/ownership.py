"""The mark that a broker leaves on its services, from which it can take them back."""

import zlib
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from flowsig.nslp import broker_api, uni
from flowsig.nslp.broker import Intent, Part, Plan, WantedPm
from flowsig.nslp.model import Fpr, Owner
from svcbrokerd.domain import Border, Infeasible, Segment, Solution
from svcbrokerd.store import records
from svcbrokerd.store.records import Booking, Layout, Purpose

ANNOTATION_FORMAT = 1
MAX_ANNOTATION_BYTES = 32 << 20


class _Annotation(msgspec.Struct, omit_defaults=True):
    """All that a broker needs to take a booking back. Platforms store it as compressed JSON."""

    format: int
    segment: Segment
    solution: Solution
    purpose: Purpose
    entry: Border | None = None
    exit: Border | None = None


def _without_configs(chain: Iterable[WantedPm], segment: Segment) -> tuple[WantedPm, ...]:
    """Rule sets are large, so what the segment has is not stored a second time."""
    known = {(pm.name, pm.config) for pm in segment.chain}
    return tuple(replace(pm, config="") if (pm.name, pm.config) in known else pm for pm in chain)


def _with_configs(chain: Iterable[WantedPm], segment: Segment) -> tuple[WantedPm, ...]:
    known = {pm.name: pm.config for pm in segment.chain}
    return tuple(replace(pm, config=pm.config or known.get(pm.name, "")) for pm in chain)


def purpose_of(
    intent: Intent, segment: Segment, parts: Iterable[Part] = (), revision: str = ""
) -> Purpose:
    """Records what a booking is for. `parts` are given only for a service across providers."""
    lean = replace(intent, chain=_without_configs(intent.chain, segment))
    return Purpose(lean, tuple(replace(each, route=()) for each in parts), revision)


def intent_of(layout: Layout) -> Intent | None:
    """Returns the whole intent that a layout carries out, or None for a peer's part."""
    intent = layout.purpose.intent
    return intent and replace(intent, chain=_with_configs(intent.chain, layout.segment))


def plan_of(layout: Layout, parts: tuple[Part, ...] = ()) -> Plan:
    """Returns a service's plan, with the route that its booking has now."""
    solution, parts = layout.solution, parts or layout.purpose.parts
    own = replace(solution.part, price=parts[0].price) if parts else solution.part
    return Plan((own, *parts[1:]), solution.reasons)


def owner_of(booking_id: str, booking: Booking, layout: Layout) -> Owner:
    """Makes the mark that goes to the head with a layout."""
    segment, solution = layout.segment, layout.solution
    solution = replace(solution, chain=_without_configs(solution.chain, segment), reasons=())
    annotation = _Annotation(
        ANNOTATION_FORMAT, segment, solution, layout.purpose, booking.entry, booking.exit
    )
    return Owner(booking_id, layout.version, zlib.compress(msgspec.json.encode(annotation), 1))


def booking_of(shown: uni.ServiceInfo) -> Booking:
    """Rebuilds a booking from a platform's copy of the service.

    Raises Infeasible if the annotation cannot be read, or is about another service.
    """
    owner, key = shown.owner, shown.key
    assert owner is not None
    try:
        text = zlib.decompressobj().decompress(owner.annotation, MAX_ANNOTATION_BYTES)
        annotation = msgspec.json.decode(text, type=_Annotation)
    except (zlib.error, msgspec.DecodeError) as error:
        raise Infeasible("platform", f"its note cannot be read: {error}") from None
    if annotation.format != ANNOTATION_FORMAT:
        raise Infeasible(
            "platform", f"its note has format {annotation.format}, not {ANNOTATION_FORMAT}"
        )
    chain = _with_configs(annotation.solution.chain, annotation.segment)
    solution = replace(annotation.solution, chain=chain, reasons=("taken back from the platforms",))
    # An FPR that someone has edited must not pass for the intended one. It is made anew.
    fpr = Fpr(key.service) if owner.is_edited else shown.fpr
    layout = Layout(annotation.segment, solution, fpr, annotation.purpose, owner.version)
    intent = intent_of(layout)
    if (
        key.flow != records.flow_of(owner.booking)
        or layout.platforms != [each.name for each in shown.route]
        or (intent and (intent.tenant, intent.service) != (key.tenant, key.service))
        or (intent and broker_api.validation_error(intent))
    ):
        raise Infeasible("platform", "its note is about another service")
    names, borders = (key.tenant, key.service, key.flow), (annotation.entry, annotation.exit)
    return Booking(*names, layout, solution.usage, None, *borders, shown.generation)
