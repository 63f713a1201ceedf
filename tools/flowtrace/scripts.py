"""Runs the user's Python."""

import sys
import traceback
from pathlib import Path
from types import ModuleType

from flowtrace.errors import BadInput, TraceError
from flowtrace.tracer import Tracer

_INLINE = "<inline>"


def run(path: str | None, inline: str | None, tracer: Tracer, arguments: list[str]) -> int:
    """Runs a file's `main(tracer, arguments)`, or inline code. Returns the exit status."""
    name = _INLINE if path is None else path
    source = (inline or "") if path is None else Path(path).read_bytes()
    module = sys.modules["flowtrace_script"] = ModuleType("flowtrace_script")
    names = vars(module)
    names |= {"tracer": tracer, "arguments": arguments} if path is None else {"__file__": path}
    try:
        code = compile(source, name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise BadInput(f"{name}:{line}: {cause}; scripts are Python") from None
    try:
        exec(code, names)
        if path is None:
            return 0
        if not callable(names.get("main")):
            raise BadInput("it defines no main(tracer, arguments)")
        status = names["main"](tracer, arguments)
    except BrokenPipeError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == name]
        where = name + "".join(lines[-1:])
        if isinstance(error, TraceError):
            raise type(error)(f"{where}: {error}") from None
        raise TraceError(f"{where}: {type(error).__name__}: {error}") from None
    return status if isinstance(status, int) else 0
