"""What `flowlab show` and `flowlab list` print."""

from collections.abc import Sequence
from typing import Any

from flowlab import programs
from flowlab.record import Lab, LabNode
from flowsig.runtime.logs import printable


def describe(lab: Lab) -> dict[str, Any]:
    nodes = {name: _describe_node(lab, node) for name, node in lab.nodes.items()}
    return {"name": lab.name, "file": lab.file, "switch": lab.switch, "nodes": nodes}


def _describe_node(lab: Lab, node: LabNode) -> dict[str, Any]:
    running = programs.running(lab, node)
    description: dict[str, Any] = {
        "namespace": lab.namespace(node),
        "pids": {name: running[name] for name in programs.daemons_of(node) if name in running},
        "folder": str(lab.folder(node)),
        "nics": {
            name: {
                "addresses": nic.addresses,
                "mac": nic.mac,
                "segment": nic.segment,
                "switch_port": nic.port,
            }
            for name, nic in node.nics.items()
        },
    }
    if node.is_platform:
        description |= {"address": node.address, "supervisor": running.get(programs.SUPERVISOR)}
    elif node.is_broker:
        description["address"] = node.address
    return description


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_text(lab: Lab) -> str:
    rows = [("NODE", "DAEMONS", "NIC", "SEGMENT", "ADDRESSES")]
    for name, node in lab.nodes.items():
        daemons = programs.daemons_of(node)
        stopped = [each for each in daemons if each not in programs.running(lab, node)]
        state = f"no {', '.join(stopped)}" if stopped else "running"
        if len(stopped) == len(daemons):
            state = "stopped" if daemons else ""
        nics = [(key, str(nic.segment), " ".join(nic.addresses)) for key, nic in node.nics.items()]
        for index, columns in enumerate(nics or [("", "", "")]):
            rows.append(("", "", *columns) if index else (name, state, *columns))
    return f"{table(rows)}\n\nConfiguration, certificates and logs: {lab.disk}/NODE"
