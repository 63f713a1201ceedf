"""The Service Manager's languages: command files and service files in, FPRs and requests out.

It sends nothing. Start at `interpreter`, which looks each line up in `table` and runs its handler
from `commands` against the `datamodel`. A handler returns one of the `steps` for the caller to
carry out. `service_file` reads TOML, `export` writes it, and `offline` and `definitions` serve
programs that only read files.
"""

from flowsig.lang.definitions import dumps, load, loads
from flowsig.lang.errors import CommandError
from flowsig.lang.interpreter import Interpreter
from flowsig.lang.offline import Survey, survey

__all__ = ["CommandError", "Interpreter", "Survey", "dumps", "load", "loads", "survey"]
