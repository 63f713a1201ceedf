"""A broker's replies, as text and as JSON."""

from typing import NamedTuple

from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Placed, Plan
from flowsig.nslp.uni import Outcome
from flowsig.runtime.terminal import GREEN, Terminal
from svcmgrd.output import json, netpaas


class Answer(NamedTuple):
    """A request to the broker that has been answered."""

    command: str
    request: api.Request
    reply: api.Reply
    elapsed_ms: float

    def summary(self) -> str:
        reply, took = self.reply, f"{self.elapsed_ms:.1f} ms"
        if reply.ok:
            text = f"{self._success()} in {took}"
        elif reply.outcome is Outcome.UNKNOWN:
            text = f"outcome unknown after {took}: {reply.cause}; it is safe to run it again"
        else:
            which = f" on the constraint {reply.constraint}," if reply.constraint else ""
            text = f"failed{which} after {took}: {reply.cause}"
        return f"{self.command}: {text}"

    def _success(self) -> str:
        is_same = self.reply.outcome is Outcome.UNCHANGED
        match self.request:
            case api.Propose(intent):
                return f"service {intent.service} (tenant {intent.tenant}) planned"
            case api.Send(intent):
                what = "is unchanged; answered" if is_same else "set up"
                return f"service {intent.service} (tenant {intent.tenant}) {what}"
            case api.Delete(service, tenant):
                what = "does not exist; answered" if is_same else "deleted"
                return f"service {service} (tenant {tenant}) {what}"
            case api.Drain(platform):
                return f"{platform} " + ("is drained already; answered" if is_same else "drained")
            case api.Undrain(platform):
                return f"{platform} " + ("is not drained; answered" if is_same else "undrained")
        return "answered"


def print_json(out: Terminal, answer: Answer) -> None:
    """Prints the reply's fields that this kind of request fills in."""
    reply = answer.reply
    keys = ["outcome", "cause", "constraint", "remarks"]
    if isinstance(answer.request, api.Propose | api.Send):
        keys.append("plan")
    elif isinstance(answer.request, api.NetPaas):
        keys.append("netpaas")
    elif isinstance(answer.request, api.Show) and reply.ok:
        keys += "provider", "platforms", "links", "services"
    body = {"command": answer.command, "ok": reply.ok, "elapsed_ms": round(answer.elapsed_ms, 3)}
    fields = {key: json.plain(getattr(reply, key)) for key in keys}
    json.print_object(out, body | fields)


def print_text(out: Terminal, answer: Answer) -> None:
    """Prints the reply. The caller prints a failure's cause, to standard error."""
    reply = answer.reply
    if reply.ok and isinstance(answer.request, api.Show):
        _overview(out, reply)
    elif reply.netpaas is not None:
        netpaas.print_text(out, reply.netpaas)
    elif reply.ok:
        out.lines(answer.summary(), colour=GREEN)
    if reply.plan is not None:
        print_plan(out, reply.plan)
        if isinstance(answer.request, api.Propose):
            out.lines("", *(f"  {reason}" for reason in reply.plan.reasons))
    for remark in reply.remarks:
        out.lines(f"  {remark}")


def print_plan(out: Terminal, plan: Plan) -> None:
    """Prints a table of the platforms and PMs that the broker has chosen."""
    rows = []
    for part in plan.parts:
        figures = [f"{part.delay:g} ms", f"{part.price:.4g}" if part.price else ""]
        places = [
            (_role(each, first), each.ingress, each.egress, first.pms)
            for first in part.route
            for each in first.stage
        ]
        for *where, pms in places or [("", "", "", part.pms)]:
            rows.append((part.provider, *where, " > ".join(pms), *figures))
            figures = ["", ""]
    out.table(("PROVIDER", "PLATFORM", "INGRESS", "EGRESS", "PMS", "DELAY", "PRICE"), rows)


def _role(placed: Placed, first: Placed) -> str:
    role = "beside" if placed.is_active else "standby for"
    return placed.platform + f" ({role} {first.platform})" * (placed is not first)


def _stage(first: Placed) -> str:
    """Joins a stage's platforms: active ones by a plus, and standbys by a bar."""
    return first.platform + "".join("|+"[each.is_active] + each.platform for each in first.replicas)


def _route(plan: Plan | None) -> str:
    places = (
        name + f" ({', '.join(pms)})" * bool(pms)
        for part in (plan.parts if plan else ())
        for name, pms in [(_stage(e), e.pms) for e in part.route] or [(part.provider, part.pms)]
    )
    return " > ".join(places)


def _overview(out: Terminal, reply: api.Reply) -> None:
    out.lines(f"Provider {reply.provider}", "")
    if reply.platforms:
        rows = [
            (
                e.name,
                e.state,
                *(f"{cycles / 1e6:,.1f}" for cycles in (e.capacity, e.load, e.booked)),
            )
            for e in reply.platforms
        ]
        out.table(("PLATFORM", "STATE", "MCYCLES/S", "OTHER LOAD", "BOOKED"), rows)
        out.lines("")
    if reply.links:
        out.table(("LINK", "BOOKED MBIT/S"), [(e.name, f"{e.booked:g}") for e in reply.links])
        out.lines("")
    services = [
        (
            each.service,
            each.tenant,
            each.state,
            f"{each.intent.source} > {each.intent.destination}" if each.intent else "",
            _route(each.plan),
            each.cause,
        )
        for each in reply.services
    ]
    out.table(("SERVICE", "TENANT", "STATE", "END POINTS", "ROUTE", "CAUSE"), services)
    if not services:
        out.lines("No services.")
