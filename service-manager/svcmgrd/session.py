"""Carries out the steps that commands return."""

import sys
from enum import IntEnum

from flowsig.lang import CommandError, Interpreter
from flowsig.lang.interpreter import Planned
from flowsig.lang.steps import (
    Ask,
    CheckFpr,
    FileStep,
    Quit,
    Send,
    TraceFpr,
    Wanted,
    WantedFolder,
    Watch,
)
from flowsig.runtime.terminal import Terminal, complain
from svcmgrd import capture
from svcmgrd.output import catalogue
from svcmgrd.requester import Requester


class Status(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    DIFFERENT = 3


def new_interpreter() -> Interpreter:
    return Interpreter(catalogue.CATALOGUE)


class Session(Requester):
    """Carries out the steps of a command line or a file, one after another."""

    has_quit = False

    def carry_out(self, plan: list[Planned]) -> Status:
        """Runs steps up to the first failure.

        It raises CommandError or StartError only before anything is sent.
        """
        plan = [self._without_broker(each) for each in plan]
        steps = [(e.place, e.step.step if isinstance(e.step, Wanted) else e.step) for e in plan]
        folders = [step for _, step in steps if isinstance(step, WantedFolder)]
        steps += [(None, each.step) for folder in folders for each in folder.services.values()]
        sends = [(place, step) for place, step in steps if isinstance(step, Send)]
        for place, send in sends:
            if cause := capture.unwritable(send.output):
                raise CommandError(cause, place)
        if sends:
            _ = self.client
        if any(isinstance(step, Ask) for _, step in steps):
            _ = self.client.broker
        # A capture on standard output has it to itself.
        is_taken = any(send.output == "-" for _, send in sends)
        out = Terminal(sys.stderr if is_taken else sys.stdout)
        is_done = all(self._carry_out(out, planned) for planned in plan)
        if not is_done:
            return Status.FAILED
        return Status.DIFFERENT if self.has_differences else Status.DONE

    def _without_broker(self, planned: Planned) -> Planned:
        step = planned.step
        if isinstance(step, Ask) and step.otherwise and not self.settings.broker.addresses:
            return planned._replace(step=step.otherwise)
        return planned

    def _carry_out(self, out: Terminal, planned: Planned) -> bool:
        """Returns whether the step succeeded. Modules load on demand, for a quick start."""
        step, cause, self.used = planned.step, "", planned.used
        if isinstance(step, Send):
            return self.send(out, planned, step)
        if isinstance(step, Ask):
            return self.ask(out, planned, step)
        if isinstance(step, WantedFolder):
            from svcmgrd.folders import commands

            return commands.carry_out(out, planned, step, self)
        if isinstance(step, FileStep):
            from svcmgrd import apply

            return apply.carry_out(out, planned, self)
        if isinstance(step, CheckFpr | TraceFpr):
            from svcmgrd import check

            cause = check.carry_out(out, planned.command, step, self.as_json)
        elif isinstance(step, Watch):
            from svcmgrd import monitor

            cause = monitor.carry_out(out, planned.command, step, self)
        elif isinstance(step, Quit):
            self.has_quit = True
        else:
            self.output.print_step(out, planned.command, step)
        if cause:
            complain(planned.failure(cause))
        return not cause
