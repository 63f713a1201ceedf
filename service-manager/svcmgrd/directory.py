"""Knows the heads, and which of them has a service."""

from collections.abc import Sequence
from pathlib import Path

from flowsig.client import Client, heads
from flowsig.client.errors import Refused
from flowsig.client.heads import Answer
from flowsig.lang.errors import CommandError
from flowsig.lang.service_file import manifest
from flowsig.lang.steps import Target
from flowsig.nslp import uni


class Directory:
    """The heads of the configuration, of the working directory's folder, and of this session."""

    def __init__(self, client: Client, used: Sequence[Target]) -> None:
        """`used` is where this session's requests went, the latest first."""
        self._client, self.used = client, used
        own = (
            (address, port or client.target[1]) for address, port in client.settings.svcmgrd.heads
        )
        try:
            found = manifest.nearest(Path())
        except CommandError as error:
            raise Refused(str(error)) from None
        self.stated = (*own, *(found.heads if found else ()))

    @property
    def all(self) -> list[Target]:
        return list(dict.fromkeys((*(self.stated or [self._client.target]), *self.used)))

    def is_needed(self, target: Target) -> bool:
        """Whether a list is incomplete without it. A command file need not configure a platform."""
        return target in (*self.stated, *self.used) or not self.used

    def head_of(self, service: str, selected: tuple[str, str]) -> Target:
        """Returns whom to ask about a service. The last one used comes first, if it is its head."""
        if len(self.all) == 1:
            return self.all[0]
        found, _ = heads.search(self._client, self.used[:1], service, selected)
        if any(answer.coordinates(each) for each, answer in found):
            return self.used[0]
        found, answers = heads.search(self._client, self.all, service, selected)
        if len({answer.target for _, answer in found}) > 1:
            raise heads.ambiguous(found)
        if found:
            return found[0][1].target
        raise heads.absent(service, [e for e in answers if e.reply.ok or self.is_needed(e.target)])

    def listing(
        self, request: uni.Request, chosen: Target | None
    ) -> tuple[uni.Reply, list[Answer]]:
        """Asks all heads for their services. The reply is a refusal if the list is incomplete."""
        answers = heads.ask_all(self._client, request, [chosen] if chosen else self.all)
        if len(answers) == 1:
            return answers[0].reply, answers
        failed = (e.reply for e in answers if not e.reply.ok and self.is_needed(e.target))
        cause = "; ".join(each.cause for each in failed)
        services = tuple(each for each, _ in heads.merged(answers).values())
        outcome = uni.Outcome.REFUSED if cause else uni.Outcome.DONE
        return uni.Reply("", outcome, cause=cause, services=services), answers

    def only(
        self,
        service: str,
        selected: tuple[str, str],
        chosen: Target | None,
        *,
        with_deleted: bool = False,
    ) -> tuple[uni.ServiceInfo, Answer]:
        """Finds the one service of this name among all heads, or raises RequestError."""
        targets = [chosen] if chosen else self.all
        found, answers = heads.search(
            self._client, targets, service, selected, with_deleted=with_deleted
        )
        if len(found) > 1:
            raise heads.ambiguous(found)
        if not found:
            raise heads.absent(service, answers)
        return found[0]
