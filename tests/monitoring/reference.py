"""Writes, from the code, the dissector's tables and the list of metrics in docs/monitoring.md."""

from pathlib import Path

from flowsig.gist import messages as gist
from flowsig.gist.config import NSLP_ID
from flowsig.gist.errors import Fault
from flowsig.gist.objects import Protocol
from flowsig.nslp import codec, messages
from flowsig.nslp.wire import Object
from flowsig.runtime.metrics import METRICS
from flowsig.runtime.settings import SignaldSection
from tests.nslp.reference import all_kinds

ROOT = Path(__file__).parents[2]
DISSECTOR, PAGE = ROOT / "etc/flowsig.lua", ROOT / "docs/monitoring.md"


def lua_table(name, pairs):
    return f"local {name} = {{\n" + "".join(f'    [{k}] = "{v}",\n' for k, v in pairs) + "}\n"


def lua_kind(kind):
    if issubclass(kind, Object):
        return kind.__name__
    return "text" if issubclass(kind, str) else {int: "number", bool: "flag", bytes: "bytes"}[kind]


def lua_object(kind):
    fields = (
        f'        [{each.tag.number}] = {{ "{each.name}", "{lua_kind(each.kind)}" }},\n'
        for each in codec.fields(kind)
    )
    return f"    {kind.__name__} = {{\n{''.join(fields)}    }},\n"


def lua_tables():
    usual = SignaldSection()
    return "".join(
        (
            f"local UNI_PORT, NNI_PORT = {usual.service_api_port}, {usual.sigmgr_api_port}\n",
            f"local NSLP_ID, GIST_MAGIC = {NSLP_ID}, 0x{gist.MAGIC.hex()}\n",
            lua_table("GIST_MESSAGES", ((each.value, each.name.title()) for each in gist.Kind)),
            lua_table("GIST_OBJECTS", gist._FIELD_OF_TYPE.items()),
            lua_table("GIST_LAYERS", ((each.value, each.name) for each in Protocol)),
            lua_table("GIST_ERRORS", (('"{1}.{2}"'.format(*each.value), each) for each in Fault)),
            lua_table("MESSAGES", ((n, each.__name__) for n, each in messages.TYPES.items())),
            f"local OBJECTS = {{\n{''.join(map(lua_object, all_kinds()))}}}\n",
        )
    )


def metrics_table():
    rows = (
        f"| `{each.name}` | {each.daemon} | {each.kind} | {' '.join(each.labels)} | {each.help} |\n"
        for each in METRICS
    )
    return f"\n| Metric | From | Type | Labels | |\n|---|---|---|---|---|\n{''.join(rows)}\n"


def between_marks(path, text):
    lines = path.read_text().splitlines(keepends=True)
    first = next(n for n, line in enumerate(lines) if "tests.monitoring.reference" in line)
    last = next(n for n, line in enumerate(lines) if "End of the table" in line)
    return "".join((*lines[: first + 1], text, *lines[last:]))


def files():
    return {
        DISSECTOR: between_marks(DISSECTOR, lua_tables()),
        PAGE: between_marks(PAGE, metrics_table()),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
