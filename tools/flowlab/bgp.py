"""Makes the client or the server a BGP router, for the ends that announce prefixes to it."""

from collections.abc import Iterator

from flowlab import programs
from flowlab.record import Lab, LabNode

PLATFORMS_AS, ROUTERS_AS = 64512, 64513


def start(lab: Lab, nodes: dict[str, LabNode]) -> None:
    """Starts BIRD on those of the nodes that have BGP neighbours."""
    for name, node in nodes.items():
        if node.bgp_sources:
            file, folder = lab.folder(node) / "bird.conf", lab.memory(node)
            file.write_text("".join(f"{each}\n" for each in _lines(node)))
            folder.mkdir(parents=True, exist_ok=True)
            programs.start_daemons(lab, {name: node}, "bird", f"-c{file}", f"-s{folder}/bird.ctl")


def _lines(node: LabNode) -> Iterator[str]:
    yield "router id 100.127.255.255;"
    yield "protocol device {}"
    # The slower side sets BFD's pace, and that is to be the service's heartbeat.
    yield 'protocol bfd { interface "*" { interval 5 ms; multiplier 3; }; }'
    for source in node.bgp_sources:
        export = f"export filter {{ krt_prefsrc = {source}; accept; }};"
        yield f"protocol kernel {{ merge paths; {_channel(source)} {{ {export} }}; }}"
    for own, other in (each for nic in node.nics.values() for each in nic.peers.items()):
        yield f"protocol bgp {{ local {own} as {ROUTERS_AS}; neighbor {other} as {PLATFORMS_AS};"
        yield "    bfd yes; connect delay time 1; connect retry time 2; error wait time 1, 4;"
        yield f"    {_channel(own)} {{ import all; export none; }}; }}"


def _channel(address: str) -> str:
    return "ipv6" if ":" in address else "ipv4"
