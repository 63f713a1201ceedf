"""Commands for the parts of a platform: interfaces, PMs and connections."""

import re
from pathlib import Path

from msgspec.structs import replace

from flowsig.fpr.validate.objects import check_external
from flowsig.fpr.validate.wiring import check_connection
from flowsig.lang.commands.common import declare_deletion, distinct
from flowsig.lang.datamodel import DataModel, Kind
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.reading import read_configuration
from flowsig.lang.steps import ShowInterfaces, ShowPms
from flowsig.lang.table import Group
from flowsig.nslp.model import Connection, Direction, Interface, Pm
from flowsig.text import quoted, suggestion

interfaces = Group("Interfaces")


@interfaces(
    "interface-add external NAME NIC FromNetFront|ToNetFront ingress|egress ADDRESS",
    "Define where traffic enters or leaves a platform",
    "ADDRESS must be on that NIC. FromNetFront goes with ingress, ToNetFront with egress.",
)
def add_external(
    model: DataModel, name: str, nic: str, element: str, direction: str, address: str
) -> None:
    fitting = "FromNetFront" if direction == Direction.INGRESS else "ToNetFront"
    if element != fitting:
        raise CommandError(f"an {direction} is {fitting}, not {element}")
    interface = Interface(name, nic, Direction(direction), address)
    # Whether it is a wire, which needs no address, is not known yet.
    check_external(replace(interface, config="WIRE"))
    model.interfaces.define(name, interface, model.place)


@interfaces(
    "interface-add internal NAME NIC virtual ingress|egress PORT-NUMBER",
    "Define a port for a PM",
    "NIC and PORT-NUMBER are labels: no device is made.",
)
def add_port(model: DataModel, name: str, nic: str, _: str, direction: str, number: int) -> None:
    port = Interface(name, nic, Direction(direction), number=number)
    model.interfaces.define(name, port, model.place)


@interfaces(
    "interface-config-string INTERFACE [TEXT]",
    "Set an interface's arguments",
    "Arguments are separated by commas. WIRE makes the interface a bump in the wire. Others, such "
    "as BURST 10, are accepted and have no effect.",
)
def configure_interface(model: DataModel, name: str, text: str = "") -> None:
    interface = replace(model.interfaces[name], config=text)
    if "WIRE" in re.findall(r"\w+", text.partition("#")[0].upper()) and not interface.is_wire:
        raise CommandError("WIRE must stand alone between commas, with no quotes or comment")
    model.interfaces[name] = interface


@interfaces("interface-show [INTERFACE...]", "Show interfaces")
def show_interfaces(model: DataModel, *names: str) -> ShowInterfaces:
    return ShowInterfaces(tuple(model.interfaces[name] for name in names or model.interfaces))


declare_deletion(interfaces, "interface-del", Kind.INTERFACE, "Delete an interface")

pms = Group("Processing modules")


@pms(
    "pm-add NAME IMAGE TYPE REQUIRED CONSTRAINTS PM-PORT...",
    "Define a PM: one middlebox",
    "IMAGE is a label. TYPE is a name from the catalogue, such as Firewall. REQUIRED is True or "
    "False; with False, a platform that cannot run the PM bypasses it and says so. CONSTRAINTS is "
    "KEY=VALUE,... or none; the word constraints also means none.",
)
def add_pm(
    model: DataModel,
    name: str,
    image: str,
    pm_type: str,
    required: str,
    constraints: tuple[str, ...],
    *ports: str,
) -> None:
    distinct(ports)
    for port in ports:
        if port in model.owners and name not in model.pms:
            raise CommandError(f"{quoted(port)} is a port of PM {quoted(model.owners[port])}")
    if model.catalogue and required == "True" and pm_type not in model.catalogue.types:
        types = model.catalogue.types
        hint = suggestion(pm_type, types) or f"; there are {', '.join(types)}"
        raise CommandError(f"unknown PM type {quoted(pm_type)}{hint}")
    own = tuple(model.interfaces[port] for port in ports)
    pm = Pm(name, pm_type, own, "", image, required == "True", constraints)
    model.pms.define(name, pm, model.place)
    model.configured_at[name] = None
    model.owners.update(dict.fromkeys(ports, name))


@pms("pm-config-string PM [TEXT]", "Set a PM's configuration")
def configure_pm(model: DataModel, name: str, text: str = "") -> None:
    pm = replace(model.pm(name), config=text)
    model.check_runs(pm)
    model.pms[name], model.configured_at[name] = pm, model.place


@pms("pm-config-file PM FILE", "Set a PM's configuration from a file", "The file is read at once.")
def configure_pm_from_file(model: DataModel, name: str, path: Path) -> None:
    text = read_configuration(path)
    try:
        configure_pm(model, name, text)
    except CommandError as error:
        raise CommandError(f"{path}: {error.cause}") from None
    model.configured_at[name] = Place(str(path), 1)


@pms(
    "pm-connect external NAME FROM TO",
    "Connect an external interface",
    "It leads from an ingress to a port, from a port to an egress, or straight through.",
)
def connect_external(model: DataModel, name: str, source: str, target: str) -> None:
    if not model.interfaces[source].address and not model.interfaces[target].address:
        raise CommandError("both ends are ports: use 'pm-connect internal'")
    _connect(model, Connection(name, source, target))


@pms(
    "pm-connect internal NAME FROM TO [PM]",
    "Connect two ports",
    "With PM it leads through that PM, from its ingress to its egress port. Without, it leads from "
    "one PM's egress port to another's ingress port.",
)
def connect_internal(model: DataModel, name: str, source: str, target: str, pm: str = "") -> None:
    for end in (source, target):
        if model.interfaces[end].address:
            raise CommandError(f"{quoted(end)} is external: use 'pm-connect external'")
    _connect(model, Connection(name, source, target, pm))


def _connect(model: DataModel, connection: Connection) -> None:
    source, target = connection.source, connection.target
    owners = model.owners.get(source), model.owners.get(target)
    check_connection(connection.pm, model.interfaces[source], model.interfaces[target], owners)
    model.connections.define(connection.name, connection, model.place)


declare_deletion(pms, "pm-disconnect", Kind.CONNECTION, "Delete a connection")


@pms("pm-show [PM...]", "Show PMs and the rules in force")
def show_pms(model: DataModel, *names: str) -> ShowPms:
    return ShowPms(tuple(map(model.pm, names or model.pms)))


declare_deletion(pms, "pm-del", Kind.PM, "Delete a PM")
