"""The tracker gives each segment the verdict, state and time-out that Linux's conntrack gives."""

import contextlib
import ctypes
import fcntl
import os
import re
import struct
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from flowsig.middleboxes import catalogue
from flowsig.pm.conntrack import records
from flowsig.pm.standalone.runner import Standalone
from tests.conftest import CLONE_NEWNET
from tests.pm.conntrack.exchanges import CLIENT, SERVER, Segment, send
from tests.pm.engines import pm_of

EXCHANGES = 200
RULES = f"""
table ip peer {{
    chain raw {{
        type filter hook prerouting priority raw
        ip saddr {SERVER} tcp flags & (syn | ack) == syn drop
    }}
    chain forward {{
        type filter hook forward priority filter; policy drop
        ct state established accept
        ip saddr {CLIENT} ct state new accept
    }}
}}
"""


class Linux:
    """A router in a namespace of this thread's own. It sends each packet back the way it came."""

    def __init__(self):
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        self._tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(self._tun, 0x400454CA, struct.pack("16sH22x", b"tun0", 0x1001))
        script = "link set tun0 up\naddress add 198.18.0.1/15 dev tun0"
        subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
        subprocess.run(["nft", "-f", "-"], input=RULES, text=True, check=True)
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    def passes(self, packet):
        os.write(self._tun, packet)
        with contextlib.suppress(BlockingIOError):
            while os.read(self._tun, 65536)[12:] != packet[12:]:
                pass
            return True
        return False

    def entry(self, port):
        """Its state, whether it was answered, whether it is assured, and the seconds left."""
        text = Path("/proc/thread-self/net/nf_conntrack").read_text()
        found = re.search(rf"(\d+) (\w+) src={CLIENT} dst={SERVER} sport={port} .*", text)
        return found and (
            found[2],
            "UNREPLIED" not in found[0],
            "ASSURED" in found[0],
            int(found[1]),
        )

    def close(self):
        os.close(self._tun)


class Host:
    def __init__(self, random, back):
        self.random, self.back = random, back
        self.next = self.acked = 0
        self.start()

    def start(self):
        near = self.next + self.random.randrange(1, 3000)
        self.next = self.random.choice([self.random.getrandbits(32), 2**32 - 700, near])
        self.scale = self.random.choice([None, 0, 2, 7])
        self.window = self.random.choice([200, 2000, 65535])

    def say(self, flags, peer, size=0):
        self.acked = peer.next if "A" in flags else 0
        scale = self.scale if "S" in flags else None
        window = self.window if self.random.random() < 0.95 else 0
        segment = Segment(self.back, flags, self.next, self.acked, window, size, scale)
        self.next += size + ("S" in flags) + ("F" in flags)
        return segment


def life(random, client, server):
    """One connection as two sound hosts have it. It may break off anywhere."""
    client.start()
    server.start()
    opening = random.random()
    if opening > 0.12:
        yield client.say("S", server)
        if opening > 0.9:
            yield server.say("RA", client)._replace(seq=0)
            return
        yield server.say("SA", client)
    if 0.12 < opening < 0.2:
        return
    yield client.say("A", server)
    for _ in range(random.randrange(5)):
        one, other = random.sample([client, server], 2)
        yield one.say("PA", other, random.choice([1, 100, 900]))
        if random.random() < 0.7:
            yield other.say("A", one)
    one, other = random.sample([client, server], 2)
    for step in random.choice(["", "R", "r", "F", "Fa", "Ff", "FfA", "FafA", "FafA", "FaR", "Fr"]):
        sender, peer = (one, other) if step.isupper() else (other, one)
        yield sender.say({"f": "FA", "a": "A", "r": random.choice(["R", "RA"])}[step.lower()], peer)


def exchange(random):
    """Connections on one pair of ports, with losses, repeats and strays."""
    client, server, sent = Host(random, False), Host(random, True), []
    for _ in range(random.randrange(1, 4)):
        for segment in life(random, client, server):
            sent.append(segment)
            if random.random() > 0.05:
                yield from [segment] * random.choice([1] * 20 + [2, 5])
            if random.random() < 0.25:
                yield stray(random, random.choice(sent[-3:] * 3 + sent), client, server)


def stray(random, like, client, server):
    def off():
        return random.choice(
            [0, 0, 0, 1, -1, 150, -150, 5000, -70_000, 70_000, 10**7, 2**31 - 10**8]
        )

    if random.random() < 0.3:
        return like
    one, other = random.sample([client, server], 2)
    flags = random.choice(["R", "R", "RA", "RA", "S", "S", "SA", "A", "A", "FA", "F", "SF", ""])
    size = random.choice([0, 50]) * (flags == "A")
    return Segment(one.back, flags, one.next + off(), other.next + off(), one.window, size)


def compare():
    module, seen = catalogue.configure(pm_of("Firewall", "allow tcp dst port 80")), Counter()
    with contextlib.closing(Linux()) as linux, Standalone(module, "kernel") as box:
        for seed in range(EXCHANGES):
            box.act("flush", "")
            port, story, ours = 1000 + seed, [], None
            for segment in exchange(Random(seed)):
                # Linux starts a missed connection's other side at 0, so near 0 it guesses wrong.
                if not ours and segment.flags in ("A", "PA") and -segment.ack % 2**32 < 70_000:
                    break
                story.append(segment)
                theirs = linux.passes(segment.packet(port)), linux.entry(port)
                passed = bool(send(box, segment, port=port))
                ours = next((each for _, each in records.standing(box.tables)), None)
                context = f"seed {seed}: {theirs}, {ours}\n" + "\n".join(map(str, story[-12:]))
                assert (passed, bool(ours)) == (theirs[0], bool(theirs[1])), context
                seen[passed, ours and ours.state] += 1
                if ours:
                    assert (ours.state, ours.is_replied, ours.is_assured) == theirs[1][:3], context
                    # Linux's clock runs on, and ours stands still.
                    assert 0 <= ours.seconds_left - theirs[1][3] < 9, context
    return seen


def test_generated_exchanges():
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(compare).result()
    states = "SYN_SENT SYN_RECV ESTABLISHED FIN_WAIT CLOSE_WAIT LAST_ACK TIME_WAIT CLOSE"
    assert seen.keys() >= {(each, state) for each in (True, False) for state in states.split()}
