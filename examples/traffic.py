"""Traffic for trying a service in a lab. A flow is written like tcp/80 or udp/514.

traffic.py serve FLOW...                    echoes on these ports until its input ends
traffic.py probe SECONDS ADDRESS,... FLOW...  prints each address and flow that was echoed
traffic.py stream PORT                      sends one client a file, until its input ends
traffic.py download ADDRESS PORT            checks that file. For each line of input it prints the
                                            bytes so far, the longest pause and the present one
"""

import contextlib
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

MESSAGE = b"flowsig"
BLOCK = bytes(range(251)) * 100
KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}


def serve(flows: list[str]) -> None:
    for flow in flows:
        protocol, port = flow.split("/")
        listener = socket.socket(socket.AF_INET6, KINDS[protocol])
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("::", int(port)))
        if protocol == "tcp":
            listener.listen()
        threading.Thread(target=_echo, args=(listener,), daemon=True).start()
    print("listening", flush=True)
    sys.stdin.read()


def _echo(listener: socket.socket) -> None:
    while True:
        with contextlib.suppress(OSError):
            if listener.type == socket.SOCK_DGRAM:
                listener.sendto(*listener.recvfrom(100))
                continue
            with listener.accept()[0] as connection:
                connection.settimeout(1)
                connection.sendall(connection.recv(100))


def is_echoed(address: str, flow: str, seconds: float) -> bool:
    protocol, port = flow.split("/")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, KINDS[protocol]) as client:
        client.settimeout(seconds)
        try:
            client.connect((address, int(port)))
            client.send(MESSAGE)
            return client.recv(100) == MESSAGE
        except OSError:
            return False


def probe(seconds: float, addresses: list[str], flows: list[str]) -> None:
    pairs = [(address, flow) for flow in flows for address in addresses]
    with ThreadPoolExecutor(len(pairs)) as pool:
        echoed = pool.map(lambda pair: is_echoed(pair[0], pair[1], seconds), pairs)
    for pair, passed in zip(pairs, echoed, strict=True):
        if passed:
            print(*pair)


def stream(port: int) -> None:
    listener = socket.create_server(("", port))

    def send() -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            while True:
                connection.sendall(BLOCK)
                time.sleep(0.005)

    threading.Thread(target=send, daemon=True).start()
    print("listening", flush=True)
    sys.stdin.read()


def download(address: str, port: int) -> None:
    file = socket.create_connection((address, port), timeout=10).makefile("rb")
    arrivals = [time.monotonic()]

    def receive() -> None:
        with contextlib.suppress(OSError):
            while file.read(len(BLOCK)) == BLOCK:
                arrivals.append(time.monotonic())

    threading.Thread(target=receive, daemon=True).start()
    print("connected", flush=True)
    told = 0
    for _ in sys.stdin:
        times = [*arrivals[told:], time.monotonic()]
        pauses = [later - earlier for earlier, later in pairwise(times)]
        told += len(times) - 2
        print(told * len(BLOCK), max(pauses), pauses[-1], flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", *flows] if flows:
            serve(flows)
        case ["probe", seconds, addresses, *flows] if flows:
            probe(float(seconds), addresses.split(","), flows)
        case ["stream", port]:
            stream(int(port))
        case ["download", address, port]:
            download(address, int(port))
        case _:
            sys.exit(__doc__)
