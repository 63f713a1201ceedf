"""Completes an FPR that names its platforms and PMs, but not all that lies between them."""

import msgspec

from flowsig.nslp.model import ActionKind, Direction, Fpr, Fpro
from flowsig.text import quoted
from svcbrokerd.domain import Infeasible, View
from svcbrokerd.planning import routes, search
from svcbrokerd.planning.graph import Graph, Terminal
from svcbrokerd.planning.problem import Problem


def complete(view: View, fpr: Fpr) -> Fpr:
    """Adds the platforms, connections and tunnels that an operator's route lacks."""
    fpros: list[Fpro] = []
    for fpro in fpr.fpros:
        if fpros and not fpros[-1].actions_of(ActionKind.TUN_DOWNSTREAM):
            taken = {each.platform.name for each in (*fpr.fpros, *fpros)}
            fpros += _between(view, fpros[-1], fpro, taken)
        fpros.append(routes.connected(fpro) if fpro.pms and not fpro.connections else fpro)
    return msgspec.structs.replace(fpr, fpros=tuple(routes.joined(fpros)))


def _between(view: View, before: Fpro, after: Fpro, taken: set[str]) -> list[Fpro]:
    """Returns the platforms on the quickest path from the one's egress to the other's ingress."""
    nics = {
        before.platform.name: routes.external_interface(before, Direction.EGRESS).nic,
        after.platform.name: routes.external_interface(after, Direction.INGRESS).nic,
    }
    platforms = {name: each for name, each in view.platforms.items() if name not in taken}
    for name, nic in nics.items():
        known = view.platforms.get(name)
        offered = tuple(each for each in known.attachments if each.nic == nic) if known else ()
        if known is None or not offered:
            # The broker knows nothing against a direct tunnel.
            return []
        platforms[name] = msgspec.structs.replace(known, attachments=offered)
    graph = Graph(view._replace(platforms=platforms))
    entry, exit_ = (
        Terminal(graph.positions[name], platforms[name].attachments[0]) for name in nics
    )
    graph.free[entry.platform] = graph.free[exit_.platform] = 1.0
    walk = search.best_walk(
        Problem(graph, [entry], [exit_], [], [], 0.0, 0.0, float("inf"), 1.0, 0.0)
    )
    if walk is None:
        ends = " to ".join(f"{nic} of {quoted(name)}" for name, nic in nics.items())
        raise Infeasible("path", f"no links lead from {ends}")
    return [
        routes.fpro_of(platforms[graph.names[into.target]], into.ingress, out.egress)
        for into, out in zip(walk.links, walk.links[1:], strict=False)
    ]
