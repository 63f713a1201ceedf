"""Prints replies, and the tables of the show commands, for people to read."""

from collections.abc import Mapping, Sequence

from flowsig.fpr import counters, protection
from flowsig.fpr.actions import effect
from flowsig.fpr.sets import entries_of
from flowsig.fpr.standby import role
from flowsig.fpr.validate import InvalidFpr, incompleteness, validate
from flowsig.lang import steps
from flowsig.nslp import uni
from flowsig.nslp.model import Direction, Expected, Fpr, Fpro, Interface, NamedSet, Pm
from flowsig.runtime.terminal import BOLD, GREEN, Terminal
from svcmgrd.exchange import Exchange
from svcmgrd.output import catalogue, help, times

_SUMMED_UP = uni.WriteRequest, uni.RollbackRequest
_TOO_OLD = "the platform that was asked cannot seal tunnels; upgrade it"


def print_step(out: Terminal, command: str, step: steps.Show | steps.Help) -> None:
    match step:
        case steps.Help(name):
            out.lines(*help.text_of(name).split("\n"))
        case steps.ShowInterfaces(interfaces) if interfaces:
            _interfaces(out, interfaces)
        case steps.ShowPms(pms) if pms:
            _pms(out, pms)
        case steps.ShowPlatforms(fpros) if fpros:
            for fpro in fpros:
                _platform(out, fpro)
        case steps.ShowFprs(fprs) if fprs:
            for fpr in fprs:
                out.lines(f"FPR {fpr.name}: {_verdict(fpr)}", colour=BOLD)
                _route(out, fpr)
        case _:
            out.lines(f"{command}: none is defined")


def print_exchange(out: Terminal, exchange: Exchange) -> None:
    """Prints a reply. The caller prints a failure's cause, to standard error.

    A request needs no code here: by default its reply's `text` is printed, or else a summary.
    """
    reply = exchange.reply
    if isinstance(exchange.request, uni.ListRequest):
        if answered := [str(each) for each in exchange.asked if each.reply.ok]:
            _services(out, reply.services)
            out.lines(f"Asked {', '.join(answered)}.")
    elif reply.ok and isinstance(exchange.request, uni.HistoryRequest):
        from svcmgrd.output import history

        history.print_text(out, reply)
    elif reply.ok and isinstance(exchange.request, uni.ShowRequest):
        for service in reply.services:
            _service(out, service)
    elif reply.ok and isinstance(exchange.request, uni.KeysRequest):
        _keys(out, reply.keys)
    elif reply.ok and isinstance(exchange.request, uni.SetShowRequest):
        if exchange.request.set:
            (one,) = reply.sets
            out.lines(f"# {one.name}, version {one.version}", *entries_of(one))
        else:
            _sets(out, reply.sets)
    elif reply.ok and reply.text and not isinstance(exchange.request, _SUMMED_UP):
        out.lines(*reply.text.removesuffix("\n").split("\n"))
    elif reply.ok and not isinstance(exchange.request, uni.ReadRequest):
        out.lines(exchange.summary(), colour=GREEN)
    for remark in reply.remarks:
        out.lines(f"  {remark.platform}: {remark.text or 'received'}")
    if reply.pending:
        out.lines(f"  pending: {', '.join(reply.pending)}; the head goes on trying")
    if reply.unconfirmed and isinstance(exchange.request, uni.ServiceRequest | uni.NamedRequest):
        out.lines(f"  {times.deadline(reply.unconfirmed, exchange.request.service)}")


def _sets(out: Terminal, sets: Sequence[NamedSet]) -> None:
    rows = [
        (e.name, "ports" if e.has_ports else "addresses" * bool(e.size), e.size, e.version)
        for e in sets
    ]
    out.table(("SET", "HOLDS", "ENTRIES", "VERSION"), rows)


def _interfaces(out: Terminal, interfaces: Sequence[Interface]) -> None:
    rows = [
        (
            each.name,
            "external" if each.address else "internal",
            each.nic,
            each.direction,
            each.address,
            "" if each.address else each.number,
            ", ".join(
                text + " (no effect)" * (not acts) for text, acts in catalogue.arguments(each)
            ),
        )
        for each in interfaces
    ]
    out.table(("INTERFACE", "KIND", "NIC", "DIRECTION", "ADDRESS", "PORT", "ARGUMENTS"), rows)


def _pms(out: Terminal, pms: Sequence[Pm]) -> None:
    rows = [
        (
            pm.name,
            pm.type,
            pm.image,
            pm.required,
            ",".join(pm.constraints),
            " ".join(port.name for port in pm.ports),
        )
        for pm in pms
    ]
    out.table(("PM", "TYPE", "IMAGE", "REQUIRED", "CONSTRAINTS", "PORTS"), rows)
    for pm in pms:
        rules = (f"  {number:>3}  {rule}" for number, rule in enumerate(catalogue.rules(pm), 1))
        out.lines("", f"Rules in force in {pm.name}", *rules)


def _platform(out: Terminal, fpro: Fpro) -> None:
    platform = fpro.platform
    out.lines(f"Platform {platform.name}, at {platform.address} port {platform.port}", colour=BOLD)
    _interfaces(out, fpro.interfaces)
    out.lines("")
    out.table(
        ("CONNECTION", "FROM", "TO", "THROUGH"),
        [(each.name, each.source, each.target, each.pm) for each in fpro.connections],
    )
    out.lines("", f"PMs: {_chain(fpro) or 'none'}", "")


def _chain(fpro: Fpro) -> str:
    return ", ".join(f"{pm.name} ({pm.type})" for pm in fpro.pms)


def _verdict(fpr: Fpr) -> str:
    try:
        validate(fpr)
    except InvalidFpr as error:
        return f"not valid: {error}"
    missing = incompleteness(fpr)
    return f"incomplete: {missing}" if missing else "valid"


def _route(out: Terminal, fpr: Fpr, proved: Sequence[int] | None = None) -> None:
    members = [(fpro, "") for fpro in fpr.fpros]
    members += [(each.fpro, f" ({role(each)})") for each in fpr.standbys]
    rows = [
        (
            fpro.platform.name + role,
            fpro.platform.address,
            fpro.platform.port,
            ", ".join(f"{each.name} ({each.nic} {each.address})" for each in fpro.interfaces),
            _chain(fpro),
        )
        for fpro, role in members
    ]
    out.table(("PLATFORM", "ADDRESS", "PORT", "INTERFACES", "PMS"), rows)
    actions = [
        (each.name, fpro.platform.name, each.kind, each.interface, effect(each))
        for fpro, _ in members
        for each in fpro.actions
    ]
    if actions:
        out.lines("")
        out.table(("ACTION", "PLATFORM", "KIND", "INTERFACE", "EFFECT"), actions)
    marked = [e.interface for fpro in fpr.fpros for e in fpro.actions if e.encrypt]
    if proved is None and (fpr.encrypt or marked):
        out.lines("", f"Encrypted: {'all tunnels' if fpr.encrypt else ', '.join(marked)}")
    if fpr.expectations:
        out.lines("", "Expected")
    for at, each in enumerate(fpr.expectations):
        out.lines(
            f"  {each}" + ("" if proved is None else f"  ({_proof(fpr, each, at in proved)})")
        )


def _proof(fpr: Fpr, expected: Expected, is_proved: bool) -> str:
    ingresses = (e.name for e in fpr.fpros[0].interfaces if e.direction is Direction.INGRESS)
    scope = expected.interface or " and ".join(ingresses)
    return f"proved for what the service takes at {scope}" if is_proved else "not proved"


def _services(out: Terminal, services: Sequence[uni.ServiceInfo]) -> None:
    if not services:
        out.lines("No services.")
        return
    rows = [
        (
            each.key.service,
            each.key.tenant,
            each.key.flow,
            each.state,
            each.generation,
            " > ".join(platform.name for platform in each.route),
            ", ".join(each.pending),
            each.folder,
            times.clock(each.unconfirmed.until) if each.unconfirmed else "",
            each.cause,
        )
        for each in services
    ]
    headings = ("SERVICE", "TENANT", "FLOW", "STATE", "GENERATION", "ROUTE", "PENDING")
    out.table((*headings, "FOLDER", "CONFIRM BY", "CAUSE"), rows)


def _role(share: uni.ShareInfo) -> str:
    return (share.role or "") + ("" if share.lag_ms is None else f", lag {share.lag_ms} ms")


def _service(out: Terminal, service: uni.ServiceInfo) -> None:
    _services(out, [service])
    if heir := service.coordinator:
        out.lines("", f"{heir.name} ({heir.address}) has been promoted, and coordinates it")
    if service.shares:
        out.lines("")
        out.table(
            ("PLATFORM", "STATE", "ROLE", "HOOK", "CAUSE"),
            [(e.platform, e.state, _role(e), e.hook, e.cause) for e in service.shares],
        )
    if service.fpr:
        out.lines("")
        _route(out, service.fpr, service.proved)
        # Only a platform of the first release says nothing of them, and it seals none.
        _tunnels(out, service.tunnels or [*protection.described(service.fpr, _TOO_OLD, {})])
    rows = [
        (
            each.platform,
            f"{each.pm} ({each.type})" if each.pm else "(interfaces)",
            each.passed,
            each.dropped,
            counts(each.drops),
            counts(each.others),
        )
        for each in counters.of_service(service)
    ]
    if rows:
        out.lines("")
        out.table(("PLATFORM", "PM", "PASSED", "DROPPED", "CAUSES", "ALSO"), rows)
    for share in service.shares:
        own = (each for each in share.counters if counters.is_of_platform(each.name))
        if ownerless := counts({each.name: each.value for each in own}):
            out.lines(f"{share.platform} dropped, before any service had them: {ownerless}")


def _tunnels(out: Terminal, tunnels: Sequence[uni.TunnelInfo]) -> None:
    if tunnels:
        rows = [(e.platform, e.interface, e.peer, e.protection, e.detail) for e in tunnels]
        out.lines("")
        out.table(("TUNNEL AT", "INTERFACE", "PEER", "PROTECTION", "DETAIL"), rows)


def _keys(out: Terminal, keys: Sequence[uni.KeyInfo]) -> None:
    if not keys:
        out.lines("No keys.")
        return
    rows = [
        (
            each.address,
            each.key,
            each.port,
            "borders" if each.is_for_borders else "domain",
            "retired" if each.is_retired else "current",
            each.tunnels,
        )
        for each in keys
    ]
    out.table(("ADDRESS", "PUBLIC KEY", "PORT", "FOR", "STATE", "TUNNELS"), rows)


def counts(counted: Mapping[str, int]) -> str:
    """Lists the counters that are not zero, on one line."""
    return ", ".join(f"{name} {count}" for name, count in counted.items() if count)
