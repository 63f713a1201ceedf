"""What `help` prints for a command or a PM type."""

import textwrap

from flowsig.lang.reference import help_text
from flowsig.middleboxes import catalogue

PM_TYPES = {
    "BRAS": (
        "Ends PPPoE sessions, and accounts for each subscriber",
        "ADDRESS 10.9.0.1, POOL 10.9.0.0/24, GATEWAY 192.0.2.1, USER alice secret",
    ),
    "Bridge": ("A learning Ethernet switch", "TIMEOUT 300"),
    "Click": ("Runs your own Click configuration", "FromDevice(in) -> Counter -> ToDevice(out)"),
    "EtherMirror": ("Swaps the Ethernet addresses", ""),
    "External": ("Passes traffic through an appliance behind two NICs", "TO ids0, FROM ids1"),
    "Firewall": (
        "Passes, drops, rejects or logs by rules. A bare pattern is what it blocks. With allow "
        "and deny the first match wins, the rest is dropped, and replies get back",
        "allow tcp dst port 80 or 443, allow udp dst port 53, inbound allow tcp dst port 22",
    ),
    "FlowCache": ("Keeps an entry for each flow", "TCP_TIMEOUT 600, CAPACITY 10000"),
    "FlowMonitor": ("Exports flows as IPFIX", "COLLECTOR 192.0.2.9:4739, IDLE_TIMEOUT 5"),
    "FlowPinner": ("Spreads whole flows over its outputs", "BY flow"),
    "IDS": ("Searches payloads for regular expressions, across segments", 'drop shell "/bin/sh"'),
    "L7Classifier": ("Names each flow's application protocol", "http, tls, bittorrent drop"),
    "LoadBalancer": (
        "Spreads the flows to a virtual address over the back ends that are healthy",
        "203.0.113.10, PORT 80, BACKENDS 10.0.0.2:8080 10.0.0.3:8080",
    ),
    "Lookup": (
        "Chooses an output by fields and a table of your own",
        "KEY dscp dst, 46 10.0.0.0/16 0, DEFAULT 0",
    ),
    "Mirror": ("Copies the packets that match a pattern to a capture", "udp dst port 514"),
    "NAT": (
        "NAT for IPv4, with port forwards. With no address it uses that of the last egress",
        "203.0.113.7, PORTS 20000-29999, FORWARD tcp 443 10.0.0.2",
    ),
    "PolicyEnforcer": ("Allows, denies, polices or marks by rules", "deny tcp dst port 25"),
    "Router": ("Chooses an output by the longest prefix", "default out, 10.0.0.0/8 drop"),
    "Shaper": ("Limits a rate, or delays", "20Mbps, DELAY 15ms"),
    "SignatureMatcher": (
        "Allows or drops flows by their ends and application protocol",
        "allow 10.0.9.0/24 any ssh, drop any any ssh",
    ),
    "SimpleQueue": ("Says how many packets the Shaper behind it may hold", "4096"),
    "TupleFilter": ("Gives each protocol, address and port to one output", "tcp 10.0.0.2 80 0"),
    "Wire": ("Passes all", ""),
}
"""What each type does, and a configuration."""


def text_of(topic: str) -> str:
    """Returns the help for a command or a PM type, or the list of all."""
    if not topic:
        types = textwrap.fill(", ".join(catalogue.TYPES), 76)
        return f"{help_text()}\n'help TYPE' explains a PM type:\n{textwrap.indent(types, '  ')}"
    if topic not in catalogue.TYPES:
        return help_text(topic)
    about, example = PM_TYPES.get(topic, ("A PM", ""))
    keywords = catalogue.kind(topic).keywords
    names = ", ".join((*keywords.positional.split(), *keywords.names.split()))
    parts = (f"{about}.", names and f"Keywords: {names}.", "docs/pms.md leads to its page.")
    lines = [textwrap.indent(textwrap.fill(each, 76), "    ") for each in parts if each]
    return "\n".join([topic, *lines[:-1], *[f"    Example: {example}"] * bool(example), lines[-1]])
