#!/usr/bin/env python3
"""The platform plugin for flowstream: one JSON request on standard input, one reply on output."""

import argparse
import contextlib
import sys
from pathlib import Path

from flowsig.nslp import platform_api as api
from flowsig.runtime import cli, ipc, settings
from flowsig.runtime.errors import StartError

TIMEOUT_SECONDS = 30
_EXAMPLE = """example:
  echo '{"op": "list"}' | flowstream_exec.py

exit status: 0 if flowstream answered, even with a refusal"""


def ask(path: Path, request: bytes, timeout: float = TIMEOUT_SECONDS) -> bytes:
    try:
        with contextlib.closing(ipc.BlockingClient(path)) as client:
            client.send(request, timeout)
            return client.receive(timeout)
    except TimeoutError:
        raise StartError(f"flowstream at {path} did not answer in {timeout:g} s") from None
    except OSError as error:
        raise StartError(f"cannot reach flowstream at {path}: {error.strerror}") from None


def parser() -> argparse.ArgumentParser:
    description = (
        "The platform plugin for flowstream.\n"
        "It reads one JSON request from standard input, and prints one reply."
    )
    result = cli.parser("flowstream_exec.py", description, _EXAMPLE)
    result.add_argument(
        "-c", "--config", metavar="FILE", help="default: $SIGMGR_CONF or /etc/sigmgr.conf"
    )
    return result


@cli.entry
def main() -> int:
    options = parser().parse_args()
    status = 0
    try:
        path = settings.for_platform(options.config).platform_socket
        reply = ask(path, sys.stdin.buffer.read())
    except (StartError, OSError) as error:
        print(f"flowstream_exec.py: {error}", file=sys.stderr)
        reply, status = api.encode(api.Reply(False, cause=str(error))), 1
    sys.stdout.buffer.write(reply + b"\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
