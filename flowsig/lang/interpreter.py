"""Runs commands against the data model, and returns what they leave to be done."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from flowsig.fpr.validate import InvalidFpr
from flowsig.lang import table
from flowsig.lang.datamodel import Catalogue, DataModel
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.reading import STANDARD_INPUT, is_service_file, read_text
from flowsig.lang.steps import Quit, Step, Target
from flowsig.lang.syntax import words

# These imports fill the table of commands, in the order of the help.
from flowsig.lang.service_file import commands as service_files  # isort: skip
from flowsig.lang import commands  # noqa: F401  # isort: skip

MAX_NESTING = 16
MAX_FILES = 10_000
"""One command may run this many files in all. The limit on nesting alone lets them multiply."""


_QUESTION = re.compile(r"\s*(?:\?\s*([\w-]+)?|([\w-]+)\s*\?)\s*")
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")


class Planned(NamedTuple):
    """A step, with the command and the line that it came from."""

    place: Place | None
    command: str
    step: Step
    used: tuple[Target, ...] = ()
    """Where the requests up to here go, the latest first."""

    def failure(self, cause: object) -> str:
        """Returns the message for a failure of this step."""
        return str(CommandError(f"{self.command}: {cause}", self.place))


class Interpreter:
    """Runs lines and files, and returns their steps.

    After a CommandError the data model is as it was before the call.
    """

    def __init__(self, catalogue: Catalogue | None = None) -> None:
        self.model = DataModel(catalogue)
        self._running: list[str] = []
        self._files_left = 0

    def run_line(self, line: str) -> list[Planned]:
        return self._whole(lambda plan: self._line(line, None, plan))

    def run_file(self, path: str | Path) -> list[Planned]:
        """Runs a command file, a service file or a folder of those. `-` is standard input."""
        return self._whole(lambda plan: self._file(None if path == "-" else Path(path), plan))

    def before(self, command: str) -> None:
        """Is called before each command, for subclasses to override."""

    def after(self, step: Step) -> None:
        """Is called with each step that a command returns, for subclasses to override."""

    def _whole(self, run: Callable[[list[Planned]], None]) -> list[Planned]:
        plan: list[Planned] = []
        saved = self.model.copy()
        self._running, self._files_left = [], MAX_FILES
        try:
            run(plan)
        except BaseException:
            self.model = saved
            raise
        return plan

    def _file(self, path: Path | None, plan: list[Planned]) -> None:
        name = STANDARD_INPUT if path is None else str(path)
        identity = os.path.realpath(name)
        if identity in self._running:
            raise CommandError(f"{name} runs itself")
        self._files_left -= 1
        if len(self._running) >= MAX_NESTING or self._files_left < 0:
            raise CommandError(f"more than {MAX_NESTING} nested files, or {MAX_FILES} in all")
        if path and path.is_dir():
            self._add(Planned(None, "apply", service_files.folder_step(self.model, path)), plan)
            return
        text = read_text(path)
        if is_service_file(name, text):
            self._add(Planned(None, "apply", service_files.wanted(self.model, name, text)), plan)
            return
        self._running.append(identity)
        for number, line in enumerate(text.split("\n"), 1):
            self._line(line, Place(name, number), plan)
            if plan and isinstance(plan[-1].step, Quit):
                break
        self._running.pop()

    def _add(self, planned: Planned, plan: list[Planned]) -> None:
        plan.append(planned._replace(used=self.model.used))
        self.after(planned.step)

    def _line(self, line: str, place: Place | None, plan: list[Planned]) -> None:
        if asked := _QUESTION.fullmatch(line):
            line = f"help {asked[1] or asked[2] or ''}"
        rest = words(line)
        first = next(rest, None)
        if first is None or first.starts_comment:
            return
        self.model.place = place
        try:
            if _NOT_TEXT.search(line):
                raise CommandError("the line is not UTF-8 text")
            command = table.find(self.model, first, rest)
            self.before(command.name)
            result = command.run(self.model, line, rest)
            if isinstance(result, Path):
                self._file(result, plan)
            elif result is not None:
                self._add(Planned(place, command.name, result), plan)
        except InvalidFpr as error:
            raise CommandError(str(error), place) from None
        except CommandError as error:
            error.place = error.place or place
            raise
