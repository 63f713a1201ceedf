"""Tab completion: works out which words may come next on a line."""

import glob
import os

from flowsig.lang import table
from flowsig.lang.datamodel import DataModel
from flowsig.lang.errors import CommandError
from flowsig.lang.syntax import as_word, words


def completions(model: DataModel, before: str, start: str) -> list[str]:
    """Returns the words that begin with `start` and fit after the text `before`."""
    rest = words(before)
    first = next(rest, None)
    if first is None:
        return sorted(name for name in table.FORMS if name.startswith(start.lower()))
    forms = table.FORMS.get(first.text.lower(), [])
    if len(forms) > 1 and len(before.split()) == 1:
        return [each.form for each in forms if each.form.startswith(start.lower())]
    try:
        parameter = table.find(model, first, rest).parameter_at(len(list(rest)))
    except CommandError:
        return []
    if parameter is None:
        return []
    options = _paths(start) if parameter.argument.is_path else parameter.argument.options(model)
    # readline would print a name's control characters as they are.
    return sorted(
        {as_word(each) for each in options if each.startswith(start) and each.isprintable()}
    )


def _paths(start: str) -> list[str]:
    return [path + "/" * os.path.isdir(path) for path in glob.glob(glob.escape(start) + "*")]
