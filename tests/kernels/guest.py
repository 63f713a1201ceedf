"""Runs a command under one of Debian's kernels, which `./run test` unpacks into the .venv.

    sudo .venv/bin/python -m tests.kernels.guest 6.12 'python examples/demo.py'

The guest is emulated, has no network, and sees the machine's files. What it writes is lost,
except in the folder that it is given.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

KERNELS = ("6.1", "6.12")
ROOT = Path(__file__).resolve().parents[2]

_BIN = Path(sys.executable).parent
_PATH = f"{_BIN}:/usr/sbin:/usr/bin"
_CACHED_ROOT = "local,path=/,mount_tag=cached,security_model=none,readonly=on,multidevs=remap"
_READ_OFTEN = (str(ROOT), sysconfig.get_path("stdlib"), "/usr/lib/x86_64-linux-gnu")
# One nanosecond passes for each instruction, so a slow emulator makes nothing time out.
_COUNTED_TIME = ("-icount", "shift=0,sleep=on")


def run(kernel, command, folder, seconds=900, counts_time=True, devices=(), options=()):
    """Gives the shell command's exit status, and all that it printed."""
    tree = Path(sys.prefix, "kernels", kernel).resolve()
    images = list(tree.glob("boot/vmlinuz-*"))
    assert images, f"there is no kernel in {tree}; `./run test` puts it there"
    script, output, status = (folder / f"{each}-{kernel}" for each in ("run", "output", "status"))
    script.write_text(
        f"export PATH={shlex.quote(_PATH)} LANG=C.UTF-8\n"
        f"mkdir -p /lib/modules && ln -s {shlex.quote(str(tree))}/lib/modules/* /lib/modules\n"
        # Python starts many times faster where files are cached, and virtme's own root is not.
        "mkdir /run/cached && mount -t 9p -o ro,trans=virtio,cache=loose cached /run/cached\n"
        f"for each in {shlex.join(_READ_OFTEN)}; do mount --bind /run/cached$each $each; done\n"
        f"cd {shlex.quote(str(ROOT))}\n"
        f"bash -c {shlex.quote(command)} </dev/null 2>&1 | cat >{output}\n"
        f"echo ${{PIPESTATUS[0]}} >{status}\n"
    )
    boot = [
        *(_BIN / "virtme-run", "--kimg", images[0], "--mods=auto", "--memory=3G", "--cpus=1"),
        *("--disable-kvm", "--force-9p", "--verbose", "--show-boot-console"),
        *(f"--overlay-rwdir={each}" for each in ("/etc", "/usr", "/tmp")),
        *(f"--rwdir={folder}", "--kopt=mitigations=off", "--kopt=quiet"),
        *("--script-sh", f"bash {script}", "--qemu-opts", "-cpu", "Nehalem"),
        *("-virtfs", _CACHED_ROOT),
        *_COUNTED_TIME * counts_time,
        *options,
        *(word for each in devices for word in ("-device", each)),
    ]
    # `timeout` ends the emulator too, which is virtme's child.
    console = subprocess.run(
        ["timeout", "--kill-after=5", str(seconds), *boot],
        env=os.environ | {"PATH": _PATH},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ).stdout.decode(errors="replace")
    assert status.exists(), f"the guest died, or ran out of time:\n{console[-3000:]}"
    return int(status.read_text()), output.read_text()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        code, printed = run(sys.argv[1], " ".join(sys.argv[2:]), Path(scratch))
    print(printed, end="")
    sys.exit(code)
