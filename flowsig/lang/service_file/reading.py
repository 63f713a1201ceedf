"""From a service file's text to the request that it stands for."""

from __future__ import annotations

from flowsig.lang.datamodel import Catalogue, DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.reading import describes_providers
from flowsig.lang.service_file import document, intents, keys, routes, shapes
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.steps import Ask, Send, Wanted


def wanted(
    text: str, name: str, catalogue: Catalogue | None = None, generation: int | None = None
) -> Wanted:
    """`name` is the file's path, for errors and for the files that it names."""
    file, model = _checked(text, name, generation), DataModel(catalogue)
    if "platform" in file.value:
        return routes.wanted(model, file, generation)
    return intents.wanted(model, file)


def deletion(text: str, name: str, generation: int | None = None) -> Send | Ask:
    """It reads no more than names the service, so a lost rule file does not stand in the way."""
    file = _checked(text, name, generation)
    if "platform" in file.value:
        return routes.deletion(DataModel(), file, generation)
    return intents.deletion(DataModel(), file)


def _checked(text: str, name: str, generation: int | None) -> TomlValue:
    file = document.parse(text, name)
    if describes_providers(text):
        raise file.error("this is a topology for flowlab, not a service file")
    # First, since a later version may have keys that this one does not know.
    for key, node in file.value.items():
        if key.lower() == "version" and type(node.value) is int and node.value != keys.VERSION:
            raise node.error(f"this Flowsig reads version {keys.VERSION}, not {node.value}")
    file = shapes.checked(file, keys.FILE, "a service file")
    if "platform" not in file.value and not {"source", "destination"} <= set(file.value):
        raise file.error("a service needs [platform] tables, or a source and a destination")
    if "platform" not in file.value and generation is not None:
        raise CommandError("a broker's service has no generation to expect")
    return file
