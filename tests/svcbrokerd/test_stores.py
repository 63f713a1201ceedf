"""Both stores keep one contract, and the domain's books stay right on top of it."""

import asyncio
import contextlib
import secrets
import shutil
import signal
import subprocess
from urllib.error import HTTPError

import pytest
from msgspec.structs import replace

from flowsig.nslp.broker import Attachment, Intent, Registration, WantedPm
from flowsig.nslp.model import Platform
from flowsig.runtime.errors import StartError
from flowsig.runtime.settings import SvcbrokerdSection
from svcbrokerd import daemon
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.steps import BookingSteps
from svcbrokerd.booking.uni_client import Heads
from svcbrokerd.domain import Infeasible, Usage
from svcbrokerd.observing import registry
from svcbrokerd.planning import segment_of
from svcbrokerd.store import ABSENT, PeerStore, StoreError, StoreRefused, check_format
from svcbrokerd.store.etcd import EtcdStore
from svcbrokerd.store.locks import RecordLocks
from svcbrokerd.store.sqlite import SqliteStore
from tests.end_to_end.probes import eventually
from tests.svcbrokerd.etcd import ETCD, cluster, section_of

URL = "https://127.0.0.1:23790"
NICS = (
    Attachment("lan0", "10.0.0.1", ("198.18.0.0/24",)),
    Attachment("lan1", "10.0.1.1", ("198.19.0.0/24",)),
)
# Nothing listens on its ports. It has room for five such segments.
PLATFORM = Registration(Platform("one", "127.0.0.1", 9), NICS, 13e6, service_port=9)
SEGMENT = segment_of(Intent("s", "acme", "198.18.0.2", "198.19.0.2"))


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    """One real member, which wants a client certificate."""
    folder = tmp_path_factory.mktemp("etcd")
    pem, key = folder / "etcd.pem", folder / "etcd.key"
    making = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=test"
    names = "-addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *making.split(), *names.split(), "-out", pem, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    command = [
        *ETCD,
        *(f"--data-dir={folder}/data", "--listen-peer-urls=http://127.0.0.1:23800"),
        *(f"--{each}-client-urls={URL}" for each in ("listen", "advertise")),
        *(f"--cert-file={pem}", f"--key-file={key}", f"--trusted-ca-file={pem}"),
        *("--client-cert-auth", "--heartbeat-interval=20", "--election-timeout=100"),
    ]
    section = SvcbrokerdSection(etcd=(URL,), etcd_authority=pem, etcd_certificate=pem)

    async def answers():
        with contextlib.suppress(StoreError):
            async with opened(EtcdStore(section)) as store:
                return await store.get("format") is None

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: asyncio.run(answers()), 60)
            yield section
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def opened(store):
    try:
        yield store
    finally:
        await store.close()


@pytest.fixture(params=["sqlite", "etcd"])
def open_store(request, tmp_path):
    if request.param == "sqlite":
        return lambda: opened(SqliteStore(tmp_path))
    section = replace(request.getfixturevalue("etcd"), provider=request.node.name)
    return lambda: opened(EtcdStore(section))


def domain_on(store):
    platforms = registry.Registry(store, 3600)
    platforms.hear(PLATFORM)
    work = RecordLocks(store)
    return Bookings("alpha", store, work, platforms, Heads(None)), work


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    monkeypatch.setattr(registry, "HEARTBEAT", 0)


def test_compare_and_swap(open_store):
    async def run():
        async with open_store() as store:
            await check_format(store, "alpha")
            first = await store.commit({"a/ä": ABSENT}, {"a/ä": b"\0\xff", "a/b": b"", "b": b"3"})
            assert await store.commit({"a/ä": ABSENT}, {"b": None}) is None
            assert await store.items("a/") == {"a/b": (b"", first), "a/ä": (b"\0\xff", first)}
            revisions = await store.items("a/", with_values=False)
            assert revisions == {"a/b": (b"", first), "a/ä": (b"", first)}
            assert await store.commit({"a/ä": first, "b": first}, {"b": None})
            assert await store.commit({}, {"b": b"again"}) > first
            assert await store.commit({"b": first}, {"b": None}) is None
            await PeerStore(store).put("x/1", b"kept")
        async with open_store() as store:
            assert await PeerStore(store).items("x/") == {"x/1": b"kept"}
            with pytest.raises(StartError, match="that of provider alpha"):
                await check_format(store, "beta")
            await store.commit({}, {"format": b"3 alpha"})
            with pytest.raises(StartError, match="format 3"):
                await check_format(store, "alpha")

    asyncio.run(run())


def test_a_store_of_format_1_is_upgraded(open_store):
    async def run():
        async with open_store() as store:
            first = await store.commit({}, {"format": b"1 alpha", "ledger": b"{}"})
            with pytest.raises(StartError, match="that of provider alpha"):
                await check_format(store, "beta")
            assert await store.get("format") == (b"1 alpha", first)
            await asyncio.gather(check_format(store, "alpha"), check_format(store, "alpha"))
            assert (await store.get("format")).value == b"2 alpha"
            assert await store.get("ledger") == (b"{}", first)

    asyncio.run(run())


def test_a_store_is_not_upgraded_under_a_broker_that_runs(etcd):
    async def run():
        section = replace(etcd, provider="rolling")
        async with opened(EtcdStore(section)) as new:
            async with opened(EtcdStore(section)) as old:
                await old.commit({}, {"format": b"1 rolling"})
                await old.keep_alive()
                with pytest.raises(StoreError, match="still runs"):
                    await check_format(new, "rolling")
            await check_format(new, "rolling")
            assert (await new.get("format")).value == b"2 rolling"

    asyncio.run(run())


async def next_of(changes):
    return await asyncio.wait_for(anext(changes), 60)


def test_a_watch_misses_no_commit_and_splits_none(open_store):
    async def write(store):
        for number in range(100):
            value = str(number).encode()
            pair = {"a/left": value, "a/right": value, "b": value}
            await store.commit({}, pair | {f"a/{number}": value, f"a/{number - 2}": None})
        await store.commit({}, {"a/end": bytes(300_000)})

    async def run():
        async with open_store() as store, contextlib.aclosing(store.watch("a/")) as changes:
            first = await store.commit({}, {"a/ä": b"", "b": b"other"})
            assert await next_of(changes) == ({"a/ä": (b"", first)}, True)
            await store.commit({"b": ABSENT}, {"a/refused": b""})
            await store.commit({}, {"a/ä": None, "a/absent": None})
            assert await next_of(changes) == ({"a/ä": None}, False)
            writing = asyncio.create_task(write(store))
            await asyncio.sleep(0.01)
            async with contextlib.aclosing(store.watch("a/")) as late:
                for each in (late, changes):
                    copy = {}
                    while "a/end" not in copy:
                        entries, is_whole = await next_of(each)
                        assert is_whole == (each is late and not copy)
                        assert entries.get("a/left") == entries.get("a/right")
                        if "a/left" in entries and "a/left" in copy:
                            assert entries["a/left"].revision > copy["a/left"].revision
                        copy |= entries
                    assert {k: v for k, v in copy.items() if v} == await store.items("a/")
            await writing

    asyncio.run(run())


def test_a_watch_leaves_a_member_that_hangs_or_dies(tmp_path):
    async def put(member, key):
        """Writes just once, although a try that gets no answer in an election may still count."""
        async with opened(EtcdStore(section_of(member))) as other, asyncio.timeout(60):
            while True:
                with contextlib.suppress(StoreError):
                    return await other.commit({key: ABSENT}, {key: b""})
                await asyncio.sleep(0.05)

    async def run(members):
        store = EtcdStore(section_of(*members))
        async with opened(store), contextlib.aclosing(store.watch("")) as changes:

            async def hears(key):
                await put(members[2], key)
                entries, is_whole = await next_of(changes)
                assert (list(entries), is_whole) == ([key], False)

            assert await next_of(changes) == ({}, True)
            await hears("well")
            members[0].process.send_signal(signal.SIGSTOP)
            await hears("hung")
            members[0].process.send_signal(signal.SIGCONT)
            members[0].wait()
            members[1].kill()
            await hears("dead")

    with cluster(tmp_path, size=3) as members:
        asyncio.run(run(members))


def test_a_watch_begins_anew_when_its_history_is_gone(tmp_path):
    async def run(member):
        store = EtcdStore(section_of(member))
        async with opened(store), contextlib.aclosing(store.watch("")) as changes:
            first = await store.commit({}, {"kept": b"", "deleted": b""})
            assert len((await next_of(changes)).entries) == 2
            last = await store.commit({}, {"deleted": None})
            member.ask("kv/compaction", revision=last, physical=True)
            assert await next_of(changes) == ({"kept": (b"", first)}, True)
            await store.commit({}, {"more": b""})
            assert list((await next_of(changes)).entries) == ["more"]
            member.kill()
            shutil.rmtree(member.data)
            member.start()
            assert await next_of(changes) == ({}, True)

    with cluster(tmp_path) as (member,):
        asyncio.run(run(member))


def test_pages_are_read_at_one_revision(etcd):
    keys = [f"a/{number:04}" for number in range(5000)]

    async def run():
        section = replace(etcd, provider="pages")
        async with opened(EtcdStore(section)) as store, opened(EtcdStore(section)) as other:
            for start in range(0, len(keys), 125):
                await store.commit({}, dict.fromkeys(keys[start : start + 125], bytes(100)))

            async def write():
                while True:
                    await other.commit({}, ends)

            await other.commit({}, ends := {keys[0]: b"", keys[-1]: b""})
            writing = asyncio.create_task(write())
            try:
                async with contextlib.aclosing(store.watch("a/")) as changes:
                    for found in (await store.items("a/"), (await next_of(changes)).entries):
                        assert list(found) == keys
                        assert found[keys[0]] == found[keys[-1]]
            finally:
                writing.cancel()

    asyncio.run(run())


def test_a_large_read_takes_many_small_replies(tmp_path):
    def counts(member):
        """The bytes that etcd has sent, and its replies to reads."""
        wanted = "etcd_network_client_grpc_sent_bytes_total ", "etcd_mvcc_range_total "
        lines = member.metrics().splitlines()
        return [float(next(e for e in lines if e.startswith(name)).split()[1]) for name in wanted]

    async def run(member):
        async with opened(EtcdStore(section_of(member))) as store:
            for start in range(0, 2500, 125):
                await store.commit({}, {f"a/{start + n}": bytes(5000) for n in range(125)})
            before = counts(member)
            assert len(await store.items("a/")) == 2500
            size, replies = (new - old for new, old in zip(counts(member), before, strict=True))
            assert size / replies < 3 << 20

    with cluster(tmp_path) as (member,):
        asyncio.run(run(member))


def test_large_records_are_read_and_watched(tmp_path):
    """etcd's gateway may refuse a reply above 4 MiB."""
    large = {f"a/large{number}": bytes(800_000) for number in range(6)}

    async def run(member):
        store = EtcdStore(replace(section_of(member), etcd_compaction=False))
        async with opened(store), contextlib.aclosing(store.watch("a/")) as changes:
            # The watch begins only when it is asked again, and then hears of all at once.
            assert await next_of(changes) == ({}, True)
            for key, value in large.items():
                await store.commit({}, {key: value})
            for found in (await store.items("a/"), (await next_of(changes)).entries):
                assert {key: entry.value for key, entry in found.items()} == large

    with cluster(tmp_path) as (member,):
        asyncio.run(run(member))


@pytest.mark.long
def test_a_store_of_40_000_bookings_is_read(tmp_path):
    async def run(member):
        async with opened(EtcdStore(section_of(member))) as store:
            for start in range(0, 40_000, 125):
                await store.commit({}, {f"a/{start + n}": bytes(5000) for n in range(125)})
            assert len(await store.items("a/")) == 40_000

    with cluster(tmp_path) as (member,):
        asyncio.run(run(member))


QUOTA = 12 << 20


def test_a_store_that_is_written_to_compacts_etcd(tmp_path):
    async def run(member):
        async with opened(EtcdStore(section_of(member))) as store:
            first = await store.commit({}, {"a": b""})
            for _ in range(50):
                await store.commit({}, {"a": bytes(100_000)})
        with pytest.raises(HTTPError) as refusal:
            member.ask("kv/range", key="AA==", revision=first)
        with refusal.value as reply:
            assert b"has been compacted" in reply.read()

    with cluster(tmp_path) as (member,):
        asyncio.run(run(member))


@pytest.mark.long
def test_brokers_keep_etcd_within_a_small_quota(tmp_path):
    async def churn(section, name):
        async with opened(EtcdStore(section)) as store:
            await store.keep_alive()
            domain, _ = domain_on(store)
            wall = WantedPm("wall", "Firewall", "udp dst port 69" + 50_000 * " ", cycles=1)
            for number in range(150):
                await domain.reserve(f"{name}{number}", "acme", replace(SEGMENT, chain=(wall,)), 60)
                await domain.release(f"{name}{number}")

    async def run(section):
        await asyncio.gather(churn(section, "a"), churn(section, "b"))

    # Each booking holds the configuration twice, so together they are more than twice the quota.
    with cluster(tmp_path, f"--quota-backend-bytes={QUOTA}") as (member,):
        asyncio.run(run(section_of(member)))
        assert int(member.ask("maintenance/status")["dbSize"]) < QUOTA
        assert "alarms" not in member.ask("maintenance/alarm", action="GET")


def test_a_full_etcd_refuses_until_a_broker_has_made_room(tmp_path):
    async def run(member):
        section = section_of(member)
        async with opened(EtcdStore(replace(section, etcd_compaction=False))) as store:
            with pytest.raises(StoreRefused, match="database space exceeded"):
                for _ in range(5000):
                    value = secrets.token_bytes(100_000)
                    with contextlib.suppress(StoreError):
                        await store.commit({}, {"a": value})
            kept = await store.get("a")
            assert kept.value != value
            assert member.ask("maintenance/alarm", action="GET")["alarms"]
        async with opened(EtcdStore(section)) as store:
            await daemon._join(store, registry.Registry(store, 3600), "alpha")
            assert await store.commit({}, {"b": value})
            assert await store.get("a") == kept
        assert "alarms" not in member.ask("maintenance/alarm", action="GET")

    with cluster(tmp_path, f"--quota-backend-bytes={2 << 20}") as (member,):
        asyncio.run(run(member))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        # With its framing, this one is just above the limit.
        ({"a": bytes((3 << 19) - 20)}, "etcd refuses it: request is too large"),
        ({"a": bytes(3_000_000)}, "3000019 bytes is too large for etcd: etcd-max-request-bytes"),
        (dict.fromkeys("abc", bytes(1_000_000)), "too large for etcd"),
        ({3_000_000 * "a": None}, "too large for etcd"),
        ({str(number): b"" for number in range(200)}, "too many operations"),
    ],
)
def test_what_etcd_refuses(etcd, changes, cause):
    async def run():
        async with opened(EtcdStore(replace(etcd, provider="refusals"))) as store:
            with pytest.raises(StoreRefused, match=cause):
                await store.commit({}, changes)
            assert await store.items("") == {}

    asyncio.run(run())


def test_a_write_above_the_brokers_limit_is_never_sent(etcd):
    async def run():
        section = replace(etcd, provider="limit", etcd_max_request_bytes=1000)
        async with opened(EtcdStore(section)) as store:
            first = await store.commit({}, {"a": bytes(900)})
            with pytest.raises(StoreRefused, match="etcd-max-request-bytes is 1000"):
                await store.commit({}, {"a": bytes(1000)})
            assert await store.get("a") == (bytes(900), first)

    asyncio.run(run())


def test_a_full_disk_refuses(tmp_path):
    async def run():
        async with opened(SqliteStore(tmp_path)) as store:
            first = await store.commit({}, {"a": b"small"})
            with pytest.raises(StoreRefused, match="disk is full"):
                await store.commit({}, {"a": None, "b": bytes(2_000_000)})
        async with opened(SqliteStore(tmp_path)) as store:
            assert await store.items("") == {"a": (b"small", first)}

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", tmp_path], check=True)
    try:
        asyncio.run(run())
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_an_order_that_etcd_refuses_fails_alone(tmp_path):
    async def run(member):
        async with opened(EtcdStore(section_of(member))) as store:
            await store.keep_alive()
            domain, _ = domain_on(store)
            wall = WantedPm("wall", "Firewall", "udp dst port 69\n" * 5000, cycles=1)
            segments = [SEGMENT, SEGMENT, replace(SEGMENT, chain=(wall,)), SEGMENT, SEGMENT]
            tries = (domain.reserve(f"b{n}", "acme", each, 60) for n, each in enumerate(segments))
            ends = await asyncio.gather(*tries, return_exceptions=True)
            assert isinstance(ends.pop(2), StoreRefused)
            assert (await domain.view()).booked.cycles == {"one": 4 * ends[0].usage.cycles["one"]}
            assert list(await store.items("bookings/")) == [f"bookings/b{n}" for n in (0, 1, 3, 4)]

    with cluster(tmp_path, "--max-request-bytes=100000") as (member,):
        asyncio.run(run(member))


def test_a_lease_ends_also_after_a_restart(open_store):
    async def run():
        async with open_store() as store:
            domain, _ = domain_on(store)
            solution = await domain.reserve("kept", "acme", SEGMENT, 3600)
            assert await domain.reserve("kept", "acme", SEGMENT, 3600) == solution
            with contextlib.suppress(Infeasible):
                await domain.reserve("brief", "acme", SEGMENT, 0)
            assert (await domain.view()).booked.cycles == {"one": 2 * solution.usage.cycles["one"]}
        async with open_store() as store:
            domain, work = domain_on(store)
            with pytest.raises(Infeasible, match="has ended"):
                await domain.confirm("brief")
            assert await work.due() == ["bookings/brief"]
            await domain.on("brief", BookingSteps.settle)
            assert (await domain.view()).booked == solution.usage
            with pytest.raises(Infeasible, match="cannot reach one"):
                await domain.build("kept", None, None)
            for _ in range(2):
                await domain.release("kept")
            assert (await domain.view()).booked == Usage()
            assert await store.items("bookings/") == await store.items("work/") == {}

    asyncio.run(run())


def test_brokers_that_race_book_no_more_than_there_is(etcd):
    async def run():
        section = replace(etcd, provider="race")
        async with opened(EtcdStore(section)) as one, opened(EtcdStore(section)) as other:
            await asyncio.gather(one.keep_alive(), other.keep_alive())
            domains = [domain_on(each)[0] for each in (one, other)]
            tries = (domains[n % 2].reserve(f"b{n}", "acme", SEGMENT, 3600) for n in range(12))
            ends = await asyncio.gather(*tries, return_exceptions=True)
            assert [each.constraint for each in ends if isinstance(each, Exception)] == 7 * [
                "capacity"
            ]

    asyncio.run(run())


def test_a_broker_that_was_taken_for_dead_can_write_nothing(etcd):
    async def run():
        section = replace(etcd, provider="fence")
        # The first never says that it is alive.
        async with opened(EtcdStore(section)) as stalled, opened(EtcdStore(section)) as other:

            async def late(turn):
                assert await RecordLocks(other).due() == ["record"]
                await RecordLocks(other).on("record", lambda own: own.write(b"other"))
                with pytest.raises(StoreError, match="taken the work over"):
                    await turn.write(b"stalled")

            await RecordLocks(stalled).on("record", late)
            assert (await other.get("record")).value == b"other"

    asyncio.run(run())
