"""Runs `plan`, `apply` and `confirm` on a folder, and says how that has ended."""

from collections.abc import Iterator
from typing import Any

from flowsig.client.errors import RequestError
from flowsig.lang.interpreter import Planned
from flowsig.lang.steps import WantedFolder
from flowsig.runtime.terminal import Terminal, complain
from svcmgrd.folders import output, syncing
from svcmgrd.folders.entries import Entry
from svcmgrd.output.json import print_watched
from svcmgrd.progress import Progress
from svcmgrd.requester import Requester


def carry_out(out: Terminal, planned: Planned, step: WantedFolder, requester: Requester) -> bool:
    """Returns whether the command succeeded."""
    run = _Run(out, planned, step, requester)
    try:
        with Progress(planned.command, in_logs=True) as progress:
            entries = syncing.survey(requester.client, step, progress)
            if step.is_confirmation:
                return run.confirm(entries, progress)
            entries = syncing.check(requester.client, entries, progress)
            return run.plan(entries, progress) if step.is_plan else run.apply(entries, progress)
    except RequestError as error:
        return run.end([], [str(error)])


class _Run:
    def __init__(
        self, out: Terminal, planned: Planned, step: WantedFolder, requester: Requester
    ) -> None:
        self._out, self._planned, self._step, self._requester = out, planned, step, requester

    def plan(self, entries: list[Entry], progress: Progress) -> bool:
        named = [(each.service, each) for each in entries]
        plans = [output.plan_of(each) for _, each in progress.counted("analysing", named)]
        if self._step.exit_code and any(each.changes for each in entries):
            self._requester.has_differences = True
        progress.end()
        for entry, shown in zip(entries, plans, strict=True):
            entry.refusal = shown.refusal
        if not self._requester.as_json:
            output.print_plan(self._out, entries, plans)
        services = [output.plan_json(*each) for each in zip(entries, plans, strict=True)]
        return self.end(services, _refusals(entries, "would be refused"))

    def apply(self, entries: list[Entry], progress: Progress) -> bool:
        if causes := _refusals(entries, "would be refused"):
            return self._refuse(entries, [*causes, "nothing was changed"], progress)
        tried = syncing.apply(self._requester.client, entries, progress)
        return self._follow(entries, tried, progress)

    def confirm(self, entries: list[Entry], progress: Progress) -> bool:
        for each in entries:
            if each.changes and each.flow:
                each.refusal = "it does not run as its file says; it may have gone back already"
        if causes := _refusals(entries, "cannot be confirmed"):
            return self._refuse(entries, [*causes, "nothing was confirmed"], progress)
        tried = syncing.confirm(self._requester.client, entries, progress)
        return self._follow(entries, tried, progress)

    def _refuse(self, entries: list[Entry], causes: list[str], progress: Progress) -> bool:
        progress.end()
        return self.end([output.outcome_json(each) for each in entries], causes)

    def _follow(self, entries: list[Entry], tried: Iterator[Entry], progress: Progress) -> bool:
        """Prints each outcome as it comes, and then the whole, also after Ctrl-C."""
        is_text, is_interrupted = not self._requester.as_json, False
        try:
            for each in tried:
                if is_text:
                    with progress.aside():
                        output.print_outcome(self._out, each)
        except KeyboardInterrupt:
            is_interrupted = True
        failed = (each for each in entries if each.has_failed and each.cause)
        causes = [f"{output.title(each)} failed: {each.cause}" for each in failed]
        causes += ["interrupted"] * is_interrupted
        progress.end()
        if is_text:
            output.print_total(self._out, self._planned.command, self._step.path, entries)
        is_done = self.end([output.outcome_json(each) for each in entries], causes)
        if causes:
            complain(*output.failure(entries))
        if is_interrupted:
            raise KeyboardInterrupt
        return is_done

    def end(self, services: list[dict[str, Any]], causes: list[str]) -> bool:
        for cause in causes:
            complain(self._planned.failure(cause))
        if self._requester.as_json:
            body = {"folder": self._step.name, "cause": "; ".join(causes), "services": services}
            print_watched(self._out, self._planned.command, ok=not causes, **body)
        return not causes


def _refusals(entries: list[Entry], verb: str) -> list[str]:
    return [f"{each.file} {verb}: {each.refusal}" for each in entries if each.refusal]
