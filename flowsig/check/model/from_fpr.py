"""The network of one or more services, from the plans that their platforms would make."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from ipaddress import ip_address
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from flowsig.bpf.asm import BudgetError
from flowsig.check.model import platform
from flowsig.check.model.network import Box, BuildError, Edge, Link, Network, Origin
from flowsig.check.model.platform import INSIDE, OUTSIDE, Duties, Entry, Listener
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Listing
from flowsig.fpr import traffic
from flowsig.fpr.sets import misuse
from flowsig.fpr.share import share_of, tunnel_count
from flowsig.fpr.validate import InvalidFpr, incompleteness, validate
from flowsig.middleboxes import catalogue
from flowsig.middleboxes.external import External
from flowsig.nslp.model import (
    Action,
    ActionKind,
    Direction,
    Fpr,
    Generation,
    NamedSet,
    Pm,
    ServiceKey,
)
from flowsig.nslp.platform_api import Share
from flowsig.pattern import PatternError, overlaps
from flowsig.pipeline import antispoof, replies
from flowsig.pipeline.branches import Branches
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.graph import INTERFACE, ChainPort, Step
from flowsig.pipeline.ingress import Claim, IngressMatches, addressed_to
from flowsig.pipeline.plan import IpAddress, ShareInterface, plan_of
from flowsig.pipeline.routing import tunnel_overhead
from flowsig.pipeline.traffic_match import TrafficMatch
from flowsig.pm.module import Module, PmError
from flowsig.symbolic.context import WORK, Passage
from flowsig.text import quoted


class Service(NamedTuple):
    """A route to be checked, with its name and the places in the file that defines it."""

    fpr: Fpr
    name: str = ""
    tenant: str = ""
    origins: Mapping[tuple[str, str], tuple[str, int]] = {}
    """The file and line of each thing, by its kind and name.

    The kinds are those of a Box, and `config` for the start of a PM's configuration.
    """
    prefixes: tuple[str, ...] | None = None
    """The tenant's prefixes. None for an administrator, whose traffic is not confined."""
    tunnel_port: int = 4789
    control_ports: tuple[int, ...] = (50001, 50002)
    expected_sets: tuple[NamedSet, ...] | None = None
    """The sets that its expectations name, if these are another service's."""

    def origin(self, kind: str, name: str) -> Origin | None:
        found = self.origins.get((kind, name))
        return Origin(*found) if found else None


class _Taker(NamedTuple):
    """One service's traffic match on a NIC."""

    part: _Part
    interface: int
    is_claimed: bool
    taken: TrafficMatch

    @property
    def is_return(self) -> bool:
        return self.part.plan.interfaces[self.interface].is_egress

    def rank(self) -> tuple[int, bool]:
        return self.taken.volume(), self.is_return

    def rivals(self) -> Iterator[_Taker]:
        """Yields the overlapping matches of the same tenant. Another tenant's would be refused."""
        part = self.part
        for each in part.host.takers[part.plan.interfaces[self.interface].nic]:
            if (
                (each.part, each.interface) != (part, self.interface)
                and (each.part.service.tenant, each.is_claimed)
                == (part.service.tenant, self.is_claimed)
                and overlaps(each.taken.boxes, self.taken.boxes)
            ):
                yield each

    def narrower(self) -> Iterator[_Taker]:
        """Yields the matches that win against this one, whatever flows there have been."""
        return (e for e in self.rivals() if e.rank() < self.rank() and not e.is_contested())

    def is_contested(self) -> bool:
        return (
            self.is_return
            and not self.is_claimed
            and any(
                each.part is not self.part
                and self.taken.volume() < each.taken.volume()
                and not (
                    each.is_return and replies.are_mirrored(self.part.origin, each.part.origin)
                )
                for each in self.rivals()
            )
        )


class _Host:
    """What all the services together say of one platform."""

    def __init__(self) -> None:
        self.addresses: set[IpAddress] = set()
        self.claimed: defaultdict[str, set[IpAddress]] = defaultdict(set)
        self.takers: defaultdict[str, list[_Taker]] = defaultdict(list)

    def listener(self, nic: str, is_wire: bool, entries: Sequence[Entry]) -> Listener:
        local = addressed_to(Claim("", each, None) for each in self.addresses | self.claimed[nic])
        return Listener(is_wire, () if is_wire else tuple(local), tuple(entries))


def network_of(services: Sequence[Service]) -> Network:
    """Builds the network of some services. Raises BuildError if no platform would run one."""
    hosts: defaultdict[str, _Host] = defaultdict(_Host)
    for service in services:
        _note_addresses(service, hosts)
    routes = [list(_parts(service, hosts)) for service in services]
    parts = [part for route in routes for part in route]
    network = Network([], [], tuple((e.fpr, e._replace(fpr=Fpr(""), origins={})) for e in services))
    for part in parts:
        part.build(network)
    for part in parts:
        part.note_narrower()
    for route in routes:
        for before, after in pairwise(route):
            for action in before.share.fpro.actions_of(ActionKind.TUN_DOWNSTREAM):
                ends = before.interfaces[action.interface], after.interfaces[action.other_interface]
                for one, other in (ends, ends[::-1]):
                    one.join(OUTSIDE, Link(other, OUTSIDE))
    for part in parts:
        for action in part.share.fpro.actions_of(ActionKind.FORWARD):
            _hand_on(part, action, parts)
    for box in network.boxes:
        for name, as_ports in sorted(box.code.sets) if "@" in box.module.pm.config else ():
            if cause := misuse(box.sets, name, as_ports):
                raise BuildError(f"{box.title}: {cause}", box.origin)
    return network


def _note_addresses(service: Service, hosts: Mapping[str, _Host]) -> None:
    try:
        is_own = service.expected_sets is None
        validate(service.fpr if is_own else replace(service.fpr, expectations=()))
    except InvalidFpr as error:
        raise BuildError(str(error)) from None
    if missing := incompleteness(service.fpr):
        raise BuildError(f"the FPR {quoted(service.fpr.name)} is incomplete: {missing}")
    for fpro in service.fpr.fpros:
        claiming = {each.interface for each in fpro.actions_of(ActionKind.ATTRACT_DNS)}
        own = [each.address for each in fpro.interfaces if each.name not in claiming]
        hosts[fpro.platform.name].addresses |= set(map(ip_address, [*own, fpro.platform.address]))


def _parts(service: Service, hosts: Mapping[str, _Host]) -> Iterator[_Part]:
    fpr = service.fpr
    key = ServiceKey(fpr.platforms[0].name, service.tenant, service.name, "")
    count = tunnel_count(fpr)
    generation = Generation(key, 1, 1, 1, fpr, (1,) * count, secrets=(b"a secret",) * count)
    rewriters = cache(catalogue.rewriter)
    for position, fpro in enumerate(fpr.fpros):
        try:
            share = share_of(generation, position, rewriters=rewriters, is_plain=catalogue.is_plain)
            if service.prefixes is not None:
                share = replace(share, prefixes=service.prefixes)
            yield _Part(service, share, hosts)
        except (Refusal, InvalidFpr, PatternError) as error:
            named = (each for each in fpro.pms if str(error).startswith(f"PM {quoted(each.name)}"))
            origin = next((service.origin("PM", each.name) for each in named), None)
            raise BuildError(f"platform {quoted(fpro.platform.name)}: {error}", origin) from None


def _both_directions(forward: int, back: int) -> tuple[Passage, ...]:
    return Passage(forward, False, (back,)), Passage(back, True, (forward,))


class _Part:
    """Builds the boxes of one share."""

    def __init__(self, service: Service, share: Share, hosts: Mapping[str, _Host]) -> None:
        self.service, self.share, self.platform = service, share, share.fpro.platform.name
        self.host = host = hosts[self.platform]
        self.plan = plan_of(
            share.fpro, () if share.is_head else share.admitted, share.wire, share.borrowed
        )
        self._intake = IngressMatches(
            share, self.plan, lambda _, address: address not in host.addresses
        )
        for claim in (*self._intake.claims, *self._intake.hairpins):
            host.claimed[claim.nic].add(claim.address)
        for interface, matches in enumerate(self._intake.matches):
            takers = host.takers[self.plan.interfaces[interface].nic]
            takers += (_Taker(self, interface, *each) for each in matches.items())
        self._branches = Branches(self.plan.chain, platform.uplinks_down)
        self.origin = replies.origin_of(share, self.plan)
        self.interfaces: dict[str, Box] = {}
        self.edges: dict[int, Edge] = {}

    def build(self, network: Network) -> None:
        self._network = network
        interfaces = self.plan.interfaces[: len(self.share.fpro.interfaces)]
        sides = {
            at: self._interface(at, interface)
            for at, interface in enumerate(interfaces)
            if not interface.is_egress
        }
        steps = self.plan.chain.steps
        pms = {at: self._pm(steps[at]) for at in self.plan.chain.order}
        sides |= {
            at: self._interface(at, interface)
            for at, interface in enumerate(interfaces)
            if interface.is_egress
        }
        links = {ChainPort(INTERFACE, at): Link(box, INSIDE) for at, box in sides.items()}
        for at, box in pms.items():
            links |= {ChainPort(at, each.port): Link(box, each.port) for each in box.passages}
        for node, (box, port) in links.items():
            is_return = not any(each.is_return for each in box.passages if each.port == port)
            box.join(port, self._after(node, is_return, links))

    def box(self, kind: str, name: str, module: Module, passages: tuple[Passage, ...]) -> Box:
        service = self.service
        origin = service.origin(kind, name)
        box = Box(name, module, passages, kind, self.platform, service.name, service.tenant, origin)
        box.sets = service.fpr.sets
        self._network.boxes.append(box)
        return box

    def _pm(self, step: Step) -> Box:
        module, name = step.module, step.module.pm.name
        if isinstance(module, External) and module.likeness:
            module = self._likeness(module.likeness)
        box = self.box("PM", name, module, tuple(Passage(*each) for each in step.passages()))
        box.configured_at, box.queue_ahead = self.service.origin("config", name), step.queue_ahead
        box.line_origins = lambda line: self.service.origin(f"config line {line}", name)
        if type(module).slow_path is not Module.slow_path:
            box.unknown = "what it does rests on sessions that its slow path sets up"
        return box

    def _likeness(self, pm: Pm) -> Module:
        try:
            return catalogue.configure(pm)
        except (PmError, BudgetError) as error:
            cause = f"PM {quoted(pm.name)}: ACTS_AS: {error}"
            raise BuildError(cause, self.service.origin("PM", pm.name)) from None

    def _interface(self, at: int, interface: ShareInterface) -> Box:
        """Makes the boxes of one interface, and returns the one that faces the PMs."""
        share, service = self.share, self.service
        guarded = antispoof.guarded_keys(service.tunnel_port, service.control_ports)
        duties = Duties(
            interface.is_egress,
            share.wire,
            None if interface.is_tunnel else self._listener(at, interface),
            tuple(
                addressed_to(
                    e for e in self._intake.claims if e.ports is None and e.nic == interface.nic
                )
            ),
            dict(self.plan.chain.guards).get(at),
            tunnel_overhead(interface.address.version, share.keeps_addresses) * interface.is_tunnel,
            antispoof.antispoof_set_at(share, self.plan, interface, self._intake.claims),
            frozenset(guarded),
            next((each for each in self.plan.chain.swaps if each.egress == at), None),
        )
        passages = (
            _both_directions(INSIDE, OUTSIDE)
            if interface.is_egress
            else _both_directions(OUTSIDE, INSIDE)
        )
        box = self.box("interface", interface.name, platform.Interface(duties), passages)
        if interface.claims_address:
            box.module.claims = (traffic.Claim(Direction.INGRESS, interface.address),)
        self.interfaces[interface.name] = box
        if not interface.is_tunnel or self._actions(ActionKind.TUN_BORDER, interface):
            edge = Edge(
                interface.name,
                not interface.is_egress,
                Link(box, OUTSIDE),
                self.platform,
                interface.nic,
            )
            edge.service, edge.tenant = service.name, service.tenant
            boxes = [box for each in self._intake.matches[at].values() for box in each.boxes]
            texts = traffic.texts_of(each for each in boxes if each.family)
            edge.takes = " or ".join(f"({each})" for each in texts if texts != ("ip4", "ip6"))
            box.join(OUTSIDE, edge)
            self._network.edges.append(edge)
            self.edges[at] = edge
        if not interface.redirects:
            return box
        name = self._actions(ActionKind.REDIRECT, interface)[0].name
        inner = self.box("action", name, platform.Redirect(interface), passages)
        box.join(INSIDE, Link(inner, OUTSIDE))
        inner.join(OUTSIDE, Link(box, INSIDE))
        return inner

    def _listener(self, at: int, interface: ShareInterface) -> Listener:
        entries: list[Entry] = []
        for taker in self._takers_at(at, interface):
            entries += (Entry(each.is_claimed, each.taken.boxes, None) for each in taker.narrower())
            entries.append(Entry(taker.is_claimed, taker.taken.boxes, INSIDE, taker.is_contested()))
        return self.host.listener(interface.nic, self.share.wire, entries)

    def _takers_at(self, at: int, interface: ShareInterface) -> list[_Taker]:
        return [
            each
            for each in self.host.takers[interface.nic]
            if (each.part, each.interface) == (self, at)
        ]

    def note_narrower(self) -> None:
        """Tells each edge which others take traffic from it. Every share must have been built."""
        for at, edge in self.edges.items():
            for taker in self._takers_at(at, self.plan.interfaces[at]):
                others = (each for each in taker.narrower() if each.part is not self)
                edge.narrower += (each.part.edges[each.interface] for each in others)

    def _actions(self, kind: ActionKind, interface: ShareInterface) -> list[Action]:
        return traffic.actions_at(self.share.fpro, kind, interface.name)

    def _choices(self, egress: ShareInterface) -> Iterator[tuple[Action | None, str]]:
        """Words each jump that `Branches` writes ahead of an egress, in the same order."""
        fpro = self.share.fpro
        checks = {each.interface: each for each in fpro.actions_of(ActionKind.CHECK)}
        for reroute in (*self._actions(ActionKind.REROUTE, egress), None):
            name = reroute.other_interface if reroute else egress.name
            for other in traffic.uplinks(fpro) if name in checks else ():
                if other != name:
                    yield checks[other], f"by {other}, as {name} is down"
            if reroute:
                yield reroute, f"reroute {reroute.pattern} to {name}"
            else:
                check = checks.get(name)
                yield check, f"by {name} while {check.address} answers" if check else ""

    def _after(self, node: ChainPort, is_return: bool, links: Mapping[ChainPort, Link]) -> Link:
        found: list[ChainPort] = []
        self._branches.after(Builder(), WORK.packet.flow, node, lambda to, _: found.append(to))
        targets = list(dict.fromkeys(found))
        if len(targets) == 1:
            return links[targets[0]]
        kind, name, listing = "junction", links[node].box.name, None
        if not is_return:
            choices = list(self._choices(self.plan.interfaces[found[-1].port]))
            origins = (each and self.service.origin("action", each.name) for each, _ in choices)
            kind, name = "action", next(each.name for each, _ in choices if each)
            lines = [each.line if each else 0 for each in origins]
            listing = Listing("", [text for _, text in choices], lines)
        module = platform.Junction(self._branches, node, targets, listing)
        box = self.box(kind, name, module, (Passage(0, is_return, (1,)),))
        box.configured_at = box.origin and box.origin._replace(line=1)
        for port, target in enumerate(targets, 1):
            box.join(port, links[target])
        return Link(box, 0)


def _hand_on(part: _Part, action: Action, parts: Sequence[_Part]) -> None:
    """Joins an egress to the services that listen at its next hop."""
    hop, egress = ip_address(action.address), part.interfaces[action.interface]
    for other in parts:
        nics = [
            interface.nic
            for interface in other.plan.interfaces
            if interface.address == hop and interface.match
        ]
        if nics:
            break
    else:
        return
    listening = (each for each in other.host.takers[nics[0]] if not each.is_contested())
    takers = sorted(listening, key=_Taker.rank)
    interfaces = [
        each.part.interfaces[each.part.plan.interfaces[each.interface].name] for each in takers
    ]
    ports = {box: 2 + 2 * index for index, box in enumerate(dict.fromkeys(interfaces))}
    entries = [
        Entry(each.is_claimed, each.taken.boxes, ports[interface])
        for each, interface in zip(takers, interfaces, strict=True)
    ]
    # The kernel sends IPv4 to a next hop of IPv6 if it has none of its own.
    hops = next(
        interface.next_hops
        for interface in part.plan.interfaces
        if interface.name == action.interface
    )
    families = (4, 6) if {each.version for each in hops} == {6} else (hop.version,)
    module = platform.NextHop(families, other.host.listener(nics[0], other.share.wire, entries))
    returns = (Passage(port, True, (port + 1,)) for port in ports.values())
    box = part.box("action", action.name, module, (Passage(0, False, (1,)), *returns))
    for port, interface in {
        0: egress,
        **{port: interface for interface, port in ports.items()},
    }.items():
        box.join(port, Link(interface, OUTSIDE))
        box.join(port + 1, interface.links[OUTSIDE])
        interface.join(OUTSIDE, Link(box, port))
