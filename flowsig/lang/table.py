"""The table of commands. Parsing, help, completion and docs/commands.md all follow from it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from flowsig.lang.arguments import ARGUMENTS, Argument, one_of
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.syntax import Command, Handler, Word, as_word
from flowsig.text import quoted, suggestion

_Handler = TypeVar("_Handler", bound=Handler)

FORMS: dict[str, list[Command]] = {}
"""The forms of each command, by its name. Most commands have one."""
GROUPS: dict[str, list[Command]] = {}


class Group:
    """Declares commands under one heading of the help."""

    def __init__(self, title: str) -> None:
        self._commands = GROUPS.setdefault(title, [])

    def __call__(
        self, usage: str, summary: str, details: str = ""
    ) -> Callable[[_Handler], _Handler]:
        def declare(handler: _Handler) -> _Handler:
            command = Command(usage, summary, details, handler)
            self._commands.append(command)
            FORMS.setdefault(command.name, []).append(command)
            return handler

        return declare


def command_name(word: str) -> str:
    if word.lower() not in FORMS:
        hint = suggestion(word, FORMS) or "; 'help' lists them"
        raise CommandError(f"unknown command {quoted(word)}{hint}")
    return word.lower()


def find(model: DataModel, first: Word, rest: Iterator[Word]) -> Command:
    """Returns the command that a line starts with. Takes its form's keyword from `rest`."""
    forms = FORMS[command_name(first.checked())]
    if not forms[0].form:
        return forms[0]
    keyword = next(rest, None)
    if keyword is None:
        raise CommandError(f"usage: {'; or: '.join(each.usage for each in forms)}")
    form = one_of(*(each.form for each in forms)).read(model, keyword.checked())
    return next(each for each in forms if each.form == form)


def line_of(given: Sequence[str]) -> str:
    """Joins words that a shell has split into a line. Free text at the end gets no quotes."""
    forms = FORMS.get(given[0].lower(), []) if given else []
    parameters = forms[0].parameters if len(forms) == 1 else []
    ends_in_text = parameters and parameters[-1].argument.is_rest_of_line
    plain_from = len(parameters) if ends_in_text else len(given)
    return " ".join((*map(as_word, given[:plain_from]), *given[plain_from:]))


def _topics(model: DataModel) -> list[str]:
    return [*FORMS, *(model.catalogue.types if model.catalogue else ())]


def _topic(model: DataModel, word: str) -> str:
    topics = {each.lower(): each for each in _topics(model)}
    if word.lower() not in topics:
        hint = suggestion(word, topics.values()) or "; 'help' lists them"
        raise CommandError(f"unknown command or PM type {quoted(word)}{hint}")
    return topics[word.lower()]


ARGUMENTS["COMMAND"] = Argument(_topic, _topics)
