"""Plans, applies and confirms a folder of services."""

import secrets
import time
from collections.abc import Iterator, Sequence

from flowsig.client import Client, applying, heads
from flowsig.client.errors import Refused, RequestError, checked
from flowsig.client.heads import Answer
from flowsig.lang.commands.intents import DEFAULT_TIMEOUT_MS
from flowsig.lang.steps import Ask, Send, Target, Wanted, WantedFolder
from flowsig.nslp import broker_api, uni
from flowsig.nslp.model import ServiceKey
from svcmgrd.apply import hashed
from svcmgrd.folders.entries import Action, Entry
from svcmgrd.progress import Progress

_DRAIN_SECONDS, _DRAIN_PAUSE = 5.0, 0.1
"""How long, and how often, a set-up is tried while an earlier update's old generation may drain."""


def survey(client: Client, folder: WantedFolder, progress: Progress) -> list[Entry]:
    """Compares the folder with what runs. It returns the entries in the order of their applying.

    Raises RequestError if it is to prune, and cannot be sure what runs.
    """
    progress.begin("asking the heads")
    answers = _listings(client, folder)
    entries, booked = [], _booked(client, folder)
    for file, wanted in progress.counted("comparing", folder.services.items()):
        try:
            entries.append(
                _compared(client, file, wanted, answers)
                if isinstance(wanted.step, Send)
                else _compared_intent(file, wanted, booked)
            )
        except RequestError as error:
            entries.append(Entry.of(file, wanted, Action.UNKNOWN, refusal=str(error)))
    # An update may free what a new service needs.
    entries.sort(key=lambda each: each.action is Action.SET_UP)
    if folder.prunes:
        entries += (*_leftovers(folder, answers), *_leftover_intents(folder, entries, booked))
    return entries


def _booked(client: Client, folder: WantedFolder) -> Sequence[broker_api.ServiceInfo]:
    """Lists the broker's services, if the folder has any or may have had."""
    has_intents = any(isinstance(each.step, Ask) for each in folder.services.values())
    if has_intents or (folder.prunes and client.settings.broker.addresses):
        return checked(client.ask(broker_api.Show())).services
    return ()


def _routed(folder: WantedFolder) -> Iterator[tuple[uni.SetupRequest, Target]]:
    for step in (each.step for each in folder.services.values()):
        if isinstance(step, Send) and isinstance(step.request, uni.SetupRequest) and step.target:
            yield step.request, step.target


def _listings(client: Client, folder: WantedFolder) -> dict[Target, Answer]:
    """Lists the services of each head, and of the replicas of those that do not answer."""
    request, own = uni.ListRequest(with_routes=True), [target for _, target in _routed(folder)]
    targets = (*own, *(folder.heads if folder.prunes else ()))
    answers = {each.target: each for each in heads.ask_all(client, request, targets)}
    for target in (folder.heads or own) if folder.prunes else ():
        if not (reply := answers[target].reply).ok:
            raise Refused(f"--prune needs every head to answer: {reply.cause}")
    replicas = {
        (each.address, target[1])
        for wanted, target in _routed(folder)
        for each in wanted.fpr.heads[1:]
        if not answers[target].reply.ok
    }
    more = heads.ask_all(client, request, replicas - answers.keys())
    return answers | {each.target: each for each in more}


def _compared(client: Client, file: str, wanted: Wanted, answers: dict[Target, Answer]) -> Entry:
    step = wanted.step
    assert isinstance(step, Send) and isinstance(step.request, uni.SetupRequest) and step.target
    request = hashed(step.request)
    answer = _coordinator(request, step.target, answers)
    listed = [each for each in answer.reply.services if each.key.service == request.service]
    change = applying.unchanged(request, listed, answer.target)
    change = change or applying.plan(client, request, answer.target, whole=True)
    action = _action(change.differences, is_running=change.running is not None)
    entry = Entry.of(file, wanted, action, change=change, differences=change.differences)
    entry.refusal = _foreign(file, change.found.folder if change.found else "", request.folder)
    return entry


def _compared_intent(file: str, wanted: Wanted, booked: Sequence[broker_api.ServiceInfo]) -> Entry:
    request = wanted.step.request
    assert isinstance(request, broker_api.Send)
    found = applying.booked(request.intent, booked)
    differences = applying.intent_differences(request, found)
    action = _action(differences, is_running=found is not None)
    refusal = _foreign(file, found.folder if found else "", request.folder)
    return Entry.of(file, wanted, action, differences=differences, refusal=refusal)


def _action(differences: Sequence[object], *, is_running: bool) -> Action:
    if not is_running:
        return Action.SET_UP
    return Action.UPDATE if differences else Action.NONE


def _foreign(file: str, theirs: str, own: str | None) -> str:
    """Refuses another folder's service, since the two folders would take turns to replace it."""
    if theirs in ("", own):
        return ""
    return f"it belongs to the folder {theirs}; `apply {file}` moves it from there"


def _coordinator(
    request: uni.SetupRequest, target: Target, answers: dict[Target, Answer]
) -> Answer:
    """Returns the head's listing, or that of its promoted replica. Raises RequestError."""
    for replica in request.fpr.heads[1:] if not answers[target].reply.ok else ():
        answer = answers[replica.address, target[1]]
        if applying.promoted(request, answer.reply.services) == replica:
            return answer
    checked(answers[target].reply)
    return answers[target]


def _leftovers(folder: WantedFolder, answers: dict[Target, Answer]) -> Iterator[Entry]:
    """Yields the deletion of each service that has the folder's name and no file."""
    # A file keeps its service even if that could not be compared, or has a promoted head.
    kept = {
        (request.tenant, request.service, request.flow, head.name)
        for request, _ in _routed(folder)
        for head in request.fpr.heads
    }
    for key, (service, answer) in heads.merged(answers.values()).items():
        names = key.head, service.coordinator.name if service.coordinator else key.head
        has_file = any((key.tenant, key.service, key.flow, name) in kept for name in names)
        if service.folder != folder.name or has_file:
            continue
        entry = Entry("", key.service, key.tenant, key.flow, Action.DELETE, key=key)
        entry.deletion = heads.deletion(service, answer.target, service.generation), answer.target
        # An old head names its promoted replica, to which the deletion then goes.
        if answer.coordinates(service) or answer.platform == key.head:
            yield entry


def _leftover_intents(
    folder: WantedFolder, entries: list[Entry], booked: Sequence[broker_api.ServiceInfo]
) -> list[Entry]:
    kept = {(each.service, each.tenant) for each in entries if each.flow is None}
    own = ((each.service, each.tenant) for each in booked if each.folder == folder.name)
    return [Entry("", *each, None, Action.DELETE) for each in own if each not in kept]


def check(client: Client, entries: list[Entry], progress: Progress) -> list[Entry]:
    """Has the platforms judge all changes together, and notes each refusal in its entry.

    Deletions come last, so that no traffic is left unserved meanwhile. They come first only if a
    service needs what they free, as after a renaming. It returns the order that it has chosen.
    """
    causes = _dry_runs(client, entries, progress)
    if causes and any(each.action is Action.DELETE for each in entries):
        entries = sorted(entries, key=lambda each: each.action is not Action.DELETE)
        causes = _dry_runs(client, entries, progress)
    for entry, cause in causes:
        entry.refusal = cause
    return entries


def _dry_runs(client: Client, entries: list[Entry], progress: Progress) -> list[tuple[Entry, str]]:
    batch, causes = secrets.randbits(62) + 1, []
    without: list[ServiceKey] = []
    changing = [(each.service, each) for each in entries if each.changes and not each.refusal]
    for _, entry in progress.counted("checking", changing):
        try:
            if entry.change:
                entry.remarks = applying.dry_run(client, entry.change, batch, tuple(without))
            elif entry.wanted and isinstance(step := entry.wanted.step, Ask):
                assert isinstance(step.request, broker_api.Send)
                proposal = broker_api.Propose(step.request.intent)
                answer = checked(client.ask(proposal, step.timeout_ms / 1000))
                entry.placement, entry.remarks = answer.plan, answer.remarks
        except RequestError as error:
            causes.append((entry, str(error)))
        without += [entry.key] if entry.key else []
    return causes


def apply(client: Client, entries: list[Entry], progress: Progress) -> Iterator[Entry]:
    """Makes the changes in order, up to the first failure. It yields each that it has tried."""
    drained_at = 0.0
    due = [(each.service, each) for each in entries if each.changes or each.is_degraded]
    for _, entry in progress.counted("applying", due):
        # If Ctrl-C comes now, there is no telling.
        entry.outcome, entry.remarks = uni.Outcome.UNKNOWN, ()
        _send(client, entry)
        if entry.outcome is uni.Outcome.REFUSED and _is_freed(client, entry, drained_at):
            entry.outcome = uni.Outcome.UNKNOWN
            _send(client, entry)
        yield entry
        if entry.has_failed:
            return
        if entry.action is Action.UPDATE:
            drained_at = time.monotonic() + _DRAIN_SECONDS


def _is_freed(client: Client, entry: Entry, deadline: float) -> bool:
    """Waits for what an earlier update's old generation holds until its packets have left."""
    while entry.change and time.monotonic() < deadline:
        try:
            applying.dry_run(client, entry.change)
        except RequestError:
            time.sleep(_DRAIN_PAUSE)
        else:
            return True
    return False


def _send(client: Client, entry: Entry) -> None:
    if entry.change:
        entry.take(client.send(entry.change.request, entry.change.target))
    elif entry.deletion:
        entry.take(client.send(*entry.deletion))
    else:
        deletion = Ask(broker_api.Delete(entry.service, entry.tenant), DEFAULT_TIMEOUT_MS)
        step = entry.wanted.step if entry.wanted else deletion
        assert isinstance(step, Ask)
        answer = client.ask(step.request, step.timeout_ms / 1000)
        entry.outcome, entry.cause, entry.remarks = answer.outcome, answer.cause, answer.remarks


def confirm(client: Client, entries: list[Entry], progress: Progress) -> Iterator[Entry]:
    """Confirms each service that waits for it. All must be as their files say."""
    due = [(each.service, each) for each in entries if each.unconfirmed]
    for _, entry in progress.counted("confirming", due):
        assert entry.change and entry.flow
        entry.action, entry.outcome = Action.CONFIRM, uni.Outcome.UNKNOWN
        request = uni.ConfirmRequest(service=entry.service, tenant=entry.tenant, flow=entry.flow)
        entry.take(client.send(request, entry.change.target))
        yield entry
