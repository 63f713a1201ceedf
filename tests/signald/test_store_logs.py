"""History and events in the real store."""

import sqlite3

import pytest

from flowsig.nslp import codec
from flowsig.nslp.model import ChangeNote, Fpr, ServiceKey
from flowsig.nslp.uni import Event, EventKind, EventsRequest, Revision
from signald.adapters import store_logs
from signald.adapters.store import Store
from signald.uni.event_log import MAX_KEPT, EventLog, Kept
from tests.signald.simulation import Domain

KEY = ServiceKey("a", "t", "1", "f")


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path, "a")
    made.open(tmp_path)
    yield made
    made.close()


def archive(store, numbers, key=KEY, size=1):
    for number in numbers:
        revision = Revision(number, ChangeNote(number), fpr=Fpr("x" * size))
        assert store.commit({}, [], 1, revisions=[(key, revision)]) == ""


def kept(store, key=KEY):
    return [each.generation for each in store.history(key)]


def test_history_is_bounded_by_count_and_size_and_goes_with_its_record(store):
    archive(store, range(1, 30))
    archive(store, [2])
    assert kept(store) == list(range(10, 30))
    archive(store, range(30, 36), size=3_900_000)
    assert kept(store) == [32, 33, 34, 35]
    store.commit({codec.encode(KEY): None}, [], 1)
    assert kept(store) == []


def test_a_tenant_pushes_out_only_its_own(store, monkeypatch):
    monkeypatch.setattr(store_logs, "MAX_TENANT_BYTES", 2500)
    monkeypatch.setattr(store_logs, "_TENANT_SLACK", 0)
    archive(store, [1], size=1000)
    keys = [ServiceKey("a", "greedy", str(each), "f") for each in range(4)]
    for key in keys:
        archive(store, [1], key, size=1000)
    assert [kept(store, key) for key in (KEY, *keys)] == [[1], [], [], [1], [1]]


def test_a_damaged_row_or_one_of_a_later_format_is_left_out(store, tmp_path):
    archive(store, [1, 2, 3])
    events = {at: Kept(at, None, Event(at, EventKind.SET_UP)) for at in (1, 2, 3)}
    store.commit({}, [], 1, events=events)
    store.close()
    with sqlite3.connect(store.path) as db:
        for table, column in (("history", "generation"), ("events", "time")):
            db.execute(f"UPDATE {table} SET checksum = checksum + 1 WHERE {column} = 1")
            db.execute(f"UPDATE {table} SET format = 2 WHERE {column} = 2")
    db.close()
    assert (store.open(tmp_path).events, kept(store)) == ([events[3]], [3])


def test_events_keep_their_bound_and_their_readers_across_a_restart(store, tmp_path):
    node, written = Domain()["a"].node, {}
    EventLog(node).resume((), written.__setitem__)
    for number in range(MAX_KEPT + 5):
        node.on_event(EventKind.PROMOTED, ServiceKey("a", "tu"[number % 2], "1", "f"))
    store.commit({}, [], 1, events=written)
    store.close()
    log = EventLog(node)
    log.resume(store.open(tmp_path).events, written.__setitem__)
    assert len(log.answer(EventsRequest(), None).events) == MAX_KEPT
    missed, *own = log.answer(EventsRequest(since=1), "t").events
    assert (missed.kind, {each.tenant for each in own}) == (EventKind.MISSED, {"t"})
