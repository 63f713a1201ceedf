"""Every key of a service file, declared once."""

from flowsig.fpr.actions import ACTIONS, FileKey
from flowsig.fpr.describe.defaults import PLATFORM_DEFAULTS, PM_DEFAULTS
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.service_file.shapes import Either, Key, Labelled, Many, Named, Table
from flowsig.nslp.model import Action, ActionKind, Direction
from flowsig.nslp.uni import API_PORT

VERSION = 1
TENANT, FLOW = "default", "main"


def _action_key(key: FileKey) -> Key:
    blank = Action("", ActionKind.FILTER, "")
    parts = {
        name: Key(type(getattr(blank, part.field)), part.about, part.default is None, part.default)
        for name, part in key.parts.items()
    }
    table = Table(key.name, parts)
    shape = Either(str, table) if key.short and parts else table if parts else str
    return Key(Many(shape) if key.repeats else shape, key.about)


def _action_keys(direction: Direction | None) -> dict[str, Key]:
    keys = (each.key for each in ACTIONS.values() if each.direction is direction)
    return {key.name: _action_key(key) for key in keys if key}


_INTERFACE = {
    "nic": Key(str, "The NIC.", True),
    "address": Key(str, "One of its addresses. A wire needs none."),
    "name": Key(str, "By default `PLATFORM-in` or `PLATFORM-out`, then `PLATFORM-in2` and so on."),
    "wire": Key(bool, "Be a bump in the wire.", default=False),
    "config": Key(str, "Arguments, as for `interface-config-string`."),
    **_action_keys(None),
}
INGRESS = Table(
    "ingress",
    {**_INTERFACE, **_action_keys(Direction.INGRESS)},
    {"ip": "address", "interface": "nic", "dev": "nic"},
)
EGRESS = Table(
    "egress",
    {
        **_INTERFACE,
        **_action_keys(Direction.EGRESS),
        "tunnel": Key(
            Either(str, bool),
            "The name of the next platform's ingress that a tunnel leads to, or false. If no "
            "egress of a platform has this key, a tunnel joins its first to the next one's first.",
        ),
        "encrypt": Key(bool, "Put its tunnel into WireGuard."),
    },
    {**INGRESS.aliases, "forward": "next-hop", "gateway": "next-hop", "via": "next-hop"},
)
PLATFORM = Table(
    "platform",
    {
        "address": Key(str, "Its `sigmgr-api-addr`.", True),
        "port": Key(int, "Its `sigmgr-api-port`.", default=PLATFORM_DEFAULTS["port"]),
        "in": Key(Many(Either(str, INGRESS)), 'Where traffic enters: `"NIC ADDRESS"`.', True),
        "out": Key(Many(Either(str, EGRESS)), 'Where it leaves: `"NIC ADDRESS"`.', True),
        "standby-for": Key(str, "It is a replica of this platform, and takes over if that fails."),
        "beside": Key(str, "It is a replica of this platform, and carries a part of the flows."),
        "links": Key(
            Many(Many(str, or_one=False), or_one=False),
            "Paths through interfaces, PMs and `PM:PORT`s, in place of the one chain.",
        ),
    },
    {"ingress": "in", "egress": "out", "ip": "address", "host": "address"},
)
_LINES = Many(Either(str, float))
PM = Table(
    "pm",
    {
        "type": Key(str, "A name from the catalogue, such as Firewall or Click.", True),
        "on": Key(Many(str), "Its platform. Not needed with only one, or with a broker."),
        "config": Key(_LINES, "Its configuration; a list holds the lines."),
        "rules": Key(_LINES, "The same as `config`."),
        "file": Key(str, "A file that holds the configuration, relative to the service file."),
        "required": Key(
            bool, "If false, it is bypassed where it cannot run.", default=PM_DEFAULTS["required"]
        ),
        "image": Key(str, "A label.", default=PM_DEFAULTS["image"]),
        "constraints": Key(Many(str), "Each is `KEY=VALUE`."),
        "in": Key(
            Many(str),
            "Its ingress ports, as its configuration names them.",
            default=PM_DEFAULTS["in"],
        ),
        "out": Key(Many(str), "Its egress ports, from output 0 on.", default=PM_DEFAULTS["out"]),
        "near": Key(str, "With a broker: place it near the `source` or the `destination`."),
        "cycles": Key(int, "With a broker: its cost for a packet."),
    },
    {"platform": "on", "at": "on", "kind": "type", "path": "file"},
)
EXPECT = Table(
    "expect",
    {
        "allow": Key(Many(str), "All packets that match get through."),
        "deny": Key(
            Many(str),
            "No packet that matches gets through. With `best-effort` in front, it needs no proof.",
        ),
        "connect": Key(Many(str), "Each SYN that matches leads to a finished handshake."),
        "keep": Key(Many(str), "`[best-effort] FIELD,... PATTERN`: these fields stay unchanged."),
    },
)
SET = Table(
    "set",
    {"file": Key(str, "A list of entries, relative to the service file.")},
    {"path": "file"},
)
ROUTE_KEYS = {
    "platform": Key(Named(PLATFORM), "The platforms by their `platform-id`, head first."),
    "set": Key(
        Labelled(Either(Many(Either(str, int)), SET)),
        "The [sets](sets.md) by name. Each is a list of entries, `{ file = … }`, or `{}` for one "
        "whose entries `apply` leaves alone.",
    ),
    "flow": Key(str, "The flow id.", default=FLOW),
    "api": Key(
        str, f"The head's Service-UNI, `ADDRESS[:PORT]`. By default its address, port {API_PORT}."
    ),
}
BROKER_KEYS = {
    "source": Key(str, "With a broker: where traffic comes from, an address or a prefix."),
    "destination": Key(str, "With a broker: where it goes."),
    "chain": Key(Many(str), "With a broker: types, or names from `pm`. By default all of `pm`."),
    "bandwidth": Key(float, "With a broker: in Mbit/s. `intent-set` has the defaults."),
    "delay": Key(float, "With a broker: the most, one way, in ms."),
    "packet-size": Key(int, "With a broker: the mean, in bytes."),
    "objective": Key(str, "With a broker: `balance` or `delay`."),
    "method": Key(str, "With a broker: `auto`, `midas` or `distnse`."),
    "keeps": Key(Many(str), "With a broker: what no middlebox on the way may change."),
    "replicas": Key(int, "With a broker: how many platforms run each stage."),
    "replica-mode": Key(str, "With a broker: `standby` or `active`."),
}
FILE = Table(
    "file",
    {
        "version": Key(int, "Of this format.", default=VERSION),
        "service": Key(str, "The service's id.", True),
        "tenant": Key(
            str, "Whose it is. A tenant gives the name in its certificate.", default=TENANT
        ),
        "filter": Key(str, "Only traffic that matches enters the head."),
        "encrypt": Key(bool, "Put all its tunnels into WireGuard.", default=False),
        "heartbeat": Key(str, "With replicas: how often each link is probed.", default="20ms"),
        "pm": Key(Named(PM), "The PMs by name, in the order in which traffic passes them."),
        "expect": Key(EXPECT, "What must hold. The head refuses a change that violates it."),
        "timeout": Key(float, "Seconds to wait for a reply: 10, or 30 with a broker."),
        **ROUTE_KEYS,
        **BROKER_KEYS,
    },
    {
        "name": "service",
        "id": "service",
        "from": "source",
        "to": "destination",
        "pms": "pm",
        "sets": "set",
    },
)
MANIFEST = Table(
    "flowsig.toml",
    {
        "version": Key(int, "Of this format.", default=VERSION),
        "name": Key(str, "The folder's name, which its services carry. `--prune` needs it."),
        "heads": Key(Many(str), "The Service-UNI of each of its heads, `ADDRESS[:PORT]`."),
        "ignore": Key(Many(str), "Files and subfolders that are no part of it. `*` is any text."),
    },
    {"folder": "name", "head": "heads", "exclude": "ignore"},
)


def check_version(file: TomlValue) -> None:
    """It comes before the other checks, since a later version may have keys that are unknown."""
    for key, node in file.value.items():
        if key.lower() == "version" and type(node.value) is int and node.value != VERSION:
            raise node.error(f"this Flowsig reads version {VERSION}, not {node.value}")
