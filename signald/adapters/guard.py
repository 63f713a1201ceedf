"""Prints the guard request for all stored services, from a copy of the store.

`flowstream --protect` runs this module early in the boot, before signald is there to be asked.
"""

import sqlite3
import sys
import tempfile
from pathlib import Path

from flowsig.nslp import platform_api as api
from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from signald.adapters import store
from signald.protocol.shares.guard import request_for


def main() -> int:
    try:
        platform = settings.for_platform(sys.argv[1])
        stored = store.Store(platform.sigmgr.state_dir, platform.platform_id)
        contents = stored.read_copy(Path(tempfile.gettempdir()))
    except (StartError, OSError, sqlite3.Error) as error:
        print(f"cannot read the store: {error}", file=sys.stderr)
        return 1
    sys.stdout.buffer.write(
        api.encode(request_for((*contents.records, *contents.doubtful), platform.platform_id))
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
