"""`sudo ./run demo`: sets three-platforms.toml up in a lab, and checks all that it prints."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
FILE = str(HERE / "three-platforms.toml")
FLOWLAB = str(Path(sys.executable).with_name("flowlab"))
TRAFFIC = [sys.executable, str(HERE / "traffic.py")]
LAB = f"demo{os.getpid()}"
SERVER = ("198.19.0.2", "fd00:19::2")

ALLOWED = {"tcp/80": "web", "udp/514": "syslog, which the mirror on edge copies"}
FORBIDDEN = {
    "tcp/23": "Telnet, by the firewall on edge",
    "udp/69": "TFTP, by the firewall on core",
    "tcp/5432": "PostgreSQL, by the firewall on dc",
}
FLOWS = ALLOWED | FORBIDDEN

PICTURE = """\
              edge                          core            dc
   client --> [firewall, mirror, queue] ==> [firewall] ==> [firewall] --> server"""

signals: list[int] = []


class Failed(Exception):
    pass


def run(*command: str) -> str:
    """In a session of its own, so that Ctrl-C never stops a step half way."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
    )
    if done.returncode:
        raise Failed(f"{' '.join(command)}\n{done.stderr.strip()}")
    return done.stdout


def on(node: str, *command: str) -> str:
    if signals:
        raise Failed("interrupted")
    return run(FLOWLAB, "exec", LAB, node, *command)


def svcmgrd(*arguments: str) -> Any:
    return json.loads(on("operator", "svcmgrd", "--json", *arguments))


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def try_flows(flows: dict[str, str], *, should_pass: bool) -> None:
    """The server answers on every one of these ports, so only the network can stop a flow."""
    seconds = "10" if should_pass else "0.7"
    echoed = set(on("client", *TRAFFIC, "probe", seconds, ",".join(SERVER), *flows).splitlines())
    expected = {f"{address} {flow}" for address in SERVER for flow in flows if should_pass}
    wrong = ", ".join(sorted(echoed ^ expected))
    require(not wrong, f"{'no answer from' if should_pass else 'not blocked:'} {wrong}")


def show_service() -> None:
    print("2. Before the service")
    try_flows(FLOWS, should_pass=False)
    print("   nothing reaches the server")

    print("3. svcmgrd apply examples/three-platforms.toml")
    reply = svcmgrd("apply", FILE)
    print(f"   set up on all three in {reply['elapsed_ms']:.1f} ms, from request to reply")
    (service,) = svcmgrd("service-list")["services"]
    require(service["state"] == "active", f"the service is {service['state']}")

    print("4. Traffic, over IPv4 and IPv6")
    for verdict, flows in (("passes", ALLOWED), ("blocked", FORBIDDEN)):
        try_flows(flows, should_pass=flows is ALLOWED)
        for flow, what in flows.items():
            print(f"   {flow:9} {verdict:8} {what}")

    print("5. svcmgrd pm-capture office tap tap.pcap")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # tcpdump gives up root
        svcmgrd("pm-capture", "office", "tap", f"{folder}/tap.pcap")
        packets = run("tcpdump", "-ntqr", f"{folder}/tap.pcap").splitlines()
    print("\n".join(f"   {packet}" for packet in packets))
    for address in SERVER:
        require(any(f"> {address}.514:" in each for each in packets), "the capture lacks a packet")
    require(all(".514" in each for each in packets), "the capture has other traffic too")

    print("6. svcmgrd delete examples/three-platforms.toml")
    reply = svcmgrd("delete", FILE)
    try_flows(FLOWS, should_pass=False)
    require(not svcmgrd("service-list")["services"], "the service is still listed")
    print(f"   deleted in {reply['elapsed_ms']:.1f} ms; nothing reaches the server")


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def demo() -> None:
    print(f"1. A lab of three platforms, in network namespaces\n{PICTURE}")
    run(FLOWLAB, "up", FILE, "--name", LAB)
    try:
        nodes = json.loads(run(FLOWLAB, "show", LAB, "--json"))["nodes"].values()
        with subprocess.Popen(
            [FLOWLAB, "exec", LAB, "server", *TRAFFIC, "serve", *FLOWS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as server:
            require(bool(server.stdout and server.stdout.readline()), "the server did not start")
            show_service()
    finally:
        run(FLOWLAB, "down", LAB)
    left = {node["namespace"] for node in nodes} & set(run("ip", "netns", "list").split())
    left |= {f"process {pid}" for node in nodes for pid in node["pids"].values() if is_running(pid)}
    require(not left, f"left behind: {', '.join(sorted(left))}")
    print("7. The lab is gone: none of its namespaces or processes is left")


def main(show: Callable[[], None]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        show()
    except Failed as error:
        print(f"The demo stopped: {error}", file=sys.stderr)
        return 128 + signals[0] if signals else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(demo))
