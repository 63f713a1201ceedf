"""One flipped bit in a store, or a disk that cannot be written, changes nothing for packets."""

import subprocess

import pytest
from msgspec.structs import replace

from flowsig.nslp import codec, uni
from flowsig.nslp.model import Generation
from tests.end_to_end import first_format
from tests.end_to_end.domain import LONG, ROUTE, Domain, route, setup
from tests.end_to_end.probes import PATIENCE, connects, eventually
from tests.lab import SERVER

RULE, FLIPPED = b"tcp dst port 23", b"tcp dst port 22"


@pytest.fixture(scope="module")
def shared():
    with Domain() as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def guarded(lab, on, names=ROUTE):
    request = setup(fpr=route(names=names, pms={on: [("Firewall", RULE.decode())]}))
    lab.do(request)
    lab.await_services([0], *names)
    return request


def flip(lab, node):
    lab.sigmgr(node, "stop")
    path = first_format.store_of(lab, node)
    assert RULE in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(RULE, FLIPPED))


def flipped(generation):
    return codec.decode(Generation, codec.encode(generation).replace(RULE, FLIPPED))


def assert_as_set_up(lab, request):
    lab.await_services([0])
    lab.await_traffic([0])
    assert connects(lab, SERVER, 22) and not connects(lab, SERVER, 23, PATIENCE)
    for node in ROUTE:
        assert lab.do(uni.ShowRequest(service="s0"), at=node).services[0].fpr == request.fpr


@pytest.mark.parametrize("node", ["edge", "core"])
def test_a_damaged_record_is_fetched_again(lab, node):
    request = guarded(lab, node)
    flip(lab, node)
    lab.reboot(node)
    assert_as_set_up(lab, request)
    assert "is damaged" in lab.log(node)
    lab.sigmgr(node, "stop")
    assert RULE in first_format.store_of(lab, node).read_bytes()
    lab.sigmgr(node, "start")


def test_a_service_of_one_platform_has_a_spare(lab):
    request = guarded(lab, "edge", names=("edge",))
    flip(lab, "edge")
    lab.reboot("edge")
    lab.await_services([0], "edge")
    assert lab.do(request).outcome is uni.Outcome.UNCHANGED
    read = uni.ReadRequest(service="s0", pm="edge.pm0", handler="config")
    assert lab.do(read).text == RULE.decode()


def test_damage_from_before_the_checksums_is_found_by_the_digests(lab):
    request = guarded(lab, "core")
    first_format.rewrite(lab, "core", flipped)
    lab.reboot("core")
    eventually(
        lambda: lab.services()["s0"].generation > 0 and "is replaced" in lab.log("edge"), LONG
    )
    assert_as_set_up(lab, request)


def test_a_head_that_nobody_confirms_spreads_nothing(lab):
    request = guarded(lab, "core")
    first_format.rewrite(lab, "edge", flipped)
    lab.reboot("edge")
    eventually(lambda: lab.services()["s0"].cause.count("differs from the head's") == 2, LONG)
    assert not connects(lab, SERVER, 23, PATIENCE)
    lab.do(replace(request, id=""))
    assert_as_set_up(lab, request)


def test_a_read_only_disk_still_gives_the_shares(lab):
    request = guarded(lab, "core")
    # Killed, so that the records stand in the write-ahead log.
    lab.kill("core")
    lab.kill("edge")
    folders = [lab.folder(node) / each for node in ("edge", "core") for each in ("state", "log")]
    for each in folders:
        subprocess.run(["mount", "--bind", "-o", "ro", each, each], check=True)
    try:
        lab.reboot("edge", "core")
        lab.await_traffic([0])
        assert connects(lab, SERVER, 22) and not connects(lab, SERVER, 23, PATIENCE)
        eventually(lambda: lab.services()["s0"].cause.count("cannot write the store") == 2, LONG)
        assert "cannot write the store" in lab.refusal(setup(1))
    finally:
        for each in folders:
            subprocess.run(["umount", "--lazy", each], check=True)
    for node in ("edge", "core"):
        lab.sigmgr(node, "restart")
    assert_as_set_up(lab, request)
