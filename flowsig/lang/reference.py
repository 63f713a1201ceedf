"""Writes `help`. `python -m flowsig.lang.reference` prints the reference in docs/commands.md."""

import textwrap

from flowsig.lang.syntax import Command
from flowsig.lang.table import FORMS, GROUPS


def help_text(name: str = "") -> str:
    """Returns the help for one command, or the list of all."""
    if name:
        return "\n\n".join(
            f"{command.usage}\n" + textwrap.indent(textwrap.fill(_about(command), 76), "    ")
            for command in FORMS[name]
        )
    lines = []
    for title, commands in GROUPS.items():
        lines.append(title)
        lines += (f"  {f'{each.name} {each.form}':28}{each.summary}" for each in commands)
    return "\n".join([*lines, "", "'help COMMAND' gives a command's arguments."])


def markdown() -> str:
    parts = []
    for title, commands in GROUPS.items():
        parts.append(f"## {title}")
        parts += (
            f"```\n{each.usage}\n```\n{textwrap.fill(_about(each), 100)}" for each in commands
        )
    return "\n\n".join(parts)


def _about(command: Command) -> str:
    return f"{command.summary}. {command.details}".strip()


if __name__ == "__main__":
    print(markdown())
