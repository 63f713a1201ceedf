"""Commands about the session itself."""

from pathlib import Path

from flowsig.lang.datamodel import DataModel
from flowsig.lang.steps import Help, Quit
from flowsig.lang.table import Group

session = Group("The session")


@session(
    "service-processing FILE",
    "Run a command file, or apply a service file",
    "It shares its names with the caller. If it has a mistake, none of it takes effect.",
)
def process(_: DataModel, path: Path) -> Path:
    return path


@session("configuration-erase", "Forget all definitions", "Running services are not touched.")
def erase(model: DataModel) -> None:
    model.erase()


@session(
    "help [COMMAND]",
    "List the commands, or explain one of them or a PM type",
    "? does the same, also after the name of a command.",
)
def show_help(_: DataModel, command: str = "") -> Help:
    return Help(command)


@session("exit", "The same as quit")
@session("quit", "End the session")
def end(_: DataModel) -> Quit:
    return Quit()
