"""What an FPRO asks of the data plane, worked out without a look at the host."""

from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import cycle
from typing import NamedTuple

from msgspec.structs import replace

from flowsig import pattern
from flowsig.fpr import traffic
from flowsig.fpr.actions import ACTIONS, TUNNELS
from flowsig.fpr.traffic import Course, Filters
from flowsig.fpr.validate import validate_fpro
from flowsig.nslp.model import Action, ActionKind, Direction, Fpro, Interface, Pm
from flowsig.pipeline import wiring
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.graph import Chain, Swap, start_after
from flowsig.pipeline.traffic_match import TrafficMatch, traffic_match_of
from flowsig.pm.module import Module
from flowsig.text import quoted

IpAddress = IPv4Address | IPv6Address


class Redirect(NamedTuple):
    address: IpAddress
    port: int
    origin: tuple[int, int] | None
    """The address and port that it replaces, if the filters leave only one."""


class Comeback(NamedTuple):
    """How the frames that come out of an appliance go on."""

    interface: int
    """The interface by which the frames first came into the share."""
    start: int


class ShareInterface(NamedTuple):
    """An external interface, or one of the NICs of an appliance."""

    name: str
    nic: str
    address: IpAddress
    is_egress: bool
    is_tunnel: bool
    next_hops: tuple[IpAddress, ...]
    claims_address: bool
    usual_exit: int
    comeback: Comeback | None = None
    match: TrafficMatch | None = None
    """The traffic that it takes, if it is no tunnel."""
    redirects: tuple[Redirect, ...] = ()
    check: str = ""
    """The address that must answer through it, if it is an uplink."""
    outside: IPv4Address | None = None
    """The address that it has in the place of the one that a NAT has borrowed."""

    @property
    def title(self) -> str:
        return f"{'PM' if self.comeback else 'interface'} {quoted(self.name)}"


@dataclass(frozen=True, slots=True)
class Plan:
    """A share's interfaces, configured PMs and chain, with remarks for the operator."""

    interfaces: tuple[ShareInterface, ...]
    modules: tuple[Module, ...]
    chain: Chain
    notes: tuple[str, ...]
    rewrites: bool


def plan_of(fpro: Fpro, admitted: Filters, is_wire: bool, borrowed: str = "") -> Plan:
    """Plans an FPRO for the data plane.

    `admitted` is the traffic that earlier platforms send on. `borrowed` is as in a Share.
    """
    blanked = tuple(
        replace(each, pattern="all") if each.kind is ActionKind.FILTER else each
        for each in fpro.actions
    )
    bare, courses = unfiltered(replace(fpro, actions=blanked), is_wire)
    try:
        plan = _filtered(bare, courses, fpro, admitted, is_wire)
    except pattern.PatternError:
        validate_fpro(fpro)  # names the action
        raise
    return _with_swaps(plan, fpro, IPv4Address(borrowed)) if borrowed else plan


def _with_swaps(plan: Plan, fpro: Fpro, borrowed: IPv4Address) -> Plan:
    interfaces, swaps = list(plan.interfaces), []
    addresses, old = traffic.outside_addresses(fpro), pattern.Span(int(borrowed), int(borrowed))
    for position, interface in enumerate(interfaces[: len(fpro.interfaces)]):
        own = addresses.get(interface.name, borrowed)
        if own != borrowed and interface.match:
            swaps.append(Swap(position, int(borrowed), int(own)))
            new = pattern.Span(int(own), int(own))
            boxes = tuple(
                box._replace(destination=new) if (box.family, box.destination) == (4, old) else box
                for box in interface.match.boxes
            )
            match = TrafficMatch(interface.match.text.replace(f"{borrowed}/", f"{own}/"), boxes)
            interfaces[position] = interface._replace(match=match, outside=own)
    chain = plan.chain._replace(swaps=tuple(swaps))
    return Plan(tuple(interfaces), plan.modules, chain, plan.notes, plan.rewrites or bool(swaps))


@lru_cache(256)
def unfiltered(fpro: Fpro, is_wire: bool) -> tuple[Plan, list[Course]]:
    """Plans all but the filters. It is cached, since many services differ only in those."""
    validate_fpro(fpro)
    _check_wire(fpro, is_wire)
    courses = traffic.courses(fpro)
    if not all(each.hops for each in courses):
        raise Refusal("the FPRO has no connections")
    notes: list[str] = []
    chain = wiring.chain_of(fpro, courses, is_wire, notes)
    positions = {interface.name: position for position, interface in enumerate(fpro.interfaces)}
    exits: dict[str, int] = {}
    for course in reversed(courses):
        exits |= {
            course.ingress: positions[course.egress],
            course.egress: positions[course.ingress],
        }
    interfaces = [_interface(fpro, each, exits[each.name]) for each in fpro.interfaces]
    modules = tuple(chain.modules)
    for position, module in enumerate(modules):
        if module.appliance:
            course = next(c for c in courses if any(hop.pm == module.pm.name for hop in c.hops))
            interfaces += _appliance_interfaces(
                position, module, positions[course.ingress], positions[course.egress]
            )
    rewrites = any(each.rewrites for each in modules)
    return Plan(tuple(interfaces), modules, chain, tuple(notes), rewrites), courses


def _appliance_interfaces(
    position: int, module: Module, ingress: int, egress: int
) -> list[ShareInterface]:
    """Makes the two interfaces of each of a PM's appliances.

    Return traffic comes out where forward traffic goes in.
    """
    ports = {port.direction: at for at, port in enumerate(module.pm.ports)}
    ends = ((egress, Direction.INGRESS), (ingress, Direction.EGRESS))
    return [
        ShareInterface(
            module.pm.name, nic, IPv4Address(0), False, False, (), False, interface
        )._replace(comeback=Comeback(interface, start_after(position, ports[side])))
        for nic, (interface, side) in zip(module.appliance, cycle(ends))
    ]


def _interface(fpro: Fpro, interface: Interface, usual_exit: int) -> ShareInterface:
    actions = [each for each in fpro.actions if each.interface == interface.name]
    return ShareInterface(
        interface.name,
        interface.nic,
        ip_address(interface.address),
        interface.direction is Direction.EGRESS,
        any(each.kind in TUNNELS for each in actions),
        tuple(ip_address(each.address) for each in actions if each.kind is ActionKind.FORWARD),
        any(each.kind is ActionKind.ATTRACT_DNS for each in actions),
        usual_exit,
        check=next((each.address for each in actions if each.kind is ActionKind.CHECK), ""),
    )


def _filtered(
    bare: Plan, courses: list[Course], fpro: Fpro, admitted: Filters, is_wire: bool
) -> Plan:
    interfaces, chain = list(bare.interfaces), bare.chain
    rewriting = {each.pm.name: each for each in bare.modules if bare.rewrites and each.rewrites}

    def rewriters(pm: Pm) -> Module | None:
        # A wire without a filter takes every frame, whatever its PMs make of the addresses.
        takes_all = is_wire and not (admitted or fpro.actions_of(ActionKind.FILTER))
        return None if takes_all else rewriting.get(pm.name)

    for position, interface in enumerate(interfaces[: len(fpro.interfaces)]):
        feeding = [
            filters
            for each in courses
            if each.egress == interface.name
            and (filters := traffic.at_egress(fpro, each, admitted, rewriters)) is not None
        ]
        if interface.is_egress and not feeding:
            continue
        if interface.is_egress:
            arriving = traffic.union(feeding)
            taken = traffic.redirected(fpro, interface.name, arriving)
        else:
            taken = arriving = traffic.taken(fpro, interface.name, admitted)
        if not interface.is_tunnel:
            interfaces[position] = interface._replace(
                match=traffic_match_of(taken, interface.is_egress, is_wire)
            )
        elif taken and traffic.actions_at(fpro, ActionKind.TUN_BORDER, interface.name):
            allowed = pattern.Or(tuple(map(pattern.parse, taken)))
            chain = chain._replace(guards=(*chain.guards, (position, allowed)))
        if position in chain.redirecting:
            actions = traffic.actions_at(fpro, ActionKind.REDIRECT, interface.name)
            redirects = tuple(_redirect(each, arriving) for each in actions)
            interfaces[position] = interfaces[position]._replace(redirects=redirects)
    chain, notes = wiring.told_apart(chain, fpro, courses, admitted, rewriters)
    return Plan(tuple(interfaces), bare.modules, chain, bare.notes + notes, bare.rewrites)


def _redirect(action: Action, arriving: Filters) -> Redirect:
    address = ip_address(action.address)
    origins = {
        (box.destination, box.destination_ports if action.port else pattern.Span(0, 0))
        for box in traffic.boxes_of(arriving)
        if box.family == address.version
    }
    origin = None
    if len(origins) == 1:
        addresses, ports = origins.pop()
        if addresses.low == addresses.high and ports.low == ports.high:
            origin = (addresses.low, ports.low)
    return Redirect(address, action.port, origin)


def _check_wire(fpro: Fpro, is_wire: bool) -> None:
    for action in fpro.actions:
        if is_wire and (cause := ACTIONS[action.kind].not_in_wire):
            raise Refusal(f"action {quoted(action.name)}: {cause}")
    for interface in fpro.interfaces:
        if interface.is_wire and not is_wire:
            raise Refusal(
                f"interface {quoted(interface.name)} is a WIRE, but the service is routed: "
                "the head's ingress must be a WIRE too"
            )
