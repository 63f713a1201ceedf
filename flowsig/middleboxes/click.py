"""Click: a user's own configuration."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from flowsig.bpf.asm import BudgetError
from flowsig.click.codegen import CodeGenerator
from flowsig.click.context import FRAME, ElementContext
from flowsig.click.element import ROW, Element, Rewrite
from flowsig.click.elements import printing
from flowsig.click.elements.devices import Device, ToHost, ToHostSniffers
from flowsig.click.elements.sources import Source
from flowsig.click.router import ClickRouter
from flowsig.compiler.ir.statements import Point
from flowsig.compiler.ir.types import Table
from flowsig.nslp.model import Direction, Pm
from flowsig.pattern import Box
from flowsig.pm.module import MAX_DRAIN_SECONDS, Context, Handler, Module, PmError, Rows
from flowsig.pm.standalone.context import StandaloneContext
from flowsig.text import quoted

_SHAPERS = re.compile("Shaper|(Rated|Delay|Link)Unqueue")


class Click(Module):
    """The PM that runs a user's Click configuration."""

    counters = (
        "passed",
        "copied",
        "missed",
        "discarded",
        "malformed",
        "queue-full",
        "unresolved",
        "too-big",
    )
    changes_frames = forks = can_do_without_worker = True

    def __init__(self, pm: Pm, router: ClickRouter | None = None) -> None:
        super().__init__(pm)
        self.router = router or ClickRouter(pm.config)
        self._elements = elements = list(self.router.elements.values())
        if not elements:
            raise PmError("the configuration has no element")
        self.log = printing.log_of(elements)
        own = (table for each in elements for table in each.tables)
        self.tables = (self.router.states, self.router.counts, *own)
        self.persistent_tables = tuple(
            table for each in elements for table in each.persistent_tables
        )
        self.captures = any(isinstance(each, ToHostSniffers) for each in elements)
        self.remarks = tuple(f"{each.name} {each.remark}" for each in elements if each.remark)
        self.needs_wire = any(each.needs_wire for each in elements)
        self._readers: dict[int, Device] = {}
        self._exits: dict[str, int] = {}
        for each in elements:
            if isinstance(each, Device) and not isinstance(each, ToHost):
                with each.blamed():
                    self._attach(each)
        for at, port in enumerate(pm.ports):
            if at not in self._readers and port.direction is Direction.INGRESS:
                raise PmError(f"no FromDevice({port.nic}) reads the ingress port {port.name}")
        # Some faults show only as the code is written.
        try:
            StandaloneContext(self)
        except BudgetError as error:
            raise PmError(str(error)) from None
        self.uses_worker = any(each.cuts_packets for each in elements)
        self.delays = any(each.delays for each in elements)
        self.rates = tuple(rate for each in elements for rate in each.queues)

    @classmethod
    def longest_hold(cls, pm: Pm, queue_ahead: int) -> float:
        return MAX_DRAIN_SECONDS if _SHAPERS.search(pm.config) else 0

    def describe(self) -> list[str]:
        lines = [
            f"{each.name} :: {each.node.kind}({_shortened(each.node.config)})"
            for each in self._elements
        ]
        lines += (
            f"{source.element} [{source.number}] -> [{target.number}] {target.element}"
            for source, target, _ in self.router.graph.edges
        )
        return lines + [
            f"no element reads {port.nic}, so return traffic bypasses this PM"
            for at, port in enumerate(self.pm.ports)
            if at not in self._readers
        ]

    def rows(self) -> Mapping[Table, Rows]:
        found = {table: rows for each in self._elements for table, rows in each.rows().items()}
        states = ((each.key, each.first_state()) for each in self._elements)
        first = Rows.of((key, word.to_bytes(ROW.size, "little")) for key, word in states if word)
        return {
            table: rows
            for table, rows in (found | {self.router.states: first}).items()
            if rows.keys
        }

    def handlers(self) -> Mapping[str, Handler]:
        found = {}
        if log := self.log:
            found["log"] = Handler("what was printed last", lambda at: "\n".join(log.read(at)[0]))
        for each in self._elements:
            own = {"config": _config_handler(each)} | each.handlers()
            found |= {f"{each.name}.{name}": handler for name, handler in own.items()}
        return found

    def rewritten(self, boxes: Sequence[Box]) -> Sequence[Box]:
        rewrites = dict.fromkeys(rewrite for each in self._elements for rewrite in each.rewrites)
        changed = (_rewritten(box, each) for each in rewrites for box in boxes)
        found = list(dict.fromkeys([*boxes, *filter(None, changed)]))
        return [
            box for box in found if not any(other != box and other.contains(box) for other in found)
        ]

    def write(self, ctx: Context) -> None:
        program = CodeGenerator(ctx, self.router.states, self.router.counts, self._exits)
        starts: dict[Point, Callable[[], None]] = {}
        for arrival in ctx.arrivals:
            if reader := self._readers.get(arrival.port):
                starts[arrival.point] = partial(
                    _receive, ElementContext(program, reader, FRAME), reader
                )
            else:
                starts[arrival.point] = partial(ctx.leave, arrival.onward[0])
        program.write(starts)

    def _attach(self, device: Device) -> None:
        ports = self.pm.ports
        named = [at for at, port in enumerate(ports) if device.device == port.nic]
        named = named or [at for at, port in enumerate(ports) if device.device == port.name]
        # Where two ports have one NIC field, it is read at the ingress and written at the egress.
        named.sort(key=lambda at: ports[at].direction is Direction.EGRESS)
        if not named and device.is_optional:
            self.remarks += (f"{device.name} emits nothing: there is no port {device.device}",)
            return
        if not named and isinstance(device, Source):
            raise PmError("it makes packets under 'clickc run' only, not in a service")
        if not named:
            known = ", ".join(dict.fromkeys(each.nic for each in ports)) or "none"
            raise PmError(f"no port has the NIC field {quoted(device.device)}; the PM has {known}")
        if device.targets and (first := self._readers.setdefault(named[0], device)) is not device:
            raise PmError(f"{first.name} already reads {quoted(device.device)}")
        self._exits[device.name] = named[-1]


def _receive(ctx: ElementContext, reader: Device) -> None:
    with ctx.b.block():
        ctx.b.explain(lambda: reader.itself)
        reader.receive(ctx)


def _config_handler(element: Element) -> Handler:
    return Handler("its arguments", lambda _: element.node.config.strip(), element.with_config)


def _shortened(config: str) -> str:
    text = " ".join(config.split())
    return text if len(text) <= 200 else f"{text[:200]}..."


def _rewritten(box: Box, rewrite: Rewrite) -> Box | None:
    if rewrite.is_new_packet:
        box = Box.everything(rewrite.family)
    elif box.family != rewrite.family:
        return None
    source, destination = rewrite.source or box.source, rewrite.destination or box.destination
    return Box(box.family, source, destination, box.protocol)
