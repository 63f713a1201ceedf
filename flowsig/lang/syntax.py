"""Parses a command's usage line, which is its grammar, and the lines that users type."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from flowsig.lang.arguments import ARGUMENTS, Argument, one_of
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.steps import Step
from flowsig.text import CURLY_QUOTES, quoted, suggestion

_WORD = re.compile(r"""(["'])(.*?)\1(?!\S)|\S+""")
_OPTION = re.compile(r"\[(--[a-z-]+) ?([A-Z-]*)\]")

Handler = Callable[..., Step | Path | None]
"""Takes the data model and the arguments. A path that it returns is a file to run next."""


class Word(Struct, frozen=True):
    text: str
    start: int
    is_quoted: bool = False

    @property
    def starts_comment(self) -> bool:
        return self.text.startswith("#") and not self.is_quoted

    def checked(self) -> str:
        """Returns the text. Raises CommandError if it starts with a curly quote."""
        if self.text.startswith(CURLY_QUOTES) and not self.is_quoted:
            raise CommandError(f'{quoted(self.text)} has a curly quote; type a straight one (")')
        return self.text


def words(line: str) -> Iterator[Word]:
    """Splits a line at blanks, except within quotes."""
    for found in _WORD.finditer(line):
        yield Word(found[2] if found[1] else found[0], found.start(), bool(found[1]))


def as_word(text: str) -> str:
    """Quotes a text, if need be, so that `words` reads it back as one word."""
    if text.split() == [text] and not text.startswith(("#", '"', "'", *CURLY_QUOTES)):
        return text
    return f"'{text}'" if '"' in text else f'"{text}"'


class Parameter(Struct, frozen=True):
    label: str
    argument: Argument
    may_end_before: bool
    repeats: bool


class Command:
    """One form of a command.

    In its usage, `[` marks where a line may end and `...` a repeat. Lower-case words are keywords,
    with `|` between alternatives. An option, `[--name]` or `[--name ARGUMENT]`, may stand anywhere
    on the line, and reaches the handler by its name.
    """

    def __init__(self, usage: str, summary: str, details: str, handler: Handler) -> None:
        self.usage, self.summary, self.details, self.handler = usage, summary, details, handler
        self.options = {name: ARGUMENTS.get(label) for name, label in _OPTION.findall(usage)}
        self.name, *labels = _OPTION.sub("", usage).split()
        self.form = labels.pop(0) if labels and re.fullmatch("[a-z]+", labels[0]) else ""
        """The keyword that tells commands of one name apart."""
        self.parameters = [_parameter(label) for label in labels]

    def parameter_at(self, index: int) -> Parameter | None:
        if index < len(self.parameters):
            return self.parameters[index]
        return next((each for each in self.parameters[-1:] if each.repeats), None)

    def run(self, model: DataModel, line: str, given: Iterator[Word]) -> Step | Path | None:
        """Calls the handler with the words that follow the name and the form."""
        options: dict[str, object] = {}
        values = self._values(model, line, self.without_options(model, given, options))
        return self.handler(model, *values, **options)

    def without_options(
        self, model: DataModel, given: Iterator[Word], options: dict[str, object]
    ) -> Iterator[Word]:
        """Yields the other words, and puts the options into `options`."""
        for word in given:
            name, has_value, text = word.text.partition("=")
            if not (self.options and name.startswith("--")) or word.is_quoted:
                yield word
                continue
            if name not in self.options:
                hint = suggestion(name, self.options) or f"; usage: {self.usage}"
                raise CommandError(f"{self.name} has no option {quoted(name)}{hint}")
            argument, value = self.options[name], text if has_value else None
            if argument and value is None:
                value = following.checked() if (following := next(given, None)) else None
            if (value is None) != (argument is None):
                raise CommandError(
                    f"{name} takes {'a' if argument else 'no'} value; usage: {self.usage}"
                )
            key = name.removeprefix("--").replace("-", "_")
            options[key] = argument.read(model, value or "") if argument else True

    def _values(self, model: DataModel, line: str, given: Iterator[Word]) -> list[object]:
        typed = self._split(line, given)
        values = []
        for parameter, text in typed:
            try:
                values.append(parameter.argument.read(model, text))
            except CommandError as error:
                # A word left out shifts the rest, so the first complaint may be about another.
                if self._missing(len(typed)):
                    error.cause += f" (usage: {self.usage})"
                raise
        if missing := self._missing(len(typed)):
            raise CommandError(f"{missing} is missing; usage: {self.usage}")
        return values

    def _missing(self, count: int) -> str:
        following = self.parameters[count : count + 1]
        return following[0].label if following and not following[0].may_end_before else ""

    def _split(self, line: str, given: Iterator[Word]) -> list[tuple[Parameter, str]]:
        typed: list[tuple[Parameter, str]] = []
        for word in given:
            parameter = self.parameter_at(len(typed))
            if parameter and parameter.argument.is_rest_of_line:
                return [*typed, (parameter, line[word.start :].rstrip())]
            if word.starts_comment:
                break
            if parameter is None:
                raise CommandError(f"{quoted(word.text)} is one word too many; usage: {self.usage}")
            typed.append((parameter, word.checked()))
        return typed


def _parameter(token: str) -> Parameter:
    label = token if token in ARGUMENTS else token.strip("[].")
    argument = ARGUMENTS[label] if label.isupper() else one_of(*label.split("|"))
    return Parameter(label, argument, token.startswith("["), "..." in token)
