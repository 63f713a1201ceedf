"""Commands for service files. The reader loads only when one of them is used."""

import os
from pathlib import Path

from msgspec.structs import replace

from flowsig.lang.arguments import ARGUMENTS, Argument
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.reading import STANDARD_INPUT, is_service_file, read_text
from flowsig.lang.steps import (
    Ask,
    DeleteService,
    ExportFile,
    ExportService,
    Imported,
    Send,
    Wanted,
    WantedFolder,
)
from flowsig.lang.table import Group
from flowsig.nslp import uni

ARGUMENTS["SERVICE-OR-FILE"] = Argument(lambda _, word: word, is_path=True, running="service")
ARGUMENTS["SERVICE-OR-FOLDER"] = ARGUMENTS["SERVICE-OR-FILE"]
ARGUMENTS["FILE-OR-FOLDER"] = ARGUMENTS["FILE"]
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
    from flowsig.lang.service_file import manifest, reading

    folder = manifest.name_for(Path(name)) if os.path.isfile(name) else None
    found = reading.wanted(text, name, model.catalogue, generation, folder)
    if isinstance(found.step, Send):
        model.use(found.step.target)
    return found


def folder_step(model: DataModel, path: Path, *, prunes: bool = False) -> WantedFolder:
    """Returns the step that applies a folder, and notes its heads for later commands."""
    from flowsig.lang.service_file import folders

    found = folders.wanted(path, model.catalogue, prunes=prunes)
    for step in (each.step for each in found.services.values()):
        model.use(step.target if isinstance(step, Send) else None)
    return found


def _file_or_folder(
    model: DataModel, path: Path, generation: int | None, prunes: bool
) -> Wanted | WantedFolder:
    if not path.is_dir():
        found = _read(path)
        if prunes:
            raise CommandError(f"--prune takes a folder, and {path} is a file")
        return wanted(model, *found, generation)
    if generation is not None:
        raise CommandError("a folder has no generation to expect")
    return folder_step(model, path, prunes=prunes)


def _path_or_none(model: DataModel, word: str) -> Path | None:
    """Returns the path that a word stands for, unless it is the id of a service."""
    path = Path(str(ARGUMENTS["FILE"].read(model, word)))
    is_path = word.startswith(("/", "./", "../")) or word.lower().endswith((".svc", ".toml", "/"))
    return path if is_path or word == "-" or os.path.isfile(path) else None


@service_files(
    "plan FILE-OR-FOLDER [--prune] [--exit-code]",
    "Show what applying a service file, or a folder of them, would change",
    "It changes nothing. It asks the platforms, so it fails if apply would. For a changed route it "
    "also says which packets would fare otherwise. With --exit-code, a difference gives the exit "
    "status 3.",
)
def plan(
    model: DataModel, path: Path, prune: bool = False, exit_code: bool = False
) -> Wanted | WantedFolder:
    return replace(_file_or_folder(model, path, None, prune), is_plan=True, exit_code=exit_code)


@service_files(
    "apply FILE-OR-FOLDER [GENERATION] [--prune] [--confirm WITHIN-SECONDS]",
    "Set up or update the service of a service file, or those of a folder",
    f"No packet is lost, and applying it again changes nothing. {_GUARD} --prune also deletes what "
    "was applied under the folder's name and has no file any more. With --confirm, each change "
    "goes back by itself unless confirm comes in time.",
)
def apply(
    model: DataModel,
    path: Path,
    generation: int | None = None,
    prune: bool = False,
    confirm: int = 0,
) -> Wanted | WantedFolder:
    if prune and confirm:
        raise CommandError("a deletion does not go back by itself; confirm first, and then --prune")
    step = _file_or_folder(model, path, generation, prune)
    if not confirm:
        return step
    if isinstance(step, Wanted):
        return _confirmed_within(step, confirm)
    services = {file: _confirmed_within(each, confirm) for file, each in step.services.items()}
    return replace(step, services=services)


def _confirmed_within(step: Wanted, seconds: int) -> Wanted:
    if not isinstance(send := step.step, Send):
        raise CommandError("--confirm is for services that name their platforms, not a broker's")
    request = replace(send.request, confirm_seconds=seconds)
    return replace(step, step=replace(send, request=request))


@service_files(
    "confirm SERVICE-OR-FOLDER",
    "Keep a change that was made with apply --confirm",
    "It fails if the change has gone back already. A folder without a flowsig.toml needs a slash.",
)
def confirm(model: DataModel, word: str) -> Send | WantedFolder:
    from flowsig.lang.service_file import manifest

    path = Path(str(ARGUMENTS["FILE"].read(model, word)))
    if os.path.isdir(path) and ("/" in word or word in (".", "..") or manifest.of(path)):
        return replace(folder_step(model, path), is_confirmation=True)
    tenant, flow = model.selected
    return Send(uni.ConfirmRequest(service=word, tenant=tenant, flow=flow), model.chosen)


@service_files(
    "delete SERVICE-OR-FILE [GENERATION]",
    "Delete a running service, or that of a service file",
    _GUARD,
)
def delete(
    model: DataModel, word: str, generation: int | None = None
) -> Send | Ask | DeleteService:
    from flowsig.lang.service_file import reading

    if (path := _path_or_none(model, word)) is None:
        return DeleteService(word, model.chosen, model.selected, generation)
    name, text = _read(path)
    step = reading.deletion(text, name, generation)
    if isinstance(step, Send):
        model.use(step.target)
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
    if path := _path_or_none(model, word):
        return ExportFile(str(path), which)
    tenant, flow = model.selected
    return ExportService(word, model.chosen, (which or tenant, flow))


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
