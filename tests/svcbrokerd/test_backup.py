"""`svcbrokerd backup` and `restore`, with real daemons on loopback and a real etcd."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from flowsig.client.broker import BrokerClient
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from flowsig.nslp.broker import Intent, WantedPm
from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from svcbrokerd.backup import commands, snapshot
from svcbrokerd.store import StoreError, sqlite
from svcbrokerd.store.etcd import EtcdStore
from svcbrokerd.store.opening import open_store
from tests.end_to_end.probes import eventually
from tests.lab import CLIENT, SERVER
from tests.svcbrokerd.etcd import cluster
from tests.svcbrokerd.test_domain import Provider
from tests.svcbrokerd.test_stores import PLATFORM, opened

CONFIGURATION = """
[svcbrokerd]
provider = {provider}
log = broker.log
lost-after = 3600
{etcd}
[sigmgr]
run-dir = run
state-dir = state
[signald]
security = none
[broker]
addresses = 127.0.0.1
"""


class Broker:
    def __init__(self, folder, member=None, provider="alpha"):
        folder.mkdir(exist_ok=True)
        self.folder, self.file = folder, folder / "svcbrokerd.conf"
        etcd = f"etcd = {member.url}" if member else ""
        self.file.write_text(CONFIGURATION.format(provider=provider, etcd=etcd))
        self.settings = settings.for_broker(self.file)

    def run(self, *words):
        command = [Path(sys.executable).with_name("svcbrokerd"), "-c", self.file, *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    def do(self, *words):
        ended = self.run(*words)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def refusal(self, *words):
        ended = self.run(*words)
        assert ended.returncode == 1 and "Traceback" not in ended.stderr, ended
        return ended.stderr

    @contextlib.contextmanager
    def running(self):
        self.do("start")
        try:
            with BrokerClient(self.settings) as client:
                yield client
        finally:
            self.do("stop")
        assert "Traceback" not in (self.folder / "broker.log").read_text()

    def put(self, values):
        async def run():
            async with opened(open_store(self.settings)) as store:
                await store.commit({}, values)

        asyncio.run(run())

    def values(self):
        async def run():
            async with opened(open_store(self.settings)) as store:
                return {key: entry.value for key, entry in (await store.items("")).items()}

        return asyncio.run(run())


@pytest.fixture
def member(tmp_path):
    with cluster(tmp_path) as (only,):
        yield only


def drained(client):
    return [each.name for each in client.send(api.Show()).platforms if each.state == "drained"]


def test_a_store_goes_from_sqlite_to_etcd_and_back(tmp_path, member):
    lone, shared = Broker(tmp_path / "lone"), Broker(tmp_path / "shared", member)
    assert "no store yet" in lone.refusal("backup", tmp_path / "first")
    with lone.running() as client:
        assert client.send(api.Register(PLATFORM)).ok and client.send(api.Drain("one")).ok
        assert "services: 0" in lone.do("backup", tmp_path / "first")
        assert (tmp_path / "first").stat().st_mode & 0o777 == 0o600
        assert "exists" in lone.refusal("backup", tmp_path / "first")
        assert "svcbrokerd stop" in lone.refusal("restore", tmp_path / "first")
        with pytest.raises(StartError, match="a broker is using it"):
            lone.values()
        assert client.send(api.Undrain("one")).outcome == "done"
    assert "kept as" not in shared.do("restore", tmp_path / "first")
    with shared.running() as client:
        assert client.send(api.Register(PLATFORM)).ok and drained(client) == ["one"]
        shared.do("backup", tmp_path / "second")
    before = lone.values()
    said = lone.do("restore", tmp_path / "second")
    (kept,) = (lone.folder / "state").glob("broker.backup.replaced-*")
    assert str(kept) in said and snapshot.read(kept) == before
    with lone.running() as client:
        assert client.send(api.Register(PLATFORM)).ok and drained(client) == ["one"]


def test_what_a_killed_broker_acknowledged_is_in_the_backup(tmp_path):
    broker = Broker(tmp_path)
    with broker.running() as client:
        assert client.send(api.Register(PLATFORM)).ok and client.send(api.Drain("one")).ok
        pids = json.loads(broker.do("status", "--json"))["pids"]
        for name in ("supervisor", "svcbrokerd"):
            os.kill(pids[name], signal.SIGKILL)
    commands.backup(broker.settings, tmp_path / "copy")
    assert json.loads(snapshot.read(tmp_path / "copy")["ledger"])["drained"] == ["one"]


@pytest.mark.parametrize("kind", ["sqlite", "etcd"])
def test_a_backup_is_of_one_moment(tmp_path, request, kind):
    broker = Broker(tmp_path, request.getfixturevalue("member") if kind == "etcd" else None)
    keys, has_begun, is_done = [f"a/{n}" for n in range(100)], threading.Event(), threading.Event()

    async def write():
        async with opened(open_store(broker.settings)) as store:
            while not is_done.is_set():
                await store.commit({}, dict.fromkeys(keys, os.urandom(8)))
                has_begun.set()

    writer = threading.Thread(target=lambda: asyncio.run(write()))
    writer.start()
    try:
        assert has_begun.wait(60)
        for number in range(10):
            commands.backup(broker.settings, tmp_path / f"copy{number}")
            values = snapshot.read(tmp_path / f"copy{number}")
            assert len({values[key] for key in keys}) == 1
    finally:
        is_done.set()
        writer.join()


@pytest.mark.parametrize(
    ("mark", "spoil", "cause"),
    [
        (b"2 beta", bytes, "that of provider beta, not alpha"),
        (b"3 alpha", bytes, "has format 3"),
        (b"2 alpha", lambda whole: whole.replace(b"backup 1", b"backup 2"), "backup of format 2"),
        (b"2 alpha", lambda whole: whole.replace(b"ledger", b"ledgre"), "checksum is wrong"),
        (b"2 alpha", lambda whole: whole[:-10], "cut short"),
        (b"2 alpha", lambda whole: whole[: whole.index(b"sha256")], "cut short"),
        (b"2 alpha", lambda whole: b"", "not a file that"),
        (b"2 alpha", lambda whole: b"SQLite format 3\0", "not a file that"),
    ],
)
def test_a_bad_file_changes_nothing(tmp_path, mark, spoil, cause):
    broker, file = Broker(tmp_path), tmp_path / "copy"
    broker.put(before := {"format": b"2 alpha", "a": b"kept"})
    snapshot.write(file, {"format": mark, "ledger": b"{}"})
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(StartError, match=cause):
        commands.restore(broker.settings, file)
    assert broker.values() == before


def test_a_damaged_store_is_not_copied_but_can_be_replaced(tmp_path):
    broker, store = Broker(tmp_path), tmp_path / "state/broker.db"
    broker.put({"format": b"1 alpha", "a": bytes(50_000)})
    commands.backup(broker.settings, tmp_path / "copy")
    store.write_bytes(damaged := store.read_bytes()[:20_000])
    with pytest.raises(StartError, match="is damaged"):
        commands.backup(broker.settings, tmp_path / "other")
    commands.restore(broker.settings, tmp_path / "copy")
    assert broker.values().items() >= {"format": b"1 alpha", "a": bytes(50_000)}.items()
    assert damaged in [each.read_bytes() for each in store.parent.glob("broker.db.damaged-*")]


def test_etcd_is_left_alone_while_it_is_used_or_a_record_is_too_large(
    tmp_path, member, monkeypatch
):
    one, other = (Broker(tmp_path / each, member) for each in ("one", "other"))
    snapshot.write(tmp_path / "copy", {"format": b"2 alpha", "large": bytes(2_000_000)})
    monkeypatch.setattr(commands, "ABSENCE_SECONDS", 0.2)
    with one.running(), pytest.raises(StartError, match="a broker uses this etcd"):
        commands.restore(other.settings, tmp_path / "copy")
    before = one.values()
    assert "large, of 2000000 bytes" in one.refusal("restore", tmp_path / "copy")
    assert one.values() == before


def test_an_interrupted_restore_is_no_store(tmp_path, member, monkeypatch):
    broker = Broker(tmp_path, member)
    broker.put(before := {"format": b"2 alpha", "old": b"kept"})
    # That is too many for one transaction, and so are the bytes of any 64.
    values = {f"a/{n}": bytes(30_000 * (n < 100)) for n in range(400)}
    snapshot.write(tmp_path / "copy", values | {"format": b"2 alpha"})
    commit = EtcdStore.commit

    async def failing(store, expected, changes):
        if "a/399" in changes:
            member.kill()
        return await commit(store, expected, changes)

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(EtcdStore, "commit", failing)
        asyncio.run(commands._replace(broker.settings, snapshot.read(tmp_path / "copy")))
    member.start()
    member.wait()
    assert "only partly restored" in broker.refusal("start")
    assert "only partly restored" in broker.refusal("backup", tmp_path / "other")
    broker.do("restore", tmp_path / "copy")
    assert {k: v for k, v in broker.values().items() if k not in ("format", "ledger")} == values
    (kept,) = (tmp_path / "state").glob("broker.backup.replaced-*")
    assert snapshot.read(kept) == before


def test_work_in_flight_is_not_restored(tmp_path):
    def usage(cycles):
        return {"cycles": {"one": cycles}, "bandwidth": {}, "blocks": {}}

    def booking(cycles, **fields):
        layout = {"solution": {"usage": usage(cycles)}, "version": 1}
        return {"layout": layout, "held": usage(cycles), "expires": None} | fields

    held, asked, intent = "notes/providers/1/held/", "notes/providers/1/asked/", {"service": "s"}
    kept = {
        "platforms/one": {},
        "services/t/settled": {"intent": intent, "attempt": "own-1"},
        "bookings/own-1": booking(1, later_field=7),
        "services/t/changing": {"intent": intent, "attempt": "2"},
        "bookings/2": booking(2, is_unverified=True),
        asked + "2": ["beta"],
        "bookings/own-3": booking(100, held=usage(4), is_released=True, alternate={}),
        "bookings/own-8": booking(100, held={}, is_released=True, awaited=["two"]),
        "bookings/own-9": booking(16, is_unverified=True),
        "bookings/10@beta": booking(32, is_unverified=True),
        held + "10@beta": {"is_confirmed": True, "witness": ""},
        "bookings/4@beta": booking(8),
        held + "4@beta": {"is_confirmed": True, "witness": ""},
    }
    in_flight = {
        "ledger": {"booked": usage(999), "drained": ["two"]},
        "work/bookings/2": {"broker": "b"},
        "brokers/b": {},
        "services/t/changing": kept["services/t/changing"] | {"doomed": ["5"]},
        "bookings/2": booking(2, held=usage(50), coming={}, alternate={}),
        "bookings/5": booking(100),
        asked + "5": ["beta"],
        "services/t/deleted": {"doomed": ["own-3"]},
        "bookings/own-6": booking(100, expires=9e9),
        held + "4@beta": {"is_confirmed": True, "witness": "gamma"},
        held + "7@beta": {"is_confirmed": False},
        "bookings/7@beta": booking(100),
        "bookings/10@beta": booking(32),
        held + "10@beta": {"is_confirmed": True, "witness": "", "fallback": ""},
    }
    values = {key: msgspec.json.encode(each) for key, each in (kept | in_flight).items()}
    snapshot.write(tmp_path / "copy", values | {"format": b"2 alpha"})
    broker = Broker(tmp_path)
    commands.restore(broker.settings, tmp_path / "copy")
    found = {key: json.loads(each) for key, each in broker.values().items() if key != "format"}
    assert found == kept | {"ledger": {"booked": usage(63), "drained": ["two"]}}


def test_a_change_that_was_acknowledged_after_the_backup_stays(tmp_path):
    file, key = tmp_path / "alpha.toml", "services/t/s"
    file.write_text(
        'version = 1\nclient = "a1"\nserver = "a1"\npeerings = []\n'
        '[provider.alpha]\nplatforms = ["a1"]\n'
    )
    old, new = (
        Intent("s", "t", CLIENT, SERVER, (WantedPm("wall", "Firewall", rule),))
        for rule in ("udp", "tcp")
    )
    with Provider(file) as lab:
        stores = []
        for intent in (old, new):
            eventually(lambda: lab.ask(api.Send(intent)).ok, 60)  # noqa: B023
            stores.append(sqlite.read(lab.folder("alpha-broker") / "state"))
        # At this moment the booking has the change, and the service's record is about to.
        halfway = {key: stores[0][key], f"work/{key}": b'{"broker": "b"}'}
        snapshot.write(tmp_path / "copy", stores[1] | halfway)
        for words in (["stop"], ["restore", tmp_path / "copy"], ["start"]):
            lab.exec("alpha-broker", "svcbrokerd", *words)
        eventually(lambda: [each.intent for each in lab.do(api.Show()).services] == [new], 60)
        read = uni.ReadRequest(service="s", pm="wall", handler="config")
        assert lab.at_head(read).text.strip() == "tcp"


def test_an_intent_of_3_mb_is_refused_and_leaves_nothing(tmp_path, member):
    broker = Broker(tmp_path, member)
    wall = WantedPm("wall", "Firewall", "udp dst port 69" + 3_000_000 * " ", cycles=1)
    intent = Intent("s", "t", "198.18.0.2", "198.19.0.2", (wall,))

    def left():
        return [key for key in broker.values() if key.startswith(("serv", "book", "work"))]

    with broker.running() as client:
        assert client.send(api.Register(PLATFORM)).ok
        reply = client.send(api.Send(intent), 60)
        assert reply.outcome == "refused" and "too large for etcd" in reply.cause, reply
        eventually(lambda: not left(), 30)
        shown = client.send(api.Show())
        assert not shown.services and not any(each.booked for each in shown.platforms)
