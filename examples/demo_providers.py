"""`sudo ./run demo providers`: asks a broker for providers.svc, and checks all that it prints."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from demo import FLOWLAB, HERE, LAB, Failed, is_running, on, require, run, signals

REQUEST = [
    line for line in (HERE / "providers.svc").read_text().splitlines() if line[:1] not in ("", "#")
]
CLIENT, SERVER, NAT = "198.18.0.2", "198.19.0.2", "100.127.0.2"
PLATFORMS = {"alpha": ["a1", "a2", "a3"], "beta": ["b1", "b2", "b3"], "gamma": ["c1", "c2", "c3"]}
LOADS = {"a1": 1713572468, "a2": 1246813579, "a3": 987654321, "b2": 531864297, "c1": 246897531}
CAPACITY = 3141592653
SETTINGS = [
    f"broker.capacity={CAPACITY}",
    *(f"{platform}:broker.load={load}" for platform, load in LOADS.items()),
    "beta-broker:svcbrokerd.cycle-price=0.1",
    "beta-broker:svcbrokerd.bandwidth-price=0.0001",
    "svcbrokerd.lost-after=60",
]

PICTURE = """\
              alpha (busy)      beta (cheap)      gamma
   client --> a1  a2  a3 ====== b1  b2  b3 ====== c1  c2  c3 --> server
                   `===================================='"""

SERVE = """
import select, socket, sys
ports = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(2)]
for each, port in zip(ports, (7, 69)):
    each.bind(("", port))
print("listening", flush=True)
while sys.stdin not in (ready := select.select([sys.stdin, *ports], [], [])[0]):
    for each in ready:
        text, sender = each.recvfrom(100)
        each.sendto(text + b" from " + sender[0].encode(), sender)
"""
# The path keeps the order, so once the last is answered, all that pass have been.
PROBE = f"""
import contextlib, socket, sys
client = socket.socket(type=socket.SOCK_DGRAM)
client.settimeout(float(sys.argv[1]))
def hear(text, reply=b""):
    while not reply.startswith(text):
        print((reply := client.recv(100)).decode())
with contextlib.suppress(TimeoutError):
    client.sendto(b"first", ("{SERVER}", 7))
    hear(b"first")
    for text, port in ((b"tftp attack", 69), (b"tftp", 69), (b"attack", 7), (b"last", 7)):
        client.sendto(text, ("{SERVER}", port))
    hear(b"last")
"""


def nodes() -> Any:
    return json.loads(run(FLOWLAB, "show", LAB, "--json"))["nodes"]


def svcmgrd(node: str, *lines: str) -> list[Any]:
    """The replies, whether or not they are good."""
    require(not signals, "interrupted")
    done = subprocess.run(
        [FLOWLAB, "exec", LAB, node, "svcmgrd", "--json", "-k", "-"],
        input="\n".join(lines),
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    require(done.returncode in (0, 1) and bool(done.stdout), done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def succeed(node: str, *lines: str) -> list[Any]:
    replies = svcmgrd(node, *lines)
    require(replies[-1]["ok"], replies[-1]["cause"])
    return replies


def request(method: str, service: str = "shop") -> list[str]:
    return [each.replace("=midas", f"={method}").replace("shop", service) for each in REQUEST]


def answers(seconds: float) -> list[str]:
    return on("client", sys.executable, "-Sc", PROBE, str(seconds)).splitlines()


def holdings(provider: str) -> list[Any] | None:
    """The broker's services and bookings, and each platform's services. None if one is silent."""
    number = list(PLATFORMS).index(provider) + 1
    lists = (f"service-list 10.{number}.0.{at} 50001" for at in "123")
    replies = svcmgrd(f"{provider}-broker", "broker-show", *lists)
    if not replies[-1]["ok"]:
        return None
    booked = [each for each in replies[0]["platforms"] + replies[0]["links"] if each["booked"]]
    return booked + [service for reply in replies for service in reply["services"]]


def is_clear(provider: str) -> bool:
    return holdings(provider) == []


def wait_for(condition: Callable[[], object], otherwise: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        require(time.monotonic() < deadline, otherwise)
        time.sleep(0.3)


def show_service(method: str, host: str) -> None:
    (reply,) = succeed("operator", *request(method))
    parts = reply["plan"]["parts"]
    for part in parts:
        where = " > ".join(each["platform"] for each in part["route"]) or "(not disclosed)"
        print(f"   {part['provider']:6} {where:16} {', '.join(part['pms']) or 'forwards'}")
    print("".join(f"   - {each}\n" for each in reply["plan"]["reasons"][:3]), end="")
    print(f"   set up in {reply['elapsed_ms']:.0f} ms")
    require([each["provider"] for each in parts if "ids" in each["pms"]] == [host], f"not {host}")

    (held,) = succeed(f"{host}-broker", "broker-show")[0]["services"]
    head, service = held["plan"]["parts"][0]["route"][0]["platform"], held["service"]
    *asking, send = request(method)
    succeed("operator", *asking, 'intent-config web ids drop probe "attack"', send)
    heard = answers(5) or answers(20)
    require(heard == [f"first from {NAT}", f"last from {NAT}"], f"the server answered {heard}")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # tcpdump gives up root
        succeed(head, f"pm-capture {service} ids {folder}/ids.pcap")
        caught = run("tcpdump", "-ntqr", f"{folder}/ids.pcap").splitlines()
    is_in_order = len(caught) == 1 and f"IP {CLIENT}." in caught[0] and f"{SERVER}.7:" in caught[0]
    require(is_in_order, f"the IDS caught {caught}")
    print(f'   a changed intent gives the IDS in {host} a rule against "attack". Then:')
    print("   firewall  stops all for port 69, so the IDS never sees the attack there")
    print(f"   IDS       drops the attack on port 7, still from {CLIENT}")
    print(f"   NAT       the server answers the rest, and sees it come from {NAT}")


def show_refusal() -> None:
    (reply,) = svcmgrd("operator", *request("distnse", "second"))
    require(reply["constraint"] == "platform", f"it was not refused by a platform: {reply}")
    print(f"   refused: {reply['cause'][:70]}...")

    def services(provider: str) -> int | None:
        held = holdings(provider)
        return None if held is None else len({each.get("service") for each in held} - {None})

    wait_for(partial(is_clear, "beta"), "beta holds something of it")
    wait_for(lambda: services("alpha") == services("gamma") == 1, "a part of it is left")
    print("   beta and gamma had built their parts, and hold nothing of them")


def show_death() -> None:
    found = nodes()
    head, broker = found["b1"]["pids"]["flowstream"], found["beta-broker"]["pids"]["svcbrokerd"]
    with ThreadPoolExecutor(1) as pool:
        # With its first platform held up, beta stays in the middle of building.
        os.kill(head, signal.SIGSTOP)
        try:
            sending = pool.submit(svcmgrd, "operator", *request("distnse"))
            wait_for(
                lambda: sending.done() or succeed("c3", "service-list")[0]["services"],
                "gamma builds nothing",
            )
            os.kill(broker, signal.SIGKILL)
        finally:
            os.kill(head, signal.SIGCONT)
        (reply,) = sending.result()
    require(not reply["ok"] and "beta" in reply["cause"], f"it did not fail at beta: {reply}")
    print(f"   refused: {reply['cause']}")
    for provider in PLATFORMS:
        wait_for(partial(is_clear, provider), f"{provider} holds something")
    require(not answers(0.5), "the server still answers")
    print("   no broker has a booking, no platform a service, and nothing reaches the server")


def show_all() -> None:
    print("2. The request")
    print("\n".join(f"   {line}" for line in REQUEST))
    require(not answers(0.5), "the server answers without a service")
    print("3. By MIDAS: the least utilised provider on the traffic's path")
    show_service("midas", "gamma")
    print("4. A second request for the same traffic, which alpha refuses at the last step")
    show_refusal()
    succeed("operator", "intent-delete shop acme")
    print("5. By DistNSE: the cheapest bids, on any path")
    show_service("distnse", "beta")
    succeed("operator", "intent-delete shop acme")
    print("6. Again, but beta's broker is killed midway")
    show_death()


@contextlib.contextmanager
def lab(*settings: str) -> Iterator[None]:
    options = (word for each in (*SETTINGS, *settings) for word in ("--set", each))
    run(FLOWLAB, "up", str(HERE / "providers.toml"), "--name", LAB, *options)
    try:
        with subprocess.Popen(
            [FLOWLAB, "exec", LAB, "server", sys.executable, "-Sc", SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as server:
            require(bool(server.stdout and server.stdout.readline()), "the server did not start")
            for provider in PLATFORMS:
                wait_for(partial(have_registered, provider), f"{provider} lacks a platform")
            yield
        last = nodes().values()
    finally:
        run(FLOWLAB, "down", LAB)
    left = {node["namespace"] for node in last} & set(run("ip", "netns", "list").split())
    left |= {f"process {pid}" for node in last for pid in node["pids"].values() if is_running(pid)}
    require(not left, f"left behind: {', '.join(sorted(left))}")


def have_registered(provider: str) -> bool:
    (reply,) = svcmgrd(f"{provider}-broker", "broker-show")
    return [each["name"] for each in reply.get("platforms", ())] == PLATFORMS[provider]


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    print(f"1. A lab of three providers, each under its own authority\n{PICTURE}")
    try:
        with lab():
            show_all()
    except Failed as error:
        print(f"The demo stopped: {error}", file=sys.stderr)
        return 128 + signals[0] if signals else 1
    print("7. The lab is gone: none of its namespaces or processes is left")
    return 0


if __name__ == "__main__":
    sys.exit(main())
