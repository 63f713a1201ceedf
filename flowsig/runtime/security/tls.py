"""TLS contexts from the configured certificates, and who a peer's certificate says it is."""

from __future__ import annotations

import contextlib
import logging
import os
import ssl
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from flowsig.runtime import linux, privileges
from flowsig.runtime.errors import StartError
from flowsig.runtime.settings import Settings

BUSY_ALERT = bytes.fromhex("15030300020250")
"""A fatal internal_error alert (RFC 8446 §6), the only reply possible before a handshake."""
NOTHING_TO_READ = (BlockingIOError, ssl.SSLWantReadError)

log = logging.getLogger(__name__)


class Role(StrEnum):
    """A certificate's role, which is its organisational unit. The name is the common name."""

    PLATFORM = "platform"
    BROKER = "broker"
    TENANT = "tenant"
    ADMIN = "admin"

    @property
    def serves(self) -> bool:
        return self in (Role.PLATFORM, Role.BROKER)


class Identity(NamedTuple):
    """Who a verified certificate says that a peer is."""

    role: Role
    name: str
    serial: int = 0
    issuer: str = ""
    expires: float = float("inf")

    def __str__(self) -> str:
        return f"{self.role} {self.name}"

    @property
    def tenant(self) -> str | None:
        """The one tenant that it may act for, or None if it may act for any."""
        return None if self.role in (Role.ADMIN, Role.BROKER) else self.name


class Untrusted(Exception):
    """The peer's certificate is not, or is no longer, good."""


def _names(fields: Any) -> dict[str, str]:
    return {key: value for group in fields for key, value in group}


def _seconds(when: str) -> float:
    """Reads "Jan  5 09:34:43 2018 GMT". The function in `ssl` takes 5 ms to load strptime."""
    month, day, clock, year, _ = when.split()
    hour, minute, second = map(int, clock.split(":"))
    number = "JanFebMarAprMayJunJulAugSepOctNovDec".index(month) // 3 + 1
    return datetime(int(year), number, int(day), hour, minute, second, tzinfo=UTC).timestamp()


def identify(certificate: dict[str, Any] | None) -> Identity:
    """Returns the identity in what `getpeercert()` gives after a verified handshake."""
    if not certificate:
        raise Untrusted("it showed no certificate")
    subject = _names(certificate["subject"])
    try:
        role, name = Role(subject["organizationalUnitName"]), subject["commonName"]
    except (KeyError, ValueError):
        raise Untrusted("its certificate names no platform, tenant or administrator") from None
    return Identity(
        role,
        name,
        int(certificate["serialNumber"], 16),
        _names(certificate["issuer"]).get("commonName", ""),
        _seconds(certificate["notAfter"]),
    )


def explain(error: BaseException) -> str:
    """Returns why a connection or a handshake failed, in words for an operator."""
    if isinstance(error, TimeoutError) and not error.args:  # from asyncio.timeout
        return "no answer in time"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        reason = (error.reason or "connection closed").lower().replace("_", " ")
        if "alert internal error" in reason:
            return "it has too many connections"
        if "alert" in reason:
            return f"it refused our certificate: {reason.partition('alert ')[2] or reason}"
        return f"TLS failed: {reason}"
    return getattr(error, "strerror", None) or str(error) or "the connection closed"


class Files(NamedTuple):
    """The paths of one party's TLS files."""

    authority: Path
    certificate: Path
    key: Path
    revoked: Path

    @property
    def request(self) -> Path:
        return self.certificate.with_suffix(".csr")


def files_of(settings: Settings, *, platform: bool) -> Files:
    """Returns the configured paths, with defaults beside the authority's file for the rest."""
    section = settings.signald
    folder = section.authority.parent
    usual = "broker.pem" if settings.is_broker else "platform.pem" if platform else "operator.pem"
    certificate = section.certificate or folder / usual
    key = section.key or certificate.with_suffix(".key")
    return Files(section.authority, certificate, key, section.revoked or folder / "revoked.pem")


def _log_keys(context: ssl.SSLContext, path: Path) -> None:
    """Logs session keys for Wireshark. That may fail once a daemon has given up root."""
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        context.keylog_filename = str(path)
    except OSError as error:
        log.warning("key-log: cannot write %s: %s", path, error.strerror)
    else:
        if logging.root.handlers:
            log.warning("key-log: who reads %s can decrypt the signalling", path)


class Credentials:
    """One party's certificate and key, and the authorities that it trusts.

    `platform` is true for a party that accepts connections: a platform or a broker.
    """

    def __init__(self, settings: Settings, *, platform: bool) -> None:
        self.files = files_of(settings, platform=platform)
        self.authority, self.certificate, self.key, self.revoked = self.files
        self._own = (Role.PLATFORM, "platform-id", settings.platform_id)
        if settings.is_broker:
            self._own = (Role.BROKER, "provider", settings.svcbrokerd.provider)
        self._subject = f"{self._own[0]} {_quote(self._own[2])}" if platform else "admin NAME"
        self._serves, self._key_log = platform, settings.signald.key_log
        self._seen: object = None
        self.refresh()

    @classmethod
    def of(cls, settings: Settings, *, platform: bool) -> Credentials | None:
        """Returns the credentials, or None with `security = none`."""
        return None if settings.signald.security == "none" else cls(settings, platform=platform)

    def refresh(self) -> bool:
        """Reads the files again if they changed. On StartError the old ones stay in force."""
        now = [_fingerprint(path) for path in self.files]
        if now == self._seen:
            return False
        self._seen = now
        for path, found in zip(self.files[:3], now, strict=False):
            if found is None:
                raise StartError(self._how_to_make(path))
        client = self._context(ssl.PROTOCOL_TLS_CLIENT)
        server = self._context(ssl.PROTOCOL_TLS_SERVER) if self._serves else client
        self._revoked_serials = _read_revoked(self.revoked) if self._serves and now[3] else set()
        self.client_context, self.server_context = client, server
        self._issuers = {
            _names(each["subject"]).get("commonName") for each in client.get_ca_certs()
        }
        return True

    def check(self, identity: Identity) -> None:
        """Raises Untrusted if trust has ended. That can happen while a connection is open."""
        if identity.serial in self._revoked_serials:
            raise Untrusted(f"the certificate of {identity} is revoked")
        if identity.expires < time.time():
            raise Untrusted(f"the certificate of {identity} has expired")
        if identity.issuer not in self._issuers:
            raise Untrusted(f"the authority of {identity} is not trusted")

    def peer(self, certificate: dict[str, Any] | None) -> Identity:
        """Returns the identity in a peer's certificate. Raises Untrusted."""
        identity = identify(certificate)
        self.check(identity)
        return identity

    def expect(self, certificate: dict[str, Any] | None, role: Role, name: str = "") -> None:
        """Raises Untrusted unless a server has this role and, if one is given, this name.

        TLS alone would accept any platform or broker of the domain.
        """
        found = self.peer(certificate)
        if found.role is not role or name not in ("", found.name):
            raise Untrusted(f"its certificate is that of {found}, not of a {role} {name}".rstrip())

    def _context(self, side: ssl._SSLMethod) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # Peers are known by role and name, not by host name.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        if self._key_log:
            _log_keys(context, self._key_log)
        if side == ssl.PROTOCOL_TLS_SERVER:
            context.num_tickets = 0
        try:
            with _in_memory(self.authority) as authority:
                context.load_verify_locations(authority)
        except OSError as error:
            raise StartError(f"{self.authority} holds no authority: {explain(error)}") from None
        try:
            with _in_memory(self.certificate) as certificate, _in_memory(self.key) as key:
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            cause = f"cannot use {self.certificate} with {self.key}: {explain(error)}"
            raise StartError(cause) from None
        return context

    def validation_error(self) -> str:
        """Returns why peers will refuse these credentials, or "", by a handshake with itself.

        A daemon starts all the same, as stored services must come back whatever the date. This also
        warms OpenSSL up for the first real handshake.
        """
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = self.client_context.wrap_bio(back, there)
        server = self.server_context.wrap_bio(there, back, server_side=True)
        try:
            for end in (client, server) * 3:
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
            own = self.peer(client.getpeercert())
        except (OSError, Untrusted) as error:
            cause = getattr(error, "verify_message", None) or explain(error)
            return f"{self.certificate} will not do with {self.authority}: {cause}"
        role, key, name = self._own
        if (own.role, own.name) != (role, name):
            return f"{self.certificate} is that of {own}, but {key} is {name}"
        return ""

    def _how_to_make(self, missing: Path) -> str:
        if missing != self.key and self.files.request.exists():
            return (
                f"cannot read {missing}: {self.files.request} is not signed yet. "
                f"Where the authority is, run\n"
                f"  sigmgr pki sign {self._subject} --via 'ssh USER@HOST'"
            )
        return (
            f"cannot read {missing}. Make the certificates with\n"
            f"  sigmgr pki init   (once in a domain)\n"
            f"  sigmgr pki issue {self._subject} --out {_quote(str(self.certificate))}\n"
            "or, to do without them, put `security = none` under [signald]"
        )


@contextlib.contextmanager
def _in_memory(path: Path) -> Iterator[str]:
    """Yields the path of a copy, since `ssl` takes only paths and the file may be root's alone."""
    with open(linux.memfd_create("pem"), "wb") as copy:
        copy.write(privileges.read(path))
        copy.flush()
        yield f"/proc/self/fd/{copy.fileno()}"


def _quote(text: str) -> str:
    import shlex

    return shlex.quote(text)


def _fingerprint(path: Path) -> tuple[int, int, int] | None:
    try:
        status = privileges.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def _read_revoked(path: Path) -> set[int]:
    from flowsig.runtime.security.revocation import read_revoked

    return {entry.serial_number for entry in read_revoked(path)}


def for_daemon(settings: Settings) -> Credentials | None:
    """Returns a daemon's credentials, and logs an error if peers will refuse them."""
    credentials = Credentials.of(settings, platform=True)
    if credentials is not None and (problem := credentials.validation_error()):
        log.error("%s", problem)
    return credentials


def follow_files(credentials: Credentials | None) -> None:
    """Reloads a daemon's certificates if their files have changed, and logs the result."""
    try:
        if credentials is not None and credentials.refresh():
            log.info("the certificates were read again. %s", credentials.validation_error())
    except StartError as error:
        log.error("the old certificates stay in force: %s", error)
