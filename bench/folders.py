"""How long a folder of services takes to plan, beside a script that plans each file.

sudo .venv/bin/python -m bench.folders [--services N] [--rounds N]

The services are on three heads, and have a firewall each. Every time is that of the whole command,
with the start of Python and TLS.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from bench.common import describe_machine, show, timed
from tests.end_to_end.estate import Estate, service, write

EACH_FILE = 'for file in s*.toml; do svcmgrd plan "$file" --exit-code || exit; done'


def files(count, rule):
    return {
        f"s{number}": service(
            number,
            f"udp port 69, {rule}, tcp dst port {1000 + number}",
            source=f"src net 10.{100 + number // 256}.{number % 256}.0/24",
        )
        for number in range(count)
    }


def measure(lab, folder, count, rounds):
    def seconds(*command, ending):
        def run():
            printed = lab.exec("operator", *command, cwd=folder, timeout=3600).stdout
            assert ending in printed.splitlines()[-1], printed

        return timed(run)

    def plan(ending):
        return seconds("svcmgrd", "plan", ".", "--prune", ending=ending)

    def apply(ending):
        return seconds("svcmgrd", "apply", ".", "--prune", ending=ending)

    write(folder, **files(count, "tcp port 23"))
    show("plan, all new", f"{plan(f'{count} to set up'):8.2f} s")
    show("apply, all new", f"{apply(f'{count} set up'):8.2f} s")
    times = sorted(plan(f"No changes: {count} services") for _ in range(rounds))
    median = statistics.median(times)
    show("plan, none changed", f"{median:8.2f} s median ({times[0]:.2f} to {times[-1]:.2f})")
    peer = seconds("sh", "-c", EACH_FILE, ending="No changes")
    show("  a script that plans each file", f"{peer:8.2f} s {peer / median:6.0f}x")
    write(folder, s0=files(1, "tcp port 24")["s0"])
    show("plan, one changed", f"{plan('1 to update'):8.2f} s")
    show("apply, one changed", f"{apply('1 updated'):8.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--services", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as top, Estate(write(Path(top, "lab"), range(3))) as lab:
        measure(lab, Path(top, "net"), options.services, options.rounds)


if __name__ == "__main__":
    main()
