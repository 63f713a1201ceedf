import asyncio
import json
import shutil
import time

import pytest
from msgspec.structs import replace

from flowsig.nslp.broker import WantedPm
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Credentials, Role
from svcbrokerd.domain import Border, End, Infeasible, Segment
from svcbrokerd.providers import links, rationing
from svcbrokerd.providers import messages as m
from tests.svcbrokerd.providers.rig import in_a_loop, intent, leftovers, row

ID, OTHER_ID = "a" * 32, "b" * 32
TRAFFIC = ("src net 198.18.0.0/24 and dst net 198.19.0.0/24",)
SEGMENT = Segment(End(provider="beta"), End(prefix="198.19.0.0/24"), TRAFFIC, (), 10, 1000)
BORDER = Border("100.64.2.7", 5)


async def answer(broker, request):
    """gamma's reply, or the constraint that it refuses with."""
    try:
        return await broker.providers.links.call("gamma", request, object)
    except Infeasible as error:
        return error.constraint


def reserve(booking=ID, lease=30, price=1e9, **changes):
    return m.Reserve(booking, replace(SEGMENT, **changes), lease, price)


@pytest.mark.parametrize(
    ("authority", "role", "name"),
    [
        ("beta", Role.BROKER, "alpha"),
        ("alpha", Role.BROKER, "beta"),
        ("alpha", Role.PLATFORM, "alpha"),
    ],
)
@in_a_loop
async def test_only_a_providers_broker_by_its_own_authority_is_heard(
    tmp_path, authority, role, name
):
    federation = row(tmp_path)
    pki.Authority(tmp_path / authority).issue(role, name, tmp_path / "false/broker.pem")
    for file in ("broker.pem", "broker.key"):
        shutil.copy(tmp_path / "false" / file, tmp_path / "alpha")
    async with federation as brokers:
        locate = m.Locate("198.19.0.2/32")
        assert await answer(brokers["alpha"], locate) == "provider"
        with pytest.raises(links.Unreachable, match="certificate"):
            await brokers["gamma"].providers.links.call("alpha", locate, m.Reach)
        assert await answer(brokers["beta"], locate) == m.Reach(24, ("beta",))


@in_a_loop
async def test_a_standing_connection_ends_with_the_trust(tmp_path):
    async with row(tmp_path) as brokers:
        assert await answer(brokers["alpha"], m.Release(ID)) == m.Done()
        shutil.copy(tmp_path / "beta/authority.pem", tmp_path / "alpha/authority.pem")
        brokers["gamma"].providers.links.refresh()
        assert await answer(brokers["alpha"], m.Release(ID)) == "provider"


@in_a_loop
async def test_a_peer_touches_only_its_own_bookings_and_holds_only_so_much(tmp_path):
    limits = {
        "max_services": 2,
        "max_bandwidth": 100,
        "max_cycles": 1e8,
        "prefixes": ("198.18.0.0/24",),
    }
    async with row(tmp_path, peers={"gamma": limits}) as brokers:
        alpha, beta, gamma = brokers.values()
        reserved = await answer(alpha, reserve(lease=1e9))
        assert reserved.entry.startswith("100.64.3.") and not reserved.exit
        (booking,) = (await gamma.domain.all()).values()
        assert booking.expires <= time.time() + 30
        assert await answer(beta, m.Build(ID, BORDER, None)) == "lease"
        assert await answer(beta, m.Confirm(ID, "beta")) == "lease"
        assert await answer(beta, m.Release(ID)) == m.Done()
        assert await answer(alpha, reserve(bandwidth=1)) == "lease"
        assert list((await gamma.domain.all()).values()) == [booking]
        assert await answer(alpha, reserve(OTHER_ID, bandwidth=95)) == "quota"
        understated = (WantedPm("ids", "IDS", cycles=1),)
        assert await answer(alpha, reserve(OTHER_ID, bandwidth=80, chain=understated)) == "quota"
        answers = await asyncio.gather(*(answer(alpha, reserve(each * 32)) for each in "12345"))
        assert answers.count("quota") == 4
        assert isinstance(await answer(beta, reserve()), m.Reserved)


@in_a_loop
async def test_what_a_peer_may_not_ask_for(tmp_path):
    async with row(tmp_path, peers={"gamma": {"prefixes": ("198.18.0.0/16",)}}) as brokers:
        alpha, _, gamma = brokers.values()
        for constraint, request in (
            ("end-point", reserve(entry=End(prefix="198.19.0.0/24"), exit=End(provider="beta"))),
            ("end-point", reserve(traffic=("src net 198.18.0.0/24 and dst net 10.3.0.0/16",))),
            ("end-point", reserve(exit=End())),
            ("end-point", m.Locate("1.2.3")),
            ("prefixes", reserve(traffic=("dst net 198.19.0.0/24",))),
            ("prefixes", reserve(confined_to=("192.0.2.0/24",))),
            ("message", reserve(confined_to=("nonsense",))),
            ("policy", reserve(chain=(WantedPm("own", "Click", "Idle -> Discard"),))),
            ("price", reserve(price=0)),
            ("message", reserve(traffic=())),
            ("message", reserve(traffic=("nonsense",))),
            ("message", reserve(bandwidth=-5)),
            ("message", reserve(packet_size=0)),
            ("message", reserve("../" + ID)),
            ("comparison", m.Compare(ID, (("alpha", ""), ("gamma", "")), 2)),
            ("comparison", m.Compare(ID, (("alpha", ""), ("alpha", ""), ("gamma", "")), 2)),
        ):
            assert await answer(alpha, request) == constraint, request
        assert not await leftovers(gamma)
        await answer(alpha, reserve())
        for address in ("10.3.0.1", "10.3.1.1", "198.19.0.2", "127.0.0.1", "224.0.0.1", "a.b"):
            assert await answer(alpha, m.Build(ID, Border(address, 5), None)) == "address"
        assert await answer(alpha, m.Build(ID, BORDER, BORDER)) == "message"
        assert not gamma.heads.running


@in_a_loop
async def test_bad_messages_harm_only_their_own_connection(tmp_path):
    async with row(tmp_path) as brokers:
        own = brokers["alpha"].settings
        trust = replace(
            own.signald,
            authority=tmp_path / "gamma/authority.pem",
            certificate=tmp_path / "alpha/broker.pem",
        )
        context = Credentials(replace(own, signald=trust), platform=True).client_context

        async def exchange(data, start=links.MAGIC + b"\x05alpha", size=None):
            reader, writer = await asyncio.open_connection("127.0.0.1", own.peers["gamma"].port)
            try:
                writer.write(start)
                await writer.start_tls(context)
                writer.write((size or len(data)).to_bytes(4) + data)
                return json.loads(await reader.readexactly(int.from_bytes(await reader.read(4))))
            except (OSError, ValueError):
                return None
            finally:
                writer.close()

        def refused(constraint):
            return {"version": 1, "id": 7, "body": {"op": "refused", "constraint": constraint}}

        assert await exchange(b'{"version":2,"id":7,"body":{}}') == refused("version")
        assert await exchange(b'{"version":1,"id":7,"body":{"op":"show"}}') == refused("message")
        assert await exchange(b"\xff[") is None
        assert await exchange(b"{}", size=1 << 31) is None
        assert await exchange(b"{}", start=links.MAGIC + b"\x03eve") is None
        assert await exchange(b"{}", start=b"GET / HTTP/1.1\r\n") is None
        assert len((await brokers["alpha"].providers.plan(intent())).parts) == 3


@in_a_loop
async def test_a_peer_cannot_claim_a_destination_outside_its_prefixes(tmp_path):
    async with row(tmp_path) as brokers:
        alpha, beta, _ = brokers.values()
        beta.site.attach(0, "198.19.0.2/32")
        beta.register()
        peers = alpha.settings.peers
        for prefixes, last in (
            ((), "gamma"),
            (("192.0.2.0/24",), "gamma"),
            (("0.0.0.0/0",), "gamma"),
            (("198.19.0.0/24",), "beta"),
        ):
            peers["beta"] = replace(peers["beta"], prefixes=prefixes)
            assert (await alpha.providers.plan(intent())).parts[-1].provider == last, prefixes


@in_a_loop
async def test_a_wide_prefix_gives_a_peer_neither_our_sources_nor_another_peers(tmp_path):
    async with row(tmp_path) as brokers:
        alpha, _, gamma = brokers.values()
        peers = gamma.settings.peers
        peers["alpha"] = replace(peers["alpha"], prefixes=("0.0.0.0/0",))
        peers["beta"] = replace(peers["beta"], prefixes=("192.0.2.0/24",))
        for source in ("198.19.0.9/32", "198.18.0.0/15", "192.0.2.7/32", "0.0.0.0/0"):
            traffic = (f"src net {source} and dst net 198.19.0.0/24",)
            assert await answer(alpha, reserve(traffic=traffic)) == "prefixes", source
        await answer(alpha, reserve(confined_to=("198.18.0.0/16", "198.19.0.0/24")))
        await answer(alpha, reserve(OTHER_ID))
        held = [each.layout.segment.confined_to for each in (await gamma.domain.all()).values()]
        assert held == [("198.18.0.0/16",), ("198.18.0.0/24",)]


@in_a_loop
async def test_a_peers_nat_sends_only_the_peers_addresses_over_a_border(tmp_path):
    async with row(tmp_path) as brokers:
        links = brokers["alpha"].providers.links

        def nat(address):
            chain = (WantedPm("nat", "NAT", address),)
            return reserve(entry=End(provider="alpha"), exit=End(provider="gamma"), chain=chain)

        with pytest.raises(Infeasible, match="beta refuses: address"):
            await links.call("beta", nat("192.0.2.9"), m.Reserved)
        await links.call("beta", nat("198.18.0.9"), m.Reserved)


@in_a_loop
async def test_a_comparison_needs_a_bid_of_its_own(tmp_path):
    async with row(tmp_path) as brokers:
        alpha = brokers["alpha"]

        def compare(session):
            comparisons = alpha.providers._comparisons
            return comparisons.least_utilised(session, ["gamma", "alpha"], ["beta"])

        too_large = replace(SEGMENT, bandwidth=1e6)
        assert await answer(alpha, m.Ask(too_large, ((0, 0),), None, "c" * 32)) == m.Bids(
            ("quota",)
        )
        await answer(alpha, m.Ask(SEGMENT, ((0, 0),), None, ID))
        assert await compare(ID) == "gamma"
        for session in (ID, OTHER_ID, "c" * 32):
            with pytest.raises(Infeasible, match="gamma refuses: comparison"):
                await compare(session)


@in_a_loop
async def test_a_search_for_a_peers_utilisation_stops_short(tmp_path, monkeypatch):
    async with row(tmp_path, (0, 0, 0.37), shortcut=True) as brokers:
        alpha, low, high = brokers["alpha"], 0, 100

        async def narrow():
            nonlocal low, high
            guess = (low + high + 1) // 2
            alpha.site.loads = [guess / 100] * 3
            alpha.register()
            reasons = " ".join((await alpha.providers.plan(intent())).reasons)
            low = guess if "alpha is the least utilised" in reasons else low
            high = guess - 1 if "gamma is the least utilised" in reasons else high
            return reasons

        for _ in range(20):
            reasons = await narrow()
        assert (low, high) == (37, 42)
        assert "drawn by lot" in reasons and "`max-comparisons` in its [peer alpha]" in reasons
        monkeypatch.setattr(rationing, "PERIOD", 0)
        await alpha.stop()
        await alpha.start()
        assert "by MPC" in await narrow()
