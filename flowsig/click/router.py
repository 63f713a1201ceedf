"""Makes a configuration's elements, connects them and configures them."""

import importlib
from collections import defaultdict
from collections.abc import Mapping

from flowsig.click import language
from flowsig.click.element import CLASSES, ROW, Element, RouterState
from flowsig.click.language import ClickError
from flowsig.compiler.ir.types import U32, Table, TableKind
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

_FAMILIES = (
    "devices sources information basic switches counters printing classifiers ethernet.frames "
    "ethernet.arp ethernet.ndp ip.checks ip.ipv4 ip.encapsulation ip.fragments ip.icmp ip.ipv6 "
    "ip.routes rewriter.elements rewriter.ftp queues rewriter.seq_randomizer "
    "scripts aggregates ethernet.switch"
)


def classes() -> Mapping[str, type[Element]]:
    """Returns the element classes by name. It imports their modules when first called."""
    for name in _FAMILIES.split():
        importlib.import_module(f"{__package__}.elements.{name}")
    return CLASSES


class ClickRouter(RouterState):
    """A parsed configuration whose elements are connected and configured. It raises ClickError."""

    def __init__(self, text: str, defined: Mapping[str, str] | None = None) -> None:
        self.graph = language.read(text, classes(), defined)
        super().__init__(max(len(self.graph.nodes), 1))
        self.elements = {
            node.name: CLASSES[node.kind](node, index, self)
            for index, node in enumerate(self.graph.nodes)
        }
        self._connect()
        self._mark_paths_to_host()
        for each in sorted(self.elements.values(), key=lambda each: each.rank):
            keywords, rest = f"{each.keywords} {each.ignored}", each.takes_rest
            with each.blamed():
                each.configure(
                    a.Arguments(each.node.config, each.positional, keywords, rest=rest, lines=False)
                )
        for each in self.elements.values():
            with each.blamed():
                each.link()
        self.states = Table("states", TableKind.ARRAY, U32, ROW, self._state_rows)

    def _mark_paths_to_host(self) -> None:
        sources = defaultdict(list)
        for element in self.elements.values():
            for target, _ in element.targets:
                sources[target].append(element)
        waiting = [each for each in sources if each.gives_to_host]
        for element in waiting:
            if not element.leads_to_host:
                element.leads_to_host = True
                waiting += sources[element]

    def _connect(self) -> None:
        inputs: defaultdict[str, set[int]] = defaultdict(set)
        outputs: defaultdict[str, dict[int, tuple[Element, int]]] = defaultdict(dict)
        for source, target, where in self.graph.edges:
            inputs[target.element].add(target.number)
            led = self.elements[target.element], target.number
            first = outputs[source.element].setdefault(source.number, led)
            if first != led and self.elements[source.element].node.kind != "Idle":
                cause = f"output {source.number} of {source.element} already leads to "
                raise ClickError(where, f"{cause}{first[0].name}; a Tee makes copies")
        for name, each in self.elements.items():
            with each.blamed():
                allowed_inputs, allowed_outputs = each.ports.split("/")
                each.inputs = _count("input", inputs[name], allowed_inputs)
                count = _count("output", set(outputs[name]), allowed_outputs)
                each.targets = [outputs[name][port] for port in range(count)]


def _count(side: str, used: set[int], allowed: str) -> int:
    least, dash, most = allowed.partition("-")
    if not least:
        return 0
    count, most = max(used, default=-1) + 1, most if dash else least
    if most and count > int(most):
        raise PmError(f"it has no {side} {count - 1}")
    for port in range(max(count, int(least))):
        if port not in used:
            raise PmError(f"its {side} {port} is not connected")
    return count
