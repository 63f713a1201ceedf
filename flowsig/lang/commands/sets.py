"""Commands for named sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from flowsig.fpr import sets
from flowsig.fpr.errors import InvalidFpr
from flowsig.lang.arguments import ARGUMENTS, Argument
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.reading import STANDARD_INPUT, read_text
from flowsig.lang.steps import Send
from flowsig.lang.table import Group
from flowsig.nslp import uni
from flowsig.nslp.model import NamedSet
from flowsig.pattern import lists
from flowsig.pattern.members import SetError


def _name(_: DataModel, word: str) -> str:
    try:
        sets.check_name(word := word.removeprefix("@"))
    except InvalidFpr as error:
        raise CommandError(str(error)) from None
    return word


ARGUMENTS["SET"] = Argument(_name, running="set")
ARGUMENTS["ENTRIES"] = ARGUMENTS["TEXT"]

named_sets = Group("Sets")
_IN_PLACE = (
    "It changes all platforms or none, loses no packet, and is refused if it violates an "
    "expectation."
)


@contextmanager
def _reading(file: str = "") -> Iterator[None]:
    try:
        yield
    except SetError as error:
        if file and not error.line:
            raise CommandError(f"{file}: {error}") from None
        raise CommandError(str(error), Place(file, error.line) if file else None) from None


def from_file(name: str, path: Path) -> NamedSet:
    """Reads a list. One without entries is refused, as a failed download leaves such a file."""
    is_piped = path.name == "-"
    with _reading(STANDARD_INPUT if is_piped else str(path)):
        text = read_text(None if is_piped else path)
        if not text.strip():
            raise SetError("it is empty; a list that is meant to be empty needs a comment")
        return sets.named(name, lists.read_list(text))


def _from_text(name: str, text: str) -> NamedSet:
    with _reading():
        return sets.named(name, lists.read_list(text))


def _declare(model: DataModel, fpr: str, stated: NamedSet) -> None:
    entry = model.fprs[fpr]
    model.fprs[fpr] = replace(entry, sets={**entry.sets, stated.name: stated})


@named_sets(
    "fpr-set FPR SET [ENTRIES]",
    "Give a route a set of addresses or ports, which its patterns name as @SET",
    "ENTRIES are addresses, prefixes, ports or ranges A-B. Without any, the set starts empty, and "
    "later updates leave its contents alone.",
)
def declare(model: DataModel, fpr: str, name: str, text: str = "") -> None:
    _declare(model, fpr, _from_text(name, text) if text.strip() else NamedSet(name, is_kept=True))


@named_sets("fpr-set-file FPR SET FILE", "Give a route a set whose entries stand in a file")
def declare_file(model: DataModel, fpr: str, name: str, path: Path) -> None:
    _declare(model, fpr, from_file(name, path))


def _change(model: DataModel, service: str, edit: uni.SetEdit, entries: NamedSet) -> Send:
    tenant, flow = model.selected
    request = uni.SetChangeRequest(
        service=service,
        tenant=tenant,
        flow=flow,
        edit=edit,
        entries=entries,
        timeout_ms=uni.SET_TIMEOUT_MS,
    )
    return Send(request, model.chosen)


@named_sets(
    "set-load SERVICE-ID SET FILE",
    "Replace all that a running service's set holds with a file's entries",
    f"- is standard input. {_IN_PLACE}",
)
def load(model: DataModel, service: str, name: str, path: Path) -> Send:
    return _change(model, service, uni.SetEdit.LOAD, from_file(name, path))


@named_sets("set-add SERVICE-ID SET ENTRIES", "Add entries to a running service's set", _IN_PLACE)
def add(model: DataModel, service: str, name: str, text: str) -> Send:
    return _change(model, service, uni.SetEdit.ADD, _from_text(name, text))


@named_sets(
    "set-remove SERVICE-ID SET ENTRIES",
    "Remove entries from a running service's set",
    f"An address may be taken out of a prefix. {_IN_PLACE}",
)
def remove(model: DataModel, service: str, name: str, text: str) -> Send:
    return _change(model, service, uni.SetEdit.REMOVE, _from_text(name, text))


@named_sets(
    "set-show SERVICE-ID [SET]",
    "List a running service's sets, or print the entries of one",
    "Entries that overlap or adjoin are joined. set-load reads what it prints.",
)
def show(model: DataModel, service: str, name: str = "") -> Send:
    tenant, flow = model.selected
    request = uni.SetShowRequest(service=service, tenant=tenant, flow=flow, set=name)
    return Send(request, model.chosen)
