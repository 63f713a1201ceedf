"""The "real hosts" are a lab without daemons, each node with an /etc, /run and /var of its own."""

import shlex
import subprocess

from tests.docs.console import Console, script, typed_in
from tests.lab import Lab, flowlab

NODES = {"laptop": "operator", "client": "client", "edge": "edge", "core": "core", "dc": "dc"}
ADDRESSES = {"192.0.2.11": "edge", "192.0.2.12": "core", "192.0.2.13": "dc"}
BOOT = """set -e
mkdir "$1" && mount -t tmpfs host "$1" && mkdir "$1/upper" "$1/work"
mount -t overlay etc -o "lowerdir=/etc,upperdir=$1/upper,workdir=$1/work" /etc
for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 host $folder; done
mount -t sysfs host /sys && mount -t bpf host /sys/fs/bpf
echo ready && exec sleep 600
"""


def boot(lab, host, folder):
    """The lab ends the process, and with it the mounts."""
    command = ["unshare", "--mount", "bash", "-c", BOOT, "boot", folder / host]
    process = lab.call(NODES[host], subprocess.Popen, command, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n"
    return process


def test_the_tutorial(tmp_path):
    console, typed = Console(tmp_path), typed_in("docs/tutorial.md")
    for role in ("AUTHOR", "COMMITTER"):
        console.environment |= {
            f"GIT_{role}_NAME": "operator",
            f"GIT_{role}_EMAIL": "o@example.org",
        }
    try:
        for each in (each for each in typed if not each.host):
            console.type(each)
    finally:
        flowlab("down", "rehearsal", check=False)
    with Lab(tmp_path / "office.toml", "--no-daemons") as lab:
        hosts = {host: boot(lab, host, tmp_path) for host in NODES}
        for host, process in hosts.items():
            console.prefixes[host] = ["nsenter", f"-t{process.pid}", "-m", "-n", f"--wd={tmp_path}"]
        cases = "".join(
            f'root@{address}) shift; exec {shlex.join(console.prefixes[host])} sh -c "$*";;\n'
            for address, host in ADDRESSES.items()
        )
        script(console.stand_ins / "ssh", f"case $1 in\n{cases}esac; exit 255")
        for each in (each for each in typed if each.host):
            console.type(each)
    for process in hosts.values():
        process.communicate(timeout=30)
