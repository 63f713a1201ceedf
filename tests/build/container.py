"""Boots systemd as the first process of namespaces of its own, on an overlay of the machine's root.

It knows only Debian's targets and the units that it is given, so no service of the machine starts.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.flowstream.rig import wait_until

UNITS = "etc/test-units"
_ENV = {"PATH": "/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}
_LOGGING = "[Service]\nStandardOutput=append:/units.log\nStandardError=inherit\n"
_BOOT = f"""
mount -t overlay -o lowerdir=/,upperdir=$PWD/files,workdir=$PWD/work overlay root
cd root
mount -t proc proc proc
# systemd would raise limits that hold for the whole machine.
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t bpf -o mode=700 bpf sys/fs/bpf
for each in dev run tmp; do mount -t tmpfs -o mode=755 tmpfs $each; done
cp -a --parents /dev/{{null,zero,full,random,urandom,tty,net/tun}} .
mkdir dev/pts dev/shm
mount -t devpts -o newinstance devpts dev/pts
ln -s pts/ptmx dev/ptmx
pivot_root . mnt
umount --lazy /mnt
export container=test SYSTEMD_UNIT_PATH=/{UNITS} SYSTEMD_GENERATOR_PATH=/none
exec setpriv --bounding-set=-sys_time,-sys_module,-sys_boot,-sys_rawio \\
    /lib/systemd/systemd --unit=multi-user.target
"""


class Container:
    def __init__(self, folder):
        """What is written to the root is kept in `files`, also through a reboot."""
        self.folder, self.files = folder, folder / "files"
        self.units = self.files / UNITS
        for each in (folder / "root", folder / "work", self.units / "service.d"):
            each.mkdir(parents=True)
        for target in Path("/lib/systemd/system").glob("*.target"):
            shutil.copy(target, self.units, follow_symlinks=False)
        (self.units / "service.d/log.conf").write_text(_LOGGING)

    def enable(self, unit, target):
        wanted = self.units / f"{target}.wants"
        wanted.mkdir(exist_ok=True)
        (wanted / unit).symlink_to(f"../{unit}")

    @contextlib.contextmanager
    def booted(self, node):
        """In that node's network. It ends as if by a power cut."""
        apart = "unshare --mount --pid --uts --ipc --cgroup --kill-child bash -ec"
        with _cgroup() as group:
            script = f'echo $$ >{group}/cgroup.procs && exec {apart} "$0"'
            with node.inside():
                parent = subprocess.Popen(["sh", "-c", script, _BOOT], cwd=self.folder, env=_ENV)
            children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children")
            wait_until(children.read_text)
            self._pid = int(children.read_text())
            try:
                wait_until(Path(f"/proc/{self._pid}/root/run/systemd/private").exists, 30)
                yield
            finally:
                os.kill(self._pid, signal.SIGKILL)
                parent.wait()

    def run(self, command, check=True):
        entering = ["nsenter", "--all", f"--target={self._pid}", "sh", "-ec", command]
        done = subprocess.run(entering, env=_ENV, capture_output=True, text=True, timeout=200)
        assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}{self.log()}"
        return done.stdout

    def state(self, unit):
        return self.run(f"systemctl is-active {unit}", check=False).strip()

    def log(self):
        return "".join(each.read_text() for each in self.files.glob("units.log"))


@contextlib.contextmanager
def _cgroup():
    """A new one below this process's own, for systemd to manage."""
    mounts = subprocess.check_output(["findmnt", "-nt", "cgroup2", "-o", "TARGET"], text=True)
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    group = Path(mounts.split()[0], own, f"flowsig-test-{os.getpid()}")
    group.mkdir()
    try:
        yield group
    finally:
        for each, _, _ in os.walk(group, topdown=False):
            os.rmdir(each)
