"""Runs the other programs that a platform needs."""

import os
import subprocess
from collections.abc import Sequence

from flowsig.pipeline.errors import Refusal

_SECONDS = 3.0
_PACKAGES = {"wg": "wireguard-tools"}
_UNIT_PROPERTIES = (
    "Type=forking",
    "NoNewPrivileges=yes",
    "ProtectSystem=strict",
    "ProtectHome=yes",
)


def start_daemon(command: Sequence[str], description: str, properties: Sequence[str]) -> None:
    """Starts a program that forks, so that it outlives sigmgr.

    systemd ends all of a unit, so there it gets a unit of its own, with these properties.
    """
    if "INVOCATION_ID" in os.environ and os.path.isdir("/run/systemd/system"):
        namespace = f"NetworkNamespacePath=/proc/{os.getpid()}/ns/net"
        given = (f"--property={each}" for each in (*_UNIT_PROPERTIES, *properties, namespace))
        options = ("--quiet", "--collect", f"--description={description}")
        command = ["systemd-run", *options, *given, *command]
    run(*command)


def run(*command: str, given: str = "") -> str:
    """Returns what the command prints, or raises Refusal with its last words."""
    try:
        done = subprocess.run(
            command,
            input=given,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            start_new_session=True,
            # With LOG_LEVEL, wireguard-go would keep our pipes open.
            env={name: each for name, each in os.environ.items() if name in ("PATH", "LANG")},
        )
    except FileNotFoundError:
        package = _PACKAGES.get(command[0], command[0])
        raise Refusal(f"there is no `{command[0]}`; install {package}") from None
    except subprocess.TimeoutExpired:
        raise Refusal(f"`{command[0]}` did not end within {_SECONDS:g} s") from None
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        raise Refusal(f"`{command[0]}` failed: {said or done.returncode}")
    return done.stdout
