"""Turns a service file's text into the request that it stands for."""

from flowsig.lang.datamodel import Catalogue, DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.reading import describes_providers
from flowsig.lang.service_file import document, intents, keys, routes, shapes
from flowsig.lang.service_file.document import TomlValue
from flowsig.lang.steps import Ask, Send, Wanted


def wanted(
    text: str,
    name: str,
    catalogue: Catalogue | None = None,
    generation: int | None = None,
    folder: str | None = None,
) -> Wanted:
    """Returns the step that applies a file. `name` is its path, for errors and relative paths."""
    file, model = _checked(text, name, generation), DataModel(catalogue)
    if "platform" in file.value:
        return routes.wanted(model, file, generation, folder)
    return intents.wanted(model, file, folder)


def deletion(text: str, name: str, generation: int | None = None) -> Send | Ask:
    """Returns the deletion. It reads only the service's names, so rule files may be missing."""
    file = _checked(text, name, generation)
    if "platform" in file.value:
        return routes.deletion(DataModel(), file, generation)
    return intents.deletion(DataModel(), file)


def _checked(text: str, name: str, generation: int | None) -> TomlValue:
    file = document.parse(text, name)
    if describes_providers(text):
        raise file.error("this is a topology for flowlab, not a service file")
    keys.check_version(file)
    file = shapes.checked(file, keys.FILE, "a service file")
    if "platform" not in file.value and not {"source", "destination"} <= set(file.value):
        raise file.error("a service needs [platform] tables, or a source and a destination")
    if "platform" not in file.value and generation is not None:
        raise CommandError("a broker's service has no generation to expect")
    return file
