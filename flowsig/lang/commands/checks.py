"""Commands that say what must hold of a route, and that work out what it does to packets."""

import re

from msgspec.structs import replace

from flowsig import pattern
from flowsig.fpr.validate import incompleteness
from flowsig.lang.arguments import ARGUMENTS, Argument
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.steps import CheckFpr, TraceFpr
from flowsig.lang.syntax import words
from flowsig.lang.table import Group
from flowsig.nslp.model import BEST_EFFORT, Demand, Expected, Fpr
from flowsig.text import quoted, suggestion

DEMANDS = "allow|deny|connect|keep|none"


def checked_term(model: DataModel, label: str, text: str) -> str:
    """Returns the text if it is a valid CHECK, FIELD or PACKET. Raises CommandError otherwise."""
    if model.catalogue and (fault := model.catalogue.misread(label, text)):
        raise CommandError(fault)
    return text


ARGUMENTS["CHECK"] = Argument(lambda model, word: checked_term(model, "CHECK", word.lower()))
ARGUMENTS["PACKET"] = ARGUMENTS["TEXT"]

checks = Group("Checks")


def _entry(model: DataModel, text: str) -> tuple[str, str]:
    """Splits a leading `from INTERFACE` off, and returns the interface and the rest."""
    given = words(text)
    first, name, rest = (next(given, None) for _ in range(3))
    if first is None or first.text.lower() != "from":
        return "", text
    if name is None:
        raise CommandError("an external interface must follow 'from'")
    ARGUMENTS["EXTERNAL-INTERFACE"].read(model, name.checked())
    return name.text, text[rest.start :] if rest else ""


def expected(model: DataModel, demand: str, text: str) -> Expected | None:
    """Parses an expectation, or returns None for `none`. Raises CommandError."""
    if demand == "none":
        if text and not text.startswith("#"):
            raise CommandError("nothing follows 'none': it takes all expectations away")
        return None
    first, *rest = text.split(None, 1) or [""]
    if is_marked := first.lower() == BEST_EFFORT:
        if demand not in (Demand.DENY, Demand.KEEP):
            raise CommandError(f"only deny and keep need a proof, so {demand} has no {BEST_EFFORT}")
        text = "".join(rest)
    fields: tuple[str, ...] = ()
    if demand == Demand.KEEP:
        listed, text = [*re.sub(r"\s*,\s*", ",", text).split(None, 1), "", ""][:2]
        fields = tuple(checked_term(model, "FIELD", each) for each in listed.lower().split(","))
    interface, text = _entry(model, text)
    if not text or text.startswith("#"):
        raise CommandError("PATTERN is missing; 'all' stands for every packet")
    try:
        pattern.parse(text)
    except pattern.PatternError as error:
        raise CommandError(str(error)) from None
    return Expected(Demand(demand), text, fields, interface, is_marked)


@checks(
    f"fpr-expect FPR {DEMANDS} [PATTERN]",
    "Say what must hold of a route",
    "Of the packets that match: allow, all get through; deny, none does; connect, each SYN leads "
    "to a finished handshake; keep FIELD,... PATTERN, those fields stay unchanged. With "
    "from INTERFACE ahead of the pattern, it is about what comes in there. The head refuses a "
    "set-up or update that violates one, and shows the packet. It also refuses one for which a "
    "deny or keep cannot be proved, unless best-effort follows that word. An update that states "
    "none keeps those in force; none takes them away.",
)
def expect(model: DataModel, name: str, demand: str, text: str = "") -> None:
    entry, new = model.fprs[name], expected(model, demand, text)
    if new is None:
        model.fprs[name] = replace(entry, expectations={}, drops_expectations=True)
    else:
        model.fprs[name] = replace(entry, expectations={**entry.expectations, new: model.place})


def _complete(model: DataModel, name: str) -> Fpr:
    fpr = model.valid_fpr(name)
    if missing := incompleteness(fpr):
        raise CommandError(f"the FPR {quoted(name)} is incomplete: {missing}")
    return fpr


@checks(
    "fpr-check FPR [CHECK...]",
    "Work out what a route does to all packets",
    "It sends nothing, and fails if something is violated. The checks are expect, reach, loops, "
    "fields, tcp and rules; the default is all of them.",
)
def check(model: DataModel, name: str, *chosen: str) -> CheckFpr:
    return CheckFpr(_complete(model, name), model.origins(name), chosen)


@checks(
    "fpr-trace FPR PACKET",
    "Show what would happen to one packet, hop by hop",
    "It sends nothing. The packet comes in at every ingress of the head, or, with "
    "from INTERFACE ahead of it, there.",
)
def trace(model: DataModel, name: str, text: str) -> TraceFpr:
    fpr, (interface, packet) = _complete(model, name), _entry(model, text)
    known = [each.name for fpro in fpr.fpros for each in fpro.interfaces]
    if interface and interface not in known:
        hint = suggestion(interface, known)
        raise CommandError(f"the FPR {quoted(name)} has no interface {quoted(interface)}{hint}")
    return TraceFpr(fpr, model.origins(name), checked_term(model, "PACKET", packet), interface)
