"""The network of Click configurations that stand in a row, from the clients to the servers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePath

from flowsig.bpf.asm import BudgetError
from flowsig.check.model.network import Box, BuildError, Edge, Link, Network, Origin
from flowsig.click.elements.devices import Device, ToHost
from flowsig.click.elements.sources import Source
from flowsig.click.language import ClickError
from flowsig.click.router import ClickRouter
from flowsig.middleboxes.click import Click
from flowsig.nslp.model import Direction, Interface, Pm
from flowsig.pm.module import PmError
from flowsig.symbolic.context import Passage

_CLIENTS, _SERVERS = 0, 1


def network_of_configurations(
    files: Sequence[tuple[str, str]], defined: Mapping[str, str] | None = None
) -> Network:
    """Builds the network from files, each given as its name and its text. Raises BuildError."""
    network, module_of = Network([], []), cache(lambda text: _module(text, defined))
    seen: Counter[str] = Counter()
    for file, text in files:
        try:
            module = module_of(text)
        except ClickError as error:
            raise BuildError(error.cause, Origin(file, error.where.line)) from None
        except (PmError, BudgetError) as error:
            raise BuildError(str(error), Origin(file, 1)) from None
        passages = tuple(
            Passage(at, True, (_CLIENTS,))
            if port.direction is Direction.EGRESS
            else Passage(at, False, (_SERVERS,))
            for at, port in enumerate(module.pm.ports)
        )
        start = Origin(file, 1)
        box = Box(PurePath(file).stem, module, passages, origin=start, configured_at=start)
        box.repetition = seen[text]
        seen[text] += 1
        if network.boxes:
            network.boxes[-1].join(_SERVERS, Link(box, _CLIENTS))
            box.join(_CLIENTS, Link(network.boxes[-1], _SERVERS))
        network.boxes.append(box)
    names: set[str] = set()
    for box in network.boxes:
        for at, port in enumerate(box.module.pm.ports):
            if at not in box.links:
                name = port.nic if port.nic not in names else f"{box.name}.{port.name}"
                edge = Edge(name, port.direction is Direction.INGRESS, Link(box, at), nic=name)
                names.add(name)
                box.join(at, edge)
                network.edges.append(edge)
    return network


def _module(text: str, defined: Mapping[str, str] | None) -> Click:
    whole = ClickRouter(text, defined)
    elements = (each for each in whole.elements.values() if isinstance(each, Device))
    devices = [each for each in elements if not isinstance(each, ToHost | Source)]
    written = [each.device for each in devices if each.inputs]
    read = [
        each.device
        for each in devices
        if each.targets and (not each.is_optional or each.device in written)
    ]
    if not read:
        raise PmError("no FromDevice lets a packet in")
    # Of eth0 and eth1, it is eth0 that faces the clients, whichever comes first in the text.
    stem = read[0].rstrip("0123456789")
    numbered = [each for each in read if re.fullmatch(rf"{re.escape(stem)}\d+", each)]
    clients = min(numbered, key=lambda each: (len(each), each), default=read[0])
    servers = next((each for each in written if each != clients), clients)
    others = [each for each in dict.fromkeys(read + written) if each not in (clients, servers)]
    ports = (
        Interface(clients, clients, Direction.INGRESS),
        Interface(servers if servers != clients else "out", servers, Direction.EGRESS),
        *(
            Interface(each, each, Direction.EGRESS if each in written else Direction.INGRESS)
            for each in others
        ),
    )
    return Click(Pm("", "Click", ports, text), whole)
