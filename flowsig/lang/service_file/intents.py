"""Turns a service file with end points and a chain into a request to the broker."""

from flowsig.lang.commands import intents
from flowsig.lang.datamodel import DataModel
from flowsig.lang.service_file import keys, values
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.steps import Ask, Wanted
from flowsig.nslp import broker_api as api
from flowsig.text import quoted, suggestion

_NAME = "file"
_FOR_ROUTES = "needs [platform] tables; with end points, the broker chooses"
_PM_KEYS_FOR_ROUTES = ("on", "required", "image", "constraints", "in", "out")


def wanted(model: DataModel, file: TomlValue, folder: str | None) -> Wanted:
    """Builds the intent by the intent commands, so that both languages check and mean the same."""
    values.refuse(file, keys.ROUTE_KEYS.items(), _FOR_ROUTES)
    source, destination = (
        values.argument(model, key.upper(), file.value[key]) for key in ("source", "destination")
    )
    with file.value["destination"].locating_errors():
        intents.create(model, _NAME, *_key(model, file), source, destination)
    _add_chain(model, file)
    for node in file.each("filter"):
        with node.locating_errors() as text:
            intents.narrow(model, _NAME, text.strip())
    _constrain(model, file, "", [key for key in keys.FILE.keys if key in intents.KEYS])
    intents.expect(model, _NAME, "none")
    for table in file.each("expect"):
        for demand in table.value:
            for node in table.each(demand):
                with node.locating_errors() as text:
                    intents.expect(model, _NAME, demand, text.strip())
    return Wanted(Ask(api.Send(model.intents[_NAME], folder), _wait(model, file)))


def deletion(model: DataModel, file: TomlValue) -> Ask:
    return Ask(api.Delete(*_key(model, file)), _wait(model, file))


def _key(model: DataModel, file: TomlValue) -> tuple[str, str]:
    return values.name(model, file.value["service"]), values.name(model, file.value["tenant"])


def _wait(model: DataModel, file: TomlValue) -> int:
    return values.timeout_ms(model, file, intents.DEFAULT_TIMEOUT_MS)


def _add_chain(model: DataModel, file: TomlValue) -> None:
    tables: dict[str, TomlValue] = file.get("pm", {})
    links = [TomlValue(name, table.place) for name, table in tables.items()]
    if "chain" in file.value:
        links = file.each("chain")
    for name, table in tables.items():
        if name not in (names := [each.value for each in links]):
            close = suggestion(name, names).replace("did you mean", "is it")
            raise table.error(f"pm {quoted(name)} is not in the chain{close}")
    words: list[str] = []
    configs = values.configurations(model, file)
    for link in links:
        table = tables.get(link.value) or TomlValue({"type": link}, link.place)
        pm_type = values.pm_type(model, table.value["type"])
        name = link.value if link.value in tables else pm_type.lower()
        words.append(f"{name}={pm_type}")
        with link.locating_errors():
            intents.chain(model, _NAME, *words)
        if link.value in tables:
            routed = [(key, keys.PM.keys[key]) for key in _PM_KEYS_FOR_ROUTES]
            values.refuse(table, routed, _FOR_ROUTES)
        config = configs.get(link.value) or values.configuration(model, table)
        with values.locating_errors_in(config):
            intents.configure(model, _NAME, name, config.text)
        _constrain(model, table, f"{name}.", ["near", "cycles"])


def _constrain(model: DataModel, table: TomlValue, prefix: str, known: list[str]) -> None:
    for key in filter(table.value.__contains__, known):
        listed = (each.value for each in table.each(key))
        value = ",".join(f"{each:.9f}" if type(each) is float else str(each) for each in listed)
        with table.value[key].locating_errors():
            intents.constrain(model, _NAME, f"{prefix}{key}={value or 'none'}")
