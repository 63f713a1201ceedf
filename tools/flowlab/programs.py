"""Runs programs on nodes: the daemons, and whatever the user asks for."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from flowlab import kernel
from flowlab.record import BadInput, Lab, LabError, LabNode
from flowsig.runtime import settings
from flowsig.runtime.errors import StartError

DAEMONS = ("signald", "transportd", "flowstream")
SUPERVISOR, BROKER, ETCD = "sigmgr", "svcbrokerd", "etcd"
_START_TIME = 60
_START_TIME_PER_PLATFORM = 5


class NoSuchCommand(LabError):
    status = 127


def _environment(lab: Lab, node: LabNode, script: Path) -> dict[str, str]:
    path = os.environ.get("PATH", os.defpath)
    for folder in (script.parent, script.resolve().parent):
        if (folder / SUPERVISOR).exists():
            path = f"{folder}:{path}"
            break
    # The lab's processes are no part of the systemd unit, if any, that runs flowlab.
    inherited = {name: value for name, value in os.environ.items() if name != "INVOCATION_ID"}
    return inherited | {
        "PATH": path,
        "SIGMGR_CONF": str(lab.folder(node) / "sigmgr.conf"),
        "SVCMGRD_CONF": str(lab.folder(node) / "svcmgrd.conf"),
        "SVCBROKERD_CONF": str(lab.folder(node) / "svcbrokerd.conf"),
    }


def on_node(
    lab: Lab, node: LabNode, command: Sequence[str], flowlab: str = sys.argv[0]
) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments and environment that run a command on a node.

    Flowsig's commands are taken from the folder of `flowlab`.
    """
    environment = _environment(lab, node, Path(flowlab).absolute())
    if shutil.which(command[0], path=environment["PATH"]) is None:
        raise NoSuchCommand(f"{command[0]!r} is not a command")
    return ["ip", "netns", "exec", lab.namespace(node), *command], environment


def exec_on_node(lab: Lab, node: LabNode, command: Sequence[str], tenant: str | None) -> NoReturn:
    """Replaces this process by the command, which so gets its input, signals and exit status."""
    arguments, environment = on_node(lab, node, command)
    if tenant is not None:
        file = lab.tenant_folder(tenant) / "svcmgrd.conf"
        if not file.exists():
            raise BadInput(
                f"lab {lab.name} has no tenant {tenant!r}; "
                "`flowlab up --set 'tenant NAME.KEY=VALUE'` makes one"
            )
        environment["SVCMGRD_CONF"] = str(file)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(arguments[0], arguments, environment)


def protect(lab: Lab, platforms: dict[str, LabNode]) -> None:
    """Does on each platform what flowsig-protect.service does at a host's boot."""
    wanted = {}
    for name, node in platforms.items():
        try:
            configured = settings.read(lab.folder(node) / "sigmgr.conf")
        except StartError as error:
            raise LabError(f"{name} did not start: {error}") from None
        if configured.flowstream.protect or any(configured.sigmgr.state_dir.glob("*")):
            wanted[name] = node
    start_daemons(lab, wanted, "flowstream", "--protect")


def daemons_of(node: LabNode) -> tuple[str, ...]:
    if node.is_broker:
        return (BROKER, ETCD) if node.etcd else (BROKER,)
    return DAEMONS if node.is_platform else ()


def start_etcd(lab: Lab, brokers: dict[str, LabNode]) -> None:
    """Starts the etcd members without waiting, as one answers only once most others run."""
    for node in brokers.values():
        if node.etcd:
            folder = lab.folder(node)
            command = [ETCD, f"--data-dir={folder / 'etcd'}", "--log-level=warn", *node.etcd]
            arguments, environment = on_node(lab, node, command)
            (folder / "log").mkdir(exist_ok=True)
            with open(folder / "log/etcd.log", "ab") as log:
                process = subprocess.Popen(
                    arguments,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            (folder / "etcd.pid").write_text(str(process.pid))


def start_daemons(lab: Lab, platforms: dict[str, LabNode], program: str, *words: str) -> None:
    """Runs a program on all nodes at once. Raises LabError with the output of each that failed."""
    seconds = _START_TIME + _START_TIME_PER_PLATFORM * len(platforms)
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        starting = []
        for name, node in platforms.items():
            arguments, environment = on_node(lab, node, [program, *(words or ["start"])])
            # A file, not a pipe: the daemons may inherit it, and would keep a pipe open.
            output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            starting.append((name, process, output))
        failures = []
        for name, process, output in starting:
            try:
                if process.wait(deadline - time.monotonic()):
                    output.seek(0)
                    failures.append(f"{name} did not start: {output.read().strip()}")
            except subprocess.TimeoutExpired:
                failures.append(f"{name} did not start within {seconds} s")
    if failures:
        raise LabError("\n".join(failures))


def running(lab: Lab, node: LabNode) -> dict[str, int]:
    """Returns the process ids of a node's living daemons and their supervisor, by name."""
    noted: dict[str, int] = {}
    with suppress(OSError, ValueError):
        noted |= json.loads((lab.memory(node) / "run" / "pids.json").read_bytes())
    with suppress(OSError, ValueError):
        noted[ETCD] = int((lab.folder(node) / "etcd.pid").read_text())
    namespace = lab.namespace(node)
    return {name: pid for name, pid in noted.items() if pid and kernel.runs_in(pid, namespace)}
