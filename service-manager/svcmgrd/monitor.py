"""`top`, `events` and the graphs; `why` and `observe` are passed on to their own modules."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from flowsig.client import finding, watching
from flowsig.client.errors import RequestError
from flowsig.fpr import draw
from flowsig.lang.steps import DrawFpr, DrawService, Events, Observe, Top, Watch, Why
from flowsig.nslp import uni
from flowsig.nslp.model import Fpr
from flowsig.runtime.terminal import BOLD, RED, YELLOW, Terminal, complain
from svcmgrd.output import json, times
from svcmgrd.requester import Requester

INTERVAL = 1.0
_HEADINGS = ("SERVICE", "PLATFORM", "PM", "PASSED/S", "DROPPED/S", "PASSED", "DROPPED", "DROPPING")
_COLOURS = {
    uni.EventKind.REFUSED: YELLOW,
    uni.EventKind.MISSED: YELLOW,
    uni.EventKind.ROLLED_BACK: YELLOW,
    uni.EventKind.DEGRADED: RED,
    uni.EventKind.PLATFORM_LOST: RED,
}


def carry_out(out: Terminal, command: str, step: Watch, requester: Requester) -> str:
    """Runs a command that watches services. Returns the cause of a failure, or ""."""
    json_as = command if requester.as_json else ""
    try:
        if not isinstance(step, DrawFpr | Events) and step.service and not step.target:
            selected = ("", "") if isinstance(step, Top) else step.selected
            step = replace(step, target=requester.directory.head_of(step.service, selected))
        match step:
            case Why():
                from svcmgrd import why

                return why.answer(out, requester.client, step, json_as)
            case Observe():
                from svcmgrd import observe

                observe.follow(out, requester.client, step, json_as)
            case Top():
                return _top(out, step, requester, json_as)
            case Events():
                return _events(out, step, requester, json_as)
            case DrawService():
                shown = finding.one(
                    requester.client,
                    step.service,
                    *step.selected,
                    step.target,
                    remedy="choose with service-select",
                )
                return _draw(out, shown.fpr or Fpr(""), step.output, json_as)
            case DrawFpr():
                return _draw(out, step.fpr, step.output, json_as)
    except RequestError as error:
        return error.cause
    return ""


def _draw(out: Terminal, fpr: Fpr, output: str, json_as: str) -> str:
    lines, svg = draw.as_text(fpr), draw.as_svg(fpr)
    if output not in ("", "-"):
        try:
            Path(output).write_text(svg, encoding="utf-8")
        except OSError as error:
            return f"cannot write {output}: {error.strerror}"
    if json_as:
        json.print_watched(out, json_as, lines=lines, svg=svg)
    elif output == "-":
        out.lines(*svg.encode("ascii", "xmlcharrefreplace").decode().splitlines())
    else:
        out.lines(*([f"wrote {output}"] if output else lines))
    return ""


def _events(out: Terminal, step: Events, requester: Requester, json_as: str) -> str:
    client, directory, count, causes = requester.client, requester.directory, 0, []
    targets = [step.target] if step.target else directory.all
    with contextlib.suppress(*[KeyboardInterrupt] * step.follows):
        for target, each in watching.events(client, targets, step.service, follow=step.follows):
            if isinstance(each, RequestError):
                causes += [each.cause] * directory.is_needed(target)
                if step.follows and len(targets) > 1:
                    complain(each.cause)
                continue
            count += 1
            source = client.platform_at(target)
            if json_as:
                fields = json.plain(each) | {"time": times.iso(each.time), "source": source}
                json.print_watched(out, json_as, **fields)
            else:
                width = max(len(client.platform_at(other)) for other in targets)
                where = f"{source:<{width}}  " * (len(targets) > 1)
                line = f"{times.clock(each.time)}  {where}{each.kind:<13}  {_event_text(each)}"
                out.lines(line, colour=_COLOURS.get(each.kind, ""))
            if out.is_unread:
                break
    if not (count or json_as or causes):
        out.lines("No events.")
    return "; ".join(causes)


def _event_text(event: uni.Event) -> str:
    subject = event.service and f"{event.service} (tenant {event.tenant}, flow {event.flow})"
    generation = f"generation {event.generation}" * bool(event.generation)
    about = ", ".join(filter(None, (subject, generation, event.by and f"by {event.by}")))
    return ": ".join(filter(None, (about, event.platform, event.text)))


def _top(out: Terminal, step: Top, requester: Requester, json_as: str) -> str:
    directory = requester.directory
    targets = [step.target] if step.target else directory.all
    meter = watching.Meters(targets) if targets[1:] else watching.Meter(step.service, targets[0])
    look = partial(meter.more, requester.client)
    view = look()
    if out.can_redraw and not json_as:
        with out.own_screen(), contextlib.suppress(KeyboardInterrupt):
            _live(out, look, view)
        return ""
    time.sleep(INTERVAL if view.services else 0)
    view = look()
    if json_as:
        _print_view_json(out, json_as, view)
    else:
        _print_view(out, view)
    return "; ".join(cause for at, cause in view.failures.items() if directory.is_needed(at))


def _print_view_json(out: Terminal, json_as: str, view: watching.View) -> None:
    services = [
        json.plain(service.key)
        | {"state": service.state, "cause": service.cause}
        | {"pms": [_rate_json(each) for each in view.rates if each.key == service.key]}
        for service in view.services
    ]
    seconds = round(view.seconds, 3)
    json.print_watched(out, json_as, seconds=seconds, services=services, left_out=view.left_out)


def _rate_json(rate: watching.Rate) -> dict[str, object]:
    rates = {"passed_per_second": rate.passed, "dropped_per_second": rate.dropped}
    return json.tally(rate.tally) | {name: round(each, 1) for name, each in rates.items()}


def _live(out: Terminal, look: Callable[[], watching.View], view: watching.View) -> None:
    failure = ""
    while True:
        with out.redrawn():
            out.lines(f"{time.strftime('%H:%M:%S')}  Ctrl-C ends it", colour=BOLD)
            for cause in [failure] if failure else view.failures.values():
                out.lines(cause, colour=RED)
            if not failure:
                _print_view(out, view, shutil.get_terminal_size().lines - 6)
        time.sleep(INTERVAL)
        try:
            view, failure = look(), ""
        except RequestError as error:
            failure = str(error)


def _print_view(out: Terminal, view: watching.View, max_lines: int = sys.maxsize) -> None:
    """Prints the rates. The services that drop most come first, and then the busiest."""
    if not view.services:
        out.lines("No services.")
    unhealthy = [each for each in view.services if each.state is not uni.State.ACTIVE][
        : max_lines // 2
    ]
    for service in unhealthy:
        state = f"{service.key.service} is {service.state}"
        out.lines(": ".join(filter(None, (state, service.cause))), colour=RED)
    load = {each.key: (0.0, 0.0) for each in view.services}
    for each in view.rates:
        load[each.key] = load[each.key][0] - each.dropped, load[each.key][1] - each.passed
    ids = [each.service for each in load]
    rows = [
        (
            key.service + f" ({key.tenant}, {key.flow})" * (ids.count(key.service) > 1),
            tally.platform,
            tally.pm or "(interfaces)",
            f"{passed:.0f}",
            f"{dropped:.0f}",
            tally.passed,
            tally.dropped,
            ", ".join(causes),
        )
        for key, tally, passed, dropped, causes in sorted(view.rates, key=lambda r: load[r.key])
    ]
    fitting = rows[: max(max_lines - len(unhealthy), 1)]
    out.table(_HEADINGS, fitting)
    if len(fitting) < len(rows):
        out.lines(f"... and {len(rows) - len(fitting)} more rows")
    if view.left_out:
        out.lines(f"{view.left_out} more services are not watched; `top SERVICE-ID` shows one")
