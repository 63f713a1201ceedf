"""Commands for a platform's WireGuard keys."""

from flowsig.lang.arguments import ARGUMENTS
from flowsig.lang.datamodel import DataModel
from flowsig.lang.steps import Send, Target
from flowsig.lang.table import Group
from flowsig.nslp.uni import KeysRequest

ARGUMENTS["BORDER-ADDRESS"] = ARGUMENTS["PEER-ADDRESS"]

keys = Group("Keys")
WHOM = "Without an address it asks where the last request went, else the configured platform."


def target_of(model: DataModel, address: str, port: int) -> Target | None:
    return (address, port) if address else model.last_target


@keys("key-list [ADDRESS PORT]", "List a platform's public WireGuard keys", WHOM)
def list_keys(model: DataModel, address: str = "", port: int = 0) -> Send:
    return Send(KeysRequest(), target_of(model, address, port))


@keys(
    "key-renew [ADDRESS PORT]",
    "Renew a platform's keys now, but for those of borders",
    "It retires them. Within seconds, the heads move all tunnels to new ones, with no packet lost.",
)
def renew_keys(model: DataModel, address: str = "", port: int = 0) -> Send:
    return Send(KeysRequest(renews=True), target_of(model, address, port))


@keys(
    "border-key BORDER-ADDRESS [ADDRESS PORT]",
    "Show the key for borders at one of a platform's addresses",
    "It is made if there is none. Give it to the other domain, with its port.",
)
def border_key(model: DataModel, border: str, address: str = "", port: int = 0) -> Send:
    return Send(KeysRequest(border=border), target_of(model, address, port))


@keys(
    "border-key-renew BORDER-ADDRESS [ADDRESS PORT]",
    "Make a new key for borders at an address",
    "The old one stays for as long as a border names it.",
)
def renew_border_key(model: DataModel, border: str, address: str = "", port: int = 0) -> Send:
    return Send(KeysRequest(border=border, renews=True), target_of(model, address, port))
