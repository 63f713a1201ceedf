"""Starts and stops a supervisor with its daemons, and says whether they run."""

import argparse
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable

from flowsig.runtime import cli, logs, privileges
from flowsig.runtime.errors import StartError
from flowsig.runtime.process import pidfile
from flowsig.runtime.process.supervisor import READY, STOP_SECONDS, DaemonGroup, Supervisor
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings
from flowsig.runtime.terminal import complain, say

NOT_RUNNING = 3


def run(group: DaemonGroup, settings: Settings) -> int:
    """Supervises the daemons in the foreground, as under systemd."""
    if not _prepare(settings):
        raise StartError(f"{group.name} is running already")
    manager = os.environ.pop("NOTIFY_SOCKET", "")

    def when_ready() -> None:
        say(f"{group.name} is ready")
        if manager:
            _notify(manager, b"READY=1")

    Supervisor(group, settings).run(when_ready)
    return 0


def _notify(address: str, state: bytes) -> None:
    """Tells systemd of a state, as sd_notify(3) does. An @ stands for the abstract namespace."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.sendto(state, f"\0{address[1:]}" if address.startswith("@") else address)


def start(group: DaemonGroup, settings: Settings) -> int:
    """Starts the supervisor in the background, and returns when the daemons are ready."""
    if not _prepare(settings):
        say(f"{group.name} is running already")
        return 0
    ours, theirs = os.pipe()
    sys.stdout.flush()
    if os.fork() == 0:
        os.close(ours)
        _detach_and_supervise(group, settings, theirs)
    os.close(theirs)
    with os.fdopen(ours) as pipe:
        word = pipe.read()
    if word != READY:
        os.wait()
        raise StartError(word or f"the supervisor ended; see {settings.sigmgr.log}")
    say(f"{group.name} is ready")
    return 0


def _prepare(settings: Settings) -> bool:
    """Finds common mistakes and takes the lock. Returns False if the daemons run already."""
    credentials = tls.Credentials.of(settings, platform=True)
    if credentials is not None and (problem := credentials.validation_error()):
        print(f"{os.path.basename(sys.argv[0])}: warning: {problem}", file=sys.stderr)
    privileges.ids_of(settings.sigmgr.user)
    if pidfile.take_lock(settings.sigmgr.run_dir) is None:
        return False
    logs.start(settings.sigmgr.log, settings.sigmgr.log_level)
    return True


def _detach_and_supervise(group: DaemonGroup, settings: Settings, pipe: int) -> None:
    def tell(word: str) -> None:
        with os.fdopen(pipe, "w") as file:
            file.write(word)

    status = 1
    try:
        os.setsid()
        os.chdir("/")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        is_writable = os.access(settings.sigmgr.log, os.W_OK)
        output = os.open(
            settings.sigmgr.log if is_writable else os.devnull, os.O_WRONLY | os.O_APPEND
        )
        os.dup2(output, 1)
        os.dup2(output, 2)
        Supervisor(group, settings).run(lambda: tell(READY))
        status = 0
    except StartError as error:
        tell(str(error))
    except BaseException:
        logging.exception("the supervisor failed")
    finally:
        os._exit(status)


def stop(group: DaemonGroup, settings: Settings) -> int:
    """Ends the supervisor, and then any daemon that has outlived it."""
    run_dir = settings.sigmgr.run_dir
    pids = pidfile.living(run_dir)
    if group.supervisor in pids:
        pidfile.end(pids[group.supervisor], 4 * STOP_SECONDS)
    for pid in pidfile.living(run_dir).values():
        pidfile.end(pid, STOP_SECONDS)
    pidfile.clear(run_dir)
    say(f"{group.name} {'has stopped' if pids else 'was not running'}")
    return 0


def restart(group: DaemonGroup, settings: Settings) -> int:
    # A mistake must show while the old daemons still run.
    tls.Credentials.of(settings, platform=True)
    stop(group, settings)
    return start(group, settings)


def reload(group: DaemonGroup, settings: Settings) -> int:
    """Has the supervisor and its daemons read the configuration again."""
    tls.Credentials.of(settings, platform=True)
    pid = pidfile.living(settings.sigmgr.run_dir).get(group.supervisor)
    if pid is None:
        raise StartError(f"{group.name} is not running")
    os.kill(pid, signal.SIGHUP)
    command = "svcbrokerd" if settings.is_broker else "sigmgr"
    say(f"tenants, limits and logs are read again; other keys need `{command} restart`")
    return 0


def status(group: DaemonGroup, settings: Settings, *, as_json: bool) -> int:
    """Prints which daemons run. Returns 0 if all do."""
    pids = pidfile.living(settings.sigmgr.run_dir)
    names = [group.supervisor, *group.modules]
    is_running = all(name in pids for name in names)
    if as_json:
        whose = {"platform": settings.platform_id}
        if settings.is_broker:
            whose = {"provider": settings.svcbrokerd.provider}
        print(json.dumps({**whose, "running": is_running, "pids": pids}))
    else:
        for name in names:
            print(f"{name:<11}", f"running, pid {pids[name]}" if name in pids else "not running")
    return 0 if is_running else NOT_RUNNING


def command_line(
    name: str, description: str, examples: str
) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """Returns the program's parser, and a parent parser that gives each subcommand `-c` too."""
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help=f"default: ${name.upper()}_CONF or /etc/{name}.conf",
    )
    return cli.parser(name, description, examples, parents=[common]), common


def carry_out(
    name: str, options: argparse.Namespace, run: Callable[[argparse.Namespace], int]
) -> int:
    """Runs a subcommand, and turns its errors into a message and exit status 1."""
    try:
        return run(options)
    except StartError as error:
        complain(*f"{name}: {error}".split("\n"))
    except BrokenPipeError:
        raise
    except OSError as error:
        complain(f"{name}: {error.filename or options.command}: {error.strerror or error}")
    return 1
