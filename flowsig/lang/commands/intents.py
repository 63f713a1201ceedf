"""Commands for the Service Broker: say what is needed, and it finds the route."""

import ipaddress
import re
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from flowsig.lang.arguments import ARGUMENTS, Argument, one_of
from flowsig.lang.commands import checks
from flowsig.lang.commands.common import whole_number
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.reading import read_configuration
from flowsig.lang.steps import Ask, Send
from flowsig.lang.table import Group
from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Intent, Method, Objective, ReplicaMode, Trait, WantedPm
from flowsig.nslp.uni import DrainRequest
from flowsig.text import quoted, suggestion

DEFAULT_TIMEOUT_MS = 30_000


def _end_point(_: DataModel, word: str) -> str:
    try:
        return str(ipaddress.ip_network(word))
    except ValueError as error:
        why = "; it has host bits set" if "host bits" in str(error) else ""
        raise CommandError(f"{quoted(word)} is not an address or a prefix{why}") from None


def _figure(_: DataModel, word: str) -> float:
    if not re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,9}", word):
        raise CommandError(f"{quoted(word)} is not a number such as 2.5, without a unit")
    return float(word)


def _bound(model: DataModel, word: str) -> float | None:
    return None if word.lower() == "none" else _figure(model, word)


def _nearness(model: DataModel, word: str) -> object:
    side = one_of("source", "destination", "none").read(model, word)
    return "" if side == "none" else side


def _traits(model: DataModel, word: str) -> tuple[object, ...]:
    listed = () if word.lower() == "none" else word.split(",")
    return tuple(one_of(*get_args(Trait)).read(model, each) for each in listed)


KEYS = {
    "bandwidth": ("bandwidth", _figure),
    "delay": ("most_delay", _bound),
    "packet-size": ("packet_size", whole_number),
    "objective": ("objective", one_of(*get_args(Objective)).read),
    "method": ("method", one_of(*get_args(Method)).read),
    "keeps": ("keeps", _traits),
    "encrypt": ("encrypt", lambda model, word: one_of("true", "false").read(model, word) == "true"),
    "replicas": ("replicas", whole_number),
    "replica-mode": ("replica_mode", one_of(*get_args(ReplicaMode)).read),
    "heartbeat": ("heartbeat_ms", ARGUMENTS["HEARTBEAT"].read),
}
_PM_KEYS = {"near": ("near", _nearness), "cycles": ("cycles", whole_number)}

ARGUMENTS["SOURCE"] = ARGUMENTS["DESTINATION"] = Argument(_end_point)
ARGUMENTS["LINK"] = Argument(
    ARGUMENTS["NAME"].read, lambda model: [*ARGUMENTS["TYPE"].options(model), *model.pms]
)
ARGUMENTS["KEY=VALUE"] = Argument(lambda _, word: word, lambda _: [f"{key}=" for key in KEYS])
ARGUMENTS["PLATFORM-ID"] = Argument(ARGUMENTS["NAME"].read, lambda model: list(model.platforms))
ARGUMENTS["INTENT-PM"] = Argument(
    ARGUMENTS["NAME"].read,
    lambda model: [pm.name for intent in model.intents.values() for pm in intent.chain],
)

broker = Group("The Service Broker")


def _checked(intent: Intent) -> Intent:
    if cause := api.validation_error(intent):
        raise CommandError(cause)
    return intent


@broker(
    "intent-create NAME SERVICE-ID TENANT SOURCE DESTINATION",
    "Define an intent: a service between two end points",
    "Each is an address or a prefix. The service carries the traffic from SOURCE to DESTINATION, "
    "and the replies.",
)
def create(model: DataModel, name: str, service: str, tenant: str, source: str, to: str) -> None:
    model.intents.define(name, _checked(Intent(service, tenant, source, to)), model.place)


def _link(model: DataModel, word: str) -> WantedPm:
    if word in model.pms:
        return WantedPm(word, model.pms[word].type, model.pms[word].config)
    name, _, typed = word.rpartition("=")
    pm_type = str(ARGUMENTS["TYPE"].read(model, typed))
    if model.catalogue and pm_type not in model.catalogue.types:
        types = model.catalogue.types
        hint = suggestion(typed, [*types, *model.pms]) or f"; the types are {', '.join(types)}"
        raise CommandError(f"unknown PM or PM type {quoted(typed)}{hint}")
    return WantedPm(name or pm_type.lower(), pm_type)


@broker(
    "intent-chain INTENT [LINK...]",
    "Say which PMs the traffic passes, in order",
    "A LINK is a type, such as Firewall, whose PM is named in lower case; or NAME=TYPE; or a PM of "
    "pm-add, with the configuration that it has now. A PM that was in the chain keeps what "
    "intent-config and intent-set gave it.",
)
def chain(model: DataModel, name: str, *words: str) -> None:
    intent = model.intents[name]
    before = {(pm.name, pm.type): pm for pm in intent.chain}
    links = []
    for link in (_link(model, word) for word in words):
        kept = before.get((link.name, link.type), link)
        links.append(replace(kept, config=link.config or kept.config))
    model.intents[name] = _checked(replace(intent, chain=tuple(links)))


def _with_pm(intent: Intent, name: str, **changes: Any) -> Intent:
    names = [pm.name for pm in intent.chain]
    if name not in names:
        hint = suggestion(name, names) or f"; it has {', '.join(names) or 'none'}"
        raise CommandError(f"the chain has no PM {quoted(name)}{hint}")
    links = (replace(pm, **changes) if pm.name == name else pm for pm in intent.chain)
    return replace(intent, chain=tuple(links))


def _check_runs(model: DataModel, pm: WantedPm) -> None:
    if not (model.catalogue and model.catalogue.needs_address(pm.as_pm())):
        model.check_runs(pm.as_pm())


@broker(
    "intent-config INTENT INTENT-PM [TEXT]",
    "Set the configuration of a PM of the chain",
    "A NAT without one gets the address of the last egress, and ports from its claim-ports.",
)
def configure(model: DataModel, name: str, pm: str, text: str = "") -> None:
    intent = _with_pm(model.intents[name], pm, config=text)
    _check_runs(model, next(each for each in intent.chain if each.name == pm))
    model.intents[name] = intent


@broker("intent-config-file INTENT INTENT-PM FILE", "Set that configuration from a file")
def configure_from_file(model: DataModel, name: str, pm: str, path: Path) -> None:
    configure(model, name, pm, read_configuration(path))


@broker("intent-only INTENT [PATTERN]", "Take only the traffic that matches, or all again")
def narrow(model: DataModel, name: str, text: str = "") -> None:
    model.intents[name] = _checked(replace(model.intents[name], only=text))


@broker(
    f"intent-expect INTENT {checks.DEMANDS} [PATTERN]",
    "Say what must hold of the broker's plan",
    "As fpr-expect, but without from. A plan that violates one is refused, with the packet.",
)
def expect(model: DataModel, name: str, demand: str, text: str = "") -> None:
    intent, new = model.intents[name], checks.expected(model, demand, text)
    stated = tuple(dict.fromkeys((*(intent.expectations or ()), new))) if new else ()
    model.intents[name] = _checked(replace(intent, expectations=stated))


@broker(
    "intent-set INTENT KEY=VALUE...",
    "Set an intent's constraints",
    "bandwidth is in Mbit/s (10). delay is the most, one way, in ms (none). packet-size is the "
    "mean, in bytes (1000). objective is balance or delay. method chooses providers: auto, midas "
    "or distnse. keeps lists what no middlebox on the way may change: addresses,ports,options,"
    "payload, or none. encrypt is true or false (false). replicas is how many platforms run each "
    "stage (1), replica-mode is standby or active, and heartbeat is as for fpr-heartbeat. PM.near "
    "is source, destination or none. PM.cycles is that PM's cost for a packet.",
)
def constrain(model: DataModel, name: str, *pairs: str) -> None:
    intent = model.intents[name]
    for pair in pairs:
        left, equals, value = pair.rpartition("=")
        pm, _, key = left.rpartition(".")
        keys = _PM_KEYS if pm else KEYS
        if not equals:
            raise CommandError(f"expected KEY=VALUE, not {quoted(pair)}")
        if key.lower() not in keys:
            hint = suggestion(key, keys) or f"; there are {', '.join(keys)}"
            raise CommandError(f"unknown key {quoted(key)}{hint}")
        field, read = keys[key.lower()]
        change = {field: read(model, value)}
        intent = _with_pm(intent, pm, **change) if pm else replace(intent, **change)
    model.intents[name] = _checked(intent)


def _whole(model: DataModel, name: str) -> Intent:
    for pm in model.intents[name].chain:
        _check_runs(model, pm)
    return model.intents[name]


@broker(
    "intent-plan INTENT [TIMEOUT-SECONDS]",
    "Show the plan that the broker would follow, with its reasons",
    "It books nothing. If there is no plan, it names the constraint that fails.",
)
def plan(model: DataModel, name: str, wait: int = DEFAULT_TIMEOUT_MS) -> Ask:
    return Ask(api.Propose(_whole(model, name)), wait)


@broker(
    "intent-send INTENT [TIMEOUT-SECONDS]",
    "Have the broker set the service up, or update it",
    "Sending the same intent again changes nothing. The timeout is 30 seconds unless it is given.",
)
def send(model: DataModel, name: str, wait: int = DEFAULT_TIMEOUT_MS) -> Ask:
    return Ask(api.Send(_whole(model, name)), wait)


@broker(
    "intent-delete SERVICE-ID TENANT",
    "Have the broker delete a service",
    "Deleting a service that does not exist succeeds.",
)
def delete(_: DataModel, service: str, tenant: str) -> Ask:
    return Ask(api.Delete(service, tenant), DEFAULT_TIMEOUT_MS)


@broker("broker-show", "Show the broker's platforms, bookings and services")
def show(_: DataModel) -> Ask:
    return Ask(api.Show(), DEFAULT_TIMEOUT_MS)


@broker(
    "platform-drain PLATFORM-ID [TIMEOUT-SECONDS]",
    "Move the broker's services off a platform, and give it no more",
    "With no broker configured, the platform leaves its traffic to its replicas instead. "
    "It fails if a service has to stay, and says why. The platform is drained all the same.",
)
def drain(model: DataModel, platform: str, wait: int = DEFAULT_TIMEOUT_MS) -> Ask:
    request = DrainRequest(platform=platform, timeout_ms=wait)
    return Ask(api.Drain(platform), wait, Send(request, model.last_target))


@broker(
    "platform-undrain PLATFORM-ID",
    "Let a drained platform be used again",
    "A broker moves nothing back. With none configured, traffic returns from the replicas.",
)
def undrain(model: DataModel, platform: str) -> Ask:
    request = DrainRequest(platform=platform, undoes=True)
    return Ask(api.Undrain(platform), DEFAULT_TIMEOUT_MS, Send(request, model.last_target))
