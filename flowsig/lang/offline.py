"""Finds the routes and requests in a command file or a service file, without sending them."""

from pathlib import Path
from typing import NamedTuple

from flowsig.lang.datamodel import Catalogue
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.interpreter import Interpreter
from flowsig.lang.steps import Ask, Origins, Send, Step, Target, Wanted, WantedFolder
from flowsig.nslp import broker_api
from flowsig.nslp.model import Fpr
from flowsig.nslp.uni import DeleteRequest, SetupRequest


class Survey(NamedTuple):
    """The routes in a file, and the addresses that it sends them to."""

    fprs: tuple[Fpr, ...]
    """The valid FPRs: each version that is sent, in order, and then those never sent."""
    targets: tuple[Target, ...]


class Change(NamedTuple):
    """A set-up or deletion that a file would send, and where its parts were defined."""

    request: SetupRequest | DeleteRequest
    place: Place | None
    origins: Origins


class History(NamedTuple):
    """Everything that a file would do if it were run."""

    changes: list[Change]
    unsent: dict[Fpr, Origins]
    """The valid FPRs whose last version is never sent."""
    fault: CommandError | None
    """The error of the first FPR that was left invalid."""
    targets: tuple[Target, ...]
    has_intents: bool
    steps: list[Send | Ask]
    """All requests that the file sends, in order."""


class _Collector(Interpreter):
    """An interpreter that records each request, and each FPR before it is deleted."""

    def __init__(self, catalogue: Catalogue | None) -> None:
        super().__init__(catalogue)
        self.changes: list[Change] = []
        self.fprs: dict[Fpr, Origins] = {}
        self.fault: CommandError | None = None
        self.steps: list[Send | Ask] = []

    def before(self, command: str) -> None:
        if command in ("fpr-delete", "configuration-erase"):
            self.collect()

    def after(self, step: Step) -> None:
        origins = None
        for each in step.services.values() if isinstance(step, WantedFolder) else ():
            self.after(each)
        if isinstance(step, Wanted):
            origins, step = step.origins, step.step
        if not isinstance(step, Send | Ask):
            return
        self.steps.append(step)
        request, model = step.request, self.model
        if isinstance(request, SetupRequest):
            origins = origins or model.origins(request.fpr.name)
            self.changes.append(Change(request, origins.get(("service", ""), model.place), origins))
        elif isinstance(request, DeleteRequest):
            self.changes.append(Change(request, model.place, {}))

    def collect(self) -> None:
        sent = {each.request.fpr for each in self.changes if isinstance(each.request, SetupRequest)}
        for name, place in self.model.fprs.places.items():
            try:
                if self.model.fpr(name) not in sent:
                    self.fprs[self.model.valid_fpr(name)] = self.model.origins(name)
            except CommandError as error:
                error.place = error.place or place
                self.fault = self.fault or error


def history(path: str | Path, catalogue: Catalogue | None = None) -> History:
    """Returns what a file would do. Raises CommandError for a mistake in it."""
    collector = _Collector(catalogue)
    collector.run_file(path)
    collector.collect()
    steps = collector.steps
    targets = tuple(dict.fromkeys(e.target for e in steps if isinstance(e, Send) and e.target))
    has_intents = bool(collector.model.intents) or any(
        isinstance(each.request, broker_api.Send) for each in steps
    )
    return History(collector.changes, collector.fprs, collector.fault, targets, has_intents, steps)


def survey(path: str | Path) -> Survey:
    """Returns a file's routes. Raises CommandError for a mistake, or if no FPR is valid."""
    found = history(path)
    sent = [each.request.fpr for each in found.changes if isinstance(each.request, SetupRequest)]
    fprs = tuple(dict.fromkeys([*sent, *found.unsent]))
    if found.fault and not fprs:
        raise found.fault
    return Survey(fprs, found.targets)
