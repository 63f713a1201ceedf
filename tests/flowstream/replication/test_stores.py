"""Rows go from one table to another as records, through the kernel's programs."""

import contextlib
import time

import pytest

from flowsig.bpf.maps import Map
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import (
    U32,
    U64,
    Layout,
    SetOnce,
    Sharing,
    Table,
    TableKind,
    index_key,
)
from flowsig.pm.arguments import SECOND
from flowsig.pm.replication import of_table
from flowstream.maps.pins import PinFolder
from flowstream.replication.programs import Stance, Wanted
from flowstream.replication.stores import Store, Stores, form, keys_of

ROW = Layout(seen=U64, expires=U32, verdict=U32, window=U32, reach=U32).shared_as(
    seen=Sharing.MOMENT, expires=Sharing.DEADLINE, window=Sharing.LOCAL, reach=Sharing.GROWING
)
FLOWS = Table("flows", TableKind.HASH, U32, ROW, 5000)
ONE = index_key(1)


@pytest.fixture
def pair(tmp_path):
    """Gives `Stores`, and a function that makes a table at two replicas."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(PinFolder(tmp_path / "pins")))

        def make(table):
            for name in ("near", "far"):
                made = Map.pinned(tc.map_spec(table), folder.path / name)
                stack.callback(made.close)
                yield made, Store(of_table(table), folder.path / name)

        yield stack.enter_context(contextlib.closing(Stores())), make


def copy(stores, source, target, stance, clock_ahead=0):
    clock = time.monotonic_ns() + clock_ahead * SECOND
    return sum(stores.write(target, each, clock, stance) for each in stores.walk(source))


def test_times_follow_the_receivers_clock_and_local_fields_stay_behind(pair):
    stores, make = pair
    (near, source), (far, target) = make(FLOWS)
    near[ONE] = ROW.pack(seen=5 * SECOND, expires=5000, verdict=3, window=77)
    near[index_key(2)] = ROW.pack(seen=2000 * SECOND)
    far[ONE] = ROW.pack(window=5)
    assert b"\x4d\0\0\0" not in b"".join(stores.walk(source))
    copy(stores, source, target, Stance.FOLLOWING, clock_ahead=1000)
    assert far.get(ONE) == ROW.pack(seen=1, expires=4000, verdict=3)
    second = ROW.unpack(far.get(index_key(2)))
    assert (round(second["seen"] / SECOND / 10), second["expires"]) == (100, 0)


@pytest.mark.parametrize(("stance", "verdict", "window"), [("CARRYING", 1, 0), ("MERGING", 2, 9)])
def test_a_replica_with_traffic_takes_news_and_only_deadlines_from_a_copy(
    pair, stance, verdict, window
):
    stores, make = pair
    (near, source), (far, target) = make(FLOWS)
    near[ONE] = ROW.pack(expires=900, verdict=1, reach=1)
    far[ONE] = ROW.pack(expires=800, verdict=2, reach=4, window=9)
    copy(stores, source, target, Stance[stance])
    assert far.get(ONE) == ROW.pack(expires=900, verdict=verdict, reach=4, window=window)


def test_a_secret_that_is_in_use_stays(pair):
    stores, make = pair
    (near, source), (far, target) = make(SetOnce("secret", TableKind.ARRAY, U32, U64, 1))
    near[index_key(0)], far[index_key(0)] = b"A" * 8, b"C" * 8
    copy(stores, source, target, Stance.CARRYING)
    assert far.get(index_key(0)) == b"C" * 8
    copy(stores, source, target, Stance.FOLLOWING)
    assert far.get(index_key(0)) == b"A" * 8


def test_a_secret_is_drawn_for_the_first_copy_and_yields_until_it_is_used(pair):
    stores, make = pair
    (near, source), (far, target) = make(SetOnce("secret", TableKind.ARRAY, U32, U64, 1))
    copy(stores, source, target, Stance.FOLLOWING)
    assert far.get(index_key(0)) == near.get(index_key(0)) != bytes(8)
    near[index_key(0)] = b"A" * 8
    copy(stores, source, target, Stance.MERGING)
    assert far.get(index_key(0)) == b"A" * 8


def test_a_check_makes_room_for_the_copy(pair):
    stores, make = pair
    (near, source), (far, target) = make(FLOWS)
    for number in range(5000):
        near[index_key(number)] = far[index_key(number + 100)] = ROW.pack(verdict=number)
    assert copy(stores, source, target, Stance.FOLLOWING) == 100
    keys = b"".join(keys_of(target, each) for each in stores.walk(target))
    for gone in stores.read(source, keys, Wanted.ABSENT):
        stores.write(target, gone, time.monotonic_ns(), Stance.FOLLOWING)
    assert copy(stores, source, target, Stance.FOLLOWING) == 0
    assert dict(far.items()) == dict(near.items())


def test_the_form_follows_the_layout_and_not_the_size():
    other = Layout(seen=U64, expires=U32, verdict=U32, window=U32, reach=U32)
    larger, unsaid = (Table("flows", TableKind.HASH, U32, each, 9) for each in (ROW, other))
    assert form(of_table(FLOWS)) == form(of_table(larger)) != form(of_table(unsaid))
