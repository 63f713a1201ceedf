"""Commands for one PM of a running service."""

from pathlib import Path
from typing import Any

from flowsig.lang.commands.services import services
from flowsig.lang.datamodel import DataModel
from flowsig.lang.reading import read_configuration
from flowsig.lang.steps import Follow, Send, Target
from flowsig.nslp import uni

_WHERE = "[ADDRESS PORT [TENANT FLOW-ID]]"


def _whom(
    model: DataModel,
    service: str,
    pm: str,
    address: str = "",
    port: int = 0,
    tenant: str = "",
    flow: str = "",
) -> tuple[dict[str, Any], Target | None]:
    if not address:
        tenant, flow = model.selected
    names = {"service": service, "pm": pm, "tenant": tenant, "flow": flow}
    return names, (address, port) if address else model.chosen


@services(
    "service-select ADDRESS PORT [TENANT FLOW-ID]",
    "Say whom the commands without an address ask; sends nothing",
    "ADDRESS and PORT are the head's; they hold until a request goes elsewhere. TENANT and FLOW-ID "
    "choose among services with the same id.",
)
def select(model: DataModel, address: str, port: int, tenant: str = "", flow: str = "") -> None:
    model.use((address, port))
    model.chosen, model.selected = (address, port), (tenant, flow)


@services(
    f"pm-read SERVICE-ID PM-NAME HANDLER {_WHERE}",
    "Print one of a PM's handlers",
    "Every PM has config, counters and handlers; the last lists all that it has. Without an "
    "address it asks the service's head.",
)
def read(model: DataModel, service: str, pm: str, handler: str, *where: Any) -> Send:
    names, target = _whom(model, service, pm, *where)
    return Send(uni.ReadRequest(**names, handler=handler), target)


@services(
    "pm-write SERVICE-ID PM-NAME HANDLER [TEXT]",
    "Write to one of a PM's handlers",
    "A write that changes the configuration is an update of the service: no packet is lost, it "
    "is stored, and a failure changes nothing. A later ssreq-send replaces it. Other writes, such "
    "as a reset, change the PM's state alone.",
)
def write(model: DataModel, service: str, pm: str, handler: str, text: str = "") -> Send:
    names, target = _whom(model, service, pm)
    return Send(uni.WriteRequest(**names, handler=handler, value=text), target)


@services(
    "pm-write-file SERVICE-ID PM-NAME HANDLER FILE [ADDRESS PORT [TENANT FLOW-ID [GENERATION]]]",
    "Write a file to one of a PM's handlers",
    "With GENERATION it is refused unless the service is at that generation, which pm-read gives "
    "in JSON.",
)
def write_file(
    model: DataModel, service: str, pm: str, handler: str, path: Path, *where: Any
) -> Send:
    names, target = _whom(model, service, pm, *where[:4])
    value, expected = read_configuration(path), where[4] if where[4:] else None
    return Send(uni.WriteRequest(**names, handler=handler, value=value, expected=expected), target)


@services(
    f"pm-capture SERVICE-ID PM-NAME PCAP-FILE {_WHERE}",
    "Write the packets that a PM has copied, as pcap",
    "A Mirror copies what matches, and an IDS what raises an alert. PCAP-FILE is relative to the "
    "working directory, and may be a named pipe; - is standard output.",
)
def capture(model: DataModel, service: str, pm: str, output: str, *where: Any) -> Send:
    names, target = _whom(model, service, pm, *where)
    return Send(uni.CaptureRequest(**names), target, output=output)


@services(
    f"pm-capture-live SERVICE-ID PM-NAME PCAP-FILE PACKETS SECONDS {_WHERE}",
    "Write the packets that a PM copies from now on, as pcap",
    "It ends after so many packets or seconds (0 is no limit), at Ctrl-C, or when the pipe's "
    "reader goes. It asks five times a second, and misses what the PM's capture cannot hold for "
    "that long.",
)
def follow(
    model: DataModel, service: str, pm: str, output: str, packets: int, seconds: float, *where: Any
) -> Send:
    names, target = _whom(model, service, pm, *where)
    request = uni.CaptureRequest(**names, since=uni.CAPTURE_END)
    return Send(request, target, output=output, follow=Follow(packets, seconds))
