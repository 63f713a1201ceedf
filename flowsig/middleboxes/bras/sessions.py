"""A BRAS's settings, and its sessions as they stand in its tables."""

import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import IntFlag
from ipaddress import IPv4Address

from flowsig.compiler.ir.types import (
    U8,
    U16,
    U32,
    U64,
    Array,
    Layout,
    Sharing,
    Table,
    TableKind,
    index_key,
)
from flowsig.middleboxes.bras import passwords, pppoe
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_key
from flowsig.pm.module import PmError, Tables
from flowsig.pm.rule_config import name
from flowsig.text import suggestion

MAX_USER_LENGTH = 64
MAX_SESSIONS = 0xFFFE
OPENING_NS = 30 * a.SECOND
"""A session that takes longer to get an address is given up."""

MAC = Array(U16, 3)
LINK = Layout(
    packets=U64, bytes=U64, used=U64, address=U32, session=U16, mru=U16, peer=MAC
).shared_as(packets=Sharing.COUNTER, bytes=Sharing.COUNTER, used=Sharing.MOMENT)
"""One direction of an open session. Packets write to these rows, so user space never does."""
NEXT_HOP = Layout(address=U32, ether=MAC)
GATEWAY = Table("gateway", TableKind.ARRAY, U32, NEXT_HOP, 1)

_USER = Array(U8, MAX_USER_LENGTH)
_SESSION = Layout(
    heard=U64, id=U32, address=U32, mru=U16, steps=U16, peer=MAC, user=_USER
).shared_as(heard=Sharing.MOMENT)
_COUNTS = struct.Struct("4Q")
_CURSOR = Table("cursor", TableKind.ARRAY, U32, U32, 1)
KEYWORDS = "ETHER ADDRESS POOL GATEWAY NAME SERVICE DNS USER HASHED_USER TIMEOUT CAPACITY"


class Step(IntFlag):
    """The steps of a session's set-up.

    Each side must accept the other's request, in LCP and IPCP.
    """

    LCP_THEIRS = 1
    LCP_OURS = 2
    AUTHENTICATED = 4
    IPCP_THEIRS = 8
    IPCP_OURS = 16
    NO_MRU = 32
    NO_MAGIC = 64
    NO_ADDRESS = 128
    """These three flags say that the peer has rejected that option of ours."""
    LINKED = LCP_THEIRS | LCP_OURS
    OPEN = LINKED | AUTHENTICATED | IPCP_THEIRS | IPCP_OURS


def read_arguments(config: str) -> a.Arguments:
    """Reads the configuration.

    Its errors name a line but do not quote it, as it may hold a password.
    """
    names = KEYWORDS.split()
    for each in passwords.split(config):
        if (first := each.split()[0]) not in names:
            (line,) = a.line_numbers(config, [each], lines=True)
            hint = suggestion(first, names) or "; a password with a comma needs quotes"
            raise PmError(f"line {line}: an argument starts with no known keyword{hint}")
    return a.Arguments(config, "", KEYWORDS)


def read_user(text: str) -> tuple[bytes, bytes]:
    words = [a.data(each) for each in a.words(text)]
    if len(words) != 2 or not 0 < len(words[0]) <= MAX_USER_LENGTH or len(words[1]) > 255:
        raise PmError(
            f"expected a name of up to {MAX_USER_LENGTH} bytes, and a password as one word"
        )
    return name(words[0].decode(errors="replace")).encode(), words[1]


def _text(text: str) -> bytes:
    if len(found := a.data(text)) > 255:
        raise PmError("it may have 255 bytes at most")
    return found


def _gateway(text: str) -> IPv4Address | bytes:
    return a.address4(text) if text.count(".") == 3 else a.ethernet(text)


class Settings:
    def __init__(self, config: str) -> None:
        args = read_arguments(config)
        self.address = args.need("ADDRESS", a.address4)
        self.pool = args.need("POOL", a.prefix4)
        self.gateway = args.need("GATEWAY", _gateway)
        self.ether = args.get("ETHER", a.ethernet, b"\x02\x00" + self.address.packed)
        self.name = args.get("NAME", _text, b"flowsig")
        self.service = args.get("SERVICE", _text, b"")
        self.dns = args.get("DNS", lambda text: [a.address4(each) for each in text.split()], [])
        clear, hashed = (args.every(each, read_user) for each in ("USER", "HASHED_USER"))
        self.users = {user: passwords.check_of_clear(password) for user, password in clear}
        for user, text in hashed:
            self.users[user] = passwords.check_of_hash(text.decode(errors="replace"))
        self.timeout = args.get("TIMEOUT", a.time, 3600 * a.SECOND)
        self.capacity = args.get("CAPACITY", a.integer(1, MAX_SESSIONS), 4096)
        if self.ether[0] & 1:
            raise PmError("ETHER: it is a group address")
        if len(self.dns) > 2:
            raise PmError("DNS: PPP carries two servers at most")

    def addresses(self, first: int) -> Iterator[int]:
        """Yields all addresses that may be given out, going round from the one with that number."""
        start, size = int(self.pool.network_address), self.pool.num_addresses
        kept = {int(each) for each in (self.address, self.gateway) if not isinstance(each, bytes)}
        kept |= {start, start + size - 1} if size > 2 else set()
        return (found for at in range(size) if (found := start + (first + at) % size) not in kept)


@dataclass
class Session:
    heard: int
    id: int
    address: int
    mru: int
    steps: int
    peer: bytes
    user: bytes

    def has(self, steps: Step) -> bool:
        return self.steps & steps == steps

    @property
    def subscriber(self) -> bytes:
        return self.user or self.peer.hex(":").encode()


class Forms:
    def __init__(self, capacity: int) -> None:
        self.sessions = Table("sessions", TableKind.HASH, U32, _SESSION, capacity)
        self.by_peer = Table("peers", TableKind.HASH, MAC, U32, capacity)
        self.leases = Table("leases", TableKind.HASH, U32, U32, capacity)
        self.up = Table("up", TableKind.HASH, U32, LINK, capacity)
        self.down = Table("down", TableKind.HASH, U32, LINK, capacity)
        # The kernel starts to evict long before a small table is full.
        self.ended = Table("ended", TableKind.LRU_HASH, _USER, Array(U64, 4), 4 * capacity + 4096)
        own = (self.sessions, self.by_peer, self.leases, self.up, self.down, self.ended)
        self.all = (*own, _CURSOR, GATEWAY)
        self.timers = Table("timers", TableKind.HASH, U32, U64, capacity)
        """When each session that is not open is to be sent its request again."""


class Subscribers:
    def __init__(self, settings: Settings, forms: Forms, tables: Tables) -> None:
        self.settings, self.forms, self.tables = settings, forms, tables

    def find(self, number: int) -> Session | None:
        row = self.tables.get(self.forms.sessions, index_key(number))
        return None if row is None else _session(row)

    def of_peer(self, peer: bytes) -> Session | None:
        row = self.tables.get(self.forms.by_peer, peer)
        return None if row is None else self.find(int.from_bytes(row, "little"))

    def every(self) -> list[Session]:
        return [_session(row) for _, row in self.tables.items(self.forms.sessions)]

    def is_leased(self, address: int) -> bool:
        return self.tables.get(self.forms.leases, index_key(address)) is not None

    def begin(self, peer: bytes) -> Session | None:
        """Starts a session, or returns None if the table is full.

        Ids and addresses go round, so that neither recurs soon.
        """
        tables, forms = self.tables, self.forms
        turn = int.from_bytes(tables.get(_CURSOR, flow_key.FIRST) or b"", "little")
        try:
            tables.put(forms.by_peer, peer, index_key(0))
        except PmError:
            return None
        numbers = ((turn + at) % MAX_SESSIONS + 1 for at in range(MAX_SESSIONS))
        number = next((each for each in numbers if self.find(each) is None), 0)
        address = next((at for at in self.settings.addresses(turn) if not self.is_leased(at)), 0)
        if not (number and address):
            tables.delete(forms.by_peer, peer)
            return None
        session = Session(tables.now(), number, address, pppoe.MRU, 0, peer, b"")
        tables.put(_CURSOR, flow_key.FIRST, index_key(number))
        tables.put(forms.by_peer, peer, index_key(number))
        tables.put(forms.leases, index_key(address), index_key(number))
        self.save(session)
        return session

    def save(self, session: Session) -> None:
        """Stores a session. The kernel forwards its data once it has taken every step."""
        tables = self.tables
        tables.put(self.forms.sessions, index_key(session.id), _SESSION.pack(**asdict(session)))
        if not session.has(Step.OPEN):
            self._shut(session)
        elif tables.get(self.forms.up, index_key(session.id)) is None:
            own = {"address": session.address, "session": session.id, "mru": session.mru}
            link = LINK.pack(used=tables.now(), peer=session.peer, **own)
            for table, key in self._links(session):
                tables.put(table, key, link)

    def end(self, session: Session) -> None:
        self._shut(session)
        self.tables.delete(self.forms.sessions, index_key(session.id))
        self.tables.delete(self.forms.by_peer, session.peer)
        self.stop_timer(session.id)
        self.tables.delete(self.forms.leases, index_key(session.address))

    def start_timer(self, number: int, nanoseconds: int) -> None:
        due = self.tables.now() + nanoseconds
        self.tables.put(self.forms.timers, index_key(number), due.to_bytes(U64.size, "little"))

    def stop_timer(self, number: int) -> None:
        self.tables.delete(self.forms.timers, index_key(number))

    def timed_out(self) -> Iterator[Session]:
        """Yields the sessions whose restart timer has run out, and stops those timers."""
        for key, due in self.tables.items(self.forms.timers):
            if int.from_bytes(due, "little") <= self.tables.now():
                self.stop_timer(number := int.from_bytes(key, "little"))
                if session := self.find(number):
                    yield session

    def expire(self) -> None:
        now, settings = self.tables.now(), self.settings
        for _, row in flow_key.swept(self.tables, self.forms.sessions):
            session = _session(row)
            link = self.tables.get(self.forms.up, index_key(session.id))
            heard = max(session.heard, LINK.unpack(link)["used"] if link else 0)
            is_known = session.user in settings.users if settings.users else True
            is_barred = session.has(Step.AUTHENTICATED) and not is_known
            is_astray = IPv4Address(session.address) not in settings.pool
            if is_barred or is_astray or heard + (settings.timeout if link else OPENING_NS) < now:
                self.end(session)

    def counts(self, session: Session) -> tuple[int, ...]:
        """Returns the packets and bytes from the subscriber, and then those to the subscriber."""
        rows = (self.tables.get(*each) or bytes(LINK.size) for each in self._links(session))
        return tuple(LINK.unpack(row)[what] for row in rows for what in ("packets", "bytes"))

    def accounts(self) -> dict[bytes, tuple[int, ...]]:
        ended = self.tables.items(self.forms.ended)
        totals = {key.rstrip(b"\0"): _COUNTS.unpack(row) for key, row in ended}
        for session in self.every():
            if session.has(Step.OPEN):
                earlier = totals.get(session.subscriber, (0,) * 4)
                totals[session.subscriber] = _sums(earlier, self.counts(session))
        return totals

    def _links(self, session: Session) -> list[tuple[Table, bytes]]:
        return [
            (self.forms.up, index_key(session.id)),
            (self.forms.down, index_key(session.address)),
        ]

    def _shut(self, session: Session) -> None:
        tables, counts = self.tables, self.counts(session)
        for table, key in self._links(session):
            tables.delete(table, key)
        if any(counts):
            key = session.subscriber.ljust(MAX_USER_LENGTH, b"\0")
            earlier = _COUNTS.unpack(tables.get(self.forms.ended, key) or bytes(_COUNTS.size))
            tables.put(self.forms.ended, key, _COUNTS.pack(*_sums(earlier, counts)))


def _session(row: bytes) -> Session:
    session = Session(**_SESSION.unpack(row))
    session.user = session.user.rstrip(b"\0")
    return session


def _sums(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip(one, other, strict=True)))
