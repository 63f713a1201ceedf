"""Tab completion: works out which words may come next on a line."""

import glob
import os
from collections.abc import Callable

from flowsig.lang import table
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.syntax import as_word, words

Running = Callable[[str, dict[str, str]], list[str]]
"""Lists the running things of one kind. It is given the line's earlier words, by their kinds."""


def completions(
    model: DataModel, before: str, start: str, running: Running = lambda *_: []
) -> list[str]:
    """Returns the words that begin with `start` and fit after the text `before`."""
    rest = words(before)
    first = next(rest, None)
    if first is None:
        return sorted(name for name in table.FORMS if name.startswith(start.lower()))
    forms = table.FORMS.get(first.text.lower(), [])
    if len(forms) > 1 and len(before.split()) == 1:
        return [each.form for each in forms if each.form.startswith(start.lower())]
    try:
        command = table.find(model, first, rest)
        given = list(command.without_options(model, rest, {}))
    except CommandError:
        return []
    if start.startswith("-") and command.options:
        return [each for each in command.options if each.startswith(start)]
    if (parameter := command.parameter_at(len(given))) is None:
        return []
    argument = parameter.argument
    options = _paths(start) if argument.is_path else argument.options(model)
    if argument.running and "/" not in start:
        earlier = zip(command.parameters, given, strict=False)
        options += running(argument.running, {e.argument.running: word.text for e, word in earlier})
    # readline would print a name's control characters as they are.
    return sorted(
        {as_word(each) for each in options if each.startswith(start) and each.isprintable()}
    )


def _paths(start: str) -> list[str]:
    return [path + "/" * os.path.isdir(path) for path in glob.glob(glob.escape(start) + "*")]
