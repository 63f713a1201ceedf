"""`sudo ./run demo failover`: one download goes on while each host of a chain dies in turn."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import demo
from demo import FLOWLAB, HERE, LAB, SERVER, TRAFFIC, require, run, svcmgrd

FILE = str(HERE / "redundant-ends.toml")
HOSTS = ("edge", "edge2", "core", "core2", "dc", "dc2")
DEAD_SECONDS, RECOVERY_SECONDS = 1.5, 3.0

PICTURE = """\
              edge  ==>  core  [stateful firewall]  ==>  dc  [NAT]
   client -->        X                               X             --> server
              edge2 ==>  core2 [stateful firewall]  ==>  dc2 [NAT]"""


@contextmanager
def running(node: str, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        [FLOWLAB, "exec", LAB, node, *TRAFFIC, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        require(bool(process.stdout and process.stdout.readline()), f"the {node} did not start")
        yield process


def progress(download: "subprocess.Popen[str]", seconds: float) -> str:
    """Waits, and says what has arrived since the last call."""
    assert download.stdin and download.stdout
    time.sleep(seconds)
    require(not demo.signals, "interrupted")
    print(file=download.stdin, flush=True)
    total, longest, current = map(float, download.stdout.readline().split())
    require(current < seconds / 2, "the download has stopped")
    return f"{total / 1e6:5.1f} MB so far; the longest pause was {longest * 1000:3.0f} ms"


def show_failovers() -> None:
    print("2. svcmgrd apply examples/redundant-ends.toml")
    svcmgrd("apply", FILE)
    with running("server", "stream", "80"), running("client", "download", SERVER[0], "80") as got:
        print("3. One TCP connection, while all cables of each host are cut in turn")
        print(f"   {'all are up':14} {progress(got, RECOVERY_SECONDS)}")
        for host in HOSTS:
            run(FLOWLAB, "cut", LAB, host)
            print(f"   {host + ' is dead':14} {progress(got, DEAD_SECONDS)}")
            run(FLOWLAB, "mend", LAB, host)
            print(f"   {host + ' is back':14} {progress(got, RECOVERY_SECONDS)}")
    print("   every byte was the right one; a pause includes TCP's wait before it sends again")


def failover() -> None:
    print(f"1. A lab of three stages with two replicas each, in network namespaces\n{PICTURE}")
    run(FLOWLAB, "up", FILE, "--name", LAB)
    try:
        show_failovers()
    finally:
        run(FLOWLAB, "down", LAB)
    print("4. The lab is gone")


if __name__ == "__main__":
    sys.exit(demo.main(failover))
