"""Commands for service files. The reader loads only when one of them is used."""

import os
from pathlib import Path

from msgspec.structs import replace

from flowsig.lang.arguments import ARGUMENTS, Argument
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.reading import STANDARD_INPUT, is_service_file, read_text
from flowsig.lang.steps import Ask, ExportFile, ExportService, Imported, Send, Wanted
from flowsig.lang.table import Group

ARGUMENTS["SERVICE-OR-FILE"] = Argument(lambda _, word: word, is_path=True)
ARGUMENTS["WHICH"] = ARGUMENTS["NAME"]

service_files = Group("Service files")
_GUARD = "With GENERATION, which plan shows, it is refused if the service has changed since."


def _named_text(path: Path) -> tuple[str, str]:
    """Returns a file's name and text. `-` is standard input."""
    is_piped = path.name == "-"
    return STANDARD_INPUT if is_piped else str(path), read_text(None if is_piped else path)


def _read(path: Path) -> tuple[str, str]:
    name, text = _named_text(path)
    if not is_service_file(name, text):
        raise CommandError(f"{name} is no service file; 'export FILE' makes one of a command file")
    return name, text


def wanted(model: DataModel, name: str, text: str, generation: int | None = None) -> Wanted:
    """Returns the step that applies a service file, and notes its head for later commands."""
    from flowsig.lang.service_file import reading

    found = reading.wanted(text, name, model.catalogue, generation)
    if isinstance(found.step, Send):
        model.last_target = found.step.target
    return found


@service_files(
    "plan FILE",
    "Show what applying a service file would change",
    "It changes nothing. For a changed route it also says which packets would fare otherwise.",
)
def plan(model: DataModel, path: Path) -> Wanted:
    return replace(wanted(model, *_read(path)), is_plan=True)


@service_files(
    "apply FILE [GENERATION]",
    "Set up or update the service of a service file",
    f"No packet is lost, and applying it again changes nothing. {_GUARD}",
)
def apply(model: DataModel, path: Path, generation: int | None = None) -> Wanted:
    return wanted(model, *_read(path), generation)


@service_files("delete FILE [GENERATION]", "Delete the service of a service file", _GUARD)
def delete(model: DataModel, path: Path, generation: int | None = None) -> Send | Ask:
    from flowsig.lang.service_file import reading

    name, text = _read(path)
    step = reading.deletion(text, name, generation)
    if isinstance(step, Send):
        model.last_target = step.target
    return step


@service_files(
    "export SERVICE-OR-FILE [WHICH]",
    "Print a running service, or a command file, as a service file",
    "A file is not run; WHICH is the id of one of its services. For a running service it asks "
    "whom service-show would ask, after the broker if one is configured; WHICH is its tenant.",
)
def export(model: DataModel, word: str, which: str = "") -> ExportFile | ExportService:
    if word == "-":
        return ExportFile(word, which)
    path = str(ARGUMENTS["FILE"].read(model, word))
    if os.path.isfile(path) or word.startswith(("/", "./")) or word.endswith((".svc", ".toml")):
        return ExportFile(path, which)
    tenant, flow = model.selected
    return ExportService(word, model.last_target, (which or tenant, flow))


@service_files(
    "import FILE --in NIC --out NIC",
    "Print a router's rule set as the tables of a service file",
    "It reads what iptables-save or nft list ruleset prints, or a Cisco access list, and takes "
    "what that does to traffic between the two NICs. It names each line that it cannot carry "
    "over, and then fails.",
)
def import_rules(_: DataModel, path: Path, *words: str) -> Imported:
    from flowsig.lang.importing.writing import imported  # no other command needs its parsers

    inside, outside = words[1::2]
    if inside == outside:
        raise CommandError("--in and --out must be different NICs")
    return Imported(imported(*_named_text(path), inside, outside))
