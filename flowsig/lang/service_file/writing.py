"""Formats a service as readable TOML, with one line for each thing that fits on one."""

from collections.abc import Iterator

from flowsig.fpr.describe.toml import as_key, escaped, inline
from flowsig.fpr.describe.values import Values

WIDTH = 100


def text_of(values: Values) -> str:
    plain = {key: value for key, value in values.items() if not isinstance(value, dict)}
    blocks = ["\n".join(_pairs(plain))]
    blocks += _named("platform", values.get("platform", {}))
    if "set" in values:
        blocks.append("\n".join(["[set]", *_pairs(values["set"])]))
    blocks += _named("pm", values.get("pm", {}))
    if "expect" in values:
        blocks.append("\n".join(["[expect]", *_pairs(values["expect"])]))
    return "\n\n".join(blocks) + "\n"


def _named(kind: str, tables: Values) -> list[str]:
    width = max((len(as_key(name)) for name in tables), default=0)
    lines = [f"{as_key(name):{width}} = {inline(table)}" for name, table in tables.items()]
    if lines and all(len(line) <= WIDTH and "\\n" not in line for line in lines):
        return ["\n".join([f"[{kind}]", *lines])]
    return ["\n".join([f"[{kind}.{as_key(name)}]", *_pairs(each)]) for name, each in tables.items()]


def _pairs(table: Values) -> Iterator[str]:
    for name, value in table.items():
        key = as_key(name)
        line = f"{key} = {inline(value)}"
        if isinstance(value, str) and "\n" in value:
            body = "\n".join(map(escaped, value.split("\n")))
            yield f'{key} = """\n{body}\n"""' if key in ("config", "rules") else line
        elif isinstance(value, list) and len(line) > WIDTH:
            yield "\n".join([f"{key} = [", *(f"  {inline(each)}," for each in value), "]"])
        elif isinstance(value, dict) and len(line) > WIDTH:
            yield from (f"{key}.{each}" for each in _pairs(value))
        else:
            yield line
