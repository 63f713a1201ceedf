"""Steady traffic: 10,000 numbered packets a second each way, and 1,000 that must not arrive.

    with Steady(lab, tcp_port=80) as traffic:
        ...
    traffic.assert_flawless()

Each end is a process that runs this file.
"""

import contextlib
import json
import os
import select
import socket
import struct
import subprocess
import sys
import time
from typing import NamedTuple

RATE = 10_000
FORBIDDEN_EVERY = 10
MAX_RUN = 900
MAX_BURST = 100
QUIET = 1.0
"""Seconds without an arrival after which the packets that are still missing count as lost."""
SO_RCVBUFFORCE, SO_MEMINFO, SK_MEMINFO_DROPS = 33, 55, 8
NUMBER = struct.Struct("!I")


class Way(NamedTuple):
    """What became of the packets of one direction."""

    sent: int
    lost: int
    """On the way: those that the receiver's own socket had no room for are `overflowed`."""
    duplicated: int
    forbidden: int
    overflowed: int
    first_missing: int | None
    last_missing: int | None
    tcp_fault: str


class Steady:
    def __init__(
        self,
        lab,
        *,
        client="198.18.0.2",
        server="198.19.0.2",
        port=7000,
        forbidden_port=69,
        tcp_port=0,
        rate=RATE,
        encrypted_on=(),
    ):
        """Both ends use the same ports. With `tcp_port`, one connection stands throughout.

        wireguard-go's socket holds some 250 packets while it waits for a CPU. What the kernel
        counts as dropped there, on the platforms `encrypted_on`, is no fault of theirs.
        """
        self._lab, self._encrypted_on = lab, encrypted_on
        rest = (port, forbidden_port, tcp_port, rate)
        self._arguments = {"server": (server, client, *rest), "client": (client, server, *rest)}

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._ends, self.unread = [], -self._unread()
        try:
            for node, arguments in self._arguments.items():
                command = [sys.executable, "-IS", __file__, node, *map(str, arguments)]
                self._ends.append(self._lab.call(node, subprocess.Popen, command, **pipes))
            self._ask("bind", "bind")
            self._ask("connect", "connect")
            self._ask("send", "send")
            self._started = time.monotonic()
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self.seconds = time.monotonic() - self._started
                by_server, by_client = self._ask("stop", "stop")
                self.forward, self.back = (Way(*each) for each in self._ask(by_client, by_server))
                self.unread += self._unread()
        finally:
            self._end()

    def assert_flawless(self):
        assert self.forward.lost + self.back.lost <= self.unread, str(self)
        for way in (self.forward, self.back):
            faults = way.duplicated, way.forbidden, way.overflowed, way.tcp_fault
            assert way.sent and faults == (0, 0, 0, ""), str(self)

    def _unread(self):
        command = ("nstat", "-asz", "UdpRcvbufErrors", "Udp6RcvbufErrors")
        shown = (self._lab.exec(node, *command).stdout for node in self._encrypted_on)
        return sum(int(line.split()[1]) for each in shown for line in each.splitlines()[1:])

    def __str__(self):
        return f"in {self.seconds:.1f} s, to the server: {self.forward}; to the client: {self.back}"

    def _ask(self, *words):
        for end, word in zip(self._ends, words, strict=True):
            print(json.dumps(word), file=end.stdin, flush=True)
        lines = [end.stdout.readline() for end in self._ends]
        assert all(lines), "an end of the steady traffic has failed; see its standard error"
        return [json.loads(line) for line in lines]

    def _end(self):
        for end in self._ends:
            end.kill()
            end.communicate()


class _End:
    def __init__(self, own, other, port, forbidden_port, tcp_port, rate):
        self.family = socket.AF_INET6 if ":" in own else socket.AF_INET
        self.own, self.other, self.tcp_port, self.rate = own, other, tcp_port, rate
        self.allowed, self.forbidden = self._bind(port), self._bind(forbidden_port)
        self.port, self.forbidden_port = port, forbidden_port
        self.seen = bytearray(rate * MAX_RUN)
        self.sent = self.arrived = self.duplicated = self.trespassed = 0
        self.stream, self.tcp_fault, self.tcp_sent, self.tcp_arrived = None, "", 0, 0

    def _bind(self, port):
        made = socket.socket(self.family, socket.SOCK_DGRAM)
        made.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)
        made.setblocking(False)
        made.bind((self.own, port))
        return made

    def send_until_told(self):
        started, told = time.monotonic(), False
        while not told and self.sent < len(self.seen) - MAX_BURST:
            behind = int((time.monotonic() - started) * self.rate) - self.sent
            for _ in range(min(behind, MAX_BURST)):
                self._send_next()
            self.receive()
            told = select.select([sys.stdin], [], [], 0.002 * (behind <= MAX_BURST))[0]

    def _send_next(self):
        number = self.sent
        self.sent += 1
        try:
            self.allowed.sendto(NUMBER.pack(number), (self.other, self.port))
            if number % FORBIDDEN_EVERY == 0:
                self.forbidden.sendto(b"forbidden", (self.other, self.forbidden_port))
        except BlockingIOError:
            pass  # all wait for a next hop that does not answer; this one counts as lost
        if self.stream and number % 100 == 0:
            self.tcp_sent += self._on_stream(self.stream.send, b"x") or 0

    def _on_stream(self, operation, argument):
        try:
            return operation(argument)
        except BlockingIOError:
            return None
        except OSError as error:
            self.tcp_fault = self.tcp_fault or error.strerror
            return None

    def receive(self):
        for data in _waiting(self.allowed):
            (number,) = NUMBER.unpack(data)
            self.duplicated += self.seen[number]
            self.arrived += not self.seen[number]
            self.seen[number] = 1
        self.trespassed += sum(1 for _ in _waiting(self.forbidden))
        if self.stream:
            self.tcp_arrived += len(self._on_stream(self.stream.recv, 65536) or b"")

    def report(self, sent, tcp_sent):
        watched = [self.allowed, self.forbidden, *filter(None, [self.stream])]
        for _ in range(10_000):
            self.receive()
            is_whole = (self.arrived, self.tcp_arrived) == (sent, tcp_sent)
            if not select.select(watched, [], [], 0.05 if is_whole else QUIET)[0]:
                break
        if self.tcp_arrived != tcp_sent:
            self.tcp_fault = self.tcp_fault or f"{self.tcp_arrived} of {tcp_sent} bytes arrived"
        overflowed = _drops(self.allowed)
        missing = (self.seen.find(0, 0, sent), self.seen.rfind(0, 0, sent))
        return Way(
            sent,
            sent - self.arrived - overflowed,
            self.duplicated,
            self.trespassed + _drops(self.forbidden),
            overflowed,
            *(None if each < 0 else each for each in missing),
            self.tcp_fault,
        )


def _waiting(receiver):
    try:
        while True:
            yield receiver.recv(64)
    except BlockingIOError:
        return


def _drops(receiver):
    figures = receiver.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, 64)
    return memoryview(figures).cast("I")[SK_MEMINFO_DROPS]


def _main(node, own, other, *numbers):
    def hear():
        return json.loads(sys.stdin.readline())

    def say(answer=None):
        print(json.dumps(answer), flush=True)

    with contextlib.suppress(PermissionError):
        os.nice(-5)  # keeps the rate up on a busy machine, and starves no other test
    socket.setdefaulttimeout(10)
    hear()
    end = _End(own, other, *map(int, numbers))
    if end.tcp_port and node == "server":
        listener = socket.create_server((own, end.tcp_port), family=end.family)
    say()
    hear()
    if end.tcp_port:
        if node == "server":
            end.stream = listener.accept()[0]
        else:
            end.stream = socket.create_connection((other, end.tcp_port), source_address=(own, 0))
        end.stream.setblocking(False)
        end.stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    say()
    hear()
    say()
    end.send_until_told()
    hear()
    say((end.sent, end.tcp_sent))
    say(end.report(*hear()))
    sys.stdin.read()  # the other end may still be reading the connection


if __name__ == "__main__":
    _main(*sys.argv[1:])
