"""How fast services are set up and carry traffic, beside the same done with ip, nft and OVN.

sudo .venv/bin/python -m bench.signalling [PART...]
"""

import argparse
from pathlib import Path

from bench import common, scale, setup_time, throughput

PARTS = {
    "setup": setup_time.measure,
    "throughput": throughput.measure,
    "packets": throughput.packets,
    "scale": scale.many_services,
    "rate": scale.setup_rate,
    "route": scale.long_route,
    "start": scale.start_of_svcmgrd,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--file", type=Path, default=common.EXAMPLE, help="has one FPR")
    parser.add_argument("--rounds", type=int, default=100, help="of each kind of set-up")
    parser.add_argument("--seconds", type=int, default=3, help="of each throughput run")
    parser.add_argument("--services", type=int, default=10_000)
    common.add_earlier(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    common.describe_machine()
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
