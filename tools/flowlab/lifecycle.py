"""Builds, reboots and removes labs."""

import fcntl
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from flowlab import bgp, kernel, network, programs, record
from flowlab.record import BadInput, Lab, LabError, LabNode
from flowsig.runtime import settings

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
DISKS = Path("/var/tmp")


@contextmanager
def _interrupts(how: int) -> Iterator[None]:
    before = signal.pthread_sigmask(how, INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _locked(name: str) -> Iterator[None]:
    """Holds a lab's lock, so that only one up, reboot or down runs at a time."""
    descriptor = os.open(record.home_of(name), os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def new_disk(name: str) -> str:
    return str(DISKS / f"flowlab-{name}-{os.urandom(6).hex()}")


def up(lab: Lab, configure: Callable[[], None]) -> None:
    """Builds a lab and starts its daemons.

    After a failure or an interrupt, it removes all again.
    """
    os.umask(0o022)  # daemons that give root up must still reach their folders
    with _interrupts(signal.SIG_BLOCK):
        _claim(lab)
        with _locked(lab.name):
            try:
                lab.save()
                with _interrupts(signal.SIG_UNBLOCK):
                    Path(lab.disk).mkdir(parents=True)
                    configure()
                    network.build_switch(lab)
                    _boot(lab, lab.nodes, {})
            except BaseException:
                _remove(lab)
                raise


def _claim(lab: Lab) -> None:
    home = record.home_of(lab.name)
    for namespace in lab.namespaces:
        if (kernel.NAMESPACES / namespace).exists() and not home.exists():
            raise LabError(f"a namespace {namespace} exists already; choose another --name")
    for _ in range(5):
        try:
            home.mkdir(parents=True)
        except FileNotFoundError:  # the last other lab has just gone, with the folder of all labs
            continue
        except FileExistsError:
            raise BadInput(
                f"there is a lab {lab.name} already; `flowlab down {lab.name}` removes it"
            ) from None
        return
    raise LabError(f"cannot make {home}")


def reboot(name: str, node_names: Sequence[str]) -> None:
    """Reboots the named nodes, or every platform if none is named."""
    os.umask(0o022)
    lab = record.load(name)
    platforms = [each for each, node in lab.nodes.items() if node.is_platform]
    nodes = {each: lab.node(each) for each in node_names or platforms}
    for each, node in nodes.items():
        if node.lives_with:
            raise BadInput(f"{each} has no host of its own; reboot the platform")
    namespaces = [lab.namespace(node) for node in nodes.values()]
    with _locked(name):
        sysctls = {each: network.forwarding_of(each) for each in namespaces}
        # Processes go before links, so that neighbours see their connections close: a real
        # reboot takes long enough for those to time out, and this one does not.
        kernel.end_processes(namespaces)
        network.unplug(lab, list(nodes.values()))
        for node in nodes.values():
            _remove_folder(lab.memory(node))
        kernel.delete_namespaces(namespaces)
        _boot(lab, nodes, sysctls)


def _boot(lab: Lab, nodes: dict[str, LabNode], sysctls: dict[str, dict[str, int]]) -> None:
    """Builds and starts nodes. `sysctls` has the values to restore, by namespace."""
    hosts = [node for node in nodes.values() if not node.lives_with]
    network.build_nodes(lab, hosts)
    for namespace, values in sysctls.items():
        with kernel.inside(namespace):
            kernel.set_sysctls(values)
    platforms = {name: node for name, node in nodes.items() if node.is_platform}
    programs.protect(lab, platforms)
    network.plug(lab, hosts)
    for node in platforms.values():
        configured = settings.read(lab.folder(node) / "sigmgr.conf")
        network.prepare_for_xdp(lab, node, configured.flowstream.xdp_nics)
        kernel.mount_bpffs(lab.memory(node) / "bpf")
    if lab.daemons:
        bgp.start(lab, nodes)
        brokers = {name: node for name, node in nodes.items() if node.is_broker}
        programs.start_etcd(lab, brokers)
        # Platforms then find their brokers at the first try.
        programs.start_daemons(lab, brokers, programs.BROKER)
        programs.start_daemons(lab, platforms, programs.SUPERVISOR)


def down(name: str) -> bool:
    """Removes a lab. Returns whether there was one."""
    home = record.home_of(name)
    if not home.exists():
        return False
    with _locked(name), _interrupts(signal.SIG_BLOCK):
        if (home / "lab.json").exists():
            _remove(record.load(name))
        else:
            _remove_folder(home)
    return True


def _remove(lab: Lab) -> None:
    kernel.end_processes(lab.namespaces)
    kernel.delete_namespaces(lab.namespaces)
    _remove_folder(Path(lab.disk))
    _remove_folder(record.home_of(lab.name))  # last: while it stands, `down` can be tried again
    with suppress(OSError):
        record.LABS.rmdir()


def _remove_folder(folder: Path) -> None:
    # Removing a mount point also frees its copies in the mount namespaces of running commands.
    kernel.unmount_below(folder)
    if folder.exists():
        shutil.rmtree(folder)
