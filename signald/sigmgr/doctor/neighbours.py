"""Tries the platforms and brokers that this one has to reach. It keeps no state at either end."""

import contextlib
import socket
import sqlite3
import ssl
from random import SystemRandom
from typing import NamedTuple

from flowsig.fpr import standby
from flowsig.gist import messages
from flowsig.gist.api import Peer
from flowsig.gist.config import Config
from flowsig.gist.handshake import Handshaker
from flowsig.nslp.model import Fpr, Platform
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import tls
from flowsig.runtime.security.tls import Role
from flowsig.runtime.server import family_of
from flowsig.runtime.settings import Settings
from signald.adapters import store
from signald.sigmgr.doctor.findings import Finding, Status
from signald.sigmgr.doctor.local import SET_THE_CLOCK

_TIMEOUT = 1.5
_QUERIES = 3


class Known(NamedTuple):
    """The platforms and tunnels that this platform's services use."""

    platforms: set[Platform]
    tunnels: set[tuple[str, str]]
    """Each tunnel is a pair of the address here and the peer's address."""
    siblings: frozenset[str] = frozenset()
    """The control addresses of the other replicas of this platform's stages."""


def stored(settings: Settings) -> Known:
    """Returns the peers that the stored services name. It may raise StartError."""
    known, path = Known(set(), set()), settings.sigmgr.state_dir / store.FILE_NAME
    try:
        if not path.exists():
            return known
        # Even a reader makes SQLite's side files, unless it is told that nobody writes.
        mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as db:
            contents = store.read(db, path, settings.platform_id)
    except (OSError, sqlite3.Error, store.Damaged) as error:
        raise StartError(f"cannot read {path}: {error}") from None
    for record in contents.records if contents else ():
        known.platforms.update(record.pending)
        for generation in record.generations:
            own = standby.seen_by(generation, settings.platform_id).fpr
            for fpr in standby.variants(own, [each.name for each in generation.platforms]):
                _add(known, fpr, settings.platform_id)
            for stage in generation.members:
                others = {each.address for each in stage if each.name != settings.platform_id}
                if len(others) < len(stage):
                    known = known._replace(siblings=known.siblings | others)
    return known


def _add(known: Known, fpr: Fpr, own: str) -> None:
    at = fpr.position(own)
    if at is None:
        known.platforms.add(fpr.platforms[0])
        return
    near = (fpr.platforms[0], *fpr.platforms[max(at - 1, 0) : at + 2]) if at else fpr.platforms
    known.platforms.update(each for each in near if each.name != own)
    addresses = {each.name: each.address for fpro in fpr.fpros for each in fpro.interfaces}
    local = {each.name for each in fpr.fpros[at].interfaces}
    for action in fpr.fpros[at].actions:
        if action.other_interface in addresses.keys() - local:
            known.tunnels.add((addresses[action.interface], addresses[action.other_interface]))


def _socket(settings: Settings, peer: Platform, kind: socket.SocketKind) -> socket.socket:
    """Connects from the address that the daemons use, since firewalls go by it."""
    link, own = socket.socket(family_of(peer.address), kind), settings.signald.sigmgr_api_addr
    try:
        link.settimeout(_TIMEOUT)
        if family_of(own) == link.family and not own.startswith("127."):
            link.bind((own, 0))
        link.connect((peer.address, peer.port))
    except OSError:
        link.close()
        raise
    return link


def _shake_hands(link: socket.socket, own: tls.Credentials, role: Role, name: str) -> None:
    with own.client_context.wrap_socket(link) as secure:
        own.expect(secure.getpeercert(), role, name)
        # In TLS 1.3 a server refuses the client's certificate only after the client is done.
        try:
            socket.socket.shutdown(secure, socket.SHUT_WR)
            secure.recv(1)
        except OSError as error:
            if "ALERT" in (getattr(error, "reason", None) or ""):
                raise


def _answers_a_query(settings: Settings, peer: Platform) -> bool:
    with contextlib.suppress(OSError), _socket(settings, peer, socket.SOCK_DGRAM) as link:
        source, port = link.getsockname()[:2]
        config = Config(settings.platform_id, port, secure=settings.signald.security == "tls")
        asker = Handshaker(config, SystemRandom())
        query = asker.query(asker.new_session(source, Peer(peer.name, peer.address, peer.port)))
        link.settimeout(_TIMEOUT / _QUERIES)
        for _ in range(_QUERIES):
            link.send(messages.MAGIC + messages.encode(query))
            with contextlib.suppress(TimeoutError):
                return link.recv(4096).startswith(messages.MAGIC)
    return False


def reach(settings: Settings, own: tls.Credentials | None, role: Role, peer: Platform) -> Finding:
    """Tries a platform or a broker over TCP and TLS, and a platform over UDP as well."""

    def found(status: Status, text: str, remedy: str = "") -> Finding:
        who = " ".join(filter(None, (role, peer.name, "at", peer.address)))
        return Finding("neighbours", status, f"{who} {text}", remedy)

    program = "sigmgr" if role is Role.PLATFORM else "svcbrokerd"
    look_there = "run `sigmgr doctor` there, and look at any firewall between"
    try:
        link = _socket(settings, peer, socket.SOCK_STREAM)
    except ConnectionRefusedError:
        remedy = f"run `{program} start` there; if it runs, check its address and firewall"
        return found(Status.WARNING, f"is there, but refuses TCP port {peer.port}", remedy)
    except OSError as error:
        text = f"does not answer on TCP port {peer.port}: {tls.explain(error)}"
        return found(Status.FAILED, text, f"check the address and the route; {look_there}")
    with link:
        try:
            if own is not None:
                _shake_hands(link, own, role, peer.name)
        except (OSError, ssl.SSLError, tls.Untrusted) as error:
            cause = tls.explain(error)
            remedy = "check its name, and that one authority signed both; run `sigmgr doctor` there"
            if "not yet valid" in cause or "expired" in cause:
                remedy = f"renew the certificate, or if the date is wrong, {SET_THE_CLOCK}"
            return found(Status.FAILED, f"cannot be talked to: {cause}", remedy)
    if role is Role.PLATFORM and not _answers_a_query(settings, peer):
        return found(Status.FAILED, f"answers on TCP, but not on UDP port {peer.port}", look_there)
    return found(Status.OK, "answers" + ", with a good certificate" * (own is not None))
