"""The commands of the Service Manager, one module for each topic.

A command is a function under a `Group` decorator, whose usage line is its grammar. Importing a
module enters its commands in `flowsig.lang.table`. Start at `services`. The commands for service
files are in `flowsig.lang.service_file.commands`.
"""

# The order of these imports is the order of the help.
from flowsig.lang.commands import parts, routes, checks, running_pms, services  # noqa: F401, I001
from flowsig.lang.commands import history, sets, watching, keys  # noqa: F401
from flowsig.lang.commands import intents, netpaas, session  # noqa: F401
