"""Draws an FPR, as text and as SVG. Whoever prints the text escapes it."""

from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from flowsig.fpr.actions import INNER_TUNNELS, effect
from flowsig.fpr.standby import role
from flowsig.fpr.traffic import uplinks
from flowsig.nslp.model import ActionKind, Direction, Fpr, Fpro

_MAX_LABEL_LENGTH = 36
_CHARACTER, _LINE, _GAP, _MARGIN = 7.3, 16, 44, 24
_STYLE = (
    "text{font:12px monospace;fill:#1f2933}.name{font-weight:bold}"
    "rect{stroke:#52606d;fill:#fff}.page{stroke:none}.platform{fill:#f0f4f8;stroke:#bcccdc}"
    ".pm{fill:#dceefb}.standby{fill:#fff;stroke:#9aa5b1;stroke-dasharray:3 3}"
    ".way,.tunnel{fill:none;stroke:#52606d;marker-end:url(#arrow)}.tunnel{stroke-dasharray:6 4}"
)


class Vertex(NamedTuple):
    kind: str
    """`interface` or `pm`."""
    name: str
    notes: tuple[str, ...]


class Arrow(NamedTuple):
    source: Vertex
    target: Vertex
    port: str
    """The port by which it leaves, if the PM has several outputs."""


class Part(NamedTuple):
    title: str
    depths: dict[Vertex, int]
    """For each vertex, the length of the longest path that leads to it."""
    arrows: list[Arrow]
    fpro: Fpro
    is_standby: bool


def _parts(fpr: Fpr) -> list[Part]:
    return [*map(_part, fpr.fpros), *(_part(each.fpro, role(each)) for each in fpr.standbys)]


def _part(fpro: Fpro, replicates: str = "") -> Part:
    nodes: dict[str, Vertex] = {}
    ports: dict[str, str] = {}
    for each in sorted(fpro.interfaces, key=lambda each: each.direction is Direction.EGRESS):
        own = (a for a in fpro.actions if a.interface == each.name and a.kind not in INNER_TUNNELS)
        notes = (f"{each.nic} {each.address}", *(f"{a.kind} {effect(a)}" for a in own))
        nodes[each.name] = Vertex("interface", each.name, notes)
    for pm in fpro.pms:
        nodes |= dict.fromkeys((port.name for port in pm.ports), Vertex("pm", pm.name, (pm.type,)))
        outputs = [port.name for port in pm.ports if port.direction is Direction.EGRESS]
        ports |= {name: name for name in outputs if len(outputs) > 1}
    wires = [(each.source, each.target) for each in fpro.connections if not each.pm]
    for action in fpro.actions_of(ActionKind.REROUTE):
        ahead = (each.source for each in fpro.connections if each.target == action.interface)
        wires += ((source, action.other_interface) for source in ahead)
    others = uplinks(fpro)
    wires += [(source, each) for source, target in wires if target in others for each in others]
    arrows = [
        Arrow(nodes[source], nodes[target], ports.get(source, ""))
        for source, target in dict.fromkeys(wires)
        if source in nodes and target in nodes
    ]
    depths = dict.fromkeys(nodes.values(), 0)
    for _ in depths:
        for source, target, _ in arrows:
            depths[target] = max(depths[target], min(depths[source] + 1, len(depths)))
    title = f"{fpro.platform.name} ({fpro.platform.address})"
    title += f", {replicates}" * bool(replicates)
    return Part(title, depths, arrows, fpro, bool(replicates))


def as_text(fpr: Fpr) -> list[str]:
    """Draws a route as lines of text, a block for each platform."""
    lines = []
    for part in _parts(fpr):
        lines += [""] * part.is_standby + [part.title, *(f"  {each}" for each in _chains(part))]
        lines += (
            f"    || tunnel from {each.interface} to {each.other_interface}"
            for each in part.fpro.actions_of(ActionKind.TUN_DOWNSTREAM)
        )
    return lines


def _chains(part: Part) -> Iterator[str]:
    """Yields a line for each run of arrows. A vertex is described where it first appears."""
    left, told = sorted(part.arrows, key=lambda each: part.depths[each.source]), set()

    def label(node: Vertex) -> str:
        notes = "" if node in told else f": {'; '.join(node.notes)}"
        told.add(node)
        return f"[{node.name}{notes}]" if node.kind == "pm" else f"({node.name}{notes})"

    while left:
        at = left[0].source
        line = label(at)
        while arrow := next((each for each in left if each.source == at), None):
            left.remove(arrow)
            at = arrow.target
            line += f" -{arrow.port}-> " if arrow.port else " -> "
            line += label(at)
        yield line
    yield from [label(each) for each in part.depths if each not in told]


class _Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def middle(self) -> float:
        return self.y + self.height / 2

    def rectangle(self, kind: str) -> str:
        place = " ".join(f'{name}="{value:.0f}"' for name, value in self._asdict().items())
        return f'<rect class="{kind}" {place} rx="{14 if kind == "interface" else 4}"/>'


def as_svg(fpr: Fpr) -> str:
    """Draws a route as SVG. Each platform is a row, and packets go from left to right."""
    parts, top = _parts(fpr), float(_MARGIN)
    rows: list[tuple[_Box, dict[Vertex, _Box]]] = []
    for part in parts:
        rows.append(_row(part, top))
        top += rows[-1][0].height + _GAP
    width = max((frame.right for frame, _ in rows), default=0) + _MARGIN
    size = f'width="{width:.0f}" height="{top - _GAP + _MARGIN:.0f}"'
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
            f"<title>{_xml(fpr.name)}</title><style>{_STYLE}</style>",
            '<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" '
            'markerHeight="8" orient="auto"><path d="M0 0L8 4L0 8z" fill="#52606d"/></marker>',
            f'<rect class="page" {size}/>',
            *(line for part, row in zip(parts, rows, strict=True) for line in _drawn(part, *row)),
            *_tunnels(parts[: len(fpr.fpros)], rows),
            "</svg>\n",
        )
    )


def _row(part: Part, top: float) -> tuple[_Box, dict[Vertex, _Box]]:
    boxes, x = {}, 2.0 * _MARGIN
    height = _LINE * (2 + max((len(each.notes) for each in part.depths), default=0))
    for depth in sorted(set(part.depths.values())):
        column = [node for node, own in part.depths.items() if own == depth]
        width = max(_width(text) for node in column for text in (node.name, *node.notes)) + 24
        for rank, node in enumerate(column):
            boxes[node] = _Box(x, top + 2 * _LINE + rank * (height + _LINE), width, height)
        ports = (_width(each.port) for each in part.arrows if each.source in column)
        x += width + _GAP + max(ports, default=0)
    tallest = max(Counter(part.depths.values()).values(), default=0)
    width = max(x - _GAP, _width(part.title) + _MARGIN)
    return _Box(_MARGIN, top, width, 2 * _LINE + tallest * (height + _LINE) + 8), boxes


def _drawn(part: Part, frame: _Box, boxes: dict[Vertex, _Box]) -> Iterator[str]:
    yield frame.rectangle("standby" if part.is_standby else "platform")
    yield _text(frame.x + 12, frame.y + 20, part.title, "name", is_cut=False)
    for source, target, port in part.arrows:
        a, b = boxes[source], boxes[target]
        start, end = f"M{a.right:.0f} {a.middle:.0f}", f"{b.x:.0f} {b.middle:.0f}"
        if part.depths[target] - part.depths[source] == 1:
            curve = f"c20 0 10 {b.middle - a.middle:.0f} 30 {b.middle - a.middle:.0f}L{end}"
        else:  # round the nodes between, or it would seem to pass through them
            curve = f"h12V{frame.y + frame.height - 12:.0f}H{b.x - 20:.0f}V{b.middle:.0f}L{end}"
        yield f'<path class="way" d="{start}{curve}"/>'
        if port:
            yield _text(b.x - _width(port) - 12, b.middle - 6, port)
    for node, box in boxes.items():
        yield box.rectangle(node.kind)
        for rank, text in enumerate((node.name, *node.notes)):
            yield _text(box.x + 12, box.y + 20 + rank * _LINE, text, "" if rank else "name")


def _tunnels(parts: list[Part], rows: list[tuple[_Box, dict[Vertex, _Box]]]) -> Iterator[str]:
    interfaces = [{n.name: box for n, box in boxes.items() if n.kind != "pm"} for _, boxes in rows]
    for at, part in enumerate(parts[:-1]):
        frame = rows[at][0]
        for rank, each in enumerate(part.fpro.actions_of(ActionKind.TUN_DOWNSTREAM)):
            a, b = interfaces[at].get(each.interface), interfaces[at + 1].get(each.other_interface)
            if a and b:
                shift = 5 * (rank % 3)
                curve = f"M{a.right:.0f} {a.middle:.0f}H{frame.right + 6 + shift:.0f}"
                curve += f"V{frame.y + frame.height + 18 + shift:.0f}H{16 - shift}V{b.middle:.0f}"
                yield f'<path class="tunnel" d="{curve}H{b.x:.0f}"/>'


def _text(x: float, y: float, text: str, kind: str = "", *, is_cut: bool = True) -> str:
    """Makes an SVG text element. A text that is cut short has the whole as its tooltip."""
    short = _cut(text) if is_cut else text
    tooltip = f"<title>{_xml(text)}</title>" * (short != text)
    return f'<text class="{kind or "note"}" x="{x:.0f}" y="{y:.0f}">{_xml(short)}{tooltip}</text>'


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 3] + "..."


def _width(text: str) -> float:
    return _CHARACTER * len(_cut(text))


def _xml(text: str) -> str:
    """Escapes text for XML, which has no way to write most control characters."""
    return escape("".join(each if each.isprintable() else "\ufffd" for each in text))
