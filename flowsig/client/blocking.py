"""The client for programs that wait for each reply. See docs/python.md."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from msgspec.structs import replace

from flowsig.client import captures, finding, observing, sets, watching
from flowsig.client.connection import Connection, Target
from flowsig.client.errors import checked
from flowsig.client.sets import Entries
from flowsig.fpr.counters import Tally, of_service
from flowsig.fpr.sets import entries_of
from flowsig.nslp import broker_api, uni
from flowsig.nslp.broker import Intent
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings, for_operator

if TYPE_CHECKING:
    from flowsig.client.broker import BrokerClient
    from flowsig.fpr.definition import Definition
    from flowsig.fpr.describe.diff import Difference

T = TypeVar("T")


class Applied(NamedTuple):
    """The result of `Client.apply`."""

    changed: bool
    generation: int
    """It is 0 for a broker's service."""
    remarks: tuple[str, ...]


class Client:
    """Asks the platform at that address, or the one in svcmgrd.conf. It is for one thread.

    `settings` may be the path of another configuration file. Raises StartError if that or the
    certificates cannot be read.
    """

    def __init__(
        self,
        address: str | None = None,
        port: int | None = None,
        settings: Settings | str | Path | None = None,
    ) -> None:
        self.settings = settings if isinstance(settings, Settings) else for_operator(settings)
        configured = self.settings.signald
        self.target = address or configured.service_api_addr, port or configured.service_api_port
        self._credentials = tls.Credentials.of(self.settings, platform=False)
        self._connections: dict[Target, Connection] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections, as the end of a `with` block does."""
        for each in self._connections.values():
            each.close()
        if "broker" in vars(self):
            self.broker.close()

    @cached_property
    def broker(self) -> BrokerClient:
        from flowsig.client.broker import BrokerClient

        return BrokerClient(self.settings)

    def send(self, request: uni.Request, target: Target | None = None) -> uni.Reply:
        """Sends any request to a platform. A failure is a reply here, and not an exception.

        If that platform names a promoted coordinator instead, the request goes on to that one.
        """
        reply = self.send_all([request], target=target)[0]
        if reply.coordinator:
            target = reply.coordinator.address, (target or self.target)[1]
            return self.send_all([request], target=target)[0]
        return reply

    def send_all(
        self, requests: Iterable[uni.Request], in_flight: int = 32, target: Target | None = None
    ) -> list[uni.Reply]:
        """Works like `send`, with several requests under way at once.

        The replies keep their order.
        """
        target = target or self.target
        if target not in self._connections:
            self._connections[target] = Connection(*target, self._credentials)
        connection = self._connections[target]
        ready = [sets.uploaded(each, lambda e: connection.send_all([e], 1)[0]) for each in requests]
        unsent = [each for each in ready if isinstance(each, uni.Request)]
        replies = iter(connection.send_all(unsent, in_flight))
        return [each if isinstance(each, uni.Reply) else next(replies) for each in ready]

    def platform_at(self, target: Target) -> str:
        """Returns the id of the platform that has answered at that address, or ""."""
        return self._connections[target].platform if target in self._connections else ""

    def ask(self, request: broker_api.Request, timeout: float = 30.0) -> broker_api.Reply:
        """Works like `send`, but asks the broker."""
        return self.broker.send(request, timeout)

    def plan(self, definition: Definition) -> list[Difference]:
        """Returns what `apply` would change."""
        from flowsig.client import applying

        if isinstance(wanted := definition.wanted, Intent):
            return applying.plan_intent(
                self, broker_api.Send(wanted, definition.folder), definition.broker_timeout
            )
        return applying.plan(self, wanted, definition.target).differences

    def dry_run(self, definition: Definition) -> tuple[str, ...]:
        """Raises Refused if `apply` would, and changes nothing. Returns the platforms' remarks."""
        from flowsig.client import applying

        if isinstance(wanted := definition.wanted, Intent):
            return checked(self.ask(broker_api.Propose(wanted), definition.broker_timeout)).remarks
        return applying.dry_run(self, applying.plan(self, wanted, definition.target))

    def apply(self, definition: Definition, *, confirm: int = 0) -> Applied:
        """Sets the service up, or updates it with no packet lost, or finds nothing to do.

        With `confirm`, the change goes back after so many seconds unless it is confirmed.
        """
        from flowsig.client import applying

        if isinstance(wanted := definition.wanted, Intent):
            if confirm:
                raise ValueError("a broker's service cannot go back by itself")
            answer = checked(
                self.ask(broker_api.Send(wanted, definition.folder), definition.broker_timeout)
            )
            return Applied(answer.outcome is uni.Outcome.DONE, 0, answer.remarks)
        change = applying.plan(self, replace(wanted, confirm_seconds=confirm), definition.target)
        reply = checked(self.send(change.request, change.target))
        remarks = (*change.notes, *applying.remarks_of(reply))
        return Applied(reply.outcome is uni.Outcome.DONE, reply.generation, remarks)

    def delete(self, definition: Definition) -> bool:
        """Deletes the service. Returns False if there was none."""
        from flowsig.client import applying

        if isinstance(wanted := definition.wanted, Intent):
            deletion = broker_api.Delete(wanted.service, wanted.tenant)
            answer = self.ask(deletion, definition.broker_timeout)
            return checked(answer).outcome is uni.Outcome.DONE
        request = uni.DeleteRequest(
            service=wanted.service,
            tenant=wanted.tenant,
            flow=wanted.flow,
            head=wanted.head,
            timeout_ms=wanted.timeout_ms,
        )
        target = definition.target
        if wanted.fpr.standbys:
            target = applying.locate(self, wanted, target)[0]
        return checked(self.send(request, target)).outcome is uni.Outcome.DONE

    def confirm(self, service: str, *, tenant: str = "", flow: str = "") -> uni.Reply:
        """Keeps a change that was applied with `confirm`. Raises Refused if it has gone back."""
        return checked(self.send(uni.ConfirmRequest(service=service, tenant=tenant, flow=flow)))

    def history(
        self, service: str, *, tenant: str = "", flow: str = ""
    ) -> tuple[uni.Revision, ...]:
        """Returns a service's generations and deletions, oldest first."""
        request = uni.HistoryRequest(service=service, tenant=tenant, flow=flow)
        return checked(self.send(request)).revisions

    def rollback(
        self, service: str, generation: int = 0, *, tenant: str = "", flow: str = ""
    ) -> uni.Reply:
        """Goes back to an earlier generation, by default the one before, with no packet lost."""
        request = uni.RollbackRequest(
            service=service, generation=generation, tenant=tenant, flow=flow
        )
        return checked(self.send(request))

    def services(self) -> tuple[uni.ServiceInfo, ...]:
        """Lists the services that the platform has a part in, without FPRs and counters."""
        return checked(self.send(uni.ListRequest())).services

    def service(self, service: str, *, tenant: str = "", flow: str = "") -> uni.ServiceInfo:
        """Returns one service with its FPR, and each platform's state and counters."""
        return sets.filled_service(self, self._shown(service, tenant, flow))

    def read(self, service: str, pm: str, handler: str, *, tenant: str = "", flow: str = "") -> str:
        """Reads one of a PM's handlers. The handler `handlers` lists them."""
        request = uni.ReadRequest(service=service, pm=pm, handler=handler, tenant=tenant, flow=flow)
        return checked(self.send(request)).text

    def write(
        self,
        service: str,
        pm: str,
        handler: str,
        value: str = "",
        *,
        tenant: str = "",
        flow: str = "",
        expected: int | None = None,
    ) -> uni.Reply:
        """Writes to a handler. With `expected`, only if the service is at that generation."""
        request = uni.WriteRequest(
            service=service,
            pm=pm,
            handler=handler,
            value=value,
            tenant=tenant,
            flow=flow,
            expected=expected,
        )
        return checked(self.send(request))

    def set_load(
        self, service: str, name: str, entries: Entries, *, tenant: str = "", flow: str = ""
    ) -> uni.Reply:
        """Replaces all that a set holds. `entries` are a list's text, or one value each."""
        return checked(
            self.send(sets.change(service, name, uni.SetEdit.LOAD, entries, tenant, flow))
        )

    def set_add(
        self, service: str, name: str, entries: Entries, *, tenant: str = "", flow: str = ""
    ) -> uni.Reply:
        """Adds addresses, prefixes, ports or ranges to a set."""
        return checked(
            self.send(sets.change(service, name, uni.SetEdit.ADD, entries, tenant, flow))
        )

    def set_remove(
        self, service: str, name: str, entries: Entries, *, tenant: str = "", flow: str = ""
    ) -> uni.Reply:
        """Takes entries out of a set."""
        request = sets.change(service, name, uni.SetEdit.REMOVE, entries, tenant, flow)
        return checked(self.send(request))

    def set_show(self, service: str, name: str, *, tenant: str = "", flow: str = "") -> list[str]:
        """Returns a set's entries, of which those that overlap or adjoin are joined."""
        request = uni.SetShowRequest(service=service, set=name, tenant=tenant, flow=flow)
        return list(entries_of(checked(self.send(request)).sets[0]))

    def notify(
        self, service: str, text: str = "", *, tenant: str = "", flow: str = ""
    ) -> tuple[uni.Remark, ...]:
        """Passes the text to each platform's notify plugin, and gives their answers."""
        found = self._shown(service, tenant, flow)
        key, head = found.key, found.route[0].address
        request = uni.NotifyRequest(
            service=service, tenant=key.tenant, flow=key.flow, head=head, text=text
        )
        return checked(self.send(request)).remarks

    def capture(self, service: str, pm: str, *, tenant: str = "", flow: str = "") -> bytes:
        """Returns the frames that a Mirror or an IDS holds, as a pcap file."""
        request = uni.CaptureRequest(service=service, pm=pm, tenant=tenant, flow=flow)
        return checked(self.send(request)).pcap

    def frames(
        self,
        service: str,
        pm: str,
        *,
        seconds: float | None = None,
        tenant: str = "",
        flow: str = "",
    ) -> Iterator[bytes]:
        """Yields the frames that the PM copies from now on, for `seconds` or without end."""
        capture = captures.from_now(service, pm, tenant, flow)
        capture.frames(self)
        return self._following(capture.frames, seconds)

    def observe(
        self,
        service: str,
        pattern: str = "",
        *,
        seconds: float | None = None,
        tenant: str = "",
        flow: str = "",
    ) -> Iterator[dict[str, Any]]:
        """Yields the service's packets from now on, as `observe --json` has them."""
        observation = observing.Observation(service, pattern, tenant, flow)
        return chain(observation.more(self), self._following(observation.more, seconds))

    def events(self, service: str = "", *, seconds: float | None = 0) -> Iterator[uni.Event]:
        """Yields recent events, and then new ones for `seconds`. None is without end."""
        feed = watching.Feed(service)
        return chain(feed.more(self), self._following(feed.more, seconds))

    def counters(self, service: str, *, tenant: str = "", flow: str = "") -> list[Tally]:
        """Returns what each PM on each platform has passed and dropped."""
        return of_service(self._shown(service, tenant, flow))

    def rates(self, service: str = "", *, seconds: float = 1) -> tuple[watching.Rate, ...]:
        """Measures packets a second for `seconds`, as `top` does."""
        meter = watching.Meter(service)
        meter.more(self)
        time.sleep(seconds)
        return meter.more(self).rates

    def graph(self, service: str, *, svg: bool = False, tenant: str = "", flow: str = "") -> str:
        """Draws the route as text, or as SVG."""
        from flowsig.fpr.draw import as_svg, as_text

        fpr = self._shown(service, tenant, flow).fpr
        assert fpr
        return as_svg(fpr) if svg else "\n".join(as_text(fpr))

    def keys(self, *, renew: bool = False) -> tuple[uni.KeyInfo, ...]:
        """Lists the platform's public WireGuard keys. `renew` retires all but those of borders."""
        return checked(self.send(uni.KeysRequest(renews=renew))).keys

    def border_key(self, address: str, *, renew: bool = False) -> uni.KeyInfo:
        """Returns the platform's key for borders at this address. `renew` makes a new one."""
        return checked(self.send(uni.KeysRequest(border=address, renews=renew))).keys[0]

    def broker_status(self) -> broker_api.Reply:
        """Returns the broker's `platforms`, `links` and `services`."""
        return checked(self.ask(broker_api.Show()))

    def drain(self, platform: str) -> None:
        """Has the broker move its services off the platform, or else its replicas take over."""
        if self.settings.broker.addresses:
            checked(self.ask(broker_api.Drain(platform)))
        else:
            checked(self.send(uni.DrainRequest(platform=platform, timeout_ms=30_000)))

    def undrain(self, platform: str) -> None:
        """Lets the broker place services on the platform again, or else its traffic return."""
        if self.settings.broker.addresses:
            checked(self.ask(broker_api.Undrain(platform)))
        else:
            checked(self.send(uni.DrainRequest(platform=platform, undoes=True)))

    def _shown(self, service: str, tenant: str, flow: str) -> uni.ServiceInfo:
        return finding.one(self, service, tenant, flow, remedy="name the tenant and flow")

    def _following(
        self, more: Callable[[Client], Iterable[T]], seconds: float | None
    ) -> Iterator[T]:
        for pause in pauses(seconds):
            time.sleep(pause)
            yield from more(self)


def pauses(seconds: float | None) -> Iterator[float]:
    """Yields the pauses between polls until `seconds` have passed. None is without end."""
    end = time.monotonic() + (float("inf") if seconds is None else seconds)
    while (left := end - time.monotonic()) > 0:
        yield min(left, captures.Capture.POLL_SECONDS)
