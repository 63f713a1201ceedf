"""Reads the files, and decides which services are checked together, and in which versions."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import Network
from flowsig.check.validate_input import misread
from flowsig.lang import CommandError
from flowsig.lang.datamodel import Catalogue
from flowsig.lang.offline import Change, History, history
from flowsig.lang.reading import STANDARD_INPUT, read_text
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Pm
from flowsig.nslp.uni import SetupRequest
from flowsig.pm.module import Module

_compiled: list[Module] = []
"""These references keep the catalogue's modules alive, so that they are compiled only once."""


def _fault(pm: Pm) -> str | None:
    try:
        _compiled.append(catalogue.configure(pm))
    except catalogue.PmError as error:
        return str(error)
    return None


CATALOGUE = Catalogue(catalogue.TYPES, _fault, misread, catalogue.needs_address)

_Key = tuple[str, str, str, str]


class Subject(NamedTuple):
    """One thing to check: services that run together, an update, or Click configurations."""

    title: str
    services: tuple[Service, ...] = ()
    configurations: tuple[tuple[str, str], ...] = ()
    """The names and texts of Click files that are chained in a row."""
    is_final: bool = True
    """Whether it still runs at the end of the files. Options such as --deny apply only then."""
    replaces: Service | None = None
    """If this is given, only the difference from it is checked."""

    def network(self) -> Network:
        if self.configurations:
            from flowsig.check.model.from_click import network_of_configurations

            return network_of_configurations(self.configurations)
        return network_of(self.services)


def subjects_of(files: Sequence[str]) -> list[Subject]:
    """Returns what to check, of which at least one is final. Raises CommandError."""
    are_click = set(map(_is_click, files))
    if len(are_click) > 1:
        raise CommandError(
            "give either service and command files or Click configurations, not both"
        )
    if are_click == {True}:
        return [Subject(", ".join(files), configurations=tuple(map(_configuration, files)))]
    histories = [_history(each) for each in files]
    subjects = list(_replayed([change for each in histories for change in each.changes]))
    for each in histories:
        for fpr, origins in each.unsent.items():
            service = Service(fpr, fpr.name, origins=origins)
            subjects.append(Subject(f"FPR {fpr.name}, which is not sent", (service,)))
    if not subjects:
        raise CommandError(f"{', '.join(files)}: there is no FPR to check")
    return subjects


def _is_click(file: str) -> bool:
    """Recognises a Click file by its name, or by an arrow or a declaration and no command."""
    path = Path(file)
    if file == "-" or path.suffix.lower() in (".svc", ".toml") or not path.is_file():
        return path.suffix.lower() == ".click"
    if path.suffix.lower() == ".click":
        return True
    code = re.sub(r"(?m)^\s*#.*", "", read_text(path)).lstrip()
    return not re.match(r"(?i)[a-z]+-[a-z]|[a-z]+\s*=[^>]|\[", code) and bool(
        re.search("->|::", code)
    )


def _configuration(file: str) -> tuple[str, str]:
    return file, read_text(Path(file))


def _history(file: str) -> History:
    found = history(file, CATALOGUE)
    name = STANDARD_INPUT if file == "-" else file
    if found.fault:
        raise found.fault
    if found.has_intents and not (found.changes or found.unsent):
        raise CommandError(
            f"{name} has intents, whose routes only a broker knows: "
            "svcmgrd's plan and intent-plan check their expectations"
        )
    return found


def _key(change: Change) -> _Key:
    request = change.request
    return request.service, request.tenant, request.flow, request.head


def _replayed(changes: Sequence[Change]) -> Iterator[Subject]:
    """Yields each replaced version and each update alone, and then the final services together."""
    keys = {_key(each) for each in changes if isinstance(each.request, SetupRequest)}
    ids = Counter(service for service, *_ in keys)
    standing: dict[_Key, tuple[Service, Change]] = {}
    deleted: dict[_Key, Subject] = {}
    for change in changes:
        key, request = _key(change), change.request
        old, sent = standing.pop(key, (None, change))
        title = f"service {request.service}, as sent at {sent.place}"
        if not isinstance(request, SetupRequest):
            if old:
                deleted[key] = Subject(title, (old,), is_final=False)
            continue
        if key in deleted:
            yield deleted.pop(key)
        name = request.service if ids[request.service] == 1 else "/".join(key)
        fpr = request.following(old.fpr if old else None)
        inherited = old.origins.items() if old and fpr is not request.fpr else ()
        origins = {what: at for what, at in inherited if what[0] == "expectation"}
        new = Service(fpr, name, request.tenant, {**origins, **change.origins})
        standing[key] = new, change
        if old and old.fpr != fpr:
            yield Subject(title, (old,), is_final=False)
            yield Subject(f"the update at {change.place}", (new,), is_final=False, replaces=old)
    yield from (each._replace(is_final=not standing) for each in deleted.values())
    if standing:
        yield Subject("what stands at the end", tuple(each for each, _ in standing.values()))
