"""Ends subscribers' PPPoE sessions. Their data stays in the kernel; the rest is the slow path's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import IPv4Address

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, U8, U64, Layout
from flowsig.compiler.ir.values import (
    HAS_OUTER_TAG,
    PACKET_LENGTH,
    SEGMENT_SIZE,
    Condition,
    Place,
    all_of,
)
from flowsig.middleboxes.bras import passwords, pppoe, uplink
from flowsig.middleboxes.bras.control import Concentrator
from flowsig.middleboxes.bras.sessions import (
    GATEWAY,
    KEYWORDS,
    MAC,
    Forms,
    Settings,
    Step,
    Subscribers,
    read_arguments,
    read_user,
)
from flowsig.nslp.model import Direction, Pm
from flowsig.pm.conntrack import flow_key
from flowsig.pm.module import Arrival, Context, Handler, Keywords, Module, PmError, Tables
from flowsig.pm.rule_config import with_setting
from flowsig.text import quoted

_ETHERNET = Layout(destination=MAC, source=MAC, type=BE16)
_PPPOE = Layout(version=U8, stage=U8, session=BE16, length=BE16, protocol=BE16)
_SESSION_FRAME = Layout(ethernet=_ETHERNET, pppoe=_PPPOE)
_LIFETIME = Layout(ttl=U8, protocol=U8, checksum=BE16)


class BRAS(Module):
    counters = (
        "passed",
        "control",
        "no-session",
        "spoofed",
        "too-big",
        "ttl-expired",
        "no-gateway",
        "foreign",
    )
    changes_frames = needs_wire = uses_worker = True
    keywords = Keywords(KEYWORDS, repeatable="USER HASHED_USER")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        directions = [each.direction for each in pm.ports]
        if sorted(directions) != [Direction.EGRESS, Direction.INGRESS]:
            raise PmError("a BRAS has one ingress port, for subscribers, and one egress port")
        self._access, self._network = map(directions.index, (Direction.INGRESS, Direction.EGRESS))
        self._settings = Settings(pm.config)
        self._forms = Forms(self._settings.capacity)
        self.tables, self.persistent_tables = (flow_key.SWEEP, self._forms.timers), self._forms.all

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        yield from filter(None, [passwords.cut_short(pm.config)])
        try:
            args = read_arguments(pm.config)
            users = [
                each for word in ("USER", "HASHED_USER") for each in args.every(word, read_user)
            ]
        except PmError as error:
            # If it were bypassed, it would be stored as it is, with its passwords.
            yield from [str(error)] * (not pm.required and passwords.CLEAR in pm.config)
            return
        for user, count in Counter(user for user, _ in users).items():
            if count > 1:
                yield f"the user {quoted(user.decode())} is given more than once"
        if any(text == b"*" for _, text in args.every("HASHED_USER", read_user)):
            yield "* stands for a password that is not shown: give the password itself, with USER"

    def losses(self, earlier: Module) -> Iterator[str]:
        assert isinstance(earlier, BRAS)
        old, new = earlier._settings, self._settings
        if old.capacity != new.capacity:
            yield "another CAPACITY ends all sessions"
        elif (old.address, old.ether, old.pool) != (new.address, new.ether, new.pool):
            yield "sessions that were given another ADDRESS, ETHER or POOL have to be made again"

    def describe(self) -> list[str]:
        settings = self._settings
        gateway = (
            settings.gateway.hex(":") if isinstance(settings.gateway, bytes) else settings.gateway
        )
        return [
            f"serve PPPoE as {settings.ether.hex(':')} and {settings.address}",
            f"give addresses of {settings.pool} to up to {settings.capacity} sessions",
            f"admit {len(settings.users)} users by PAP" if settings.users else "admit anyone",
            f"send their packets to {gateway}",
        ]

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "config": Handler(
                "the configuration",
                lambda _: passwords.hidden_in(self.pm.config),
                lambda text: text,
            ),
            "sessions": Handler("each session, with its packets and bytes up and down", self._list),
            "accounts": Handler("each subscriber's, over all its sessions", self._accounts),
            "users": Handler(
                "the users; a write gives each a password",
                lambda _: "\n".join(each.decode() for each in self._settings.users),
                self._with_users,
            ),
            "disconnect": Handler("ends sessions, by id, address or subscriber", act=self._end),
        }

    def _with_users(self, text: str) -> str:
        if cause := passwords.cut_short(text, keyword=""):
            raise PmError(cause)
        if not (users := passwords.split(text)):
            raise PmError("with no users anyone gets in; if that is meant, write to `config`")
        return with_setting(with_setting(self.pm.config, "HASHED_USER", ()), "USER", users)

    def _of(self, tables: Tables) -> Subscribers:
        return Subscribers(self._settings, self._forms, tables)

    def _list(self, tables: Tables) -> str:
        subscribers = self._of(tables)
        return flow_key.listing(
            f"{each.id} {each.peer.hex(':')} {IPv4Address(each.address)}"
            f" {each.user.decode() or '-'}"
            f" {'open' if each.has(Step.OPEN) else 'opening'} {_joined(subscribers.counts(each))}"
            for each in subscribers.every()
        )

    def _accounts(self, tables: Tables) -> str:
        accounts = sorted(self._of(tables).accounts().items())
        return "\n".join(f"{name.decode()} {_joined(counts)}" for name, counts in accounts)

    def _end(self, tables: Tables, text: str) -> None:
        subscribers, wanted = self._of(tables), text.strip()
        found = [
            each
            for each in subscribers.every()
            if wanted in (str(each.id), str(IPv4Address(each.address)), each.subscriber.decode())
            or wanted.lower() == each.peer.hex(":")
        ]
        if not found:
            raise PmError(f"there is no session {quoted(wanted)}")
        for each in found:
            subscribers.end(each)

    def periodic(self, tables: Tables) -> Iterable[bytes]:
        self._of(tables).expire()
        return ()

    def overdue(self, tables: Tables) -> Iterable[tuple[int, bytes]]:
        return [(self._access, each) for each in Concentrator(self._of(tables)).repeat_requests()]

    def slow_path(self, tables: Tables, port: int, frame: bytes) -> Iterable[tuple[int, bytes]]:
        subscribers = self._of(tables)
        if port == self._network:
            return [(port, each) for each in uplink.answer(subscribers, frame)]
        answers = [(port, each) for each in Concentrator(subscribers).answer(frame)]
        # As a session opens, so that the answer is here before its first packet; and for a packet.
        if int.from_bytes(frame[_SESSION_FRAME.size - 2 :][:2]) in (pppoe.IPCP, pppoe.IP):
            answers += ((self._network, each) for each in uplink.question(self._settings))
        return answers

    def write(self, ctx: Context) -> None:
        b = ctx.b
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            with b.block() as foreign:
                b.goto(foreign, HAS_OUTER_TAG != 0)
                (self._down if arrival.is_return else self._up)(ctx, arrival, foreign)
            ctx.drop("foreign")

    def _up(self, ctx: Context, arrival: Arrival, foreign: Label) -> None:
        b, settings = ctx.b, self._settings
        frame = b.read(_SESSION_FRAME, 0, foreign)
        ethernet, header = frame.ethernet, frame.pppoe
        is_ours = _is(ethernet.destination, settings.ether)
        is_call = (ethernet.type == pppoe.DISCOVERY) & _is(ethernet.destination, pppoe.BROADCAST)
        b.goto(foreign, ~is_call & ~(is_ours & ethernet.type.among(pppoe.SESSION, pppoe.DISCOVERY)))
        with b.when((ethernet.type != pppoe.SESSION) | (header.protocol != pppoe.IP)):
            _punt(ctx, arrival, "control")
        with b.block() as unknown:
            link = b.lookup(self._forms.up, header.session, unknown)
            ip = b.read(h.IP4, _SESSION_FRAME.size, foreign)
            b.goto(foreign, (header.version != pppoe.VERSION_AND_TYPE) | (header.stage != 0))
            b.goto(foreign, (ip.version_and_words >> 4 != 4) | (ip.length + 2 > header.length))
            b.goto(foreign, ip.length + _SESSION_FRAME.size > PACKET_LENGTH)
            is_own = all_of(ethernet.source[at] == link.peer[at] for at in range(MAC.count))
            with b.when(~is_own | (ip.source != link.address)):
                ctx.drop("spoofed")
            self._address(ctx, arrival, ethernet)
            _age(ctx, ip, _SESSION_FRAME.size, foreign)
            b.resize(-pppoe.OVERHEAD, foreign)
            b.write(ethernet, 0, foreign, balanced=True)
            b.set(link.used, ctx.now(coarse=True))
            _account(b, link, ip)
            ctx.leave(arrival.onward[0])
        ctx.drop("no-session")

    def _address(self, ctx: Context, arrival: Arrival, ethernet: Place) -> None:
        b, gateway = ctx.b, self._settings.gateway
        _set(b, ethernet.source, self._settings.ether)
        b.set(ethernet.type, h.ETHERTYPE_IP4)
        if isinstance(gateway, bytes):
            _set(b, ethernet.destination, gateway)
            return
        with b.block() as addressed:
            with b.block() as unknown:
                next_hop = b.lookup(GATEWAY, 0, unknown)
                b.set(ethernet.destination, next_hop.ether)
                b.goto(addressed, next_hop.address == int(gateway))
            _punt(ctx, arrival, "no-gateway")

    def _down(self, ctx: Context, arrival: Arrival, foreign: Label) -> None:
        b, settings = ctx.b, self._settings
        ethernet = b.read(_ETHERNET, 0, foreign)
        with b.when(ethernet.type == h.ETHERTYPE_ARP):
            _punt(ctx, arrival, "control")
        b.goto(
            foreign, (ethernet.type != h.ETHERTYPE_IP4) | ~_is(ethernet.destination, settings.ether)
        )
        ip = b.read(h.IP4, h.ETHERNET_SIZE, foreign)
        b.goto(
            foreign,
            (ip.version_and_words >> 4 != 4) | (ip.length + h.ETHERNET_SIZE > PACKET_LENGTH),
        )
        with b.block() as unknown:
            link = b.lookup(self._forms.down, ip.destination, unknown)
            # The kernel cannot cut joined segments apart once they are inside PPPoE.
            # It does so on the way to the worker, from which each comes back by itself.
            with b.when(SEGMENT_SIZE != 0):
                ctx.hold(arrival.point, 0)
            with b.when(ip.length > link.mru):
                _punt(ctx, arrival, "too-big")
            _age(ctx, ip, h.ETHERNET_SIZE, foreign)
            b.resize(pppoe.OVERHEAD, foreign)
            b.fill(ethernet, destination=link.peer, type=pppoe.SESSION)
            _set(b, ethernet.source, settings.ether)
            header = b.record(_PPPOE, version=pppoe.VERSION_AND_TYPE, protocol=pppoe.IP)
            b.fill(header, session=link.session, length=ip.length + 2)
            b.write(ethernet, 0, foreign, balanced=True)
            b.write(header, h.ETHERNET_SIZE, foreign)
            _account(b, link, ip)
            ctx.leave(arrival.onward[0])
        ctx.drop("no-session")


def _joined(counts: Iterable[int]) -> str:
    return " ".join(map(str, counts))


def _words(address: bytes) -> list[int]:
    return memoryview(address).cast("H").tolist()


def _is(place: Place, address: bytes) -> Condition:
    return all_of(place[at] == word for at, word in enumerate(_words(address)))


def _set(b: Builder, place: Place, address: bytes) -> None:
    for at, word in enumerate(_words(address)):
        b.set(place[at], word)


def _punt(ctx: Context, arrival: Arrival, counter: str) -> None:
    ctx.count(counter)
    ctx.punt(arrival.port)


def _age(ctx: Context, ip: Place, at: int, short: Label) -> None:
    b = ctx.b
    with b.when(ip.ttl <= 1):
        ctx.drop("ttl-expired")
    total = b.variable(U64, (ip.checksum ^ 0xFFFF) + 0xFEFF)
    b.fill(ip, ttl=ip.ttl - 1, checksum=total + (total >> 16) ^ 0xFFFF)
    offset = h.IP4.offset("ttl")
    b.write(ip.view(_LIFETIME, offset), at + offset, short, balanced=True)


def _account(b: Builder, link: Place, ip: Place) -> None:
    b.add(link.packets, 1)
    b.add(link.bytes, ip.length)
