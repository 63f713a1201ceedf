"""Writes the reference in docs/python.md from the code."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

from flowsig import check, lang
from flowsig.client import Client

PAGE = Path(__file__).parents[2] / "docs" / "python.md"
GENERATED = re.compile(r"(?<=python_reference -->\n).*(?=<!-- end -->)", re.S)


def methods():
    return [
        name for name, each in vars(Client).items() if inspect.isfunction(each) and name[0] != "_"
    ]


def row(name, function):
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    call = f"{name}{inspect.Signature(parameters)}".replace("tenant='', flow=''", "tenant, flow")
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    result = ast.unparse(definition.returns).replace("watching.", "")
    summary = " ".join(inspect.getdoc(function).split("\n\n")[0].split()).removesuffix(".")
    return f"| `{call}` | `{result}` | {summary} |\n"


def page():
    named = [(each, getattr(Client, each)) for each in methods()]
    named += ((f"lang.{each}", getattr(lang, each)) for each in ("load", "loads", "dumps"))
    named += ((f"check.{each}", getattr(check, each)) for each in ("examine", "explain", "follow"))
    table = "| Call | Gives | |\n|---|---|---|\n" + "".join(row(*each) for each in named)
    return GENERATED.sub(lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
