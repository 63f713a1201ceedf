"""The stored description of a lab. It is written before anything is built, so all can be undone."""

import re
from pathlib import Path

import msgspec

LABS = Path("/run/flowlab")
FORMAT = 1
_LAB_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,39}")


class LabError(Exception):
    """A lab cannot be built, changed or read."""

    status = 1


class BadInput(LabError):
    status = 2


class Nic(msgspec.Struct):
    number: int
    """It is unique in the lab, and gives the MAC address and the switch port."""
    segment: int = 0
    addresses: list[str] = []
    peers: dict[str, str] = {}
    """For each address that speaks BGP, its neighbour's."""

    @property
    def port(self) -> str:
        return f"port{self.number}"

    @property
    def mac(self) -> str:
        return "02:1a:" + self.number.to_bytes(4).hex(":")


class Route(msgspec.Struct, frozen=True):
    destination: str
    nic: str
    source: str = ""
    gateway: str = ""


class LabNode(msgspec.Struct):
    """One host of a lab: a platform, a broker, a router or an end host."""

    label: str
    """The node's name in paths and namespaces. It is its own name, if that is fit for them."""
    address: str = ""
    port: int = 0
    """The control address, and the port of the Internal-NNI, which only a platform has."""
    nics: dict[str, Nic] = {}
    routes: list[Route] = []
    """Of two routes with one destination, the earlier is preferred."""
    wire_nics: list[str] = []
    flowstream_keys: dict[str, list[str]] = msgspec.field(default_factory=dict, name="allowances")
    """The keys of [flowstream] that the file's PMs need, with their values."""
    is_broker: bool = False
    etcd: list[str] = []
    """The options of the etcd member that runs beside a broker."""
    forwards: bool = False
    bgp_sources: list[str] = []
    """The addresses of an end host that takes its routes from BGP, one for each IP version."""
    lives_with: str = ""
    """The label of the node whose namespace it shares."""

    @property
    def is_platform(self) -> bool:
        return bool(self.port)


class Lab(msgspec.Struct):
    name: str
    file: str
    disk: str
    """The folder of the nodes' folders.

    It is on a disk, so that stores are as slow as real ones.
    """
    nodes: dict[str, LabNode]
    daemons: bool
    format: int = FORMAT

    @property
    def switch(self) -> str:
        """The namespace that holds a bridge for each segment."""
        return f"flowlab.{self.name}"

    @property
    def namespaces(self) -> list[str]:
        return [self.switch, *dict.fromkeys(map(self.namespace, self.nodes.values()))]

    def namespace(self, node: LabNode) -> str:
        return f"{self.switch}.{node.lives_with or node.label}"

    def folder(self, node: LabNode) -> Path:
        return Path(self.disk, node.label)

    def tenant_folder(self, tenant: str) -> Path:
        # No node's label has a "+" and then a letter.
        plain = re.sub(r"[^\w.-]", lambda found: f"%{ord(found[0]):x}%", tenant, flags=re.ASCII)
        return Path(self.disk, f"tenant+{plain}")

    def memory(self, node: LabNode) -> Path:
        """Returns the node's folder under /run, which a reboot loses."""
        return home_of(self.name) / "nodes" / node.label

    def node(self, name: str) -> LabNode:
        if name not in self.nodes:
            known = ", ".join(self.nodes)
            raise BadInput(f"lab {self.name} has no node {name!r}; it has {known}")
        return self.nodes[name]

    def save(self) -> None:
        draft = home_of(self.name) / "lab.draft"
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(draft.with_suffix(".json"))


def home_of(name: str) -> Path:
    if not _LAB_NAME.fullmatch(name):
        raise BadInput(f"{name!r} cannot name a lab: use up to 40 letters, digits, '-' and '_'")
    return LABS / name


def names() -> list[str]:
    return sorted(path.parent.name for path in LABS.glob("*/lab.json"))


def load(name: str) -> Lab:
    path = home_of(name) / "lab.json"
    try:
        lab = msgspec.json.decode(path.read_bytes(), type=Lab)
    except FileNotFoundError:
        others = f"there are {', '.join(names())}" if names() else "`flowlab up FILE` builds one"
        raise BadInput(f"there is no lab {name}; {others}") from None
    except msgspec.DecodeError as error:
        raise LabError(f"{path} cannot be read: {error}") from None
    if lab.format != FORMAT:
        raise LabError(f"lab {name} has format {lab.format}; use the flowlab that made it")
    return lab
