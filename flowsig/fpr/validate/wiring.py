"""Whether a platform's connections lead every packet from an ingress to an egress."""

from flowsig.fpr.errors import InvalidFpr
from flowsig.fpr.validate.objects import all_interfaces
from flowsig.nslp.model import (
    ActionKind,
    Connection,
    Direction,
    Fpro,
    Interface,
)
from flowsig.text import quoted

MAX_PATHS = 256


class Wiring:
    def __init__(self, fpro: Fpro) -> None:
        self.fpro = fpro
        self.interfaces = {each.name: each for each in all_interfaces(fpro)}
        self.owner = {port.name: pm.name for pm in fpro.pms for port in pm.ports}
        self.targets: dict[str, list[str]] = {name: [] for name in self.interfaces}
        self.inputs = dict.fromkeys(self.interfaces, 0)

    def check(self) -> None:
        directions = [each.direction for each in self.fpro.interfaces]
        for direction in (Direction.INGRESS, Direction.EGRESS):
            if direction not in directions:
                raise InvalidFpr(f"it has no external {direction} interface")
        for pm in self.fpro.pms:
            if not pm.ports:
                raise InvalidFpr(f"PM {quoted(pm.name)} has no port")
        for each in self.fpro.connections:
            self._add(each)
        self._check_loops()
        self._check_forks()
        self._check_ends()

    def _check_forks(self) -> None:
        first: dict[tuple[str, str], Connection] = {}
        for each in self.fpro.connections:
            # Inside a PM an input may lead to several outputs.
            rival = first.setdefault((each.source, each.target if each.pm else ""), each)
            if rival is not each:
                raise InvalidFpr(
                    f"{quoted(each.source)} is connected twice, "
                    f"by {quoted(rival.name)} and {quoted(each.name)}"
                )

    def _add(self, connection: Connection) -> None:
        source, target = connection.source, connection.target
        try:
            for name in (source, target):
                if name not in self.interfaces:
                    raise InvalidFpr(f"{quoted(name)} is no interface or PM port of this platform")
            check_connection(
                connection.pm,
                self.interfaces[source],
                self.interfaces[target],
                (self.owner.get(source), self.owner.get(target)),
            )
        except InvalidFpr as error:
            raise InvalidFpr(f"connection {quoted(connection.name)}: {error}") from None
        self.targets[source].append(target)
        self.inputs[target] += 1

    def _check_loops(self) -> None:
        waiting = dict(self.inputs)
        ready = [name for name, count in waiting.items() if not count]
        paths = dict.fromkeys(waiting, 0) | dict.fromkeys(ready, 1)
        for name in ready:
            del waiting[name]
            if paths[name] > MAX_PATHS:
                raise InvalidFpr(f"more than {MAX_PATHS} ways lead to {quoted(name)}")
            for target in self.targets[name]:
                paths[target] += paths[name]
                waiting[target] -= 1
                if not waiting[target]:
                    ready.append(target)
        if not waiting:
            return
        # What is left lies on a loop or behind one, so walking backwards comes to a loop.
        source_of = {target: name for name in waiting for target in self.targets[name]}
        walked: dict[str, int] = {}
        name = next(iter(waiting))
        while name not in walked:
            walked[name] = len(walked)
            name = source_of[name]
        loop = [name, *reversed(list(walked)[walked[name] :])]
        shown = " -> ".join(map(quoted, loop[:12])) + " -> ..." * (len(loop) > 12)
        raise InvalidFpr(f"the connections form a loop: {shown}")

    def _check_ends(self) -> None:
        rerouted = {each.other_interface for each in self.fpro.actions_of(ActionKind.REROUTE)}
        uplinks = {each.interface for each in self.fpro.actions_of(ActionKind.CHECK)}
        if any(self.inputs.get(each) or each in rerouted for each in uplinks):
            rerouted |= uplinks
        for name, interface in self.interfaces.items():
            pm = self.owner.get(name)
            is_ingress = interface.direction is Direction.INGRESS
            if not self.inputs[name] and (pm or not is_ingress) and name not in rerouted:
                missing = "leads to"
            elif not self.targets[name] and (pm or is_ingress):
                missing = "leaves"
            else:
                continue
            what = f"port {quoted(name)} of PM {quoted(pm)}" if pm else f"interface {quoted(name)}"
            raise InvalidFpr(f"{what} is not connected: no connection {missing} it")


def check_connection(
    pm: str, source: Interface, target: Interface, owners: tuple[str | None, str | None]
) -> None:
    """Checks one connection. `owners` names the PM of each end; an external interface has none."""
    if pm:
        if owners != (pm, pm):
            stranger = source if owners[0] != pm else target
            raise InvalidFpr(f"{quoted(stranger.name)} is no port of PM {quoted(pm)}")
        if source.direction is not Direction.INGRESS or target.direction is not Direction.EGRESS:
            raise InvalidFpr("through a PM, a connection leads from an ingress to an egress port")
        return
    if (source.direction is Direction.INGRESS) != bool(source.address):
        hint = ""
        if owners[0] is not None and owners[0] == owners[1]:
            hint = f"; to lead through the PM, name it: {quoted(owners[0])}"
        raise InvalidFpr(
            f"it cannot start at the {source.direction} {quoted(source.name)}: "
            f"packets come from an external ingress or a PM's egress port{hint}"
        )
    if (target.direction is Direction.EGRESS) != bool(target.address):
        raise InvalidFpr(
            f"it cannot end at the {target.direction} {quoted(target.name)}: "
            "packets go to an external egress or a PM's ingress port"
        )
