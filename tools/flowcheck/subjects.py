"""Reads the files, and says what is to be checked: which services stand together, and when."""

from __future__ import annotations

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
"""Held, so that the catalogue gives the same ones when the network is built."""


def _fault(pm: Pm) -> str | None:
    try:
        _compiled.append(catalogue.configure(pm))
    except catalogue.PmError as error:
        return str(error)
    return None


CATALOGUE = Catalogue(catalogue.TYPES, _fault, misread, catalogue.needs_address)

_Key = tuple[str, str, str, str]


class Subject(NamedTuple):
    title: str
    services: tuple[Service, ...] = ()
    configurations: tuple[tuple[str, str], ...] = ()
    """Click files in a row, each with its text."""
    is_final: bool = True
    """Options such as --deny are about what stands at the end."""
    replaces: Service | None = None
    """If this is given, only the difference is asked for."""

    def network(self) -> Network:
        if self.configurations:
            from flowsig.check.model.from_click import network_of_configurations

            return network_of_configurations(self.configurations)
        return network_of(self.services)


def subjects_of(files: Sequence[str]) -> list[Subject]:
    """Raises CommandError. At least one of them is final."""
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
    """By its name; or else by an arrow or a declaration ahead of any command."""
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
    """What stands at the end is checked together. What went before is checked by itself."""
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
