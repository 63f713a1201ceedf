"""After a set-up, the broker keeps the platforms in line with the intent, or says why it cannot."""

import sqlite3
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from flowlab import kernel
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from flowsig.nslp.broker import WantedPm
from tests.end_to_end.probes import eventually
from tests.end_to_end.steady import Steady
from tests.end_to_end.tunnels import underlay
from tests.lab import SERVER
from tests.svcbrokerd.internet import BLOCKED, LONG, NEAR, intent, internet

QUOTA = 3
COSTLY = 1_000_000
"""Cycles a packet: at 10 Mbit/s, a sixteenth of a platform."""


@pytest.fixture(scope="module")
def shared():
    # On a busy machine, a platform that is well must not be taken for lost.
    patience = "svcbrokerd.lost-after=6"
    with internet(f"gamma-broker:peer alpha.max-services={QUOTA}", patience) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.restore()


def send(lab, wanted):
    reply = lab.do(api.Send(wanted))
    lab.await_traffic(wanted)
    return reply


def booked(lab, provider="alpha"):
    books = lab.books(provider)
    return [round(each.booked) for each in books.platforms], books.links


@pytest.mark.parametrize(
    ("destination", "near", "head"),
    [(NEAR, "", "a1"), (SERVER, "source", "a1"), (SERVER, "destination", "c2")],
    ids=["inside", "own-part", "peer's-part"],
)
def test_what_is_done_by_hand_is_undone(lab, destination, near, head):
    send(lab, wanted := intent(1, destination, near=near))
    (share,) = lab.shares(head)

    reply = lab.write_by_hand(head, share.key, "udp dst port 70")
    assert reply.ok and lab.do(api.Send(wanted)) and not lab.passes(wanted, BLOCKED)
    reply = lab.write_by_hand(head, share.key, "udp dst port 70")
    lab.await_traffic(wanted)
    assert "will undo the change" in reply.remarks[-1].text

    assert lab.delete_by_hand(head, share.key).ok
    lab.await_traffic(wanted)
    lab.await_state("s1", "active")
    assert lab.do(api.Send(wanted)).outcome == "unchanged"


def test_a_head_that_comes_back_with_an_empty_store_gets_its_services_again(lab):
    wanted = intent(1, NEAR), intent(2, SERVER)
    for each in wanted:
        send(lab, each)
    for head in ("a1", "c2"):
        lab.replace_disk(head)
        for each in wanted:
            lab.await_traffic(each)
            lab.await_state(each.service, "active")

    def is_booked_once():
        """A border that is slow to boot is lost, and its service rightly takes another path."""
        books = lab.books()
        parts = [each.plan.parts for each in books.services if each.plan]
        # A border is booked like a link.
        links = sum(len(each[0].route) - (len(each) == 1) for each in parts)
        return len(parts) == 2 and sum(each.booked for each in books.links) == 10 * links

    eventually(is_booked_once, LONG)


def test_a_renumbered_nic_is_reported_and_then_followed(lab):
    def renumber(old, new):
        moves = [f"address add {new} dev net1", f"address del {old}/32 dev net1"]
        lab.call("a2", kernel.ip, [*moves, f"route replace 10.1.1.1 dev net1 src {new}"])
        lab.call("a1", kernel.ip, [f"route replace {new} dev net1"])

    send(lab, wanted := intent(1, NEAR))
    assert lab.route("s1") == ["a1", "a2", "a4"]
    renumber("10.1.1.2", "10.1.1.200")
    try:
        lab.await_state("s1", "degraded", "10.1.1.2")
        lab.offer("a2", {("nic net1", "address"): "10.1.1.200"})
        lab.await_traffic(wanted)
        lab.await_state("s1", "active")
    finally:
        renumber("10.1.1.200", "10.1.1.2")


def test_a_smaller_offer_moves_no_more_than_it_must(lab):
    for platform in ("a1", "a3", "a4"):
        lab.offer(platform, {("broker", "capacity"): "1e9"})
    eventually(lambda: lab.books().platforms[3].capacity == 1e9, LONG)
    for number in (1, 2, 3):
        send(lab, intent(number, NEAR, cycles=COSTLY))
    lab.offer("a2", {("broker", "capacity"): "3e9"})
    lab.await_state("s1", "degraded", "a2 offers less capacity than is booked; it cannot be moved")

    lab.offer("a3")
    for number in (1, 2, 3):
        lab.await_state(f"s{number}", "active")
        lab.await_traffic(intent(number, NEAR))
    assert sorted(lab.route(f"s{number}")[1] for number in (1, 2, 3)) == ["a2", "a2", "a3"]


def test_a_withdrawn_link_is_left(lab):
    send(lab, wanted := intent(1, NEAR))
    lab.offer("a2", {("nic net2", "neighbours"): ""})
    eventually(lambda: lab.route("s1") == ["a1", "a3", "a4"], LONG)
    lab.await_traffic(wanted)
    lab.offer("a3", {("nic net2", "neighbours"): ""})
    lab.await_state("s1", "degraded", "the link from a3 to a4 is withdrawn")
    assert lab.ask(api.Send(wanted)).constraint == "path"
    lab.offer("a3")
    lab.await_state("s1", "active")


def test_a_peer_says_when_its_part_is_in_trouble(lab):
    send(lab, intent(1, SERVER, near="destination", cycles=COSTLY))
    for platform in ("c2", "c3"):
        lab.offer(platform, {("broker", "capacity"): "1e9"})
    lab.await_state("s1", "degraded", "gamma says that its part is degraded")
    lab.offer("c2")
    lab.offer("c3")
    lab.await_state("s1", "active")


def test_empty_books_are_filled_from_the_platforms(lab):
    wanted = [intent(number, SERVER if number < 3 else NEAR) for number in range(1, 21)]
    for each in wanted:
        lab.do(api.Send(each))
    before = {provider: booked(lab, provider) for provider in ("alpha", "gamma")}
    generations = sorted((each.key.service, each.generation) for each in lab.shares("a1"))
    for provider in before:
        lab.lose_books(provider)
        assert booked(lab, provider) == before[provider]
    for each in wanted:
        lab.await_state(each.service, "active")
    assert {each.intent for each in lab.books().services} == set(wanted)
    assert {lab.do(api.Send(each)).outcome for each in wanted} == {"unchanged"}
    assert sorted((each.key.service, each.generation) for each in lab.shares("a1")) == generations

    # Without this mark, a move would take them for services of 2b4f961, whose borders may be open.
    with closing(sqlite3.connect(lab.folder("alpha-broker") / "state/broker.db")) as store:
        stored = [value for (value,) in store.execute("SELECT value FROM entries")]
    assert sum(b'"has_agreed_borders":true' in each for each in stored) == 2

    lab.do(api.Send(intent(21, SERVER)))
    assert lab.ask(api.Send(intent(22, SERVER))).constraint == "quota"
    lab.do(api.Drain("a2"))
    eventually(lambda: not lab.shares("a2"), LONG)
    lab.await_traffic(wanted[-1])


def test_old_books_catch_up_with_the_platforms(lab):
    for number, destination in enumerate((NEAR, SERVER, NEAR, SERVER), 1):
        send(lab, intent(number, destination))
    backup = lab.folder("alpha-broker") / "old.backup"
    lab.exec("alpha-broker", "svcbrokerd", "backup", backup)
    now = [intent(1, NEAR, 70), intent(2, SERVER, 70), intent(5, NEAR, 70), intent(6, SERVER, 70)]
    for service in ("s3", "s4"):
        lab.do(api.Delete(service, "acme"))
    for each in now:
        lab.do(api.Send(each))
    before = booked(lab), booked(lab, "gamma")

    with lab.brokers_stopped("alpha") as node:
        lab.exec(node, "svcbrokerd", "restore", backup)
    eventually(lambda: {each.intent for each in lab.books().services} == set(now), LONG)
    for each in now:
        lab.await_state(each.service, "active")
        lab.await_traffic(each, 70)
    assert (booked(lab), booked(lab, "gamma")) == before
    assert not lab.passes(intent(3, NEAR)) and not lab.passes(intent(4, SERVER))


def test_a_set_up_that_comes_after_its_deletion_is_refused(lab):
    """As from a broker that has stalled, while another has taken its work over."""
    send(lab, intent(1, NEAR))
    (shown,) = lab.at(
        "a1", uni.ShowRequest(service="s1", owned_flow=lab.shares("a1")[0].key.flow)
    ).services
    lab.do(api.Delete("s1", "acme"))
    names = {"service": "s1", "tenant": "acme", "flow": shown.key.flow, "head": "10.1.0.1"}
    reply = lab.at("a1", uni.SetupRequest(**names, fpr=shown.fpr, owner=shown.owner))
    assert (reply.outcome, reply.cause) == ("refused", uni.RELEASED)


@pytest.mark.parametrize(
    "border",
    [pytest.param("c2", id="peer's"), pytest.param("a3", id="own", marks=pytest.mark.long)],
)
def test_a_service_goes_round_a_dead_border(lab, border):
    send(lab, wanted := intent(1, SERVER))
    assert lab.route("s1") == ["a1", "a3", "gamma"]
    lab.switch_off(border)
    eventually(lambda: lab.route("s1") == ["a1", "a2", "a4", "beta", "gamma"], LONG)
    lab.await_traffic(wanted)
    lab.await_state("s1", "active")
    lab.do(api.Delete("s1", "acme"))
    eventually(lambda: all(map(lab.is_idle, ("alpha", "beta", "gamma"))), LONG)


def test_a_head_that_is_gone_holds_no_capacity(lab):
    for number, destination in ((1, NEAR), (2, SERVER)):
        send(lab, intent(number, destination))
    lab.switch_off("a1")
    for service in ("s1", "s2"):
        lab.await_state(service, "degraded", "its head, a1, is lost")
        assert "capacity is free" in lab.do(api.Delete(service, "acme")).remarks[0]
    eventually(lambda: lab.is_idle("alpha") and lab.is_idle("gamma"), LONG)

    # Should it come back after all, its services stay deleted.
    lab.switch_on("a1")
    eventually(lambda: lab.is_idle("alpha"), LONG)
    assert not lab.passes(intent(1, NEAR))


def test_a_change_across_providers_has_the_room_of_the_service(lab):
    for number in range(2, QUOTA + 1):
        lab.do(api.Send(intent(number, SERVER)))
    send(lab, wide := intent(1, SERVER, near="destination", bandwidth=6000))
    lab.do(api.Send(wide := replace(wide, chain=intent(1, SERVER, 70, "destination").chain)))
    lab.await_traffic(wide, 70)
    lab.do(api.Send(replace(wide, bandwidth=5000)))
    for provider in ("alpha", "gamma"):
        assert {each.booked for each in lab.books(provider).links} == {5000 + 10 * (QUOTA - 1)}


def test_a_change_across_providers_is_whole_and_loses_no_packet(lab):
    send(lab, first := intent(1, SERVER, near="source"))
    (wall,) = first.chain
    more = replace(wall, config=f"{wall.config} or udp dst port 70")
    watch = WantedPm("watch", "IDS", near="destination")
    border = "a3", "c2"
    with Steady(lab, client=first.source, tcp_port=80, rate=500, encrypted_on=border) as traffic:
        for chain in ((more, watch), (replace(wall, near="destination"),), (wall, watch)):
            assert lab.do(api.Send(replace(first, chain=chain))).outcome == "done"
        swapped = replace(watch, near="source"), replace(wall, near="destination")
        assert lab.ask(api.Send(replace(first, chain=swapped))).constraint == "order"
        # Only gamma's platforms can tell that the address is not theirs.
        astray = WantedPm("nat", "NAT", "192.0.2.9", "destination")
        assert lab.ask(api.Send(replace(first, chain=(more, astray)))).outcome == "refused"
    traffic.assert_flawless()
    assert lab.passes(first, 70, LONG)
    assert [(each.state, each.intent.chain) for each in lab.books().services] == [
        ("active", (wall, watch))
    ]


def test_services_that_cannot_be_moved_are_left_alone(lab):
    def written():
        """A try at moving a service claims it in the store."""
        return (lab.folder("alpha-broker") / "state/broker.db-wal").stat().st_mtime_ns

    def is_quiet():
        before = written()
        time.sleep(2.5)
        return written() == before

    lab.do(api.Drain("a3"))
    for number in range(1, 11):
        lab.do(api.Send(intent(number, NEAR)))
    assert len(lab.ask(api.Drain("a2")).remarks) == 10
    eventually(is_quiet, LONG)
    lab.do(api.Undrain("a3"))
    eventually(lambda: not lab.shares("a2"), LONG)


def test_a_border_is_encrypted_and_is_made_anew_when_its_key_is_lost(lab):
    def border():
        (service,) = lab.at("a1", uni.ShowRequest(service="s1")).services
        return service.tunnels[-1].protection, service.fpr.fpros[-1].actions[-1].own_key

    send(lab, wanted := intent(1, SERVER))
    (protection, key), (*_, tail, _) = border(), lab.route("s1")
    capture = underlay.Capture(lab, *(("router3", nic) for nic in lab.nodes["router3"]["nics"]))
    assert protection == "encrypted" and lab.passes(wanted, wait=LONG)
    assert underlay.wireguard_ports(capture.frames())
    lab.replace_disk(tail)
    lab.await_traffic(wanted)
    lab.await_state("s1", "active")
    assert border()[0] == "encrypted" and border()[1] != key
